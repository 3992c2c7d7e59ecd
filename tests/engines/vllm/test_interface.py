"""The tier under vLLM's own connector and tiering manager, with no model running. So an official release can run it."""

import importlib.util
import inspect
import time
import uuid
from contextlib import contextmanager

import numpy as np
import pytest

from bench.vllm_restart import MODEL
from strata_tiers.tiers.directory import slab_files
from strata_tiers.upkeep.directory import DirectorySnapshot
from tests.support.disks import flip

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM: make test-vllm")
CHUNKS = 5
CHUNK_TOKENS = 128


def engine_config(directory, dtype):
    import huggingface_hub
    from vllm import config

    huggingface_hub.hf_hub_download(MODEL, "model.safetensors")
    tier = {"type": "StrataTier", "module_path": "strata_tiers.engines.vllm", "directory": str(directory)}
    extra = {"spec_name": "TieringOffloadingSpec", "cpu_bytes_to_use": 8 << 20, "secondary_tiers": [tier]}
    return config.VllmConfig(
        model_config=config.ModelConfig(MODEL, dtype=dtype, max_model_len=2048, enforce_eager=True),
        device_config=config.DeviceConfig("cpu"),
        cache_config=config.CacheConfig(block_size=CHUNK_TOKENS),
        kv_transfer_config=config.KVTransferConfig(
            kv_connector="OffloadingConnector",
            kv_role="kv_both",
            engine_id=uuid.uuid4().hex,
            kv_connector_extra_config=extra,
        ),
    )


def plan_kv_cache(config):
    """For one attention layer. The engine core does this, in another way in nearly every release."""
    from vllm.v1 import kv_cache_interface as interface
    from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

    config.cache_config.kv_cache_layout = "LBHNC"
    shape = {"block_size": CHUNK_TOKENS, "num_kv_heads": 3, "head_size": 64, "dtype": config.model_config.dtype}
    if hasattr(interface, "KVCacheLayerConfig"):
        manager = interface.ManagerConfig(FullAttentionManager, FullAttentionManager.Params())
        layers = [{"layer": interface.KVCacheLayerConfig(manager, interface.AttentionSpec(**shape))}]
    else:
        layers = [{"layer": interface.FullAttentionSpec(**shape)}]
    if importlib.util.find_spec("vllm.v1.core.kv_cache_planning"):
        from vllm.v1.core import kv_cache_planning as planning

        plan = getattr(planning, "plan_kv_cache", None) or planning.get_kv_cache_configs
        return plan(config, layers, [64 << 20], planning.get_global_kv_cache_groups(config, layers))[0]
    from vllm.v1.core.kv_cache_utils import get_kv_cache_configs

    return get_kv_cache_configs(config, layers, [64 << 20])[0]


@contextmanager
def scheduler(directory, dtype="bfloat16"):
    """Starts vLLM's connector with the tier on this directory, and gives a request to drive through it."""
    from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
    from vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector import OffloadingConnector

    config = engine_config(directory, dtype)
    connector = OffloadingConnector(config, KVConnectorRole.SCHEDULER, plan_kv_cache(config))
    try:
        yield Request(connector.connector_scheduler.manager)
    finally:
        connector.shutdown()


class Request:
    """One prompt, driven through the manager as the connector drives it."""

    def __init__(self, manager):
        from vllm.v1.kv_offload import base

        self._base = base
        self._manager = manager
        self._context = base.ReqContext("request")
        self._keys = [base.make_offload_key(bytes([index]) * 32, 0) for index in range(CHUNKS)]
        for index, key in enumerate(self._keys):
            self._context._offload_key_positions[key] = (index + 1) * CHUNK_TOKENS
        manager.on_new_request(self._context)

    def _ram(self):
        return np.asarray(self._manager.primary_tier.get_kv_memoryview()).view(np.uint8)

    def _payload(self):
        return np.random.default_rng(0).integers(0, 256, (CHUNKS, self._ram().shape[1]), np.uint8)

    def _step_until(self, is_done):
        while not is_done():
            context_type = self._base.ScheduleEndContext
            self._manager.on_schedule_end(context_type(**dict.fromkeys(context_type._fields, ())))
            time.sleep(0.001)

    def store(self):
        manager = self._manager
        more = {}
        if "trigger" in inspect.signature(manager.prepare_store).parameters:
            more["trigger"] = self._base.StoreTrigger.ON_COMPUTE
        payload = self._payload()
        ram = self._ram()
        prepared = manager.prepare_store(self._keys, self._context, **more)
        ram[prepared.store_spec.block_ids] = payload
        manager.complete_store(self._keys, self._context, **more)
        manager.on_request_finished(self._context)
        self._step_until(lambda: not manager.has_pending_work())

    def load(self):
        """Which chunks come back, each with the right bytes."""
        results = self._base.LookupResult
        hit = []

        def look_up():
            found = [self._manager.lookup(key, self._context) for key in self._keys]
            hit[:] = (key for key, result in zip(self._keys, found, strict=True) if result is results.HIT)
            if hasattr(self._manager, "commit_hits"):  # From 0.36 on, a lookup alone loads nothing.
                there = (results.HIT, results.HIT_PENDING)
                self._manager.commit_hits(
                    [key for key, result in zip(self._keys, found, strict=True) if result in there], self._context
                )
            return set(found) <= {results.HIT, results.MISS}

        self._step_until(look_up)
        for key, chunk in zip(hit, self._manager.prepare_load(hit, self._context).block_ids, strict=True):
            assert np.array_equal(self._ram()[chunk], self._payload()[self._keys.index(key)])
        return [self._keys.index(key) for key in hit]


def test_a_restart_another_dtype_and_a_flipped_bit(directory):
    with scheduler(directory) as request:
        assert request.load() == []
        request.store()
    with scheduler(directory) as request:
        assert request.load() == [0, 1, 2, 3, 4]
    with scheduler(directory, "float16") as request:
        assert request.load() == []
    flip(slab_files(directory)[1], 4 * DirectorySnapshot(directory).header.block_bytes + 999)
    with scheduler(directory) as request:
        assert request.load() == [0, 1, 2, 3]
