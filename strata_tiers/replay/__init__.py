"""`strata-tiers replay`: the hit rate that a cache of some size would have had on a trace of requests.

It runs the product's own tree and eviction policies, on the trace's clock. Each block of the trace is one entry.
"""

from __future__ import annotations

import heapq
from bisect import bisect_left
from collections.abc import Callable, Container, Sequence

from ..blocks.entry import Entry
from ..blocks.policy import Lru
from ..blocks.tree import PrefixTree
from .traces import TraceRequest

# The optimal policy's order of eviction, least first: (minus the block's next use, minus its depth, the block).
# It is a plain tuple, because one is made for each block of each request.
_Rank = tuple[int, int, int]


def _cached_prefix(blocks: Sequence[int], is_cached: Callable[[int], bool]) -> int:
    """How many of a prompt's blocks are cached. Those are always a prefix, so its end can be found by bisection."""
    return bisect_left(blocks, True, key=lambda block: not is_cached(block))


def _key(block: int) -> bytes:
    return block.to_bytes(8, "little")


def hit_rate(requests: Sequence[TraceRequest], capacity_blocks: int, policy: Lru) -> float:
    """The share of prompt blocks found as a prefix."""
    tree = PrefixTree(policy)
    cached: Container[bytes] = tree.entries
    start_s = requests[0].at_s
    hits = 0
    for at_s, blocks in requests:
        now = max(int((at_s - start_s) * 1e9), tree.latest_stamp + 1)  # In nanoseconds, and never the same twice.
        found = _cached_prefix(blocks, lambda block: _key(block) in cached)
        hits += found
        last = tree.entries[_key(blocks[found - 1])] if found else None
        # A prompt's last block is partly filled, so the next turn has another in its place.
        cohort = policy.visit(lambda: blocks[:-1], now)  # noqa: B023 - called at once.
        end = min(len(blocks), capacity_blocks)
        for position in range(found, end):
            entry = Entry(size=1, block_bytes=1)
            entry.key = _key(blocks[position])
            entry.position = position
            entry.used_at = now
            entry.cohort = cohort
            tree.add(entry, last, has_children=position + 1 < end)
            last = entry
        if last:
            tree.touch(last, now, cohort)
            with tree.shielding([last]):
                tree.evict_until(lambda: tree.blocks <= capacity_blocks, now)
    return hits / sum(len(blocks) for _, blocks in requests)


def _next_uses(requests: Sequence[TraceRequest]) -> list[list[int]]:
    """For each block of each request, the number of the next request that has the same block."""
    never = len(requests)
    upcoming: dict[int, int] = {}
    last_first = []
    for number in reversed(range(len(requests))):
        blocks = requests[number].blocks
        last_first.append([upcoming.get(block, never) for block in blocks])
        upcoming.update(dict.fromkeys(blocks, number))
    return last_first[::-1]


def optimal_hit_rate(requests: Sequence[TraceRequest], capacity_blocks: int) -> float:
    """The hit rate of a policy that knows the future.

    It evicts the block that is needed furthest in the future, and of those the deepest, which is always a leaf.
    """
    cached: dict[int, _Rank] = {}
    heap: list[_Rank] = []  # It also has outdated ranks, which are skipped as they come up.
    hits = 0
    for (_, blocks), uses in zip(requests, _next_uses(requests), strict=True):
        hits += _cached_prefix(blocks, cached.__contains__)
        for depth, (block, use) in enumerate(zip(blocks, uses, strict=True)):
            rank = (-use, -depth, block)
            cached[block] = rank
            heapq.heappush(heap, rank)
        while len(cached) > capacity_blocks:
            rank = heapq.heappop(heap)
            _, _, victim = rank
            if cached.get(victim) is rank:
                del cached[victim]
        if len(heap) > 4 * capacity_blocks:  # Most of the heap is outdated. A sorted list is a heap too.
            heap = sorted(cached.values())
    return hits / sum(len(blocks) for _, blocks in requests)
