"""What each of the engine's slots holds, and which request gets which.

A save waits in the engine behind queued requests, and would then get their tokens. So requests queue here instead.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from ..engines.llama.tokens import Tokens
from .tasks import unless
from .turn import Turn


@dataclass
class Content:
    """`turn` is the request that left it. Content that has none is never reused, or parked."""

    turn: Turn | None = None
    length: int = 0
    tokens: Tokens | None = None  # All of them, where a file has shown them.
    is_dirty: bool = False
    is_answered: bool = False  # It is exactly that turn's prompt and reply.
    # The ends of its recent prompts. The engine can rewind a state to just before each.
    prompt_ends: list[int] = field(default_factory=list)
    uncached_owner: bytes | None = None


@dataclass(eq=False)
class Slot:
    id: int
    content: Content | None = None  # None if it is empty.
    is_taken: bool = False
    user: Turn | None = None
    used_at: float = 0.0

    @property
    def turn(self) -> Turn | None:
        return self.content.turn if self.content else None


def _conflict(one: Turn, other: Turn) -> bool:
    """Where the engine chooses the slot, it could choose one with another key's tokens."""
    if one.is_uncached != other.is_uncached:
        return True
    return one.owner != other.owner and (one.may_stray or other.may_stray)


class Scheduler:
    def __init__(self, count: int) -> None:
        self.slots = [Slot(index) for index in range(count)]
        self.active: list[Turn] = []
        self.waiting: list[Turn] = []
        self._changed = asyncio.Event()

    @property
    def free(self) -> list[Slot]:
        """The least recently used first."""
        return sorted((slot for slot in self.slots if not slot.is_taken), key=lambda slot: slot.used_at)

    @property
    def is_idle(self) -> bool:
        return not self.active and not self.waiting and len(self.free) == len(self.slots)

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def change(self) -> None:
        await self._changed.wait()

    async def enter(self, turn: Turn) -> tuple[Slot | None, bool]:
        """Returns its slot, which an uncached request has none of, and whether it had to wait."""
        self.waiting.append(turn)
        has_waited = False
        try:
            while True:
                ahead = (*self.active, *self.waiting[: self.waiting.index(turn)])
                # A request whose slot the engine chooses must first clear them, which it cannot do during a save.
                is_saving = any(slot.is_taken and not slot.user for slot in self.slots)
                if not any(_conflict(turn, other) for other in ahead) and not (is_saving and turn.may_stray):
                    slot = None if turn.is_uncached else self._choose(turn)
                    if slot or turn.is_uncached:
                        break
                await unless(turn.gone, self._changed.wait())
                has_waited = True
        finally:
            self.waiting.remove(turn)
            self._notify()
        self.active.append(turn)
        if slot:
            slot.is_taken, slot.user = True, turn
        return slot, has_waited

    def _choose(self, turn: Turn) -> Slot | None:
        def kinship(slot: Slot) -> int:
            if turn.continues(other := slot.user or slot.turn):
                return 1 + turn.shared_with(other)
            return shared if (shared := turn.shared_with(other)) >= turn.opening else 0

        def is_answering(slot: Slot) -> bool:
            return bool(slot.user and not slot.user.reply.is_complete and not slot.user.gone.is_set())

        if type(asked := turn.body.get("id_slot")) is int and asked >= 0:
            candidates = [self.slots[asked % len(self.slots)]]
        else:  # A conversation waits for its own slot while that is only being saved.
            candidates = [
                slot for slot in self.slots if not slot.is_taken or (kinship(slot) and not is_answering(slot))
            ]
        best = max(candidates, key=lambda slot: (kinship(slot), not slot.turn, -slot.used_at), default=None)
        return best if best and not best.is_taken else None

    def leave(self, turn: Turn, slot: Slot | None) -> None:
        self.active.remove(turn)
        if slot:
            slot.is_taken, slot.user, slot.used_at = False, None, time.monotonic()
        self._notify()

    @contextmanager
    def taking(self, slot: Slot) -> Iterator[None]:
        assert not slot.is_taken
        slot.is_taken = True
        try:
            yield
        finally:
            slot.is_taken = False
            self._notify()
