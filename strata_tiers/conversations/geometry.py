"""Where each row of each part lies in an entry's blocks. Part of the on-disk format."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from ..blocks.entry import blocks_for
from ..identity import canonical_json
from ..layout import Layout, Part
from ..transfer.jobs import Pattern, Piece

_MOST_PADDING = 0.07
_MOST_CHUNK_BLOCKS = 64
_CACHED_PATTERNS = 64
SIGNATURE_BYTES = 16


@dataclass(frozen=True, eq=False)
class Column:
    """A part, with the number of its view."""

    view: int
    name: str
    part: Part
    row_bytes: int

    def size(self, tokens: int) -> int:
        return tokens // self.part.every * self.row_bytes

    def describe(self) -> list[object]:
        return [self.name, self.part.shape, self.part.dtype, self.part.every]

    def signature(self) -> bytes:
        return hashlib.sha256(canonical_json(self.describe()).encode()).digest()[:SIGNATURE_BYTES]


def cut_at_blocks(pieces: Iterable[Piece], blocks: int, block_bytes: int) -> list[Pattern]:
    """Turn pieces whose offsets are within an entry into a pattern for each block."""
    by_block: list[list[Piece]] = [[] for _ in range(blocks)]
    for view, offset, size, start, row_bytes, every in pieces:
        while size:
            block, within = divmod(offset, block_bytes)
            count = min(size, block_bytes - within)
            by_block[block].append(Piece(view, within, count, start, row_bytes, every))
            offset, size, start = offset + count, size - count, start + count
    return [Pattern(own) for own in by_block]


class Rows:
    """Parts stored together, `tokens` to a whole entry. Each part is contiguous, in the order of their names."""

    def __init__(self, columns: Sequence[Column], tokens: int, block_bytes: int) -> None:
        self.columns, self.tokens, self.block_bytes = columns, tokens, block_bytes
        self.whole_size = self.size(tokens)
        self.blocks = blocks_for(self.whole_size, block_bytes)
        self.signatures = b"".join(column.signature() for column in columns)
        self._patterns: dict[tuple[int, int], list[Pattern]] = {}

    def size(self, tokens: int) -> int:
        return sum(column.size(tokens) for column in self.columns)

    def offsets(self, stored: int) -> Iterator[tuple[Column, int]]:
        offset = 0
        for column in self.columns:
            yield column, offset
            offset += column.size(stored)

    def ranges(self, stored: int, wanted: int) -> list[tuple[int, int]]:
        """Where an entry of `stored` tokens has the bytes of its first `wanted`, as (start, size)."""
        return [(offset, column.size(wanted)) for column, offset in self.offsets(stored)]

    def patterns(self, stored: int, wanted: int) -> list[Pattern]:
        if (patterns := self._patterns.get((stored, wanted))) is None:
            if len(self._patterns) >= _CACHED_PATTERNS:
                self._patterns = {}
            pieces = (
                Piece(column.view, offset, column.size(wanted), 0, column.row_bytes, column.part.every)
                for column, offset in self.offsets(stored)
            )
            patterns = cut_at_blocks(pieces, blocks_for(self.size(stored), self.block_bytes), self.block_bytes)
            self._patterns[stored, wanted] = patterns
        return patterns


def _chunk_tokens(columns: Sequence[Column], step: int, block_bytes: int) -> int:
    """As many tokens as fill the fewest blocks with little padding."""
    step_bytes = sum(column.size(step) for column in columns)
    fewest = blocks_for(step_bytes, block_bytes)
    for blocks in range(fewest, fewest + _MOST_CHUNK_BLOCKS):
        if blocks * block_bytes % step_bytes < _MOST_PADDING * blocks * block_bytes:
            break
    return blocks * block_bytes // step_bytes * step


class Geometry:
    def __init__(self, layout: Layout, block_bytes: int) -> None:
        self.layout, self.block_bytes = layout, block_bytes
        named = [*sorted(layout.per_token.items()), *sorted(layout.per_state.items())]
        columns = [Column(view, name, part, part.row_bytes) for view, (name, part) in enumerate(named)]
        self.per_token = {column.name: column for column in columns[: len(layout.per_token)]}
        self.per_state = {column.name: column for column in columns[len(layout.per_token) :]}
        self.optional = [column for column in self.per_token.values() if column.part.optional]
        self.stages = {column.view: column.part.stage for column in columns if column.part.stage is not None}
        required = [column for column in self.per_token.values() if not column.part.optional]
        self.step = math.lcm(*(column.part.every for column in required))
        self.chunk = Rows(required, _chunk_tokens(required, self.step, block_bytes), block_bytes)
        self._sides: dict[tuple[str, ...], Rows] = {}
        self.state_size = sum(column.row_bytes for column in self.per_state.values())
        self.state_patterns = self._state_patterns()

    def _state_patterns(self) -> list[Pattern]:
        """A state is a chain of entries of one block each, so that it can stream through a RAM tier of any size."""
        pieces, offset = [], 0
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
            self._sides[names] = Rows(columns, max(1, self.block_bytes // step_bytes) * step, self.block_bytes)
        return self._sides[names]

    @property
    def largest_entry_blocks(self) -> int:
        return max(self.chunk.blocks, self.side(self.optional).blocks if self.optional else 1)

    def describe(self) -> dict[str, object]:
        """All that decides what the required bytes mean."""
        return {
            "rows": [column.describe() for column in self.chunk.columns],
            "state": [column.describe() for column in self.per_state.values()],
            "block_bytes": self.block_bytes,
            "chunk_tokens": self.chunk.tokens,
        }
