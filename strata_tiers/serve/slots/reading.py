"""Has the engine read a part of a turn's prompt before the request itself is sent."""

from __future__ import annotations

import time
from collections.abc import Awaitable

from ...engines.servers.engine import TokenEngine
from ...engines.servers.tokens import Tokens
from ..tasks import unless
from . import plans, timing
from .prompts import Prompts
from .slot import Content, Slot, Unknown
from .stages import Stage
from .turn import Turn


class Reader:
    """Its caller has the slot to itself, and the slot holds only rows of the turn's salt."""

    def __init__(self, engine: TokenEngine, prompts: Prompts) -> None:
        self._engine, self._prompts = engine, prompts

    async def overlap(self, slot: Slot, tokens: Tokens) -> plans.Overlap:
        content = slot.last_content
        if not content:
            # After an error, such as that of a read of ours, the slot may hold anything of its suspects' prompts.
            return plans.Overlap(may_have_all=isinstance(slot.state, Unknown) and bool(slot.turns))
        held = await self.tokens_in(content)
        return plans.overlap(content, held, tokens, self._engine.memory, self._engine.description.checkpoint_margin)

    async def tokens_in(self, content: Content) -> Tokens:
        """All of them if a file has shown them, and otherwise those of the prompt."""
        return content.tokens if content.tokens is not None else (await self._prompts.of(content.turn)).tokens

    async def read(self, slot: Slot, turn: Turn, tokens: Tokens) -> None:
        """Leave exactly these tokens in the slot."""
        held = slot.content.tokens if slot.content else None
        if held is not None and len(held) == len(tokens) == held.common(tokens):
            return
        rewinds = (await self.overlap(slot, tokens)).may_have_all
        reading = self._engine.read(turn.connection, slot.number, tokens, turn.adapters, rewinds=rewinds)
        await self._run(slot, turn, reading, len(tokens), tokens)

    async def prepare_rewind(self, slot: Slot, turn: Turn) -> None:
        """Call it last before the request is sent."""
        if self._engine.must_prepare_every_request:
            tokens = (await self._prompts.of(turn)).tokens
            turn.client.reply.assume_all_but_one_reused(len(tokens))
            await self._prepare(slot, turn, tokens)
        elif turn.prompt and self._engine.must_prepare_rewind:
            tokens = turn.prompt.tokens
            if (await self.overlap(slot, tokens)).may_have_all:
                await self._prepare(slot, turn, tokens)

    async def _prepare(self, slot: Slot, turn: Turn, tokens: Tokens) -> None:
        reading = self._engine.prepare_rewind(turn.connection, slot.number, tokens, turn.adapters)
        await self._run(slot, turn, reading, len(tokens), None)

    async def _run(self, slot: Slot, turn: Turn, reading: Awaitable[int], length: int, tokens: Tokens | None) -> None:
        slot.begin(turn)
        started = time.monotonic()
        try:
            with turn.outcome.timeline.during(Stage.READING):
                reused = await unless(turn.client.gone, reading)
        except BaseException:
            slot.end_in_doubt()
            raise
        stored_tokens = min(length, timing.stored_after(slot.last_content, turn, reused))
        content = Content(turn, length, tokens, stored_tokens=stored_tokens)
        slot.end_with(plans.after_reading(slot.last_content, content, reused, self._engine.checkpoints_of(length)))
        turn.outcome.read_by_us += length - reused
        turn.outcome.read_by_us_s += time.monotonic() - started
