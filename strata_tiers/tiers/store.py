"""The disk tier: a directory's catalog and slabs, and this process's copy of what they hold.

1. The catalog is read and written only inside `locked`, which is held briefly.
2. Slots are filled only under the write lock, taken first. A slot is reserved by nothing but that lock, so a
   killed writer leaves nothing to give back.
3. A slot is named only after its sync. It is overwritten only after the commit that freed it is in the change log,
   and only if no lease file names it after that. So a reader that publishes its lease and then reads the change log
   either keeps its slots, or learns that they are gone.
"""

from __future__ import annotations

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
from .catalog import BEFORE_ALL_ROWS, Catalog, CatalogRows, Header, is_damage, read_header
from .changes import ChangeLog, Changes, keys_touched
from .disk import Disk
from .forks import no_fork
from .lease_file import Leased, LeaseFile
from .locks import Locks
from .quota import Quota
from .record import Record
from .slabs import Slabs, split

log = logging.getLogger("strata_tiers")

_UNKNOWN = -1
_ROWS_PER_STEP = 4096  # A load checks this often whether the cache was closed.


class Store:
    def __init__(self, path: Path, disk: Disk, *, block_bytes: int, quota_bytes: int, disk_io: str, timeout_s: float):
        """`block_bytes` and `quota_bytes` are for a new directory. An existing one has its own, in `header`.

        No file is touched before `open`. If that fails, `refresh` may be tried again and again.
        """
        self.path = path
        self.disk = disk
        self._disk_io = disk_io
        self.locks = Locks(path, timeout_s)
        self.changes = ChangeLog(path)
        self.lease_file: LeaseFile | None = None
        # Set once an engine relies on the block size. From then on, no fault of the directory may stop that engine.
        self.is_in_use = False

        # This process's copy of the catalog.
        self.header = Header(block_bytes, quota_bytes, epoch="")
        self.records: dict[bytes, Record] = {}
        self.slabs = Slabs(path, block_bytes, disk_io)
        self.row_bytes = 0
        self.counters: Counter[str] = Counter()
        self.user_pins: bytes | None = None  # As blocks/user_pins.py has packed them.
        self.losses = 0  # How often damage, or another directory in its place, has taken entries away.
        self._keys: dict[int, bytes] = {}  # By sequence number.
        self._changed: list[bytes] = []  # For `take_changes`.
        self._broken_rows: list[int] = []
        self._inode = _UNKNOWN  # Of the file that the copy came from.

        # The connection.
        self._catalog: Catalog | None = None
        self._change_count = _UNKNOWN  # The connection's, when the copy was last up to date.
        self._set_aside_bytes = 0  # Of a damaged catalog that is kept for inspection. They count towards the quota.
        self._patience_s = 0.0  # For SQLite's own locks.
        self._sqlite_is_stalled = False

    @property
    def quota(self) -> Quota:
        return Quota(self.header.quota_bytes, self.header.block_bytes, self._set_aside_bytes)

    @contextmanager
    def locked(self, *, wait: bool = True) -> Iterator[None]:
        """Hold the catalog lock.

        A reader such as `ls` takes only SQLite's own locks. Those get what is left of the timeout. Once one has
        outlasted that, they are not waited for again until a commit succeeds.
        """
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
        leased = Leased()
        if self.lease_file:
            for theirs in self.lease_file.others():
                leased = leased.plus(theirs)
        return leased

    def close(self) -> None:
        self.locks.is_closed = True
        with self.locks.catalog.threads:
            self._disconnect()
            self.slabs.close()
            if self.lease_file:
                self._remove_change_log_if_last(self.lease_file)
                self.lease_file.close()

    def _remove_change_log_if_last(self, lease_file: LeaseFile) -> None:
        if not lease_file.exists:  # The directory was deleted, and taking the lock would make it anew.
            return
        with suppress(OSError), self.locks.catalog.held(wait=False):
            if not lease_file.others():
                self.changes.path.unlink()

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

    def _read_in_pages(self, catalog: Catalog, up_to: int) -> CatalogRows | None:
        """Returns None if the catalog turns out to be damaged, or another file has taken its place."""
        rows = CatalogRows([], [])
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

    # Reading the catalog. From here on, every method needs the catalog lock.

    def take_changes(self) -> Collection[bytes]:
        """The keys whose records appeared, changed or went, other than by this process's own commits."""
        changed = self._changed
        self._changed = []
        return dict.fromkeys(changed)  # In the catalog's order, which is also their order in memory.

    def forget_changes(self) -> None:
        """For a caller that is about to go through all of `records`."""
        self._changed = []

    def refresh(self) -> None:
        """Catch up with other processes. A damaged catalog is set aside."""
        with self._guarded():
            self._catch_up()
        if self._catalog is None:  # It was set aside, so this makes a new one.
            with self._guarded():
                self._catch_up()

    def policy_state(self) -> bytes | None:
        with self._guarded():
            return self._catalog.meta("policy") if self._catalog else None
        return None

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """Turn SQLite's errors into StorageError, except for damage.

        Damage raises nothing. The catalog is set aside, the rest of the block is skipped, and `_catalog` is None.
        """
        try:
            yield
        except sqlite3.Error as error:
            is_busy = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY
            if is_busy and self._patience_s > 0:
                self._sqlite_is_stalled = True
            # Connecting again checks every page, so a connection that has worked is kept through a mere wait.
            if not is_busy or self._change_count == _UNKNOWN:
                self._disconnect()
            if not is_damage(error):
                raise StorageError(f"the catalog failed: {error}") from error
            self._set_aside(error)
        except ConfigError as error:  # Such as a newer format.
            self._disconnect()
            if self.is_in_use:
                raise StorageError(str(error)) from error
            raise

    def _disconnect(self) -> None:
        if self._catalog:
            self._catalog.close()
        self._catalog = None
        self._change_count = _UNKNOWN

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
        """The connection that there is, unless another file has taken its place. A new one is checked first."""
        path = self.path / files.CATALOG
        with suppress(FileNotFoundError):
            if self._catalog and path.stat().st_ino == self._catalog.inode:
                self._catalog.set_timeout(self._patience_s)
                return self._catalog
        catalog = self._open_catalog()
        catalog.header()  # Refuses a newer format before anything is written.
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
        self._renew_lease_file(catalog)
        change_count = catalog.change_count()
        if change_count == self._change_count:
            return
        header = catalog.header()
        self.counters = history.unpack(catalog.meta("counters"))
        self.user_pins = catalog.meta("pins")
        known = self.header
        # Another file can be a copy with the same epoch, and a history of its own.
        if header.epoch != known.epoch or header.sequence < known.sequence or catalog.inode != self._inode:
            self._start_afresh(header)
            known = replace(header, sequence=0)
        changes = Changes.parse(self.changes.read())
        if not changes.end_at(header):  # The last writer was killed before it logged, or is of an older release.
            self.changes.write(header, [])
            changes = Changes()
        new = catalog.records(after=known.sequence)
        outdated = [record.key for record in new.intact]
        if header.removals != known.removals:
            outdated += self._deleted_since(known, changes, catalog)
        impossible = self._apply(header, outdated, new.intact)
        self._note_broken(new.broken + impossible)
        self._changed += outdated
        self._inode = catalog.inode
        self._change_count = change_count

    def _renew_lease_file(self, catalog: Catalog) -> None:
        """Other processes would not see a lease file in a directory that was deleted or swapped."""
        stale = self.lease_file
        if stale and (catalog.inode != self._inode or not stale.exists):
            self.lease_file = None
            stale.close()
        if not self.lease_file:
            self.lease_file = LeaseFile(self.path)
            self.lease_file.others()  # Clears away what dead processes left.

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
        """The keys of the rows that have gone. If the change log has a gap, it takes a scan of the catalog."""
        commits = changes.since(known)
        if commits is None or any(commit.deleted is None for commit in commits):
            return [self._keys[row] for row in self._keys.keys() - catalog.sequences()]
        rows: list[int] = []
        for commit in commits:
            for first, end in commit.deleted or ():
                rows += range(first, end)
        return [self._keys[row] for row in rows if row in self._keys]

    def _apply(self, header: Header, gone: Iterable[bytes], records: Iterable[Record]) -> list[int]:
        """Update the copy in memory. Returns the rows that claim a key or a slot that is taken, or does not exist."""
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
            self.records[record.key] = record
            self._keys[record.sequence] = record.key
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
        user_pins: bytes | None = None,
    ) -> None:
        """Write these rows, delete those of these keys, and tell other processes through the change log.

        `header` is given to change the slabs or the quota. `counts` are added to the directory's counters.
        """
        header = header or self.header
        put = [record._replace(sequence=header.sequence + 1 + index) for index, record in enumerate(put)]
        # New pins count as a removal of nothing, because other processes watch only the catalog's version.
        removals = header.removals + 1 if remove or user_pins else header.removals
        header = replace(header, sequence=header.sequence + len(put), removals=removals)
        counters = self.counters + (counts or Counter())
        meta = {}
        if policy_state:
            meta["policy"] = policy_state
        if counts:
            meta["counters"] = history.pack(counters, latest=counts)
            counters = history.unpack(meta["counters"])  # Without those that are no longer kept.
        if user_pins:
            meta["pins"] = user_pins
        outdated = [*remove, *(record.key for record in put)]  # A row is rewritten by deleting it and adding another.
        outdated_rows = [self.records[key].sequence for key in outdated if key in self.records]
        with self._guarded():
            if self._catalog is None:
                raise StorageError("the catalog is closed")
            self._catalog.commit(self.disk, header, outdated_rows + self._broken_rows, put, meta)
            self._sqlite_is_stalled = False
            self.counters = counters
            self.user_pins = user_pins or self.user_pins
            before = self.header
            touched = keys_touched(self.records, put, remove)
            self._broken_rows = self._apply(header, outdated, put)
            if header.version != before.version:
                self.changes.append(before, header, outdated_rows, touched)
            return
        raise StorageError("the catalog was damaged")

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

    # The slab files. These need the write lock too.

    def add_slab(self, blocks: int) -> None:
        slab = self.header.next_slab
        path = files.slab_path(self.path, slab)
        try:
            self.disk.create(path, blocks * self.header.block_bytes)
            files.give_to_owner(path)
            self.disk.sync_directory(self.path)
        except OSError:
            path.unlink(missing_ok=True)
            raise
        self.commit(header=replace(self.header, slabs=self.header.slabs | {slab: blocks}, next_slab=slab + 1))

    def cut_slabs(self, at_least: int) -> None:
        """Give the free slots at the end back to the file system."""
        sizes = self.slabs.used_sizes(at_least)
        if sizes != self.header.slabs:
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
        if not short:
            return

        def is_cut_off(slot: int) -> bool:
            slab, index = split(slot)
            return slab in short and index >= short[slab]

        lost = [key for key, record in self.records.items() if any(map(is_cut_off, record.slots))]
        log.warning("%d slabs in %s are truncated or missing: %d entries are lost", len(short), self.path, len(lost))
        sizes = {slab: blocks for slab, blocks in (self.header.slabs | short).items() if blocks}
        self.commit(remove=lost, header=replace(self.header, slabs=sizes))
        self._changed += lost
        self.losses += 1
        self.remove_strays()
