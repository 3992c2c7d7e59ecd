"""Entries become objects, a window at a time. No pin or lease is held while the network is waited for."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np
import xxhash

from ..blocks.catalog_sync import CatalogSync
from ..blocks.disk_jobs import Outcome
from ..blocks.entry import CACHED, PARTIAL, Entry
from ..blocks.keys import CHUNK
from ..blocks.scrubbing import read_through
from ..blocks.shared import Lease, SharedState
from ..config import Config
from ..errors import StorageError
from ..tiers.ram import Bytes
from ..transfer.jobs import DIGEST_BYTES, Copier
from .client.requests import Requests, Stopped
from .objects import header_of

WINDOW_BYTES = 32 << 20
_WINDOW_OBJECTS, _MOST_WIDTH = 256, 16
_YIELD_S, _POLL_S = 0.25, 0.005


class Outgoing(NamedTuple):
    name: str
    entry: Entry
    key: bytes = b""  # If it has another in the bucket.
    payload: bytes = b""  # For an empty entry: what stands for it there. Its record is then flagged PARTIAL.


def _windows(objects: Iterable[Outgoing]) -> Iterator[list[Outgoing]]:
    window, size = list[Outgoing](), 0
    for each in objects:
        if window and (size + each.entry.size > WINDOW_BYTES or len(window) == _WINDOW_OBJECTS):
            yield window
            window, size = [], 0
        window.append(each)
        size += each.entry.size
    yield from [window] * bool(window)


def _copy(entry: Entry, addresses: Sequence[int], target: Bytes) -> None:
    for at, address in zip(range(0, entry.size, entry.block_bytes), addresses, strict=True):
        ctypes.memmove(target.ctypes.data + at, address, min(entry.block_bytes, entry.size - at))


class Sender:
    """The uploader's alone. Raises Stopped if an entry has left the cache."""

    def __init__(
        self, shared: SharedState, sync: CatalogSync | None, copier: Copier, config: Config, requests: Requests
    ) -> None:
        self._shared, self._sync, self._copier, self._config, self.requests = shared, sync, copier, config, requests
        self._width, self._next_at = _MOST_WIDTH // 2, 0.0

    def slow_down(self) -> None:
        """On a thin uplink, requests that share it can all time out."""
        self._width = 1

    def send(self, objects: Sequence[Outgoing], *, ask: bool) -> None:
        """With `ask`, those that the bucket has are left out. All have arrived when this returns."""
        if ask:
            present = self.requests.have(each.name for each in objects)
            objects = [each for each, is_there in zip(objects, present, strict=True) if not is_there]
        for window in _windows(objects):
            self._yield_to_engine()
            started, buffers = time.monotonic(), self._pack(window)
            puts = map(self._put, (each.name for each in window), buffers)
            for _, buffer in zip(self.requests.each(puts, self._width), buffers, strict=True):
                self._shared.counts["remote_written_bytes"] += len(buffer)
            if time.monotonic() - started < self._config.remote_timeout_s / 4:
                self._width = min(_MOST_WIDTH, 2 * self._width)
            del buffers, puts, buffer  # Or two windows would be in memory.

    def _yield_to_engine(self) -> None:
        patience = time.monotonic() + _YIELD_S
        while self._shared.calls and time.monotonic() < patience:
            self.requests.pause(_POLL_S)

    def pace(self, size: int) -> None:
        """Wait until so many more bytes are within `remote_bandwidth`."""
        if rate := self._config.remote_bandwidth:
            self.requests.pause(self._next_at - time.monotonic())
            self._next_at = time.monotonic() + size / int(rate)

    def _put(self, name: str, buffer: Bytes) -> Future[object]:
        self.pace(len(buffer))
        return self.requests.bucket.put(name, buffer)

    def _pack(self, window: Sequence[Outgoing]) -> list[Bytes]:
        records, buffers, payloads = [], [], {}
        for _, entry, key, payload in window:
            record = entry.to_record(b"")._replace(
                key=key or entry.key, size=entry.size or len(payload), digest=entry.digest or bytes(DIGEST_BYTES),
                flags=PARTIAL if payload else entry.flags & PARTIAL, cohort=0, used_at=0,
                description=b"" if entry.kind == CHUNK else entry.description,
            )  # fmt: skip
            records.append(record)
            buffers.append(buffer := np.empty(len(header_of(record)) + record.size, np.uint8))
            payloads[entry] = buffer[len(buffer) - record.size :]
            if payload:
                payloads[entry][:] = np.frombuffer(payload, np.uint8)
        self._read_into({entry: target for entry, target in payloads.items() if entry.size})
        for each, record, buffer in zip(window, records, buffers, strict=True):
            digest = each.entry.digest or xxhash.xxh3_128_digest(payloads[each.entry].data)
            header = header_of(record._replace(digest=digest))
            buffer[: len(header)] = np.frombuffer(header, np.uint8)
        return buffers

    def bytes_of(self, entry: Entry) -> Bytes:
        self._read_into({entry: (target := np.empty(entry.size, np.uint8))})
        return target

    def _read_into(self, targets: dict[Entry, Bytes]) -> None:
        """What only the disk has goes around the RAM tier, so that an upload evicts nothing."""
        shared = self._shared
        with Lease(shared) as lease:
            with shared.mutex:
                in_ram = [entry for entry in targets if entry.ram is not None and not entry.borrowed]
                on_disk = {entry.record: entry for entry in targets.keys() - set(in_ram) if entry.record}
                if len(in_ram) + len(on_disk) < len(targets) or any(entry.state not in CACHED for entry in targets):
                    raise Stopped
                shared.pool.pin(in_ram)
                lease.move_to(on_disk.values())
                shared.publish_leases()
            try:
                for entry in in_ram:
                    _copy(entry, entry.ram or (), targets[entry])
            finally:
                with shared.mutex:
                    shared.pool.unpin(in_ram)
            if on_disk and shared.store and self._sync:
                for group in read_through(shared.store.slabs, self._copier, list(on_disk), self._config.io_timeout_s):
                    for record, payload in group:
                        if not payload:
                            outcome = self._sync.judge(record, "found while uploading")
                            raise StorageError("cannot read a block") if outcome is Outcome.UNAVAILABLE else Stopped
                        _copy(on_disk[record], payload.addresses, targets[on_disk[record]])
