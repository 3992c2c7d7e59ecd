"""Chunks of one size, under an engine's keys.

A chunk is one entry. It goes straight between the caller's memory and the disk, because such an engine has a RAM tier
of its own: the entry borrows the caller's memory until it is written. So this store needs a directory.
"""

from __future__ import annotations

import enum
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

from ..blocks.entry import Entry
from ..blocks.insertion import Insertion
from ..blocks.moves import Move, Tally
from ..blocks.promotion import Load
from ..errors import ConfigError, StorageError
from ..tiers.disk import PAGE_BYTES
from ..transfer.views import View
from .keyed import KeyedStore
from .space import checked_view, require_size

Buffers = Mapping[bytes, Any]  # For each key, anything that has the buffer protocol.
# The keys of one prefix in order, each with the token at which it ends. Eviction takes later ones first.
Chain = Mapping[bytes, int]


class Presence(enum.Enum):
    MISS = "it is not stored"
    PENDING = "it is being written"
    HIT = "it can be loaded"


def require_whole_pages(chunk_bytes: int) -> None:
    """Direct I/O needs that."""
    if chunk_bytes % PAGE_BYTES:
        raise ConfigError(f"chunks of {chunk_bytes} bytes are not whole pages")


class ChunkStore(KeyedStore):
    """Made by `Backend.chunks`."""

    def presence(self, key: bytes) -> Presence:
        """Takes no lock, so a scheduler may call it."""
        entry = self._space.get(key)
        if not entry:
            return Presence.MISS
        return Presence.HIT if entry.record else Presence.PENDING

    # Storing.

    def store(self, chunks: Buffers, chains: Iterable[Chain] = ()) -> list[bytes]:
        """Returns the keys that are kept, once the memory may be changed again.

        Of a chain that does not fit, the start is kept. Raises StorageError if the disk cannot take a chunk.
        """
        kept = self._store_here(chunks, chains)
        self._elsewhere.publish(self._entries_of(kept))
        return kept

    def _store_here(self, chunks: Buffers, chains: Iterable[Chain]) -> list[bytes]:
        manager = self._manager
        started = time.perf_counter()
        views = {key: checked_view(chunk, writing=False) for key, chunk in chunks.items()}
        for key, view in views.items():
            require_size(key, self._space.chunk_bytes, view)
        tally = Tally()
        borrowing: list[Entry] = []
        with manager.gate:
            try:
                with manager.insert(tally) as insertion:
                    self._insert_chains(insertion, _chains_of(views, chains), views, borrowing)
                    kept = [key for key in views if self._space.get(key)]
                leaves = [entry for entry in borrowing if not entry.children]
                manager.flush(leaves, until=lambda: not any(entry.borrowed for entry in borrowing))
            finally:
                self._give_memory_back(borrowing)
            manager.accounts.add_usage(tally, commit_s=time.perf_counter() - started)
        return kept

    def _give_memory_back(self, entries: Iterable[Entry]) -> None:
        """The caller is about to reuse its memory, so a chunk that could not be written is lost."""
        with self._manager.transaction() as tree:
            for entry in entries:
                if entry.borrowed:
                    tree.remove(entry, lost=True)

    def _insert_chains(
        self, insertion: Insertion, chains: Sequence[Chain], views: Mapping[bytes, View], borrowing: list[Entry]
    ) -> None:
        """A chain's head is its keys before the first new chunk. The rest hangs on the last of those that is cached."""
        heads = [list(takewhile(lambda key: key not in views, chain)) for chain in chains]
        found = self._space.look_up(heads, insertion.lease)
        root = self._space.begin(insertion, found.ends)
        for chain, head, parent in zip(chains, heads, found.entries, strict=True):
            rest = dict(list(chain.items())[len(head) :])
            self._insert_chain(insertion, parent or root, rest, views, borrowing)

    def _insert_chain(
        self, insertion: Insertion, parent: Entry, chain: Chain, views: Mapping[bytes, View], borrowing: list[Entry]
    ) -> None:
        """Hang each chunk on the nearest earlier one that is cached. New entries are added to `borrowing`."""
        manager = self._manager
        path = list(parent.lineage())
        blocks = sum(entry.blocks for entry in path)
        row_bytes = sum(entry.row_bytes for entry in path)
        for key, position in chain.items():
            cached = self._space.get(key)
            if not cached and key not in views:
                continue
            entry = cached or self._borrowing_entry(key, position, views[key])
            blocks += entry.blocks
            row_bytes += entry.row_bytes
            if not cached:
                if not manager.could_fit(blocks, row_bytes, lambda get: path):
                    manager.refuse_too_large(f"{blocks} blocks of one prefix")
                    break
                cached = _add(insertion, entry, parent)
                if not cached:
                    break
                if cached.borrowed:
                    borrowing.append(cached)
            parent = cached
        with manager.transaction() as tree:
            tree.mark_parked([parent], insertion.stamp)

    def _borrowing_entry(self, key: bytes, position: int, view: View) -> Entry:
        entry = self._new_entry(key, position)
        entry.ram = self._blocks_of(view)
        entry.borrowed = True
        return entry

    def _blocks_of(self, view: View) -> list[int]:
        return list(range(view.address, view.address + view.run_bytes, self._manager.block_bytes))

    # Loading.

    def load(self, buffers: Buffers, chains: Iterable[Chain] = ()) -> list[bytes]:
        """Fill each buffer with its key's chunk. Returns the keys that arrived intact; other buffers hold anything.

        What has to be fetched from elsewhere is then stored here too, in its place in `chains`.
        """
        intact = set(self._load_here(buffers))
        lacking = {key: buffer for key, buffer in buffers.items() if key not in intact}
        if lacking and self._elsewhere.is_reachable:
            intact.update(self._fetch(lacking, list(chains)))
        return [key for key in buffers if key in intact]

    def _load_here(self, buffers: Buffers) -> list[bytes]:
        manager = self._manager
        started = time.perf_counter()
        views = {key: checked_view(buffer, writing=True) for key, buffer in buffers.items()}
        tally = Tally()
        with manager.gate, manager.lease() as lease:
            found = self._space.look_up([[key] for key in views], lease)
            entries = {key: entry for key, entry in zip(views, found.entries, strict=True) if entry}
            for key, entry in entries.items():
                require_size(key, entry.size, views[key])
            targets = {entry: self._blocks_of(views[key]) for key, entry in entries.items() if entry.record}
            loaded = manager.load(map(Move, targets), Load(tally=tally, into=targets))
            manager.accounts.add_usage(tally, restore_s=time.perf_counter() - started)
        intact = {move.entry for move in loaded.done}
        return [key for key, entry in entries.items() if entry in intact]

    def _fetch(self, buffers: Buffers, chains: list[Chain]) -> list[bytes]:
        started = time.perf_counter()
        tally = Tally()
        engine_keys = {self._space.entry_key(key): key for key in buffers}
        targets = {entry_key: memoryview(buffers[key]).cast("B") for entry_key, key in engine_keys.items()}
        with self._manager.gate:
            records = self._elsewhere.fetch_chunks(targets, tally)
            self._manager.accounts.add_usage(tally, restore_s=time.perf_counter() - started)
        positions = {engine_keys[entry_key]: record.position for entry_key, record in records.items()}
        if positions:
            chained = {key for chain in chains for key in chain}
            chains += [{key: position} for key, position in positions.items() if key not in chained]
            with suppress(StorageError):  # The cache has logged it, and the caller has its bytes.
                kept = self._store_here({key: buffers[key] for key in positions}, chains)
                self._elsewhere.note_fetched(self._entries_of(kept))
        return list(positions)


def _chains_of(views: Mapping[bytes, View], chains: Iterable[Chain]) -> list[Chain]:
    """The chains that have one of these chunks, and a chain of its own for each chunk that is in none."""
    relevant = [chain for chain in chains if not views.keys().isdisjoint(chain)]
    chained = {key for chain in relevant for key in chain}
    return [*relevant, *({key: 0} for key in views if key not in chained)]


def _add(insertion: Insertion, entry: Entry, parent: Entry) -> Entry | None:
    """Returns the cached entry, which is a twin if another process was quicker, or None if the parent has gone."""
    placed: list[Entry | None] = []

    def place(entry: Entry) -> Entry | None:
        placed.append(insertion.add(entry, parent))
        return placed[0]

    insertion.place([entry], place)
    return placed[0]
