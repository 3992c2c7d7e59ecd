"""How a conversation gets from the cache into a slot, if that pays: from rows and states, or from a whole file."""

from __future__ import annotations

import abc
import asyncio
import time
from http import HTTPStatus

from ...engines.servers.connection import EngineError
from ...engines.servers.engine import Engine, TokenEngine
from ...engines.servers.scratch import ScratchFile
from ...engines.servers.tokens import Tokens
from ...results import Matched, Usage
from ..stores.files import FileStore, StoredFile
from ..stores.rows import RowStore
from ..tasks import unless
from . import plans
from .parking import Occasion
from .prompts import Prompts
from .reading import Reader
from .saver import Saver
from .scheduler import Scheduler
from .slot import Content, Slot, Unsaved
from .turn import Parting, Turn, TurnPrompt
from .waypoints import Waypoints

_REMOVE_AFTER_S = 1.0
_QUOTED_TOKENS = 24
_REASONS = {
    "miss": "nothing stored begins like it",
    "media": "it has another image",
    "no_state": "no state is stored that late",
    "timeout": "the bucket did not answer",
}


class Loader(abc.ABC):
    def __init__(self, engine: Engine, saver: Saver) -> None:
        self._engine, self._saver = engine, saver

    @abc.abstractmethod
    async def load(self, slot: Slot, turn: Turn) -> None:
        """The caller has the slot to itself, and has saved what it holds of another conversation."""

    def after_turn(self, turn: Turn) -> None:  # noqa: B027
        """Call it when any request has ended in a slot."""

    async def _restore(self, slot: Slot, turn: Turn, file: ScratchFile, content: Content, usage: Usage) -> None:
        slot.forget()
        try:
            await self._engine.restore(turn.connection, slot.number, file, turn.adapters)
        except EngineError:
            await self._saver.erase(slot, turn.connection)
            raise
        slot.mark_saved(content)
        if usage.remote_bytes:
            turn.outcome.source = "remote"
        else:
            turn.outcome.source = "disk" if usage.disk_bytes else "RAM"


def _remove_later(file: ScratchFile) -> None:
    """Freeing a gigabyte takes a core for a while, which an engine on the CPU needs for the request's first token."""
    loop = asyncio.get_running_loop()
    loop.call_later(_REMOVE_AFTER_S, loop.run_in_executor, None, file.remove)


class FileLoader(Loader):
    def __init__(self, engine: Engine, saver: Saver, store: FileStore) -> None:
        super().__init__(engine, saver)
        self._store = store

    async def load(self, slot: Slot, turn: Turn) -> None:
        is_next = bool(slot.content and turn.continues(slot.content.turn))
        parks = [task for task, other in self._saver.pending.subjects.items() if turn.continues(other)]
        if parks and not is_next:
            await unless(turn.client.gone, asyncio.wait(parks))
        if not await self.restore(slot, turn) and not is_next and turn.outcome.reason != "damaged":
            turn.outcome.notes.append("no stored conversation has these messages")
            turn.outcome.reason, turn.outcome.in_cache = "miss", 0

    async def restore(self, slot: Slot, turn: Turn) -> bool:
        """Returns False if no file has more of the conversation than the slot."""
        held_messages = turn.shared_messages(slot.content.turn) if slot.content else 0
        stored = await asyncio.to_thread(self._store.find, turn.conversation, turn.salt, held_messages)
        if not stored:
            return False
        return await self._restore_file(slot, turn, stored)

    async def _restore_file(self, slot: Slot, turn: Turn, stored: StoredFile) -> bool:
        """Returns False if the file was damaged, or has been evicted since it was found."""
        started, file = time.monotonic(), self._engine.actions.new_file(stored.size_bytes)
        try:
            usage = await asyncio.to_thread(stored.write_to, file.path)
            if usage is None:
                turn.outcome.notes.append("its file was damaged or evicted")
                turn.outcome.reason = "damaged"
                return False
            await self._restore(slot, turn, file, Content(turn, stored.tokens), usage)
        except EngineError as error:
            # The engine will never take this file, as after an update. A shared context may only be too full for it.
            if error.status == HTTPStatus.BAD_REQUEST and not self._engine.description.shares_context:
                await asyncio.to_thread(stored.reject)
            raise
        finally:
            _remove_later(file)
        # How many of the file's tokens the prompt has is not known.
        turn.outcome.restored, turn.outcome.restore_s = 1, time.monotonic() - started
        return True


