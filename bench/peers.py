"""Ours beside one safetensors file, and the file backends of LMCache, vLLM and SGLang, on the same 1.6 GB.

Every store is handed the same chunks in aligned memory and fills them back, with direct I/O and eight or more
threads where it has the option. A save counts until it is durable, so the peers that never sync are synced here.
The two vLLM tiers are also timed as vLLM sees them: until they report the job done.
"""

from __future__ import annotations

import functools
import importlib.util
import os
import shutil
import time
import zlib
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from strata_tiers.tiers.ram import RamArena, memory_at

from .common import (
    BLOCK,
    Bench,
    in_new_process,
    randomise,
    timed,
    written_bytes,
)
from .peer_stores import (
    CHUNKS,
    KEYS,
    PAGE_BYTES,
    LmCache,
    Ours,
    OurSglangBackend,
    OurVllmTier,
    OurVllmTierReported,
    Safetensors,
    SglangFile,
    Store,
    VllmFileTier,
    VllmFileTierReported,
)


def _sync_new_files(directory: Path, since: float) -> None:
    for path in directory.rglob("*"):
        if path.stat().st_mtime >= since - 0.01:
            fd = os.open(path, os.O_RDONLY)
            os.fsync(fd)
            os.close(fd)


class Comparison(NamedTuple):
    store: type[Store]
    against: type[Store]
    save_target: str = ""
    cold_target: str = ""


COMPARISONS = [
    Comparison(Ours, Ours),
    Comparison(Safetensors, Ours),
    Comparison(LmCache, Ours),
    Comparison(VllmFileTier, Ours),
    Comparison(VllmFileTierReported, Ours),
    Comparison(OurVllmTier, VllmFileTier, ">= 0.9", ">= 0.9"),
    Comparison(OurVllmTierReported, VllmFileTierReported, ">= 0.9", ">= 0.9"),
    Comparison(OurVllmTier, VllmFileTierReported),
    Comparison(SglangFile, Ours),
    Comparison(OurSglangBackend, SglangFile, ">= 1.2", ">= 1"),
]


def _measure(action: Callable[[], object]) -> np.ndarray:
    """What the action costs: seconds, CPU seconds and bytes written."""

    def now() -> np.ndarray:
        return np.array([time.perf_counter(), time.process_time(), written_bytes()])

    before = now()
    action()
    return now() - before


def _one_round(kind: type[Store], directory: Path, memory: np.ndarray, checksum: int) -> dict[str, np.ndarray]:
    directory.mkdir()
    store = kind(directory, memory)
    os.sync()

    def save(start: int, end: int) -> None:
        since = time.time()
        store.save(start, end)
        if store.sync_after_save:
            _sync_new_files(directory, since)

    costs = {"save": _measure(lambda: save(0, CHUNKS))}
    store.settle()
    time.sleep(0.02)
    costs["next turn"] = _measure(lambda: save(CHUNKS, len(memory)))
    store.settle()
    store.make_cold()
    for name in ("cold restore", "warm restore"):
        memory[:, ::PAGE_BYTES] = 0
        costs[name] = _measure(store.load)
        assert zlib.crc32(memory[:, ::PAGE_BYTES].copy()) == checksum
    store.close()
    shutil.rmtree(directory)
    return costs


def peers(bench: Bench, scratch: Path) -> None:
    arena = RamArena(len(KEYS), BLOCK)
    memory = randomise(memory_at(arena.address, arena.size)).reshape(-1, BLOCK)
    checksum = zlib.crc32(memory[:, ::PAGE_BYTES].copy())
    kinds = []
    for kind in dict.fromkeys(comparison.store for comparison in COMPARISONS):
        if importlib.util.find_spec(kind.needs):
            kinds.append(kind)
        else:
            print(f"{kind.__name__}: skipped, because {kind.needs} is not installed")
    costs = defaultdict(lambda: defaultdict(list))
    for order in bench.orders(kinds):
        for kind in order:
            for step, cost in _one_round(kind, scratch / "store", memory, checksum).items():
                costs[kind][step].append(cost)
    for kind, against, save_target, cold_target in COMPARISONS:
        for step, own in costs[kind].items():
            seconds, cpu_s, written = np.median(own, 0)
            bench.report(
                f"{step}, speed of {kind.__name__} / {against.__name__}",
                np.array(costs[against][step])[:, 0] / np.array(own)[:, 0],
                {"save": save_target, "cold restore": cold_target}.get(step, ""),
                f"{seconds:.3f} s, {cpu_s:.2f} CPU s, {written / 1e6:.0f} MB written",
            )


