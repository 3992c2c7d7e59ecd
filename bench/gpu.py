"""Parks, restores and decoding on a CUDA card, beside the speed of its bus. It needs 6 GB of VRAM."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from strata_tiers import Config, Identity, Layout, LiveSequence, TieredCache

from .common import BLOCK, Trial, random_tokens, randomise, timed
from .on_card import CardBench

SIZE = 768 * BLOCK  # 1.6 GB.
HEADS = 2
LAYERS = 12
CONTEXT = 131_072
RESIDENT = 8192  # The latest tokens, whose rows stay on the card.
SELECTED = 2048  # The rows that one sparse read picks.
DECODER_ROW = ((HEADS, 256), "int8")


def finished(action: Callable[[], object]) -> Trial:
    """A trial that times `action` until the card has done all that it queued."""

    def act_and_wait() -> None:
        action()
        runtime.deviceSynchronize()

    def trial() -> float:
        runtime.deviceSynchronize()
        return timed(act_and_wait)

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
        host = cupy.cuda.PinnedMemory(size)
        card = cupy.cuda.Memory(size)
        self._memory = (host, card)
        self.up = finished(lambda: runtime.memcpyAsync(card.ptr, host.ptr, size, runtime.memcpyHostToDevice, 0))
        self.down = finished(lambda: runtime.memcpyAsync(host.ptr, card.ptr, size, runtime.memcpyDeviceToHost, 0))


class Conversation:
    def __init__(self, parts: int, size: int) -> None:
        self.layout = Layout({f"part{index:02}": ((HEADS, 512), "int8") for index in range(parts)})
        self.tokens = size // (parts * HEADS * 512)
        self.size = self.tokens * parts * HEADS * 512
        self.prompt = random_tokens(self.tokens + 1)
        self.kv = by_head(self.layout, self.tokens)

    def open(self, vram: int | str, pinned_ram: int | None = None) -> TieredCache:
        config = Config(ram=2 * self.size + 64 * BLOCK, vram=vram, pinned_ram=pinned_ram)
        return TieredCache(config, Identity("bench"), self.layout)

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


def _bulk(bench: CardBench, parts: int, vram_blocks: int, *, pinned: bool = True) -> None:
    """Report a park and a restore of a whole conversation, each beside one copy over the bus."""
    conversation = Conversation(parts, SIZE // bench.shrink)
    bus = Bus(conversation.size)
    with conversation.open(vram_blocks * BLOCK, None if pinned else 0) as cache:

        def from_ram() -> float:
            for link in cache._manager._devices.links.values():
                link.arena.claim(link.arena.cache_blocks)  # Empties the VRAM tier.
            return conversation.restore(cache, "ram_bytes")

        trials = {"down": bus.down, "park": lambda: conversation.park(cache), "up": bus.up, "restore": from_ram}
        seconds = bench.side_by_side(trials)
    size = conversation.size
    if pinned:
        route = "staged" if vram_blocks else "vram=0"
        way = f"{parts} parts, {route}"
        restore_target = ">= 0.90"
        park_target = ">= 0.85"
    else:
        way = "not pinned"
        restore_target = park_target = ""
    bench.speed(f"restore from RAM, {way} / one pinned copy", size, seconds["restore"], seconds["up"], restore_target)
    bench.speed(f"park with digests, {way} / one pinned copy", size, seconds["park"], seconds["down"], park_target)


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


class Decoder:
    """The arrays of a model with sparse attention, and a live sequence that has its context."""

    def __init__(self, shrink: int) -> None:
        cupy.get_default_memory_pool().free_all_blocks()
        self.context = CONTEXT // shrink
        self.resident = RESIDENT // shrink
        selected = SELECTED // shrink
        self.layout = Layout({f"{kind}{layer}": DECODER_ROW for layer in range(LAYERS) for kind in "kv"})
        self.token_bytes = LAYERS * 2 * HEADS * 256
        one_layer = Layout({"k": DECODER_ROW, "v": DECODER_ROW})
        self._pair = by_head(one_layer, self.context)
        self.whole = self._each_layer(self._pair, self.context)
        self.one = self._each_layer(self._pair, 1)
        self.selected = self._each_layer(by_head(one_layer, selected), selected)
        self.numbers = cupy.asarray(np.random.default_rng(0).choice(self.context, selected, replace=False))

    @staticmethod
    def _each_layer(pair: dict[str, Any], rows: int) -> list[dict[str, Any]]:
        """The arrays of each layer. All are views of one K and one V, which saves VRAM."""
        return [{f"{kind}{layer}": pair[kind][:rows] for kind in "kv"} for layer in range(LAYERS)]

    @contextmanager
    def sequence(self, **settings: Any) -> Iterator[LiveSequence]:
        ram = 2 * self.context * self.token_bytes + 64 * BLOCK
        config = Config(ram=ram, resident_tokens=self.resident, **settings)
        with TieredCache(config, Identity("bench"), self.layout) as cache, cache.open([]) as sequence:
            for layer in self.whole:
                sequence.append(layer)
            yield sequence

    def dense_reads(self, sequence: LiveSequence) -> Trial:
        return finished(lambda: [sequence.read(layer, slice(-self.context, None)) for layer in self.whole])

    def sparse_reads(self, sequence: LiveSequence, *, check: bool = False) -> Trial:
        return finished(lambda: [sequence.read(layer, self.numbers, check=check) for layer in self.selected])

    def appends(self, sequence: LiveSequence) -> Trial:
        return finished(lambda: [sequence.append(layer) for layer in self.one])

    def bus(self) -> Trial:
        """The bytes that one token's dense reads take from RAM, as one copy."""
        return Bus((self.context - self.resident) * self.token_bytes).up


