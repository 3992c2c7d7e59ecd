"""The SQLite catalog: which entries exist, and where their blocks are. docs/format.md describes the format.

It has two tables. `entries` has a packed `Record` for each entry. `meta` has the format's version, the `Header`, the
directory's counters and pins, and the eviction policy's state. Only store.py knows of other processes.
"""

from __future__ import annotations

import binascii
import json
import os
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import xxhash

from ..errors import ConfigError
from .disk import Disk
from .record import Record

FORMAT_VERSION = 2

_SCHEMA = (
    "CREATE TABLE meta (name TEXT PRIMARY KEY, value BLOB, seal INTEGER)",
    "CREATE TABLE entries (sequence INTEGER PRIMARY KEY, record BLOB)",
)
_QUICK_CHECK = "PRAGMA quick_check(1)"
_READ_PAGE = (
    "SELECT group_concat(sequence || ' ' || hex(record)), max(sequence) FROM"
    " (SELECT * FROM entries WHERE sequence > ? AND sequence <= ? ORDER BY sequence LIMIT ?)"
)
BEFORE_ALL_ROWS = -(1 << 63)  # Damage can give a row any number, also a negative one.
_LARGEST_SEQUENCE = (1 << 63) - 1
# sqlite3 gives up the GIL for each row, and winning it back from a busy thread takes 5 ms. So rows go in bulk.
_ROWS_PER_WRITE = 400
_ROWS_PER_READ = 2048
_READER_TIMEOUT_S = 5.0
_GLANCE_S = 0.1  # How long `read_header` waits for a commit to end.
_PRIMARY_CODE = 0xFF  # The rest of an SQLite error code only refines this part.
# The errors that say something of the machine or of the moment, and nothing of the file.
_CIRCUMSTANCES = {
    sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_PERM, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_PROTOCOL, sqlite3.SQLITE_INTERRUPT,
    sqlite3.SQLITE_NOMEM, sqlite3.SQLITE_MISUSE, sqlite3.SQLITE_NOLFS, sqlite3.SQLITE_AUTH, sqlite3.SQLITE_ABORT,
}  # fmt: skip


class DamagedCatalog(sqlite3.DatabaseError):
    pass


def is_damage(error: sqlite3.Error) -> bool:
    """Whether the file itself is bad, as against a full or failing disk, which may recover."""
    if isinstance(error, DamagedCatalog):
        return True
    # Garbage can provoke nearly any code, so it is the harmless codes that are listed.
    code = getattr(error, "sqlite_errorcode", None)
    return code is not None and (code & _PRIMARY_CODE) not in _CIRCUMSTANCES


def uri_of(path: PurePath) -> str:
    """SQLite refuses a host in a URI, so a Windows share goes in its path."""
    uri = path.as_uri()
    return uri if uri.startswith("file:///") else uri.replace("file://", "file:////", 1)


class CatalogRows(NamedTuple):
    intact: list[Record]
    broken: list[int]  # The sequence numbers of the rows that fail their seal.


class RowPage(NamedTuple):
    """Some rows as SQLite gave them. Unpacking takes longer than reading, and needs no lock."""

    text: bytes  # For each row its sequence number, a space and its record in hex. Commas separate the rows.
    last_sequence: int

    def unpack_into(self, rows: CatalogRows) -> None:
        for row in self.text.split(b","):
            sequence, _, data = row.partition(b" ")
            record = Record.unpack(binascii.unhexlify(data))
            if record and record.sequence == int(sequence):
                rows.intact.append(record)
            else:
                rows.broken.append(int(sequence))


def _seal(data: bytes) -> int:
    return xxhash.xxh3_64_intdigest(data) >> 1  # SQLite's integers are signed.


@dataclass(frozen=True)
class Header:
    """What the catalog says of the directory as a whole. Every commit rewrites it."""

    block_bytes: int
    quota_bytes: int
    epoch: str  # Random. It changes when the catalog starts afresh.
    slabs: dict[int, int] = field(default_factory=dict)  # The blocks of each slab, by its number.
    next_slab: int = 1
    sequence: int = 0  # The highest number that a row has been given.
    removals: int = 0  # How many commits have removed an entry, or changed the pins.

    @property
    def version(self) -> int:
        """It grows with each commit that changes a row."""
        return self.sequence + self.removals


def page_bytes(block_bytes: int) -> int:
    """The size of SQLite's pages. Small blocks go with small quotas, of which an empty catalog must take little."""
    return 4096 if block_bytes >= 1 << 20 else 1024


