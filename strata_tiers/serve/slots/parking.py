"""How a slot gets into the cache: as rows and states, or as a whole file.

It takes two steps. The save needs the slot, and stops the engine. The park then reads the saved file in the background.
"""

from __future__ import annotations

import abc
import asyncio
import enum
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from ...engines.llama import mapping
from ...engines.llama.slot_file import SlotFile, parse
from ...engines.servers.engine import Engine, TokenEngine
from ...engines.servers.scratch import ScratchFile
from ...engines.servers.tokens import Tokens
from ..clients import chats
from ..clients.conversation import Conversation
from ..stores.files import FileStore
from ..stores.rows import RowStore, Stop
from . import plans
from .prompts import Prompts
from .slot import Content, Slot
from .turn import Turn

Park = Callable[[], Awaitable[None]]

_MOST_BRANCHES = 16
_CHECKPOINTS_BEYOND_KNOWN = 2  # The engine also takes some where a user's message begins.


class Occasion(enum.Enum):
    IDLE = "nobody is waiting, and the save is cut short if somebody comes"
    STAYING = "the conversation will go on in this slot"
    LEAVING = "the slot is about to be overwritten, or the engine to end"
    FORK = "the slot holds just a prefix that other conversations share"


@dataclass(frozen=True)
class Saving:
    """One save. Whoever asks for it removes its `files` after the park."""

    slot: Slot
    occasion: Occasion
    is_anyone_waiting: Callable[[], bool]
    files: list[ScratchFile]


class Parker(abc.ABC):
    @abc.abstractmethod
    async def save(self, saving: Saving) -> Park | None:
        """The caller has the slot to itself, and it is one that needs saving. Returns the second step, if any."""

    async def would_bury(self, content: Content, turn: Turn) -> bool:
        """Whether the conversation's next turn destroys something that only a save before it would keep."""
        return False


class FileParker(Parker):
    def __init__(self, engine: Engine, store: FileStore) -> None:
        self._engine, self._store = engine, store

    async def save(self, saving: Saving) -> Park | None:
        slot, description = saving.slot, self._engine.description
        turn = slot.turns[0]
        # A whole file does not show whose it is. It is safe to store only if all the suspects are one conversation.
        if not slot.content and (len(slot.turns) < 2 or not slot.turns[-1].continues(turn)):
            slot.forget()
            return None
        content, conversation = slot.content or Content(turn, 0), turn.conversation
        has_images = bool(conversation.chat and chats.media_of(conversation.chat))
        is_too_short = not conversation.digests or 0 < content.length < self._store.min_tokens
        if is_too_short or (has_images and not description.caches_images):
            slot.mark_saved(content)
            return None
        file = await self._engine.save(turn.connection, slot.number, content.length * description.token_bytes)
        if not file:
            slot.mark_empty()
            return None
        saving.files.append(file)
        slot.mark_saved(content)
        return partial(asyncio.to_thread, self._store.store, conversation, turn.salt, file.path, content.length)


@dataclass(frozen=True, eq=False)
class _Branch:
    """The tokens that were last parked of a conversation."""

    conversation: Conversation
    salt: bytes
    tokens: Tokens


@dataclass(frozen=True)
class _Rewound:
    """A second save, of the slot taken back to a stop."""

    file: SlotFile
    stop: Stop


