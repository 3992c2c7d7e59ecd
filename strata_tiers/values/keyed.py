"""What the stores of chunks and of pages have in common. Each value there is one entry, under an engine's key."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import xxhash

from ..blocks.entry import Entry
from ..blocks.keys import OPAQUE
from .space import ValueSpace


class KeyedStore:
    """Any thread may call it."""

    def __init__(self, space: ValueSpace) -> None:
        assert space.manager.has_disk
        self._space = space
        self._manager = space.manager
        self._elsewhere = space.elsewhere

    def refresh(self) -> None:
        """Catch up with other processes. Nothing that asks for a key does that by itself."""
        self._space.refresh()

    @property
    def can_ask_elsewhere(self) -> bool:
        return self._elsewhere.is_reachable

    def has_elsewhere(self, keys: Sequence[bytes]) -> list[bool]:
        """This makes a request for each key, all at once."""
        return self._elsewhere.has([self._space.entry_key(key) for key in keys])

    def reach_elsewhere(self, chain: Sequence[bytes]) -> int:
        """How many of the first keys can be fetched, if none was skipped in storing."""
        return self._elsewhere.reach([self._space.entry_key(key) for key in chain])

    def touch(self, chains: Sequence[Iterable[bytes]]) -> None:
        """These values count as used, even those that the engine had itself."""
        if not chains:
            return
        with self._manager.gate, self._manager.transaction() as tree:
            found = self._space.last_cached([list(chain) for chain in chains], tree.get)
            tree.touch(found.ends, lambda: [xxhash.xxh3_64_intdigest(key) for key in chains[0]])

    def wait(self) -> None:
        """Return once all that was stored is durable. Raises StorageError if the disk cannot take it."""
        self._manager.flush()

    def _entries_of(self, keys: Iterable[bytes]) -> Iterable[Entry]:
        return filter(None, map(self._space.get, keys))

    def _new_entry(self, key: bytes, position: int) -> Entry:
        entry = Entry(self._space.chunk_bytes, self._manager.block_bytes)
        entry.key = self._space.entry_key(key)
        entry.kind = OPAQUE
        entry.position = position
        return entry
