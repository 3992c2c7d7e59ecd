"""A cache directory's file names, its locks, and the leases that its processes show one another."""

from __future__ import annotations

import os
import re
import secrets
import stat
import struct
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import filelock
import xxhash

from ..errors import ConfigError, StorageError
from .catalog import read_header
from .disk import OPEN_FLAGS

CATALOG = "strata-catalog.sqlite"
SET_ASIDE = "strata-catalog.damaged"
KEY_BYTES = 32

_OURS = re.compile(
    r"strata-(catalog\.(sqlite(-journal|-wal|-shm)?|damaged|lock)|write\.lock|\d+\.slab|[0-9a-f]{16}\.(holds|alive))"
)
_SYSTEM_LITTER = re.compile(r"lost\+found|\.DS_Store|Thumbs\.db|desktop\.ini|\.nfs\w+")
_POLL_S = 0.002
_HOLDS_HEADER = struct.Struct("<QII")


def slab_path(directory: Path, slab: int) -> Path:
    return directory / f"strata-{slab:06}.slab"


def _own_files(directory: Path, pattern: str) -> list[Path]:
    """Not such as "strata-000001 copy.slab", which a file manager made."""
    return [path for path in directory.glob(pattern) if _OURS.fullmatch(path.name)]


def slab_files(directory: Path) -> dict[int, Path]:
    return {int(path.stem.removeprefix("strata-")): path for path in _own_files(directory, "strata-*.slab")}


def bytes_used(directory: Path) -> int:
    total = 0
    for path in _own_files(directory, "strata-*"):
        with suppress(FileNotFoundError):  # Another process just closed.
            total += path.stat().st_size
    return total


def check_usable(directory: Path) -> None:
    """Refuse a directory of a newer format, or someone else's. Changes nothing."""
    try:
        if not directory.exists():
            return
        read_header(directory / CATALOG)
        names = sorted(os.listdir(directory))
    except ConfigError as error:
        raise ConfigError(f"{directory}: {error}") from None
    except OSError as error:
        raise ConfigError(f"{directory} cannot be the cache directory: {error.strerror}") from error
    foreign = [name for name in names if not _OURS.fullmatch(name) and not _SYSTEM_LITTER.fullmatch(name)]
    if foreign and CATALOG not in names:  # Once it is ours, other programs may leave files there. Those stay.
        raise ConfigError(
            f"{directory} holds files that are not a cache's ({', '.join(foreign[:3])}): choose an empty directory"
        )


def make_private(directory: Path) -> None:
    """Create the directory. It will hold people's prompts, so only its owner may enter."""
    try:
        directory.mkdir(0o700, parents=True, exist_ok=True)
        if os.name == "posix" and stat.S_IMODE(directory.stat().st_mode) & 0o077:
            with suppress(PermissionError):  # Not ours to change; each file is still owner-only.
                directory.chmod(0o700)
    except (PermissionError, FileExistsError, NotADirectoryError, FileNotFoundError) as error:
        raise ConfigError(f"{directory} cannot be the cache directory: {error.strerror}") from error
    if not os.access(directory, os.W_OK | os.X_OK):
        raise ConfigError(f"{directory} cannot be the cache directory: it is not writable")


def _file_lock(path: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(path, mode=0o600, thread_local=False)


class Lock:
    """Excludes other threads and other processes. The system releases it when its holder dies."""

    def __init__(self, path: Path, timeout_s: float) -> None:
        self._threads, self._file, self._timeout_s = threading.RLock(), _file_lock(path), timeout_s

    @contextmanager
    def held(self) -> Iterator[None]:
        if not self._threads.acquire(timeout=self._timeout_s):
            raise StorageError(f"the disk has not answered for {self._timeout_s:g} s")
        try:
            with self._file.acquire(timeout=self._timeout_s, poll_interval=_POLL_S):
                yield
        finally:
            self._threads.release()


class Holds(NamedTuple):
    """Keys that must stay, with their ancestors: `reading` for as long as it takes, `writing` within reason."""

    reading: frozenset[bytes] = frozenset()
    writing: frozenset[bytes] = frozenset()


class HoldsFile:
    """This process's holds. They grow only under the catalog lock, which makes lookup and lease one step."""

    def __init__(self, directory: Path) -> None:
        self._path = directory / f"strata-{secrets.token_hex(8)}.holds"
        self._alive = _file_lock(self._path.with_suffix(".alive"))
        self._alive.acquire()
        self._fd = os.open(self._path, OPEN_FLAGS | os.O_CREAT, 0o600)
        self._published = Holds()

    def publish(self, holds: Holds) -> None:
        if holds == self._published or self._fd < 0:
            return
        keys = b"".join((*holds.reading, *holds.writing))
        seal = xxhash.xxh3_64_intdigest(keys, len(holds.reading))
        os.lseek(self._fd, 0, os.SEEK_SET)
        os.write(self._fd, _HOLDS_HEADER.pack(seal, len(holds.reading), len(holds.writing)) + keys)
        self._published = holds

    def others(self) -> Holds:
        """What the other live processes hold. Call it under the catalog lock: it clears away the dead ones."""
        reading: set[bytes] = set()
        writing: set[bytes] = set()
        for path in {path.with_suffix(".holds") for path in _own_files(self._path.parent, "strata-" + "?" * 16 + ".*")}:
            if path == self._path:
                continue
            probe = _file_lock(path.with_suffix(".alive"))
            try:
                probe.acquire(blocking=False)
            except filelock.Timeout:
                holds = _read_holds(path)
                reading |= holds.reading
                writing |= holds.writing
            else:
                probe.release()
                _remove_holds(path)
        return Holds(frozenset(reading), frozenset(writing))

    def close(self) -> None:
        fd, self._fd = self._fd, -1
        os.close(fd)
        self._alive.release()
        _remove_holds(self._path)


def _remove_holds(path: Path) -> None:
    for stale in (path, path.with_suffix(".alive")):
        with suppress(OSError):  # Whoever looks next removes it.
            stale.unlink()


def _read_holds(path: Path) -> Holds:
    for _ in range(20):  # A release is written without the lock, so a read can catch half of one.
        try:
            data = path.read_bytes()
        except FileNotFoundError:
            break
        if len(data) < _HOLDS_HEADER.size:
            break
        seal, reading, writing = _HOLDS_HEADER.unpack_from(data)
        body = data[_HOLDS_HEADER.size :][: (reading + writing) * KEY_BYTES]
        if seal == xxhash.xxh3_64_intdigest(body, reading):
            keys = [body[at : at + KEY_BYTES] for at in range(0, len(body), KEY_BYTES)]
            return Holds(frozenset(keys[:reading]), frozenset(keys[reading:]))
        time.sleep(_POLL_S)
    return Holds()
