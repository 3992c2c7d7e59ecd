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
from .own_memory import OwnMemory, Request, usable_requests
from .parking import FileParker
from .saver import Saver
from .slot import Content, Slot
from .turn import Turn

log = logging.getLogger("strata_tiers")


class SessionParker(FileParker):
    def __init__(self, engine: SessionEngine, whole_files: FileStore, sessions: SessionStore) -> None:
        super().__init__(engine, whole_files)
        self._session_engine = engine
        self._sessions = sessions
        self.keeps_rows = True  # It is False once a file could not be divided.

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

    def _park(self, content: Content, path: Path) -> None:
        turn, conversation = content.turn, content.turn.conversation
        may_begin_loop = conversation.has_tools and not conversation.is_in_tool_loop
        keep = may_begin_loop and self._session_engine.drops_thinking
        try:
            is_stored = self._sessions.store(conversation, turn.salt, path, turn.label, keep=keep)
        except UnknownLayout as error:
            self._warn_once(WHOLE_FILES.format(error))
        else:
            if is_stored:
                self._store.drop_all_of(conversation, turn.salt, self._sessions.wait)
            return
        super()._park(content, path)

    def _warn_once(self, warning: str) -> None:
        if self.keeps_rows:
            self.keeps_rows = False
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

    def _usable_requests(self, turn: Turn) -> list[int]:
        return usable_requests(turn.conversation, drops_thinking=self._session_engine.drops_thinking)

    async def load(self, slot: Slot, turn: Turn) -> None:
        usable = self._usable_requests(turn)
        request, memory = Request(turn.conversation, turn.salt, usable), self._memory
        in_slot = memory.messages_in_slot(request) if slot.turns else 0
        is_next = bool(slot.content and in_slot == len(slot.content.turn.conversation.digests))
        parking = None
        if not is_next:
            parking = await self._session_engine.own_parking(turn.connection)
            memory.keep_parked(parking.conversations if parking else 0)
            await self._wait_for_parks(turn, held_messages=max(in_slot, memory.messages_parked(request)))
        held = max(in_slot, memory.messages_parked(request))

        stored = await asyncio.to_thread(self._find, turn, usable, held)
        if stored:
            if parking and not in_slot and memory.has_conversation_in_slot:
                slot.forget()
                memory.park()
                await self._session_engine.park_in_own_ram(turn.connection)
            if await self._restore_file(slot, turn, stored):
                memory.note_restore(key_of(turn.conversation, turn.salt, stored.messages))
        elif held > in_slot:
            await self._leave_to_parking(slot, turn, usable)
        elif not held:
            turn.outcome.notes.append("no stored conversation has these messages")
            turn.outcome.reason = "miss"

    async def _wait_for_parks(self, turn: Turn, held_messages: int) -> None:
        """For those that are under way, and have more of the conversation than the engine."""
        parks = [
            task
            for task, other in self._saver.pending.subjects.items()
            if turn.continues(other) and len(other.conversation.digests) > held_messages
        ]
        if parks:
            await unless(turn.client.gone, asyncio.wait(parks))

    def _find(self, turn: Turn, usable: list[int], held_messages: int) -> StoredFile | None:
        """A whole file is one that an earlier release stored, or that could not be divided."""
        later = [messages for messages in usable if messages > held_messages]
        session = self._sessions.find(turn.conversation, turn.salt, later, held_messages)
        whole = self._store.find(turn.conversation, turn.salt, session.messages if session else held_messages)
        return whole if whole and whole.messages in later else session

    async def _leave_to_parking(self, slot: Slot, turn: Turn, usable: list[int]) -> None:
        """Strata will take the conversation from its own RAM when the request arrives."""
        if turn.is_expected:
            return
        self._turn_left_to_parking = turn
        slot.forget()
        stored = await asyncio.to_thread(self._sessions.find_here, turn.conversation, turn.salt, usable)
        turn.outcome.in_cache = stored.tokens if stored else 0

    def after_turn(self, turn: Turn) -> None:
        reply = turn.client.reply
        if not reply.is_sent or reply.is_refused:
            return
        if not turn.is_cached or not turn.conversation.digests:
            self._memory.park()
            return
        if (
            turn is self._turn_left_to_parking
            and reply.prompt_tokens
            and reply.reused_tokens < reply.prompt_tokens // 2
        ):
            self._memory.forget()  # It no longer had the conversation, so it may not have the others either.
        if reply.is_answered or reply.deltas:
            conversation = turn.conversation
            request = Request(conversation, turn.salt, self._usable_requests(turn))
            self._memory.note_answer(request, key_of(conversation, turn.salt, len(conversation.digests)))
