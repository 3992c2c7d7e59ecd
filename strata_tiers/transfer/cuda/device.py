"""A CUDA device: async copies, and the launches of the kernels in native/."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import cupy
import numpy as np
from cupy.cuda import runtime

from ...tiers.vram import Range
from ..device import Addresses, Placed
from ..jobs import Pattern
from ..native import NATIVE_DIRECTORY
from ..rows import DeviceNumbers, Numbers, Rows
from ..views import VIEW_WORDS, Views
from .context import Context, Event
from .pinning import Pinning
from .tables import TableRing

SOURCES = ("tables.h", "xxh3.h", "kernels.cu", "digest.cu")
_KERNELS = ("move_blocks", "move_rows", "sum_kibs", "chain_kibs", "merge_lanes")

_THREADS = 256
_TILE_BYTES = 64 << 10
_PASS_BYTES = _THREADS * 4 * 16  # What a thread block moves with one round of loads.
# Thread blocks. A few fill the bus, and more would only take the multiprocessors from the engine's other streams.
_GRID_FOR_VRAM, _GRID_FOR_BUS, _GRID_BESIDE_ENGINE = 2048, 128, 32
_ROWS_BYTES = 8 * (VIEW_WORDS + len(Rows._fields) - 1)


class _Window(NamedTuple):
    table: int
    blocks: int
    most_pieces: int
    longest_piece: int


class _BorrowedStream:
    def __init__(self, pointer: int) -> None:
        self._pointer = pointer

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._pointer


def free_bytes(index: int) -> int:
    with Context(index):
        return runtime.memGetInfo()[0]


class CudaDevice(Context):
    def __init__(self, index: int, pinning: Pinning) -> None:
        super().__init__(index)
        self._pinning = pinning
        # Under WDDM a kernel sees registered memory at another address than the host does.
        self._piece_addresses = np.zeros(pinning.piece_count, np.int64)
        self._launch_streams: dict[int, Any] = {}
        with self:
            source = "".join((NATIVE_DIRECTORY / name).read_text() for name in SOURCES)
            module = cupy.RawModule(code=source, options=("-std=c++17",))
            self._kernels = {name: module.get_function(name) for name in _KERNELS}
            self._tables = TableRing(self)
            self._streams = [runtime.streamCreateWithFlags(runtime.streamNonBlocking) for _ in range(3)]
        self.upload_stream, self.download_stream, self.ahead_stream = self._streams

    def reach(self, addresses: Sequence[int]) -> Addresses:
        pinning = self._pinning
        pieces, offsets = np.divmod(np.array(addresses, np.int64) - pinning.arena.address, pinning.piece_bytes)
        if unknown := set(pieces[self._piece_addresses[pieces] == 0].tolist()):
            pinning.pin(unknown)
            for piece in unknown:
                if piece in pinning.pinned:
                    self._piece_addresses[piece] = runtime.pointerGetAttributes(pinning.pinned[piece]).devicePointer
        starts = self._piece_addresses[pieces]
        return (starts + offsets) * (starts != 0)

    def record(self, stream: int) -> Event:
        event = Event(self, self.new_event())
        runtime.eventRecord(event.handle, stream)
        self._tables.readers[stream] = event
        return event

    def wait(self, stream: int, events: Iterable[Any]) -> None:
        for event in events:
            if event:
                runtime.streamWaitEvent(stream, event.handle)

    def copy(
        self, frames: Sequence[int], blocks: Sequence[int], ranges: Sequence[Sequence[Range]], *, upload: bool
    ) -> None:
        base, piece_bytes, pitch = (
            self._pinning.arena.address,
            self._pinning.piece_bytes,
            self._pinning.arena.block_bytes,
        )
        # Adjacent blocks go in one copy, but CUDA refuses one that spans two registrations.
        starts = [
            index
            for index in range(len(frames))
            if not index
            or not frames[index] - frames[index - 1] == blocks[index] - blocks[index - 1] == pitch
            or not (blocks[index] - base) % piece_bytes
            or ranges[index] != ranges[index - 1]
        ]
        to, source = (frames, blocks) if upload else (blocks, frames)
        kind = runtime.memcpyHostToDevice if upload else runtime.memcpyDeviceToHost
        stream = self.upload_stream if upload else self.download_stream
        for first, end in zip(starts, [*starts[1:], len(frames)], strict=True):
            for low, high in ranges[first]:
                width, height = high - low, end - first
                if height == 1 or width == pitch:
                    runtime.memcpyAsync(to[first] + low, source[first] + low, width * height, kind, stream)
                else:
                    runtime.memcpy2DAsync(
                        to[first] + low, pitch, source[first] + low, pitch, width, height, kind, stream
                    )

    def write(self, address: int, words: Addresses, stream: int) -> None:
        self._tables.send(words.tobytes(), stream, address)

    def prepare(self, views: Views, blocks: Sequence[Placed], stream: int) -> _Window:
        firsts: dict[Pattern, int] = dict.fromkeys([pattern for _, pattern, _ in blocks], 0)
        pieces = 0
        for pattern in firsts:
            firsts[pattern], pieces = pieces, pieces + pattern.count
        header = array("q", (len(views.table) // VIEW_WORDS, pieces, len(blocks)))
        rows = array("q", [word for at, each, origin in blocks for word in (at, firsts[each], each.count, origin)])
        table = b"".join([header, views.table, *[pattern.table.data for pattern in firsts], rows])
        most_pieces, longest = max([each.count for each in firsts]), max([each.longest for each in firsts])
        return _Window(self._tables.send(table, stream), len(blocks), most_pieces, longest)

    def move_blocks(self, window: _Window, stream: int, *, gather: bool, in_ram: bool) -> None:
        tiles = -(-window.longest_piece // _TILE_BYTES)
        grid = min(window.blocks * window.most_pieces * tiles, _GRID_FOR_BUS if in_ram else _GRID_FOR_VRAM)
        arguments = (window.table, window.most_pieces, tiles, _TILE_BYTES, int(gather))
        self._launch("move_blocks", (grid,), _THREADS, arguments, stream)

    def move_rows(self, parts: Sequence[Rows], numbers: Numbers | None, stream: int, *, append: bool = False) -> None:
        table = array("q", [word for rows in parts for word in (*rows.view.words(), *rows[1:])]).tobytes()
        if isinstance(numbers, DeviceNumbers):
            where = (numbers.address, numbers.item_bytes, numbers.stride)
        elif numbers is None:
            where = (0, 0, 0)
        else:
            table += numbers.tobytes()
            where = (self._tables.reserve(len(table)) + len(parts) * _ROWS_BYTES, 8, 8)
        most = _GRID_BESIDE_ENGINE if stream == self.ahead_stream else _GRID_FOR_VRAM
        passes = -(-max([rows.length * rows.row_bytes for rows in parts]) // _PASS_BYTES)
        grid = (min(passes, -(-most // len(parts))), len(parts))
        self._launch("move_rows", grid, _THREADS, (self._tables.send(table, stream), *where, int(append)), stream)

    def digest(self, views: Views, entries: Sequence[Placed], sums: int, digests: int, stream: int) -> None:
        kibs = -(-max([pattern.size for _, pattern, _ in entries]) // 1024)
        arguments = (self.prepare(views, entries, stream).table, sums, kibs)
        self._launch("sum_kibs", (-(-4 * kibs // _THREADS), len(entries)), _THREADS, arguments, stream)
        self._launch("chain_kibs", (len(entries),), 8, arguments, stream)
        self._launch("merge_lanes", (len(entries),), 1, (*arguments, digests), stream)

    def _launch(self, name: str, grid: tuple[int, ...], threads: int, arguments: tuple[int, ...], stream: int) -> None:
        if stream not in self._launch_streams:
            self._launch_streams[stream] = cupy.cuda.Stream.from_external(_BorrowedStream(stream))
        # cupy passes a Python integer as 64 bits.
        self._kernels[name](grid, (threads,), arguments, stream=self._launch_streams[stream])

    def close(self) -> None:
        while self._streams:
            runtime.streamDestroy(self._streams.pop())
        super().close()
