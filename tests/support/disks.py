"""Disks that wait, fail and lose power."""

import errno
import os
import shutil
import sqlite3
import threading

from strata_tiers.tiers.directory import CATALOG
from strata_tiers.tiers.disk import Disk

CALLS = ("read", "write", "sync", "create", "sync_directory", "shrink", "commit")


class WatchedDisk(Disk):
    """Calls `before(name, *arguments)` ahead of each system call. A result other than None replaces the call."""

    def __init__(self):
        self.calls = []

    def before(self, name, *arguments):
        return None


def _watched(name):
    def call(self, *arguments):
        self.calls.append(name)
        result = self.before(name, *arguments)
        return getattr(Disk, name)(self, *arguments) if result is None else result

    return call


for _name in CALLS:
    setattr(WatchedDisk, _name, _watched(_name))


class GatedDisk(WatchedDisk):
    """Makes one kind of call wait, from `hold` until `release`. `reached` is set once a call is waiting."""

    def __init__(self):
        super().__init__()
        self.reached = threading.Event()
        self._open = threading.Event()
        self._held = None

    def hold(self, name, when=lambda *arguments: True):
        self._when = when  # First, because another thread calls it as soon as `_held` is set.
        self._held = name

    def release(self):
        self._open.set()

    def before(self, name, *arguments):
        if name == self._held and self._when(*arguments):
            self.reached.set()
            self._open.wait()


class FailingDisk(WatchedDisk):
    """Fails call number `at`, and with `lasting` all that follow. `fault` is an errno's name, or "short"."""

    def __init__(self, at=None, fault="EIO", lasting=False):
        super().__init__()
        self.at = at
        self.fault = fault
        self.lasting = lasting
        self.fired = False
        self._unsynced = []

    def before(self, name, *arguments):
        due = self.at is not None and len(self.calls) > self.at and (self.lasting or not self.fired)
        if name == "sync":
            unsynced = [write for write in self._unsynced if write[0] is arguments[0]]
            self._unsynced = [write for write in self._unsynced if write[0] is not arguments[0]]
            if due and self.fault != "short":
                for file, offset, size in unsynced:
                    overwrite(file.path, offset, bytes(size))  # A failed sync loses them, and the next one succeeds.
        if name == "write":
            file, offset, buffer = arguments
            self._unsynced.append((file, offset, len(buffer)))
        if not due:
            return None
        self.fired = True
        if self.fault == "short":
            if name not in ("read", "write"):
                return None
            file, offset, buffer = arguments
            if self.lasting:
                return 0
            return getattr(Disk, name)(self, file, offset, buffer[: len(buffer) // 3 + 1])
        if name == "commit":
            error = sqlite3.OperationalError("disk I/O error")
            error.sqlite_errorcode = sqlite3.SQLITE_FULL if self.fault == "ENOSPC" else sqlite3.SQLITE_IOERR
            raise error
        code = getattr(errno, self.fault)
        raise OSError(code, os.strerror(code))


def overwrite(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


def flip(path, offset):
    """Flips one bit of a file."""
    overwrite(path, offset, bytes([path.read_bytes()[offset] ^ 4]))


class PowerCutDisk(WatchedDisk):
    """Knows what is not synced yet, and can show what a power cut would leave at any moment.

    SQLite's own commit is trusted to be atomic: a cut finds the catalog as the last finished commit left it.
    """

    def __init__(self, directory, on_step):
        super().__init__()
        self._directory = directory
        self._on_step = on_step
        self._unsynced = []  # Of each write that is not synced: the path, the offset and the bytes that it replaced.
        self._unnamed = set()  # The files that were made since the directory's last sync.
        self._cut_off = {}  # The earlier content of each file that was shrunk since then.
        self._catalog = b""  # As the last commit left it.

    def before(self, name, *arguments):
        if name == "read":
            return
        self._on_step(name)
        if name == "write":
            file, offset, buffer = arguments
            with open(file.path, "rb") as old:
                old.seek(offset)
                self._unsynced.append((file.path, offset, old.read(len(buffer))))
        elif name == "sync":
            self._unsynced = [write for write in self._unsynced if write[0] != arguments[0].path]
        elif name == "create":
            self._unnamed.add(arguments[0].name)
        elif name == "sync_directory":
            self._unnamed.clear()
            self._cut_off.clear()
        elif name == "shrink" and arguments[0].exists():
            self._cut_off.setdefault(arguments[0].name, arguments[0].read_bytes())

    def commit(self, catalog):
        super().commit(catalog)
        self._catalog = (self._directory / CATALOG).read_bytes()
        self._on_step("committed")

    def cut(self, target, rng):
        """Makes `target` a copy of the directory, as a power cut at this moment might leave it."""
        shutil.rmtree(target, ignore_errors=True)
        target.mkdir()
        (target / CATALOG).write_bytes(self._catalog)
        for path in self._directory.glob("*.slab"):
            if path.name not in self._unnamed or rng.random() < 0.5:
                shutil.copy(path, target)
        for name, data in self._cut_off.items():
            if rng.random() < 0.5:  # The slab's shrinking did not last.
                with open(target / name, "ab") as file:
                    file.write(data[file.tell() :])
        for path, offset, old in reversed(self._unsynced):
            fate = rng.choice(["kept", "dropped", "torn", "garbled"])
            if fate != "kept" and (target / path.name).exists():
                data = {"dropped": old, "torn": old[: len(old) // 2], "garbled": rng.randbytes(len(old))}[fate]
                overwrite(target / path.name, offset, data)
