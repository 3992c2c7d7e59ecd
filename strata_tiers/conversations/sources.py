"""Where a park gets its bytes."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Sequence
from typing import NamedTuple, Protocol

from ..blocks.entry import Entry
from ..blocks.manager import BlockManager
from ..blocks.mover import Demotion, Move, Tally
from ..blocks.vram_tier import Arrays
from ..tiers.jobs import Pattern
from .geometry import Rows

Windows = Generator[list[Entry], None, None]


class Wanted(NamedTuple):
    size: int
    patterns: Sequence[Pattern]
    origin: int = 0


class Source(Protocol):
    def produce(self, rows: Rows, first: int, tokens: int) -> Windows:
        """Private, pinned entries with the rows from entry number `first` up to `tokens`, a window at a time.

        The taker unpins each window before it asks for the next. They end early if there is no RAM.
        """

    def published(self, rows: Rows, index: int, entry: Entry) -> None:
        """A whole entry is now listed as `entry`, which may be an older twin."""


def spans(rows: Rows, first: int, tokens: int) -> list[tuple[int, int]]:
    """The origin and the length in tokens of each entry."""
    return [(origin, min(rows.tokens, tokens - origin)) for origin in range(first * rows.tokens, tokens, rows.tokens)]


class ArraySource:
    """The engine's own arrays. One window is being copied while the one before it is hashed and published."""

    def __init__(self, manager: BlockManager, arrays: Arrays, tally: Tally) -> None:
        self._manager, self._arrays, self._tally = manager, arrays, tally

    def produce(self, rows: Rows, first: int, tokens: int) -> Windows:
        whole = rows.patterns(rows.tokens, rows.tokens)
        return self.gather([
            Wanted(rows.whole_size, whole, origin) if count == rows.tokens
            else Wanted(rows.size(count), rows.patterns(count, count), origin)
            for origin, count in spans(rows, first, tokens)
        ])  # fmt: skip

    def published(self, rows: Rows, index: int, entry: Entry) -> None:
        pass

    def gather(self, wanted: Sequence[Wanted]) -> Windows:
        manager, done = self._manager, 0
        flights: deque[tuple[list[Entry], Demotion | None]] = deque()
        try:
            while True:
                while done < len(wanted) and len(flights) < 2:
                    upcoming = wanted[done : done + manager.mover.window_blocks]
                    if not (entries := manager.new_entries([item.size for item in upcoming], wait=not flights)):
                        break
                    moves = [
                        Move(entry, item.patterns, item.origin) for entry, item in zip(entries, upcoming, strict=False)
                    ]
                    flights.append((entries, None))
                    flights[-1] = (entries, manager.mover.demote(moves, self._arrays, self._tally))
                    done += len(entries)
                if not flights:
                    return
                yield self._land(flights)
        finally:
            while flights:
                manager.unpin(self._land(flights))

    @staticmethod
    def _land(flights: deque[tuple[list[Entry], Demotion | None]]) -> list[Entry]:
        entries, demotion = flights[0]
        if demotion:
            demotion.finish()
        flights.popleft()
        return entries
