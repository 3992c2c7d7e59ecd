"""The block manager: opens the tiers, and is what the layers above hold."""

from __future__ import annotations

import gc
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ..config import Config
from ..config.sizes import format_size
from ..errors import ConfigError, StorageError, UsageError
from ..results import Closed, Stats, TierStats, Usage
from ..tiers import capacity
from ..tiers.catalog import read_header
from ..tiers.directory import CATALOG, check_usable
from ..tiers.quota import Quota
from ..tiers.ram import RamArena
from ..tiers.store import Store
from ..transfer.devices import Devices
from ..transfer.machine import Machine
from .adaptive import Adaptive
from .entry import Entry
from .ledger import Lease, Ledger
from .mover import Mover
from .policy import Lru
from .ram_pool import RamPool
from .scrubbing import read_through
from .writer import Writer

log = logging.getLogger("strata_tiers")

POLICIES: dict[str, type[Lru]] = {"lru": Lru, "adaptive": Adaptive}
_RING_BYTES = 32 << 20
_RING_BLOCKS = 64


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Loading a catalog makes many objects and no garbage. Scanning them again and again would double its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.collect(1)  # One scan ages them. Left young, they would be scanned twice, during some request.
            gc.enable()


def _open_store(config: Config, machine: Machine) -> Store:
    assert config.directory is not None
    path = Path(config.directory).absolute()
    check_usable(path)
    header = read_header(path / CATALOG)
    if isinstance(config.disk, int):
        block_bytes = header.block_bytes if header else int(config.block)
        if not (quota := Quota(config.disk, block_bytes)).most_blocks():
            least = format_size(quota.catalog_bytes(0) + 2 * block_bytes + 4096)
            raise ConfigError(
                f"disk={config.disk} bytes cannot hold a block and its catalog: give at least {least}, or 0"
            )
    quota_bytes = config.disk if isinstance(config.disk, int) else capacity.auto_quota_bytes(path)
    return Store(
        path, machine.disk, block_bytes=int(config.block), quota_bytes=quota_bytes, disk_io=config.disk_io,
        timeout_s=config.io_timeout_s,
    )  # fmt: skip