class RowParker(Parker):
    """A hybrid or sliding-window model resumes only where its state was taken. The end of a reply is seldom such a
    place, because templates drop the model's thinking from earlier turns."""

    def __init__(self, engine: TokenEngine, store: RowStore, prompts: Prompts) -> None:
        self._engine, self._store, self._prompts = engine, store, prompts
        self._has_state = store.codec.has_state
        self._branches: deque[_Branch] = deque(maxlen=_MOST_BRANCHES)

    async def would_bury(self, content: Content, turn: Turn) -> bool:
        """True if this turn begins a tool loop whose thinking the template later drops.

        The next user's turn then needs the state from before the loop, which only a save now can get.
        """
        if not self._has_state or self._engine.saves_checkpoints:
            return False
        begins_loop = turn.conversation.is_in_tool_loop and not content.turn.conversation.is_in_tool_loop
        return begins_loop and await self._prompts.drops_tool_loop(turn)

    async def save(self, saving: Saving) -> Park | None:
        slot = saving.slot
        file = await self._engine.save(slot.turns[-1].connection, slot.number, self._expected_bytes(slot))
        if not file:
            slot.mark_empty()
            return None
        saving.files.append(file)
        parsed = await asyncio.to_thread(_read, file)
        content = slot.content or await self._content_by_tokens(slot.turns, parsed.tokens)
        if not content:
            slot.forget()
            return None
        content = replace(content, tokens=parsed.tokens, length=len(parsed.tokens))
        if self._engine.saves_checkpoints:
            content = replace(content, checkpoints=[checkpoint.tokens for checkpoint in parsed.checkpoints])
        slot.mark_saved(content)
        if saving.occasion is Occasion.FORK:
            return partial(self._park, content.turn, parsed, [Stop(len(parsed.tokens), keep=True)])
        needs_rewind = self._has_state and not self._engine.saves_checkpoints
        earlier = await self._save_earlier(saving, content, parsed) if needs_rewind else None
        return partial(self._park_turn, content, parsed, earlier)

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

    async def _save_earlier(self, saving: Saving, content: Content, whole: SlotFile) -> _Rewound | None:
        """The file has no checkpoints. So take the engine back to where the next turn resumes, and save again."""
        slot, turn = saving.slot, content.turn
        trusted, prompt = await self._trusted_tokens(content, whole.tokens), (await self._prompts.of(turn)).tokens
        stops = await self._prompts.next_turn_stops(turn)
        stop = plans.stop_to_rewind_to(stops, len(prompt), trusted)
        if not stop or self._store.codec.reaches(whole, stop.tokens):
            return None
        if saving.occasion is Occasion.IDLE and saving.is_anyone_waiting():
            slot.mark_unsaved(content)
            return None
        keeps_reply = saving.occasion is not Occasion.LEAVING and await self._is_reply_wanted(content, stops, trusted)
        tokens, put_back = prompt.cut(0, stop.tokens), saving.files[0] if keeps_reply else None
        slot.doubt()
        size = self._store.codec.file_bytes(len(tokens), 0)
        file = await self._engine.save_earlier(turn.connection, slot.number, tokens, turn.adapters, size, put_back)
        after = content if keeps_reply else Content(turn, len(tokens), tokens)
        slot.mark_saved(plans.after_reading(content, after, len(tokens), []))
        if not file:
            return None
        saving.files.append(file)
        parsed = await asyncio.to_thread(_read, file)
        return _Rewound(parsed, replace(stop, tokens=parsed.tokens.common(prompt)))

    async def _park_turn(self, content: Content, file: SlotFile, earlier: _Rewound | None) -> None:
        turn, trusted = content.turn, await self._trusted_tokens(content, file.tokens)
        if not self._has_state:
            await self._park(turn, file, [Stop(trusted)])
            return
        if earlier:
            await self._park(turn, earlier.file, [earlier.stop])
        stops = await self._stops(content, trusted)
        await self._park(turn, file, [replace(stop, tokens=min(stop.tokens, trusted)) for stop in stops])
        await self._leave_dead_branches(turn, file.tokens)

    async def _stops(self, content: Content, trusted: int) -> list[Stop]:
        turn, prompt = content.turn, (await self._prompts.of(content.turn)).tokens
        next_turn = await self._prompts.next_turn_stops(turn)
        # A state at the prompt's very end would not serve the same prompt again, of which one token must be read.
        stops = [replace(stop, tokens=min(stop.tokens, len(prompt) - 1)) for stop in next_turn]
        if await self._is_reply_wanted(content, next_turn, trusted):
            stops.append(Stop(trusted))
        if self._engine.saves_checkpoints or self._store.codec.has_only_windows:  # The file may reach further back.
            further_back = [Stop(await self._prompts.opening_end(turn), keep=True)]
            # An edit of the last question can resume from the turn before it, unless that turn was never saved.
            before_reply = turn.conversation.last_question - 1
            if not any(len(branch.conversation.digests) >= before_reply for branch in self._branches_before(turn)):
                further_back.append(Stop(await self._prompts.last_question_start(turn)))
            for stop in further_back:
                prefix = prompt.cut(0, stop.tokens)
                match = await asyncio.to_thread(self._store.match, prefix, turn.salt, with_last_token=True)
                if plans.is_worth_a_state(stop.tokens, match.tokens):
                    stops.append(stop)
        return stops

    async def _park(self, turn: Turn, file: SlotFile, stops: Sequence[Stop]) -> None:
        await asyncio.to_thread(self._store.park, file, turn.salt, stops, turn.conversation.title)

    def _branches_before(self, turn: Turn) -> list[_Branch]:
        own = [branch for branch in self._branches if branch.salt == turn.salt]
        return [branch for branch in own if turn.conversation.continues(branch.conversation)]

    async def _leave_dead_branches(self, turn: Turn, tokens: Tokens) -> None:
        """If this turn has rewritten the end of the last one, such as a tool loop, the states there never hit again."""
        earlier = self._branches_before(turn)
        for branch in earlier:
            self._branches.remove(branch)
        self._branches.append(_Branch(turn.conversation, turn.salt, tokens))
        for branch in earlier:
            shared = branch.tokens.common(tokens)
            if shared < min(len(branch.tokens), len(tokens)):
                await asyncio.to_thread(self._store.drop_states, branch.tokens, turn.salt, shared)


def _read(file: ScratchFile) -> SlotFile:
    return parse(mapping.mapped(file.path))
