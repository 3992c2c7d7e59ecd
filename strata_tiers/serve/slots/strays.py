"""Requests that cannot be bound to a slot, such as embeddings, or several replies at once.

The engine may give them any slot that is not answering. They run beside the chats that are under way, and afterwards
the engine is asked which slots they took.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus

from ...engines.servers.connection import EngineError
from ...engines.servers.engine import Activity, Engine
from ..tasks import reported
from .parking import Occasion
from .saver import QUIET_S, Saver
from .scheduler import Scheduler
from .turn import Turn


class Strays:
    def __init__(self, engine: Engine, scheduler: Scheduler, saver: Saver) -> None:
        self._engine, self._scheduler, self._saver = engine, scheduler, saver
        self._preparing = asyncio.Lock()
        self._in_engine = 0

    @asynccontextmanager
    async def running(self, turn: Turn) -> AsyncIterator[bool]:
        """The scheduler has let the turn start. Yields whether the slots hold nothing of another key's."""
        before: list[Activity] | None = None
        async with self._preparing:
            with reported("the cache failed", turn.outcome.notes.append):
                if not self._in_engine:  # Otherwise this is done, and a save could now get a stray's tokens.
                    await self._clear_the_way(turn)
                before = await self._engine.activity(turn.connection)
            self._in_engine += 1
        try:
            yield all(slot.is_private_to(turn.owner) for slot in self._scheduler.slots)
        finally:
            try:
                if turn.client.reply.is_sent:
                    await self._mark_what_it_took(turn, before)
            finally:
                self._in_engine -= 1

    async def _clear_the_way(self, turn: Turn) -> None:
        for slot in self._scheduler.free:
            if slot.is_private_to(turn.owner) and not self._engine.description.fills_one_slot_only:
                await self._saver.save_free(slot, Occasion.STAYING)
            else:
                await self._saver.evict_free(slot, turn.connection)

    async def _mark_what_it_took(self, turn: Turn, before: list[Activity] | None) -> None:
        reply, after = turn.client.reply, await self._activity_after(turn)
        for slot in self._scheduler.slots:
            if before and after:
                is_taken = before[slot.number].task != after[slot.number].task
            else:
                is_taken = not reply.is_refused and reply.status != HTTPStatus.SERVICE_UNAVAILABLE
            if is_taken and slot.is_private_to(turn.owner):
                slot.mark_foreign(turn.owner, turn.request.api)
            elif is_taken:
                slot.forget()

    async def _activity_after(self, turn: Turn) -> list[Activity] | None:
        """A request that was cancelled goes on, and may take further slots, until the engine notices."""
        try:
            while True:
                if not turn.client.reply.is_complete:
                    await asyncio.sleep(QUIET_S)
                activity = await self._engine.activity(turn.connection)
                if activity is None or turn.client.reply.is_complete:
                    return activity

                if not any(activity[slot.number].is_busy for slot in self._scheduler.free):
                    return activity
        except EngineError:
            return None
