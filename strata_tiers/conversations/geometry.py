"""Where each row of each part lies in an entry's blocks. Part of the on-disk format.

An entry has all its rows of one part, then all of the next, in the order of their names and with no gaps. Blocks cut
across that wherever they fall:

    parts:   | k0 | k1 | v0 | v1 |padding|
    blocks:  |   block 0   |   block 1   |

A tail has fewer rows of each part, so its parts begin at other offsets than a whole chunk's do.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from ..blocks.descriptions import RowSize
from ..blocks.entry import blocks_for
from ..identity import canonical_json
from ..layout import Layout, Part
from ..transfer.jobs import Pattern, Piece

_MOST_PADDING = 0.07  # The share of a whole chunk's blocks that may stay unused.
_MOST_CHUNK_BLOCKS = 64  # How many sizes of chunk are tried, in the search for one with so little padding.
_CACHED_PATTERNS = 64
SIGNATURE_BYTES = 16
USUAL_BLOCK_BYTES = [1 << power for power in range(12, 27)]  # From 4 KiB to 64 MiB.


@dataclass(frozen=True, eq=False)
class Column:
    """A part of the layout, as an entry stores it."""

    view: int  # The number by which transfers know this part's array.
    name: str
    part: Part
    row_bytes: int

    def size(self, tokens: int) -> int:
        """The bytes of its rows for so many tokens."""
        return tokens // self.part.every * self.row_bytes

    def describe(self) -> list[object]:
        return [self.name, self.part.shape, self.part.dtype, self.part.every]

    def signature(self) -> bytes:
        """Identifies an optional part in a side. Optional parts are not in the root's key, as the others are."""
        return hashlib.sha256(canonical_json(self.describe()).encode()).digest()[:SIGNATURE_BYTES]


def cut_at_blocks(pieces: Iterable[Piece], blocks: int, block_bytes: int) -> list[Pattern]:
    """Turn pieces whose offsets are within an entry into a pattern for each block."""
    by_block: list[list[Piece]] = [[] for _ in range(blocks)]
    for view, offset, size, start, row_bytes, every in pieces:
        while size:
            block, within = divmod(offset, block_bytes)
            count = min(size, block_bytes - within)
            by_block[block].append(Piece(view, within, count, start, row_bytes, every))
            offset += count
            start += count
            size -= count
    return [Pattern(block_pieces) for block_pieces in by_block]


class Rows:
    """The shape of a chunk or of a side: which parts it holds, and how many `tokens` a whole one has.

    In the methods, `stored` is how many tokens some entry has, and `wanted` is how many of its first ones matter.
    """

    def __init__(self, columns: Sequence[Column], tokens: int, block_bytes: int) -> None:
        self.columns = columns
        self.tokens = tokens
        self.block_bytes = block_bytes
        self.whole_size = self.size(tokens)
        self.blocks = blocks_for(self.whole_size, block_bytes)
        self.signatures = b"".join(column.signature() for column in columns)
        self._patterns: dict[tuple[int, int], list[Pattern]] = {}  # By `stored` and `wanted`.

    def size(self, tokens: int) -> int:
        return sum(column.size(tokens) for column in self.columns)

    def offsets(self, stored: int) -> Iterator[tuple[Column, int]]:
        """Each part, with the byte of the entry at which it begins."""
        offset = 0
        for column in self.columns:
            yield column, offset
            offset += column.size(stored)

    def ranges(self, stored: int, wanted: int) -> list[tuple[int, int]]:
        """Where an entry of `stored` tokens has the bytes of its first `wanted`, as (start, size)."""
        return [(offset, column.size(wanted)) for column, offset in self.offsets(stored)]

    def patterns(self, stored: int, wanted: int) -> list[Pattern]:
        """For each block of an entry, how its bytes map to the engine's arrays."""
        patterns = self._patterns.get((stored, wanted))
        if patterns is not None:
            return patterns
        pieces = [
            Piece(column.view, offset, column.size(wanted), 0, column.row_bytes, column.part.every)
            for column, offset in self.offsets(stored)
        ]
        patterns = cut_at_blocks(pieces, blocks_for(self.size(stored), self.block_bytes), self.block_bytes)
        if len(self._patterns) >= _CACHED_PATTERNS:
            self._patterns = {}
        self._patterns[stored, wanted] = patterns
        return patterns