def sglang_lookup(bench: Bench, scratch: Path) -> None:
    """50 sequences of 2,000 small pages. Neither backend has to read the disk for a lookup."""
    if not importlib.util.find_spec("sglang"):
        return
    memory = np.zeros((100_000, PAGE_BYTES), np.uint8)
    stores = {
        kind.__name__: kind(scratch / kind.__name__, memory, PAGE_BYTES) for kind in (SglangFile, OurSglangBackend)
    }
    for store in stores.values():
        for start in range(0, len(memory), 2000):
            store.save(start, start + 2000, sequence_start=start)

    def look_up(store: SglangFile) -> float:
        keys = store.keys[50_000:52_000]
        assert store.backend.batch_exists(keys) == len(keys)
        return timed(lambda: store.backend.batch_exists(keys))

    seconds = bench.side_by_side({name: functools.partial(look_up, store) for name, store in stores.items()})
    theirs, ours = seconds.values()
    detail = f"{np.median(ours) * 1e3:.2f} against {np.median(theirs) * 1e3:.2f} ms"
    bench.report("2,000 pages among 100,000, speed of OurSglangBackend / SglangFile", theirs / ours, ">= 3", detail)
    stores[OurSglangBackend.__name__].close()


def _memory_beyond_the_pool(directory: Path) -> int:
    """The growth of a new process's peak, from before our backend is imported to after a save and a load."""
    memory = randomise(np.empty((len(KEYS), BLOCK), np.uint8))
    SglangFile(directory / "unused", memory)._functions()  # It imports all of SGLang that is needed.
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
    before = psutil.Process().memory_info().rss
    store = OurSglangBackend(directory / "kv", memory)
    store.save(0, len(KEYS))
    store.load()
    store.close()
    (peak,) = (line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return (int(peak.split()[1]) << 10) - before


def sglang_memory(bench: Bench, scratch: Path) -> None:
    if importlib.util.find_spec("sglang"):
        bench.report(
            "memory beyond SGLang's pool, MB", in_new_process(_memory_beyond_the_pool, scratch) / 1e6, "<= 150"
        )


def vllm_from_bucket(bench: Bench, scratch: Path) -> None:
    """Until vLLM has its chunks, in an empty directory. It needs SeaweedFS's `weed` on PATH."""
    if not (importlib.util.find_spec("vllm") and shutil.which("weed")):
        return
    from . import remote

    arena = RamArena(len(KEYS), BLOCK)
    memory = randomise(memory_at(arena.address, arena.size)).reshape(-1, BLOCK)
    checksum = zlib.crc32(memory[:, ::PAGE_BYTES].copy())

    lookups_s: list[float] = []

    def ours() -> float:
        memory[:, ::PAGE_BYTES] = 0
        tier = OurVllmTier(scratch / "reader", memory, remote=remote.URL)
        lookups_s.append(timed(tier.look_up))
        seconds = timed(tier.load_as_one_request)
        tier.close()
        assert zlib.crc32(memory[:, ::PAGE_BYTES].copy()) == checksum
        shutil.rmtree(scratch / "reader")
        os.sync()
        return seconds

    with remote.server(scratch) as port, remote.delayed(port) as slow_port:
        writer = OurVllmTier(scratch / "writer", memory, remote=remote.URL)
        writer.save(0, len(KEYS))
        writer.close()
        names = remote.names_in("values")
        into = np.ones((len(names), BLOCK + PAGE_BYTES), np.uint8)
        for label, trial_port in (("", port), (", 20 ms away", slow_port)):
            remote.reach(trial_port)
            seconds = bench.side_by_side({"ours": ours, "plain": lambda: remote.plain_reads(names, into)})
            bench.speed(
                f"vLLM's load from a bucket{label} / plain reads",
                memory.size,
                seconds["ours"],
                seconds["plain"],
                ">= 0.8",
            )
            bench.report("the lookup before it, s", lookups_s)
            lookups_s.clear()


if __name__ == "__main__":
    os.environ.update(VLLM_NO_USAGE_STATS="1", LMCACHE_TRACK_USAGE="false")
    Bench(__doc__).run(peers, sglang_lookup, sglang_memory, vllm_from_bucket)
