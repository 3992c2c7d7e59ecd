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
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import filelock

from .janitor import remove_all

_PREFIX = "strata-scratch-"
_RAM_FOLDER = Path("/dev/shm")
_MARGIN = 1.2  # A file stays in RAM only if there is room for this many times its expected size.


def _unlinked(path: Path) -> bool:
    """Whether the file is gone. Windows keeps one that any process still has mapped or open."""
    try:
        path.unlink(missing_ok=True)
    except OSError:
        return False
    return True


def with_suffix(path: Path, suffix: str) -> Path:
    return path.with_name(path.name + suffix)


@dataclass(eq=False)
class ScratchFile:
    name: str  # What the engine calls it.
    path: Path
    link: Path  # Where the engine looks for it. For a file that has spilled to the disk, this is a symbolic link.
    expected_bytes: int
    could_spill: bool  # Whether it is in RAM, and there is a folder on the disk as well.
    leftovers: list[Path]  # Where `remove` puts what it could not remove yet. All files of a `Scratch` share it.
    companions: Sequence[str] = ()  # The suffixes of the further files that the engine keeps beside it.
    is_removed: bool = False
    _mapping: object = None

    @property
    def unwritten_bytes(self) -> int:
        with suppress(FileNotFoundError):
            return max(0, self.expected_bytes - self.path.stat().st_size)
        return self.expected_bytes

    def unmap_later(self, mapping: object) -> None:
        """Unmapping a gigabyte takes a while, so whoever wrote the file may leave that to `remove`."""
        if sys.platform != "win32":  # There, the engine could not open a file that we have mapped for writing.
            self._mapping = mapping

    def remove(self) -> None:
        """The caller drops its own mappings of the file first."""
        self._mapping = None
        paths = [with_suffix(path, suffix) for path in {self.path, self.link} for suffix in ("", *self.companions)]
        paths += self.link.parent.glob(f".{self.name}.*")  # What Strata leaves if it dies while it writes this file.
        self.leftovers += [path for path in paths if not _unlinked(path)]
        self.is_removed = True


class Scratch:
    def __init__(
        self,
        slot_directory: Path | None,
        spill_folder: Path,
        free_ram_bytes: Callable[[], int],
        room_in_one_folder: int | None = None,
    ) -> None:
        """Without the engine's own `slot_directory`, there is a private one in RAM. What does not fit there spills.

        A spilled file is reached through a symbolic link. For an engine that refuses those, `room_in_one_folder` says
        how much it needs. Its folder is then in RAM only if all of that is free, and otherwise on the disk.
        """
        self._name = _PREFIX + secrets.token_hex(8)
        self._numbers = itertools.count()
        self._locks = ExitStack()
        self._free_ram_bytes = free_ram_bytes
        self._in_ram: list[ScratchFile] = []
        self._leftovers: list[Path] = []
        self._spill: Path | None = None
        self.stems: list[Path] = []  # The beginnings of all our paths.
        if slot_directory:
            self._claim(slot_directory)
            self.directory = slot_directory
            return
        if sys.platform != "linux" or not os.access(_RAM_FOLDER, os.W_OK):
            self.directory = self._private(Path(tempfile.gettempdir()))
            return
        spill_folder.mkdir(0o700, parents=True, exist_ok=True)
        if room_in_one_folder is None:
            self.directory = self._private(_RAM_FOLDER)
            self._spill = self._private(spill_folder)
        else:
            has_room = min(shutil.disk_usage(_RAM_FOLDER).free, free_ram_bytes()) >= room_in_one_folder
            self.directory = self._private(_RAM_FOLDER if has_room else spill_folder)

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

    def new(self, expected_bytes: int, *, spill: bool = False, companions: Sequence[str] = ()) -> ScratchFile:
        """A name is never used twice: ext4 writes a replaced file out at once, and a short-lived new one never."""
        self._remove_leftovers()
        name = f"{self._name}-{next(self._numbers)}"
        link = self.directory / name
        if self._spill and (spill or expected_bytes * _MARGIN > self._room_in_ram()):
            path = self._spill / name
            for suffix in ("", *companions):
                with_suffix(link, suffix).symlink_to(with_suffix(path, suffix))
            return ScratchFile(name, path, link, expected_bytes, False, self._leftovers, companions)
        file = ScratchFile(name, link, link, expected_bytes, bool(self._spill), self._leftovers, companions)
        if self._spill:
            self._in_ram.append(file)
        return file

    def _remove_leftovers(self) -> None:
        for path in list(self._leftovers):
            if _unlinked(path):
                with suppress(ValueError):  # Another thread has removed it too.
                    self._leftovers.remove(path)

    def close(self) -> None:
        self._locks.close()
        for stem in self.stems:
            remove_all(stem)
