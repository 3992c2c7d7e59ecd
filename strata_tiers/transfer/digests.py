"""Entries' digests, taken on a device from the engine's arrays, so that what is stored need not cross the bus."""

from __future__ import annotations

import logging
import threading
from collections.abc import Sequence

import numpy as np
import xxhash

from ..tiers.ram import memory_at
from .device import Device, Placed
from .jobs import DIGEST_BYTES, SHORT_INPUT_BYTES, Pattern, Piece
from .views import View, Views

log = logging.getLogger("strata_tiers")

MOST_SCRATCH_BYTES = 16 << 20
_SCRATCH_PER_KIB = 64
_MOST_ENTRIES = 4096  # In one launch.
_TRIAL_SIZES = (SHORT_INPUT_BYTES + 1, 1024, 1025, 40_000)


class _Buffer:
    """Memory that grows on demand, and keeps nothing when it does."""

    def __init__(self, device: Device, *, pinned: bool) -> None:
        self._device, self._pinned = device, pinned
        self._address = self._size = 0

    def of_size(self, size: int) -> int:
        if size > self._size:
            outgrown, capacity = self._address, 1 << (size - 1).bit_length()
            self._address, self._size = self._device.allocate(capacity, pinned=self._pinned), capacity
            if outgrown:
                self._device.free(outgrown)
        return self._address


class Digests:
    def __init__(self, device: Device) -> None:
        self._device, self._lock = device, threading.Lock()
        self._sums = _Buffer(device, pinned=False)
        with device:  # Now, while CUDA still pins.
            self._results = device.allocate(_MOST_ENTRIES * DIGEST_BYTES, pinned=True)
        self.trusted = self._passes_trial()

    def _passes_trial(self) -> bool:
        """A wrong digest could make different rows look stored already, so the kernels must first equal the host."""
        rows, width, stride = 400, 104, 128
        with self._device:
            address = self._device.allocate(rows * stride, pinned=True)
        memory = memory_at(address, rows * stride)
        memory[:] = np.random.default_rng(0).integers(0, 256, len(memory), np.uint8)
        flat = memory.reshape(rows, stride)[:, :width].tobytes()
        # Two pieces each, of which the second is misaligned.
        patterns = [
            Pattern([Piece(0, 0, size // 2, 0), Piece(0, size // 2, -(-size // 2), 3)]) for size in _TRIAL_SIZES
        ]
        expected = [xxhash.xxh3_128_digest(flat[: size // 2] + flat[3 : 3 - (-size // 2)]) for size in _TRIAL_SIZES]
        views = Views({0: View(address, width, (rows,), (stride,))})
        if self._take(views, [(0, pattern, 0) for pattern in patterns], self._device.upload_stream) == expected:
            return True
        log.warning("the GPU's digests differ from the host's, so parks are hashed on the host, which is slower")
        return False

    def of(self, views: Views, entries: Sequence[Placed], stream: int) -> list[bytes]:
        """Each entry's digest, or b"" for one that is left to the host. Its pattern must cover all of it, in order."""
        longest = MOST_SCRATCH_BYTES // _SCRATCH_PER_KIB * 1024 if self.trusted else 0
        fit = [SHORT_INPUT_BYTES < pattern.size <= longest for _, pattern, _ in entries]
        if not (own := [entry for entry, fits in zip(entries, fit, strict=True) if fits]):
            return [b""] * len(entries)
        found = [
            digest
            for first in range(0, len(own), _MOST_ENTRIES)
            for digest in self._take(views, own[first : first + _MOST_ENTRIES], stream)
        ]
        places = np.cumsum(fit).tolist()
        return [found[place - 1] if fits else b"" for place, fits in zip(places, fit, strict=True)]

    def _take(self, views: Views, entries: Sequence[Placed], stream: int) -> list[bytes]:
        device = self._device
        each = -(-max([pattern.size for _, pattern, _ in entries]) // 1024) * _SCRATCH_PER_KIB
        step = min(MOST_SCRATCH_BYTES // each, len(entries))
        with self._lock:
            try:
                with device:
                    sums = self._sums.of_size(step * each)
                    for first in range(0, len(entries), step):
                        results = self._results + first * DIGEST_BYTES
                        device.digest(views, entries[first : first + step], sums, results, stream)
                        device.record(stream)
            finally:
                with device:
                    done = device.record(stream)
                done.synchronize()
            found = memory_at(self._results, len(entries) * DIGEST_BYTES).tobytes()
        return [found[at : at + DIGEST_BYTES] for at in range(0, len(found), DIGEST_BYTES)]
