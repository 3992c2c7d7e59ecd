"""The work that a copier runs, a block at a time. native/core.h has the same fields."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ..tiers.disk import SlabFile
from ..tiers.vram import Range
from .views import Views

# DIGEST gathers its pieces, if it has any, and hashes the block. DIGEST_MORE is a further block of the same entry.
# TOUCH has the kernel commit memory, and changes no byte. A READ is checked and then scattered.
GATHER, SCATTER, DIGEST, DIGEST_MORE, TOUCH, READ, WRITE = range(7)

# Positive statuses are errno values. An IN_FLIGHT job was given up on, and may still touch its buffer.
DONE, NOT_RUN, MISMATCH, SHORT, IN_FLIGHT = 0, -1, -2, -3, -4

DIGEST_BYTES = 16
# XXH3 has other algorithms up to this size. Those are left to the xxhash package.
SHORT_INPUT_BYTES = 240
NO_VIEWS = Views()


def explain(status: int) -> str:
    names = {MISMATCH: "wrong checksum", SHORT: "short transfer", NOT_RUN: "timed out", IN_FLIGHT: "timed out"}
    return names.get(status) or os.strerror(status)


class Piece(NamedTuple):
    """`size` bytes at `offset` in a block are a view's bytes, in C order, from `start` past the origin's row."""

    view: int
    offset: int
    size: int
    start: int
    row_bytes: int = 0
    every: int = 1

    def start_at(self, origin: int) -> int:
        return self.start + origin // self.every * self.row_bytes


class Share(NamedTuple):
    """The bytes of a block that some of its views have."""

    ranges: tuple[Range, ...]
    size: int


class Pattern:
    """The pieces of one block. Whole chunks share a pattern and differ only in their origin token."""

    def __init__(self, pieces: Iterable[Piece] | NDArray[np.int64] = ()) -> None:
        rows = pieces if isinstance(pieces, np.ndarray) else list(pieces)
        self.table = np.array(rows, np.int64, order="C").reshape(-1, len(Piece._fields))
        self.address, self.count = self.table.ctypes.data, len(self.table)
        self.size, self.longest = int(self.table[:, 2].sum()), int(self.table[:, 2].max(initial=0))
        self.view_count = int(self.table[:, 0].max(initial=-1)) + 1
        self._shares: dict[frozenset[int], Share] = {}

    @functools.cached_property
    def pieces(self) -> list[Piece]:
        return [Piece(*row) for row in self.table.tolist()]

    def share(self, views: frozenset[int]) -> Share:
        if views not in self._shares:
            ranges: list[Range] = []
            for start, end in sorted([(row[1], row[1] + row[2]) for row in self.table.tolist() if row[0] in views]):
                if ranges and start <= ranges[-1][1]:
                    ranges[-1] = (ranges[-1][0], max(end, ranges[-1][1]))
                else:
                    ranges.append((start, end))
            self._shares[views] = Share(tuple(ranges), sum([end - start for start, end in ranges]))
        return self._shares[views]


NO_PIECES = Pattern()


def pieces_of(view: int, offsets: Any, sizes: Any, starts: NDArray[np.int64]) -> NDArray[np.int64]:
    """Many pieces of one view, as a pattern's table. They do not depend on the origin."""
    table = np.empty((len(starts), len(Piece._fields)), np.int64)
    table[:] = Piece(view, 0, 0, 0)
    table[:, 1], table[:, 2], table[:, 3] = offsets, sizes, starts
    return table


def joined(patterns: Sequence[Pattern], block_bytes: int) -> Pattern:
    """The patterns of an entry's blocks as one, whose offsets are within the entry."""
    if len(patterns) == 1:
        return patterns[0]
    table = np.concatenate([pattern.table for pattern in patterns])
    table[:, 1] += np.repeat(np.arange(len(patterns)) * block_bytes, [pattern.count for pattern in patterns])
    return Pattern(table)


class Job(NamedTuple):
    """Disk transfers are padded to whole pages, so the buffer must be too."""

    op: int
    address: int
    size: int
    pattern: Pattern = NO_PIECES
    origin: int = 0
    file: SlabFile | None = None
    offset: int = 0
    seed: int = 0
    checksum: int = 0


class Results(NamedTuple):
    statuses: Sequence[int]
    checksums: Sequence[int]
    digests: bytes  # `DIGEST_BYTES` for each job. An entry's is at its first block.


RUN_WORDS = 3


def runs_of(to: Any, source: Any, sizes: Any) -> NDArray[np.int64]:
    """The table that `copy_runs` takes, from three arrays with an item for each run."""
    table = np.empty((len(sizes), RUN_WORDS), np.int64)
    table[:, 0], table[:, 1], table[:, 2] = to, source, sizes
    return table


class Batch(Protocol):
    def finish(self, timeout_s: float) -> Results:
        """Wait for the jobs, giving up when none has finished for `timeout_s`. After this no view is touched."""


def finished(batch: Batch) -> Results:
    """Wait for jobs that stay in memory, and so cannot hang or fail."""
    if any((results := batch.finish(3600.0)).statuses):
        raise RuntimeError("a copy between RAM and the engine's arrays did not run")
    return results


class Copier(Protocol):
    def submit(self, jobs: Sequence[Job], views: Views = NO_VIEWS, *, background: bool = False) -> Batch:
        """Start the jobs. Pieces whose view is not given are skipped. Background jobs yield to the others."""

    def copy_runs(self, runs: NDArray[np.int64]) -> None:
        """Copy runs of bytes within host memory, and return when that is done. `runs_of` makes the table."""

    def close(self) -> None: ...
