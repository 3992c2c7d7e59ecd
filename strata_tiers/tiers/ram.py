"""The RAM arena: one anonymous mapping, cut into blocks."""

from __future__ import annotations

import mmap
import sys
from contextlib import suppress

import numpy as np

from ..errors import ConfigError

# Arenas that the kernel may still write to, after a read that never returned.
_stuck: list[RamArena] = []


class RamArena:
    def __init__(self, blocks: int, block_bytes: int) -> None:
        self.blocks, self.block_bytes, self.size = blocks, block_bytes, blocks * block_bytes
        try:
            if sys.platform == "win32":
                mapping = mmap.mmap(-1, self.size)
            else:
                mapping = mmap.mmap(-1, self.size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except (OSError, OverflowError) as error:
            raise ConfigError(f"ram: cannot map {self.size} bytes: {error}") from error
        if sys.platform == "linux":
            mapping.madvise(mmap.MADV_DONTFORK)  # A fork during direct I/O would corrupt private pages.
            with suppress(OSError):  # Only a hint: kernels without huge pages refuse it.
                mapping.madvise(mmap.MADV_HUGEPAGE)
        self._memory = np.frombuffer(mapping, np.uint8)
        self.address: int = self._memory.ctypes.data

    def addresses(self) -> range:
        return range(self.address, self.address + self.size, self.block_bytes)

    def never_free(self) -> None:
        if self not in _stuck:
            _stuck.append(self)

    def release(self) -> None:
        if self not in _stuck:
            self._memory = self._memory[:0].copy()