class BlockManager:
    def __init__(
        self,
        config: Config,
        machine: Machine,
        entry_blocks: Callable[[int], int] = lambda block_bytes: 1,
        vram_bytes: Callable[[int], int] | None = None,
    ) -> None:
        """Given the directory's block size, `entry_blocks` is the largest entry, and `vram_bytes` what "auto" means."""
        self.config, self._pid = config, os.getpid()
        self.store: Store | None = None
        self._broken: OSError | None = None
        with _collector_paused():
            if config.directory is not None and config.disk != 0:
                try:
                    self.store = _open_store(config, machine)
                except OSError as error:
                    self._broken = error
                    log.warning("cannot open %s (%s): nothing will be saved", config.directory, error)
            self.block_bytes = self.store.header.block_bytes if self.store else int(config.block)
            try:
                self.pool = self._open_pool(entry_blocks(self.block_bytes))
            except ConfigError:
                if self.store:
                    self.store.close()
                raise
            self.ledger = Ledger(self.pool, POLICIES[config.eviction](), self.store, machine.clock_ns)
            self.lock, self.forest = self.ledger.lock, self.ledger.forest
            self._load()
        self.copier = machine.copier(machine.disk)
        self.writer = Writer(self.ledger, self.copier, config, threaded=machine.threads) if self.store else None
        self.mover = Mover(self.ledger, self.copier, self.writer, config.io_timeout_s)
        vram = vram_bytes(self.block_bytes) if vram_bytes and config.vram == "auto" else config.vram
        self.devices = Devices(self.pool.arena, self.copier, vram, on_host=machine.host_vram)

    def _open_pool(self, entry_blocks: int) -> RamPool:
        config = self.config
        ram = config.ram if isinstance(config.ram, int) else capacity.auto_ram_bytes(int(config.ram_min_free))
        blocks, ring = ram // self.block_bytes, max(1, min(_RING_BYTES // self.block_bytes, _RING_BLOCKS))
        if retains := blocks >= 2 * entry_blocks:
            ring = max(entry_blocks, min(ring, blocks // 8))
        else:
            if config.ram != 0:
                log.warning("ram=%s is too small to keep anything: it serves only as a staging ring", format_size(ram))
            blocks = ring = max(2 * entry_blocks, blocks if ram else ring)
        return RamPool(RamArena(blocks, self.block_bytes), ring_blocks=ring, retains=retains)

    def _load(self) -> None:
        store, mirror = self.store, self.ledger.mirror
        if store and mirror:
            try:
                with store.catalog_lock.held():
                    mirror.pull()
                    if learnt := store.learnt():
                        self.forest.policy.load(learnt)
                    if isinstance(self.config.disk, int):  # "auto" leaves a shared directory's quota as it is.
                        mirror.set_quota(self.config.disk)
            except OSError as error:
                self.ledger.refuse("disk", "catalog", f"cannot use the catalog in {store.path}: {error}")

    @property
    def is_forked(self) -> bool:
        return os.getpid() != self._pid

    def check_process(self) -> None:
        if self.is_forked:
            raise UsageError("this cache was opened before a fork: open a new one in the child process")

    def lease(self, *, writing: bool = False) -> Lease:
        return Lease(self.ledger, writing)

    def could_fit(self, blocks: int, row_bytes: int) -> bool:
        """Whether this much fits once everything else is evicted."""
        return blocks <= (self.store.quota.most_blocks(row_bytes) if self.store else self.pool.lasting_blocks)

    def allocate(self, entries: Sequence[Entry], *, wait: bool = True) -> int:
        """Give RAM and a pin to new private entries, up to a window. Returns for how many there was room."""

        def attempt() -> int:
            count, room = 0, self.mover.window_blocks
            for entry in entries:
                if room <= 0 or not self.pool.allocate(entry):
                    break
                count, room = count + 1, room - entry.blocks
            return count

        with self.lock:
            count = attempt()
        return count or (self.mover.with_ram(attempt) if wait else None) or 0

    def new_entry(self, size: int) -> Entry | None:
        """A private, pinned entry, if room can be made."""
        entry = Entry(size, self.block_bytes)
        return entry if self.allocate([entry]) else None

    def unpin(self, entries: Sequence[Entry]) -> None:
        with self.lock:
            self.pool.unpin(entries)
            self.lock.notify_all()

    def has_ram_for(self, blocks: int) -> bool:
        """Without a disk, RAM is the last tier: whether this much more would leave the ring free. Needs the lock."""
        pool = self.pool
        room = pool.lasting_blocks - self.forest.blocks - blocks
        return room >= pool.held_blocks or room >= sum([entry.blocks for entry in pool.held if not entry.listed])

    def trim_ram(self, blocks: int = 0) -> bool:
        """Without a disk, evict until there is RAM for this much more. Returns whether there is."""
        if self.store:
            return True
        with self.lock:
            if not self.has_ram_for(blocks):
                self.ledger.run_replacements()
                self.pool.evictions += self.forest.evict_until(lambda: self.has_ram_for(blocks), self.ledger.now())
            return self.has_ram_for(blocks)

    def drop_if_damaged(self, entries: Sequence[Entry]) -> None:
        """Check copies on disk that a park is about to rely on, so that parking again heals them."""
        records = {entry.record: entry for entry in entries if entry.record and entry.blocks and not entry.verified}
        if not records or not self.store:
            return
        try:
            for group in read_through(self.store.slabs, self.copier, list(records), self.config.io_timeout_s):
                for record, payload in group:
                    records[record].verified = True
                    if not payload:
                        self.ledger.drop_damaged(record, "found while parking")
        except OSError as error:
            self.ledger.refuse("disk", "unreadable", f"cannot check blocks on disk: {error}")

    def wait(self, ends: Sequence[Entry], until: Callable[[], bool] = lambda: False) -> None:
        self.check_process()
        if self._broken:
            raise StorageError(f"cannot save to {self.config.directory}: {self._broken}")
        if self.writer:
            self.writer.wait(ends, until)

    def stats(self, usage: Usage) -> Stats:
        size, counts, refusals = self.block_bytes, self.ledger.counts, self.ledger.refusals
        arenas, pool = [link.arena for link in list(self.devices.links.values())], self.pool
        with self.ledger.lookup():
            vram = TierStats(
                capacity_bytes=sum(arena.blocks for arena in arenas) * size,
                used_bytes=sum(arena.used_blocks for arena in arenas) * size,
                hits=sum(arena.hits for arena in arenas),
                evictions=sum(arena.evictions for arena in arenas),
                refusals=dict(+self.devices.refusals),
            )
            ram = TierStats(
                capacity_bytes=pool.blocks * size * pool.retains,
                used_bytes=(pool.blocks - len(pool.free)) * size * pool.retains,
                hits=counts["ram_hits"],
                evictions=pool.evictions,
                refusals=dict(refusals["ram"]),
            )
            disk = TierStats(
                capacity_bytes=self.store.header.quota_bytes if self.store else 0,
                used_bytes=sum(entry.blocks for entry in self.forest.entries.values() if entry.record) * size,
                hits=counts["disk_hits"],
                evictions=counts["disk_evictions"],
                refusals=dict(refusals["disk"]),
            )
            return Stats(
                vram=vram, ram=ram, disk=disk, unsaved_bytes=self._unsaved().unsaved_bytes,
                disk_written_bytes=counts["disk_written_bytes"], usage=usage,
            )  # fmt: skip

    def _unsaved(self) -> Closed:
        with self.lock:
            unsaved = [entry for entry in self.forest.unsaved if entry.size] if self.store or self._broken else []
            return Closed(
                unsaved_conversations=len({entry.parked_at for entry in unsaved if not entry.children}),
                unsaved_bytes=sum(entry.size for entry in unsaved),
            )

    def close(self, deadline_s: float | None = None) -> Closed:
        while self.mover.reap_uploads(wait=True):
            pass
        self.devices.close()
        idle = self.writer.close(deadline_s) if self.writer else True
        report = self._unsaved()
        if report.unsaved_bytes:
            log.warning(
                "closed with %s of %d conversations not saved",
                format_size(report.unsaved_bytes), report.unsaved_conversations,
            )  # fmt: skip
        if idle:  # Otherwise its last round still reads the arena, which goes with the last reference.
            self.copier.close()
            self.pool.arena.release()
        return report
