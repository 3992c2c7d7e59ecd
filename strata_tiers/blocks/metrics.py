"""The tiers' counters, as `Stats`. It reads no entry, so it costs the same at any size."""

from __future__ import annotations

from collections.abc import Iterable

from ..results import Stats, TierStats, Usage
from ..transfer.devices import Devices
from .moves import Tally
from .shared import SharedState


def stats_of(shared: SharedState, devices: Devices, live: Iterable[Tally]) -> Stats:
    """`live` is what open sequences have cost: a token has no time to add that to the total. Needs the lock."""
    pool, tree, store, counts, size = shared.pool, shared.tree, shared.store, shared.counts, shared.pool.block_bytes
    arenas = [link.arena for link in list(devices.links.values())]
    return Stats(
        vram=TierStats(
            capacity_bytes=sum(arena.blocks for arena in arenas) * size,
            used_bytes=sum(arena.used_blocks for arena in arenas) * size,
            hits=sum(arena.hits for arena in arenas),
            evictions=sum(arena.evictions for arena in arenas),
            refusals=dict(+devices.refusals),
        ),
        ram=TierStats(
            capacity_bytes=pool.blocks * size * pool.retains,
            used_bytes=(pool.blocks - len(pool.free)) * size * pool.retains,
            hits=counts["ram_hits"],
            evictions=pool.evictions,
            refusals=shared.refusals["ram"].by_reason(),
        ),
        disk=TierStats(
            capacity_bytes=store.header.quota_bytes if store else 0,
            used_bytes=(tree.blocks - tree.dirty_blocks) * size,
            hits=counts["disk_hits"],
            evictions=counts["disk_evictions"],
            refusals=shared.refusals["disk"].by_reason(),
        ),
        unsaved_bytes=tree.dirty_bytes if store else 0,
        disk_written_bytes=counts["disk_written_bytes"],
        usage=sum((Usage(**tally) for tally in live), Usage(**shared.usage)),
    )
