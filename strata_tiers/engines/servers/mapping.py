"""Scratch files as arrays."""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

import numpy as np

from .file_bytes import Array, FilePiece, size_of

_MADV_POPULATE_WRITE = 23  # Since Linux 5.14.
_STRIPE_BYTES = 16 << 20
_MOST_THREADS = 8
# Windows has no folder in RAM. This asks it to keep a file there, and to write it out only if memory is short.
_SHORT_LIVED = getattr(os, "O_SHORT_LIVED", 0)


def mapped(path: Path) -> Array:
    """The file's bytes. The file is unmapped when the last view of them is dropped."""
    if not os.access(path, os.W_OK):  # An engine in a container writes as another user.
        return np.memmap(path, np.uint8, "c")
    with path.open("r+b") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)


def are_equal(one: Array, other: Array) -> bool:
    """numpy's own comparison would make a temporary array as large as the files."""
    stripes = [slice(start, start + _STRIPE_BYTES) for start in range(0, len(one), _STRIPE_BYTES)]
    return len(one) == len(other) and all(np.array_equal(one[stripe], other[stripe]) for stripe in stripes)


def create(path: Path, pieces: Sequence[FilePiece]) -> Array:
    """A new file of these pieces, mapped so that the caller can fill its gaps.

    Its space is reserved first, because a write through a mapping to a full disk would end the process.
    """
    size = size_of(pieces)
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags | _SHORT_LIVED, 0o600)) as file:
        if sys.platform == "linux":
            file.truncate(size)
            data = mapped(path)
            if not _populate(data):
                os.posix_fallocate(file.fileno(), 0, size)
        else:
            _write_zeros(file, size)
            data = mapped(path)
    at = 0
    for piece in pieces:
        if isinstance(piece, bytes):
            data[at : at + len(piece)] = np.frombuffer(piece, np.uint8)
        at += size_of([piece])
    return data


def _write_zeros(file: BinaryIO, size: int) -> None:
    for at in range(0, size, _STRIPE_BYTES):
        file.write(bytes(min(size - at, _STRIPE_BYTES)))
    file.flush()


def _populate(data: Array) -> bool:
    """Get all its pages now. Returns False if there is no room for them, or the kernel cannot do that.

    Getting new pages is half of a restore's time. This takes them on several cores, which fallocate does not, and
    saves a fault for each. It calls libc, because Python's own madvise holds the GIL.
    """
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

    def populate_stripe(start: int) -> bool:
        return bool(madvise(data.ctypes.data + start, min(len(data) - start, _STRIPE_BYTES), _MADV_POPULATE_WRITE) == 0)

    with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as pool:
        return all(pool.map(populate_stripe, range(0, len(data), _STRIPE_BYTES)))
