"""Slot files on their way between the engine and the cache. They hold people's prompts, and are gigabytes large.

Everything of one process begins with one random name. The janitor removes it all when that process ends, however it
does. After a power cut, the next process removes what has no locked lock file.
"""

from __future__ import annotations

import itertools
import os
import secrets
import shutil
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import filelock
import psutil

from .janitor import remove_all

_PREFIX = "strata-scratch-"
_RAM_FOLDER = Path("/dev/shm")
_MARGIN = 1.2


@dataclass(frozen=True)
class ScratchFile:
    name: str  # What the engine calls it.
    path: Path
    link: Path

    def remove(self) -> None:
        for path in (self.path, self.link):
            with suppress(OSError):  # Windows keeps a file that is still mapped. The janitor gets it.
                path.unlink()


class Scratch:
    def __init__(self, slot_directory: Path | None, spill_folder: Path) -> None:
        """Without the engine's own `slot_directory`, there is a private one in RAM. What does not fit there spills."""
        self._name, self._numbers, self._locks = _PREFIX + secrets.token_hex(8), itertools.count(), ExitStack()
        self.stems: list[Path] = []
        self._spill: Path | None = None
        if slot_directory:
            self._claim(slot_directory)
            self.directory = slot_directory
        elif os.access(_RAM_FOLDER, os.W_OK):
            spill_folder.mkdir(0o700, parents=True, exist_ok=True)
            self.directory, self._spill = self._private(_RAM_FOLDER), self._private(spill_folder)
        else:
            self.directory = self._private(Path(tempfile.gettempdir()))

    def _claim(self, folder: Path) -> Path:
        for path in folder.glob(f"{_PREFIX}*.lock"):
            with suppress(OSError), filelock.FileLock(path, timeout=0, mode=0o600):  # Alive, or another user's.
                remove_all(path.with_suffix(""))
        self.stems.append(stem := folder / self._name)
        self._locks.enter_context(filelock.FileLock(stem.with_suffix(".lock"), mode=0o600))
        return stem

    def _private(self, folder: Path) -> Path:
        (directory := self._claim(folder)).mkdir(0o700)
        return directory

    def new(self, size: int) -> ScratchFile:
        """A name is never used twice: ext4 writes a replaced file out at once, and a short-lived new one never."""
        link = path = self.directory / (name := f"{self._name}-{next(self._numbers)}")
        if self._spill and size * _MARGIN > min(shutil.disk_usage(link.parent).free, psutil.virtual_memory().available):
            link.symlink_to(path := self._spill / name)
        return ScratchFile(name, path, link)

    def close(self) -> None:
        self._locks.close()
        for stem in self.stems:
            remove_all(stem)
