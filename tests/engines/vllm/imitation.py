"""A small imitation of vLLM's interface, for tests that need no real vLLM. A test module imports both fixtures."""

import enum
import sys
import time
from dataclasses import dataclass, make_dataclass
from types import SimpleNamespace

import numpy as np
import pytest

from strata_tiers.engines import vllm as engine
from strata_tiers.tiers.ram import RamArena, memory_at

CHUNK_BYTES = 3 * 4096
LookupResult = enum.Enum("LookupResult", "MISS HIT RETRY")


@dataclass
class JobResult:
    job_id: int
    success: bool
    successful_keys: list | None = None
    transfer_time: float | None = None
    transfer_bytes: int | None = None


class SecondaryTierManager:
    on_new_request = on_request_finished = submit_store = submit_load = on_schedule_end = None
    get_finished_jobs = has_pending_work = drain_jobs = shutdown = None

    def __init__(self, offloading_spec, primary_kv_view, tier_type, backpressure_detector=None):
        self.block_size_bytes = primary_kv_view.strides[0]

    def lookup(self, key, req_context):
        raise NotImplementedError


class Blank(SimpleNamespace):
    """A config in which whatever is not given is None."""

    def __getattr__(self, name):
        return None


def backend(name, ssm=False):
    return SimpleNamespace(get_name=lambda: name, is_ssm=lambda: ssm, is_mla=lambda: False)


@pytest.fixture(autouse=True)
def imitation(monkeypatch):
    """Puts the few modules of vLLM that the tier imports in place, and gives the top one."""
    base = SimpleNamespace(SecondaryTierManager=SecondaryTierManager, JobResult=JobResult)
    base.TransferJob = make_dataclass("TransferJob", ["job_id", "keys", "chunk_ids", "req_context"])
    modules = {
        "vllm": SimpleNamespace(__version__="0.35.0"),
        "vllm.v1.kv_offload.base": SimpleNamespace(
            LookupResult=LookupResult,
            Medium=enum.Enum("Medium", "STORAGE"),
            RequestOffloadingContext=object,
            ReqContext=make_dataclass("ReqContext", ["req_id"]),
        ),
        "vllm.distributed.kv_transfer.kv_connector.utils": SimpleNamespace(
            get_current_attn_backends=lambda config: [backend("FLASH_ATTN")]
        ),
        "vllm.v1.kv_offload.tiering": SimpleNamespace(base=base),
        "vllm.v1.kv_offload.tiering.base": base,
        "vllm.config": SimpleNamespace(
            ModelConfig=make_dataclass("Model", ["dtype", "quantization", "disable_sliding_window", "model_impl"]),
            CacheConfig=make_dataclass("Cache", ["cache_dtype", "mamba_cache_dtype", "mamba_ssm_cache_dtype"]),
        ),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    tier = f"{engine.__name__}.tier"
    monkeypatch.delitem(sys.modules, tier, raising=False)  # It may have been imported with the real vLLM.
    yield modules["vllm"]
    sys.modules.pop(tier, None)


def keys(conversation, count, group=0):
    """The keys of a conversation's first chunks. As in vLLM, a key ends with the number of its KV group."""
    return [b"%d/%d" % (conversation, index) + group.to_bytes(4, "big") for index in range(count)]


def payload(key):
    return np.random.default_rng(list(key)).integers(0, 256, CHUNK_BYTES, np.uint8)


class Scheduler:
    """Plays vLLM's scheduler: it owns the CPU memory, and drives one tier. Its keywords change vLLM's config."""

    def __init__(
        self,
        weights,
        settings,
        dtype="bfloat16",
        tp_size=1,
        lora=None,
        model=None,
        cache=None,
        load=None,
        attention=None,
        parallel=None,
    ):
        vllm_config = Blank(  # noqa: F841 - the tier finds it on the stack, as it does vLLM's.
            model_config=Blank(**{"model": str(weights), "hf_config": Blank(to_dict=dict)} | (model or {})),
            lora_config=lora,
            load_config=Blank(**load or {}),
            cache_config=Blank(**{"prefix_caching_hash_algo": "sha256"} | (cache or {})),
            device_config=Blank(),
            attention_config=Blank(**attention or {}),
        )
        config = Blank(
            model=Blank(dtype=dtype),
            cache=make_dataclass("Cache", [])(),
            groups=[],
            parallel=Blank(tp_size=tp_size, **parallel or {}),
        )
        self._arena = RamArena(64, CHUNK_BYTES)
        self.ram = memory_at(self._arena.address, self._arena.size).reshape(64, CHUNK_BYTES)
        self.tier = engine.StrataTier(
            Blank(config=config), memoryview(self.ram), "StrataTier", backpressure_detector=None, **settings
        )

    def request(self, *chains):
        positions = {key: 16 * (index + 1) for chain in chains for index, key in enumerate(chain)}
        request = SimpleNamespace(req_id=object(), _offload_key_positions=positions)
        self.tier.on_new_request(request)
        return request

    def submit(self, call, some, request):
        """The chunks lie in memory in reverse order, so that a tier which ignores `chunk_ids` shows."""
        call(SimpleNamespace(job_id=7, keys=some, chunk_ids=np.arange(len(some))[::-1], req_context=request))

    def finish(self):
        self.tier.drain_jobs()
        (result,) = self.tier.get_finished_jobs()
        assert not self.tier.has_pending_work()
        return result

    def poll(self):
        while not (results := self.tier.get_finished_jobs()):
            time.sleep(0.001)
        return results[0]

    def begin_store(self, some, request=None):
        self.ram[: len(some)] = [payload(key) for key in reversed(some)]
        self.submit(self.tier.submit_store, some, request or self.request(some))

    def store(self, some, request=None):
        self.begin_store(some, request)
        result = self.finish()
        self.ram[:] = 0
        return result.success

    def load(self, some, request=None):
        """Returns the keys that were loaded, after checking their bytes."""
        self.submit(self.tier.submit_load, some, request or self.request(some))
        result = self.finish()
        intact = some if result.success else (result.successful_keys or [])
        assert all(np.array_equal(self.ram[len(some) - 1 - some.index(key)], payload(key)) for key in intact)
        return intact

    def hits(self, some, request=None):
        request = request or self.request(some)
        while True:
            found = [self.tier.lookup(key, request) for key in some]
            if LookupResult.RETRY not in found:
                return [result is LookupResult.HIT for result in found]
            self.tier.on_schedule_end(None)
            time.sleep(0.001)


@pytest.fixture
def serve(tmp_path, directory):
    """Starts a scheduler on the test's directory. `settings` are the tier's, and the keywords are vLLM's."""
    weights = tmp_path / "model"
    weights.mkdir()
    (weights / "model.safetensors").write_bytes(b"weights")
    started = []

    def serve(settings=None, **more):
        started.append(Scheduler(weights, {"directory": str(directory), "disk": "16MiB"} | (settings or {}), **more))
        return started[-1]

    yield serve
    for scheduler in started:
        scheduler.tier.shutdown()
