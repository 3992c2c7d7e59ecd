"""The leases that a directory's processes show one another, each in a file that counts only while its owner runs.

Each process has two files. It writes its leases to `.holds`, and holds a lock on `.alive`, which ends with the process.
"""

from __future__ import annotations

import os
import secrets
import struct
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import filelock
import xxhash

from .directory import KEY_BYTES, open_private, own_files
from .locks import POLL_S, file_lock
from .record import PLACE

_KEYS = struct.Struct("<QII")  # A seal, and the numbers of reading and of writing keys that follow.
_PLACES = struct.Struct("<8sQI")  # A marker, a seal, and the bytes of places that follow.
_PLACES_FOLLOW = b"places:\n"  # An engine of the first release writes only the keys.
_READ_TRIES = 20
_ANY_LEASE_FILE = "strata-" + "?" * 16 + ".*"


class Leased(NamedTuple):
    """Keys that eviction spares, with their ancestors: `reading` for as long as it takes, `writing` within reason.

    `places` are the blocks that readers use. Their slots are not reused, even if their entries are dropped.
    """

    reading: frozenset[bytes] = frozenset()
    writing: frozenset[bytes] = frozenset()
    places: bytes = b""

    def plus(self, other: Leased) -> Leased:
        return Leased(self.reading | other.reading, self.writing | other.writing, self.places + other.places)

    @property
    def slots(self) -> set[int]:
        return {slot for slot, _ in PLACE.iter_unpack(self.places)}

    def pack(self) -> bytes:
        keys = b"".join((*self.reading, *self.writing))
        seal = xxhash.xxh3_64_intdigest(keys, len(self.reading))
        places = _PLACES.pack(_PLACES_FOLLOW, xxhash.xxh3_64_intdigest(self.places, seal), len(self.places))
        return _KEYS.pack(seal, len(self.reading), len(self.writing)) + keys + places + self.places

    @classmethod
    def unpack(cls, data: bytes) -> Leased | None:
        """None if a seal fails. Bytes past the end are left over from longer leases, and are ignored."""
        keys_seal, reading, writing = _KEYS.unpack_from(data)
        end_of_keys = _KEYS.size + (reading + writing) * KEY_BYTES
        body = data[_KEYS.size : end_of_keys]
        if keys_seal != xxhash.xxh3_64_intdigest(body, reading):
            return None
        keys = [body[at : at + KEY_BYTES] for at in range(0, len(body), KEY_BYTES)]
        rest = data[end_of_keys:]
        places = b""
        if rest.startswith(_PLACES_FOLLOW):
            _, places_seal, size = _PLACES.unpack_from(rest.ljust(_PLACES.size))
            places = rest[_PLACES.size : _PLACES.size + size]
            if places_seal != xxhash.xxh3_64_intdigest(places, keys_seal):
                return None
        return cls(frozenset(keys[:reading]), frozenset(keys[reading:]), places)


class LeaseFile:
    def __init__(self, directory: Path) -> None:
        self._path = directory / f"strata-{secrets.token_hex(8)}.holds"
        self._alive = file_lock(self._path.with_suffix(".alive"))
        self._published = Leased()
        os.close(open_private(self._path.with_suffix(".alive")))
        self._alive.acquire()
        self._fd = open_private(self._path)

    @property
    def exists(self) -> bool:
        return self._path.exists() and self._path.with_suffix(".alive").exists()

    def publish(self, leased: Leased) -> None:
        if leased != self._published and self._fd >= 0:
            os.lseek(self._fd, 0, os.SEEK_SET)
            os.write(self._fd, leased.pack())
            self._published = leased

    def others(self) -> list[Leased]:
        """One for each other running process. Needs the catalog lock, because it clears away dead ones' files."""
        found = []
        paths = {path.with_suffix(".holds") for path in own_files(self._path.parent, _ANY_LEASE_FILE)}
        for path in paths - {self._path}:
            if _is_alive(path):
                found.append(_read(path))
            else:
                _remove(path)
        return found

    def close(self) -> None:
        fd = self._fd
        self._fd = -1
        os.close(fd)
        self._alive.release()
        _remove(self._path)


def _is_alive(path: Path) -> bool:
    lock = file_lock(path.with_suffix(".alive"))
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        return True
    lock.release()
    return False


def _remove(path: Path) -> None:
    for stale in (path, path.with_suffix(".alive")):
        with suppress(OSError):  # Whoever looks next removes it.
            stale.unlink()


def _read(path: Path) -> Leased:
    for _ in range(_READ_TRIES):  # It is written without a lock, so a read can catch half of a change.
        try:
            data = path.read_bytes()
        except FileNotFoundError:
            break
        if len(data) < _KEYS.size:
            break
        if leased := Leased.unpack(data):
            return leased
        time.sleep(POLL_S)
    return Leased()