def tokens_per_chunk(row_sizes: Sequence[RowSize], block_bytes: int) -> int:
    """As many tokens as fill the fewest blocks with little padding. Every part then has whole rows."""
    step = math.lcm(*(part.every for part in row_sizes))
    step_bytes = sum(part.size(step) for part in row_sizes)
    fewest = blocks_for(step_bytes, block_bytes)
    for blocks in range(fewest, fewest + _MOST_CHUNK_BLOCKS):
        padding_bytes = blocks * block_bytes % step_bytes
        if padding_bytes < _MOST_PADDING * blocks * block_bytes:
            break
    return blocks * block_bytes // step_bytes * step


class Geometry:
    """The shapes of one layout's chunks, sides and states, for one size of block."""

    def __init__(self, layout: Layout, block_bytes: int) -> None:
        self.layout = layout
        self.block_bytes = block_bytes
        named = [*sorted(layout.per_token.items()), *sorted(layout.per_state.items())]
        columns = [Column(view, name, part, part.row_bytes) for view, (name, part) in enumerate(named)]
        self.per_token = {column.name: column for column in columns[: len(layout.per_token)]}
        self.per_state = {column.name: column for column in columns[len(layout.per_token) :]}
        self.optional = [column for column in self.per_token.values() if column.part.optional]
        self.stages = {column.view: column.part.stage for column in columns if column.part.stage is not None}
        required = [column for column in self.per_token.values() if not column.part.optional]
        # At each multiple of this many tokens, every required part has just completed a row.
        self.step = math.lcm(*(column.part.every for column in required))
        self.row_sizes = [RowSize(column.row_bytes, column.part.every) for column in required]
        self.chunk = Rows(required, tokens_per_chunk(self.row_sizes, block_bytes), block_bytes)
        self._sides: dict[tuple[str, ...], Rows] = {}  # By the names of their parts.
        self.state_size = sum(column.row_bytes for column in self.per_state.values())
        self.state_patterns = self._state_patterns()

    def _state_patterns(self) -> list[Pattern]:
        """A state is a chain of entries of one block each, so that it can stream through a RAM tier of any size."""
        pieces = []
        offset = 0
        for column in self.per_state.values():
            pieces.append(Piece(column.view, offset, column.row_bytes, 0))
            offset += column.row_bytes
        return cut_at_blocks(pieces, blocks_for(offset, self.block_bytes), self.block_bytes)

    def side(self, columns: Sequence[Column]) -> Rows:
        """Optional parts are small, so one side entry spans as many chunks as fill a block."""
        names = tuple(column.name for column in columns)
        if names not in self._sides:
            step = math.lcm(self.chunk.tokens, *(column.part.every for column in columns))
            step_bytes = sum(column.size(step) for column in columns)
            steps = max(1, self.block_bytes // step_bytes)
            self._sides[names] = Rows(columns, steps * step, self.block_bytes)
        return self._sides[names]

    @property
    def largest_entry_blocks(self) -> int:
        side_blocks = self.side(self.optional).blocks if self.optional else 1
        return max(self.chunk.blocks, side_blocks)

    def describe(self) -> dict[str, object]:
        """All that decides what the required bytes mean."""
        return {
            "rows": [column.describe() for column in self.chunk.columns],
            "state": [column.describe() for column in self.per_state.values()],
            "block_bytes": self.block_bytes,
            "chunk_tokens": self.chunk.tokens,
        }

    def describe_with_other_blocks(self) -> dict[int, dict[str, object]]:
        """What `describe` gives with each of the usual sizes of block, by that size."""
        own = self.describe()
        return {
            size: own | {"block_bytes": size, "chunk_tokens": tokens_per_chunk(self.row_sizes, size)}
            for size in USUAL_BLOCK_BYTES
        }
