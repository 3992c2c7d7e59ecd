"""The names of a bucket's objects, and an entry as an object. Part of the bucket's format."""

from __future__ import annotations

import re
import struct
from typing import NamedTuple

import xxhash

from ..tiers.catalog import Record

FORMAT_VERSION = 1
TOP = f"strata-{FORMAT_VERSION}"  # Another version has another folder, so none can harm another's objects.
ID_BYTES = 16
ROOT, DATA, INDEX, VALUES = "root", "data", "index", "values"
NAME = re.compile(rf"{TOP}/([0-9a-f]{{32}})/({ROOT}|{DATA}|{INDEX}|{VALUES})(?:/([0-9a-f]{{32}}))?")
HEADER_BYTES = 1024  # Enough for a value's header, and for most others.
PIECE = struct.Struct(f"<{ID_BYTES}sI")  # In the list of a value's pieces: an id and a size.

_MAGIC = b"strata-e"
_LEAD = struct.Struct("<8sI")  # The magic, and the record's length.


def id_of(key: bytes) -> bytes:
    return key[:ID_BYTES]


def name_of(root: bytes, folder: str, key: bytes = b"") -> str:
    return f"{TOP}/{id_of(root).hex()}/{folder}/{id_of(key).hex()}".rstrip("/")


def header_of(record: Record) -> bytes:
    packed = record.pack()
    return _LEAD.pack(_MAGIC, len(packed)) + packed


class Object(NamedTuple):
    record: Record
    payload: memoryview

    @property
    def is_intact(self) -> bool:
        return xxhash.xxh3_128_digest(self.payload) == self.record.digest

    @classmethod
    def parse(cls, name: str, data: memoryview, *, whole: bool = True) -> Object | None:
        """None if its header or its size is wrong, or it has another name. The payload is not checked."""
        if len(data) < _LEAD.size:
            return None
        magic, length = _LEAD.unpack_from(data)
        record = Record.unpack(bytes(data[_LEAD.size : _LEAD.size + length])) if magic == _MAGIC else None
        payload = data[_LEAD.size + length :]
        if not record or not name.removesuffix(f"/{ROOT}").endswith(id_of(record.key).hex()):
            return None
        return cls(record, payload) if len(payload) == record.size or not whole else None
