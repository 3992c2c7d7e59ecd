"""The pinned ring through which bytes pass between a card and RAM that CUDA has not pinned."""

from __future__ import annotations

import threading

import numpy as np
from numpy.typing import NDArray

from .device import Device, Event
from .jobs import Copier

HALF_BYTES = 32 << 20
_MOST_HALF_BLOCKS = 16


def half_bytes(block_bytes: int) -> int:
    """The size of each half: a whole number of blocks."""
    return max(1, min(HALF_BYTES // block_bytes, _MOST_HALF_BLOCKS)) * block_bytes


class _Download:
    """An event for bytes that the card writes to the ring. The first thread to wait copies them on to RAM.

    So unlike a CUDA event, it never becomes done while it is only polled.
    """

    def __init__(self, copier: Copier, in_ring: Event, runs: NDArray[np.int64]) -> None:
        self._copier = copier
        self._in_ring = in_ring
        self._lock = threading.Lock()
        self._runs: NDArray[np.int64] | None = runs  # From the ring to RAM. None once they have been copied.

    def is_done(self) -> bool:
        return self._runs is None

    def synchronize(self) -> None:
        with self._lock:
            if self._runs is not None:
                self._in_ring.synchronize()
                self._copier.copy_runs(self._runs)
                self._runs = None


class BounceRing:
    """Has two halves, so that the host fills or empties one while the other crosses the bus.

    Call its methods with the device entered, and stay inside from `next_half` until that half's use is noted.
    """

    def __init__(self, device: Device, copier: Copier, block_bytes: int) -> None:
        self.half_bytes = half_bytes(block_bytes)
        self._copier = copier
        self._half = device.allocate(2 * self.half_bytes, pinned=True)
        self._other_half = self._half + self.half_bytes
        self._last_uses: dict[int, Event] = {}  # By the address of the half.

    def next_half(self) -> int:
        """Turn to the other half, wait until it is free, and return its address."""
        self._half, self._other_half = self._other_half, self._half
        if self._half in self._last_uses:
            self._last_uses[self._half].synchronize()
        return self._half

    def fill(self, runs: NDArray[np.int64]) -> None:
        """Copy runs from RAM into the current half."""
        self._copier.copy_runs(runs)

    def note_upload(self, done: Event) -> None:
        """Note that the card reads the current half until `done`."""
        self._last_uses[self._half] = done

    def note_download(self, done: Event, runs: NDArray[np.int64]) -> Event:
        """Note that the card fills the current half until `done`, and that `runs` then take its bytes to RAM.

        The bytes are in RAM only once somebody has waited for the event that is returned.
        """
        download = _Download(self._copier, done, runs)
        self._last_uses[self._half] = download
        return download

    def last_uses(self) -> list[Event]:
        return list(self._last_uses.values())
