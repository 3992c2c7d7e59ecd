"""The RAM arena: one anonymous mapping, cut into blocks."""

from __future__ import annotations

import mmap
import sys
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
from numpy.typing import NDArray

from ..errors import ConfigError

Bytes = NDArray[np.uint8]

# Arenas that the kernel may still write to, after a read that never returned.
_stuck: list[RamArena] = []


def memory_at(address: int, size: int) -> Bytes:
    """An array over memory that someone else owns, and must keep alive."""
    interface = {"version": 3, "data": (address, False), "shape": (size,), "typestr": "|u1"}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


class RamArena:
    def __init__(self, blocks: int, block_bytes: int) -> None:
        self.blocks = blocks
        self.block_bytes = block_bytes
        self.size = blocks * block_bytes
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
        """Keep the mapping until the process ends, because a job that was given up may still use it."""
        if self not in _stuck:
            _stuck.append(self)

    def release(self) -> None:
        """Unmap it now, by dropping the one array that refers to the mapping."""
        if self not in _stuck:
            self._memory = self._memory[:0].copy()
