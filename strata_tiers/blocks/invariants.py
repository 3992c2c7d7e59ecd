"""The structural invariants, as a checker. The randomised tests and the stress suite run it between steps."""

from __future__ import annotations

from contextlib import ExitStack, suppress

from ..errors import StorageError
from ..tiers.directory import bytes_used
from ..tiers.store import Store
from .entry import CACHED, DIRTY, SAVED
from .manager import BlockManager
from .shared import SharedState
from .tree import PrefixTree


def _require(condition: object, what: str) -> None:
    if not condition:
        raise AssertionError(f"broken invariant: {what}")


def check(manager: BlockManager, *, idle: bool = True) -> None:
    """With `idle`, no call is under way and no live sequence is open, so nothing may be leased or pinned."""
    manager.gate.wait_for_catalog()
    shared = manager._shared
    while idle and manager._allocator.reap_uploads(wait=True):
        pass
    with ExitStack() as locks:
        if shared.store and manager._sync:
            locks.enter_context(shared.store.locks.write.held())
            with suppress(StorageError):  # What is known of a directory that cannot be read must still add up.
                locks.enter_context(manager._sync.in_step())
        locks.enter_context(shared.lock)
        _check_tree(shared.tree, idle)
        _check_ram(shared, idle)
        if shared.store:
            _check_disk(shared.tree, shared.store)


def _check_tree(tree: PrefixTree, idle: bool) -> None:
    entries = [entry for root in tree.roots for entry in root.subtree()]
    dirty = {entry for entry in entries if entry.state is DIRTY}
    _require({entry.key: entry for entry in entries} == tree.entries, "every entry hangs from a root")
    _require(tree.blocks == sum(entry.blocks for entry in entries), "the tree counts its blocks")
    _require(tree.row_bytes == sum(entry.row_bytes for entry in entries), "the tree counts its rows")
    _require(set(tree.dirty) == dirty, "dirty entries are queued")
    _require(tree.dirty_bytes == sum(entry.size for entry in dirty), "the tree counts its dirty bytes")
    _require(tree.dirty_blocks == sum(entry.blocks for entry in dirty), "the tree counts its dirty blocks")
    _require(set(tree.dirty_leaves) == {entry for entry in dirty if not entry.children}, "dirty leaves are known")
    dirty_tops = {entry for entry in dirty if entry.parent and entry.parent.record}
    _require(set(tree.dirty_tops) == dirty_tops, "so are their tops")
    for entry in entries:
        _require(entry.state in CACHED and all(child.parent is entry for child in entry.children), "links go both ways")
        _require(entry.record if entry.state is SAVED else entry.ram is not None, "every entry is where its state says")
        _require(not entry.record or not entry.parent or entry.parent.record, "an entry on disk has its parent there")
        _require(bool(entry.rank) == (not entry.children and not entry.leases), "only unleased leaves are evictable")
        _require(not idle or not (entry.leases or entry.pins), "no lease or pin outlives its call")


def _check_ram(shared: SharedState, idle: bool) -> None:
    pool = shared.pool
    owners = {*shared.tree.entries.values(), *pool.live}
    blocks = [*pool.free, *(address for entry in owners if not entry.borrowed for address in entry.ram or ())]
    _require(len(blocks) == len(set(blocks)), "no RAM block has two owners")
    _require(pool.clean_blocks == sum(entry.blocks for entry in pool.clean), "the pool counts its clean blocks")
    _require(all(entry.record and not entry.pins for entry in pool.clean), "clean means on disk")
    if idle:
        _require(len(blocks) + pool.retired_blocks == pool.blocks, "free and used RAM add up")
        _require(pool.pinned_blocks == pool.live_blocks == shared.calls == 0, "nothing stays pinned")


def _check_disk(tree: PrefixTree, store: Store) -> None:
    slabs = store.slabs
    slots = [slot for record in store.records.values() for slot in record.slots]
    _require(len(slots) == len(set(slots)), "no slot has two owners")
    spared = len(slabs.retired | slabs.in_limbo)
    _require(len(slots) + slabs.free_blocks + spared == slabs.blocks, "free and used slots add up")
    saved = {key for key, entry in tree.entries.items() if entry.state is SAVED}
    _require(saved == store.records.keys() - tree.removed, "the tree and the catalog agree")
    if slabs.blocks <= store.quota.most_blocks(tree.row_bytes):  # A lowered quota takes a round to reach.
        _require(bytes_used(store.path) <= store.header.quota_bytes, "the directory is within its quota")
