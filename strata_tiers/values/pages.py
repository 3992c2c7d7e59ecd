"""Pages of one size, under an engine's keys. A page lies in several stretches of the engine's memory, its *spans*.

Direct I/O needs one aligned buffer, so a page cannot be borrowed as a chunk is. The copier gathers its spans into a
small RAM tier, from which it is written behind. A load reads it there, checks it, and only then scatters it.

A key stands for its page and all pages before it. A page hangs on the one just before it, or on the root if that is
unknown or missing. So a page that is stored vouches for all its ancestors, and a lookup need not ask for each.
"""

from __future__ import annotations

import ctypes
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import takewhile

import numpy as np
from numpy.typing import NDArray

from ..blocks.entry import Entry
from ..blocks.insertion import Insertion
from ..blocks.moves import Move, Tally
from ..blocks.promotion import Load
from ..errors import StorageError
from ..transfer.devices import Arrays
from ..transfer.jobs import Pattern, pieces_of
from ..transfer.views import View
from .keyed import KeyedStore
from .space import ValueSpace

_FETCH_BYTES = 64 << 20  # So much comes from another machine at a time.


@dataclass(frozen=True)
class Pages:
    """Pages that follow one another in a sequence."""

    keys: Sequence[bytes]
    addresses: NDArray[np.int64]  # Of their spans, with a row for each page.
    previous: bytes | None = None  # The key of the page before the first, if there is one and it is known.
    first_number: int = 0  # How many pages of the sequence come before the first, as far as that is known.

    def part(self, start: int, end: int) -> Pages:
        previous = self.keys[start - 1] if start else self.previous
        return Pages(self.keys[start:end], self.addresses[start:end], previous, self.first_number + start)


@dataclass(frozen=True)
class _BlockCut:
    """The stretches of spans that make up one block of a page. Each array has an item for each stretch."""

    spans: NDArray[np.int64]
    offsets_in_span: NDArray[np.int64]
    offsets_in_block: NDArray[np.int64]
    sizes: NDArray[np.int64]


def _cut_at_blocks(span_bytes: Sequence[int], block_bytes: int) -> list[_BlockCut]:
    """An entry has a page's spans one after another, with no gaps."""
    span_ends = np.cumsum(span_bytes)
    span_starts = span_ends - span_bytes
    cuts = []
    for block_start in range(0, sum(span_bytes), block_bytes):
        starts = np.maximum(span_starts, block_start)
        sizes = np.minimum(span_ends, block_start + block_bytes) - starts
        (spans,) = np.nonzero(sizes > 0)
        cuts.append(_BlockCut(spans, (starts - span_starts)[spans], starts[spans] - block_start, sizes[spans]))
    return cuts


