"""The block manager: all that the layers above may ask of the tiers. It alone takes their locks."""

from __future__ import annotations

import logging
import math
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Protocol, TypeVar

from ..config import Config
from ..config.sizes import format_size
from ..errors import ConfigError, StorageError, UsageError
from ..results import Closed, Stats, Usage
from ..tiers import history
from ..tiers.ram import Bytes
from ..transfer.address_table import AddressTable, LivePart
from ..transfer.arrival import Arrival
from ..transfer.devices import Arrays, Devices
from ..transfer.jobs import Pattern
from ..transfer.machine import Machine
from ..transfer.views import View, Views
from .adaptive import Adaptive
from .allocator import Allocator
from .catalog_sync import CatalogSync
from .closing import join
from .copying import Copying
from .disk_space import DiskSpace, Progress
from .entry import BOOKMARK, DIRTY, Entry
from .flusher import Flusher
from .gate import Gate
from .insertion import Insertion
from .interrupts import deferred
from .loader import Loader
from .metrics import stats_of
from .moves import Move, Tally
from .opening import new_pool, new_store
from .pinned_blocks import PinnedBlocks
from .policy import Lru
from .promotion import Load, Loaded, Promoter
from .shared import Lease, SharedState
from .streamer import Streamer
from .transaction import Transaction
from .tree import PrefixTree
from .warming import Warming

__all__ = ["BlockManager", "Get", "Lease", "Transaction"]

log = logging.getLogger("strata_tiers")

POLICIES: dict[str, type[Lru]] = {"lru": Lru, "adaptive": Adaptive}

# With nothing to save, `close` waits this long for the catalog, so that it can still tidy a small directory.
_LOAD_AT_CLOSE_S = 0.5

Get = Callable[[bytes], Entry | None]  # The cached entry with a key.


class Found(Protocol):
    @property
    def ends(self) -> Sequence[Entry]:
        """A lease on these keeps all that was found."""


F = TypeVar("F", bound=Found)


