"""What the readers and writers of every engine's slot files are made of."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
NamedArrays = dict[str, Array]  # By the names of a layout's parts.
FilePiece = bytes | int  # Bytes of a new file, or the size of a gap in it.

WHOLE_FILES = "whole files are kept, because a slot file was not understood: {}"


class UnknownLayout(ValueError):
    """The file cannot be taken apart into rows and a state."""


def size_of(pieces: Sequence[FilePiece]) -> int:
    return sum(piece if isinstance(piece, int) else len(piece) for piece in pieces)


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise UnknownLayout(otherwise)


class ByteReader:
    """A place in a file's bytes. Reading past their end raises UnknownLayout."""

    def __init__(self, data: Array) -> None:
        self.data = data
        self.at = 0

    @property
    def left(self) -> int:
        return len(self.data) - self.at

    def peek(self, size: int) -> bytes:
        return self.data[self.at : self.at + size].tobytes()

    def take(self, size: int) -> Array:
        require(size <= self.left, "it ends early")
        self.at += size
        return self.data[self.at - size : self.at]

    def skip(self, expected: bytes) -> bool:
        """Pass over these bytes if they come next."""
        if self.peek(len(expected)) != expected:
            return False
        self.at += len(expected)
        return True

    def number(self, size: int = 4) -> int:
        return int.from_bytes(self.take(size).tobytes(), "little")

    def words(self, count: int) -> Array:
        return self.take(4 * count).view("<i4")
