"""How Strata's slot gets into the cache and back. It is found by its messages, as a whole file is, but kept as rows."""

from __future__ import annotations

import asyncio
import logging
from pathlib import Path

from ...engines.servers.engine import SessionEngine
from ...engines.servers.file_bytes import WHOLE_FILES, UnknownLayout
from ..stores.files import FileStore, StoredFile
from ..stores.sessions import SessionStore
from ..stores.turn_index import key_of
from ..tasks import unless
from . import plans
from .loading import FileLoader
from .own_memory import EarlierRequests, OwnMemory, usable_requests
from .parking import FileParker
from .saver import Saver
from .slot import Content, Slot
from .turn import Turn

log = logging.getLogger("strata_tiers")

_MOST_FILES_TRIED = 3


class SessionParker(FileParker):
    def __init__(self, engine: SessionEngine, whole_files: FileStore, sessions: SessionStore) -> None:
        super().__init__(engine, whole_files)
        self._session_engine = engine
        self._sessions = sessions
        self._has_warned = False
        self.keeps_rows = True  # Whether the latest file could be divided.

    async def must_save_before(self, content: Content, turn: Turn) -> bool:
        """True if this turn begins a tool loop whose thinking the template later drops.

        The person's next words then need the checkpoint from before the loop, and a later file would not have that.
        """
        begins_loop = turn.conversation.is_in_tool_loop and not content.turn.conversation.is_in_tool_loop
        is_at_stake = plans.is_worth_a_state(content.size, content.stored_tokens)
        return self.keeps_rows and self._session_engine.drops_thinking and begins_loop and is_at_stake

    async def may_leave_unsaved(self, content: Content, turn: Turn) -> bool:
        """Strata would switch at once, and park the conversation in its RAM. A few new tokens are not worth a wait."""
        if plans.save_pays(content.size, content.stored_tokens):
            return False
        return await self._session_engine.own_parking(turn.connection) is not None

    async def _turn_in_doubt(self, first: Turn, last: Turn) -> Turn:
        """The file may have some of the last turn's prompt, so it must not take the place of the first's own file."""
        is_first_stored = await asyncio.to_thread(self._sessions.has, first.conversation, first.salt)
        return last if is_first_stored else first

    def _park(self, content: Content, path: Path) -> None:
        turn, conversation = content.turn, content.turn.conversation
        may_begin_loop = conversation.has_tools and not conversation.is_in_tool_loop
        keep = may_begin_loop and self._session_engine.drops_thinking
        try:
            is_stored = self._sessions.store(conversation, turn.salt, path, turn.label, keep=keep)
        except UnknownLayout as error:
            self.keeps_rows = False
            self._warn_once(WHOLE_FILES.format(error))
            super()._park(content, path)
            return
        self.keeps_rows = True
        if is_stored:
            self._store.drop_all_of(conversation, turn.salt, self._sessions.wait)

    def _warn_once(self, warning: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            description = self._engine.description
            description.warnings.append(warning)
            log.warning("%s: %s", description.name, warning)


class SessionLoader(FileLoader):
    def __init__(self, engine: SessionEngine, saver: Saver, whole_files: FileStore, sessions: SessionStore) -> None:
        super().__init__(engine, saver, whole_files)
        self._session_engine = engine
        self._sessions = sessions
        self._memory = OwnMemory()
        self._turn_left_to_parking: Turn | None = None  # The last for which we counted on Strata's own parking.

    def _earlier_requests(self, turn: Turn) -> EarlierRequests:
        usable = usable_requests(turn.conversation, drops_thinking=self._session_engine.drops_thinking)
        return EarlierRequests(turn.conversation, turn.salt, usable)

    async def load(self, slot: Slot, turn: Turn) -> None:
        earlier, memory = self._earlier_requests(turn), self._memory
        messages_in_slot = memory.messages_in_slot(earlier) if slot.turns else 0
        # The usual case: this request goes on from the very last one, so Strata has nothing better in its RAM.
        follows_last = bool(slot.content and messages_in_slot == len(slot.content.turn.conversation.digests))
        parking = None
        if not follows_last:
            parking = await self._session_engine.own_parking(turn.connection)
            memory.keep_parked(parking.conversations if parking else 0)
        held_messages = max(messages_in_slot, memory.messages_parked(earlier))
        await self._wait_for_fuller_parks(turn, held_messages)

        is_switch = not messages_in_slot
        if await self._restore_latest(slot, turn, earlier, held_messages, parks_outgoing=bool(parking) and is_switch):
            return
        if follows_last or turn.is_expected:
            return
        # Strata goes on from something of its own, or from the start. What it then reuses need not be in the cache.
        stored = await asyncio.to_thread(self._sessions.find_here, turn.conversation, turn.salt, earlier.messages)
        turn.outcome.in_cache = stored.tokens if stored else 0
        if held_messages > messages_in_slot:
            self._turn_left_to_parking = turn
        if is_switch or held_messages > messages_in_slot:
            slot.forget()
        if not held_messages and turn.outcome.reason != "damaged":
            turn.outcome.notes.append("no stored conversation has these messages")
            turn.outcome.reason = "miss"

    async def _wait_for_fuller_parks(self, turn: Turn, held_messages: int) -> None:
        """Waits for our own parks that are under way, if they have more of the conversation than Strata has."""
        parks = [
            task
            for task, other in self._saver.pending.subjects.items()
            if turn.continues(other) and len(other.conversation.digests) > held_messages
        ]
        if parks:
            await unless(turn.client.gone, asyncio.wait(parks))

    async def _restore_latest(
        self, slot: Slot, turn: Turn, earlier: EarlierRequests, held_messages: int, *, parks_outgoing: bool
    ) -> bool:
        """Restores the latest file that has more than `held_messages`, or an earlier one if that is damaged."""
        candidates = [messages for messages in earlier.messages if messages > held_messages]
        for _ in range(_MOST_FILES_TRIED):
            stored = await asyncio.to_thread(self._find, turn, candidates, held_messages)
            if not stored:
                break
            if parks_outgoing and self._memory.has_conversation_in_slot:
                slot.forget()
                self._memory.note_switch()
                await self._session_engine.park_in_own_ram(turn.connection)
            if await self._restore_file(slot, turn, stored):
                self._memory.note_restore(key_of(turn.conversation, turn.salt, stored.messages))
                return True
            candidates = [messages for messages in candidates if messages < stored.messages]
        return False

    def _find(self, turn: Turn, candidates: list[int], held_messages: int) -> StoredFile | None:
        """A whole file is one that an earlier release stored, or that could not be divided."""
        session = self._sessions.find(turn.conversation, turn.salt, candidates, held_messages)
        whole = self._store.find(turn.conversation, turn.salt, session.messages if session else held_messages)
        return whole if whole and whole.messages in candidates else session

    def after_turn(self, turn: Turn) -> None:
        reply = turn.client.reply
        if not reply.is_sent or reply.is_refused:
            return
        if not turn.is_cached or not turn.conversation.digests:
            self._memory.note_switch()
            return
        # A system prompt may be reused even after a miss, so anything under half of the prompt counts as one.
        has_missed = reply.reused_tokens < (reply.prompt_tokens or 0) // 2
        if turn is self._turn_left_to_parking and has_missed:
            self._memory.forget()  # It no longer had the conversation, so it may not have the others either.
        if reply.has_read_prompt:
            key = key_of(turn.conversation, turn.salt, len(turn.conversation.digests))
            self._memory.note_answer(self._earlier_requests(turn), key)
