"""A live sequence's resident window: VRAM that it borrows from the arena.

The window has a ring of each part's latest rows. If the rings cannot hold the whole sequence, it also has room for
older rows that are fetched ahead of their read.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..tiers.vram import Frame, VramArena
from .address_table import LivePart
from .device import Event
from .rows import NEVER

AHEAD_SHARE = 4  # A sequence that outgrows its window uses a quarter of the arena to fetch ahead.
LEAST_TOKENS = 1024
ALIGN_BYTES = 16  # The widest word that the kernels copy.


def window_bytes(parts: Iterable[tuple[int, int]], tokens: int) -> int:
    """The VRAM for the rings of some parts, each given as (bytes a row, tokens a row)."""
    total = 0
    for row_bytes, every in parts:
        ring_bytes = tokens // every * row_bytes
        total += -(-ring_bytes // ALIGN_BYTES) * ALIGN_BYTES
    return total


@dataclass(slots=True)
class Ring:
    """Room for `rows` rows of one part. It now has the rows from `start` to `stop`, with row r at place r % rows."""

    address: int = 0
    rows: int = 0
    start: int = 0
    stop: int = 0


class ResidentWindow:
    """One run of frames: first the room to fetch ahead, if there is any, and then the rings."""

    def __init__(self, arena: VramArena[Event], parts: Sequence[LivePart], most_tokens: int | None) -> None:
        self._arena = arena
        self._most_tokens = NEVER if most_tokens is None else most_tokens
        self._loan: list[Frame[Event]] = []
        self.rings = {part: Ring() for part in parts}
        self.parts = parts  # Those that get room. The others have empty rings.
        self.enough_until = 0  # A sequence of more tokens than this should call `resize`.
        self.ahead_address = 0
        self.ahead_bytes = 0

    def resize(self, tokens: int, last_use: Event | None) -> set[Event | None]:
        """Borrow enough until the sequence is twice as long, so that a short one leaves the rest to the cache.

        The rings start empty. Returns the events to wait for before they are used.
        """
        arena = self._arena
        sizes = [(part.row_bytes, part.every) for part in self.parts]
        enough_tokens = max(LEAST_TOKENS, 2 * tokens)
        ring_tokens = min(enough_tokens, self._most_tokens)
        is_capped = ring_tokens < enough_tokens
        ring_blocks = math.ceil(window_bytes(sizes, ring_tokens) / arena.block_bytes)
        ahead_blocks = arena.blocks // AHEAD_SHARE if is_capped else 0

        self.give_back(last_use)
        self._loan = arena.lend(ring_blocks + ahead_blocks)
        lent = len(self._loan)
        self.enough_until = enough_tokens
        self.ahead_address = self._loan[0].address if lent else 0
        self.ahead_bytes = 0
        if lent and (is_capped or lent < ring_blocks):
            # The window is as large as it can be, so older rows will have to come from RAM.
            self.enough_until = NEVER
            self.ahead_bytes = max(lent - ring_blocks, lent // AHEAD_SHARE) * arena.block_bytes

        address = self.ahead_address + self.ahead_bytes
        room = lent * arena.block_bytes - self.ahead_bytes
        # The most tokens, up to `ring_tokens`, whose rings fit the room.
        fitting = bisect_right(range(1, ring_tokens + 1), room, key=lambda count: window_bytes(sizes, count))
        for part in self.rings:
            self.rings[part] = Ring()
        for part in self.parts:
            self.rings[part] = Ring(address, fitting // part.every)
            address += window_bytes([(part.row_bytes, part.every)], fitting)
        return {frame.last_use for frame in self._loan}

    def give_back(self, last_use: Event | None) -> None:
        self._arena.take_back(self._loan, last_use)
        self._loan = []
