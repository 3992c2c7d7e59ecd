"""Lookup, opening and memory as the catalog grows.

The catalogs have the rows of a full 30 GiB directory of the reference layout, and of ten times that: 144 tokens to
a chunk. The blocks are 4 KiB, so that both fit on any disk; no figure here reads them.
"""

from __future__ import annotations

import hashlib
import time
import tracemalloc
from pathlib import Path

import numpy as np

from strata_tiers import Config, Identity, Layout, Part, TieredCache

from .common import Bench, in_new_process, random_tokens, timed

CONTEXT = 262_144
ENTRIES = 15_360  # Of a full 30 GiB.
CHUNK_TOKENS = 144
SYSTEM_TOKENS = 4000  # All conversations begin with these.
LAYOUT = Layout({"k": ((28,), "uint8"), "index": Part((1,), "uint8", every=4)}, {"state": ((4096,), "uint8")})
PROMPT = random_tokens(CONTEXT + 1)


def open_cache(directory: Path) -> TieredCache:
    return TieredCache(Config(directory, block=4096, ram="64MiB", disk="4GiB", warm=False), Identity("bench"), LAYOUT)


def fill(directory: Path, entries: int, first_tokens: int = CONTEXT) -> None:
    """Park the start of the prompt, and then other conversations until there are this many entries."""
    kv = {name: np.zeros((CONTEXT, *part.shape), part.dtype) for name, part in LAYOUT.per_token.items()}
    state = {"state": np.zeros(4096, "uint8")}
    rng = np.random.default_rng(0)
    with open_cache(directory) as cache:
        assert cache._geometry.chunk.tokens == CHUNK_TOKENS
        cache.park(PROMPT[:first_tokens], kv, state)
        while len(cache._manager._shared.tree.entries) < entries:
            own = random_tokens(int(rng.integers(1000, 100_000)), int(rng.integers(1, 1 << 30)))
            cache.park(np.concatenate([PROMPT[:SYSTEM_TOKENS], own]), kv, state)


def lookup(cache: TieredCache) -> float:
    """All of `restore` up to its first byte: checking the tokens, the lock, the match and the lease."""
    started = time.perf_counter()
    assert cache.match(PROMPT).tokens == CONTEXT
    return time.perf_counter() - started


def constructing(directory: Path) -> float:
    started = time.perf_counter()
    with open_cache(directory):
        return time.perf_counter() - started


def opening(directory: Path) -> float:
    """Until the first call returns, which waits for the catalog."""
    started = time.perf_counter()
    with open_cache(directory) as cache:
        assert cache.stats().disk.used_bytes
        return time.perf_counter() - started


def memory(directory: Path) -> int:
    tracemalloc.start()
    with open_cache(directory) as cache:
        cache.stats()  # Waits for the catalog.
        size = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return size


def report_lookup(bench: Bench, full: Path, tenfold: Path) -> None:
    with open_cache(full) as one, open_cache(tenfold) as ten:
        seconds = bench.side_by_side(
            {
                "hash": lambda: timed(lambda: hashlib.sha256(PROMPT).digest()),
                "one": lambda: lookup(one),
                "ten": lambda: lookup(ten),
            }
        )
    detail = f"{np.median(seconds['one']) * 1e3:.1f} against {np.median(seconds['hash']) * 1e3:.2f} ms"
    bench.report(
        "lookup of 262k tokens / one SHA-256 pass over them", seconds["one"] / seconds["hash"], "<= 10", detail
    )
    bench.report("lookup: ten times the entries / a full 30 GiB", seconds["ten"] / seconds["one"], "<= 1.5")


def report_constructor(bench: Bench, small: Path, tenfold: Path) -> None:
    seconds = bench.side_by_side(
        {"small": lambda: in_new_process(constructing, small), "ten": lambda: in_new_process(constructing, tenfold)}
    )
    detail = f"{np.median(seconds['ten']) * 1e3:.1f} against {np.median(seconds['small']) * 1e3:.1f} ms"
    bench.report(
        "constructor: ten times the entries / a small directory", seconds["ten"] / seconds["small"], "<= 1.5", detail
    )


def report_opening(bench: Bench, full: Path, tenfold: Path) -> None:
    seconds = bench.side_by_side(
        {"one": lambda: in_new_process(opening, full), "ten": lambda: in_new_process(opening, tenfold)}
    )
    detail = f"{np.median(seconds['ten']):.2f} against {np.median(seconds['one']):.2f} s"
    bench.report("open: ten times the entries / a full 30 GiB", seconds["ten"] / seconds["one"], "<= 10", detail)


def report_memory(bench: Bench, full: Path, tenfold: Path) -> None:
    ten = memory(tenfold)
    one = memory(full)
    detail = f"{ten / 1e6:.0f} against {one / 1e6:.0f} MB"
    bench.report("memory: ten times the entries / a full 30 GiB", ten / one, "<= 10", detail)


def growth(bench: Bench, scratch: Path) -> None:
    small = scratch / "small"
    full = scratch / "full"
    tenfold = scratch / "tenfold"
    fill(small, entries=1, first_tokens=CHUNK_TOKENS)
    fill(full, ENTRIES)
    fill(tenfold, 10 * ENTRIES)
    report_lookup(bench, full, tenfold)
    report_constructor(bench, small, tenfold)
    report_opening(bench, full, tenfold)
    report_memory(bench, full, tenfold)


if __name__ == "__main__":
    Bench(__doc__).run(growth)
