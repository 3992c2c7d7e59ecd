"""The block manager: all that the layers above may ask of the tiers. Only blocks/ takes their locks.

A restore is a `lookup` and a `load`:
    lookup    finds entries in the prefix tree (tree.py), and leases them (shared.py)
    load      promotion.py claims RAM (allocator.py), and hands read jobs (disk_jobs.py) to the copier

A park is a `lookup` and an `insert`, and the disk follows in the background:
    insert    insertion.py claims RAM, has it filled and hashed (demotion.py), and adds dirty entries to the tree
    flusher   flusher.py decides when to write. write_back.py makes room (disk_space.py), writes and syncs the blocks
              (slab_io.py), and commits their rows (catalog_sync.py, and tiers/store.py)

The copier makes the reads and writes, in the native core or through tiers/disk.py.
"""

from __future__ import annotations

import math
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Protocol, TypeVar

from ..config import Config
from ..errors import ConfigError, StorageError, UsageError
from ..results import Closed, Stats
from ..tiers.ram import Bytes
from ..transfer.address_table import AddressTable, LivePart
from ..transfer.arrival import Arrival
from ..transfer.devices import Arrays, Devices
from ..transfer.jobs import Pattern
from ..transfer.machine import Machine
from ..transfer.views import View, Views
from .accounts import Accounts
from .adaptive import Adaptive
from .allocator import Allocator
from .catalog_sync import CatalogSync
from .closing import join
from .copying import Copying
from .entry import BOOKMARK, DIRTY, Entry
from .flusher import Flusher
from .gate import Gate
from .insertion import Insertion
from .interrupts import deferred
from .loader import CatalogLoader
from .metrics import report_unsaved, stats_of
from .moves import Move, Tally
from .opening import OpenedDisk, arena_bytes, fixed_quota_bytes, new_pool, open_disk
from .pinned_blocks import PinnedBlocks
from .policy import Lru
from .promotion import Load, Loaded, Promoter
from .shared import Lease, SharedState
from .streamer import Streamer
from .transaction import Transaction
from .upkeep_access import UpkeepAccess
from .warming import Warming

__all__ = ["BlockManager", "Get", "Lease", "Transaction"]

POLICIES: dict[str, type[Lru]] = {"lru": Lru, "adaptive": Adaptive}

# With nothing to save, `close` waits this long for the catalog, so that it can still tidy a small directory.
_LOAD_AT_CLOSE_S = 0.5

Get = Callable[[bytes], Entry | None]  # Gives the cached entry that has a key.


class Found(Protocol):
    """What the caller's search returns to `lookup`."""

    @property
    def ends(self) -> Sequence[Entry]:
        """A lease on these entries keeps all that was found, because it keeps their ancestors."""


F = TypeVar("F", bound=Found)


