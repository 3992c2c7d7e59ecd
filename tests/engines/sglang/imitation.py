"""A small imitation of SGLang's interface, for tests that need no real SGLang. A test module imports both fixtures."""

import abc
import hashlib
import importlib
import sys
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import pytest

from strata_tiers.engines import sglang as engine

PAGE = 16
SLOTS = 64  # Pages in a host pool.


class HiCacheStorage(abc.ABC):
    rank_keyed_mha_drafts = requires_rank_local_backup = False

    @abc.abstractmethod
    def get(self, key, target_location=None, target_sizes=None): ...

    @abc.abstractmethod
    def exists(self, key): ...

    def batch_exists(self, keys, extra_info=None):
        raise NotImplementedError

    register_mem_pool_host = register_mem_host_pool_v2 = on_host_pools_registered = clear = close = None
    batch_get_v1 = batch_set_v1 = batch_exists_v2 = batch_get_v2 = batch_set_v2 = None


@dataclass
class HiCacheStorageConfig:
    extra_config: dict
    tp_rank: int = 0
    tp_size: int = 1
    pp_rank: int = 0
    pp_size: int = 1
    attn_cp_rank: int = 0
    attn_cp_size: int = 1
    dcp_size: int = 1
    is_rank_replicated: bool = False
    kv_sharded_store: bool = False
    model_name: str = "tiny-dtype_bfloat16"


@dataclass
class HiCacheStorageExtraInfo:
    prefix_keys: list | None = None
    extra_info: dict | None = None


@dataclass
class PoolTransfer:
    name: str
    keys: list
    host_indices: object = None
    hit_policy: str = "all_pages"


@dataclass
class PoolTransferResult:
    kv_hit_pages: int
    extra_pool_hit_pages: dict
    restorable_prefix_pages: list | None = None


@dataclass
class RuntimeContext:
    arguments: dict = field(default_factory=dict)

    def resolved_server_args_dict(self):
        return self.arguments


