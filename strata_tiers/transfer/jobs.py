"""The work that a copier runs on the host, a block at a time, and the patterns that map a block to the arrays.

native/core.h and native/tables.h have the same fields and numbers.
"""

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

# What a job does. The native core reads these numbers from a table.
GATHER = 0  # Copy from the arrays into the block.
SCATTER = 1  # Copy from the block into the arrays.
DIGEST = 2  # Gather the block's pieces, if it has any, and hash it as the first block of an entry.
DIGEST_MORE = 3  # The same, for a further block of that entry.
TOUCH = 4  # Have the operating system commit the memory. No byte changes.
READ = 5  # Read the block from disk, check its checksum, and then scatter it.
WRITE = 6  # Take the block's checksum, and write it to disk.

# How a job ended. A positive status is an errno value.
DONE = 0
NOT_RUN = -1  # Its batch was given up on before the job began.
MISMATCH = -2  # What was read has the wrong checksum.
SHORT = -3  # A read or a write moved no bytes, as at the end of a truncated file.
IN_FLIGHT = -4  # It was given up on inside a system call, and may still touch its buffer.

DIGEST_BYTES = 16
# XXH3 has other algorithms up to this size. Those are left to the xxhash package.
SHORT_INPUT_BYTES = 240
NO_VIEWS = Views()
_MEMORY_JOB_TIMEOUT_S = 3600.0


def explain(status: int) -> str:
    """A failed job's status, in words."""
    names = {MISMATCH: "wrong checksum", SHORT: "short transfer", NOT_RUN: "timed out", IN_FLIGHT: "timed out"}
    return names.get(status) or os.strerror(status)


class Piece(NamedTuple):
    """A stretch of a block whose bytes belong to one of the engine's arrays."""

    view: int  # The number of that array.
    offset: int  # In the block.
    size: int
    start: int  # Among the array's bytes in C order, counted from the row of the block's origin token.
    row_bytes: int = 0  # With 0, the piece does not depend on the origin.
    every: int = 1  # The array has one row for this many tokens.

    def start_at(self, origin: int) -> int:
        """The byte of the array at which the piece begins, in a block with this origin."""
        return self.start + origin // self.every * self.row_bytes


# Columns of a pattern's table, which has a line for each piece.
VIEW_COLUMN = Piece._fields.index("view")
_OFFSET_COLUMN = Piece._fields.index("offset")
_SIZE_COLUMN = Piece._fields.index("size")
_START_COLUMN = Piece._fields.index("start")


class Share(NamedTuple):
    """The bytes of a block that belong to some of the arrays, such as those on one card."""

    ranges: tuple[Range, ...]
    size: int


class Pattern:
    """The pieces of one block. Whole chunks share a pattern and differ only in their origin token."""

    def __init__(self, pieces: Iterable[Piece] | NDArray[np.int64] = ()) -> None:
        rows = pieces if isinstance(pieces, np.ndarray) else list(pieces)
        self.table = np.array(rows, np.int64, order="C").reshape(-1, len(Piece._fields))
        self.address = self.table.ctypes.data
        self.count = len(self.table)
        sizes = self.table[:, _SIZE_COLUMN]
        self.size = int(sizes.sum())
        self.longest = int(sizes.max(initial=0))
        self.view_count = int(self.table[:, VIEW_COLUMN].max(initial=-1)) + 1
        self._shares: dict[frozenset[int], Share] = {}

    @functools.cached_property
    def pieces(self) -> list[Piece]:
        return [Piece(*row) for row in self.table.tolist()]

    def share(self, views: frozenset[int]) -> Share:
        """The bytes of the block that belong to these views, with ranges that touch merged into one."""
        if views not in self._shares:
            own = [(offset, offset + size) for view, offset, size, *_ in self.table.tolist() if view in views]
            ranges: list[Range] = []
            for start, end in sorted(own):
                if ranges and start <= ranges[-1][1]:
                    last_start, last_end = ranges[-1]
                    ranges[-1] = (last_start, max(end, last_end))
                else:
                    ranges.append((start, end))
            self._shares[views] = Share(tuple(ranges), sum([end - start for start, end in ranges]))
        return self._shares[views]


NO_PIECES = Pattern()


def pieces_of(view: int, offsets: Any, sizes: Any, starts: NDArray[np.int64]) -> NDArray[np.int64]:
    """Many pieces of one view, as a pattern's table. They do not depend on the origin."""
    table = np.empty((len(starts), len(Piece._fields)), np.int64)
    table[:] = Piece(view, 0, 0, 0)
    table[:, _OFFSET_COLUMN] = offsets
    table[:, _SIZE_COLUMN] = sizes
    table[:, _START_COLUMN] = starts
    return table


def joined(patterns: Sequence[Pattern], block_bytes: int) -> Pattern:
    """The patterns of an entry's blocks as one, whose offsets are within the entry."""
    if len(patterns) == 1:
        return patterns[0]
    table = np.concatenate([pattern.table for pattern in patterns])
    block_offsets = np.arange(len(patterns)) * block_bytes
    table[:, _OFFSET_COLUMN] += np.repeat(block_offsets, [pattern.count for pattern in patterns])
    return Pattern(table)


class Job(NamedTuple):
    """One block's work. Disk transfers are padded to whole pages, so the buffer must be too."""

    op: int
    address: int  # Of the block in RAM.
    size: int
    pattern: Pattern = NO_PIECES
    origin: int = 0
    # The rest is for a READ or a WRITE.
    file: SlabFile | None = None
    offset: int = 0  # In the file.
    seed: int = 0  # The value from which the block's CRC32C starts.
    checksum: int = 0  # What a READ expects.


class Results(NamedTuple):
    """What became of each job of a batch."""

    statuses: Sequence[int]
    checksums: Sequence[int]  # A WRITE gives the checksum of what it wrote.
    digests: bytes  # `DIGEST_BYTES` for each job. An entry's is at its first block.


RUN_WORDS = 3  # A run is contiguous bytes to copy: (to, source, size).


def runs_of(to: Any, source: Any, sizes: Any) -> NDArray[np.int64]:
    """The table that `copy_runs` takes, from three arrays with an item for each run."""
    table = np.empty((len(sizes), RUN_WORDS), np.int64)
    table[:, 0] = to
    table[:, 1] = source
    table[:, 2] = sizes
    return table


class Batch(Protocol):
    """Jobs that were submitted together."""

    def finish(self, timeout_s: float) -> Results:
        """Wait for the jobs, giving up when none has finished for `timeout_s`. After this no view is touched."""


def finished(batch: Batch) -> Results:
    """Wait for jobs that stay in memory, and so cannot hang or fail."""
    results = batch.finish(_MEMORY_JOB_TIMEOUT_S)
    if any(results.statuses):
        raise RuntimeError("a copy between RAM and the engine's arrays did not run")
    return results


class Copier(Protocol):
    """Runs jobs on threads of its own."""

    def submit(self, jobs: Sequence[Job], views: Views = NO_VIEWS, *, background: bool = False) -> Batch:
        """Start the jobs. Pieces whose view is not given are skipped. Background jobs yield to the others."""

    def copy_runs(self, runs: NDArray[np.int64]) -> None:
        """Copy runs of bytes within host memory, and return when that is done. `runs_of` makes the table."""

    def close(self) -> None: ...
