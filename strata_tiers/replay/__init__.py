"""Runs the product's tree and policies over a trace, on the trace's clock. Each trace block is one entry."""

from __future__ import annotations

import heapq
from bisect import bisect_left
from collections.abc import Callable, Container, Sequence

from ..blocks.entry import Entry
from ..blocks.policy import Lru
from ..blocks.tree import PrefixTree
from .traces import Request


def _found(blocks: Sequence[int], is_cached: Callable[[int], bool]) -> int:
    """What is cached is always a prefix, so its end can be bisected."""
    return bisect_left(blocks, True, key=lambda block: not is_cached(block))


def _key(block: int) -> bytes:
    return block.to_bytes(8, "little")


def hit_rate(requests: Sequence[Request], capacity_blocks: int, policy: Lru) -> float:
    """The share of prompt blocks found as a prefix."""
    tree, hits, start_s = PrefixTree(policy), 0, requests[0].at_s
    cached: Container[bytes] = tree.entries
    for at_s, blocks in requests:
        now = max(int((at_s - start_s) * 1e9), tree.latest_stamp + 1)
        hits += (found := _found(blocks, lambda block: _key(block) in cached))
        last = tree.entries[_key(blocks[found - 1])] if found else None
        # A prompt's last block is partly filled, so the next turn has another in its place.
        cohort = policy.visit(lambda: blocks[:-1], now)  # noqa: B023 - called at once.
        end = min(len(blocks), capacity_blocks)
        for position in range(found, end):
            entry = Entry(1, 1)
            entry.key, entry.position, entry.used_at, entry.cohort = _key(blocks[position]), position, now, cohort
            tree.add(entry, last, has_children=position + 1 < end)
            last = entry
        if last:
            tree.touch(last, now, cohort)
            with tree.shielding([last]):
                tree.evict_until(lambda: tree.blocks <= capacity_blocks, now)
    return hits / sum(len(blocks) for _, blocks in requests)


def optimal_hit_rate(requests: Sequence[Request], capacity_blocks: int) -> float:
    """Evicts the block that is needed furthest in the future, and of those the deepest, which is always a leaf."""
    never, next_use = len(requests), []
    upcoming: dict[int, int] = {}
    for number in reversed(range(len(requests))):
        next_use.append([upcoming.get(block, never) for block in requests[number].blocks])
        upcoming.update(dict.fromkeys(requests[number].blocks, number))
    cached: dict[int, tuple[int, int, int]] = {}
    heap: list[tuple[int, int, int]] = []
    hits = 0
    for (_, blocks), uses in zip(requests, reversed(next_use), strict=True):
        hits += _found(blocks, cached.__contains__)
        for depth, (block, use) in enumerate(zip(blocks, uses, strict=True)):
            cached[block] = rank = (-use, -depth, block)
            heapq.heappush(heap, rank)
        while len(cached) > capacity_blocks:
            if cached.get((rank := heapq.heappop(heap))[2]) is rank:
                del cached[rank[2]]
        if len(heap) > 4 * capacity_blocks:  # Most of it is outdated.
            heap = sorted(cached.values())
    return hits / sum(len(blocks) for _, blocks in requests)
