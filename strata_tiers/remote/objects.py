"""The names of a bucket's objects, and an entry as an object. Part of the bucket's format: see docs/format.md.

An entry's id is the first half of its key. Its object is a header, which has its catalog record, and then its bytes.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Iterable
from dataclasses import dataclass

import xxhash

from ..blocks.entry import PARTIAL
from ..tiers.record import Record

FORMAT_VERSION = 1
TOP = f"strata-{FORMAT_VERSION}"  # Another version has another folder, so none can harm another's objects.
ID_BYTES = 16
# What lies in a root's folder.
ROOT = "root"
DATA = "data"
INDEX = "index"
VALUES = "values"
NAME = re.compile(rf"{TOP}/([0-9a-f]{{32}})/({ROOT}|{DATA}|{INDEX}|{VALUES})(?:/([0-9a-f]{{32}}))?")
HEADER_BYTES = 1024  # Enough for a value's header, and for most others.

_MAGIC = b"strata-e"
_LEAD = struct.Struct("<8sI")  # The magic, and the record's length.
_LISTED_PIECE = struct.Struct(f"<{ID_BYTES}sI")


def id_of(key: bytes) -> bytes:
    return key[:ID_BYTES]


def name_of(root_key: bytes, folder: str, key: bytes = b"") -> str:
    return f"{TOP}/{id_of(root_key).hex()}/{folder}/{id_of(key).hex()}".rstrip("/")


def data_beside(name: str, id: bytes) -> str:
    """The name of a data object under the same root as the object `name`."""
    return name_of(bytes.fromhex(name.split("/")[1]), DATA, id)


def header_of(record: Record) -> bytes:
    packed = record.pack()
    return _LEAD.pack(_MAGIC, len(packed)) + packed


@dataclass(frozen=True)
class ListedPiece:
    """In a blob's list of its pieces."""

    id: bytes
    size: int


def pack_pieces(pieces: Iterable[ListedPiece]) -> bytes:
    return b"".join(_LISTED_PIECE.pack(piece.id, piece.size) for piece in pieces)


@dataclass(frozen=True)
class Object:
    record: Record
    payload: memoryview

    @classmethod
    def parse(cls, name: str, data: memoryview, *, whole: bool = True) -> Object | None:
        """None if its header or its size is wrong, or its header has another name. The payload is not checked.

        Without `whole`, `data` may be only the object's beginning.
        """
        if len(data) < _LEAD.size:
            return None
        magic, length = _LEAD.unpack_from(data)
        if magic != _MAGIC:
            return None
        record = Record.unpack(bytes(data[_LEAD.size : _LEAD.size + length]))
        if not record or not name.removesuffix(f"/{ROOT}").endswith(id_of(record.key).hex()):
            return None
        payload = data[_LEAD.size + length :]
        if whole and len(payload) != record.size:
            return None
        is_a_list = f"/{VALUES}/" in name and record.flags & PARTIAL
        if is_a_list and record.size % _LISTED_PIECE.size:
            return None
        return cls(record, payload)

    @property
    def is_intact(self) -> bool:
        return xxhash.xxh3_128_digest(self.payload) == self.record.digest

    def pieces(self) -> list[ListedPiece]:
        """For an object in VALUES. A chunk has none, and nor has an empty blob."""
        if not self.record.flags & PARTIAL:
            return []
        return [ListedPiece(id, size) for id, size in _LISTED_PIECE.iter_unpack(self.payload)]


def is_intact(name: str, data: memoryview) -> bool:
    """Whether an object passes every check that needs nothing but itself."""
    found = Object.parse(name, data)
    return found is not None and found.is_intact
