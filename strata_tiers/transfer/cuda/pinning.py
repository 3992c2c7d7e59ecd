"""Decides which pieces of the RAM arena CUDA pins.

A piece here is about 32 MiB of the arena, and has nothing to do with the pieces of a block's pattern.

A piece is pinned when a transfer first reaches it, until the config's `pinned_ram` is used up or CUDA refuses. From
then on live sequences come first: they read their rows for every token, where a park or a restore moves them once. So
a live sequence takes the place of pieces that no live sequence uses.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from operator import attrgetter
from typing import TYPE_CHECKING

import numpy as np
from cupy.cuda import runtime
from numpy.typing import NDArray

from ...tiers.ram import RamArena
from .. import bounce
from ..device import Addresses
from ..jobs import TOUCH, Batch, Copier, Job
from .context import PORTABLE_AND_MAPPED

if TYPE_CHECKING:
    from .device import CudaDevice

log = logging.getLogger("strata_tiers")

PIECE_BYTES = 32 << 20
_MOST_PIECES_AHEAD = 8  # That are touched before they are needed.
_TOUCH_BYTES = 8 << 20  # For each job, so that several threads share a piece.
_CARD_TABLES_BYTES = 4 << 20  # What a card pins beside its bounce ring.

PieceMask = NDArray[np.bool_]  # Has an item for each piece.


class Pinning:
    """The RAM arena's pinned pieces, which all devices share.

    cupy's own pinned pool is no use here: it rounds sizes up to a power of two.

    Locks are taken in this order: `_devices_lock`, the devices by their numbers, `_lock`.
    """

    def __init__(self, arena: RamArena, copier: Copier, most_bytes: int | None, on_refusal: Callable[[], None]) -> None:
        self.arena = arena
        self._copier = copier
        self._on_refusal = on_refusal
        self.piece_bytes = max(1, PIECE_BYTES // arena.block_bytes) * arena.block_bytes
        self.piece_count = -(-arena.size // self.piece_bytes)
        self.is_pinned: PieceMask = np.zeros(self.piece_count, bool)
        self.releases = 0  # How often live sequences have let go of pieces.
        # The config's cap, or as many as CUDA had pinned when it first refused.
        self._most_pieces = self.piece_count
        if most_bytes is not None and most_bytes < arena.size:
            self._most_pieces = most_bytes // self.piece_bytes
        self._pieces_left = self._most_pieces  # How many more CUDA may be asked to pin.
        self._live_pieces: dict[object, PieceMask] = {}  # By their owner.
        self._devices: list[CudaDevice] = []
        self._spare = 0  # The address of the memory that `_set_spare_aside` holds back, or 0.
        self._needs_spare = True  # Until the arena has taken all that it may.
        self._was_refused = False
        self._touching: Batch | None = None
        self._devices_lock = threading.Lock()
        self._lock = threading.RLock()

    def add_device(self, device: CudaDevice) -> None:
        with self._devices_lock:
            self._devices = sorted([*self._devices, device], key=attrgetter("index"))

    def address_of(self, piece: int) -> int:
        return self.arena.address + piece * self.piece_bytes

    def pin(self, pieces: Iterable[int]) -> None:
        """Pin as many of these as there is room for. Call it with a device entered."""
        with self._lock:
            unpinned = sorted([piece for piece in pieces if not self.is_pinned[piece]])
            new = unpinned[: self._pieces_left]
            if not new:
                return
            self._touch(first=new[-1] + 1, count=min(2 * len(new), _MOST_PIECES_AHEAD))
            try:
                for piece in new:
                    self._set_spare_aside()
                    size = min(self.piece_bytes, self.arena.size - piece * self.piece_bytes)
                    runtime.hostRegister(self.address_of(piece), size, PORTABLE_AND_MAPPED)
                    self.is_pinned[piece] = True
                    self._pieces_left -= 1
            except runtime.CUDARuntimeError as error:  # cupy has cleared CUDA's last error, so the engine won't see it.
                self._note_refusal(error)
            if not self._pieces_left:
                self._needs_spare = False
                self._free_spare()

    def _note_refusal(self, error: Exception) -> None:
        if not self._was_refused:
            self._most_pieces = int(self.is_pinned.sum())
            log.warning(
                "CUDA pinned only %d of the RAM tier's %d MiB (%s): the rest goes through a small pinned ring",
                (self._most_pieces * self.piece_bytes) >> 20,
                self.arena.size >> 20,
                error,
            )
            self._on_refusal()
        self._was_refused = True
        self._pieces_left = 0

    def _set_spare_aside(self) -> None:
        """Hold back some pinned memory while the arena takes more, so that a card which opens later gets its ring."""
        if self._needs_spare and not self._spare:
            size = 2 * bounce.half_bytes(self.arena.block_bytes) + _CARD_TABLES_BYTES
            self._spare = runtime.hostAlloc(size, PORTABLE_AND_MAPPED)

    def _free_spare(self) -> None:
        if self._spare:
            runtime.freeHost(self._spare)
        self._spare = 0

    # Live sequences.

    def keep_pinned(self, owner: object, addresses: Addresses, device: CudaDevice) -> None:
        """See `Device.keep_pinned`."""
        wanted = np.zeros(self.piece_count, bool)
        wanted[(addresses - self.arena.address) // self.piece_bytes] = True
        with device, self._lock:
            before = self._live_pieces.pop(owner, None)
            if before is not None and (before & ~wanted).any():
                self.releases += 1
            if not len(addresses):
                return
            self._live_pieces[owner] = wanted
            # After a piece was unpinned, CUDA may have refused the one that was to replace it. So ask again.
            self._pieces_left = self._most_pieces - int(self.is_pinned.sum())
            self.pin(np.flatnonzero(wanted & ~self.is_pinned).tolist())
            if not self._pieces_to_give_up(wanted):
                return
        self._take_from_others(wanted)

    def _pieces_to_give_up(self, wanted: PieceMask) -> list[int]:
        """Pinned pieces that no live sequence uses: one for each wanted piece that is not pinned, or all there are."""
        lacking = np.count_nonzero(wanted & ~self.is_pinned)
        if not lacking:
            return []
        is_live = np.logical_or.reduce(list(self._live_pieces.values()))
        return np.flatnonzero(self.is_pinned & ~is_live)[:lacking].tolist()

    def _take_from_others(self, wanted: PieceMask) -> None:
        """Unpin pieces that no live sequence uses, and pin the wanted ones in their place."""
        # A transfer finds its addresses and is queued without leaving its device in between. So with every device
        # entered, and their queued work done, only the live sequences still rely on a piece being pinned.
        with self._devices_lock, ExitStack() as entered:
            for device in self._devices:
                entered.enter_context(device)
                device.wait_for_queued_work()
            with self._lock:
                for piece in self._pieces_to_give_up(wanted):
                    self._unpin(piece)
                self.pin(np.flatnonzero(wanted).tolist())

    def _unpin(self, piece: int) -> None:
        for device in self._devices:
            device.forget_piece(piece)
        self.is_pinned[piece] = False
        runtime.hostUnregister(self.address_of(piece))
        self._pieces_left += 1

    # Touching ahead.

    def _touch(self, first: int, count: int) -> None:
        """Pinning takes several times as long on untouched memory, so the copier touches the next pieces meanwhile.

        The arena hands out its lowest blocks first, so those are the ones that will be needed.
        """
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
        for piece in np.flatnonzero(self.is_pinned).tolist():
            self._unpin(piece)
