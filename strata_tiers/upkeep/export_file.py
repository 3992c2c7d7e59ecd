"""The file that `export` writes and `import` reads. docs/format.md describes it byte by byte.

    header      a mark, the format's version, the source's block size and the manifest's length
    manifest    a catalog record for each entry, parents first
    payloads    the bytes of each entry that has any, in the same order

Each of these parts has a checksum. All records come first, so a reader knows what the file needs before it stores
anything, and neither side ever has to seek.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, NamedTuple

import xxhash

from ..blocks.descriptions import unpack_row_sizes
from ..blocks.keys import CHUNK, OPAQUE, ROOT, SIDE, STATE
from ..conversations.index import start_of
from ..errors import ConfigError, StorageError
from ..tiers.record import Record
from .bucket.sense import is_sound_chunk, is_sound_root
from .place import OnBytes, no_progress

FORMAT_VERSION = 1
_MARK = b"strata-export\r\n\x1a"  # Its last bytes show whether the file was transferred as text.
_HEADER = struct.Struct(f"<{len(_MARK)}sIIQ")  # Every version begins with this, and its checksum.
_RECORD_LENGTH = struct.Struct("<I")
_CHECKSUM_BYTES = 16
_MOST_MANIFEST_BYTES = 1 << 32  # That is a billion tokens.
_KINDS_OF_PARENT = {CHUNK: (ROOT, CHUNK), STATE: (CHUNK, STATE), SIDE: (CHUNK,), OPAQUE: (ROOT, OPAQUE)}

Buffer = bytes | memoryview


class FileEntry(NamedTuple):
    record: Record
    payload: Buffer


def _checksum(key: bytes, pieces: Iterable[Buffer]) -> bytes:
    """It covers an entry's key too, so that one entry's bytes cannot pass for another's."""
    checksum = xxhash.xxh3_128(key)
    for piece in pieces:
        checksum.update(piece)
    return checksum.digest()


class ExportWriter:
    def __init__(self, file: IO[bytes], block_bytes: int, records: Sequence[Record]) -> None:
        """It writes the manifest. Then call `write` for each record that has a size, in order."""
        self._file = file
        packed = [record.pack() for record in records]
        manifest = b"".join(_RECORD_LENGTH.pack(len(each)) + each for each in packed)
        self.write(b"", [_HEADER.pack(_MARK, FORMAT_VERSION, block_bytes, len(manifest))])
        self.write(b"", [manifest])

    def write(self, key: bytes, pieces: Sequence[Buffer]) -> None:
        self._file.writelines([*pieces, _checksum(key, pieces)])


class ExportReader:
    """Making one reads and checks the manifest. Any fault of the file raises an error that names it."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self._file = file
        self.name = name
        header = file.read(_HEADER.size)
        if not header or not _MARK.startswith(header[: len(_MARK)]):
            what = "it does not begin as one" if header else "it is empty"
            raise ConfigError(f"{name} is not a file from `strata-tiers export`: {what}")
        self._check(b"", header, "its header")
        _, version, self.block_bytes, manifest_bytes = _HEADER.unpack(header)
        if version > FORMAT_VERSION:
            raise ConfigError(
                f"{name} has format version {version}, and this release reads up to {FORMAT_VERSION}: "
                "upgrade strata_tiers"
            )
        if manifest_bytes > _MOST_MANIFEST_BYTES:
            raise StorageError(f"{name} is damaged: its header makes no sense")
        manifest = file.read(manifest_bytes)
        self._check(b"", manifest, "its list of contents")
        self.records = self._unpack(manifest)
        self.payload_bytes = sum(record.size for record in self.records)

    def _check(self, key: bytes, data: Buffer, what: str) -> None:
        """Compare what was just read with the checksum after it. If that read was short, this one is too."""
        checksum = self._file.read(_CHECKSUM_BYTES)
        if len(checksum) < _CHECKSUM_BYTES:
            raise StorageError(f"{self.name} is cut short: it ends within {what}")
        if checksum != _checksum(key, [data]):
            raise StorageError(f"{self.name} is damaged: {what} fails its checksum")

    def _unpack(self, manifest: bytes) -> list[Record]:
        records: dict[bytes, Record] = {}
        root_of: dict[bytes, Record] = {}
        offset = 0
        while offset < len(manifest):
            start = offset + _RECORD_LENGTH.size
            offset = start + int.from_bytes(manifest[offset:start], "little")
            record = Record.unpack(manifest[start:offset])
            if not record or record.key in records or not _makes_sense(record, records, root_of):
                raise StorageError(f"{self.name} is damaged: entry {len(records) + 1} of its contents makes no sense")
            records[record.key] = record
            root_of[record.key] = root_of.get(record.parent, record)
        return list(records.values())

    def entries(self, progress: OnBytes = no_progress) -> Iterator[FileEntry]:
        """Each entry, once it has passed its checksum. A payload is valid until the next entry is asked for."""
        buffer = memoryview(bytearray(max((record.size for record in self.records), default=0)))
        for number, record in enumerate(self.records, 1):
            payload = buffer[: record.size]
            if record.size:
                self._file.readinto(payload)  # type: ignore[attr-defined]
                self._check(record.key, payload, f"entry {number:,} of {len(self.records):,}")
                progress(record.size)
            yield FileEntry(record, payload)
        if self._file.read(1):
            raise StorageError(f"{self.name} is damaged: it goes on past its end")

    def verify(self, progress: OnBytes, spool: IO[bytes] | None = None) -> None:
        """Read all payloads once, and go back to the first. A pipe cannot go back, and needs a `spool` to copy to."""
        start = 0 if spool else self._file.tell()
        for record, payload in self.entries(progress):
            if spool and record.size:
                spool.writelines([payload, _checksum(record.key, [payload])])
        self._file = spool or self._file
        self._file.seek(start)


def _makes_sense(record: Record, earlier: dict[bytes, Record], root_of: dict[bytes, Record]) -> bool:
    """A checksum shows only that a record is as its writer made it, and that writer may have been faulty."""
    if not record.parent:
        return not record.size and is_sound_root(record)
    parent = earlier.get(record.parent)
    if not parent or parent.kind not in _KINDS_OF_PARENT.get(record.kind, ()) or record.size < 0:
        return False
    if record.kind == CHUNK:
        row_sizes = unpack_row_sizes(root_of[parent.key].description)
        expected_size = sum(part.size(record.position - parent.position) for part in row_sizes)
        return is_sound_chunk(record, parent.position) and (not row_sizes or record.size == expected_size)
    if record.kind == STATE and parent.kind == CHUNK:
        return start_of(parent) < record.position <= parent.position
    return True
