"""A device in host memory that does everything at once. It exercises the tier's logic and says nothing of its speed."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np
import xxhash

from ..errors import UsageError
from ..tiers.ram import Bytes, RamArena, memory_at
from ..tiers.vram import Range
from .device import Addresses, DigestShare, Event, Placed
from .jobs import DIGEST_BYTES
from .portable import copy_pieces, copy_range
from .rows import DeviceNumbers, Numbers, Rows
from .views import Views

_NOWHERE, _RESIDENT, _AHEAD, _RAM, _ARRAY = range(5)


class _Done:
    def is_done(self) -> bool:
        return True

    def synchronize(self) -> None: ...


def _copy_with_ram(rows: Rows, first: int, flat: Bytes, *, to_ram: bool) -> bool:
    """Returns whether the rows' entry is in RAM."""
    entry, within = divmod(first, rows.entry_rows)
    table = memory_at(rows.table + 8 * entry * rows.entry_blocks, 8 * rows.entry_blocks).view(np.int64).tolist()
    at = rows.offset + within * rows.row_bytes
    while all(table) and len(flat):
        block, offset = divmod(at, rows.block_bytes)
        in_ram = memory_at(table[block] + offset, count := min(len(flat), rows.block_bytes - offset))
        np.copyto(*((in_ram, flat[:count]) if to_ram else (flat[:count], in_ram)))
        at, flat = at + count, flat[count:]
    return all(table)


def _move_run(rows: Rows, index: int, first: int, count: int, source: int) -> None:
    """Move adjacent rows that have one source, lie in one entry and do not wrap around the ring."""
    array, start, flat = rows.view.as_numpy(), index * rows.row_bytes, np.zeros(count * rows.row_bytes, np.uint8)

    def in_ring() -> Bytes:
        return memory_at(rows.ring + first % rows.ring_rows * rows.row_bytes, len(flat))

    if source == _ARRAY:
        copy_range(array, start, flat, gather=True)
        _copy_with_ram(rows, first, flat, to_ram=True)
    elif source == _RESIDENT:
        flat[:] = in_ring()
    elif source == _AHEAD:
        flat[:] = memory_at(rows.ahead + (first - rows.ahead_from) * rows.row_bytes, len(flat))
    elif source == _RAM and not _copy_with_ram(rows, first, flat, to_ram=False):
        return
    if source != _NOWHERE and first >= rows.keep_from:
        in_ring()[:] = flat
    if source != _ARRAY:
        copy_range(array, start, flat, gather=False)


class HostDevice:
    upload_stream = download_stream = ahead_stream = pinning_releases = 0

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
        for to, source, own in zip(*((frames, blocks) if upload else (blocks, frames)), ranges, strict=True):
            for start, end in own:
                ctypes.memmove(to + start, source + start, end - start)

    def write(self, address: int, words: Addresses, stream: int) -> None:
        ctypes.memmove(address, words.tobytes(), words.nbytes)

    def prepare(self, views: Views, blocks: Sequence[Placed], stream: int) -> tuple[Views, Sequence[Placed]]:
        return views, blocks

    def move_blocks(self, window: tuple[Views, Sequence[Placed]], stream: int, *, gather: bool, in_ram: bool) -> None:
        views, blocks = window
        arrays = {index: view.as_numpy() for index, view in views.items()}
        for block in blocks:
            copy_pieces(arrays, *block, gather=gather)

    def move_rows(self, parts: Sequence[Rows], numbers: Numbers | None, stream: int, *, append: bool = False) -> None:
        assert numbers is None or isinstance(numbers, np.ndarray)
        for rows in parts:
            row = np.arange(rows.first, rows.first + rows.length) if numbers is None else numbers
            source = np.full(len(row), _ARRAY if append else _RAM)
            if not append:
                source[(row >= rows.ahead_from) & (row < rows.ahead_to)] = _AHEAD
                source[(row >= rows.resident_from) & (row < rows.resident_to)] = _RESIDENT
                source[(row < 0) | (row >= rows.filled)] = _NOWHERE
            starts = (row % rows.entry_rows == 0) | (row % (rows.ring_rows or rows.entry_rows) == 0)
            starts[1:] |= (np.diff(row) != 1) | (np.diff(source) != 0) | (row[1:] == rows.keep_from)
            starts[0] = True
            for index, end in pairwise([*np.flatnonzero(starts).tolist(), len(row)]):
                _move_run(rows, index, int(row[index]), end - index, source[index])

    def move_planned_rows(
        self, table: int, parts: int, most_bytes: int, numbers: DeviceNumbers | None, stream: int, *, append: bool
    ) -> None:
        raise UsageError("a plan needs arrays on a CUDA device")

    def send_parts(self, blocks: Addresses, parts: Sequence[Rows]) -> list[Event]:
        raise UsageError("a restore by layer needs arrays on a CUDA device")

    def digest(self, shares: Sequence[DigestShare], entries: Sequence[Placed], handovers: int, digests: int) -> None:
        arrays = {index: view.as_numpy() for share in shares for index, view in share.views.items()}
        for index, (_, pattern, origin) in enumerate(entries):
            flat = np.empty(pattern.size, np.uint8)
            copy_pieces(arrays, flat.ctypes.data, pattern, origin, gather=True)
            ctypes.memmove(digests + index * DIGEST_BYTES, xxhash.xxh3_128_digest(flat.data), DIGEST_BYTES)

    def close(self) -> None:
        self._memory.clear()
