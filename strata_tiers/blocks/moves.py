"""What a load or an insertion is asked to move, and that as the blocks and jobs which the transfer layer takes."""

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
    """An entry, a pattern for each of its blocks, and the token at which it begins. No patterns: just into RAM."""

    entry: Entry
    patterns: Sequence[Pattern] = ()
    origin: int = 0


def moves_with_one_pattern(entries: Iterable[Entry], patterns: Sequence[Pattern], origins: Iterable[int]) -> list[Move]:
    """The same as calling `Move` for each entry, in half the time. A long restore makes thousands of them."""
    return list(map(tuple.__new__, repeat(Move), zip(entries, repeat(patterns), origins, strict=False)))


def bytes_of(moves: Sequence[Move]) -> int:
    into_arrays = [pattern.size for move in moves for pattern in move.patterns]
    return sum(into_arrays) + sum([move.entry.size for move in moves if not move.patterns])


def blocks_of(moves: Iterable[Move], lane: Lane, *, cache: bool = True) -> list[Block]:
    """The blocks of which a lane has a share. One that is not in RAM has address 0."""
    return [
        ((entry, index) if cache else None, ram[index] if (ram := entry.ram) else 0, pattern, origin)
        for entry, patterns, origin in moves
        for index, pattern in enumerate(patterns)
        if lane[pattern].size
    ]


def lane_bytes(blocks: Iterable[Block], lane: Lane) -> int:
    return sum([lane[block[2]].size for block in blocks])
