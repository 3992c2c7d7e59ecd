"""Carries small tables, such as those that drive the kernels, to a device.

An async copy from pageable memory may make the host wait for the stream. So each table goes through pinned memory.
"""

from __future__ import annotations

import ctypes

from cupy.cuda import runtime

from ..device import wait_for
from .context import CudaContext, CudaEvent

HALF_BYTES = 1 << 20
_ALIGN_BYTES = 256


class TableRing:
    """A pinned buffer, and one of the same size on the device. A table has the same offset in both.

    The ring has two halves. New tables go into one half, while the work that reads the other half finishes.
    """

    def __init__(self, context: CudaContext) -> None:
        self._context = context
        self._allocate(HALF_BYTES)
        # By stream: the last event that was recorded while the current half was written, and while the other was.
        self.readers: dict[int, CudaEvent] = {}
        self._earlier_readers: dict[int, CudaEvent] = {}

    def _allocate(self, half_bytes: int) -> None:
        host = self._context.allocate(2 * half_bytes, pinned=True)
        device = self._context.allocate(2 * half_bytes, pinned=False)
        self._host, self._device = host, device  # Only now, so that a failure leaves the ring as it was.
        self._half_bytes = half_bytes
        self._next = 0  # The offset of the next table.
        self._end = half_bytes  # Of the current half.

    def wait_for_readers(self) -> None:
        """Every event of the device is noted here, so this waits for all the work that the cache has queued on it."""
        wait_for([*self._earlier_readers.values(), *self.readers.values()])

    def reserve(self, size: int) -> int:
        """Make room, and return the device address that the next table of this size will have."""
        if size > self._half_bytes:  # The ring must grow.
            self.wait_for_readers()
            outgrown = self._host, self._device
            self._allocate(1 << size.bit_length())
            for address in outgrown:
                self._context.free(address)
        elif self._next + size > self._end:  # Turn to the other half.
            wait_for(self._earlier_readers.values())
            self._earlier_readers = self.readers
            self.readers = {}
            self._next = self._end % (2 * self._half_bytes)
            self._end = self._next + self._half_bytes
        return self._device + self._next

    def send(self, table: bytes, stream: int, to: int = 0) -> int:
        """Queue a copy of the table to the device: to `to`, or else to its place in the ring. Returns that address."""
        size = len(table)
        place_in_ring = self.reserve(size)
        target = to or place_in_ring
        source = self._host + self._next
        self._next += -(-size // _ALIGN_BYTES) * _ALIGN_BYTES
        ctypes.memmove(source, table, size)
        runtime.memcpyAsync(target, source, size, runtime.memcpyHostToDevice, stream)
        return target
