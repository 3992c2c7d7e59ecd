"""One row of the catalog, and its bytes. docs/format.md describes the format."""

from __future__ import annotations

import functools
import struct
from typing import NamedTuple

import xxhash

PLACE = struct.Struct("<QI")  # Where one block is: its slot, and its checksum.
ROW_OVERHEAD_BYTES = 168  # What a row takes beside its strings of varying length.

# A packed row is a seal, these numbers, the lengths of six byte strings, those strings, and the description.
_SEAL_BYTES = 8
_NUMBERS = struct.Struct("<qBBHIqqq")
_LENGTHS = struct.Struct("<6I")
_STRINGS_AT = _NUMBERS.size + _LENGTHS.size


@functools.lru_cache
def _strings_of(lengths: bytes) -> struct.Struct:
    """A struct that cuts out all six strings in one call. Most rows have the same lengths."""
    return struct.Struct("".join(f"{length}s" for length in _LENGTHS.unpack(lengths)))


class Record(NamedTuple):
    """An entry as the catalog has it. `Entry` explains the fields that the two have in common.

    Each rewrite of a row gets a higher sequence number, which is how other processes find what changed.
    Kinds of entry that have no tokens keep other facts in `token_ids` and `media_hashes`: see docs/format.md.
    """

    sequence: int
    key: bytes
    parent: bytes  # Its key, or nothing for a root.
    kind: int
    position: int
    token_ids: bytes
    media_hashes: bytes
    digest: bytes
    size: int
    places: bytes  # A `PLACE` for each block.
    flags: int
    cohort: int
    parked_at: int
    used_at: int
    description: bytes = b""  # Since version 2. A row that has none is also one of version 1.

    @property
    def slots(self) -> list[int]:
        return [slot for slot, _ in PLACE.iter_unpack(self.places)]

    @property
    def row_bytes(self) -> int:
        return (
            ROW_OVERHEAD_BYTES + len(self.token_ids) + len(self.media_hashes) + len(self.places) + len(self.description)
        )

    def pack(self) -> bytes:
        """SQLite has no checksums, and one flipped bit in a token would match the wrong prompt. So rows are sealed."""
        strings = (self.key, self.parent, self.token_ids, self.media_hashes, self.digest, self.places)
        numbers = (
            self.sequence,
            self.kind,
            self.flags,
            self.cohort,
            self.position,
            self.size,
            self.parked_at,
            self.used_at,
        )
        body = _NUMBERS.pack(*numbers) + _LENGTHS.pack(*map(len, strings)) + b"".join(strings) + self.description
        return xxhash.xxh3_64_digest(body) + body

    @classmethod
    def unpack(cls, data: bytes) -> Record | None:
        """None if the row is damaged."""
        body = data[_SEAL_BYTES:]
        if len(body) < _STRINGS_AT or xxhash.xxh3_64_digest(body) != data[:_SEAL_BYTES]:
            return None
        sequence, kind, flags, cohort, position, size, parked_at, used_at = _NUMBERS.unpack_from(body)
        strings = _strings_of(body[_NUMBERS.size : _STRINGS_AT])
        if len(body) < _STRINGS_AT + strings.size:
            return None
        key, parent, token_ids, media_hashes, digest, places = strings.unpack_from(body, _STRINGS_AT)
        return cls(
            sequence,
            key,
            parent,
            kind,
            position,
            token_ids,
            media_hashes,
            digest,
            size,
            places,
            flags,
            cohort,
            parked_at,
            used_at,
            body[_STRINGS_AT + strings.size :],
        )