class PageStore(KeyedStore):
    """Made by `Backend.pages`."""

    def __init__(self, space: ValueSpace, span_bytes: Sequence[int], page_tokens: int) -> None:
        super().__init__(space)
        self._span_bytes = span_bytes
        self._page_tokens = page_tokens
        self._cuts = _cut_at_blocks(span_bytes, self._manager.block_bytes)

    # Asking. Neither method takes a lock, or asks another process.

    def has(self, key: bytes) -> bool:
        return self._space.get(key) is not None

    def count_stored(self, keys: Sequence[bytes]) -> int:
        """How many of a sequence's first pages are stored. It costs a binary search, and a walk up the tree."""
        end = len(keys)
        while True:
            count = self._some_last_stored(keys, end)
            gap = self._last_gap(keys, count)
            if gap is None:
                return count
            end = gap

    def _some_last_stored(self, keys: Sequence[bytes], end: int) -> int:
        """A count of at most `end` whose last page is stored, while the next is not. There may be gaps before it."""
        stored, missing = 0, end + 1
        while missing - stored > 1:
            middle = (stored + missing) // 2
            if self.has(keys[middle - 1]):
                stored = middle
            else:
                missing = middle
        return stored

    def _last_gap(self, keys: Sequence[bytes], count: int) -> int | None:
        """The index of the last missing page among the first `count`, if there is one."""
        while count:
            entry = self._space.get(keys[count - 1])
            if not entry:
                return count - 1
            while count and entry.parent:  # It stops at the root, where the page before has to be asked for.
                entry = entry.parent
                count -= 1
        return None

    # Moving bytes.

    def _moves(self, entries: Sequence[Entry], addresses: NDArray[np.int64]) -> tuple[list[Move], Arrays]:
        """To the transfer layer, all of the engine's memory from the first span to the last is array number 0."""
        lowest = int(addresses.min())
        view = View(lowest, int((addresses + self._span_bytes).max()) - lowest)
        moves = []
        for entry, spans in zip(entries, addresses - lowest, strict=True):
            tables = [
                pieces_of(0, cut.offsets_in_block, cut.sizes, spans[cut.spans] + cut.offsets_in_span)
                for cut in self._cuts
            ]
            moves.append(Move(entry, [Pattern(table) for table in tables]))
        return moves, self._manager.host_arrays({0: view})

    def store(self, pages: Pages) -> int:
        """Returns how many of the first pages are kept, once the memory may be changed again."""
        count = self._store_here(pages)
        self._elsewhere.publish(self._entries_of(pages.keys[:count]))
        return count

    def _store_here(self, pages: Pages) -> int:
        manager = self._manager
        started = time.perf_counter()
        tally = Tally()
        with manager.gate:
            with manager.insert(tally) as insertion:
                chains = [[pages.previous] if pages.previous else [], *([key] for key in pages.keys)]
                previous, *stored = self._space.look_up(chains, insertion.lease).entries
                path = [entry for entry in takewhile(bool, stored) if entry]
                last = path[-1] if path else previous
                root = self._space.begin(insertion, [last] if last else [])
                path += self._insert(insertion, last or root, pages.part(len(path), len(pages.keys)))
                # The sequence now counts as used, even if it was all there, and is the next to be written.
                with manager.transaction() as tree:
                    tree.touch(path[-1:], stamp=insertion.stamp)
                    tree.mark_parked(path[-1:], insertion.stamp)
            manager.accounts.add_usage(tally, commit_s=time.perf_counter() - started)
        return len(path)

    def _insert(self, insertion: Insertion, parent: Entry, pages: Pages) -> list[Entry]:
        """Returns the entries that are now cached. Of a sequence that does not fit, the beginning is kept."""
        first = max(pages.first_number, parent.position // self._page_tokens)
        entries = [
            self._new_entry(key, (first + 1 + index) * self._page_tokens) for index, key in enumerate(pages.keys)
        ]
        entries = entries[: self._how_many_fit(list(parent.lineage()), entries)]
        if not entries:
            return []
        path = [parent]

        def place(entry: Entry) -> Entry | None:
            cached = insertion.add(entry, path[-1])
            if cached:
                path.append(cached)
            return cached

        moves, arrays = self._moves(entries, pages.addresses[: len(entries)])
        insertion.run(partial(insertion.gather, moves, arrays), lambda entry: None, place)  # They have their keys.
        return path[1:]

    def _how_many_fit(self, ancestors: Sequence[Entry], entries: Sequence[Entry]) -> int:
        """The last of the `ancestors` is the root, and the others are pages of the same size as the new ones."""
        count = len(entries)
        while count:
            pages = len(ancestors) - 1 + count
            row_bytes = ancestors[-1].row_bytes + pages * entries[0].row_bytes
            if self._manager.could_fit(pages * entries[0].blocks, row_bytes, lambda get: ancestors):
                break
            count -= 1
        if count < len(entries):
            self._manager.refuse_too_large(f"{len(ancestors) - 1 + len(entries)} pages of one prefix")
        return count

    def load(self, pages: Pages) -> int:
        """Returns how many of the first pages have arrived intact. The others' spans may hold anything."""
        count = self._load_here(pages)
        pages_at_a_time = max(1, _FETCH_BYTES // self._space.chunk_bytes)
        while count < len(pages.keys) and self._elsewhere.is_reachable:
            some = pages.part(count, count + pages_at_a_time)
            fetched = self._fetch(some)
            count += fetched
            if fetched < len(some.keys):
                break
        return count

    def _load_here(self, pages: Pages) -> int:
        manager = self._manager
        started = time.perf_counter()
        tally = Tally()
        with manager.gate, manager.lease() as lease:
            found = self._space.look_up([[key] for key in pages.keys], lease).entries
            entries = [entry for entry in takewhile(bool, found) if entry]
            if not entries:
                return 0
            moves, arrays = self._moves(entries, pages.addresses[: len(entries)])
            arrived = {move.entry for move in manager.load(moves, Load(arrays, tally)).done}
            intact = list(takewhile(arrived.__contains__, entries))
            with manager.transaction() as tree:
                tree.touch(intact[-1:])
            manager.accounts.add_usage(tally, restore_s=time.perf_counter() - started)
        return len(intact)

    def _fetch(self, pages: Pages) -> int:
        """Pages that come from elsewhere are then stored here too."""
        started = time.perf_counter()
        tally = Tally()
        staging = np.empty((len(pages.keys), self._space.chunk_bytes), np.uint8)
        targets = {self._space.entry_key(key): row.data for key, row in zip(pages.keys, staging, strict=True)}
        with self._manager.gate:
            count = len(self._elsewhere.fetch_chunks(targets, tally))
            self._manager.accounts.add_usage(tally, restore_s=time.perf_counter() - started)
        for row, spans in zip(staging[:count], pages.addresses.tolist(), strict=False):
            source = row.ctypes.data
            for address, size in zip(spans, self._span_bytes, strict=True):
                ctypes.memmove(address, source, size)
                source += size
        if count:
            with suppress(StorageError):  # The cache has logged it, and the caller has its bytes.
                kept = self._store_here(pages.part(0, count))
                self._elsewhere.note_fetched(self._entries_of(pages.keys[:kept]))
        return count

    def clear(self) -> None:
        """Remove all its pages from the directory, for every process. Other machines keep theirs."""
        with self._manager.gate:
            self._manager.remove(lambda get: [root] if (root := get(self._space.root_key)) else [])
