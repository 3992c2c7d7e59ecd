"""A request's cost against what else the cache holds: siblings, entries and dirty blocks.

Blocks are 4 KiB and requests are short, so that bookkeeping is nearly all of the time.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from strata_tiers import Config, Identity, Layout, TieredCache
from strata_tiers.transfer.machine import Machine

from .common import Bench, Trial, random_tokens, timed

BLOCK = 4096
CHUNK_TOKENS = 16
CALLS = 50
TARGET = "<= 1.5"
LAYOUT = Layout({"k": ((256,), "uint8")})
KV = {"k": np.zeros((80_000, 256), "uint8")}
SYSTEM = random_tokens(200)
seeds = itertools.count(1)


def open_cache(directory: Path | None, machine: Machine | None = None, **settings: Any) -> TieredCache:
    defaults = {"block": BLOCK, "ram": "512MiB", "disk": "4GiB", "warm": False}
    config = Config(directory, **(defaults | settings))
    return TieredCache(config, Identity("bench"), LAYOUT, _machine=machine)


def new_chats(count: int = CALLS) -> list[np.ndarray]:
    return [np.concatenate([SYSTEM, random_tokens(40, next(seeds))]) for _ in range(count)]


def fill(cache: TieredCache, blocks: int, blocks_each: int) -> None:
    """Park unrelated conversations of `blocks_each` blocks, until they add up to `blocks`."""
    for _ in range(blocks // blocks_each):
        cache.park(random_tokens(blocks_each * CHUNK_TOKENS, next(seeds)), KV)


def each_of(call: Callable[..., object], prompts: Iterable[np.ndarray]) -> float:
    """The mean seconds of a call, for CALLS prompts."""
    return timed(lambda: [call(prompt, KV) for prompt in prompts]) / CALLS


def parks(cache: TieredCache) -> float:
    """Times the parks of new chats. The chats are dropped again, so that the cache keeps its size."""
    chats = new_chats()
    seconds = each_of(cache.park, chats)
    for chat in chats:
        cache.drop(chat[: len(SYSTEM) + 8])
    return seconds


def compare(bench: Bench, name: str, small: Trial, large: Trial) -> None:
    seconds = bench.side_by_side({"small": small, "large": large})
    detail = f"{np.median(seconds['large']) * 1e3:.3f} against {np.median(seconds['small']) * 1e3:.3f} ms"
    bench.report(name, seconds["large"] / seconds["small"], TARGET, detail)


def requests(bench: Bench, what: str, small: TieredCache, large: TieredCache) -> None:
    compare(
        bench,
        f"restore: {what}",
        lambda: each_of(small.restore, new_chats()),
        lambda: each_of(large.restore, new_chats()),
    )
    compare(bench, f"park: {what}", lambda: parks(small), lambda: parks(large))


def siblings(bench: Bench, scratch: Path) -> None:
    with open_cache(None) as small, open_cache(None) as large:
        for cache, count in ((small, 200), (large, 20_000)):
            for chat in new_chats(count):
                cache.park(chat, KV)
        requests(bench, "20,000 conversations under one system prompt / 200", small, large)


def entries(bench: Bench, scratch: Path) -> None:
    with ExitStack() as stack:

        def trials(count: int) -> tuple[Trial, Trial]:
            other = stack.enter_context(open_cache(scratch / str(count)))
            fill(other, count, 5000)
            other.park(SYSTEM, KV).wait()
            # With no flusher to catch up in the background, the lookup has to.
            cache = stack.enter_context(open_cache(scratch / str(count), Machine(threads=False)))

            def after_removal() -> float:
                (chat,) = new_chats(1)
                other.park(chat, KV).wait()
                assert cache.match(chat).tokens == len(chat) - 1
                other.drop(chat)
                return timed(lambda: cache.match(chat))

            def lookup() -> float:
                return float(np.median([after_removal() for _ in range(9)]))

            def stats() -> float:
                return timed(lambda: [cache.stats() for _ in range(CALLS)]) / CALLS

            return lookup, stats

        names = ("lookup after another cache's removal", "stats()")
        for name, small, large in zip(names, trials(5000), trials(500_000), strict=True):
            compare(bench, f"{name}: 500,000 entries / 5,000", small, large)


def dirty_blocks(bench: Bench, scratch: Path) -> None:
    with (
        open_cache(scratch / "small", save="shutdown") as small,
        open_cache(scratch / "large", save="shutdown") as large,
    ):
        for cache, blocks in ((small, 1600), (large, 16_000)):
            fill(cache, blocks, 100)
            cache.park(SYSTEM, KV)
            assert cache.stats().unsaved_bytes >= blocks * BLOCK
        requests(bench, "16,000 dirty blocks / 1,600", small, large)


if __name__ == "__main__":
    Bench(__doc__).run(siblings, entries, dirty_blocks)