class RowLoader(Loader):
    def __init__(
        self, engine: TokenEngine, saver: Saver, scheduler: Scheduler, store: RowStore, prompts: Prompts,
        reader: Reader, whole_files: FileLoader | None,
    ) -> None:  # fmt: skip
        """`whole_files` are those that an earlier release may have stored, if it did not understand this model."""
        super().__init__(engine, saver)
        self._scheduler, self._store, self._prompts, self._whole_files = scheduler, store, prompts, whole_files
        self._reader, self._has_state = reader, store.codec.has_state
        self._waypoints = Waypoints(engine, saver, prompts, reader)

    async def load(self, slot: Slot, turn: Turn) -> None:
        outcome, content, context = turn.outcome, slot.content, self._engine.description.context
        if content and (new_bytes := plans.small_step_bytes(content, turn, has_state=self._has_state)) is not None:
            await self._saver.make_room(slot, turn.connection, content.length + new_bytes)
            await self._waypoints.save_before_reply(slot, turn, content.length + new_bytes)
            return
        prompt = await self._prompts.of(turn)
        if context and len(prompt.tokens) >= context:
            return  # The engine will refuse it.
        outcome.held = (await self._reader.overlap(slot, prompt.tokens)).usable_tokens
        await self._saver.make_room(slot, turn.connection, len(prompt.tokens))
        is_parking = bool(self._saver.pending.subjects)
        match = await self._best_match(turn, prompt)
        outcome.in_cache = None if is_parking else match.tokens
        outcome.parting = await self._parting(turn, prompt, match, content)
        is_mostly_new = max(match.tokens, outcome.held) < len(prompt.tokens) // 2
        if self._whole_files and is_mostly_new and await self._whole_files.restore(slot, turn):
            return
        if plans.restore_pays(match.tokens, outcome.held) and not turn.client.gone.is_set():
            await self._restore_rows(slot, turn, prompt.tokens, match)
        if match.matched >= outcome.held:
            self._explain(turn, prompt, match)
        if self._has_state and not turn.is_expected:
            await self._waypoints.visit(slot, turn, match.matched)

    async def _parting(self, turn: Turn, prompt: TurnPrompt, match: Matched, content: Content | None) -> Parting | None:
        """None if the prompt only goes on from an earlier one, or is like none. The slot has only the turn's salt."""
        if not prompt.is_whole or turn.is_expected:
            return None
        in_slot = await self._reader.tokens_in(content) if content else Tokens()
        at = in_slot.common(prompt.tokens)
        earlier = in_slot.ids[at : at + _QUOTED_TOKENS]
        if match.matched > at:
            at = match.matched
            if match.reason not in ("diverged", "no_state"):
                return None
            earlier = await asyncio.to_thread(self._store.stored_after_match, prompt.tokens, turn.salt, _QUOTED_TOKENS)
        if not len(earlier) or at >= len(prompt.tokens) - 1:
            return None
        return Parting(at, Tokens.of(earlier))

    async def _best_match(self, turn: Turn, prompt: TurnPrompt) -> Matched:
        """What is on its way to the cache, or only in another slot, is waited for if it has more of the prompt."""
        parks = dict(self._saver.pending.subjects)
        match = await self._match(turn, prompt)

        async def is_worth_waiting_for(other: Turn, tokens_to_save: int = 0) -> bool:
            shared = await self._prompts.shared(other, prompt.tokens) if other.salt == turn.salt else 0
            return plans.sharing_pays(shared - max(turn.outcome.held, match.tokens), tokens_to_save)

        for slot in self._scheduler.free:
            if isinstance(slot.state, Unsaved) and await is_worth_waiting_for(slot.state.content.turn, slot.length):
                await self._saver.save_free(slot, Occasion.STAYING)
                parks |= self._saver.pending.subjects
        useful = [task for task, other in parks.items() if await is_worth_waiting_for(other)]
        if not useful:
            return match
        await unless(turn.client.gone, asyncio.wait(useful))
        return await self._match(turn, prompt)

    async def _match(self, turn: Turn, prompt: TurnPrompt) -> Matched:
        # A match leaves the last token for the engine to read, unless our tokens stop at an image and more follows.
        return await asyncio.to_thread(self._store.match, prompt.tokens, turn.salt, with_last_token=not prompt.is_whole)

    async def _restore_rows(self, slot: Slot, turn: Turn, prompt: Tokens, match: Matched) -> None:
        started, outcome = time.monotonic(), turn.outcome
        file = self._engine.actions.new_file(self._store.codec.file_bytes(match.tokens, 0))
        try:
            restored = await asyncio.to_thread(
                self._store.rebuild, prompt, turn.salt, match, file.path, file.unmap_later
            )
            if not restored or restored.tokens < match.tokens:
                outcome.notes.append("a stored block was damaged, or could not be read")
                outcome.reason = "damaged"
            if restored and restored.tokens > outcome.held:
                content = Content(turn, restored.tokens, prompt.cut(0, restored.tokens), restored_at=restored.tokens)
                await self._restore(slot, turn, file, content, restored.usage)
                outcome.restored, outcome.restore_s = restored.tokens, time.monotonic() - started
        finally:
            _remove_later(file)

    def _explain(self, turn: Turn, prompt: TurnPrompt, match: Matched) -> None:
        outcome = turn.outcome
        # A state that is only a generation prompt short of the match is the normal case.
        is_near = match.reason == "no_state" and match.matched - match.tokens < plans.GENERATION_PROMPT_TOKENS
        if not is_near:
            if outcome.reason != "damaged":
                outcome.reason = match.reason
            if match.reason in _REASONS:
                outcome.notes.append(_REASONS[match.reason])
        if not prompt.is_whole:
            outcome.notes.append("it has a new image")
        elif match.reason == "diverged" or (match.reason == "no_state" and match.matched < len(prompt.tokens) - 1):
            outcome.diverged_at = match.matched
