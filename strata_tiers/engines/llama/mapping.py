"""Scratch files as arrays."""

from __future__ import annotations

import mmap
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from .slot_file import Array, Piece, size_of


def mapped(path: Path) -> Array:
    """It is unmapped with its last view."""
    if not os.access(path, os.W_OK):  # An engine in a container writes as another user.
        return np.memmap(path, np.uint8, "c")
    with path.open("r+b") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)


def create(path: Path, pieces: Sequence[Piece]) -> Array:
    """Its space is reserved first: a write through a mapping to a full disk would end the process."""
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        if sys.platform == "linux":
            os.posix_fallocate(file.fileno(), 0, size_of(pieces))
        for piece in pieces:
            if isinstance(piece, bytes):
                file.write(piece)
            elif sys.platform == "linux":
                file.seek(piece, os.SEEK_CUR)
            else:
                file.writelines(bytes(min(piece - at, 1 << 20)) for at in range(0, piece, 1 << 20))
    return mapped(path)
