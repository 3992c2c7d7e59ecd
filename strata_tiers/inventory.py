"""What a cache directory holds, read without changing it."""

from __future__ import annotations

import sqlite3
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from .blocks.catalog_sync import plant
from .blocks.entry import PARTIAL, Entry
from .blocks.keys import CHUNK, OPAQUE, STATE, model_of
from .blocks.policy import Lru
from .blocks.scrubbing import read_through
from .blocks.tree import PrefixTree
from .config import Config
from .errors import ConfigError, StorageError
from .tiers.catalog import read_snapshot
from .tiers.directory import CATALOG, check_usable, slab_files
from .tiers.disk import Disk
from .tiers.slabs import Slabs
from .transfer.machine import best_copier

ID_DIGITS = 12


def is_link(entry: Entry) -> bool:
    """Whether an entry is a step of a conversation, and not something that hangs on one."""
    return entry.kind in (CHUNK, OPAQUE)


@dataclass(frozen=True)
class Conversation:
    """A path from a root to the end of a branch. Its bytes include what it shares with others."""

    id: str
    model: str
    tokens: int
    states: int
    bytes: int
    used_at: float


def conversations(tree: PrefixTree) -> dict[Entry, Conversation]:
    """By their last entries, the most recently used first."""
    found = {}
    for root in tree.roots:
        stack = [(root, 0, 0)]
        while stack:
            entry, size, states = stack.pop()
            hanging = [each for child in entry.children if not is_link(child) for each in child.subtree()]
            size += entry.size + sum(each.size for each in hanging)
            states += sum(each.kind == STATE and not each.flags & PARTIAL for each in hanging)
            onward = [child for child in entry.children if is_link(child)]
            stack += [(child, size, states) for child in onward]
            if not onward and entry.position:  # A root, or an adapter's note, has no tokens.
                used_at = max(each.used_at for each in (entry, *hanging)) / 1e9
                found[entry] = Conversation(
                    entry.key.hex()[:ID_DIGITS], model_of(root), entry.position, states, size, used_at
                )
    return dict(sorted(found.items(), key=lambda item: -item[1].used_at))


def require_cache(path: Path) -> None:
    check_usable(path)
    if not (path / CATALOG).exists() and not slab_files(path):
        raise ConfigError(
            f"{path} is not a cache directory: " + ("it is empty" if path.exists() else "it does not exist")
        )


class Snapshot:
    def __init__(self, path: Path) -> None:
        require_cache(path)
        self.path, self.tree = path, PrefixTree(Lru())
        try:
            self.header, records, broken = read_snapshot(path / CATALOG)
        except sqlite3.Error as error:
            raise StorageError(
                f"the catalog in {path} is damaged or missing ({error}): `verify --repair` starts a new one"
            ) from error
        plant(self.tree, records, self.header.block_bytes)
        self.broken_rows = broken + len(self.tree.removed)

    def damaged(self, progress: Callable[[int], object]) -> list[bytes]:
        """Read every block, and return the keys of the entries that fail."""
        slabs = Slabs(self.path, self.header.block_bytes, "direct", read_only=True)
        records = [entry.record for entry in self.tree.entries.values() if entry.record and entry.size]
        copier, failed = best_copier(Disk()), []
        try:
            for group in read_through(slabs, copier, records, Config().io_timeout_s):
                failed += [record for record, payload in group if not payload]
                progress(sum(record.size for record, _ in group))
        finally:
            copier.close()
            slabs.close()
        # No lease was held, so a running engine may have evicted or moved some meanwhile.
        now = Snapshot(self.path).tree.entries if failed else {}
        return [
            each.key
            for each in failed
            if each.key in now and (kept := now[each.key].record) and kept.places == each.places
        ]
