"""Who has which of the engine's slots.

Requests queue here and not in the engine: a save would wait there behind queued requests, and then get their tokens.
"""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from ..tasks import unless
from . import plans
from .slot import Busy, Slot
from .turn import Placement, Turn


class Scheduler:
    def __init__(self, slots: list[Slot], *, one_at_a_time: bool = False) -> None:
        self.slots = slots  # The least recently used is first.
        self._one_at_a_time = one_at_a_time
        self._running: dict[Turn, Slot | None] = {}  # A stray turn has no slot.
        self._waiting: dict[Turn, asyncio.Event] = {}
        self._borrowed: set[Slot] = set()  # For a save or an erase.
        self._changed = asyncio.Event()

    @property
    def taken(self) -> set[Slot]:
        return self._borrowed | {slot for slot in self._running.values() if slot}

    @property
    def answering(self) -> set[Slot]:
        """Those in which the engine is at work for a client. The other taken ones are being filled or saved."""
        return set(filter(_is_answering, self.slots))

    @property
    def free(self) -> list[Slot]:
        taken = self.taken
        return [slot for slot in self.slots if slot not in taken]

    @property
    def has_requests(self) -> bool:
        return bool(self._running or self._waiting)

    @property
    def has_strays(self) -> bool:
        return any(turn.placement is Placement.STRAY for turn in self._running)

    def is_waiting(self, turn: Turn) -> bool:
        return turn in self._waiting

    @contextmanager
    def queued(self, turn: Turn) -> Iterator[None]:
        """The turn is in the queue from now on, and has its slot, once it gets one, until the block ends."""
        self._waiting[turn] = asyncio.Event()
        self.dispatch()
        try:
            yield
        finally:
            self._waiting.pop(turn, None)
            if slot := self._running.pop(turn, None):
                self.slots.remove(slot)
                self.slots.append(slot)
            self.dispatch()

    async def slot_of(self, turn: Turn) -> Slot | None:
        """Wait until a queued turn may run. A stray one gets None."""
        if turn in self._waiting:
            await unless(turn.client.gone, self._waiting[turn].wait())
        return self._running[turn]

    @contextmanager
    def borrowing(self, slot: Slot) -> Iterator[None]:
        assert slot not in self.taken
        self._borrowed.add(slot)
        try:
            yield
        finally:
            self._borrowed.remove(slot)
            self.dispatch()

    async def change(self) -> None:
        """Wait until a slot may have been taken or released."""
        await self._changed.wait()

    def dispatch(self) -> None:
        """Start the waiting turns that can run, in the order of their coming. Call it when a slot has become busy."""
        # `must_wait_for` looks only at a turn's owner and placement, so one skipped turn of each such pair is enough.
        passed_over: dict[tuple[bytes, Placement], Turn] = {}
        for turn in list(self._waiting):
            if not self.free:
                break
            if self._try_to_start(turn, list(passed_over.values())):
                self._waiting.pop(turn).set()
            else:
                passed_over[turn.owner, turn.placement] = turn
        self._changed.set()
        self._changed = asyncio.Event()

    def _try_to_start(self, turn: Turn, passed_over: list[Turn]) -> bool:
        if self._one_at_a_time and (self._running or self._borrowed):
            return False
        if any(plans.must_wait_for(turn, earlier) for earlier in (*self._running, *passed_over)):
            return False
        taken, answering = self.taken, self.answering
        if turn.placement is Placement.STRAY:
            # The engine would see a slot that we are filling or saving as free. And those that came first go first.
            if taken - answering or passed_over:
                return False
            self._running[turn] = None
            return True
        if turn.placement is Placement.STEERED and self._borrowed:
            return False  # It has to empty other keys' slots first.
        slot = plans.choose_slot(turn, self.slots, taken, answering)
        if slot:
            self._running[turn] = slot
        return slot is not None


def _is_answering(slot: Slot) -> bool:
    if not isinstance(slot.state, Busy):
        return False
    client = slot.state.turn.client
    return client.reply.is_sent and not client.reply.is_complete and not client.gone.is_set()
