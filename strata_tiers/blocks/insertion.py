"""Insertion: new bytes become cached entries, a window at a time, unless they are cached already.

The caller knows what its entries mean, and this module knows where they go. So `Insertion.run` takes three functions:
    produce    yields windows of private entries that are filled and hashed. `Insertion.gather` is the usual one.
    name       gives an entry its key, which covers its digest and the entry before it
    place      chooses the entry's parent, and calls `Insertion.add`

An entry's twin is a cached entry with the same key, and so with the same bytes.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import AbstractContextManager, closing
from itertools import chain

from ..transfer.devices import Arrays
from ..transfer.jobs import Copier
from .allocator import Allocator
from .catalog_sync import CatalogSync
from .demotion import Demotion, digest_on_device
from .entry import CACHED, Entry
from .moves import Move, Tally
from .shared import Lease, SharedState
from .slab_io import read_through

# Private entries that are filled and hashed. Their producer keeps them pinned until it is asked for the next window.
Windows = Generator[list[Entry], None, None]
# A producer calls this with entries that have digests but no bytes yet. It places the leading ones that have twins, and
# returns how many, so that their bytes need not be copied at all.
Skip = Callable[[Sequence[Entry]], int]
# Returns the cached entry that now stands for the given one, or None if there is no room. It runs under the
# manager's lock.
PlaceEntry = Callable[[Entry], Entry | None]

_WINDOWS_AT_ONCE = 2


class Insertion:
    """One park, or one batch of values.

    It leases the end of each chain that it builds, which keeps all of that chain while it streams to disk.
    """

    def __init__(
        self,
        shared: SharedState,
        allocator: Allocator,
        sync: CatalogSync | None,
        copier: Copier,
        timeout_s: float,
        lease: Lease,
        tally: Tally,
    ) -> None:
        self._shared = shared
        self._tree = shared.tree
        self._pool = shared.pool
        self._allocator = allocator
        self._sync = sync
        self._copier = copier
        self._timeout_s = timeout_s
        self._tally = tally
        self.lease = lease
        self.stamp = shared.now()  # All of its entries get this one.
        self._ends: set[Entry] = set()
        self._likely: Sequence[Entry] = ()

    def begin(self, root: Entry, ends: Iterable[Entry] = (), likely: Sequence[Entry] = ()) -> Entry:
        """Build on `ends`, under this root or its cached twin, which is returned.

        `likely` are cached entries that will probably turn out to be twins of the new ones. They are leased too, until
        the first entry that is really new needs room.
        """
        with self._shared.mutex:
            if root.key not in self._tree.entries:
                root.parked_at = self.stamp
                root.used_at = self.stamp
                self._tree.add(root, None)
            cached_root = self._tree.entries[root.key]
            self._tree.describe(cached_root, root.description)  # Version 1 of the format stored no description.
            self._likely = likely
            self._ends = {cached_root, *ends}
            self._renew_lease()
        return cached_root

    def _renew_lease(self) -> None:
        self.lease.move_to([*self._ends, *self._likely])

    def _give_up_likely(self) -> None:
        self._likely = ()
        self._renew_lease()

    def run(self, produce: Callable[[Skip], Windows], name: Callable[[Entry], None], place: PlaceEntry) -> None:
        """Have each entry named, and then placed, up to the first that cannot be."""
        named: set[Entry] = set()  # `name` keeps count of where it is, so it must see each entry only once.

        def skip(entries: Sequence[Entry]) -> int:
            stored = []
            for entry in entries:
                if entry.digest:
                    name(entry)
                    named.add(entry)
                if entry.key not in self._tree.entries:
                    break
                stored.append(entry)
            return self.place(stored, place, twins_only=True) if stored else 0

        with closing(produce(skip)) as windows:
            for window in windows:
                for entry in window:
                    if entry not in named:
                        name(entry)
                if self.place(window, place) < len(window):
                    return

    def place(self, entries: Sequence[Entry], place: PlaceEntry, *, twins_only: bool = False) -> int:
        """Place named entries, up to the first that cannot be. Returns how many."""
        with self._shared.mutex:
            twins = self._tree.find([entry.key for entry in entries])
        self._drop_if_damaged(twins)
        with self._shared.mutex:
            try:
                for count, entry in enumerate(entries):
                    if twins_only and entry.key not in self._tree.entries:
                        return count  # Its twin has been evicted, or found damaged, since `skip` saw it.
                    cached = place(entry)
                    if not cached:
                        return count
                    # The lease moves along the chain. `discard` and `add` would be two more calls for each block.
                    if cached.parent and cached.parent.kind == cached.kind:
                        self._ends -= {cached.parent}
                    self._ends |= {cached}
            finally:
                self._renew_lease()
        return len(entries)

    def add(self, entry: Entry, parent: Entry) -> Entry | None:
        """Cache an entry, unless a twin is cached already. Returns whichever is cached, or None for lack of room."""
        tree = self._tree
        pool = self._pool
        if parent.state not in CACHED:
            return None
        if entry.key in tree.entries:
            twin = tree.entries[entry.key]
            twin.successor = None  # It is wanted in its own right again.
            if twin.ram is None and entry.ram is not None and not entry.borrowed:
                # The twin is only on disk, so the new bytes become its copy in RAM.
                pool.pin([entry])
                pool.adopt(twin, entry)
                pool.unpin([twin])
            return twin
        if self._likely:
            self._give_up_likely()
        if not self._sync:  # RAM is the last tier. With a disk, it is the flusher that makes room.
            blocks = 0 if entry in pool.live else entry.blocks  # A live sequence's blocks are counted already.
            if not self._allocator.has_room(blocks):
                self._renew_lease()  # Keeps what is placed so far from being evicted.
                with tree.shielding([parent]):
                    if not self._allocator.make_room(blocks):
                        return None
        entry.used_at = self.stamp
        tree.add(entry, parent, has_children=True)
        tree.mark_parked(entry, self.stamp)
        self._tally["written_bytes"] += entry.size
        return entry

    def blank_entry(self, size: int) -> AbstractContextManager[Entry | None]:
        """A private entry for the caller to fill, name and place within the context. None if there is no RAM."""
        return self._allocator.scratch(size)

    def replace(self, old: Entry, new: Entry) -> None:
        """`new` begins with all of `old`'s bytes. It takes over `old`'s children, as soon as that is safe."""
        self._tree.replace_later(old, new)

    def _drop_if_damaged(self, twins: Sequence[Entry]) -> None:
        """Check copies on disk that a park is about to rely on. A damaged one is dropped, and so is written anew."""
        records = {entry.record: entry for entry in twins if entry.record and entry.blocks and not entry.verified}
        if not (records and self._sync and self._shared.store):
            return
        try:
            for group in read_through(self._shared.store.slabs, self._copier, list(records), self._timeout_s):
                for record, payload in group:
                    records[record].verified = True
                    if not payload:
                        self._sync.judge(record, "found while parking")
        except OSError as error:
            self._shared.refuse("disk", "unreadable", f"cannot check blocks on disk: {error}")

    def _evict_ahead(self, under_way: Sequence[Entry], rest: Sequence[Entry]) -> None:
        """Evict now for the window that comes next.

        Without a disk, a full RAM tier has only its small ring free, and such short windows leave the bus idle.
        Adding new entries will evict as many blocks anyway, so this does that a window sooner. It leaves out the last
        entry, for which a longer stored chunk may yet stand in.
        """
        entries_per_window = self._allocator.most_window_blocks // (rest[0].blocks or 1)
        upcoming = rest[:-1][:entries_per_window]
        if upcoming:
            with self._shared.mutex:
                self._give_up_likely()
                self._allocator.make_room(sum([entry.blocks for entry in (*under_way, *upcoming)]))

    def gather(self, moves: Sequence[Move], arrays: Arrays, skip: Skip) -> Windows:
        """Fill these moves' entries from the engine's arrays. One window is copied while the one before is placed."""
        allocator = self._allocator
        entries = [move.entry for move in moves]
        done = 0  # How many entries are skipped, or have begun to be filled.
        if digest_on_device(moves, arrays):
            done = skip(entries)
        # A key covers all the entries before it. So after one that was looked for and not found, all are new.
        rest_is_new = done < len(entries) and bool(entries[done].digest)
        pinned: deque[list[Entry]] = deque()  # The windows that have RAM, oldest first.
        copying: deque[Demotion] = deque()  # The copies into them that are not finished.
        try:
            while True:
                while done < len(moves) and len(pinned) < _WINDOWS_AT_ONCE:
                    if rest_is_new and not self._sync:
                        self._evict_ahead([*chain(*pinned)], entries[done:])
                    upcoming = entries[done : done + allocator.window_blocks]
                    count = allocator.allocate(upcoming, wait=not pinned)
                    if not count:
                        break
                    pinned.append(upcoming[:count])
                    copying.append(Demotion(self._copier, moves[done : done + count], arrays, self._tally))
                    done += count
                if not pinned:
                    return
                copying.popleft().finish()
                yield pinned[0]
                allocator.unpin(pinned.popleft())
        finally:
            while copying:
                copying.popleft().finish()
            allocator.unpin([entry for window in pinned for entry in window])
