"""Parks, restores and decoding on a CUDA card, beside the speed of its bus. It needs 6 GB of VRAM."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from strata_tiers import Config, Identity, Layout, TieredCache

from .common import BLOCK, Trial, random_tokens, randomise, timed
from .on_card import CardBench

SIZE = 768 * BLOCK  # 1.6 GB.
HEADS = 2
LAYERS, CONTEXT, RESIDENT, SELECTED = 12, 131_072, 8192, 2048


def finished(action: Callable[[], object]) -> Trial:
    def trial() -> float:
        runtime.deviceSynchronize()
        return timed(lambda: (action(), runtime.deviceSynchronize()))

    return trial


def by_head(layout: Layout, tokens: int) -> dict[str, Any]:
    """Random rows, shaped (heads, tokens, width) in memory, as transformers keeps them."""
    return {
        name: cupy.asarray(randomise(np.empty((HEADS, tokens, part.shape[1]), np.int8), seed)).transpose(1, 0, 2)
        for seed, (name, part) in enumerate(layout.per_token.items())
    }


class Bus:
    """The limit: one copy between pinned RAM and the card."""

    def __init__(self, size: int) -> None:
        host, card = self._memory = cupy.cuda.PinnedMemory(size), cupy.cuda.Memory(size)
        self.up = finished(lambda: runtime.memcpyAsync(card.ptr, host.ptr, size, runtime.memcpyHostToDevice, 0))
        self.down = finished(lambda: runtime.memcpyAsync(host.ptr, card.ptr, size, runtime.memcpyDeviceToHost, 0))


class Conversation:
    def __init__(self, parts: int, size: int) -> None:
        self.layout = Layout({f"part{index:02}": ((HEADS, 512), "int8") for index in range(parts)})
        self.tokens = size // (parts * HEADS * 512)
        self.size, self.prompt = self.tokens * parts * HEADS * 512, random_tokens(self.tokens + 1)
        self.kv = by_head(self.layout, self.tokens)

    def open(self, vram: int | str) -> TieredCache:
        return TieredCache(Config(ram=2 * self.size + 64 * BLOCK, vram=vram), Identity("bench"), self.layout)

    def park(self, cache: TieredCache) -> float:
        cache.drop(self.prompt[:1])
        before = cache.stats().usage.written_bytes
        seconds = finished(lambda: cache.park(self.prompt[:-1], self.kv))()
        assert cache.stats().usage.written_bytes - before == self.size
        return seconds

    def restore(self, cache: TieredCache, tier: str) -> float:
        before = getattr(cache.stats().usage, tier)
        seconds = finished(lambda: cache.restore(self.prompt, self.kv))()
        assert getattr(cache.stats().usage, tier) - before == self.size, f"not all of it counted as {tier}"
        return seconds


def _bulk(bench: CardBench, parts: int, vram_blocks: int) -> None:
    conversation = Conversation(parts, SIZE // bench.shrink)
    bus, way = Bus(conversation.size), f"{parts} parts, {'staged' if vram_blocks else 'vram=0'}"
    with conversation.open(vram_blocks * BLOCK) as cache:

        def from_ram() -> float:
            for link in cache._manager._devices.links.values():
                link.arena.claim(link.arena.cache_blocks)  # Empties the VRAM tier.
            return conversation.restore(cache, "ram_bytes")

        trials = {"down": bus.down, "park": lambda: conversation.park(cache), "up": bus.up, "restore": from_ram}
        seconds = bench.side_by_side(trials)
    size = conversation.size
    bench.speed(f"restore from RAM, {way} / one pinned copy", size, seconds["restore"], seconds["up"], ">= 0.85")
    bench.speed(f"park with digests, {way} / one pinned copy", size, seconds["park"], seconds["down"], ">= 0.70")


def parks_and_restores(bench: CardBench, scratch: Path) -> None:
    for parts, vram_blocks in (2, 128), (24, 128), (64, 128), (64, 0):
        _bulk(bench, parts, vram_blocks)
        cupy.get_default_memory_pool().free_all_blocks()


def vram_tier(bench: CardBench, scratch: Path) -> None:
    conversation = Conversation(24, SIZE // bench.shrink)
    with conversation.open(conversation.size * 9 // 8 + 16 * BLOCK) as cache:
        conversation.park(cache)
        seconds = bench.side_by_side({"restore": lambda: conversation.restore(cache, "vram_bytes")})
    bench.report("restore of 1.6 GB from the VRAM tier (ms)", 1e3 * seconds["restore"], "<= 5")


def decoding(bench: CardBench, scratch: Path) -> None:
    cupy.get_default_memory_pool().free_all_blocks()
    context, resident, selected = (count // bench.shrink for count in (CONTEXT, RESIDENT, SELECTED))
    layout = Layout({f"{kind}{layer}": ((HEADS, 256), "int8") for layer in range(LAYERS) for kind in "kv"})
    pair = by_head(Layout(dict.fromkeys("kv", ((HEADS, 256), "int8"))), context)

    def each_layer(rows: int) -> list[dict[str, Any]]:
        return [{f"{kind}{layer}": pair[kind][:rows] for kind in "kv"} for layer in range(LAYERS)]

    whole, some, one = each_layer(context), each_layer(selected), each_layer(1)
    numbers = cupy.asarray(np.random.default_rng(0).choice(context, selected, replace=False))
    token_bytes = LAYERS * 2 * HEADS * 256
    config = Config(ram=2 * context * token_bytes + 64 * BLOCK, resident_tokens=resident)
    bus = Bus((context - resident) * token_bytes)
    with TieredCache(config, Identity("bench"), layout) as cache, cache.open([]) as sequence:
        for layer in whole:
            sequence.append(layer)
        seconds = bench.side_by_side({
            "bus": bus.up,
            "dense": finished(lambda: [sequence.read(layer, slice(-context, None)) for layer in whole]),
            "sparse": finished(lambda: [sequence.read(layer, numbers, check=False) for layer in some]),
            "checked": finished(lambda: [sequence.read(layer, numbers) for layer in some]),
        })  # fmt: skip
        seconds |= bench.side_by_side({"append": finished(lambda: [sequence.append(layer) for layer in one])})
    bench.report("one token's sparse reads: 12 layers, 2,048 rows of 131k (ms)", 1e3 * seconds["sparse"], "<= 1.5")
    bench.report("the same, with the range check (ms)", 1e3 * seconds["checked"])
    bench.report("one token's appends, 12 layers (ms)", 1e3 * seconds["append"], "<= 1")
    bench.report(
        "time of one token's dense reads / their bytes on the bus", seconds["dense"] / seconds["bus"], "<= 1.15"
    )


if __name__ == "__main__":
    CardBench(__doc__).run(parks_and_restores, vram_tier, decoding)
