"""Removing things from a cache directory, which running engines may be using."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from .blocks.entry import Entry
from .blocks.forest import Forest
from .blocks.manager import BlockManager
from .blocks.scrubbing import wipe_unused
from .config import Config
from .errors import StorageError, UsageError
from .inventory import Snapshot, conversations, is_link, model_of, require_cache
from .tiers.directory import bytes_used
from .tiers.quota import Quota
from .transfer.machine import Machine

Removal = Callable[[Forest, int], object]  # Changes a forest, given its block size.
_SHORTEST_ID = 4


@dataclass(frozen=True)
class Removed:
    entries: int
    bytes: int
    in_use: int  # Entries that stay, because an engine is using them.
    directory_bytes: int


def drop_keys(keys: Iterable[bytes]) -> Removal:
    return lambda forest, _: [forest.remove(entry) for entry in forest.find(keys)]


def _roots_of(forest: Forest, model: str) -> list[Entry]:
    if not (roots := [root for root in forest.roots if model == model_of(root)]):
        names = ", ".join(sorted({model_of(root) for root in forest.roots})) or "none"
        raise UsageError(f"no model is called {model!r}; the directory has: {names}")
    return roots


def pruning(most_bytes: int | None, used_before_ns: int | None, model: str | None) -> Removal:
    """Least recently used first. With a `model`, only its entries may go, and with no other bound all of them do."""

    def prune(forest: Forest, block_bytes: int) -> None:
        def done() -> bool:
            if most_bytes is not None and forest.blocks > Quota(most_bytes, block_bytes).most_blocks(forest.row_bytes):
                return False
            if used_before_ns is not None:
                return not (victim := forest.policy.victim(0)) or victim.used_at >= used_before_ns
            return most_bytes is not None

        chosen = set(_roots_of(forest, model)) if model is not None else set(forest.roots)
        spared = [
            entry for root in forest.roots if root not in chosen for entry in root.subtree() if not entry.children
        ]
        with forest.shielding(spared):
            while True:
                forest.evict_until(done, 0)
                # A useless leaf comes first whatever its age, and may hide older ones behind it.
                victim = forest.policy.victim(0)
                if not victim or not victim.rank or victim.rank[0] >= 0:
                    break
                forest.remove(victim)

    return prune


def removing(ids: Sequence[str], model: str | None, everything: bool) -> Removal:
    def remove(forest: Forest, _: int) -> None:
        listed = conversations(forest)
        ends = []
        for wanted in ids:
            found = [
                end
                for end, each in listed.items()
                if len(wanted) >= _SHORTEST_ID and each.id.startswith(wanted.lower())
            ]
            if len(found) != 1:
                raise UsageError(f"{len(found) or 'no'} conversations have an id that begins with {wanted!r}: see `ls`")
            ends += found
        for root in list(forest.roots) if everything else _roots_of(forest, model) if model is not None else ():
            forest.remove(root)
        for end in ends:
            _remove_branch(forest, end)

    return remove


def _remove_branch(forest: Forest, end: Entry) -> None:
    """Remove a conversation back to where it shares its entries with another."""
    for entry in list(end.lineage()):
        if not entry.listed:
            continue
        if any(map(is_link, entry.children)):
            return
        forest.remove(entry)
        for other in list(entry.parent.children if entry.parent else ()):
            # An earlier turn's tail, which a crash kept from being replaced.
            is_leaf = other.label and not any(map(is_link, other.children))
            if is_leaf and other.position < entry.position and entry.label.startswith(other.label):
                forest.remove(other)


def preview(path: Path, removal: Removal) -> Removed:
    snapshot = Snapshot(path)
    before = list(snapshot.forest.entries.values())
    removal(snapshot.forest, snapshot.header.block_bytes)
    gone = [entry for entry in before if not entry.listed and entry.size]
    return Removed(len(gone), sum(entry.size for entry in gone), 0, bytes_used(path))


def apply(
    path: Path, removal: Removal, *, wipe: bool = False, progress: Callable[[int], object] = lambda size: None
) -> Removed:
    """Remove, and give the space back. With `wipe`, nothing that is no longer listed stays readable."""
    require_cache(path)
    manager = BlockManager(Config(path, ram=0, disk_io="direct"), Machine(threads=False))
    try:
        store, forest, mirror = manager.store, manager.forest, manager.ledger.mirror
        if not (store and mirror and manager.writer):
            raise StorageError(f"cannot open {path}")
        with store.write_lock.held():
            with store.catalog_lock.held():
                store.reconcile_slabs()
                mirror.pull()
                before, others = list(forest.entries.values()), store.holds.others()
                with manager.lock:
                    removal(forest, manager.block_bytes)
                    for root in [root for root in forest.roots if not root.children]:
                        forest.remove(root)
                manager.writer.space.commit(others._replace(reading=others.reading | others.writing))
                # What is in use must not go later either, when its engine has built on it.
                in_use = set(forest.removed)
                forest.removed.clear()
                store.forget_set_aside()
            manager.writer.space.shrink(forest.blocks + sum(len(store.records[key].slots) for key in in_use), progress)
            if wipe:
                wipe_unused(store)
        gone = [entry for entry in before if not entry.listed and entry.size and entry.key not in in_use]
    finally:
        manager.close()
    return Removed(len(gone), sum(entry.size for entry in gone), len(in_use), bytes_used(path))