class BlockManager:
    """A call on an engine's behalf enters `gate` before it finds, loads or inserts anything, so `drain` waits for it.

    Work in the background enters no gate, so that it can go on between `drain` and `close`. Beside the properties, it
    may use only `get`, `transaction`, `bookmarked` and `copy_out`.
    """

    def __init__(
        self,
        config: Config,
        machine: Machine,
        entry_blocks: Callable[[int], int] = lambda block_bytes: 1,
        vram_bytes: Callable[[int, int], int] | None = None,
    ) -> None:
        """It returns before the catalog is loaded, and the first call waits for that (loader.py).

        Two sizes depend on the directory's block size, so they are given as functions of it. `entry_blocks` gives the
        blocks of the largest entry. `vram_bytes` also takes a device's number, and gives what "auto" means there.
        """
        self._config = config
        timeout_s = config.io_timeout_s
        with deferred:
            self._open_tiers(config, machine, entry_blocks)
            shared = self._shared
            self._allocator = Allocator(shared, self._flusher, timeout_s)
            self._promoter = Promoter(shared, self._allocator, self._sync, self._copier, timeout_s)
            self._copying = Copying(shared, self._sync, self._copier, timeout_s)
            self._devices = Devices(
                shared.pool.arena,
                self._copier,
                partial(arena_bytes, config, vram_bytes, self._block_bytes),
                None if config.pinned_ram is None else int(config.pinned_ram),
                on_host=machine.host_vram,
            )
            self._gate = Gate(shared, self._devices, self._loader)
            self._accounts = Accounts(config, shared, self._sync, self._gate)
            self._upkeep = UpkeepAccess(shared, self._sync, self._gate, self._copier, timeout_s)
            self._transaction = Transaction(shared, self._flusher)
            self._sequences: set[PinnedBlocks] = set()
            self._may_warm = config.warm and machine.threads and shared.pool.retains
            self._warming: Warming | None = None
            # Two long parks could each take half of the last tier and wait for the other. So they take turns.
            self._inserting = threading.Lock()
            self._calls_have_ended: bool | None = None  # None until `drain` has run.
            self._own_secret = secrets.token_bytes(16)

    def _open_tiers(self, config: Config, machine: Machine, entry_blocks: Callable[[int], int]) -> None:
        """The steps of opening that can fail. If one does, what the earlier ones have opened is closed."""
        with ExitStack() as on_failure:
            disk = open_disk(config, machine.disk, on_failure)
            store = disk.store if disk else None
            self._block_bytes = store.header.block_bytes if store else int(config.block)
            pool = new_pool(config, self._block_bytes, entry_blocks(self._block_bytes))
            daily_bytes = None if config.daily_writes is None else int(config.daily_writes)
            self._shared = SharedState(pool, POLICIES[config.eviction](), store, machine.clock_ns, daily_bytes)
            self._sync = CatalogSync(self._shared, fixed_quota_bytes(config)) if store else None
            self._changes_quota = disk is not None and disk.changes_quota
            self._loader = self._new_loader(disk, machine.threads)
            self._copier = machine.copier(machine.disk)
            on_failure.callback(self._copier.close)
            self._flusher: Flusher | None = None
            if self._sync:
                self._flusher = Flusher(self._shared, self._sync, self._loader, self._copier, config, machine.threads)
            on_failure.pop_all()

    def _new_loader(self, disk: OpenedDisk | None, has_threads: bool) -> CatalogLoader:
        if not (disk and self._sync):
            return CatalogLoader(self._shared, None)
        if disk.failure:  # The cache works from RAM, and later calls try the directory again.
            self._sync.report_unopened(disk.failure)
            return CatalogLoader(self._shared, None)
        loader = CatalogLoader(self._shared, self._sync)
        if disk.is_new or not has_threads:
            loader.load_now()
        return loader

    @property
    def block_bytes(self) -> int:
        return self._block_bytes

    @property
    def window_blocks(self) -> int:
        """The most blocks that move as one unit of work."""
        return self._allocator.most_window_blocks

    @property
    def gate(self) -> Gate:
        return self._gate

    @property
    def accounts(self) -> Accounts:
        return self._accounts

    @property
    def upkeep(self) -> UpkeepAccess:
        return self._upkeep

    @property
    def has_disk(self) -> bool:
        return self._sync is not None

    @property
    def is_busy(self) -> bool:
        """Whether one of the engine's calls is under way. Work in the background should yield to it."""
        return self._shared.calls > 0

    # Finding entries.

    def get(self, key: bytes) -> Entry | None:
        """Takes no lock, and asks no other process. While the catalog is being loaded, it may find nothing."""
        return self._transaction.get(key)

    def refresh(self) -> None:
        """Catch up with other processes. It waits for the catalog only if one of them has committed."""
        if self._sync:
            self._sync.catch_up(wait=self._sync.others_have_committed())

    def lease(self) -> Lease:
        return Lease(self._shared)

    def lookup(self, find: Callable[[Get], F], lease: Lease) -> F:
        """Find entries among every process's, and lease them. `find` runs under the manager's lock, and may run twice.

        It waits for the catalog only if a commit that this process has not seen concerns what was found.
        """
        shared = self._shared
        sync = self._sync

        def find_and_lease(get: Get = self._transaction.get) -> F:
            with shared.mutex:
                found = find(get)
                lease.move_to(found.ends)
                shared.publish_leases()
                return found

        if not sync:
            return find_and_lease()
        sync.catch_up(wait=False)
        with shared.mutex:
            found = find_and_lease()
            seen = sync.seen
        # The lease is published, so every later commit spares what was found. An earlier one may have been missed.
        missed = sync.missed(lease, seen)
        # Such a commit may have made the match longer. That is worth the wait for a restore, but not for a park.
        could_find_more = missed.extended and not lease.writing
        if not (missed.removed or could_find_more):
            return found
        try:
            with sync.in_step():
                return find_and_lease()
        except OSError as error:
            sync.report(error)
            if missed.removed:  # It may have been dropped because its KV is bad, so it must not be served.
                return find_and_lease(lambda key: None)
            return found

    def transaction(self) -> Transaction:
        if not self._loader.is_done:
            self._gate.wait_for_catalog()
        return self._transaction

    def bookmarked(self, is_ours: Callable[[Entry], bool]) -> list[Entry]:
        """The entries that are flagged BOOKMARK, under the roots that `is_ours` accepts.

        It waits for the catalog, and returns none if the cache is closed first.
        """
        if not self._loader.wait_in_background():
            return []
        tree = self._shared.tree
        with self._shared.mutex:
            if not any(entry.flags & BOOKMARK for entry in tree.entries.values()):  # Far quicker than the walk below.
                return []
            roots = filter(is_ours, tree.roots)
            return [entry for root in roots for entry in root.subtree() if entry.flags & BOOKMARK]

    # Moving bytes.

    def arrays(self, views: Mapping[int, View], stages: Mapping[int, int]) -> Arrays:
        """Sort the engine's arrays by where they are: on the host, or on which device and stream."""
        return self._devices.sort(views, stages)

    @staticmethod
    def host_arrays(views: Mapping[int, View]) -> Arrays:
        """For memory that is not the engine's."""
        return Arrays(Views(views), [])

    def load(self, moves: Iterable[Move], how: Load) -> Loaded:
        return self._promoter.load(moves, how)

    def load_by_layer(self, moves: Sequence[Move], how: Load, arrival: Arrival) -> bool:
        return self._promoter.load_by_layer(moves, how, arrival)

    def wait_at_close(self, arrival: Arrival) -> None:
        """Have `close` wait for these copies to the device to end, before it destroys the device's events."""
        # The allocator lists the copies whose RAM it must unpin later, and `drain` waits for all on that list. These
        # copies have no RAM to unpin, so they are listed with no entries.
        self._allocator.unpin([], after=[arrival])

    def load_zeros(self, pattern: Pattern, arrays: Arrays) -> None:
        """Clear the parts of the arrays that a pattern covers."""
        with self._allocator.scratch(self._block_bytes) as zeros:
            if not zeros:
                raise UsageError("the RAM tier has no block left with which to clear the rows that were not restored")
            zeros.clear()
            self._promoter.load([Move(zeros, [pattern])], Load(arrays, use_vram=False))

    def copy_out(self, targets: Mapping[Entry, Bytes]) -> bool:
        """Copy entries into buffers, evicting nothing. Returns False if one has left the cache, or is damaged."""
        return self._copying.copy(targets)

    @contextmanager
    def writing_later(self, blocks: int) -> Iterator[None]:
        """The caller is about to insert this many blocks, and an engine waits for them.

        Nobody waits for their copy on disk. So if RAM has room for them all, write-behind does not start early.
        """
        shared = self._shared
        pool = shared.pool
        with shared.mutex:
            has_room = blocks <= len(pool.free) + pool.clean_blocks - pool.ring_blocks
            if has_room:
                shared.calls_before_writes += 1
        try:
            yield
        finally:
            if has_room:
                with shared.mutex:
                    shared.calls_before_writes -= 1

    def could_fit(
        self, blocks: int, row_bytes: int, counted: Callable[[Get], Iterable[Entry]] = lambda get: ()
    ) -> bool:
        """Whether the last tier can hold these blocks and their catalog rows, once all that may go is evicted.

        Pinned conversations stay. `counted` gives the cached entries that are among these blocks already.
        """
        store = self._shared.store
        tree = self._shared.tree
        if not store:
            return blocks <= self._shared.pool.lasting_blocks
        if tree.user_pins.pins and blocks + tree.blocks > store.quota.most_blocks(row_bytes + tree.row_bytes):
            with self._shared.mutex:
                pinned = tree.user_pins.protected().difference(counted(tree.entries.get))
            blocks += sum(entry.blocks for entry in pinned)
            row_bytes += sum(entry.row_bytes for entry in pinned)
        return blocks <= store.quota.most_blocks(row_bytes)

    def refuse_too_large(self, what: str) -> None:
        tier = "disk" if self._sync else "ram"
        beside = ", beside its pinned conversations" if self._shared.tree.user_pins.pins else ""
        self._shared.refuse(tier, "too_large", f"{what} are too many for the {tier} tier to keep whole{beside}")

    @contextmanager
    def insert(self, tally: Tally) -> Iterator[Insertion]:
        """Wait for this park's turn. What it inserts is leased until the context ends."""
        shared = self._shared
        with self._inserting, Lease(shared, writing=True) as lease:
            yield Insertion(shared, self._allocator, self._sync, self._copier, self._config.io_timeout_s, lease, tally)

    def open_sequence(
        self,
        parts: Sequence[LivePart],
        entries: Mapping[AddressTable, Sequence[Entry]],
        on_loss: Callable[[Entry], None],
    ) -> PinnedBlocks:
        streamer = Streamer(self._promoter, self._copier, parts, entries, self._config.resident_tokens)
        return PinnedBlocks(
            self._shared, self._allocator, self._promoter, self._copier, streamer, on_loss, self._sequences
        )

    def warm(self, is_ours: Callable[[Entry], bool] | None) -> None:
        """Start to read recent conversations into RAM, from the roots that `is_ours` accepts.

        Only the first call with an `is_ours` counts. A caller that does not know its model yet may first pass None,
        which reads the latest conversation of any model.
        """
        earlier = self._warming
        if not self._may_warm or (earlier and not earlier.is_a_guess):
            return
        if self._loader.is_done and not self._shared.tree.entries:
            return
        with suppress(ConfigError):  # There is no thread for it, and the cache works without.
            self._warming = Warming(
                self._shared, self._allocator, self._promoter, self._gate, self._loader, is_ours, earlier
            )

    # Making things last.

    def flush(self, ends: Sequence[Entry] | None = None, until: Callable[[], bool] = lambda: False) -> None:
        """Return once `ends` and their ancestors are durable, or sooner with `until`. `ends` defaults to all."""
        self._gate.check_process()
        if not self._loader.is_done:  # Then no call has got through the gate, so nothing is dirty.
            self._loader.raise_if_failed()
            return
        while self._flusher:
            with deferred:  # A signal ends the wait, which goes on if its handler does not raise.
                if ends is None:
                    with self._shared.mutex:
                        ends = list(self._shared.tree.dirty_leaves)
                is_durable = self._flusher.wait(ends, lambda: until() or deferred.waiting)
                if is_durable or until():
                    return

    def remove(self, find: Callable[[Get], Sequence[Entry]]) -> int:
        """Remove entries with their descendants, for good and for every process. Returns their bytes."""
        shared = self._shared
        sync = self._sync

        def doomed() -> set[Entry]:
            with shared.mutex:
                return {entry for top in find(self._transaction.get) for entry in top.subtree()}

        def remove_from_tree() -> int:
            with shared.mutex:
                entries = doomed()
                for entry in entries:
                    shared.tree.remove(entry)
                return sum(entry.size for entry in entries)

        if not sync:
            return remove_from_tree()
        # A removed entry stays readable for its readers. Saving it first lets it leave RAM while they still have it.
        with shared.mutex:
            in_use = [entry for entry in doomed() & shared.being_read() if entry.state is DIRTY]
        with suppress(StorageError):
            self.flush(in_use)
        try:
            with sync.in_step():
                size = remove_from_tree()
                sync.push()
                return size
        except OSError as error:
            remove_from_tree()
            raise StorageError(f"it is dropped in this process, but not yet from the directory: {error}") from error

    def come_to_rest(self) -> None:
        """For tests and benchmarks: let loading and warming end, and the flusher do all that is due."""
        self._gate.wait_for_catalog()
        if self._warming:
            self._warming.thread.join()
        if self._flusher:
            self._flusher.flush()

    # Closing.

    def drain(self, is_over: Callable[[], bool]) -> None:
        """The first half of closing: refuse further calls, and save what is dirty, newest first, until `is_over`."""
        self._calls_have_ended = self._gate.shut(is_over)
        if self._calls_have_ended:
            for sequence in list(self._sequences):
                sequence.close()
            while self._allocator.reap_uploads(wait=True):
                pass
            self._devices.close()
        # A new quota is something to save, so it is worth all the time that there is.
        patience_s = math.inf if self._changes_quota else _LOAD_AT_CLOSE_S
        give_up_at = time.monotonic() + patience_s
        self._loader.wait_until(lambda: is_over() or time.monotonic() >= give_up_at)
        if self._flusher and self._loader.is_done:
            self._flusher.drain(is_over)

    def close(self, is_over: Callable[[], bool] = lambda: False) -> Closed:
        """Drain if that has not been done, commit the last changes, and let go of the tiers. Call it once."""
        with deferred:
            if self._calls_have_ended is None:
                self.drain(is_over)
            have_stopped = [self._calls_have_ended, self._copying.close()]
            if self._flusher:
                have_stopped.append(self._flusher.close(is_over))
            if self._warming:
                have_stopped.append(join(self._warming.thread, is_over))
            report = report_unsaved(self._shared)
            if all(have_stopped):  # Otherwise something still uses the arena, which goes with the last reference.
                self._copier.close()
                self._shared.pool.arena.release()
            return report

    # About the whole cache.

    @property
    def secret(self) -> bytes:
        """The key of the digests in a request trace. It is random, and the same for all of a directory's processes."""
        self._gate.wait_for_catalog()
        store = self._shared.store
        if store and store.header.epoch:
            return store.header.epoch.encode()
        return self._own_secret

    def stats(self) -> Stats:
        self._gate.check_process()
        if self._gate.is_open:
            self._gate.wait_for_catalog()
        if not self._gate.is_open:  # It may also have been closed during that wait.
            raise UsageError("the cache is closed")
        with deferred:
            if self._sync:
                self._sync.catch_up(wait=False)
            with self._shared.mutex:
                live = [sequence.streamer.tally for sequence in self._sequences]
                return stats_of(self._shared, self._devices, live)
