"""Requests that are cached although they cannot name their slot: Anthropic's, on builds that ignore our fields there.

The engine takes the slot whose tokens are most like the prompt. So we have it read all but the prompt's last token in
the slot that we chose. That slot then also holds nothing past the prompt, which --cache-reuse could move.
"""

from __future__ import annotations

from collections import deque

from ...engines.servers.engine import TokenEngine
from .prompts import Prompts
from .reading import Reader
from .saver import Saver
from .scheduler import Scheduler
from .slot import Slot
from .turn import Turn

_MOST_FAILURES = 64
_REASON = "this build chooses the slot itself on this route"


class Steering:
    def __init__(
        self, engine: TokenEngine, scheduler: Scheduler, saver: Saver, prompts: Prompts, reader: Reader
    ) -> None:
        self._engine, self._scheduler, self._saver, self._prompts = engine, scheduler, saver, prompts
        self._reader = reader
        # The conversations for which it has failed. If that goes on, the engine reads them twice in each turn.
        self._failed: deque[list[bytes]] = deque(maxlen=_MOST_FAILURES)

    def why_not(self, turn: Turn) -> str:
        """Empty if the turn can be steered."""
        description = self._engine.description
        if description.has_adapters and description.slots > 1:
            return f"{_REASON}: update it, or use -np 1"
        return f"{_REASON}, and did not take ours" if self._failed.count(_beginning_of(turn)) > 1 else ""

    async def clear_the_way(self, turn: Turn) -> None:
        """Empty the free slots that the engine might prefer to ours, and those in which it must find nothing."""
        for slot in self._scheduler.free:
            if not slot.is_private_to(turn.owner):
                await self._saver.evict_free(slot, turn.connection)
        tokens = (await self._prompts.of(turn)).tokens
        for slot in self._scheduler.free:
            if (await self._reader.overlap(slot, tokens.cut(0, len(tokens) - 1))).may_have_all:
                await self._saver.evict_free(slot, turn.connection)

    async def steer(self, slot: Slot, turn: Turn) -> None:
        tokens = (await self._prompts.of(turn)).tokens
        if len(tokens) > 1 and not tokens.media:
            await self._reader.read(slot, turn, tokens.cut(0, len(tokens) - 1))

    async def check(self, slot: Slot, turn: Turn) -> None:
        """Call it once the turn is answered. The engine took our slot as we left it if it read just one token."""
        reply, expected = turn.client.reply, len(turn.prompt.tokens) if turn.prompt else None
        if reply.prompt_tokens != expected or reply.prompt_tokens != reply.reused_tokens + 1:
            self._failed.append(_beginning_of(turn))
            for each in (slot, *self._scheduler.free):
                if each.is_private_to(turn.owner):
                    each.mark_foreign(turn.owner, turn.request.api)
        elif turn.adapters:
            # The request could not name its adapters either, and a client may have changed them meanwhile.
            content = slot.content
            slot.mark_foreign(turn.owner, turn.request.api)
            if content and await self._engine.adapters(turn.connection, None) == turn.adapters:
                slot.mark_unsaved(content)


def _beginning_of(turn: Turn) -> list[bytes]:
    return turn.conversation.digests[: turn.conversation.first_question_end]
