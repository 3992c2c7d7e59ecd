"""What one more turn of a long conversation costs."""

from __future__ import annotations

import os
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from strata_tiers import TieredCache

from .common import (
    LAYOUT,
    ROWS_ONLY,
    TOKEN_BYTES,
    Bench,
    open_cache,
    random_rows,
    random_state,
    random_tokens,
    timed,
    written_bytes,
)

TURN_TOKENS = 500


class Growing:
    def __init__(self, cache: TieredCache, kv: dict[str, np.ndarray], length: int, *, with_state: bool) -> None:
        self._cache, self._kv, self._length = cache, kv, length
        self._tokens, self._state = random_tokens(length + 40_000, length), random_state() if with_state else None
        self._parked = None
        self.turn(0)

    def turn(self, tokens: int = TURN_TOKENS) -> tuple[float, float]:
        """The seconds that the engine is blocked, and those until the turn is durable."""
        self._length += tokens
        for array in (self._state or {}).values():
            array.reshape(-1).view(np.uint8)[::4096] += 1  # A new state differs in every block.
        started = time.perf_counter()
        self._parked = self._cache.park(self._tokens[: self._length], self._kv, self._state, base=self._parked)
        blocked = time.perf_counter() - started
        self._parked.wait()
        assert self._parked.tokens > self._length - 4
        return blocked, time.perf_counter() - started


def blocking(bench: Bench, scratch: Path) -> None:
    kv = random_rows(262_144 + (bench.options.repeats + 1) * TURN_TOKENS)
    for name, layout in (("with its state", LAYOUT), ("without a state", ROWS_ONLY)):
        with open_cache(scratch / name, layout, ram="1GiB") as cache:
            short, long = (Growing(cache, kv, length, with_state=layout is LAYOUT) for length in (8192, 262_144))
            seconds = bench.side_by_side({"short": lambda: short.turn()[0], "long": lambda: long.turn()[0]})  # noqa: B023
        detail = f"{np.median(seconds['long']) * 1e3:.1f} against {np.median(seconds['short']) * 1e3:.1f} ms"
        bench.report(
            f"park of a turn blocks, {name}: at 262k / at 8k", seconds["long"] / seconds["short"], "<= 2", detail
        )


def durability(bench: Bench, scratch: Path) -> None:
    kv = random_rows(131_072 + (bench.options.repeats + 1) * TURN_TOKENS)
    tensors = kv | random_state()

    def rewrite() -> None:
        save_file(tensors, scratch / "conversation.safetensors")
        with open(scratch / "conversation.safetensors", "rb") as file:
            os.fsync(file.fileno())

    with open_cache(scratch / "kv", ram="1GiB") as cache:
        growing = Growing(cache, kv, 131_072, with_state=True)
        seconds = bench.side_by_side({"file": lambda: timed(rewrite), "ours": lambda: growing.turn()[1]})
    detail = f"{np.median(seconds['ours']) * 1e3:.0f} against {np.median(seconds['file']) * 1e3:.0f} ms"
    bench.report(
        "turn until durable at 131k: one safetensors file / ours", seconds["file"] / seconds["ours"], ">= 10", detail
    )


def write_volume(bench: Bench, scratch: Path) -> None:
    kv, ratios = random_rows(40 * 700 + 4096), []
    for repeat in range(bench.options.repeats):
        with open_cache(scratch / str(repeat), ROWS_ONLY, ram="256MiB") as cache:
            growing, before = Growing(cache, kv, 100 + 501 * repeat % 3900, with_state=False), written_bytes()
            for _ in range(40):
                growing.turn(700)
        ratios.append((written_bytes() - before) / (40 * 700 * TOKEN_BYTES))
    bench.report("bytes written over 40 turns, with the catalog / new KV bytes", ratios, "<= 1.25")


if __name__ == "__main__":
    Bench(__doc__).run(blocking, durability, write_volume)
