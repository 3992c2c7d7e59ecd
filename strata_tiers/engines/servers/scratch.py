"""Slot files on their way between the engine and the cache. They hold people's prompts, and are gigabytes large.

The names of all files of one process begin with the same random stem. The janitor removes them when that process ends,
however it does. A power cut ends the janitor too, so each process also holds a lock file under its stem, and the next
process removes the files of any stem whose lock is free.
"""

from __future__ import annotations

import itertools
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import filelock

from .janitor import remove_all

_PREFIX = "strata-scratch-"
_RAM_FOLDER = Path("/dev/shm")
_MARGIN = 1.2  # A file stays in RAM only if there is room for this many times its expected size.


@dataclass(eq=False)
class ScratchFile:
    name: str  # What the engine calls it.
    path: Path
    link: Path  # Where the engine looks for it. For a file that has spilled to the disk, this is a symbolic link.
    expected_bytes: int
    could_spill: bool  # Whether it is in RAM, and there is a folder on the disk as well.
    is_removed: bool = False
    mapping: object = None  # Unmapping a gigabyte takes a while, so whoever wrote the file may leave that to `remove`.

    @property
    def unwritten_bytes(self) -> int:
        with suppress(FileNotFoundError):
            return max(0, self.expected_bytes - self.path.stat().st_size)
        return self.expected_bytes

    def remove(self) -> None:
        self.mapping = None
        for path in (self.path, self.link):
            with suppress(OSError):  # Windows keeps a file that is still mapped. The janitor gets it.
                path.unlink()
        self.is_removed = True


class Scratch:
    def __init__(self, slot_directory: Path | None, spill_folder: Path, free_ram_bytes: Callable[[], int]) -> None:
        """Without the engine's own `slot_directory`, there is a private one in RAM. What does not fit there spills."""
        self._name = _PREFIX + secrets.token_hex(8)
        self._numbers = itertools.count()
        self._locks = ExitStack()
        self._free_ram_bytes = free_ram_bytes
        self._in_ram: list[ScratchFile] = []
        self._spill: Path | None = None
        self.stems: list[Path] = []  # The beginnings of all our paths.
        if slot_directory:
            self._claim(slot_directory)
            self.directory = slot_directory
        elif os.access(_RAM_FOLDER, os.W_OK):
            spill_folder.mkdir(0o700, parents=True, exist_ok=True)
            self.directory = self._private(_RAM_FOLDER)
            self._spill = self._private(spill_folder)
        else:
            self.directory = self._private(Path(tempfile.gettempdir()))

    def _claim(self, folder: Path) -> Path:
        """Clears away what dead processes left in the folder, and locks our own stem there. Returns that stem."""
        for path in folder.glob(f"{_PREFIX}*.lock"):
            # This fails for the lock of a process that is alive, or that is another user's.
            with suppress(OSError), filelock.FileLock(path, timeout=0, mode=0o600):
                remove_all(path.with_suffix(""))
        stem = folder / self._name
        self.stems.append(stem)
        self._locks.enter_context(filelock.FileLock(stem.with_suffix(".lock"), mode=0o600))
        return stem

    def _private(self, folder: Path) -> Path:
        directory = self._claim(folder)
        directory.mkdir(0o700)
        return directory

    def _room_in_ram(self) -> int:
        """Files that were handed out, and are not yet written, will need their share of what is free now."""
        self._in_ram = [file for file in self._in_ram if not file.is_removed]
        free = min(shutil.disk_usage(self.directory).free, self._free_ram_bytes())
        return free - sum(file.unwritten_bytes for file in self._in_ram)

    def new(self, expected_bytes: int, *, spill: bool = False) -> ScratchFile:
        """A name is never used twice: ext4 writes a replaced file out at once, and a short-lived new one never."""
        name = f"{self._name}-{next(self._numbers)}"
        link = self.directory / name
        if self._spill and (spill or expected_bytes * _MARGIN > self._room_in_ram()):
            link.symlink_to(self._spill / name)
            return ScratchFile(name, self._spill / name, link, expected_bytes, could_spill=False)
        file = ScratchFile(name, link, link, expected_bytes, could_spill=bool(self._spill))
        if self._spill:
            self._in_ram.append(file)
        return file

    def close(self) -> None:
        self._locks.close()
        for stem in self.stems:
            remove_all(stem)
