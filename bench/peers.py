"""Ours beside one safetensors file, and the file backends of LMCache, vLLM and SGLang, on the same 1.6 GB.

Every store is handed the same chunks in aligned memory and fills them back, with direct I/O and eight or more
threads where it has the option. A save counts until it is durable, so the peers that never sync are synced here.
The two vLLM tiers are also timed as vLLM sees them: until they report the job done.
"""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import os
import select
import shutil
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import psutil

from strata_tiers import Identity, Layout, TieredCache
from strata_tiers.tiers.ram import RamArena, memory_at

from .common import (
    BLOCK,
    Bench,
    drop_page_cache,
    in_new_process,
    make_cold,
    open_cache,
    random_tokens,
    randomise,
    timed,
    written_bytes,
)

CHUNKS = 764  # 1.6 GB.
TURN_CHUNKS = 4  # A turn is 8 MB, as 500 tokens of the reference layout are.
CHUNK_TOKENS = 128
PAGE_BYTES = 4096  # A restore is checked by the first byte of each page.
KEYS = [hashlib.sha256(b"%d" % index).digest() for index in range(CHUNKS + TURN_CHUNKS)]


def _sync_new_files(directory: Path, since: float) -> None:
    for path in directory.rglob("*"):
        if path.stat().st_mtime >= since - 0.01:
            fd = os.open(path, os.O_RDONLY)
            os.fsync(fd)
            os.close(fd)


class Store:
    """One contender, which keeps the rows of `memory`, a chunk to a row, in `directory`."""

    needs = "strata_tiers"  # The package without which it is skipped.
    sync_after_save = True  # Whether the benchmark syncs the new files, because the store does not.

    def __init__(self, directory: Path, memory: np.ndarray) -> None:
        self.directory = directory
        self.memory = memory

    def save(self, start: int, end: int) -> None:
        """Store the chunks up to `end`, of which those from `start` are new."""
        raise NotImplementedError

    def load(self) -> None:
        """Fill `memory` with all chunks."""
        raise NotImplementedError

    def make_cold(self) -> None:
        drop_page_cache(self.directory)

    def settle(self) -> None:
        os.sync()

    def close(self) -> None:
        pass


