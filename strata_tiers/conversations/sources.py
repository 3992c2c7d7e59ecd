"""Where a park gets its bytes."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Sequence
from typing import Protocol

from ..blocks.demotion import Demotion, digest_on_device
from ..blocks.entry import Entry
from ..blocks.manager import BlockManager
from ..blocks.moves import Move, Tally
from ..transfer.devices import Arrays
from .geometry import Rows

Windows = Generator[list[Entry], None, None]
# Takes entries that have no bytes yet but may have digests, and says how many of the first are stored already.
Skip = Callable[[Sequence[Entry]], int]


class Source(Protocol):
    def produce(self, rows: Rows, first: int, tokens: int, skip: Skip) -> Windows:
        """Private, pinned and hashed entries with the rows from entry number `first` up to `tokens`, in windows.

        The taker unpins each window before it asks for the next. They end early if there is no RAM.
        """

    def published(self, rows: Rows, index: int, entry: Entry) -> None:
        """A whole entry is now listed as `entry`, which may be an older twin."""


class ArraySource:
    """The engine's own arrays. One window is being copied while the one before it is published."""

    def __init__(self, manager: BlockManager, arrays: Arrays, tally: Tally) -> None:
        self._manager, self._arrays, self._tally = manager, arrays, tally

    def produce(self, rows: Rows, first: int, tokens: int, skip: Skip) -> Windows:
        whole, rest = rows.patterns(rows.tokens, rows.tokens), tokens % rows.tokens
        origins = range(first * rows.tokens, tokens - rest, rows.tokens)
        moves = [Move(Entry(rows.whole_size, rows.block_bytes), whole, origin) for origin in origins]
        if rest and first * rows.tokens < tokens:
            moves.append(Move(Entry(rows.size(rest), rows.block_bytes), rows.patterns(rest, rest), tokens - rest))
        return self.gather(moves, skip)

    def published(self, rows: Rows, index: int, entry: Entry) -> None:
        pass

    def gather(self, moves: Sequence[Move], skip: Skip) -> Windows:
        """Fill these moves' entries, which have no RAM yet."""
        manager, entries = self._manager, [move.entry for move in moves]
        done = skip(entries) if digest_on_device(moves, self._arrays) else 0
        flights: deque[tuple[list[Entry], Demotion | None]] = deque()
        try:
            while True:
                while done < len(moves) and len(flights) < 2:
                    upcoming = entries[done : done + manager.mover.window_blocks]
                    if not (count := manager.allocate(upcoming, wait=not flights)):
                        break
                    flights.append((upcoming[:count], None))
                    demotion = Demotion(manager.copier, moves[done : done + count], self._arrays, self._tally)
                    flights[-1] = (upcoming[:count], demotion)
                    done += count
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
