"""The disk tier: a directory's catalog and slabs, and this process's copy of what they hold.

1. The catalog is read and written only inside `locked`, which is held briefly.
2. Slots are filled only under the write lock, taken first. A slot is reserved by nothing but that lock, so a
   killed writer leaves nothing to give back.
3. A slot is named only after its sync. It is overwritten only after the commit that freed it is in the change log,
   and only if no lease file names it after that. So a reader that publishes its lease and then reads the change log
   either keeps its slots, or learns that they are gone.
"""

from __future__ import annotations

import functools
import logging
import os
import secrets
import sqlite3
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from ..errors import ConfigError, StorageError
from . import directory as files
from . import history
from .catalog import BEFORE_ALL_ROWS, Catalog, Header, Record, Rows, is_damage, read_header
from .changes import ChangeLog, Changes
from .disk import Disk
from .forks import no_fork
from .lease_file import Leased, LeaseFile
from .locks import Locks
from .quota import Quota
from .slabs import Slabs, split

log = logging.getLogger("strata_tiers")

_ROWS_PER_STEP = 4096  # A load checks this often whether the cache was closed.


class Store:
    def __init__(self, path: Path, disk: Disk, *, block_bytes: int, quota_bytes: int, disk_io: str, timeout_s: float):
        """`block_bytes` and `quota_bytes` are for a new directory. An existing one has its own, in `header`.

        No file is touched before `open`. If that fails, `refresh` may be tried again and again.
        """
        self.path, self.disk, self._disk_io = path, disk, disk_io
        self.locks, self.changes = Locks(path, timeout_s), ChangeLog(path)
        self.header = Header(block_bytes, quota_bytes, epoch="")
        self.slabs = Slabs(path, block_bytes, disk_io)
        self.records: dict[bytes, Record] = {}
        self.row_bytes = 0
        self.counters: Counter[str] = Counter()
        self.lease_file: LeaseFile | None = None
        # Once it is, its block size is fixed, and no fault of the directory may stop an engine.
        self.is_in_use = False
        self.losses = 0  # How often damage, or another directory in its place, has taken entries away.
        self._keys: dict[int, bytes] = {}  # By sequence number.
        self._changed: list[bytes] = []
        self._broken_rows: list[int] = []
        self._catalog: Catalog | None = None
        self._inode = self._change_count = -1
        self._set_aside_bytes = 0
        self._patience_s = 0.0
        self._sqlite_is_stalled = False

    @property
    def quota(self) -> Quota:
        return Quota(self.header.quota_bytes, self.header.block_bytes, self._set_aside_bytes)

    @contextmanager
    def locked(self, *, wait: bool = True) -> Iterator[None]:
        """Take the catalog lock. SQLite's own locks get the rest of its timeout, until one has outlasted that."""
        self.locks.require_open()
        with self.locks.catalog.held(wait=wait) as left_s:
            self.locks.require_open()
            self._patience_s = 0 if self._sqlite_is_stalled else left_s
            yield

    def stamp(self) -> object:
        """A value that changes with the catalog's file, whoever changes it. It takes no lock."""
        try:
            status = os.stat(self.path / files.CATALOG)
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns

    def leased_by_others(self) -> Leased:
        return functools.reduce(Leased.plus, self.lease_file.others() if self.lease_file else (), Leased())

    def close(self) -> None:
        self.locks.is_closed = True
        with self.locks.catalog.threads:
            self._disconnect()
            self.slabs.close()
            if self.lease_file:
                if self.lease_file.exists:  # Else taking the lock would make a deleted directory anew.
                    with suppress(OSError), self.locks.catalog.held(wait=False):
                        if not self.lease_file.others():
                            self.changes.path.unlink()
                self.lease_file.close()

    # Opening.

    def open(self) -> Header:
        """Learn the directory's block size, and create its catalog if need be. This reads no row.

        It returns the catalog's header. The store's own `header` follows with the rows, in `preload` or `refresh`.
        """
        # Taking no lock is the usual way, so a process that holds the catalog lock does not delay this one's start.
        header = read_header(self.path / files.CATALOG) or self._read_header_under_lock()
        self.header = replace(self.header, block_bytes=header.block_bytes)
        self.slabs = Slabs(self.path, header.block_bytes, self._disk_io)
        return header

    def _read_header_under_lock(self) -> Header:
        with self.locked():
            for _ in range(2):  # The first try may set a damaged catalog aside.
                with self._guarded():
                    try:
                        return self._open_catalog().header()
                    finally:
                        self._disconnect()  # Its pages are not checked yet, so `_connect` must not find it.
        raise StorageError("the catalog was damaged")

    def preload(self) -> None:
        """Read the rows for the first time, holding the catalog lock only for a page of them at a time.

        Other processes commit meanwhile, so call `refresh` next, before using `records`. That is enough, because a row
        never changes under its sequence number. What is read here is all of one version of the catalog, less some
        rows that have been deleted or rewritten since.
        """
        with self.locked(), no_fork, self._guarded():
            catalog = self._connect()
            header = catalog.header()
        if self._catalog is None:  # It was damaged, and is set aside.
            return
        rows = self._read_in_pages(catalog, header.sequence)
        if rows is None:
            return
        self._start_afresh(header)
        self.header = header
        self.slabs.resize(header.slabs)
        for first in range(0, len(rows.intact), _ROWS_PER_STEP):
            self.locks.require_open()
            records = rows.intact[first : first + _ROWS_PER_STEP]
            rows.broken.extend(self._apply(header, (), records))
            self._changed += [record.key for record in records]
        self._note_broken(rows.broken)
        self._inode = catalog.inode

    def _read_in_pages(self, catalog: Catalog, up_to: int) -> Rows | None:
        """Returns None if the catalog turns out to be damaged, or another file has taken its place."""
        rows = Rows([], [])
        after = BEFORE_ALL_ROWS
        while True:
            with self.locked(), no_fork, self._guarded():
                if self._connect() is not catalog:
                    return None
                page = catalog.read_page(after, up_to)
            if self._catalog is None:
                return None
            if page is None:
                return rows
            page.unpack_into(rows)
            after = page.last_sequence

    # Reading the catalog.

    def take_changes(self) -> Collection[bytes]:
        """The keys whose records appeared, changed or went, other than by this process's own commits."""
        changed, self._changed = self._changed, []
        return dict.fromkeys(changed)  # In the catalog's order, which is also their order in memory.

    def forget_changes(self) -> None:
        """For a caller that is about to go through all of `records`."""
        self._changed = []

    def refresh(self) -> None:
        """Catch up with other processes. A damaged catalog is set aside."""
        with self._guarded():
            self._catch_up()
        if self._catalog is None:
            with self._guarded():
                self._catch_up()

    def policy_state(self) -> bytes | None:
        with self._guarded():
            return self._catalog.meta("policy") if self._catalog else None
        return None

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            is_busy = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY
            self._sqlite_is_stalled |= is_busy and self._patience_s > 0
            if not is_busy or self._change_count < 0:  # Connecting again checks every page.
                self._disconnect()
            if not is_damage(error):
                raise StorageError(f"the catalog failed: {error}") from error
            self._set_aside(error)
        except ConfigError as error:
            self._disconnect()
            if self.is_in_use:
                raise StorageError(str(error)) from error
            raise

    def _disconnect(self) -> None:
        if self._catalog:
            self._catalog.close()
        self._catalog, self._change_count = None, -1

    def _set_aside(self, error: sqlite3.Error) -> None:
        log.warning(
            "the catalog in %s is damaged (%s): set aside as %s; starting empty", self.path, error, files.SET_ASIDE
        )
        (self.path / files.CATALOG).replace(self.path / files.SET_ASIDE)
        (self.path / f"{files.CATALOG}-journal").unlink(missing_ok=True)
        self._delete_slabs()

    def _delete_slabs(self) -> None:
        self.slabs.close()
        for path in files.slab_files(self.path).values():
            self.disk.shrink(path, 0)

    def _connect(self) -> Catalog:
        path = self.path / files.CATALOG
        with suppress(FileNotFoundError):
            if self._catalog and path.stat().st_ino == self._catalog.inode:
                self._catalog.set_timeout(self._patience_s)
                return self._catalog
        catalog = self._open_catalog()
        catalog.header()
        catalog.check_structure()
        catalog.prepare_for_writing()
        set_aside = self.path / files.SET_ASIDE
        self._set_aside_bytes = set_aside.stat().st_size if set_aside.exists() else 0
        return catalog

    def _open_catalog(self) -> Catalog:
        """Make a new connection, and a new catalog if there is none."""
        path = self.path / files.CATALOG
        self._disconnect()
        files.make_private(self.path)
        if not path.exists():
            os.close(files.open_private(path))  # SQLite would let everyone read it. The journal inherits its mode.
        catalog = self._catalog = Catalog(path, timeout_s=self._patience_s)
        if catalog.is_empty():
            if files.slab_files(self.path):
                log.warning("the catalog in %s is missing: starting empty", self.path)
                self._delete_slabs()
            catalog.create(Header(self.header.block_bytes, self.header.quota_bytes, secrets.token_hex(8)), self.disk)
            self.disk.sync_directory(self.path)
            self.disk.sync_directory(self.path.parent)
        return catalog

    def _catch_up(self) -> None:
        catalog = self._connect()
        if self.lease_file and (catalog.inode != self._inode or not self.lease_file.exists):
            stale, self.lease_file = self.lease_file, None
            stale.close()
        if not self.lease_file:
            self.lease_file = LeaseFile(self.path)
            self.lease_file.others()  # Clears away what dead processes left.
        if (change_count := catalog.change_count()) == self._change_count:
            return
        header, known, self.counters = catalog.header(), self.header, history.unpack(catalog.meta("counters"))
        # Another file can be a copy with the same epoch, and a history of its own.
        if header.epoch != known.epoch or header.sequence < known.sequence or catalog.inode != self._inode:
            self._start_afresh(header)
            known = replace(header, sequence=0)
        if not (changes := Changes.parse(self.changes.read())).end_at(header):  # Its writer was killed, or is older.
            self.changes.write(header, [])
            changes = Changes()
        records, broken = catalog.records(after=known.sequence)
        gone = [record.key for record in records]
        if header.removals != known.removals:
            gone += self._deleted_since(known, changes, catalog)
        broken += self._apply(header, gone, records)
        self._note_broken(broken)
        self._changed += gone
        self._inode, self._change_count = catalog.inode, change_count

    def _start_afresh(self, header: Header) -> None:
        """Forget all rows, because the catalog is not the one that they came from."""
        if self.is_in_use and header.block_bytes != self.header.block_bytes:
            raise StorageError(f"its blocks are of {header.block_bytes} bytes: open the cache again to use it")
        self._changed += self.records
        self.losses += 1
        self.records = {}
        self._keys = {}
        self.row_bytes = 0
        self._broken_rows = []
        self.slabs = Slabs(self.path, header.block_bytes, self._disk_io)

    def _note_broken(self, rows: list[int]) -> None:
        """The next commit deletes these rows."""
        if rows:
            log.warning("%d damaged rows of the catalog in %s are dropped", len(rows), self.path)
        self._broken_rows += rows

    def _deleted_since(self, known: Header, changes: Changes, catalog: Catalog) -> list[bytes]:
        commits = changes.since(known)
        if commits is None or any(commit.deleted is None for commit in commits):
            return [self._keys[row] for row in self._keys.keys() - catalog.sequences()]
        rows = (row for commit in commits for first, end in commit.deleted or () for row in range(first, end))
        return [self._keys[row] for row in rows if row in self._keys]

    def _apply(self, header: Header, gone: Iterable[bytes], records: Iterable[Record]) -> list[int]:
        """Update the copy in memory. Returns the rows that claim what they cannot have."""
        for key in gone:
            if old := self.records.pop(key, None):
                del self._keys[old.sequence]
                self.row_bytes -= old.row_bytes
                self.slabs.free(old.slots)
        self.header = header
        self.slabs.resize(header.slabs)
        impossible = []
        for record in records:
            if record.key in self.records or not self.slabs.take(record.slots):
                impossible.append(record.sequence)
                continue
            self.records[record.key], self._keys[record.sequence] = record, record.key
            self.row_bytes += record.row_bytes
        return impossible

    # Changing the catalog.

    @property
    def has_broken_rows(self) -> bool:
        return bool(self._broken_rows)

    def commit(
        self,
        put: Sequence[Record] = (),
        remove: Collection[bytes] = (),
        *,
        header: Header | None = None,
        policy_state: bytes | None = None,
        counts: Counter[str] | None = None,
    ) -> None:
        """`counts` are added to the directory's counters."""
        header, counters = header or self.header, self.counters + (counts or Counter())
        meta = {"policy": policy_state, "counters": history.pack(counters) if counts else None}
        put = [record._replace(sequence=header.sequence + 1 + index) for index, record in enumerate(put)]
        header = replace(header, sequence=header.sequence + len(put), removals=header.removals + bool(remove))
        gone = [*remove, *(record.key for record in put)]
        rows = [self.records[key].sequence for key in gone if key in self.records]
        with self._guarded():
            if self._catalog is None:
                raise StorageError("the catalog is closed")
            self._catalog.commit(
                self.disk, header, rows + self._broken_rows, put, {name: value for name, value in meta.items() if value}
            )
            self._sqlite_is_stalled, self.counters = False, counters
            before, marks = self.header, self._marks(put, remove)
            self._broken_rows = self._apply(header, gone, put)
            if header.version != before.version:
                self.changes.append(before, header, rows, *marks)
            return
        raise StorageError("the catalog was damaged")

    def _marks(self, put: Sequence[Record], remove: Collection[bytes]) -> tuple[set[bytes], set[bytes]]:
        """The topmost entries that a commit removes or moves, and those on which it hangs new ones."""
        old = self.records
        gone = {*remove, *(new.key for new in put if new.key in old and old[new.key].places != new.places)}
        added = {new.key: new.parent for new in put if new.key not in old}
        return {key for key in gone if key in old and old[key].parent not in gone}, {*added.values()} - added.keys()

    def make_do_without_space(self) -> None:
        """On a full disk, the journal of the commit that frees space has to be in memory.

        A kill during such a commit damages the catalog, which empties the cache. So only upkeep does this.
        """
        if self._catalog and self.disk.free_bytes(self.path) < self.quota.catalog_bytes(self.row_bytes):
            with self._guarded():
                self._catalog.keep_journal_in_memory()

    def forget_set_aside(self) -> None:
        (self.path / files.SET_ASIDE).unlink(missing_ok=True)
        self._set_aside_bytes = 0

    def add_slab(self, blocks: int) -> None:
        slab = self.header.next_slab
        try:
            self.disk.create(files.slab_path(self.path, slab), blocks * self.header.block_bytes)
            files.give_to_owner(files.slab_path(self.path, slab))
            self.disk.sync_directory(self.path)
        except OSError:
            files.slab_path(self.path, slab).unlink(missing_ok=True)
            raise
        self.commit(header=replace(self.header, slabs=self.header.slabs | {slab: blocks}, next_slab=slab + 1))

    def cut_slabs(self, at_least: int) -> None:
        """Give the free slots at the end back to the file system."""
        if (sizes := self.slabs.used_sizes(at_least)) != self.header.slabs:
            self.commit(header=replace(self.header, slabs=sizes))
        self.remove_strays()

    def remove_strays(self) -> None:
        """Cut the files to what the catalog names. A crash in growing or shrinking leaves more."""
        for slab, path in files.slab_files(self.path).items():
            size = self.header.slabs.get(slab, 0) * self.header.block_bytes
            if not size or path.stat().st_size > size:
                try:
                    self.disk.shrink(path, size)
                except PermissionError:
                    log.warning("%s cannot shrink while another process has it open", path)

    def reconcile_slabs(self) -> None:
        """Forget the blocks that a truncated or deleted slab no longer has."""
        real = self.slabs.real_sizes()
        short = {slab: real[slab] for slab, blocks in self.header.slabs.items() if real[slab] < blocks}
        if short:
            lost = [
                key
                for key, record in self.records.items()
                if any(index >= short.get(slab, index + 1) for slab, index in map(split, record.slots))
            ]
            log.warning(
                "%d slabs in %s are truncated or missing: %d entries are lost", len(short), self.path, len(lost)
            )
            sizes = {slab: blocks for slab, blocks in (self.header.slabs | short).items() if blocks}
            self.commit(remove=lost, header=replace(self.header, slabs=sizes))
            self._changed += lost
            self.losses += 1
            self.remove_strays()
