"""The places in a prompt at which the engine stops on its way, because a model's state can be had only there.

At some, the slot is saved at once. At others it is enough to pause: the engine takes a checkpoint near the end of each
prompt that it reads, and a later save gets the state from that.
"""

from __future__ import annotations

from ...engines.servers.engine import Memory, TokenEngine
from ...engines.servers.tokens import Tokens
from . import plans
from .parking import Occasion
from .prompts import UNSETTLED_TOKENS, Prompts
from .reading import Reader
from .saver import Saver
from .slot import Slot
from .turn import Turn

_USUAL_REPLY_TOKENS = 256


class Waypoints:
    """Its caller has the slot to itself, and has restored what the cache has of the prompt."""

    def __init__(self, engine: TokenEngine, saver: Saver, prompts: Prompts, reader: Reader) -> None:
        self._engine, self._saver, self._prompts, self._reader = engine, saver, prompts, reader

    async def visit(self, slot: Slot, turn: Turn, matched_tokens: int) -> None:
        """`matched_tokens` is how far the prompt agrees with one that is stored."""
        prompt, have_tokens = (await self._prompts.of(turn)).tokens, max(turn.outcome.held, turn.outcome.restored)
        # A token has at least one byte, so this tells without tokenizing the opening that we are past it.
        is_in_opening = have_tokens < turn.conversation.opening_bytes
        openings = await self._prompts.opening_ends(turn) if is_in_opening else []
        for place in plans.shared_places(openings, matched_tokens, have_tokens, prompt):
            await self._reader.read(slot, turn, prompt.cut(0, place))
            # Where another conversation parts from this one, a third may be about to. It cannot wait for a later save.
            if place == matched_tokens or not self._engine.saves_checkpoints:
                await self._saver.save(slot, Occasion.KEPT_STOP)
            have_tokens = place
        pause = await self._pause_near_end(turn, prompt, have_tokens)
        if pause - have_tokens >= plans.LEAST_STATE_TOKENS and not prompt.cut(0, pause).media:
            await self._reader.read(slot, turn, prompt.cut(0, pause))
        await self.save_before_reply(slot, turn, len(prompt))

    async def _pause_near_end(self, turn: Turn, prompt: Tokens, have_tokens: int) -> int:
        """Where the next prompt may part from this one although the engine would take no checkpoint there, or 0."""
        if not turn.conversation.chat:
            # The next raw prompt may differ from this one in its last tokens, before the engine's last checkpoint.
            # A pause just after the place where they begin makes it take one just before that place.
            return len(prompt) - UNSETTLED_TOKENS + 2
        if turn.conversation.ends_with_question and len(prompt) - have_tokens > plans.NEAR_END_TOKENS:
            return await self._prompts.last_question_start(turn)  # The person may edit it.
        return 0

    async def save_before_reply(self, slot: Slot, turn: Turn, most_tokens: int) -> None:
        """If a save would be overdue after the reply, make it now. `most_tokens` is at least the prompt's length.

        This is for files that have only the last state. After the reply, a save of those takes a rewind, a second save
        and a restore.
        """
        stored_tokens = max(slot.content.stored_tokens if slot.content else 0, turn.outcome.in_cache or 0)

        def is_overdue(tokens: int) -> bool:
            return self._saver.timing.is_overdue(tokens + _USUAL_REPLY_TOKENS, stored_tokens)

        if self._engine.saves_checkpoints or self._engine.memory is not Memory.STATE or not is_overdue(most_tokens):
            return
        prompt = (await self._prompts.of(turn)).tokens
        if not is_overdue(len(prompt)) or prompt.media:
            return
        stop = plans.stop_to_rewind_to(await self._prompts.next_turn_stops(turn), len(prompt), len(prompt))
        if stop and stop.tokens > stored_tokens:
            await self._reader.read(slot, turn, prompt.cut(0, stop.tokens))
            await self._saver.save(slot, Occasion.KEPT_STOP if stop.keep else Occasion.STOP)
