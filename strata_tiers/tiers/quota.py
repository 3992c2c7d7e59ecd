"""How a directory's quota divides between slabs and everything else."""

from __future__ import annotations

from dataclasses import dataclass

from .catalog import page_bytes

# SQLite lets pages fall to a third full, and the journal can hold a copy of the rows.
_CATALOG_FACTOR = 4
_FIXED_PAGES = 24  # What an empty catalog and its journal can take.
_SMALL_FILES_BYTES = 16 << 10  # The change log and the lease files.
_MOST_POLICY_STATE_BYTES = 256 << 10
_POLICY_STATE_SHARE = 2048
_SMALLEST_SLAB_BLOCKS = 32
_SLAB_COUNT = 32  # A slab of the largest size is this share of the quota.


@dataclass(frozen=True)
class Quota:
    total_bytes: int
    block_bytes: int
    set_aside_bytes: int = 0  # Of a damaged catalog that is still there.

    @property
    def policy_state_bytes(self) -> int:
        """Room for the eviction policy's state."""
        return min(self.total_bytes // _POLICY_STATE_SHARE, _MOST_POLICY_STATE_BYTES)

    def catalog_bytes(self, row_bytes: int) -> int:
        """The most that everything but the slabs can take, with this many bytes of rows."""
        fixed = _FIXED_PAGES * page_bytes(self.block_bytes) + _SMALL_FILES_BYTES + 3 * self.policy_state_bytes
        return fixed + _CATALOG_FACTOR * row_bytes

    def most_blocks(self, row_bytes: int = 0) -> int:
        """The blocks that fit beside a catalog with this many bytes of rows."""
        room = self.total_bytes - self.set_aside_bytes - self.catalog_bytes(0)
        # Each block keeps some room for its row, so that a change of workload seldom makes the slabs shrink.
        typical_row = 1024 + self.block_bytes // 512
        beside_these_rows = (room - _CATALOG_FACTOR * row_bytes) // self.block_bytes
        beside_typical_rows = room // (self.block_bytes + typical_row)
        return max(0, min(beside_these_rows, beside_typical_rows))

    def next_slab_blocks(self, present: int, short: int, blocks: int, row_bytes: int) -> int:
        """The size of a new slab, when the slabs have `present` blocks and `short` more are needed.

        Slabs double up to a fixed share of the quota. They stop where the quota would be full of entries like those
        of today, which have `blocks` and `row_bytes` in all.
        """
        step = max(_SMALLEST_SLAB_BLOCKS, min(present, self.most_blocks() // _SLAB_COUNT))
        room = self.total_bytes - self.set_aside_bytes - self.catalog_bytes(0)
        blocks_when_full = room * blocks // max(1, blocks * self.block_bytes + _CATALOG_FACTOR * row_bytes)
        wanted = max(short, min(step, blocks_when_full - present))
        return min(wanted, self.most_blocks(row_bytes) - present)