class Catalog:
    """One connection. Its methods raise `sqlite3.Error`, and `is_damage` tells whether the file is to blame."""

    def __init__(self, path: Path, *, read_only: bool = False, timeout_s: float = _READER_TIMEOUT_S) -> None:
        mode = "ro" if read_only else "rw"
        uri = f"{uri_of(path.absolute())}?mode={mode}"
        try:
            self._db = sqlite3.connect(
                uri, uri=True, isolation_level=None, check_same_thread=False, timeout=timeout_s, cached_statements=16
            )
        except (sqlite3.Error, MemoryError) as error:  # Nothing has been read yet, so this says nothing of the file.
            raise sqlite3.OperationalError(f"cannot open it: {error!r}") from error
        self._db.text_factory = bytes
        self._path = path
        self.inode = path.stat().st_ino

    def close(self) -> None:
        self._db.close()

    def set_timeout(self, seconds: float) -> None:
        """How long to wait for one of SQLite's own locks, which `ls` or a stranger may have."""
        self._run(f"PRAGMA busy_timeout={int(seconds * 1000)}")

    def move_to_memory(self) -> None:
        """Go on with a copy. No engine can commit while the file is being read, and copying is quicker than parsing."""
        with closing(self._db) as file:
            self._run("BEGIN")
            self.is_empty()  # Takes the lock within the timeout. The backup would wait for it for ever.
            self._db = sqlite3.connect(":memory:", isolation_level=None)
            self._db.text_factory = bytes
            file.backup(self._db)

    def _run(self, statement: str, *values: Any) -> list[Any]:
        try:
            return self._db.execute(statement, values).fetchall()
        except UnicodeDecodeError as error:  # What garbage in the schema raises.
            raise DamagedCatalog(repr(error)) from error
        except MemoryError as error:  # Garbage in a length raises this too, but only the check can tell.
            if statement != _QUICK_CHECK:
                self._require_sound_pages()
            raise sqlite3.OperationalError("out of memory") from error

    def _require_sound_pages(self) -> None:
        verdict = self._run(_QUICK_CHECK)
        if verdict != [(b"ok",)]:
            raise DamagedCatalog(f"quick_check says {verdict[0][0][:80]!r}")

    def prepare_for_writing(self) -> None:
        # A rollback journal, not WAL: it needs no shared memory, works on network file systems, and leaves no
        # old rows behind. WAL is also reported to corrupt under concurrent checkpoints up to SQLite 3.51.2.
        for pragma in ("journal_mode=TRUNCATE", "synchronous=FULL", "fullfsync=ON", "secure_delete=ON"):
            self._run(f"PRAGMA {pragma}")

    def keep_journal_in_memory(self) -> None:
        self._run("PRAGMA journal_mode=MEMORY")

    def is_empty(self) -> bool:
        return not self._run("SELECT 1 FROM sqlite_master")

    def create(self, header: Header, disk: Disk) -> None:
        self._run(f"PRAGMA page_size={page_bytes(header.block_bytes)}")
        self._run("PRAGMA auto_vacuum=FULL")
        self.prepare_for_writing()
        with self._transaction(disk):
            for statement in _SCHEMA:
                self._run(statement)
            self._put_meta("version", str(FORMAT_VERSION).encode())
            self._put_meta("header", json.dumps(vars(header)).encode())

    def check_structure(self) -> None:
        """This reads every page."""
        self._require_sound_pages()
        try:
            self._run("DELETE FROM meta WHERE 0")  # It changes nothing, but shows whether SQLite would write.
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_READONLY and os.access(self._path, os.W_OK):
                raise DamagedCatalog("its file header forbids writing") from error
            raise

    def change_count(self) -> int:
        """A number that moves when another connection commits."""
        return self._run("PRAGMA data_version")[0][0]

    def meta(self, name: str) -> bytes | None:
        """None if it is missing or damaged."""
        for value, seal in self._run("SELECT value, seal FROM meta WHERE name = ?", name):
            if isinstance(value, bytes) and seal == _seal(name.encode() + value):
                return value
        return None

    def _put_meta(self, name: str, value: bytes) -> None:
        self._run("INSERT OR REPLACE INTO meta VALUES (?, ?, ?)", name, value, _seal(name.encode() + value))

    def header(self) -> Header:
        """Raises ConfigError for a newer format."""
        version = self.meta("version")
        header = self.meta("header")
        if version and version.isdigit() and int(version) > FORMAT_VERSION:
            raise ConfigError(
                f"the cache directory has format version {int(version)}, and this release reads up to "
                f"{FORMAT_VERSION}: upgrade strata_tiers, or choose another directory"
            )
        if version is None or header is None:
            raise DamagedCatalog("its header fails its checksum")
        values = json.loads(header)
        values["slabs"] = {int(slab): blocks for slab, blocks in values["slabs"].items()}  # JSON's keys are text.
        return Header(**values)

    def records(self, after: int = 0) -> CatalogRows:
        """All rows past a sequence number."""
        rows = CatalogRows([], [])
        after = after or BEFORE_ALL_ROWS
        while page := self.read_page(after):
            page.unpack_into(rows)
            after = page.last_sequence
        return rows

    def read_page(self, after: int, up_to: int = _LARGEST_SEQUENCE) -> RowPage | None:
        """The next few thousand rows past a sequence number, or None if there are no more."""
        ((text, last),) = self._run(_READ_PAGE, after, up_to, _ROWS_PER_READ)
        if last is None:
            return None
        if last <= after:
            raise DamagedCatalog("its rows are out of order")
        return RowPage(text, last)

    def sequences(self) -> set[int]:
        """The numbers of all rows."""
        ((numbers,),) = self._run("SELECT group_concat(sequence) FROM entries")
        return set(map(int, numbers.split(b","))) if numbers else set()

    def commit(
        self, disk: Disk, header: Header, delete: Sequence[int], insert: Sequence[Record], meta: Mapping[str, bytes]
    ) -> None:
        """Delete rows by their sequence numbers, insert others, and rewrite the header, in one durable step."""
        with self._transaction(disk):
            # This is the whole migration from version 1, whose engines would take a row with a description for damage.
            if any(row.description for row in insert) and self.meta("version") == b"1":
                self._put_meta("version", b"2")
            for first in range(0, len(delete), _ROWS_PER_WRITE):
                sequences = delete[first : first + _ROWS_PER_WRITE]
                placeholders = ",".join(["?"] * len(sequences))
                self._run(f"DELETE FROM entries WHERE sequence IN ({placeholders})", *sequences)
            for first in range(0, len(insert), _ROWS_PER_WRITE):
                rows = [(row.sequence, row.pack()) for row in insert[first : first + _ROWS_PER_WRITE]]
                placeholders = ",".join(["(?,?)"] * len(rows))
                self._run(f"INSERT INTO entries VALUES {placeholders}", *chain(*rows))
            self._put_meta("header", json.dumps(vars(header)).encode())
            for name, value in meta.items():
                self._put_meta(name, value)

    @contextmanager
    def _transaction(self, disk: Disk) -> Iterator[None]:
        self._run("BEGIN IMMEDIATE")
        try:
            yield
            disk.commit(self._db)
        finally:
            if self._db.in_transaction:
                self._run("ROLLBACK")


