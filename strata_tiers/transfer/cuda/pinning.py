"""Pins the RAM arena piece by piece, as transfers reach it."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterable

from cupy.cuda import runtime

from ...tiers.ram import RamArena
from ..jobs import TOUCH, Batch, Copier, Job
from .context import PORTABLE_AND_MAPPED

log = logging.getLogger("strata_tiers")

PIECE_BYTES = 32 << 20
_MOST_PIECES_AHEAD = 8
_TOUCH_BYTES = 8 << 20


class Pinning:
    """Shared by all devices. cupy's own pinned pool is no use here: it rounds sizes up to a power of two.

    Pinning takes several times as long on untouched memory, so the copier touches the next pieces meanwhile. The
    arena hands out its lowest blocks first, so those are the ones that will be needed.
    """

    def __init__(self, arena: RamArena, copier: Copier, on_refusal: Callable[[], None]) -> None:
        self.arena, self._copier, self._on_refusal = arena, copier, on_refusal
        self.piece_bytes = max(1, PIECE_BYTES // arena.block_bytes) * arena.block_bytes
        self.piece_count = -(-arena.size // self.piece_bytes)
        self.pinned: dict[int, int] = {}  # The address of each pinned piece, by its number.
        self._refused = False
        self._spare = 0
        self._touching: Batch | None = None
        self._lock = threading.Lock()

    def pin(self, pieces: Iterable[int]) -> None:
        """Call with a device entered. After one refusal, nothing more is asked for."""
        with self._lock:
            if self._refused or not (new := sorted(set(pieces) - self.pinned.keys())):
                return
            self._touch(new[-1] + 1, min(2 * len(new), _MOST_PIECES_AHEAD))
            for piece in new:
                start = piece * self.piece_bytes
                size = min(self.piece_bytes, self.arena.size - start)
                try:
                    self._spare = self._spare or runtime.hostAlloc(min(PIECE_BYTES, size), PORTABLE_AND_MAPPED)
                    runtime.hostRegister(self.arena.address + start, size, PORTABLE_AND_MAPPED)
                except runtime.CUDARuntimeError as error:  # cupy has cleared it, so the engine will not see it.
                    log.warning(
                        "CUDA pinned only %d of the RAM tier's %d MiB (%s): the rest goes through a small pinned ring",
                        len(self.pinned) * self.piece_bytes >> 20, self.arena.size >> 20, error,
                    )  # fmt: skip
                    self._refused = True
                    self._free_spare()
                    self._on_refusal()
                    return
                self.pinned[piece] = self.arena.address + start

    def _free_spare(self) -> None:
        """Pinned memory that was set aside, so that at CUDA's limit another device still gets its rings."""
        if self._spare:
            runtime.freeHost(self._spare)
        self._spare = 0

    def _touch(self, first: int, count: int) -> None:
        self._stop_touching()
        end = min((first + count) * self.piece_bytes, self.arena.size)
        starts = range(first * self.piece_bytes, end, _TOUCH_BYTES)
        jobs = [Job(TOUCH, self.arena.address + start, min(_TOUCH_BYTES, end - start)) for start in starts]
        self._touching = self._copier.submit(jobs)

    def _stop_touching(self) -> None:
        if self._touching:
            self._touching.finish(0.0)
        self._touching = None

    def close(self) -> None:
        """Call with a device entered, once no device has work queued."""
        self._stop_touching()
        self._free_spare()
        while self.pinned:
            runtime.hostUnregister(self.pinned.popitem()[1])
