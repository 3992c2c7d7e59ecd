"""Looks after a client whose request we hold back, so that it is no worse off than with the engine alone."""

from __future__ import annotations

import asyncio

from ...engines.servers.connection import EngineError
from ...engines.servers.engine import Engine
from ..clients import chats
from .prompts import Prompts
from .scheduler import Scheduler
from .turn import Turn

# Most waits are over sooner than the engine could check a long request.
_CHECK_AFTER_S = 0.25
# Once a stream's headers are out, an error can no longer have its own status. So they are not sent at once.
_HEADERS_AFTER_S = 5.0
_PING_S = 5.0


async def attend(turn: Turn, engine: Engine, scheduler: Scheduler, prompts: Prompts | None) -> None:
    """Run it beside a turn, and cancel it when that ends."""
    await asyncio.sleep(_CHECK_AFTER_S)
    client = turn.client
    if scheduler.is_waiting(turn):
        refusal = await _refusal(turn, engine)
        if refusal and refusal.status and scheduler.is_waiting(turn):
            await client.answer(refusal.status, refusal.content)
            client.gone.set()
            return
    await asyncio.sleep(_HEADERS_AFTER_S - _CHECK_AFTER_S)
    is_stream = turn.request.field("stream") is True
    if is_stream and not client.reply.is_sent and await _seems_valid(turn, engine, prompts):
        asked_s = turn.request.field("sse_ping_interval")
        await client.start_pings(min(_PING_S, asked_s) if isinstance(asked_s, int) and asked_s > 0 else _PING_S)


async def _refusal(turn: Turn, engine: Engine) -> EngineError | None:
    request, conversation = turn.request, turn.request.conversation
    if conversation and conversation.chat:
        may_have_media = bool(chats.media_of(conversation.chat))
    else:
        may_have_media = b'url"' in request.content
    if request.body is None or may_have_media:  # The engine would fetch each image one more time.
        return None
    return await engine.refusal(turn.connection, request.api, request.body)


async def _seems_valid(turn: Turn, engine: Engine, prompts: Prompts | None) -> bool:
    """Agents shorten their conversation when a prompt that is too long gets a 400, so that status must reach them."""
    if not prompts or not turn.is_cached or not engine.description.context:
        return True
    try:
        return len((await prompts.of(turn)).tokens) < engine.description.context
    except EngineError:
        return False
