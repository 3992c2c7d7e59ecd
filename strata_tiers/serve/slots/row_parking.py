"""Saves a slot, and parks it as rows and as the states from which later prompts will go on."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from ...engines.servers.engine import TokenEngine
from ...engines.servers.row_codec import ParsedFile
from ...engines.servers.tokens import Tokens
from ..stores.rows import RowStore, Stop
from . import plans
from .parking import Occasion, Park, Parker, Saving
from .prompts import Prompts
from .slot import Content, Slot
from .turn import Turn

_CHECKPOINTS_BEYOND_KNOWN = 2  # The engine also takes some where a user's message begins.


@dataclass(frozen=True)
class _Rewound:
    """One more save, of the slot taken back to a stop."""

    file: ParsedFile
    stop: Stop


class RowParker(Parker):
    """A hybrid or sliding-window model resumes only where its state was taken. The end of a reply is seldom such a
    place, because templates drop the model's thinking from earlier turns."""

    def __init__(self, engine: TokenEngine, store: RowStore, prompts: Prompts) -> None:
        self._engine, self._store, self._prompts = engine, store, prompts
        self._has_state = store.codec.has_state

    async def must_save_before(self, content: Content, turn: Turn) -> bool:
        """True if this turn begins a tool loop whose thinking the template later drops.

        The next user's turn then needs the state from before the loop, which only a save now can get.
        """
        if not self._has_state or self._engine.saves_checkpoints:
            return False
        begins_loop = turn.conversation.is_in_tool_loop and not content.turn.conversation.is_in_tool_loop
        is_at_stake = plans.is_worth_a_state(content.turn.client.reply.prompt_tokens or 0, content.stored_tokens)
        return begins_loop and is_at_stake and await self._prompts.drops_tool_loop(turn)

    async def save(self, saving: Saving) -> Park | None:
        slot = saving.slot
        file = await self._engine.save(slot.turns[-1].connection, slot.number, self._expected_bytes(slot))
        if not file:
            slot.mark_empty()
            return None
        saving.files.append(file)
        parsed = await asyncio.to_thread(self._store.codec.read, file.path)
        content = slot.content or await self._content_by_tokens(slot.turns, parsed.tokens)
        if not content:
            slot.forget()
            return None
        content = replace(content, tokens=parsed.tokens, length=len(parsed.tokens))
        if self._engine.saves_checkpoints:
            content = replace(content, checkpoints=parsed.checkpoint_tokens)
        slot.mark_saved(content)
        if saving.occasion in (Occasion.STOP, Occasion.KEPT_STOP):
            stop = Stop(len(parsed.tokens), keep=saving.occasion is Occasion.KEPT_STOP)
            return partial(self._park, content.turn, parsed, [stop])
        needs_rewind = self._has_state and not self._engine.saves_checkpoints and not content.turn.is_expected
        rewound = await self._save_earlier(saving, content, parsed) if needs_rewind else []
        return partial(self._park_turn, content, parsed, rewound)

    def _expected_bytes(self, slot: Slot) -> int:
        content = slot.content
        tokens = content.length if content else self._engine.description.context or 0
        checkpoints = len(content.checkpoints if content else ()) + _CHECKPOINTS_BEYOND_KNOWN
        return self._store.codec.file_bytes(tokens, checkpoints if self._engine.saves_checkpoints else 0)

    async def _content_by_tokens(self, suspects: Sequence[Turn], held: Tokens) -> Content | None:
        """Which request the slot holds, after an error or a cancel."""
        best, most_tokens = None, 0
        for turn in suspects:
            if await self._prompts.shared(turn, held):
                tokens = await self._trusted_tokens(Content(turn, 0), held)
                if tokens > most_tokens:
                    best, most_tokens = turn, tokens
        return Content(best, len(held), checkpoints=self._engine.checkpoints_of(most_tokens)) if best else None

    async def _trusted_tokens(self, content: Content, held: Tokens) -> int:
        await self._prompts.learn_images(content.turn, held)
        prompt = await self._prompts.of(content.turn)
        return plans.trusted_tokens(held, prompt.tokens, is_whole=prompt.is_whole, is_answered=content.is_answered)

    async def _is_reply_wanted(self, content: Content, stops: Sequence[Stop], trusted: int) -> bool:
        """Whether to park the state at the slot's end: only if a later prompt may begin with all that it holds.

        A state that never hits does harm too, because thinning would keep it in place of the useful one before it.
        """
        prompt_tokens = len((await self._prompts.of(content.turn)).tokens)
        if trusted < prompt_tokens:
            return True  # The prompt was cut short, and the client is likely to send it again.
        return plans.is_reply_wanted(
            content.turn.conversation, stops, prompt_tokens, trusted - prompt_tokens,
            is_cut_short=content.turn.client.reply.is_cut_short,
        )  # fmt: skip

    async def _stored_before(self, turn: Turn, tokens: int) -> int:
        """The largest position in the prompt, up to `tokens`, at which the cache has a state."""
        prefix = (await self._prompts.of(turn)).tokens.cut(0, tokens)
        return (await asyncio.to_thread(self._store.match, prefix, turn.salt, with_last_token=True)).tokens

    async def _stops_to_rewind_to(self, content: Content, whole: ParsedFile, trusted: int) -> list[Stop]:
        """Those that the cache lacks. The latest is first, because going back drops the engine's later checkpoints."""
        turn, stops = content.turn, list[Stop]()
        prompt_tokens = len((await self._prompts.of(turn)).tokens)
        if trusted < prompt_tokens:
            return []
        next_turn = await self._prompts.next_turn_stops(turn)
        further_back = [stop for stop in next_turn if not plans.is_near_end(stop, prompt_tokens)]
        for stop in sorted([Stop(await self._prompts.last_question_start(turn)), *further_back]):
            if plans.can_go_back_cheaply(content, stop.tokens):
                before = max([await self._stored_before(turn, stop.tokens), *(each.tokens for each in stops)])
                if plans.is_worth_a_state(stop.tokens, before):
                    stops.append(stop)
        near_end = plans.stop_to_rewind_to(next_turn, prompt_tokens, trusted)
        if near_end and await self._stored_before(turn, near_end.tokens) < near_end.tokens:
            stops.append(near_end)
        return [stop for stop in reversed(stops) if not self._store.codec.reaches(whole, stop.tokens)]

    async def _is_whole_needed(self, saving: Saving, content: Content, stop: Stop, trusted: int) -> bool:
        """Whether the conversation's next turn needs more in its slot than the tokens up to this stop."""
        if saving.occasion in (Occasion.LEAVING, Occasion.LEAVING_IDLY):
            return False
        if not plans.is_near_end(stop, len((await self._prompts.of(content.turn)).tokens)):
            return True
        return await self._is_reply_wanted(content, await self._prompts.next_turn_stops(content.turn), trusted)

    async def _save_earlier(self, saving: Saving, content: Content, whole: ParsedFile) -> list[_Rewound]:
        """The file has no checkpoints. So take the engine back to where later prompts resume, and save again."""
        slot, turn, rewound = saving.slot, content.turn, []
        trusted, prompt = await self._trusted_tokens(content, whole.tokens), (await self._prompts.of(turn)).tokens
        stops = await self._stops_to_rewind_to(content, whole, trusted)
        may_be_cut_short = saving.occasion in (Occasion.IDLE, Occasion.LEAVING_IDLY)
        if stops and may_be_cut_short and saving.is_anyone_waiting():
            slot.mark_unsaved(content)
            return []
        whole_file = saving.files[0]
        while stops:
            stop = stops.pop(0)
            if may_be_cut_short and saving.is_anyone_waiting():
                stops.clear()  # Those further back are only for an edit.
            must_restore = not stops and await self._is_whole_needed(saving, content, stop, trusted)
            tokens, put_back = prompt.cut(0, stop.tokens), whole_file if must_restore else None
            slot.doubt()
            size = self._store.codec.file_bytes(len(tokens), 0)
            file = await self._engine.save_earlier(turn.connection, slot.number, tokens, turn.adapters, size, put_back)
            after = content if must_restore else Content(turn, len(tokens), tokens)
            slot.mark_saved(plans.after_reading(content, after, len(tokens), []))
            if file:
                saving.files.append(file)
                parsed = await asyncio.to_thread(self._store.codec.read, file.path)
                rewound.append(_Rewound(parsed, replace(stop, tokens=parsed.tokens.common(prompt))))
        return rewound

    async def _park_turn(self, content: Content, file: ParsedFile, rewound: Sequence[_Rewound]) -> None:
        turn, trusted = content.turn, await self._trusted_tokens(content, file.tokens)
        if not self._has_state:
            await self._park(turn, file, [Stop(trusted)])
            return
        for each in reversed(rewound):
            await self._park(turn, each.file, [each.stop])
        stops = [*await self._stops_near_end(content, trusted), *await self._stops_further_back(turn)]
        await self._park(turn, file, [replace(stop, tokens=min(stop.tokens, trusted)) for stop in stops])

    async def _stops_near_end(self, content: Content, trusted: int) -> list[Stop]:
        turn, prompt = content.turn, (await self._prompts.of(content.turn)).tokens
        if turn.is_expected:  # All of it was read so that the next turn could go on from there.
            return [Stop(trusted, keep=turn.conversation.has_tools and trusted == len(prompt))]
        next_turn = await self._prompts.next_turn_stops(turn)
        # A state at the prompt's very end would not serve the same prompt again, of which one token must be read.
        stops = [replace(stop, tokens=min(stop.tokens, len(prompt) - 1)) for stop in next_turn]
        if await self._is_reply_wanted(content, next_turn, trusted):
            stops.append(Stop(trusted))
        return stops

    async def _stops_further_back(self, turn: Turn) -> list[Stop]:
        """Those that a file reaches only through its checkpoints, or through the spare cells of a window."""
        if not self._engine.saves_checkpoints and not self._store.codec.has_only_windows:
            return []
        stops = [Stop(end, keep=True) for end in await self._prompts.opening_ends(turn)]
        stops.append(Stop(await self._prompts.last_question_start(turn)))
        return [
            stop for stop in stops if plans.is_worth_a_state(stop.tokens, await self._stored_before(turn, stop.tokens))
        ]

    async def _park(self, turn: Turn, file: ParsedFile, stops: Sequence[Stop]) -> None:
        is_any_kept = any(stop.keep for stop in stops)
        opening_tokens = max(await self._prompts.opening_ends(turn), default=0) if is_any_kept else 0
        await asyncio.to_thread(self._store.park, file, turn.salt, stops, turn.label, opening_tokens)
