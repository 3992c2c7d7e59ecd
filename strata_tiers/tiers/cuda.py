"""A CUDA device, through cupy. Importing this module imports cupy."""

from __future__ import annotations

import ctypes
import logging
from collections import deque
from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from ..errors import ConfigError
from .device import Event, Spans
from .jobs import Pattern, Views
from .native import NATIVE_DIRECTORY
from .ram import RamArena
from .views import VIEW_WORDS, View

log = logging.getLogger("strata_tiers")

PIN_PIECE_BYTES = 256 << 20
_RING_BLOCKS = 4
_PORTABLE_AND_MAPPED = 1 | 2
_NOT_READY = 600
_THREADS = 256
_MAX_PIECES = 24  # As in kernels.cu.
_PIECES = np.dtype([("words", np.int64, (_MAX_PIECES, VIEW_WORDS + 5))])
_VIEW = np.dtype([("words", np.int64, (VIEW_WORDS,))])


class Pinning:
    """Registers the RAM arena with CUDA in pieces, so that a refusal still leaves part of it pinned.

    cupy's own pinned pool is no use here: it rounds sizes up to a power of two.
    """

    def __init__(self, arena: RamArena) -> None:
        self.arena = arena
        self.piece_bytes = max(1, PIN_PIECE_BYTES // arena.block_bytes) * arena.block_bytes
        self.pieces: list[int] = []
        self.refused = False

    def pin(self) -> None:
        arena = self.arena
        for offset in range(0, arena.size, self.piece_bytes):
            try:
                runtime.hostRegister(
                    arena.address + offset, min(self.piece_bytes, arena.size - offset), _PORTABLE_AND_MAPPED
                )
            except runtime.CUDARuntimeError as error:  # cupy has cleared it, so the engine's next call won't see it.
                log.warning(
                    "CUDA pinned only %d of the RAM tier's %d MiB (%s): the rest goes through a small pinned ring",
                    offset >> 20, arena.size >> 20, error,
                )  # fmt: skip
                self.refused = True
                return
            self.pieces.append(arena.address + offset)

    def close(self) -> None:
        while self.pieces:
            runtime.hostUnregister(self.pieces.pop())


class _Event:
    __slots__ = ("handle", "stream")

    def __init__(self, stream: int) -> None:
        self.stream, self.handle = stream, cupy.cuda.Event(disable_timing=True)
        runtime.eventRecord(self.handle.ptr, stream)


class _BorrowedStream:
    def __init__(self, pointer: int) -> None:
        self._pointer = pointer

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._pointer


def free_bytes(index: int) -> int:
    with cupy.cuda.Device(index):
        return runtime.memGetInfo()[0]


class CudaDevice:
    def __init__(self, index: int, pinning: Pinning) -> None:
        self._index, self._pinning = index, pinning
        self._memory: list[Any] = []
        self._ring: deque[tuple[int, Event | None]] = deque()
        with self.current():
            if not pinning.pieces and not pinning.refused:
                self._make_ring()  # First, because a refusal means that nothing more can be pinned.
                pinning.pin()
            elif pinning.refused:
                self._make_ring()
            # Under WDDM a kernel sees registered memory at another address than the host does.
            self._mapped = [runtime.pointerGetAttributes(piece).devicePointer for piece in pinning.pieces]
            self._streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(2)]
            self.upload_stream, self.download_stream = (stream.ptr for stream in self._streams)
            module = cupy.RawModule(code=(NATIVE_DIRECTORY / "kernels.cu").read_text())
            self._move, self._collect = module.get_function("move_pieces"), module.get_function("collect_spans")

    def _make_ring(self) -> None:
        try:
            for _ in range(_RING_BLOCKS):
                self._ring.append((runtime.hostAlloc(self._pinning.arena.block_bytes, _PORTABLE_AND_MAPPED), None))
        except runtime.CUDARuntimeError as error:
            log.warning("CUDA refused a pinned ring (%s): the driver will stage pageable copies itself", error)

    def current(self) -> Any:
        return cupy.cuda.Device(self._index)

    def allocate(self, size: int) -> int:
        try:
            self._memory.append(cupy.cuda.Memory(size))
        except (runtime.CUDARuntimeError, MemoryError) as error:
            raise ConfigError(f"vram: device {self._index} has no {size >> 20} MiB to spare: {error}") from error
        return self._memory[-1].ptr

    def record(self, stream: int) -> Event:
        return _Event(stream)

    def wait(self, stream: int, event: Any) -> None:
        runtime.streamWaitEvent(stream, event.handle.ptr)

    def is_done(self, event: Any) -> bool:
        status = runtime.eventQuery(event.handle.ptr)  # `Event.done` would read an error as "not yet".
        if status not in (0, _NOT_READY):
            raise runtime.CUDARuntimeError(status)
        return status == 0

    def synchronize(self, event: Any) -> None:
        runtime.eventSynchronize(event.handle.ptr)

    def reachable(self, address: int) -> int | None:
        piece, offset = divmod(address - self._pinning.arena.address, self._pinning.piece_bytes)
        return self._mapped[piece] + offset if piece < len(self._mapped) else None

    def _next_in_ring(self) -> int:
        buffer, busy_until = self._ring[0]
        if busy_until:
            self.synchronize(busy_until)
        return buffer

    def upload(self, to: int, source: int, size: int, stream: int) -> None:
        if self.reachable(source) or not self._ring:
            runtime.memcpyAsync(to, source, size, runtime.memcpyHostToDevice, stream)
            return
        buffer = self._next_in_ring()
        ctypes.memmove(buffer, source, size)
        runtime.memcpyAsync(to, buffer, size, runtime.memcpyHostToDevice, stream)
        self._ring.popleft()
        self._ring.append((buffer, self.record(stream)))

    def download(self, to: int, source: int, size: int, stream: int) -> None:
        if self.reachable(to) or not self._ring:
            runtime.memcpyAsync(to, source, size, runtime.memcpyDeviceToHost, stream)
            return
        buffer = self._next_in_ring()
        runtime.memcpyAsync(buffer, source, size, runtime.memcpyDeviceToHost, stream)
        self.synchronize(self.record(stream))
        ctypes.memmove(to, buffer, size)

    def prepare(self, pattern: Pattern, views: Views) -> Sequence[Any]:
        # The table travels as a kernel argument, so it needs no upload and no lifetime of its own.
        launches = []
        for first in range(0, len(pattern.pieces), _MAX_PIECES):
            pieces = pattern.pieces[first : first + _MAX_PIECES]
            table = np.zeros(1, _PIECES)
            table["words"][0, : len(pieces)] = [[*views[piece.view].words(), *piece[1:]] for piece in pieces]
            width = min(128, -(-max(piece.size for piece in pieces) // (64 * _THREADS)))
            launches.append(((width, len(pieces)), table))
        return launches

    def move(self, prepared: Sequence[Any], block: int, origin: int, gather: bool, stream: int) -> None:
        for grid, table in prepared:
            self._launch(self._move, grid, (table, np.int64(block), np.int64(origin), np.int64(gather)), stream)

    def collect(self, view: View, spans: Spans, scratch: int, stream: int) -> None:
        # CUDA has read pageable memory by the time the call returns, so `spans` may go.
        runtime.memcpyAsync(scratch, spans.ctypes.data, spans.nbytes, runtime.memcpyHostToDevice, stream)
        self._launch(self._collect, (len(spans),), (np.array([(view.words(),)], _VIEW), np.int64(scratch)), stream)

    @staticmethod
    def _launch(kernel: Any, grid: tuple[int, ...], arguments: tuple[Any, ...], stream: int) -> None:
        kernel(grid, (_THREADS,), arguments, stream=cupy.cuda.Stream.from_external(_BorrowedStream(stream)))

    def close(self) -> None:
        while self._ring:
            runtime.freeHost(self._ring.pop()[0])
        self._memory.clear()
