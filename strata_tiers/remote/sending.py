"""Turns entries into objects and sends them, a window at a time.

Each window is copied out of the tiers first, so no pin or lease is held while the network is waited for.
"""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np
import xxhash

from ..blocks.entry import PARTIAL, Entry
from ..blocks.keys import CHUNK
from ..blocks.manager import BlockManager
from ..config import Config
from ..tiers.ram import Bytes
from ..tiers.record import Record
from ..transfer.jobs import DIGEST_BYTES
from .client.requests import Requests, Stopped
from .objects import header_of

WINDOW_BYTES = 32 << 20
_WINDOW_OBJECTS = 256
_MOST_WIDTH = 16  # Of requests in flight.
_YIELD_S = 0.25  # How long each window waits for the engine's calls to end.
_POLL_S = 0.005


@dataclass(frozen=True)
class Outgoing:
    """An entry, and the name of the object that it becomes."""

    name: str
    entry: Entry
    key: bytes = b""  # For the object's record, where that differs from the entry's key.
    payload: bytes = b""  # For an empty entry: bytes that stand for it in the bucket. The record is flagged PARTIAL.

    def record(self, digest: bytes) -> Record:
        """What concerns only this machine is left out. A chunk's title goes into the index instead."""
        entry = self.entry
        return entry.to_record(places=b"")._replace(
            key=self.key or entry.key,
            size=entry.size or len(self.payload),
            digest=digest,
            flags=PARTIAL if self.payload else entry.flags & PARTIAL,
            cohort=0,
            used_at=0,
            description=b"" if entry.kind == CHUNK else entry.description,
        )


def _windows(objects: Iterable[Outgoing]) -> Iterator[list[Outgoing]]:
    window: list[Outgoing] = []
    size = 0
    for each in objects:
        if window and (size + each.entry.size > WINDOW_BYTES or len(window) == _WINDOW_OBJECTS):
            yield window
            window = []
            size = 0
        window.append(each)
        size += each.entry.size
    if window:
        yield window


class Sender:
    """Only the uploader's thread uses it. It raises Stopped if an entry has left the cache."""

    def __init__(self, manager: BlockManager, config: Config, requests: Requests) -> None:
        self.requests = requests
        self.written_bytes = 0
        self._manager = manager
        self._config = config
        self._width = _MOST_WIDTH // 2
        self._next_send_at = 0.0

    def slow_down(self) -> None:
        """On a thin uplink, requests that share it can all time out. So after a failure they go one by one."""
        self._width = 1

    def send_missing(self, objects: Sequence[Outgoing]) -> list[Outgoing]:
        """Ask the bucket about each object, and send those that it lacks. Returns those."""
        present = self.requests.have(each.name for each in objects)
        missing = [each for each, is_there in zip(objects, present, strict=True) if not is_there]
        self.send(missing)
        return missing

    def send(self, objects: Sequence[Outgoing]) -> None:
        """All have arrived when this returns."""
        for window in _windows(objects):
            self._yield_to_engine()
            started = time.monotonic()
            self._send_window(window)
            if time.monotonic() - started < self._config.remote_timeout_s / 4:
                self._width = min(_MOST_WIDTH, 2 * self._width)

    def _send_window(self, window: Sequence[Outgoing]) -> None:
        buffers = self._pack(window)
        puts = (self._put(each.name, buffer) for each, buffer in zip(window, buffers, strict=True))
        for _, buffer in zip(self.requests.each(puts, self._width), buffers, strict=True):
            self.written_bytes += len(buffer)

    def _yield_to_engine(self) -> None:
        patience = time.monotonic() + _YIELD_S
        while self._manager.is_busy and time.monotonic() < patience:
            self.requests.pause(_POLL_S)

    def pace(self, size: int) -> None:
        """Wait until so many more bytes are within `remote_bandwidth`."""
        if rate := self._config.remote_bandwidth:
            self.requests.pause(self._next_send_at - time.monotonic())
            self._next_send_at = time.monotonic() + size / int(rate)

    def _put(self, name: str, buffer: Bytes) -> Future[object]:
        self.pace(len(buffer))
        return self.requests.bucket.put(name, buffer)

    def _pack(self, window: Sequence[Outgoing]) -> list[Bytes]:
        """Each object's bytes. The header is written last, because some digests are known only after the copy."""
        records = [each.record(digest=bytes(DIGEST_BYTES)) for each in window]
        buffers = [np.empty(len(header_of(record)) + record.size, np.uint8) for record in records]
        payloads = [buffer[len(buffer) - record.size :] for buffer, record in zip(buffers, records, strict=True)]
        targets = {}
        for each, payload in zip(window, payloads, strict=True):
            if each.entry.size:
                targets[each.entry] = payload
            else:
                payload[:] = np.frombuffer(each.payload, np.uint8)
        if not self._manager.copy_out(targets):
            raise Stopped
        for each, record, buffer, payload in zip(window, records, buffers, payloads, strict=True):
            digest = each.entry.digest or xxhash.xxh3_128_digest(payload.data)
            header = header_of(record._replace(digest=digest))
            buffer[: len(header)] = np.frombuffer(header, np.uint8)
        return buffers

    def bytes_of(self, entry: Entry) -> Bytes:
        target = np.empty(entry.size, np.uint8)
        if not self._manager.copy_out({entry: target}):
            raise Stopped
        return target
