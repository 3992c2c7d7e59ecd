"""What the benchmarks share: side-by-side timing, the reference conversation, and the hardware's own limits."""

from __future__ import annotations

import argparse
import ctypes
import json
import math
import multiprocessing
import os
import platform
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import psutil

from strata_tiers import Config, Identity, Layout, TieredCache
from strata_tiers.stress.devices import cuda_devices
from strata_tiers.stress.synthetic import reference_layout
from strata_tiers.tiers.ram import RamArena, memory_at

BLOCK = 2 << 20
LAYOUT = reference_layout()
ROWS_ONLY = Layout(dict(LAYOUT.per_token))
TOKEN_BYTES = 15_264  # The rows of one token in LAYOUT.
STATE_BYTES = 118_063_152  # One state in LAYOUT.
TOKENS = 97_100  # With one state, 1.6 GB.
_DISK_THREADS = 8
_RANDOM_PIECE_BYTES = 16 << 20
T = TypeVar("T")
Trial = Callable[[], float]  # Sets itself up, and returns the seconds that its measured part took.


class Bench:
    """Collects figures, prints each as it comes, and ends with one JSON line."""

    def __init__(self, description: str, configure: Callable[[argparse.ArgumentParser], object] | None = None) -> None:
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("--directory", type=Path, default=Path(".scratch"), help="a folder on the disk to measure")
        parser.add_argument("--repeats", type=int, default=7)
        parser.add_argument("--only", default="", help="run only the sections whose name contains this")
        if configure:
            configure(parser)
        self.options = parser.parse_args()
        self.figures: list[dict[str, Any]] = []

    def run(self, *sections: Callable[[Bench, Path], None]) -> None:
        """Run each section that `--only` selects, with a scratch folder of its own."""
        self.options.directory.mkdir(parents=True, exist_ok=True)
        hardware = f"{platform.machine()}, {psutil.cpu_count()} CPUs, GPUs: {', '.join(cuda_devices()) or 'none'}"
        for section in sections:
            if self.options.only in section.__name__:
                with tempfile.TemporaryDirectory(dir=self.options.directory) as scratch:
                    section(self, Path(scratch).absolute())
        print(json.dumps({"hardware": hardware, "figures": self.figures}))

    def side_by_side(self, trials: Mapping[str, Trial]) -> dict[str, np.ndarray]:
        """After a warm-up, each round runs every trial once, so that a drifting machine affects all alike."""
        for trial in trials.values():
            trial()
        seconds: dict[str, list[float]] = {name: [] for name in trials}
        for order in self.orders(list(trials)):
            for name in order:
                seconds[name].append(trials[name]())
        return {name: np.array(rounds) for name, rounds in seconds.items()}

    def orders(self, contenders: list[T]) -> list[list[T]]:
        """A shuffled order for each round, so that no contender always runs right after the same other one."""
        return [random.Random(seed).sample(contenders, len(contenders)) for seed in range(self.options.repeats)]

    def report(self, name: str, values: Any, target: str = "", detail: str = "") -> None:
        values = np.atleast_1d(values).tolist()
        figure = {"median": statistics.median(values), "low": min(values), "high": max(values)}
        self.figures.append({"name": name, **figure, "target": target, "detail": detail})
        spread = f"({figure['low']:.3g} to {figure['high']:.3g})" if len(values) > 1 else ""
        print(f"{name:<66} {figure['median']:>8.3g} {spread:<18} {target:<8} {detail}", flush=True)

    def speed(self, name: str, size: int, ours: np.ndarray, limit: np.ndarray, target: str = "") -> None:
        """Report our speed as a share of the hardware's. `ours` and `limit` are the seconds for `size` bytes."""
        detail = f"{size / np.median(ours) / 1e9:.2f} against {size / np.median(limit) / 1e9:.2f} GB/s"
        self.report(name, limit / ours, target, detail)