def decoding(bench: CardBench, scratch: Path) -> None:
    decoder = Decoder(bench.shrink)
    with decoder.sequence() as sequence:
        seconds = bench.side_by_side(
            {
                "bus": decoder.bus(),
                "dense": decoder.dense_reads(sequence),
                "sparse": decoder.sparse_reads(sequence),
                "checked": decoder.sparse_reads(sequence, check=True),
            }
        )
        seconds |= bench.side_by_side({"append": decoder.appends(sequence)})
    bench.report("one token's sparse reads: 12 layers, 2,048 rows of 131k (ms)", 1e3 * seconds["sparse"], "<= 1.5")
    bench.report("the same, with the range check (ms)", 1e3 * seconds["checked"])
    bench.report("one token's appends, 12 layers (ms)", 1e3 * seconds["append"], "<= 1")
    bench.report(
        "time of one token's dense reads / their bytes on the bus", seconds["dense"] / seconds["bus"], "<= 1.15"
    )


def decoding_in_a_graph(bench: CardBench, scratch: Path) -> None:
    decoder = Decoder(bench.shrink)
    steps = bench.options.repeats + 1
    with decoder.sequence() as sequence, cupy.cuda.Stream() as stream, sequence.plan(decoder.context + steps) as plan:
        launches = []
        for new_rows, selected in zip(decoder.one, decoder.selected, strict=True):
            launches += [plan.append(new_rows), plan.read(selected, decoder.numbers)]
        stream.begin_capture()
        for launch in launches:
            launch()
        graph = stream.end_capture()
        positions = itertools.count(decoder.context)

        def step() -> None:
            plan.advance(next(positions))
            graph.launch()

        seconds = bench.side_by_side({"step": finished(step)})
    bench.report("one token's sparse reads and appends, replayed from a graph (ms)", 1e3 * seconds["step"], "<= 0.8")


def without_pinning(bench: CardBench, scratch: Path) -> None:
    """With `pinned_ram=0`, all of the RAM tier is as it is when CUDA refuses to pin it."""
    decoder = Decoder(bench.shrink)
    with decoder.sequence(pinned_ram=0) as sequence:
        trials = {
            "bus": decoder.bus(),
            "dense": decoder.dense_reads(sequence),
            "sparse": decoder.sparse_reads(sequence),
        }
        seconds = bench.side_by_side(trials) | bench.side_by_side({"append": decoder.appends(sequence)})
    bench.report("not pinned: one token's sparse reads (ms)", 1e3 * seconds["sparse"], "<= 15")
    bench.report("not pinned: one token's appends (ms)", 1e3 * seconds["append"])
    bench.report("not pinned: time of dense reads / their bytes on the bus", seconds["dense"] / seconds["bus"])
    del decoder, trials
    cupy.get_default_memory_pool().free_all_blocks()
    _bulk(bench, 24, 128, pinned=False)


if __name__ == "__main__":
    CardBench(__doc__).run(parks_and_restores, vram_tier, decoding, decoding_in_a_graph, without_pinning)
