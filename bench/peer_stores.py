"""The contenders of peers.py. Each is made to save and load the same memory."""

from __future__ import annotations

import functools
import hashlib
import os
import select
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np

from strata_tiers import Identity, Layout, TieredCache

from .common import (
    BLOCK,
    drop_page_cache,
    make_cold,
    open_cache,
    random_tokens,
)

CHUNKS = 764  # 1.6 GB.
TURN_CHUNKS = 4  # A turn is 8 MB, as 500 tokens of the reference layout are.
CHUNK_TOKENS = 128
PAGE_BYTES = 4096  # A restore is checked by the first byte of each page.
KEYS = [hashlib.sha256(b"%d" % index).digest() for index in range(CHUNKS + TURN_CHUNKS)]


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

    def look_up(self) -> None:
        from vllm.v1.kv_offload.base import LookupResult

        self._tier.on_new_request(self._request)
        while {self._tier.lookup(key, self._request) for key in self._keys} != {LookupResult.HIT}:
            self._tier.on_schedule_end(None)
            time.sleep(0.005)

    def load_as_one_request(self) -> None:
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
