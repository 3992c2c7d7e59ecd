"""What one more turn of a long conversation costs."""

from __future__ import annotations

import os
import time
from pathlib import Path
from typing import NamedTuple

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


class TurnTimes(NamedTuple):
    blocked_s: float  # Until `park` returns to the engine.
    durable_s: float


class Growing:
    """A conversation that is parked once at the start, and again with each turn."""

    def __init__(self, cache: TieredCache, kv: dict[str, np.ndarray], length: int, *, with_state: bool) -> None:
        self._cache = cache
        self._kv = kv
        self._length = length
        self._tokens = random_tokens(length + 40_000, length)
        self._state = random_state() if with_state else None
        self._parked = None
        self.turn(0)

    def turn(self, tokens: int = TURN_TOKENS) -> TurnTimes:
        self._length += tokens
        for array in (self._state or {}).values():
            array.reshape(-1).view(np.uint8)[::4096] += 1  # A new state differs in every block.
        started = time.perf_counter()
        self._parked = self._cache.park(self._tokens[: self._length], self._kv, self._state, base=self._parked)
        blocked = time.perf_counter() - started
        self._parked.wait()
        assert self._parked.tokens > self._length - 4  # One part has a row for every four tokens.
        return TurnTimes(blocked, time.perf_counter() - started)

    def blocked_s(self) -> float:
        return self.turn().blocked_s

    def durable_s(self) -> float:
        return self.turn().durable_s


def blocking(bench: Bench, scratch: Path) -> None:
    kv = random_rows(262_144 + (bench.options.repeats + 1) * TURN_TOKENS)
    for name, layout in (("with its state", LAYOUT), ("without a state", ROWS_ONLY)):
        with open_cache(scratch / name, layout, ram="1GiB") as cache:
            short = Growing(cache, kv, 8192, with_state=layout is LAYOUT)
            long = Growing(cache, kv, 262_144, with_state=layout is LAYOUT)
            seconds = bench.side_by_side({"short": short.blocked_s, "long": long.blocked_s})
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
        seconds = bench.side_by_side({"file": lambda: timed(rewrite), "ours": growing.durable_s})
    detail = f"{np.median(seconds['ours']) * 1e3:.0f} against {np.median(seconds['file']) * 1e3:.0f} ms"
    bench.report(
        "turn until durable at 131k: one safetensors file / ours", seconds["file"] / seconds["ours"], ">= 10", detail
    )


def write_volume(bench: Bench, scratch: Path) -> None:
    turns = 40
    turn_tokens = 700
    kv = random_rows(turns * turn_tokens + 4096)
    ratios = []
    for repeat in range(bench.options.repeats):
        with open_cache(scratch / str(repeat), ROWS_ONLY, ram="256MiB") as cache:
            first_tokens = 100 + 501 * repeat % 3900  # Each repeat starts at another place in a chunk.
            growing = Growing(cache, kv, first_tokens, with_state=False)
            before = written_bytes()
            for _ in range(turns):
                growing.turn(turn_tokens)
        ratios.append((written_bytes() - before) / (turns * turn_tokens * TOKEN_BYTES))
    bench.report("bytes written over 40 turns, with the catalog / new KV bytes", ratios, "<= 1.25")


if __name__ == "__main__":
    Bench(__doc__).run(blocking, durability, write_volume)