@pytest.fixture(autouse=True)
def imitation(monkeypatch):
    """Puts the few modules of SGLang that the backend imports in place, and gives them by their last names."""
    pytest.importorskip("torch")

    class SchedulerWeightUpdaterManager:
        def update_weights_from_disk(self, request):
            return "updated"

        update_weights_from_tensor = check_weights = update_weights_from_disk

    context = RuntimeContext()
    classes = (HiCacheStorage, HiCacheStorageConfig, HiCacheStorageExtraInfo, PoolTransfer, PoolTransferResult)
    modules = {
        "sglang": SimpleNamespace(__version__="1.0.1"),
        "sglang.srt.mem_cache.hicache_storage": SimpleNamespace(
            l3_page_span=lambda pool: pool.page_size, **{each.__name__: each for each in classes}
        ),
        "sglang.srt.runtime_context": SimpleNamespace(RuntimeContext=RuntimeContext, get_context=lambda: context),
        "sglang.srt.managers.scheduler_components.weight_updater": SimpleNamespace(
            SchedulerWeightUpdaterManager=SchedulerWeightUpdaterManager
        ),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    ours = [f"{engine.__name__}.{name}" for name in ("storage", "pools")]
    for name in ours:  # They may have been imported with another SGLang.
        monkeypatch.delitem(sys.modules, name, raising=False)
    yield SimpleNamespace(**{name.rpartition(".")[2]: module for name, module in modules.items()})
    for name in ours:
        sys.modules.pop(name, None)


class HostPool:
    """Each span of a page lies in an array of its own, as each layer's K and V do with `layer_first`."""

    def __init__(self, span_bytes=(3000, 3000), layout="page_first", page_size=PAGE, is_nested=False):
        self.layout, self.page_size, self._is_nested = layout, page_size, is_nested
        self.arrays = [np.zeros((SLOTS, size), np.uint8) for size in span_bytes]

    def get_page_buffer_meta(self, indices):
        if not self.arrays:
            return None
        slots = [index // self.page_size for index in indices.tolist()[:: self.page_size]]
        addresses = [[array[slot].ctypes.data for array in self.arrays] for slot in slots]
        sizes = [[array.shape[1] for array in self.arrays] for _ in slots]
        if self._is_nested:
            return addresses, sizes
        return [each for page in addresses for each in page], [each for page in sizes for each in page]

    def page(self, slot):
        return b"".join(array[slot].tobytes() for array in self.arrays)

    def fill(self, slot, seed):
        for number, array in enumerate(self.arrays):
            array[slot] = np.frombuffer(hashlib.shake_128(f"{seed} {number}".encode()).digest(array.shape[1]), np.uint8)


class MHATokenToKVPoolHost(HostPool):
    pass


def keys(conversation, count):
    return [hashlib.sha256(b"%d/%d" % (conversation, index)).hexdigest() for index in range(count)]


class Scheduler:
    """Plays one rank of SGLang: it owns the host pools, and drives one backend."""

    def __init__(self, weights, settings, pools=None, arguments=None, dtype="bfloat16", **storage):
        defaults = dict.fromkeys(["download_dir", "revision", "lora_paths", "speculative_draft_model_path"])
        defaults |= dict.fromkeys(["speculative_draft_load_format", "speculative_draft_model_revision"])
        defaults |= {"model_path": str(weights), "load_format": "auto", "device": "cuda", "port": 30000}
        importlib.import_module("sglang.srt.runtime_context").get_context().arguments = defaults | (arguments or {})
        self.server_args = self.init_weight_updater = None
        self.model_config = SimpleNamespace(
            hf_config=SimpleNamespace(to_dict=dict), dtype=dtype, quantization=None, context_len=4096
        )
        self.pools = {"kv": HostPool()} | (pools or {})
        self.config = HiCacheStorageConfig({"backend_name": "strata", **settings}, **storage)
        self.attach()

    def attach(self):
        self.storage = engine.StrataStorage(self.config, {})
        self.storage.register_mem_pool_host(self.pools["kv"])
        for name, pool in self.pools.items():
            self.storage.register_mem_host_pool_v2(pool, name)
        self.storage.on_host_pools_registered()

    def _call(self, verb, pool, some, earlier, policy):
        """The pages lie in memory in reverse order, so that a backend which ignores `host_indices` shows."""
        size = self.pools[pool].page_size
        indices = np.array([slot * size + token for slot in reversed(range(len(some))) for token in range(size)])
        more = HiCacheStorageExtraInfo(earlier)
        if pool == "kv":
            return getattr(self.storage, f"batch_{verb}_v1")(some, indices, more)
        return getattr(self.storage, f"batch_{verb}_v2")([PoolTransfer(pool, some, indices, policy)], more)[pool]

    def store(self, some, earlier=(), pool="kv", policy="all_pages", shard=0):
        for slot, key in enumerate(reversed(some)):
            self.pools[pool].fill(slot, (key, pool, shard))
        kept = self._call("set", pool, some, earlier, policy)
        for array in self.pools[pool].arrays:
            array[:] = 0
        self.storage._backend._manager.flush()
        return kept.count(True)

    def load(self, some, earlier=(), pool="kv", policy="all_pages", shard=0):
        """Returns how many pages were loaded, after checking their bytes and that no other slot was touched."""
        results = self._call("get", pool, some, earlier, policy)
        count, memory = results.count(True), self.pools[pool]
        assert results == [True] * count + [False] * (len(some) - count)
        assert not any(memory.page(len(some)))
        for index, key in enumerate(some[:count]):
            memory.fill(SLOTS - 1, (key, pool, shard))
            assert memory.page(len(some) - 1 - index) == memory.page(SLOTS - 1)
        for array in memory.arrays:
            array[:] = 0
        return count

    def hits(self, some, request=None):
        return self.storage.batch_exists(some, HiCacheStorageExtraInfo(None, {"request_id": request}))


@pytest.fixture
def serve(tmp_path, directory):
    """Starts a rank on the test's directory. `settings` are the backend's, and the keywords are SGLang's."""
    weights = tmp_path / "model"
    weights.mkdir()
    (weights / "model.safetensors").write_bytes(b"weights")
    started = []

    def serve(settings=None, **more):
        started.append(Scheduler(weights, {"directory": str(directory), "disk": "16MiB"} | (settings or {}), **more))
        return started[-1]

    yield serve
    for scheduler in started:
        scheduler.storage.close()
