"""The structural invariants, as a checker. The randomised tests and the stress suite run it between steps."""

from __future__ import annotations

from contextlib import nullcontext

from ..tiers.directory import bytes_used
from ..tiers.store import Store
from .manager import BlockManager


def _require(condition: object, what: str) -> None:
    if not condition:
        raise AssertionError(f"broken invariant: {what}")


def check(manager: BlockManager, *, idle: bool = True) -> None:
    """With `idle`, no call is under way and no live sequence is open, so nothing may be leased or pinned."""
    store = manager.store
    while idle and manager.mover.reap_uploads(wait=True):
        pass
    with store.write_lock.held() if store else nullcontext(), manager.ledger.lookup():
        _check_forest(manager, idle)
        _check_ram(manager, idle)
        if store:
            _check_disk(manager, store)


def _check_forest(manager: BlockManager, idle: bool) -> None:
    forest = manager.forest
    entries = [entry for root in forest.roots for entry in root.subtree()]
    _require({entry.key: entry for entry in entries} == forest.entries, "every entry hangs from a root")
    _require(forest.blocks == sum(entry.blocks for entry in entries), "the forest counts its blocks")
    _require(forest.row_bytes == sum(entry.row_bytes for entry in entries), "the forest counts its rows")
    _require(set(forest.unsaved) == {entry for entry in entries if not entry.record}, "unsaved entries are queued")
    for entry in entries:
        _require(entry.listed and all(child.parent is entry for child in entry.children), "links go both ways")
        _require(entry.record or entry.ram is not None, "every entry is in some tier")
        _require(not entry.record or not entry.parent or entry.parent.record, "an entry on disk has its parent there")
        _require(bool(entry.rank) == (not entry.children and not entry.leases), "only unleased leaves are evictable")
        _require(not idle or not (entry.leases or entry.pins), "no lease or pin outlives its call")


def _check_ram(manager: BlockManager, idle: bool) -> None:
    pool = manager.pool
    owners = {*manager.forest.entries.values(), *pool.held}
    blocks = [*pool.free, *(address for entry in owners if not entry.borrowed for address in entry.ram or ())]
    _require(len(blocks) == len(set(blocks)), "no RAM block has two owners")
    _require(pool.clean_blocks == sum(entry.blocks for entry in pool.clean), "the pool counts its clean blocks")
    _require(all(entry.record and entry.listed and not entry.pins for entry in pool.clean), "clean means on disk")
    if idle:
        _require(len(blocks) + pool.retired_blocks == pool.blocks, "free and used RAM add up")
        _require(pool.pinned_blocks == pool.held_blocks == 0, "nothing stays pinned")


def _check_disk(manager: BlockManager, store: Store) -> None:
    forest, slabs = manager.forest, store.slabs
    slots = [slot for record in store.records.values() for slot in record.slots]
    _require(len(slots) == len(set(slots)), "no slot has two owners")
    _require(len(slots) + slabs.free_blocks + len(slabs.retired) == slabs.blocks, "free and used slots add up")
    saved = {key for key, entry in forest.entries.items() if entry.record}
    _require(saved == store.records.keys() - forest.removed, "the forest and the catalog agree")
    if manager.writer and not manager.writer.space.is_oversized:  # A lowered quota takes a round to reach.
        _require(bytes_used(store.path) <= store.header.quota_bytes, "the directory is within its quota")