def timed(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def randomise(array: np.ndarray, seed: int = 0) -> np.ndarray:
    """Fill the array in place, a piece at a time, so that gigabytes need no second copy."""
    flat = array.reshape(-1).view(np.uint8)
    generator = np.random.SFC64(seed)
    for at in range(0, len(flat), _RANDOM_PIECE_BYTES):
        piece = flat[at : at + _RANDOM_PIECE_BYTES]
        words = generator.random_raw(math.ceil(len(piece) / 8))
        piece[:] = words.view(np.uint8)[: len(piece)]
    return array


def random_rows(tokens: int, layout: Layout = LAYOUT) -> dict[str, np.ndarray]:
    rows = {}
    for seed, (name, part) in enumerate(layout.per_token.items()):
        rows[name] = randomise(np.empty((tokens // part.every, *part.shape), part.dtype), seed)
    return rows


def random_state(seed: int = 0) -> dict[str, np.ndarray]:
    return {name: randomise(np.empty(part.shape, part.dtype), seed) for name, part in LAYOUT.per_state.items()}


def random_tokens(count: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).integers(0, 150_000, count, np.int32)


def open_cache(directory: Path | None, layout: Layout = LAYOUT, **settings: Any) -> TieredCache:
    """The RAM tier is touched first, as pinning does on a GPU machine, and as the baselines' buffers are."""
    settings.setdefault("warm", False)
    cache = TieredCache(Config(directory, **settings), Identity("bench"), layout)
    cache._manager.gate.wait_for_catalog()  # So that no trial has the load in its time.
    arena = cache._manager._shared.pool.arena
    ctypes.memset(arena.address, 0, arena.size)
    return cache


def make_cold(cache: TieredCache) -> None:
    """Empty the RAM tier, and the page cache of the slabs."""
    shared = cache._manager._shared
    with shared.lock:
        for entry in list(shared.pool.clean):
            shared.pool._release(entry)
    drop_page_cache(shared.store.path)


def drop_page_cache(directory: Path) -> None:
    for path in directory.rglob("*"):
        if path.is_file() and "sqlite" not in path.name:
            fd = os.open(path, os.O_RDONLY)
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
            os.close(fd)


class PlainFile:
    """The disk's limit: eight threads of direct I/O on one preallocated file, with no checksum and no catalog."""

    def __init__(self, path: Path, size: int) -> None:
        self._arena = RamArena(math.ceil(size / BLOCK), BLOCK)
        self._path = path
        self.memory = randomise(memory_at(self._arena.address, self._arena.size))
        self.write()

    @contextmanager
    def _opened(self, flags: int) -> Iterator[int]:
        fd = os.open(self._path, flags | os.O_DIRECT)
        try:
            yield fd
        finally:
            os.close(fd)

    def _each_block(self, call: Callable[..., int], fd: int) -> None:
        def stripe(first: int) -> int:
            offsets = range(first * BLOCK, len(self.memory), _DISK_THREADS * BLOCK)
            return sum(call(fd, [self.memory[at : at + BLOCK]], at) for at in offsets)

        with ThreadPoolExecutor(_DISK_THREADS) as pool:
            assert sum(pool.map(stripe, range(_DISK_THREADS))) == len(self.memory)

    def write(self) -> float:
        self._path.unlink(missing_ok=True)
        os.sync()
        started = time.perf_counter()
        with self._opened(os.O_WRONLY | os.O_CREAT) as fd:
            os.posix_fallocate(fd, 0, len(self.memory))
            self._each_block(os.pwritev, fd)
            os.fdatasync(fd)
        return time.perf_counter() - started

    def read(self) -> float:
        with self._opened(os.O_RDONLY) as fd:
            return timed(lambda: self._each_block(os.preadv, fd))


def written_bytes() -> int:
    """What this process has sent to the disk: payload, catalog and journal."""
    return psutil.Process().io_counters().write_bytes
