"""The tiers' counters as `Stats`, and what is left unsaved as `Closed`."""

from __future__ import annotations

import logging
from collections.abc import Iterable

from ..config.sizes import format_size
from ..results import Closed, Stats, TierStats, Usage
from ..transfer.devices import Devices
from .moves import Tally
from .shared import SharedState

log = logging.getLogger("strata_tiers")


def stats_of(shared: SharedState, devices: Devices, live: Iterable[Tally]) -> Stats:
    """It reads no entry, so it costs the same at any size. Needs the manager's lock.

    `live` is what the open sequences have cost so far. They add it to the total only as they close, to save time.
    """
    pool = shared.pool
    tree = shared.tree
    store = shared.store
    counts = shared.counts
    block_bytes = pool.block_bytes
    arenas = [link.arena for link in list(devices.links.values())]
    return Stats(
        vram=TierStats(
            capacity_bytes=sum(arena.blocks for arena in arenas) * block_bytes,
            used_bytes=sum(arena.used_blocks for arena in arenas) * block_bytes,
            hits=sum(arena.hits for arena in arenas),
            evictions=sum(arena.evictions for arena in arenas),
            refusals=dict(+devices.refusals),
        ),
        ram=TierStats(
            capacity_bytes=pool.blocks * block_bytes if pool.retains else 0,
            used_bytes=(pool.blocks - len(pool.free)) * block_bytes if pool.retains else 0,
            hits=counts["ram_hits"],
            evictions=pool.evictions,
            refusals=shared.refusals["ram"].by_reason(),
        ),
        disk=TierStats(
            capacity_bytes=store.header.quota_bytes if store else 0,
            used_bytes=(tree.blocks - tree.dirty_blocks) * block_bytes,
            hits=counts["disk_hits"],
            evictions=counts["disk_evictions"],
            refusals=shared.refusals["disk"].by_reason(),
        ),
        unsaved_bytes=tree.dirty_bytes if store else 0,
        disk_written_bytes=counts["disk_written_bytes"],
        usage=sum((Usage(**tally) for tally in live), Usage(**shared.usage)),
    )


def report_unsaved(shared: SharedState) -> Closed:
    """What closing leaves only in RAM. If there is any, that is logged."""
    if not shared.store:
        return Closed()
    with shared.mutex:
        # The leaves of one park have the same stamp. A root is no conversation.
        conversations = len({leaf.parked_at for leaf in shared.tree.dirty_leaves if leaf.parent})
        size = shared.tree.dirty_bytes
    if size:
        log.warning("closed with %s of %d conversations not saved", format_size(size), conversations)
    return Closed(unsaved_conversations=conversations, unsaved_bytes=size)
