"""The work that a copier runs, a block at a time. native/core.h has the same fields."""

from __future__ import annotations

import os
from array import array
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

from .disk import SlabFile
from .views import View

GATHER, SCATTER, READ, WRITE = range(4)

# Positive statuses are errno values. An IN_FLIGHT job was given up on, and may still touch its buffer.
DONE, NOT_RUN, MISMATCH, SHORT, IN_FLIGHT = 0, -1, -2, -3, -4

Views = Mapping[int, View]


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


class Pattern:
    """The pieces of one block. Whole chunks share a pattern and differ only in their origin token."""

    __slots__ = ("pieces", "size", "table")

    def __init__(self, pieces: Iterable[Piece] = ()) -> None:
        self.pieces = tuple(pieces)
        self.size = sum(piece.size for piece in self.pieces)
        self.table = array("q", [word for piece in self.pieces for word in piece])


NO_PIECES = Pattern()


class Job(NamedTuple):
    """A READ is checked and then scattered. Disk transfers are padded to whole pages, so the buffer must be too."""

    op: int
    address: int
    size: int
    pattern: Pattern = NO_PIECES
    origin: int = 0
    file: SlabFile | None = None
    offset: int = 0
    seed: int = 0
    checksum: int = 0


class Outcome(NamedTuple):
    statuses: Sequence[int]
    checksums: Sequence[int]


class Batch(Protocol):
    def finish(self, timeout_s: float) -> Outcome:
        """Wait for the jobs, giving up when none has finished for `timeout_s`. After this no view is touched."""


class Copier(Protocol):
    def submit(self, jobs: Sequence[Job], views: Views, *, background: bool = False) -> Batch:
        """Start the jobs. Pieces whose view is not given are skipped. Background jobs yield to the others."""

    def close(self) -> None: ...
