"""The disk tier: a directory's catalog and slabs, and this process's copy of what they hold.

1. The catalog is read and written only under `catalog_lock`, which is held briefly.
2. Slots are filled only under `write_lock`, taken first. A slot is reserved by nothing but that lock, so a
   killed writer leaves nothing to give back.
3. A slot is overwritten only after the commit that freed it, and named only after its sync.
"""

from __future__ import annotations

import logging
import secrets
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from ..errors import ConfigError, StorageError
from . import directory as files
from .catalog import Catalog, Header, Record, is_damage
from .disk import Disk
from .quota import Quota
from .slabs import Slabs, split

log = logging.getLogger("strata_tiers")


class Store:
    def __init__(self, path: Path, disk: Disk, *, block_bytes: int, quota_bytes: int, disk_io: str, timeout_s: float):
        """`block_bytes` and `quota_bytes` are for a new directory. An existing one has its own, in `header`."""
        files.check_usable(path)
        files.make_private(path)
        self.path, self.disk, self._disk_io = path, disk, disk_io
        self.catalog_lock = files.Lock(path / "strata-catalog.lock", timeout_s)
        self.write_lock = files.Lock(path / "strata-write.lock", timeout_s)
        self.header = Header(block_bytes, quota_bytes, epoch="")
        self.slabs = Slabs(path, block_bytes, disk_io)
        self.records: dict[bytes, Record] = {}
        self.row_bytes = 0
        self.losses = 0  # How often damage has taken entries away.
        self._changed: list[bytes] = []
        self._broken_rows: list[int] = []
        self._catalog: Catalog | None = None
        self._change_count = -1
        self._set_aside_bytes = 0
        with self.catalog_lock.held():
            self.refresh()
            self.holds = files.HoldsFile(path)
            self.holds.others()

    @property
    def quota(self) -> Quota:
        return Quota(self.header.quota_bytes, self.header.block_bytes, self._set_aside_bytes)

    def close(self) -> None:
        self.holds.close()
        self.slabs.close()
        with suppress(OSError), self.catalog_lock.held():  # A commit that hangs keeps its connection.
            self._disconnect()

    # Reading the catalog.

    def take_changes(self) -> Collection[bytes]:
        """The keys whose records appeared, changed or went, other than by this process's own commits."""
        changed, self._changed = self._changed, []
        return dict.fromkeys(changed)  # In the catalog's order, which is also their order in memory.

    def refresh(self) -> None:
        """Catch up with other processes. A damaged catalog is set aside."""
        with self._guarded():
            self._catch_up()
        if self._catalog is None:
            with self._guarded():
                self._catch_up()

    def learnt(self) -> bytes | None:
        with self._guarded():
            return self._catalog.meta("policy") if self._catalog else None
        return None

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            self._disconnect()
            if not is_damage(error):
                raise StorageError(f"the catalog failed: {error}") from error
            self._set_aside(error)
        except ConfigError as error:
            self._disconnect()
            if self.header.epoch:  # The directory changed under a running engine, which must go on without it.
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
                return self._catalog
        self._disconnect()
        files.make_private(self.path)
        catalog = self._catalog = Catalog(path)
        if catalog.is_empty():
            if files.slab_files(self.path):
                log.warning("the catalog in %s is missing: starting empty", self.path)
                self._delete_slabs()
            catalog.create(Header(self.header.block_bytes, self.header.quota_bytes, secrets.token_hex(8)), self.disk)
            self.disk.sync_directory(self.path)
            self.disk.sync_directory(self.path.parent)
        catalog.header()
        catalog.check_structure()
        catalog.prepare_for_writing()
        set_aside = self.path / files.SET_ASIDE
        self._set_aside_bytes = set_aside.stat().st_size if set_aside.exists() else 0
        return catalog

    def _catch_up(self) -> None:
        catalog = self._connect()
        if (change_count := catalog.change_count()) == self._change_count:
            return
        header, known = catalog.header(), self.header
        if header.epoch != known.epoch or header.sequence < known.sequence:
            if known.epoch and header.block_bytes != known.block_bytes:
                raise StorageError("another process made the directory anew with another block size")
            self._changed += self.records
            self.losses += 1
            self.records, self.row_bytes, self._broken_rows = {}, 0, []
            self.slabs = Slabs(self.path, header.block_bytes, self._disk_io)
            known = replace(header, sequence=0)
        records, broken = catalog.records(after=known.sequence)
        gone = [record.key for record in records]
        if header.removals != known.removals:
            present = catalog.sequences()
            gone += [key for key, record in self.records.items() if record.sequence not in present]
        broken += self._apply(header, gone, records)
        if broken:
            log.warning("%d damaged rows of the catalog in %s are dropped", len(broken), self.path)
        self._broken_rows += broken
        self._changed += gone
        self._change_count = change_count

    def _apply(self, header: Header, gone: Iterable[bytes], records: Iterable[Record]) -> list[int]:
        """Update the copy in memory. Returns the rows that claim what they cannot have."""
        for key in gone:
            if old := self.records.pop(key, None):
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
        learnt: bytes | None = None,
    ) -> None:
        header = header or self.header
        put = [record._replace(sequence=header.sequence + 1 + index) for index, record in enumerate(put)]
        header = replace(header, sequence=header.sequence + len(put), removals=header.removals + bool(remove))
        gone = [*remove, *(record.key for record in put)]
        rows = [self.records[key].sequence for key in gone if key in self.records]
        with self._guarded():
            if self._catalog is None:
                raise StorageError("the catalog is closed")
            self._catalog.commit(self.disk, header, rows + self._broken_rows, put, learnt)
            self._broken_rows = self._apply(header, gone, put)
            return
        raise StorageError("the catalog was damaged")

    def forget_set_aside(self) -> None:
        (self.path / files.SET_ASIDE).unlink(missing_ok=True)
        self._set_aside_bytes = 0

    def add_slab(self, blocks: int) -> None:
        slab = self.header.next_slab
        try:
            self.disk.create(files.slab_path(self.path, slab), blocks * self.header.block_bytes)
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
