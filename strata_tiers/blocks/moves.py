"""What a load or an insertion is asked to move, and its translation into the blocks that a device's link takes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import NamedTuple

from ..transfer.jobs import Pattern
from ..transfer.link import Block, Lane
from .entry import Entry

Tally = Counter[str]  # The byte counts of `Usage`.


class Move(NamedTuple):
    """An entry, and where its bytes lie in the engine's arrays. With no patterns, it moves only into RAM."""

    entry: Entry
    patterns: Sequence[Pattern] = ()  # One for each of its blocks.
    origin: int = 0  # The token at which it begins.


def moves_with_one_pattern(entries: Iterable[Entry], patterns: Sequence[Pattern], origins: Iterable[int]) -> list[Move]:
    """The same as calling `Move` for each entry, in half the time. A long restore makes thousands of them."""
    return list(map(tuple.__new__, repeat(Move), zip(entries, repeat(patterns), origins, strict=False)))


def bytes_of(moves: Sequence[Move]) -> int:
    into_arrays = [pattern.size for move in moves for pattern in move.patterns]
    return sum(into_arrays) + sum([move.entry.size for move in moves if not move.patterns])


def blocks_of(moves: Iterable[Move], lane: Lane, *, cache: bool = True) -> list[Block]:
    """The blocks of which a lane has a share, each as its tag, its address, its pattern and its origin.

    VRAM keeps a block under its tag, so without `cache` there is none. A block that is not in RAM has address 0.
    This is one expression because it runs for every block, where a loop would add a call.
    """
    return [
        ((entry, index) if cache else None, entry.ram[index] if entry.ram else 0, pattern, origin)
        for entry, patterns, origin in moves
        for index, pattern in enumerate(patterns)
        if lane[pattern].size
    ]


def lane_bytes(blocks: Iterable[Block], lane: Lane) -> int:
    return sum([lane[pattern].size for _, _, pattern, _ in blocks])