class BlockManager:
    """A caller enters `gate` first, except for `get`, `flush`, `stats`, `drain` and `close`.

    Work in the background enters no gate, so that it can go on between `drain` and `close`. It may use only `get`,
    `transaction`, `bookmarked`, `is_busy` and `copy_out`.
    """

    def __init__(
        self,
        config: Config,
        machine: Machine,
        entry_blocks: Callable[[int], int] = lambda block_bytes: 1,
        vram_bytes: Callable[[int, int], int] | None = None,
    ) -> None:
        """Given the directory's block size, `entry_blocks` is the largest entry.

        Given that size and a device's number, `vram_bytes` is what "auto" means on that device.
        """
        self._config, timeout_s = config, config.io_timeout_s
        with deferred, ExitStack() as on_failure:
            store, failure, header = new_store(config, machine.disk), None, None
            if store:
                on_failure.callback(store.close)
                try:
                    header = store.open()
                except OSError as error:
                    failure = error
                store.is_in_use = True
            self._block_bytes = size = store.header.block_bytes if store else int(config.block)
            pool = new_pool(config, size, entry_blocks(size))
            budget = None if config.daily_writes is None else int(config.daily_writes)
            self._shared = shared = SharedState(pool, POLICIES[config.eviction](), store, machine.clock_ns, budget)
            # "auto" leaves a shared directory's quota as it is.
            quota_bytes = config.disk if isinstance(config.disk, int) else None
            self._sync = sync = CatalogSync(shared, quota_bytes) if store else None
            self._changes_quota = header is not None and quota_bytes not in (None, header.quota_bytes)
            self._loader = loader = Loader(shared, None if failure else sync)
            if sync and failure:
                sync.report_unopened(failure)
            elif header and not (machine.threads and header.sequence):
                loader.load_now()
            self._copier = copier = machine.copier(machine.disk)
            on_failure.callback(copier.close)
            self._flusher = Flusher(shared, sync, loader, copier, config, machine.threads) if sync else None
            on_failure.pop_all()
            self._allocator = Allocator(shared, self._flusher, timeout_s)
            self._promoter = Promoter(shared, self._allocator, self._sync, copier, timeout_s)

            def arena_bytes(device: int) -> int | None:
                if config.vram != "auto":
                    return int(config.vram)
                return vram_bytes(size, device) if vram_bytes else None

            pinned_bytes = None if config.pinned_ram is None else int(config.pinned_ram)
            self._devices = Devices(pool.arena, copier, arena_bytes, pinned_bytes, on_host=machine.host_vram)
            self._gate, self._transaction = Gate(shared, self._devices, loader), Transaction(shared, self._flusher)
            self._copying = Copying(shared, sync, copier, timeout_s)
            self._sequences: set[PinnedBlocks] = set()
            self._may_warm = config.warm and machine.threads and pool.retains
            self._warming: Warming | None = None
            # Two long parks could each take half of the last tier and wait for the other. So they take turns.
            self._inserting = threading.Lock()
            self._calls_have_ended: bool | None = None  # Known after `drain`.
            self._own_secret = secrets.token_bytes(16)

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
        if self._sync:
            self._sync.catch_up(wait=self._sync.others_have_committed())

    def lease(self) -> Lease:
        return Lease(self._shared)

    def lookup(self, find: Callable[[Get], F], lease: Lease) -> F:
        """Find entries among every process's, and lease them. `find` runs under the lock, and may run twice.

        It waits for the catalog only if a commit that this process has not seen concerns what was found.
        """
        shared, sync = self._shared, self._sync

        def attempt(get: Get = self._transaction.get) -> F:
            with shared.mutex:
                lease.move_to((found := find(get)).ends)
                shared.publish_leases()
                return found

        if not sync:
            return attempt()
        sync.catch_up(wait=False)
        with shared.mutex:
            found, seen = attempt(), sync.seen
        missed = sync.missed(lease, seen)
        if not (missed.removed or (missed.extended and not lease.writing)):
            return found
        try:
            with sync.in_step():
                return attempt()
        except OSError as error:
            sync.report(error)
            return attempt(lambda key: None) if missed.removed else found  # It may have been dropped for its NaNs.

    def transaction(self) -> Transaction:
        if not self._loader.is_done:
            self._gate.wait_for_catalog()
        return self._transaction

    def bookmarked(self, is_ours: Callable[[Entry], bool]) -> list[Entry]:
        """The entries that are flagged BOOKMARK, under the roots that `is_ours` accepts."""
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
        """`close` waits for it before it destroys the device's events, unless a later load has seen it end."""
        self._allocator.unpin([], after=[arrival])

    def load_zeros(self, pattern: Pattern, arrays: Arrays) -> None:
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
        shared, pool = self._shared, self._shared.pool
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

    def could_fit(self, blocks: int, row_bytes: int) -> bool:
        """Whether the last tier can hold this much, once everything else is evicted."""
        store = self._shared.store
        return blocks <= (store.quota.most_blocks(row_bytes) if store else self._shared.pool.lasting_blocks)

    def refuse_too_large(self, what: str) -> None:
        tier = "disk" if self._sync else "ram"
        self._shared.refuse(tier, "too_large", f"{what} are too many for the {tier} tier to keep whole")

    @contextmanager
    def insert(self, tally: Tally) -> Iterator[Insertion]:
        shared, timeout_s = self._shared, self._config.io_timeout_s
        with self._inserting, Lease(shared, writing=True) as lease:
            yield Insertion(shared, self._allocator, self._sync, self._copier, timeout_s, lease, tally)

    def open_sequence(
        self,
        parts: Sequence[LivePart],
        entries: Mapping[AddressTable, Sequence[Entry]],
        on_loss: Callable[[Entry], None],
    ) -> PinnedBlocks:
        promoter, copier = self._promoter, self._copier
        streamer = Streamer(promoter, copier, parts, entries, self._config.resident_tokens)
        return PinnedBlocks(self._shared, self._allocator, promoter, copier, streamer, on_loss, self._sequences)

    def warm(self, is_ours: Callable[[Entry], bool] | None) -> None:
        """Only the first call with an `is_ours` counts. One with None may come before it, as a guess."""
        earlier = self._warming
        may_have_entries = not self._loader.is_done or bool(self._shared.tree.entries)
        if self._may_warm and may_have_entries and (not earlier or earlier.is_a_guess):
            with suppress(ConfigError):  # There is no thread for it, and the cache works without.
                self._warming = Warming(
                    self._shared, self._allocator, self._promoter, self._gate, self._loader, is_ours, earlier
                )

    # Making things last.

    def flush(self, ends: Sequence[Entry] | None = None, until: Callable[[], bool] = lambda: False) -> None:
        """Return once these entries, or all, are durable, or sooner with `until`."""
        self._gate.check_process()
        if not self._loader.is_done:  # Then no call has got through the gate, so nothing is dirty.
            self._loader.raise_if_failed()
            return
        is_done = False
        while self._flusher and not is_done:
            with deferred:  # A signal ends the wait, which goes on if its handler does not raise.
                with self._shared.mutex:
                    ends = list(self._shared.tree.dirty_leaves) if ends is None else ends
                is_done = self._flusher.wait(ends, lambda: until() or deferred.waiting) or until()

    def remove(self, find: Callable[[Get], Sequence[Entry]]) -> int:
        """Remove entries with their descendants, for good and for every process. Returns their bytes."""
        shared, sync = self._shared, self._sync

        def doomed() -> set[Entry]:
            with shared.mutex:
                return {entry for top in find(self._transaction.get) for entry in top.subtree()}

        def remove_here() -> int:
            with shared.mutex:
                entries = doomed()
                for entry in entries:
                    shared.tree.remove(entry)
                return sum(entry.size for entry in entries)

        if not sync:
            return remove_here()
        with shared.mutex:
            in_use = [entry for entry in doomed() & shared.being_read() if entry.state is DIRTY]
        with suppress(StorageError):  # From disk, their readers can have them without keeping all of RAM.
            self.flush(in_use)
        try:
            with sync.in_step():
                size = remove_here()
                sync.push()
                return size
        except OSError as error:
            remove_here()
            raise StorageError(f"it is dropped in this process, but not yet from the directory: {error}") from error

    def compact(
        self, removal: Callable[[PrefixTree], object], wipe: bool, progress: Progress
    ) -> tuple[list[Entry], int]:
        """For upkeep, which closes the manager next. See `DiskSpace.compact`."""
        assert self._sync
        self._gate.wait_for_catalog()
        space = DiskSpace(self._shared, self._sync, self._copier, self._config.io_timeout_s)
        return space.compact(removal, wipe, progress)

    def come_to_rest(self) -> None:
        """For tests and benchmarks: let warming end, and the flusher do all that is due."""
        self._gate.wait_for_catalog()
        if self._warming:
            self._warming.thread.join()
        if self._flusher:
            self._flusher.flush()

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
            is_idle = bool(self._calls_have_ended)
            is_idle &= self._copying.close()
            if self._flusher:
                is_idle &= self._flusher.close(is_over)
            if self._warming:
                is_idle &= join(self._warming.thread, is_over)
            report = self._report_unsaved()
            if is_idle:  # Otherwise something still uses the arena, which goes with the last reference.
                self._copier.close()
                self._shared.pool.arena.release()
            return report

    def _report_unsaved(self) -> Closed:
        if not self._sync:
            return Closed()
        with self._shared.mutex:
            conversations = len({leaf.parked_at for leaf in self._shared.tree.dirty_leaves if leaf.parent})
            size = self._shared.tree.dirty_bytes
        if size:
            log.warning("closed with %s of %d conversations not saved", format_size(size), conversations)
        return Closed(unsaved_conversations=conversations, unsaved_bytes=size)

    # Metrics.

    def account(self, tally: Tally, **more: float) -> Usage:
        usage = Usage(**tally, **more)  # type: ignore[arg-type]
        with self._shared.mutex:
            self._shared.usage.update(vars(usage))
            if usage.written_bytes and self._shared.is_over_budget:
                self._shared.uncommitted[history.OVER_BUDGET] += 1
                self._shared.refuse("disk", "daily_writes", "today's daily_writes are used up: parks stay in RAM")
        return usage

    def count_request(self, tokens: int, reused: int, reason: str) -> None:
        counts = {history.REQUESTS: 1, history.REUSED: reused, history.READ: tokens - reused}
        with self._shared.mutex:
            self._shared.uncommitted.update(
                counts | ({} if reason in ("complete", "end") else {history.MISS + reason: 1})
            )

    @property
    def is_over_budget(self) -> bool:
        if self._config.daily_writes is not None:
            self._gate.wait_for_catalog()  # It has today's count.
        return self._shared.is_over_budget

    @property
    def secret(self) -> bytes:
        """Random, and the same for all of a directory's processes."""
        self._gate.wait_for_catalog()
        return (self._shared.store.header.epoch.encode() if self._shared.store else b"") or self._own_secret

    def stats(self) -> Stats:
        self._gate.check_process()
        if self._gate.is_open:
            self._gate.wait_for_catalog()
        if not self._gate.is_open:
            raise UsageError("the cache is closed")
        with deferred:
            if self._sync:
                self._sync.catch_up(wait=False)
            with self._shared.mutex:
                live = [each.streamer.tally for each in self._sequences]
                return stats_of(self._shared, self._devices, live)
