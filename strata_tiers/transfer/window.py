"""The VRAM that a live sequence borrows from the arena: a ring of each part's latest rows, and room to fetch ahead."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..tiers.vram import Frame, VramArena
from .address_table import LivePart
from .device import Event
from .rows import NEVER

AHEAD_SHARE = 4  # A sequence that outgrows its window uses one part in this many of the arena to fetch ahead.
LEAST_TOKENS = 1024
ALIGN_BYTES = 16


def window_bytes(parts: Iterable[tuple[int, int]], tokens: int) -> int:
    """The VRAM for the rings of some parts, each given as (bytes a row, tokens a row)."""
    return sum(-(-(tokens // every * row_bytes) // ALIGN_BYTES) * ALIGN_BYTES for row_bytes, every in parts)


@dataclass(slots=True)
class Ring:
    """Has the rows from `start` to `stop`, with row r at place r % rows."""

    address: int = 0
    rows: int = 0
    start: int = 0
    stop: int = 0


class Window:
    def __init__(self, arena: VramArena[Event], parts: Sequence[LivePart], most_tokens: int | None) -> None:
        self._arena, self._most_tokens = arena, NEVER if most_tokens is None else most_tokens
        self._loan: list[Frame[Event]] = []
        self.rings = {part: Ring() for part in parts}
        self.parts = parts  # Those that get room. The others have empty rings.
        self.enough_until = self.ahead_address = self.ahead_bytes = 0

    def resize(self, tokens: int, last_use: Event | None) -> set[Event | None]:
        """Borrow enough until the sequence is twice as long, so that a short one leaves the rest to the cache.

        The rings start empty. Returns the events to wait for before they are used.
        """
        arena, sizes = self._arena, [(part.row_bytes, part.every) for part in self.parts]
        enough = max(LEAST_TOKENS, 2 * tokens)
        wanted = min(enough, self._most_tokens)
        blocks = math.ceil(window_bytes(sizes, wanted) / arena.block_bytes)
        self.give_back(last_use)
        self._loan = arena.lend(blocks + (arena.blocks // AHEAD_SHARE if wanted < enough else 0))
        lent = len(self._loan)
        outgrown = wanted < enough or lent < blocks
        self.enough_until = NEVER if outgrown and lent else enough
        self.ahead_address = self._loan[0].address if lent else 0
        self.ahead_bytes = max(lent - blocks, lent // AHEAD_SHARE) * arena.block_bytes if outgrown else 0

        address, room = self.ahead_address + self.ahead_bytes, lent * arena.block_bytes - self.ahead_bytes
        fitting = bisect_right(range(1, wanted + 1), room, key=lambda count: window_bytes(sizes, count))
        for part in self.rings:
            self.rings[part] = Ring()
        for part in self.parts:
            self.rings[part] = Ring(address, fitting // part.every)
            address += window_bytes([(part.row_bytes, part.every)], fitting)
        return {frame.last_use for frame in self._loan}

    def give_back(self, last_use: Event | None) -> None:
        self._arena.take_back(self._loan, last_use)
        self._loan = []