def read_header(path: Path) -> Header | None:
    """The header, if it can be read at once, without changing a file. Raises ConfigError for a newer format."""
    try:
        with closing(Catalog(path, read_only=True, timeout_s=_GLANCE_S)) as catalog:
            return catalog.header()
    except (sqlite3.Error, OSError):
        return None


class Contents(NamedTuple):
    """All of a catalog. `version` is that of its format."""

    header: Header
    records: list[Record]
    broken_rows: int
    version: int
    counters: bytes | None
    user_pins: bytes | None


def read_snapshot(path: Path) -> Contents:
    """Read a whole catalog, for upkeep's reports. It changes no file."""

    def read(catalog: Catalog) -> Contents:
        with closing(catalog):
            catalog.move_to_memory()
            header = catalog.header()
            rows = catalog.records()
            version = int(catalog.meta("version") or 0)
            return Contents(
                header, rows.intact, len(rows.broken), version, catalog.meta("counters"), catalog.meta("pins")
            )

    try:
        return read(Catalog(path, read_only=True))
    except sqlite3.Error as error:
        if is_damage(error):
            raise
    # A killed writer left a journal, and rolling it back is a write. So that happens in a copy.
    with tempfile.TemporaryDirectory() as scratch:
        for source in path.parent.glob(path.name + "*"):
            shutil.copy(source, scratch)
        return read(Catalog(Path(scratch, path.name)))
