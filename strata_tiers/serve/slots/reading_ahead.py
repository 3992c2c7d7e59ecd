"""Prepares a slot for a conversation's next turn while the person types.

A template that drops old thinking writes the last turn anew once the person speaks, with its whole tool loop. All of
the next prompt but its question is known as soon as the model has answered, so the idle engine can read it then. And if
a side request has had to take a conversation's slot, the conversation is put back.

A wrong guess costs only the work: the engine compares the real prompt with the slot again.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from ...engines.servers.engine import Engine
from ...engines.servers.tokens import Tokens
from ..clients.answers import answer_of
from ..clients.reply import Reply
from ..clients.threads import Purpose
from ..tasks import Gone
from . import plans
from .loading import Loader
from .parking import Occasion
from .prompts import Prompts
from .reading import Reader
from .saver import Saver
from .scheduler import Scheduler
from .slot import Slot
from .turn import Turn, TurnOutcome, TurnPrompt

log = logging.getLogger("strata_tiers")

_POLL_S = 0.05
# A batch takes far longer than expected if the engine has lost the checkpoint from which we thought it would go on.
_LEAST_PATIENCE_S, _PATIENCE_BATCHES = 3.0, 2


class _NoClient:
    """Stands in for the client of an expected turn, which has none because no request has been sent for it."""

    def __init__(self) -> None:
        self.reply, self.gone, self.stream_id = Reply(), asyncio.Event(), ""

    async def forward(self, content: bytes, *, outlives_client: bool = False) -> None:
        raise Gone

    async def answer(self, status: int, content: bytes) -> None:
        raise Gone

    async def start_pings(self, interval_s: float) -> None:
        raise Gone


class ReadAhead:
    def __init__(
        self, engine: Engine, scheduler: Scheduler, saver: Saver, loader: Callable[[], Loader],
        prompts: Prompts | None, reader: Reader | None,
    ) -> None:  # fmt: skip
        """`prompts` and `reader` are None for an engine that shows no tokens. Its conversations are only put back."""
        self._engine, self._scheduler, self._saver, self._loader = engine, scheduler, saver, loader
        self._prompts, self._reader = prompts, reader
        self._to_prepare: dict[Slot, Turn] = {}  # Each slot with the last turn of the conversation that it is for.
        self.token_s = 0.0  # How long the engine takes to read a token, or 0 if that is not known.
        self.read_tokens = 0

    @property
    def batch_s(self) -> float:
        return self._engine.description.batch_tokens * self.token_s

    @property
    def has_work(self) -> bool:
        return bool(self._to_prepare)

    def after_turn(self, slot: Slot, turn: Turn) -> None:
        """Call it when a request has ended in a slot."""
        if turn.purpose is Purpose.SIDE and turn.is_cached:
            return
        self._to_prepare.pop(slot, None)
        is_answered = slot.content is not None and slot.content.turn is turn and slot.content.is_answered
        if is_answered and turn.purpose is Purpose.MAIN and turn.conversation.chat:
            self._to_prepare[slot] = turn

    def before_side_request(self, slot: Slot, side_request: Turn) -> None:
        """Call it before a side request overwrites a slot."""
        content = slot.content
        if content and content.turn.purpose is Purpose.MAIN and content.turn.salt == side_request.salt:
            self._to_prepare.setdefault(slot, content.turn.as_sent)

    async def run(self, may_go_on: Callable[[], bool]) -> None:
        """Prepare the slots, the latest first. Whatever is left when it may not go on is kept for the next call."""
        for slot, turn in reversed(list(self._to_prepare.items())):
            if may_go_on() and slot in self._scheduler.free:
                try:
                    with self._scheduler.borrowing(slot), suppress(Gone):
                        await self._prepare(slot, turn, may_go_on)
                finally:
                    if may_go_on() and self._to_prepare.get(slot) is turn:
                        del self._to_prepare[slot]

    async def _prepare(self, slot: Slot, turn: Turn, may_go_on: Callable[[], bool]) -> None:
        content = slot.content
        if not content or content.turn.salt != turn.salt:
            return
        is_displaced = content.turn.purpose is Purpose.SIDE
        if not is_displaced and not _holds(slot, turn):
            return
        tokens = await self._rewritten_prompt(turn)
        prompt = TurnPrompt(tokens) if tokens else turn.prompt
        expected = replace(turn, client=_NoClient(), outcome=TurnOutcome(), prompt=prompt, expected_after=turn)
        if not may_go_on():
            return
        if is_displaced:
            await self._saver.save(slot, Occasion.LEAVING)
        elif not tokens or not await self._pays(slot, tokens) or not await self._may_overwrite(slot, turn):
            return
        if may_go_on():
            await self._loader().load(slot, expected)
        if tokens and _holds(slot, turn):
            await self._read_in_batches(slot, expected, tokens, may_go_on)

    async def _may_overwrite(self, slot: Slot, turn: Turn) -> bool:
        """Whether reading ahead may overwrite the end of the slot. It saves the slot first, if that is still needed.

        A retry of a tool loop's last step needs that end, and so does a "continue" of a reply that was cut short.
        """
        is_after_loop = not turn.conversation.ends_with_question
        has_begun = slot.content is not None and slot.content.turn.is_expected
        if has_begun or not slot.needs_saving or not (is_after_loop or turn.client.reply.is_cut_short):
            return True
        if self._saver.timing.given_idle_s is None:
            await self._saver.save(slot, Occasion.LEAVING_IDLY)
            return True
        # With --idle we may not save yet. After a tool loop, read ahead all the same and give up the cheap retry.
        # After a reply that was only cut short, the gain would be smaller than the loss.
        return is_after_loop

    async def _rewritten_prompt(self, turn: Turn) -> Tokens | None:
        """What the next prompt will begin with. None if that is not known, or if it goes on from this turn's prompt."""
        reply = turn.client.reply
        if not self._prompts or reply.calls_tool or not reply.is_answered:
            return None
        if (body := reply.content) is None:
            return None
        answer = answer_of(turn.request.api, body, is_stream=reply.is_stream)
        tokens, prompt = await self._prompts.next_turn(turn, answer), await self._prompts.of(turn)
        context = self._engine.description.context
        if tokens is None or tokens.media or not prompt.is_whole or (context and len(tokens) >= context):
            return None
        return tokens if tokens.common(prompt.tokens) < min(len(tokens), len(prompt.tokens)) else None

    async def _pays(self, slot: Slot, tokens: Tokens) -> bool:
        assert self._reader
        return len(tokens) - (await self._reader.overlap(slot, tokens)).usable_tokens >= plans.LEAST_STATE_TOKENS

    async def _read_in_batches(self, slot: Slot, turn: Turn, tokens: Tokens, may_go_on: Callable[[], bool]) -> None:
        """Each batch is a call of its own. Closing one long call would stop the engine later, at an unknown token."""
        assert self._reader
        end = (await self._reader.overlap(slot, tokens)).usable_tokens
        watching = asyncio.create_task(self._cancel_if_too_slow(turn))
        try:
            while end < len(tokens) and may_go_on():
                end = min(end + self._engine.description.batch_tokens, len(tokens))
                await self._reader.read(slot, turn, tokens.cut(0, end))
        finally:
            watching.cancel()
            if turn.outcome.read_by_us:
                self.read_tokens += turn.outcome.read_by_us
                log.info("%s", f"slot {slot.number}: read {turn.outcome.read_by_us:,} tokens ahead")

    async def _cancel_if_too_slow(self, turn: Turn) -> None:
        """A read is cancelled when its turn's client has gone, so this says that of the client which does not exist."""
        while not self._scheduler.has_requests:
            await asyncio.sleep(_POLL_S)
        await asyncio.sleep(max(_LEAST_PATIENCE_S, _PATIENCE_BATCHES * self.batch_s))
        turn.client.gone.set()


def _holds(slot: Slot, turn: Turn) -> bool:
    """Whether the slot has this turn, or what we have already prepared of the turn after it."""
    return slot.content is not None and slot.content.turn.as_sent is turn