class Ours(Store):
    sync_after_save = False

    def __init__(self, directory: Path, memory: np.ndarray) -> None:
        super().__init__(directory, memory)
        self._kv = {"kv": memory.reshape(-1, BLOCK // CHUNK_TOKENS)}
        self._base = None
        self._tokens = random_tokens(len(self._kv["kv"]) + 1)
        self._cache: TieredCache = open_cache(
            directory, Layout({"kv": ((BLOCK // CHUNK_TOKENS,), "uint8")}), ram="2GiB"
        )

    def save(self, start: int, end: int) -> None:
        self._base = self._cache.park(self._tokens[: end * CHUNK_TOKENS], self._kv, base=self._base)
        self._base.wait()

    def load(self) -> None:
        self._cache.restore(self._tokens, self._kv)

    def make_cold(self) -> None:
        make_cold(self._cache)

    def close(self) -> None:
        self._cache.close()


class Safetensors(Store):
    needs = "safetensors"

    def __init__(self, directory: Path, memory: np.ndarray) -> None:
        import safetensors.torch  # noqa: F401 - or the first load would be timed with torch's import.

        super().__init__(directory, memory)

    def save(self, start: int, end: int) -> None:
        from safetensors.numpy import save_file

        save_file({"kv": self.memory[:end]}, self.directory / "kv.safetensors")

    def load(self) -> None:
        import torch
        from safetensors.torch import load_file

        torch.from_numpy(self.memory).copy_(load_file(self.directory / "kv.safetensors")["kv"])  # From its mapping.


class LmCache(Store):
    needs = "lmcache"

    def __init__(self, directory: Path, memory: np.ndarray) -> None:
        import torch  # noqa: F401 - its extension needs torch's libraries loaded.
        from lmcache.lmcache_fs import LMCacheFSClient

        super().__init__(directory, memory)
        self._client = LMCacheFSClient(str(directory), 8, "", True, 0)
        self._keys = [f"m@00000000@0@{key.hex()}" for key in KEYS]
        self._views = [memoryview(row) for row in memory]

    def _finish(self) -> None:
        while not self._client.drain_completions():
            select.select([self._client.event_fd()], [], [], 1)

    def save(self, start: int, end: int) -> None:
        self._client.submit_batch_set(self._keys[start:end], self._views[start:end])
        self._finish()

    def load(self) -> None:
        self._client.submit_batch_get(self._keys, self._views)
        self._finish()

    def close(self) -> None:
        self._client.close()


class VllmFileTier(Store):
    """Each job runs on one thread, so the chunks are handed over as sixteen jobs."""

    needs = "vllm"

    def __init__(self, directory: Path, memory: np.ndarray) -> None:
        from vllm.v1.kv_offload import base, config

        super().__init__(directory, memory)
        parallel = config.OffloadingParallelConfig(0, 1, 1, 1, 1, 1, 0, 1, None, True)
        groups = (config.OffloadingGroupConfig(CHUNK_TOKENS, ("layer",), 0),)
        cache = config.OffloadingCacheConfig(CHUNK_TOKENS, 1)
        whole = config.OffloadingConfig(
            groups, BLOCK, False, {}, "bench", config.OffloadingModelConfig("m", "int8"), cache, parallel
        )
        self._keys = [base.make_offload_key(key, 0) for key in KEYS]
        self._request = base.ReqContext("request")
        for index, key in enumerate(self._keys):
            self._request.set_offload_key_position(key, (index + 1) * CHUNK_TOKENS)
        self._tier = self._open(SimpleNamespace(config=whole, blocks_per_chunk=1, kv_bytes_per_chunk=BLOCK))

    def _open(self, spec: SimpleNamespace) -> object:
        from vllm.v1.kv_offload.tiering.fs.manager import FileSystemTierManager

        return FileSystemTierManager(spec, memoryview(self.memory), "fs", str(self.directory))

    def _run(self, submit: Callable, start: int, end: int, job_count: int = 16) -> None:
        from vllm.v1.kv_offload.tiering.base import TransferJob

        jobs = np.array_split(np.arange(start, end), min(job_count, end - start))
        results = []
        for number, chunks in enumerate(jobs):
            submit(TransferJob(number, [self._keys[chunk] for chunk in chunks], chunks, start == 0, self._request))
        while True:
            results.extend(self._tier.get_finished_jobs())
            if len(results) >= len(jobs):
                break
            time.sleep(0.0005)
        assert all(result.success for result in results)

    def save(self, start: int, end: int) -> None:
        self._run(self._tier.submit_store, start, end)

    def load(self) -> None:
        self._run(self._tier.submit_load, 0, len(self._keys))

    def settle(self) -> None:
        self._tier.drain_jobs()
        super().settle()

    def close(self) -> None:
        self._tier.shutdown()


class VllmFileTierReported(VllmFileTier):
    """As vLLM runs it: nothing is synced."""

    sync_after_save = False


class OurVllmTierReported(VllmFileTier):
    """Our tier as vLLM sees it. The sync and the commit come straight after the report, and are not timed."""

    sync_after_save = False

    def __init__(self, directory: Path, memory: np.ndarray, **settings: object) -> None:
        self.settings = settings
        super().__init__(directory, memory)

    def _open(self, spec: SimpleNamespace) -> object:
        from strata_tiers.engines.vllm import StrataTier, startup

        # There is no model here to identify.
        fixed = {"engine_config": mock.DEFAULT, "warn_of_unstable_keys": mock.DEFAULT}
        with mock.patch.multiple(startup, model_identity=lambda *arguments: Identity("bench"), **fixed):
            tier = StrataTier(
                spec, memoryview(self.memory), "StrataTier", directory=str(self.directory), **self.settings
            )
        tier.stats()  # Waits for the catalog, so that its load is not in the first save's time.
        return tier


class OurVllmTier(OurVllmTierReported):
    """Our tier, timed until the chunks are durable."""

    def save(self, start: int, end: int) -> None:
        super().save(start, end)
        self._tier.drain_jobs()

    def fetch(self) -> None:
        """Look all chunks up and load them in one job, as vLLM does for a request."""
        from vllm.v1.kv_offload.base import LookupResult

        self._tier.on_new_request(self._request)
        while {self._tier.lookup(key, self._request) for key in self._keys} != {LookupResult.HIT}:
            self._tier.on_schedule_end(None)
            time.sleep(0.005)
        self._run(self._tier.submit_load, 0, len(self._keys), job_count=1)


@functools.cache
def _prepare_sglang() -> None:
    from tests.engines.sglang.on_cpu import install_stand_ins

    install_stand_ins()


class SglangFile(Store):
    """SGLang's own host pool and its controller's own functions, in batches of 128 pages on one thread, as it runs."""

    needs = "sglang"
    _BATCH = 128

    def __init__(self, directory: Path, memory: np.ndarray, page_bytes: int = BLOCK) -> None:
        _prepare_sglang()
        import torch
        from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
        from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost

        super().__init__(directory, memory)
        # Its constructor wants a pool on a card, and would allocate the memory itself.
        pool = self._pool = object.__new__(MHATokenToKVPoolHost)
        pages, layers, heads, head_dim = (
            memory.size // page_bytes,
            max(1, page_bytes >> 16),
            1,
            min(page_bytes, 1 << 16) // 32,
        )
        vars(pool).update(layout="page_first_direct", page_size=16, size=pages * 16, dtype=torch.uint8, device="cpu")
        vars(pool).update(layer_num=layers, head_num=heads, head_dim=head_dim, pin_memory=False)
        pool.kv_buffer = torch.from_numpy(memory).view(2, pages, layers, 16, heads, head_dim)
        self.keys = [hashlib.sha256(b"%d" % index).hexdigest() for index in range(pages)]
        self._indices = torch.arange(pool.size)
        self.backend = self._open(HiCacheStorageConfig(0, 1, 0, 1, 0, 1, False, False, False, "bench", extra_config={}))
        self._controller = SimpleNamespace(storage_backend=self.backend, storage_host_pool=pool, page_size=16)

    def _open(self, config: Any) -> Any:
        from sglang.srt.mem_cache.hicache_storage import HiCacheFile

        return HiCacheFile(config, str(self.directory))

    def _functions(self) -> tuple[Callable, Callable]:
        from sglang.srt.managers.cache_controller import HiCacheController

        return HiCacheController._generic_page_set, HiCacheController._generic_page_get

    def _batches(self, start: int, end: int, sequence_start: int = 0) -> Iterator[tuple[list[str], Any, Any]]:
        for first in range(start, end, self._BATCH):
            last = min(first + self._BATCH, end)
            more = SimpleNamespace(prefix_keys=self.keys[sequence_start:first])
            yield self.keys[first:last], self._indices[first * 16 : last * 16], more

    def save(self, start: int, end: int, sequence_start: int = 0) -> None:
        store, _ = self._functions()
        for batch in self._batches(start, end, sequence_start):
            assert store(self._controller, *batch)

    def load(self) -> None:
        _, load = self._functions()
        operation = SimpleNamespace(is_terminated=lambda: False)
        for batch in self._batches(0, len(self.keys)):
            assert load(self._controller, operation, *batch) == len(batch[0])


class OurSglangBackend(SglangFile):
    sync_after_save = False

    def _open(self, config: Any) -> Any:
        from strata_tiers.engines.sglang import StrataStorage, startup

        config.extra_config["directory"] = str(self.directory)
        # There is no model here to identify, or to update.
        with mock.patch.multiple(
            startup, model_identity=lambda *arguments: Identity("bench"), call_before_weight_updates=mock.DEFAULT
        ):
            backend = StrataStorage(config, {})
        backend.register_mem_pool_host(self._pool)
        backend.on_host_pools_registered()
        backend.stats()  # Waits for the catalog, so that its load is not in the first save's time.
        return backend

    def _functions(self) -> tuple[Callable, Callable]:
        from sglang.srt.managers.cache_controller import HiCacheController

        return HiCacheController._page_set_zero_copy, HiCacheController._page_get_zero_copy

    def save(self, start: int, end: int, sequence_start: int = 0) -> None:
        super().save(start, end, sequence_start)
        self.backend._backend._manager.flush()

    def make_cold(self) -> None:
        make_cold(self.backend._backend)

    def close(self) -> None:
        self.backend.close()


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
    """50 sequences of 2,000 small pages. Both backends have what they need in RAM: ours its catalog, theirs its inodes."""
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

    def ours() -> float:
        memory[:, ::PAGE_BYTES] = 0
        tier = OurVllmTier(scratch / "reader", memory, remote=remote.URL)
        seconds = timed(tier.fetch)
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


if __name__ == "__main__":
    os.environ.update(VLLM_NO_USAGE_STATS="1", LMCACHE_TRACK_USAGE="false")
    Bench(__doc__).run(peers, sglang_lookup, sglang_memory, vllm_from_bucket)
