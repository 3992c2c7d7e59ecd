"""How a directory's quota divides between slabs and everything else."""

from __future__ import annotations

from dataclasses import dataclass

from .catalog import page_bytes

# SQLite lets pages fall to a third full, and the journal can hold a copy of the rows.
_CATALOG_FACTOR = 4
_FIXED_PAGES = 24
_SMALL_FILES_BYTES = 16 << 10
_SMALLEST_SLAB_BLOCKS = 32
_SLAB_COUNT = 32


@dataclass(frozen=True)
class Quota:
    total_bytes: int
    block_bytes: int
    set_aside_bytes: int = 0

    @property
    def policy_state_bytes(self) -> int:
        """Room for the eviction policy's state."""
        return min(self.total_bytes // 2048, 256 << 10)

    def catalog_bytes(self, row_bytes: int) -> int:
        fixed = _FIXED_PAGES * page_bytes(self.block_bytes) + _SMALL_FILES_BYTES + 3 * self.policy_state_bytes
        return fixed + _CATALOG_FACTOR * row_bytes

    def most_blocks(self, row_bytes: int = 0) -> int:
        """The blocks that fit beside a catalog with this many bytes of rows."""
        room = self.total_bytes - self.set_aside_bytes - self.catalog_bytes(0)
        # Each block keeps some room for its row, so that a change of workload seldom makes the slabs shrink.
        typical_row = 1024 + self.block_bytes // 512
        return max(
            0, min((room - _CATALOG_FACTOR * row_bytes) // self.block_bytes, room // (self.block_bytes + typical_row))
        )

    def next_slab_blocks(self, present: int, short: int, blocks: int, row_bytes: int) -> int:
        """Slabs double up to a fixed share of the quota, and stop where entries like today's would fill it."""
        step = max(_SMALLEST_SLAB_BLOCKS, min(present, self.most_blocks() // _SLAB_COUNT))
        room = self.total_bytes - self.set_aside_bytes - self.catalog_bytes(0)
        forecast = room * blocks // max(1, blocks * self.block_bytes + _CATALOG_FACTOR * row_bytes)
        return min(max(short, min(step, forecast - present)), self.most_blocks(row_bytes) - present)
