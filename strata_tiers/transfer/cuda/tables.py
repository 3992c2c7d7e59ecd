"""Carries small tables to a device. An async copy from pageable memory may wait for the stream, so none is made."""

from __future__ import annotations

import ctypes

from cupy.cuda import runtime

from ..device import wait_for
from .context import Context, Event

HALF_BYTES = 1 << 20
_ALIGN_BYTES = 256


class TableRing:
    """A pinned buffer and its twin on the device, in two halves. One is written while the other's readers finish."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._allocate(HALF_BYTES)
        # The last event of each stream while this half was written, and while the other was.
        self.readers: dict[int, Event] = {}
        self._earlier_readers: dict[int, Event] = {}

    def _allocate(self, half_bytes: int) -> None:
        self._host, self._device = (self._context.allocate(2 * half_bytes, pinned=pinned) for pinned in (True, False))
        self._half_bytes, self._next, self._end = half_bytes, 0, half_bytes

    def wait_for_readers(self) -> None:
        """Every event of the device is noted here, so this waits for all the work that the cache has queued on it."""
        wait_for([*self._earlier_readers.values(), *self.readers.values()])

    def reserve(self, size: int) -> int:
        """Make room, and return the device address that the next table of this size will have."""
        if size > self._half_bytes:
            self.wait_for_readers()
            outgrown = self._host, self._device
            self._allocate(1 << size.bit_length())
            for address in outgrown:
                self._context.free(address)
        elif self._next + size > self._end:
            wait_for(self._earlier_readers.values())
            self._earlier_readers, self.readers = self.readers, {}
            self._next = self._end % (2 * self._half_bytes)
            self._end = self._next + self._half_bytes
        return self._device + self._next

    def send(self, table: bytes, stream: int, to: int = 0) -> int:
        """Queue a copy of the table, to its place in the ring unless `to` is given. Returns where it goes."""
        size = len(table)
        own = self.reserve(size)
        source = self._host + self._next
        self._next += -(-size // _ALIGN_BYTES) * _ALIGN_BYTES
        ctypes.memmove(source, table, size)
        runtime.memcpyAsync(to or own, source, size, runtime.memcpyHostToDevice, stream)
        return to or own
