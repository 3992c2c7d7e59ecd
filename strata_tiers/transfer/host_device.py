"""A `Device` in host memory, for tests and stress runs on a machine with no GPU.

It does all work at once instead of queueing it. So it exercises the VRAM tier's logic, and says nothing of its speed.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Iterable, Sequence
from enum import IntEnum
from itertools import pairwise

import numpy as np
import xxhash

from ..errors import UsageError
from ..tiers.ram import Bytes, RamArena, memory_at
from ..tiers.vram import Range
from .address_table import Integers
from .device import WORD_BYTES, Addresses, DigestShare, Event, Placed
from .jobs import DIGEST_BYTES
from .portable import copy_pieces, copy_range
from .rows import DeviceNumbers, Numbers, RowMove
from .views import Views


class _Source(IntEnum):
    """Where a row comes from."""

    NOWHERE = 0  # The sequence has no such row, so it reads as zeros.
    RESIDENT = 1
    AHEAD = 2
    RAM = 3
    ARRAY = 4  # It is being appended.


class _Done:
    """The event of work that has already run."""

    def is_done(self) -> bool:
        return True

    def synchronize(self) -> None: ...


def _copy_with_ram(rows: RowMove, first: int, flat: Bytes, *, to_ram: bool) -> bool:
    """Copy between `flat` and the rows from `first` on, in one entry. Returns False if that entry is not in RAM."""
    entry, row_in_entry = divmod(first, rows.entry_rows)
    table_bytes = WORD_BYTES * rows.entry_blocks
    blocks = memory_at(rows.table + entry * table_bytes, table_bytes).view(np.int64).tolist()
    if not all(blocks):
        return False
    at = rows.offset + row_in_entry * rows.row_bytes
    while len(flat):
        block, offset = divmod(at, rows.block_bytes)
        count = min(len(flat), rows.block_bytes - offset)
        in_ram = memory_at(blocks[block] + offset, count)
        if to_ram:
            in_ram[:] = flat[:count]
        else:
            flat[:count] = in_ram
        at += count
        flat = flat[count:]
    return True


def _move_run(rows: RowMove, index: int, first: int, count: int, source: int) -> None:
    """Move `count` adjacent rows that have one source, lie in one entry and do not wrap around the ring.

    The run begins at row `first` of the sequence, which is row `index` of the engine's array.
    """
    array = rows.view.as_numpy()
    start = index * rows.row_bytes
    flat = np.zeros(count * rows.row_bytes, np.uint8)

    def in_ring() -> Bytes:
        return memory_at(rows.ring + first % rows.ring_rows * rows.row_bytes, len(flat))

    if source == _Source.ARRAY:
        copy_range(array, start, flat, gather=True)
        _copy_with_ram(rows, first, flat, to_ram=True)
    elif source == _Source.RESIDENT:
        flat[:] = in_ring()
    elif source == _Source.AHEAD:
        flat[:] = memory_at(rows.ahead + (first - rows.ahead_from) * rows.row_bytes, len(flat))
    elif source == _Source.RAM:
        is_in_ram = _copy_with_ram(rows, first, flat, to_ram=False)
        if not is_in_ram:
            return  # The caller reads these rows from the disk.
    if source != _Source.NOWHERE and first >= rows.keep_from:
        in_ring()[:] = flat
    if source != _Source.ARRAY:
        copy_range(array, start, flat, gather=False)


def _sources_of(rows: RowMove, numbers: Integers, *, append: bool) -> Integers:
    """The `_Source` of each of these rows. A later assignment overrides an earlier one, so the nearest place wins."""
    if append:
        return np.full(len(numbers), _Source.ARRAY)
    sources = np.full(len(numbers), _Source.RAM)
    sources[(numbers >= rows.ahead_from) & (numbers < rows.ahead_to)] = _Source.AHEAD
    sources[(numbers >= rows.resident_from) & (numbers < rows.resident_to)] = _Source.RESIDENT
    sources[(numbers < 0) | (numbers >= rows.filled)] = _Source.NOWHERE
    return sources


def _starts_of_runs(rows: RowMove, numbers: Integers, sources: Integers) -> list[int]:
    """The places among `numbers` at which a run for `_move_run` begins."""
    is_start = numbers % rows.entry_rows == 0
    if rows.ring_rows:
        is_start |= numbers % rows.ring_rows == 0
    is_start[1:] |= (np.diff(numbers) != 1) | (np.diff(sources) != 0) | (numbers[1:] == rows.keep_from)
    is_start[0] = True
    return np.flatnonzero(is_start).tolist()


class HostDevice:
    """See `Device` for what each method does."""

    upload_stream = download_stream = ahead_stream = 0
    pinning_releases = 0

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._memory: dict[int, RamArena] = {}

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()

    def allocate(self, size: int, *, pinned: bool = False) -> int:
        memory = RamArena(1, size)
        self._memory[memory.address] = memory
        return memory.address

    def free(self, address: int) -> None:
        del self._memory[address]

    def reach(self, addresses: Sequence[int]) -> Addresses:
        return np.array(addresses, np.int64)

    def keep_pinned(self, owner: object, addresses: Addresses) -> None: ...

    def record(self, stream: int) -> Event:
        return _Done()

    def wait(self, stream: int, events: Iterable[Event | None]) -> None: ...

    def copy(
        self, frames: Sequence[int], blocks: Sequence[int], ranges: Sequence[Sequence[Range]], *, upload: bool
    ) -> None:
        targets, sources = (frames, blocks) if upload else (blocks, frames)
        for to, source, block_ranges in zip(targets, sources, ranges, strict=True):
            for start, end in block_ranges:
                ctypes.memmove(to + start, source + start, end - start)

    def write(self, address: int, words: Addresses, stream: int) -> None:
        ctypes.memmove(address, words.tobytes(), words.nbytes)

    def prepare(self, views: Views, blocks: Sequence[Placed], stream: int) -> tuple[Views, Sequence[Placed]]:
        return views, blocks

    def move_blocks(self, window: tuple[Views, Sequence[Placed]], stream: int, *, gather: bool, in_ram: bool) -> None:
        views, blocks = window
        arrays = {index: view.as_numpy() for index, view in views.items()}
        for address, pattern, origin in blocks:
            copy_pieces(arrays, address, pattern, origin, gather=gather)

    def move_rows(
        self, parts: Sequence[RowMove], numbers: Numbers | None, stream: int, *, append: bool = False
    ) -> None:
        assert numbers is None or isinstance(numbers, np.ndarray)
        for rows in parts:
            wanted = np.arange(rows.first, rows.first + rows.length) if numbers is None else numbers
            sources = _sources_of(rows, wanted, append=append)
            for index, end in pairwise([*_starts_of_runs(rows, wanted, sources), len(wanted)]):
                _move_run(rows, index, int(wanted[index]), end - index, int(sources[index]))

    def move_planned_rows(
        self, table: int, parts: int, most_bytes: int, numbers: DeviceNumbers | None, stream: int, *, append: bool
    ) -> None:
        raise UsageError("a plan needs arrays on a CUDA device")

    def send_parts(self, blocks: Addresses, parts: Sequence[RowMove]) -> list[Event]:
        raise UsageError("a restore by layer needs arrays on a CUDA device")

    def digest(self, shares: Sequence[DigestShare], entries: Sequence[Placed], handovers: int, digests: int) -> None:
        arrays = {index: view.as_numpy() for share in shares for index, view in share.views.items()}
        for index, (_, pattern, origin) in enumerate(entries):
            flat = np.empty(pattern.size, np.uint8)
            copy_pieces(arrays, flat.ctypes.data, pattern, origin, gather=True)
            ctypes.memmove(digests + index * DIGEST_BYTES, xxhash.xxh3_128_digest(flat.data), DIGEST_BYTES)

    def close(self) -> None:
        self._memory.clear()
