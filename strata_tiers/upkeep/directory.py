"""A cache directory as a place for upkeep."""

from __future__ import annotations

import sqlite3
from collections import Counter
from collections.abc import Generator, Sequence
from contextlib import closing
from pathlib import Path

from ..blocks.catalog_sync import plant
from ..blocks.entry import CACHED, Entry
from ..blocks.manager import BlockManager
from ..blocks.policy import Lru
from ..blocks.slab_io import Payload, read_through
from ..blocks.tree import PrefixTree
from ..blocks.user_pins import unpack_pins
from ..config import Config
from ..errors import ConfigError, StorageError
from ..tiers import history
from ..tiers.catalog import read_snapshot
from ..tiers.directory import CATALOG, bytes_used, check_usable, slab_files
from ..tiers.disk import Disk
from ..tiers.quota import Quota
from ..tiers.ram import memory_at
from ..tiers.record import Record
from ..tiers.slabs import Slabs
from ..transfer.machine import Machine, best_copier
from .place import EntryContent, OnBytes, Removal, Removed, StoredTree, no_progress


class UnreadableCatalog(StorageError):
    """There can be no snapshot. Applying any removal starts a new, empty catalog."""


class DirectoryPlace:
    url: str | None = None

    def __init__(self, path: Path) -> None:
        self.path = path

    def snapshot(self) -> DirectorySnapshot:
        return DirectorySnapshot(self.path)

    def apply(
        self, removal: Removal, *, wipe: bool = False, dry_run: bool = False, progress: OnBytes = no_progress
    ) -> Removed:
        if dry_run:
            return self._preview(removal)
        with closing(self.open_manager()) as manager:

            def remove(tree: PrefixTree) -> None:
                removal.remove_from(self._stored(tree, manager.block_bytes))

            gone, in_use = manager.upkeep.compact(remove, wipe, progress)
        return self._removed(gone, in_use)

    def open_manager(self) -> BlockManager:
        """One with no thread and no RAM tier. Its tree changes only within the caller's own calls."""
        _require_cache(self.path)
        return BlockManager(Config(self.path, ram=0, disk_io="direct", warm=False), Machine(threads=False))

    def _preview(self, removal: Removal) -> Removed:
        snapshot = self.snapshot()
        before = list(snapshot.tree.entries.values())
        removal.remove_from(self._stored(snapshot.tree, snapshot.header.block_bytes))
        return self._removed([entry for entry in before if entry.state not in CACHED], in_use=0)

    def _removed(self, gone: Sequence[Entry], in_use: int) -> Removed:
        sizes = [entry.size for entry in gone if entry.size]
        return Removed(len(sizes), sum(sizes), in_use, bytes_used(self.path))

    def _stored(self, tree: PrefixTree, block_bytes: int) -> StoredTree:
        def fits_in(most_bytes: int) -> bool:
            return tree.blocks <= Quota(most_bytes, block_bytes).most_blocks(tree.row_bytes)

        return StoredTree(tree, fits_in, self.read)

    def read(self, entry: Entry) -> EntryContent | None:
        if not entry.record:
            return None
        try:
            with closing(read_batches(self.path, entry.block_bytes, [entry.record])) as batches:
                ((record, payload),) = next(batches)
                if not payload:
                    return None
                blocks = b"".join(memory_at(address, entry.block_bytes).tobytes() for address in payload.addresses)
        except StorageError:
            return None
        return EntryContent(record, memoryview(blocks)[: record.size])


class DirectorySnapshot:
    """It takes no lease, so running engines go on changing the directory."""

    def __init__(self, path: Path) -> None:
        _require_cache(path)
        self.path = path
        try:
            contents = read_snapshot(path / CATALOG)
        except sqlite3.Error as error:
            raise UnreadableCatalog(
                f"the catalog in {path} is damaged or missing ({error}): `verify --repair` starts a new one"
            ) from error
        self.header = contents.header
        self.format_version = contents.version
        self.tree = PrefixTree(Lru())
        plant(self.tree, contents.records, self.header.block_bytes)
        self.tree.user_pins.set_quota(self.header.quota_bytes, self.header.block_bytes)
        self.tree.user_pins.replace(unpack_pins(contents.user_pins))
        self.counters: Counter[str] | None = history.unpack(contents.counters)
        self.broken_rows = contents.broken_rows + len(self.tree.removed)  # The latter found no place in the tree.

    def totals(self) -> dict[str, int]:
        return {
            "block_bytes": self.header.block_bytes,
            "quota_bytes": self.header.quota_bytes,
            "directory_bytes": bytes_used(self.path),
            "used_bytes": self.tree.blocks * self.header.block_bytes,
        }

    def damaged(self, progress: OnBytes = no_progress) -> list[bytes]:
        records = [entry.record for entry in self.tree.entries.values() if entry.record and entry.size]
        failed: list[Record] = []
        with closing(read_batches(self.path, self.header.block_bytes, records)) as batches:
            for batch in batches:
                failed += [record for record, payload in batch if not payload]
                progress(sum(record.size for record, _ in batch))
        if not failed:
            return []
        # An entry that a running engine has evicted or moved meanwhile fails too, and is not damaged.
        now = DirectorySnapshot(self.path).tree.entries
        places_now = {key: entry.record.places for key, entry in now.items() if entry.record}
        return [record.key for record in failed if places_now.get(record.key) == record.places]


def _require_cache(path: Path) -> None:
    check_usable(path)
    if not (path / CATALOG).exists() and not slab_files(path):
        fault = "it is empty" if path.exists() else "it does not exist"
        raise ConfigError(f"{path} is not a cache directory: {fault}")


def read_batches(
    path: Path, block_bytes: int, records: Sequence[Record]
) -> Generator[list[tuple[Record, Payload | None]], None, None]:
    """`read_through`, with slabs and a copier of its own. Closing the generator closes those."""
    with closing(Slabs(path, block_bytes, "direct", read_only=True)) as slabs, closing(best_copier(Disk())) as copier:
        yield from read_through(slabs, copier, records, Config().io_timeout_s)
