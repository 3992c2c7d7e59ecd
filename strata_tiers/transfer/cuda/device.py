"""A CUDA device: async copies, and the launches of the kernels in native/."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import cupy
import numpy as np
from cupy.cuda import runtime

from ...tiers.vram import Range
from ..device import Addresses, DigestShare, Placed
from ..jobs import Pattern
from ..native import NATIVE_DIRECTORY
from ..rows import ROWS_WORDS, DeviceNumbers, Numbers, Rows
from ..threads import on_another_thread
from ..views import VIEW_WORDS, Views
from .context import Context, Event
from .hashing import queue_digests
from .pinning import Pinning
from .tables import TableRing

SOURCES = ("tables.h", "xxh3.h", "kernels.cu", "digest.cu")
_KERNELS = ("move_blocks", "move_rows", "sum_kibs", "take_turn", "merge_lanes")

_THREADS = 256
_TILE_BYTES = 64 << 10
_PASS_BYTES = _THREADS * 4 * 16  # What a thread block moves with one round of loads.
# Thread blocks. A few fill the bus, and more would only take the multiprocessors from the engine's other streams.
_GRID_FOR_VRAM, _GRID_FOR_BUS, _GRID_BESIDE_ENGINE = 2048, 128, 32
_ROWS_BYTES = 8 * ROWS_WORDS
_USUAL_PRIORITY, _HIGH_PRIORITY = 0, -1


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
        self._kernels = on_another_thread(self._compile, "strata-compile")  # cupy changes that thread's device.
        with self:
            self._tables = TableRing(self)
            # The few thread blocks on the ahead stream must not wait for all those of the engine's long kernels.
            priorities = (_USUAL_PRIORITY, _USUAL_PRIORITY, _HIGH_PRIORITY)
            self._streams = [runtime.streamCreateWithPriority(runtime.streamNonBlocking, each) for each in priorities]
        self.upload_stream, self.download_stream, self.ahead_stream = self._streams

    def _compile(self) -> dict[str, Any]:
        with self:
            source = "".join((NATIVE_DIRECTORY / name).read_text() for name in SOURCES)
            module = cupy.RawModule(code=source, options=("-std=c++17",))
            return {name: module.get_function(name) for name in _KERNELS}

    def reach(self, addresses: Sequence[int]) -> Addresses:
        pinning = self._pinning
        pieces, offsets = np.divmod(np.array(addresses, np.int64) - pinning.arena.address, pinning.piece_bytes)
        if unknown := set(pieces[self._piece_addresses[pieces] == 0].tolist()):
            pinning.pin(unknown)
            for piece in unknown:
                if pinning.is_pinned[piece]:
                    self._piece_addresses[piece] = runtime.pointerGetAttributes(pinning.address_of(piece)).devicePointer
        starts = self._piece_addresses[pieces]
        return np.where(starts != 0, starts + offsets, 0)

    def keep_pinned(self, owner: object, addresses: Addresses) -> None:
        self._pinning.keep_pinned(owner, addresses, self)

    @property
    def pinning_releases(self) -> int:
        return self._pinning.releases

    def wait_for_queued_work(self) -> None:
        self._tables.wait_for_readers()

    def forget_piece(self, piece: int) -> None:
        """That piece of the RAM arena is no longer pinned."""
        self._piece_addresses[piece] = 0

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
        self.launch("move_blocks", (grid,), _THREADS, arguments, stream)

    def move_rows(self, parts: Sequence[Rows], numbers: Numbers | None, stream: int, *, append: bool = False) -> None:
        table = array("q", [word for rows in parts for word in (*rows.view.words(), *rows[1:])]).tobytes()
        if isinstance(numbers, np.ndarray):  # They travel behind the table.
            count, table = len(numbers), table + numbers.tobytes()
            address = self._tables.reserve(len(table)) + len(parts) * _ROWS_BYTES
            numbers = DeviceNumbers(address, count, 8, 8, self.index, stream)
        most_bytes = max([rows.length * rows.row_bytes for rows in parts])
        if parts[0].bounce:
            most_bytes = min(most_bytes, parts[0].to_byte - parts[0].from_byte)
        self.move_planned_rows(self._tables.send(table, stream), len(parts), most_bytes, numbers, stream, append=append)

    def move_planned_rows(
        self, table: int, parts: int, most_bytes: int, numbers: DeviceNumbers | None, stream: int, *, append: bool
    ) -> None:
        most = _GRID_BESIDE_ENGINE if stream == self.ahead_stream else _GRID_FOR_VRAM
        grid = (min(-(-most_bytes // _PASS_BYTES), -(-most // parts)), parts)
        where = (numbers.address, numbers.item_bytes, numbers.stride) if numbers else (0, 0, 0)
        self.launch("move_rows", grid, _THREADS, (table, *where, int(append)), stream)

    def send_parts(self, blocks: Addresses, parts: Sequence[Rows]) -> list[Any]:
        stream, rows_bytes = self.ahead_stream, len(parts) * _ROWS_BYTES
        block_table = self._tables.reserve(rows_bytes + blocks.nbytes) + rows_bytes
        words = array("q", [word for rows in parts for word in rows._replace(table=block_table).words()])
        table, events = self._tables.send(words.tobytes() + blocks.tobytes(), stream), []
        for index, rows in enumerate(parts):
            size = rows.length * rows.row_bytes
            self.move_planned_rows(table + index * _ROWS_BYTES, 1, size, None, stream, append=False)
            events.append(self.record(stream))
        return events

    def digest(self, shares: Sequence[DigestShare], entries: Sequence[Placed], handovers: int, digests: int) -> None:
        queue_digests(shares, entries, handovers, digests)

    def launch(self, name: str, grid: tuple[int, ...], threads: int, arguments: tuple[int, ...], stream: int) -> None:
        if stream not in self._launch_streams:
            self._launch_streams[stream] = cupy.cuda.Stream.from_external(_BorrowedStream(stream))
        # cupy passes a Python integer as 64 bits.
        self._kernels[name](grid, (threads,), arguments, stream=self._launch_streams[stream])

    def close(self) -> None:
        while self._streams:
            runtime.streamDestroy(self._streams.pop())
        super().close()
