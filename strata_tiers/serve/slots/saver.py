"""Saves and empties slots.

A save stops every slot of the engine. So it waits until timing.py says that it pays, unless the slot is about to be
overwritten.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace

from ...engines.servers.connection import Connection
from ...engines.servers.engine import Engine
from ...engines.servers.file_bytes import UnknownLayout
from ..tasks import Background
from .parking import Occasion, Parker, Saving
from .scheduler import Scheduler
from .slot import Empty, Slot, Unknown
from .timing import Timing
from .turn import Turn

_MOST_PARKS = 2  # Each has a scratch file or two.
# A version 2 engine notices that a client has left only after a second in which it has answered nobody, not even us.
QUIET_S = 1.5


class Saver:
    def __init__(
        self, engine: Engine, scheduler: Scheduler, parker: Parker, timing: Timing,
        on_unknown_layout: Callable[[UnknownLayout], Awaitable[None]],
    ) -> None:  # fmt: skip
        self._engine, self._scheduler, self._on_unknown_layout = engine, scheduler, on_unknown_layout
        self.parker, self.timing = parker, timing
        self.pending: Background[Turn] = Background()  # Each is a save and its park.
        self._room_for_files = asyncio.Semaphore(_MOST_PARKS)

    @property
    def unsaved(self) -> int:
        """Conversations that the cache does not have yet, or may not."""
        taken = self._scheduler.taken
        return sum(slot in taken or slot.needs_saving for slot in self._scheduler.slots) + len(self.pending.subjects)

    # One slot, which the caller has to itself.

    async def save(self, slot: Slot, occasion: Occasion) -> None:
        """Returns once the slot is free again. A save that fails is logged, and leaves the slot as it was."""
        if slot.needs_saving and not self._engine.actions.has_ended:
            is_saved = asyncio.Event()
            saving = Saving(slot, occasion, lambda: self._scheduler.has_requests, files=[])
            self.pending.start(f"cannot save slot {slot.number}", self._save_and_park(saving, is_saved), slot.turns[-1])
            await is_saved.wait()

    async def _save_and_park(self, saving: Saving, is_saved: asyncio.Event) -> None:
        async with self._room_for_files:
            try:
                await self._take_both_steps(saving, is_saved)
            except UnknownLayout as error:
                await self._on_unknown_layout(error)
            finally:
                is_saved.set()
                for file in saving.files:
                    await asyncio.to_thread(file.remove)  # Freeing a gigabyte takes a while.

    async def _take_both_steps(self, saving: Saving, is_saved: asyncio.Event) -> None:
        """The park holds mappings of the files, and Windows cannot remove those before this has returned."""
        park = await self.parker.save(saving)
        is_saved.set()
        if park:
            await park()

    def is_overdue(self, slot: Slot) -> bool:
        content = slot.content
        return bool(content and slot.needs_saving and self.timing.is_overdue(content.size, content.stored_tokens))

    async def save_if_overdue(self, slot: Slot) -> None:
        if self.is_overdue(slot):
            await self.save(slot, Occasion.STAYING)
            # If the save has failed, as on a full disk, every later request would otherwise wait for another try.
            if slot.needs_saving and (content := slot.content):
                slot.mark_unsaved(replace(content, stored_tokens=content.size))

    async def erase(self, slot: Slot, connection: Connection) -> None:
        slot.forget()
        if await self._engine.erase(connection, slot.number):
            slot.mark_empty()

    # Slots that are free.

    async def save_free(self, slot: Slot, occasion: Occasion) -> None:
        if slot in self._scheduler.free:
            with self._scheduler.borrowing(slot):
                await self.save(slot, occasion)

    async def evict_free(self, slot: Slot, connection: Connection) -> None:
        if slot in self._scheduler.free:
            with self._scheduler.borrowing(slot):
                await self.save(slot, Occasion.LEAVING)
                await self.erase(slot, connection)

    def tokens_beside(self, slot: Slot) -> int:
        return sum(other.length for other in self._scheduler.slots if other is not slot)

    async def make_room(self, slot: Slot, connection: Connection, tokens: int) -> None:
        """Where slots share the context, the engine would empty idle ones unsaved, or refuse a restore."""
        description = self._engine.description
        if not description.shares_context or not description.context:
            return
        for other in self._scheduler.free:
            if isinstance(other.state, Unknown):  # A save shows how much it holds.
                await self.save_free(other, Occasion.STAYING)
        for other in self._scheduler.free:
            if other.length and self.tokens_beside(slot) + tokens >= description.context:
                await self.evict_free(other, connection)

    # All slots.

    def slots_to_save(self) -> list[Slot]:
        """Those with the most unsaved tokens come first, since whoever stops us may not wait for all.

        Of equals, the newest is first. Unknown ones come last, because the engine may still be busy in them.
        """

        def unsaved_tokens(slot: Slot) -> int:
            return slot.content.size - slot.content.stored_tokens if slot.content else -1

        slots = [slot for slot in reversed(self._scheduler.free) if slot.needs_saving]
        return sorted(slots, key=lambda slot: -unsaved_tokens(slot))

    async def save_overdue_slots(self) -> None:
        for slot in self._scheduler.free:
            # While a stray request runs, a slot that seems free may hold its tokens.
            if slot in self._scheduler.free and self.is_overdue(slot) and not self._scheduler.has_strays:
                with self._scheduler.borrowing(slot):
                    await self.save_if_overdue(slot)

    async def evict_all(self, connection: Connection) -> None:
        """All that are free."""
        for slot in self._scheduler.free:
            if not isinstance(slot.state, Empty):
                await self.evict_free(slot, connection)

    async def save_all(self, *, with_busy: bool) -> None:
        """Before the model is unloaded. `with_busy` also waits for the running requests, and saves their slots."""
        tried: set[Slot] = set()
        while True:
            untried = [slot for slot in self.slots_to_save() if slot not in tried]
            if untried and not self._scheduler.has_strays:
                tried.add(untried[0])
                await self.save_free(untried[0], Occasion.LEAVING if with_busy else Occasion.STAYING)
            elif self._scheduler.taken - self._scheduler.answering or (with_busy and self._scheduler.has_requests):
                await self._scheduler.change()
            else:
                break
        await self.pending.finish()
