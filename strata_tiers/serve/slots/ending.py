"""What a slot holds once a request has ended in it: after an answer, a refusal, an error or a cancel."""

from __future__ import annotations

import asyncio
from http import HTTPStatus

from ...engines.servers.connection import EngineError
from ...engines.servers.engine import Engine, SessionEngine, TokenEngine
from ..tasks import reported
from . import plans, timing
from .prompts import Prompts
from .reading import Reader
from .saver import Saver
from .scheduler import Scheduler
from .slot import Content, Slot
from .steering import Steering
from .turn import Placement, Turn

# A request that is cancelled before the engine has answered may not have reached its slot yet.
_CANCEL_GRACE_S = 1.0


class Ending:
    def __init__(
        self, engine: Engine, scheduler: Scheduler, saver: Saver, prompts: Prompts | None, reader: Reader | None,
        steering: Steering | None,
    ) -> None:  # fmt: skip
        """The last three are None for an engine that shows no tokens."""
        self._engine, self._scheduler, self._saver = engine, scheduler, saver
        self._prompts, self._reader, self._steering = prompts, reader, steering

    async def settle(self, slot: Slot, turn: Turn, *, was_reusable: bool) -> None:
        reply, context = turn.client.reply, self._engine.description.context
        if not reply.is_sent or reply.is_refused:
            slot.end_refused()
        elif not turn.is_cached and (was_reusable or reply.is_answered):
            # Only this key's tokens are there now: the slot had no others, or the request has overwritten them.
            slot.mark_foreign(turn.owner, turn.request.api)
        elif reply.is_answered and reply.has_read_prompt and (reply.total_tokens or not context):
            await self._settle_answer(slot, turn)
        elif content := await self._content_after_cancel(slot, turn):
            slot.end_with(content)
            await self._check_steering(slot, turn)
        else:
            slot.end_in_doubt()
        if reply.is_sent and reply.status is None and turn.client.gone.is_set():
            await asyncio.sleep(_CANCEL_GRACE_S)

    async def _settle_answer(self, slot: Slot, turn: Turn) -> None:
        reply, context = turn.client.reply, self._engine.description.context
        length = reply.total_tokens or 0
        stored_tokens = timing.stored_after(slot.last_content, turn, reply.reused_tokens if length else None)
        content = Content(turn, length, is_answered=length > 0, stored_tokens=stored_tokens)
        if isinstance(self._engine, TokenEngine):
            checkpoints = self._engine.checkpoints_of(reply.prompt_tokens or 0)
            content = plans.after_reading(slot.last_content, content, reply.reused_tokens, checkpoints)
        slot.end_with(content)
        if context and length >= context:
            turn.outcome.notes.append("it filled the context, which may have been shifted, so it is not saved")
            slot.mark_foreign(turn.owner, turn.request.api)
        if context and self._engine.description.shares_context and self._saver.tokens_beside(slot) + length >= context:
            for other in self._scheduler.free:  # The engine may have emptied them to make room.
                other.doubt()
        await self._check_steering(slot, turn)

    async def _content_after_cancel(self, slot: Slot, turn: Turn) -> Content | None:
        """If the client hung up while the model was speaking, the slot holds the whole prompt and some of the reply.

        Knowing that spares the next turn a save. It is None if the reply may have filled the context and been shifted.
        """
        engine, prompts, reader, reply = self._engine, self._prompts, self._reader, turn.client.reply
        was_speaking = reply.status == HTTPStatus.OK and reply.is_stream and reply.deltas and turn.client.gone.is_set()
        if was_speaking and turn.is_cached and isinstance(engine, SessionEngine):  # It never shifts its context.
            return Content(turn, 0, stored_tokens=timing.stored_after(slot.last_content, turn, None))
        if not (was_speaking and turn.is_cached and prompts and reader and isinstance(engine, TokenEngine)):
            return None
        try:
            prompt = await prompts.of(turn)
        except EngineError:
            return None
        length = plans.most_tokens_after_cancel(len(prompt.tokens), reply.deltas)
        others = self._saver.tokens_beside(slot) if self._engine.description.shares_context else 0
        if not prompt.is_whole or length + others >= (self._engine.description.context or 0):
            return None
        before, reused = slot.last_content, (await reader.overlap(slot, prompt.tokens)).usable_tokens
        content = Content(turn, length, stored_tokens=timing.stored_after(before, turn, reused))
        return plans.after_reading(before, content, reused, engine.checkpoints_of(len(prompt.tokens)))

    async def _check_steering(self, slot: Slot, turn: Turn) -> None:
        if self._steering and turn.placement is Placement.STEERED:
            with reported("the cache failed", turn.outcome.notes.append):
                await self._steering.check(slot, turn)
