"""Copies cached entries into a caller's own buffers, for work in the background.

An entry that is only on disk is read around the RAM tier, so a copy evicts nothing and counts as no hit.
"""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence

from ..errors import StorageError
from ..tiers.ram import Bytes
from ..tiers.record import Record
from ..transfer.jobs import Copier
from .catalog_sync import CatalogSync
from .disk_jobs import Outcome
from .entry import CACHED, Entry
from .shared import Lease, SharedState
from .slab_io import read_through


def _copy_blocks(entry: Entry, addresses: Sequence[int], target: Bytes) -> None:
    for offset, address in zip(range(0, entry.size, entry.block_bytes), addresses, strict=True):
        ctypes.memmove(target.ctypes.data + offset, address, min(entry.block_bytes, entry.size - offset))


class Copying:
    def __init__(self, shared: SharedState, sync: CatalogSync | None, copier: Copier, timeout_s: float) -> None:
        self._shared = shared
        self._sync = sync
        self._copier = copier
        self._timeout_s = timeout_s
        self._under_way = 0
        self._is_closed = False

    def close(self) -> bool:
        """Refuse further copies. Returns False if one is still under way, and so needs the arena and the copier."""
        with self._shared.mutex:
            self._is_closed = True
            return not self._under_way

    def copy(self, targets: Mapping[Entry, Bytes]) -> bool:
        """Fill each entry's buffer. Returns False if an entry has left the cache, or turns out to be damaged."""
        shared = self._shared
        with shared.mutex:
            if self._is_closed:
                raise StorageError("the cache is closed")
            self._under_way += 1
        try:
            with Lease(shared) as lease:
                return self._copy(targets, lease)
        finally:
            with shared.mutex:
                self._under_way -= 1

    def _copy(self, targets: Mapping[Entry, Bytes], lease: Lease) -> bool:
        shared = self._shared
        in_ram: list[Entry] = []
        on_disk: dict[Record, Entry] = {}
        with shared.mutex:
            for entry in targets:
                if entry.state not in CACHED:
                    return False
                if entry.ram is not None and not entry.borrowed:
                    in_ram.append(entry)
                elif entry.record:
                    on_disk[entry.record] = entry
                else:  # Its only copy is in an engine's memory, which the engine may take back at any moment.
                    return False
            shared.pool.pin(in_ram)
            lease.move_to(on_disk.values())
            shared.publish_leases()
        try:
            for entry in in_ram:
                _copy_blocks(entry, entry.ram or (), targets[entry])
        finally:
            with shared.mutex:
                shared.pool.unpin(in_ram)
        return not on_disk or self._copy_from_disk(on_disk, targets)

    def _copy_from_disk(self, entries: Mapping[Record, Entry], targets: Mapping[Entry, Bytes]) -> bool:
        assert self._shared.store and self._sync
        for group in read_through(self._shared.store.slabs, self._copier, list(entries), self._timeout_s):
            for record, payload in group:
                if payload:
                    _copy_blocks(entries[record], payload.addresses, targets[entries[record]])
                elif self._sync.judge(record, "found in the background") is Outcome.UNAVAILABLE:
                    raise StorageError("cannot read a block")
                else:
                    return False
        return True
