"""KeyedCache, the face for opaque keys: vLLM's chunks, and whole files. It is for adapters, and is not public.

A key names its value, so storing under a key that is there changes nothing. A value is kept in one of two ways.
1. A chunk has the size that the cache was opened with. It is one entry, and goes straight between the caller's memory
   and the disk, because its engine has a RAM tier of its own.
2. Any other is a chain of one-block pieces, so it streams through any RAM tier. An empty entry at the end has the key.
   A piece's own key covers its bytes and all before them, so two writers' pieces can never be spliced.
"""

from __future__ import annotations

import copy
import enum
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import xxhash

from .blocks.descriptions import Label, pack_title, without_text
from .blocks.entry import PARTIAL, Entry
from .blocks.insertion import Insertion
from .blocks.keys import OPAQUE, Space, derive
from .blocks.manager import BlockManager, Get
from .blocks.moves import Move, Tally
from .blocks.promotion import Load
from .cache import TieredCache
from .config import Config
from .errors import ConfigError, StorageError, UsageError
from .identity import Identity
from .layout import Layout
from .remote.values import RemoteValues
from .results import Closed, Stats
from .tiers.disk import PAGE_BYTES
from .transfer.devices import Arrays
from .transfer.jobs import Pattern, Piece
from .transfer.machine import Machine
from .transfer.views import View, view_of_buffer

Buffers = Mapping[bytes, Any]  # Anything that has the buffer protocol.
# The keys of one prefix in order, each with the token at which it ends. Eviction takes later ones first.
Chain = Mapping[bytes, int]


class Presence(enum.Enum):
    MISS = "it is not stored"
    PENDING = "it is a chunk that is being written"
    HIT = "it can be loaded"


class _Found(NamedTuple):
    entries: list[Entry | None]

    @property
    def ends(self) -> list[Entry]:
        return [entry for entry in self.entries if entry]


def _view(buffer: Any, *, writing: bool) -> View:
    if not (memory := memoryview(buffer)).c_contiguous or (writing and memory.readonly):
        raise UsageError(f"a value must be contiguous memory{', and writable' * writing}")
    return view_of_buffer(memory)


def _pieces_of(end: Entry) -> list[Entry]:
    before = end.parent.lineage() if end.parent and not end.size else ()
    return list(takewhile(lambda entry: entry.kind == OPAQUE and entry.flags & PARTIAL, before))[::-1]


def _top_of(end: Entry) -> Entry:
    """A value's first piece that no other value shares."""
    return [end, *takewhile(lambda piece: len(piece.children) == 1, reversed(_pieces_of(end)))][-1]


