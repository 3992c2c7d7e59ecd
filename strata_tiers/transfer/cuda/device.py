"""A CUDA device: async copies, and the launches of the kernels in native/."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import cupy
import numpy as np
from cupy.cuda import runtime

from ...tiers.vram import Range
from ..device import WORD_BYTES, Addresses, DigestShare, Placed
from ..jobs import Pattern
from ..native import NATIVE_DIRECTORY
from ..rows import ROW_MOVE_WORDS, DeviceNumbers, Numbers, RowMove
from ..threads import on_another_thread
from ..views import VIEW_WORDS, Views
from .context import CudaContext, CudaEvent
from .hashing import queue_digests
from .pinning import Pinning
from .tables import TableRing

SOURCES = ("tables.h", "xxh3.h", "kernels.cu", "digest.cu")
_KERNELS = ("move_blocks", "move_rows", "sum_kibs", "take_turn", "merge_lanes")

_THREADS = 256  # In a thread block.
_TILE_BYTES = 64 << 10  # How much of a piece one thread block of `move_blocks` takes at a time.
_LOADS_IN_FLIGHT = 4  # As in native/kernels.cu.
_WIDEST_LOAD_BYTES = 16
_PASS_BYTES = _THREADS * _LOADS_IN_FLIGHT * _WIDEST_LOAD_BYTES  # What a thread block moves with one round of loads.

# The most thread blocks of a launch. A few fill the bus, and more would only take the multiprocessors from the
# engine's other streams.
_GRID_FOR_VRAM = 2048
_GRID_FOR_BUS = 128
_GRID_BESIDE_ENGINE = 32

_ROW_MOVE_BYTES = WORD_BYTES * ROW_MOVE_WORDS
_NO_NUMBERS = (0, 0, 0)  # The three arguments of `move_rows` that say where a read's row numbers are.
_USUAL_PRIORITY = 0
_HIGH_PRIORITY = -1


class _WindowTable(NamedTuple):
    """A window's table that has been sent to the device, and what is needed to size its launch."""

    table: int  # Its address.
    blocks: int
    most_pieces: int  # Of any one block.
    longest_piece: int


class _BorrowedStream:
    """Hands cupy a stream that somebody else owns, by the CUDA stream protocol."""

    def __init__(self, pointer: int) -> None:
        self._pointer = pointer

    def __cuda_stream__(self) -> tuple[int, int]:
        protocol_version = 0
        return protocol_version, self._pointer


def free_bytes(index: int) -> int:
    with CudaContext(index):
        return runtime.memGetInfo()[0]