class KeyedCache:
    """Any thread may call it."""

    def __init__(
        self, config: Config, identity: Identity, *, chunk_bytes: int = 0, beside: TieredCache | None = None,
        _machine: Machine | None = None,
    ) -> None:  # fmt: skip
        """With `beside`, it shares that cache's tiers."""
        if chunk_bytes % PAGE_BYTES:
            raise ConfigError(f"chunks of {chunk_bytes} bytes are not whole pages")
        self._manager = manager = beside._manager if beside else BlockManager(config, _machine or Machine())
        self._config, self._layout = config, {"opaque": chunk_bytes}
        self.block_bytes, self._chunk_bytes = manager.block_bytes, chunk_bytes * manager.has_disk
        self._use(identity)

    def _use(self, identity: Identity) -> None:
        self._space = Space(identity, self._config.identity_text, self._layout, self.block_bytes)
        self._root_key, remote = self._space.root_key(b""), self._manager.remote
        self._bucket = remote and RemoteValues(self._manager, remote, self._root_key, _pieces_of)
        if self._bucket:
            self._bucket.remote.resume(self._space.owns, self._bucket.publish)

    def local(self) -> KeyedCache:
        """The same without the remote tier, for values that concern only this machine."""
        (other := copy.copy(self))._bucket = None
        return other

    def under(self, identity: Identity) -> KeyedCache:
        """The same tiers for another identity. Closing either closes both."""
        (other := copy.copy(self))._use(identity)
        return other

    def for_tokens(self, identity: Identity, layout: Layout) -> TieredCache:
        """The other face of the same tiers. Its restores are not counted: `count_request` is for that."""
        return TieredCache(self._config, identity, layout, _manager=self._manager)

    def warm_latest(self) -> None:
        """Read the latest conversation of any identity into RAM, for a caller that does not know its own yet."""
        self._manager.warm(None)

    def _key(self, key: bytes) -> bytes:
        return derive(OPAQUE, self._root_key, key)

    def _find_ends(self, chains: Iterable[Sequence[bytes]], get: Get) -> _Found:
        """Each chain's last key that is cached."""
        backwards = ((get(self._key(key)) for key in reversed(keys)) for keys in chains)
        return _Found([next(filter(None, entries), None) for entries in backwards])

    def refresh(self) -> None:
        """Catch up with other processes. `presence` does not."""
        with self._manager.gate:
            self._manager.refresh()

    def presence(self, key: bytes) -> Presence:
        """Takes no lock, so a scheduler may call it."""
        entry = self._manager.get(self._key(key))
        return Presence.MISS if not entry else Presence.PENDING if entry.size and not entry.record else Presence.HIT

    @property
    def has_bucket(self) -> bool:
        """Whether there is one, and it answers."""
        return bool(self._bucket and not self._bucket.remote.is_away)

    def in_bucket(self, keys: Sequence[bytes]) -> list[bool]:
        """A request for each, all at once."""
        return self._bucket.has(list(map(self._key, keys))) if self._bucket else [False] * len(keys)

    def reach_in_bucket(self, chain: Sequence[bytes]) -> int:
        """How many of the first keys are there, if none was skipped in storing."""
        return self._bucket.reach(list(map(self._key, chain))) if self._bucket else 0

    def size(self, key: bytes) -> int | None:
        with self._manager.gate, self._manager.lease() as lease:
            found = self._manager.lookup(partial(self._find_ends, [[key]]), lease)
            if found.ends:
                return sum(entry.size for entry in (*found.ends, *_pieces_of(found.ends[0])))
            return self._bucket.size(self._key(key)) if self._bucket else None

    # Storing.

    def store(self, values: Buffers, chains: Iterable[Chain] = (), title: str | Label | None = None) -> list[bytes]:
        """Returns the keys that are kept, once the memory may be changed again.

        Of a chain that does not fit, the start is kept. Raises StorageError if the disk cannot take a chunk.
        """
        kept = self._store(values, chains, pack_title(title, with_text=self._config.titles))
        if self._bucket:
            with self._manager.transaction() as tree:
                ends = self._find_ends([[key] for key in kept], tree.get).ends
                inner = {end.parent for end in ends}  # An upload takes the values before it in its chain.
                for end in (end for end in ends if end not in inner):
                    self._bucket.remote.upload(end, [end], self._bucket.publish)
        return kept

    def _store(self, values: Buffers, chains: Iterable[Chain], description: bytes) -> list[bytes]:
        manager, started, tally, lent = self._manager, time.perf_counter(), Tally(), list[Entry]()
        views = {key: _view(value, writing=False) for key, value in values.items()}
        chains = [chain for chain in chains if not views.keys().isdisjoint(chain)]
        chains += [{key: 0} for key in views.keys() - {key for chain in chains for key in chain}]
        heads = [list(takewhile(lambda key: key not in views, chain)) for chain in chains]
        with manager.gate:
            try:
                with manager.insert(tally) as insertion:
                    found = manager.lookup(partial(self._find_ends, heads), insertion.lease)
                    root = insertion.begin(self._space.new_root(b""), found.ends)
                    for chain, head, parent in zip(chains, heads, found.entries, strict=True):
                        self._insert_chain(insertion, parent or root, list(chain.items())[len(head) :], views, lent)
                    kept = [key for key in views if manager.get(self._key(key))]
                    with manager.transaction() as tree:
                        for end in self._find_ends([[key] for key in kept] if description else [], tree.get).ends:
                            tree.describe(end, description)
                ends = [entry for entry in lent if not entry.children]
                manager.flush(ends, until=lambda: not any(entry.borrowed for entry in lent))
            finally:
                with manager.transaction() as tree:
                    for entry in filter(lambda entry: entry.borrowed, lent):
                        tree.remove(entry, lost=True)
            manager.account(tally, commit_s=time.perf_counter() - started)
        return kept

    def _insert_chain(
        self, insertion: Insertion, parent: Entry, chain: list[tuple[bytes, int]], views: Mapping[bytes, View],
        lent: list[Entry],
    ) -> None:  # fmt: skip
        """Hang each value on the nearest earlier one that is cached."""
        manager, path = self._manager, list(parent.lineage())
        blocks, row_bytes = sum(each.blocks for each in path), sum(each.row_bytes for each in path)
        for key, position in chain:
            if cached := manager.get(self._key(key)):
                entries = [*_pieces_of(cached), cached]
            elif key in views:
                entries = self._new_entries(key, position, views[key])
            else:
                continue
            blocks += sum(each.blocks for each in entries)
            row_bytes += sum(each.row_bytes for each in entries)
            if not cached and not manager.could_fit(blocks, row_bytes):
                manager.refuse_too_large(f"{blocks} blocks of one prefix")
                break
            if not (end := cached or self._insert(insertion, parent, entries, views[key])):
                break
            lent += [end] * (end.borrowed and not cached)
            parent = end
        with manager.transaction() as tree:
            tree.mark_parked([parent], insertion.stamp)

    def _new_entries(self, key: bytes, position: int, view: View) -> list[Entry]:
        size, step = view.run_bytes, self.block_bytes
        pieces = [] if size == self._chunk_bytes else [Entry(min(step, size - at), step) for at in range(0, size, step)]
        end = Entry(0 if pieces else size, step)
        end.key, end.ram, end.borrowed = self._key(key), self._blocks_of(view, end), bool(end.size)
        for entry in (*pieces, end):
            entry.kind, entry.position, entry.flags = OPAQUE, position, PARTIAL * (entry is not end)
        return [*pieces, end]

    def _blocks_of(self, view: View, chunk: Entry) -> list[int]:
        return list(range(view.address, view.address + chunk.size, self.block_bytes))

    def _moves(self, pieces: Sequence[Entry], view: View) -> tuple[list[Move], Arrays]:
        """To the transfer layer, a value is an array with a row for each block."""
        patterns = {
            size: [Pattern([Piece(0, 0, size, 0, self.block_bytes)])] for size in {each.size for each in pieces}
        }
        moves = [Move(piece, patterns[piece.size], number) for number, piece in enumerate(pieces)]
        return moves, self._manager.arrays({0: view}, {})

    def _insert(self, insertion: Insertion, parent: Entry, entries: list[Entry], view: View) -> Entry | None:
        keys, path = [parent.key], [parent]

        def name(piece: Entry) -> None:
            piece.key = derive(OPAQUE, keys[-1], b"piece", piece.digest)
            keys.append(piece.key)

        def place(entry: Entry) -> Entry | None:
            if cached := insertion.add(entry, path[-1]):
                path.append(cached)
            return cached

        if pieces := entries[:-1]:
            insertion.run(partial(insertion.gather, *self._moves(pieces, view)), name, place)
        return path[-1] if len(path) == len(entries) and insertion.place(entries[-1:], place) else None

    # The rest.

    def load(self, buffers: Buffers, chains: Iterable[Chain] = ()) -> list[bytes]:
        """Fill each buffer with its key's value. Returns the keys that arrived intact; other buffers hold anything.

        What has to come from the bucket is then stored here, in `chains`.
        """
        intact = set(self._load_local(buffers))
        if len(intact) < len(buffers) and self._bucket and self.has_bucket:
            lacking = {key: buffer for key, buffer in buffers.items() if key not in intact}
            intact.update(self._load_remote(self._bucket, lacking, list(chains)))
        return [key for key in buffers if key in intact]

    def _load_remote(self, bucket: RemoteValues, buffers: Buffers, chains: list[Chain]) -> list[bytes]:
        started, tally, keys = time.perf_counter(), Tally(), {self._key(key): key for key in buffers}
        with self._manager.gate:
            targets = {stored: memoryview(buffers[key]).cast("B") for stored, key in keys.items()}
            records = {keys[stored]: each for stored, each in bucket.load(targets, self._chunk_bytes, tally).items()}
            self._manager.account(tally, restore_s=time.perf_counter() - started)
        if records:
            chained = {key for chain in chains for key in chain}
            chains += [{key: record.position} for key, record in records.items() if key not in chained]
            title = max(record.description for record in records.values())
            if not self._config.titles:
                title = without_text(title)
            with suppress(StorageError):  # The cache has logged it, and the caller has its bytes.
                kept = self._store({key: buffers[key] for key in records}, chains, title)
                bucket.remote.mark_sent(self._find_ends([[key] for key in kept], self._manager.get).ends)
        return list(records)

    def _load_local(self, buffers: Buffers) -> list[bytes]:
        manager, started, tally = self._manager, time.perf_counter(), Tally()
        views = {key: _view(buffer, writing=True) for key, buffer in buffers.items()}
        with manager.gate, manager.lease() as lease:
            found = manager.lookup(partial(self._find_ends, [[key] for key in views]), lease)
            ends = {key: end for key, end in zip(views, found.entries, strict=True) if end}
            with manager.transaction():
                pieces = {key: _pieces_of(end) for key, end in ends.items()}
            for key, end in ends.items():
                if (size := end.size + sum(each.size for each in pieces[key])) != views[key].run_bytes:
                    raise UsageError(f"the value of {key!r} has {size} bytes, and its buffer {views[key].run_bytes}")
            chunks = {end: self._blocks_of(views[key], end) for key, end in ends.items() if end.size and end.record}
            intact = {move.entry for move in manager.load(map(Move, chunks), Load(tally=tally, into=chunks)).done}
            for key, end in ends.items():
                if not end.size:
                    moves, arrays = self._moves(pieces[key], views[key])
                    intact.update([] if manager.load(moves, Load(arrays, tally)).failed else [end])
            with manager.transaction() as tree:  # A chunk is used when its request ends, which `touch` reports.
                tree.touch(intact - chunks.keys())
            manager.account(tally, restore_s=time.perf_counter() - started)
        return [key for key, end in ends.items() if end in intact]

    def touch(self, chains: Sequence[Chain]) -> None:
        """A request has ended. Its values were used, even if the engine had them itself."""
        if chains:
            with self._manager.gate, self._manager.transaction() as tree:
                ends = self._find_ends(map(list, chains), tree.get).ends
                tree.touch(ends, lambda: list(map(xxhash.xxh3_64_intdigest, chains[0])))

    def drop(self, keys: Iterable[bytes], *, superseded: bool = False) -> int:
        """Forget values, and here also those that follow them in their chains. Returns the bytes dropped.

        The bucket is told in the background. If they are `superseded`, that waits until it has what was stored last.
        """
        with self._manager.gate:
            stored = [self._key(key) for key in keys]
            size = self._manager.remove(lambda get: [_top_of(end) for end in map(get, stored) if end])
            if self._bucket:
                self._bucket.drop(stored, after_uploads=superseded)
            return size

    def wait(self) -> None:
        """Return once all that was stored is durable. Raises StorageError if the disk cannot take it."""
        self._manager.flush()

    def get(self, key: bytes) -> bytes | None:
        """For small values."""
        size = self.size(key)
        return bytes(buffer) if size is not None and self.load({key: (buffer := bytearray(size))}) else None

    def count_request(self, tokens: int, reused: int, reason: str) -> None:
        """For `strata-tiers stats`."""
        self._manager.count_request(tokens, reused, reason)

    @property
    def is_over_budget(self) -> bool:
        return self._manager.is_over_budget

    def stats(self) -> Stats:
        return self._manager.stats()

    def close(self, seconds: float | None = None) -> Closed:
        """`seconds` stands in for `engine_close_s`."""
        return self._manager.close(seconds)