class CudaDevice(CudaContext):
    """See `Device` for what each method does."""

    def __init__(self, index: int, pinning: Pinning) -> None:
        super().__init__(index)
        self._pinning = pinning
        # Where this device's kernels see each piece of the RAM arena, or 0 if that is not known or it is not pinned.
        # Under Windows (WDDM) a kernel sees pinned memory at another address than the host does.
        self._piece_addresses = np.zeros(pinning.piece_count, np.int64)
        self._launch_streams: dict[int, Any] = {}  # cupy's object for each stream handle.
        # Compiling makes cupy change the thread's device, which must not happen to one of the engine's threads.
        self._kernels = on_another_thread(self._compile, "strata-compile")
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
        unknown = set(pieces[self._piece_addresses[pieces] == 0].tolist())
        if unknown:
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
        """Wait for all the work that the cache has queued on this device."""
        self._tables.wait_for_readers()

    def forget_piece(self, piece: int) -> None:
        """Note that this piece of the RAM arena is no longer pinned."""
        self._piece_addresses[piece] = 0

    def record(self, stream: int) -> CudaEvent:
        event = CudaEvent(self, self.new_event())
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
        if upload:
            targets, sources = frames, blocks
            kind = runtime.memcpyHostToDevice
            stream = self.upload_stream
        else:
            targets, sources = blocks, frames
            kind = runtime.memcpyDeviceToHost
            stream = self.download_stream
        pitch = self._pinning.arena.block_bytes
        starts = self._starts_of_copies(frames, blocks, ranges)
        for first, end in zip(starts, [*starts[1:], len(frames)], strict=True):
            height = end - first  # In a 2D copy, each block is a line.
            for low, high in ranges[first]:
                to = targets[first] + low
                source = sources[first] + low
                width = high - low
                if height == 1 or width == pitch:
                    runtime.memcpyAsync(to, source, width * height, kind, stream)
                else:
                    runtime.memcpy2DAsync(to, pitch, source, pitch, width, height, kind, stream)

    def _starts_of_copies(
        self, frames: Sequence[int], blocks: Sequence[int], ranges: Sequence[Sequence[Range]]
    ) -> list[int]:
        """The indices of the blocks that cannot go in one copy with the block before them."""
        arena = self._pinning.arena
        piece_bytes = self._pinning.piece_bytes
        # This is one comprehension, because a loop with `append` would cost a call for each scattered block.
        return [
            index
            for index in range(len(frames))
            if index == 0
            or frames[index] - frames[index - 1] != arena.block_bytes
            or blocks[index] - blocks[index - 1] != arena.block_bytes
            or (blocks[index] - arena.address) % piece_bytes == 0  # CUDA refuses a copy that spans two pinned pieces.
            or ranges[index] != ranges[index - 1]
        ]

    def write(self, address: int, words: Addresses, stream: int) -> None:
        self._tables.send(words.tobytes(), stream, address)

    def prepare(self, views: Views, blocks: Sequence[Placed], stream: int) -> _WindowTable:
        """The table is a `Window` of native/kernels.cu. Blocks that share a pattern also share its pieces there."""
        patterns = dict.fromkeys([pattern for _, pattern, _ in blocks])
        first_piece: dict[Pattern, int] = {}
        piece_count = 0
        for pattern in patterns:
            first_piece[pattern] = piece_count
            piece_count += pattern.count
        block_words: list[int] = []
        for address, pattern, origin in blocks:
            block_words += (address, first_piece[pattern], pattern.count, origin)
        header = array("q", (len(views.table) // VIEW_WORDS, piece_count, len(blocks)))
        pieces = [pattern.table.data for pattern in patterns]
        table = b"".join([header, views.table, *pieces, array("q", block_words)])
        most_pieces = max([pattern.count for pattern in patterns])
        longest_piece = max([pattern.longest for pattern in patterns])
        return _WindowTable(self._tables.send(table, stream), len(blocks), most_pieces, longest_piece)

    def move_blocks(self, window: _WindowTable, stream: int, *, gather: bool, in_ram: bool) -> None:
        most_tiles = -(-window.longest_piece // _TILE_BYTES)
        largest_grid = _GRID_FOR_BUS if in_ram else _GRID_FOR_VRAM
        grid = min(window.blocks * window.most_pieces * most_tiles, largest_grid)
        arguments = (window.table, window.most_pieces, most_tiles, _TILE_BYTES, int(gather))
        self.launch("move_blocks", (grid,), _THREADS, arguments, stream)

    def move_rows(
        self, parts: Sequence[RowMove], numbers: Numbers | None, stream: int, *, append: bool = False
    ) -> None:
        words: list[int] = []
        for rows in parts:
            words += (*rows.view.words(), *rows[1:])  # The same as `rows.words()`, with one call less for each part.
        table = array("q", words).tobytes()
        if isinstance(numbers, np.ndarray):  # Row numbers from the host travel behind the table.
            table += numbers.tobytes()
            numbers = DeviceNumbers(
                address=self._tables.reserve(len(table)) + len(parts) * _ROW_MOVE_BYTES,
                length=len(numbers),
                item_bytes=WORD_BYTES,
                stride=WORD_BYTES,
                device=self.index,
                stream=stream,
            )
        most_bytes = max([rows.length * rows.row_bytes for rows in parts])
        if parts[0].bounce:  # The launch moves one window of the bounce ring, which is as long for every part.
            most_bytes = min(most_bytes, parts[0].to_byte - parts[0].from_byte)
        address = self._tables.send(table, stream)
        self.move_planned_rows(address, len(parts), most_bytes, numbers, stream, append=append)

    def move_planned_rows(
        self, table: int, parts: int, most_bytes: int, numbers: DeviceNumbers | None, stream: int, *, append: bool
    ) -> None:
        largest_grid = _GRID_BESIDE_ENGINE if stream == self.ahead_stream else _GRID_FOR_VRAM
        passes = -(-most_bytes // _PASS_BYTES)
        thread_blocks_a_part = min(passes, -(-largest_grid // parts))
        number_arguments = (numbers.address, numbers.item_bytes, numbers.stride) if numbers else _NO_NUMBERS
        arguments = (table, *number_arguments, int(append))
        self.launch("move_rows", (thread_blocks_a_part, parts), _THREADS, arguments, stream)

    def send_parts(self, blocks: Addresses, parts: Sequence[RowMove]) -> list[Any]:
        stream = self.ahead_stream
        # One copy carries the parts' lines and, behind them, the block table that they point to.
        lines_bytes = len(parts) * _ROW_MOVE_BYTES
        block_table = self._tables.reserve(lines_bytes + blocks.nbytes) + lines_bytes
        words: list[int] = []
        for rows in parts:
            words += rows._replace(table=block_table).words()
        table = self._tables.send(array("q", words).tobytes() + blocks.tobytes(), stream)
        events = []
        for index, rows in enumerate(parts):
            size = rows.length * rows.row_bytes
            self.move_planned_rows(table + index * _ROW_MOVE_BYTES, 1, size, None, stream, append=False)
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
