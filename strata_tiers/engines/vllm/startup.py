"""What is settled when vLLM starts: its version, the model's identity, and the tier's config."""

from __future__ import annotations

import dataclasses
import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...config import Config
from ...errors import ConfigError
from ...identity import Identity
from .. import hosted
from .layout import unusual_settings
from .weights import loaded_files

log = logging.getLogger("strata_tiers")

INTERFACE = hosted.Interface(
    engine="vLLM",
    package="vllm",
    tested=("0.32", "0.33", "0.34", "0.35", "0.36"),
    needs={
        "vllm.v1.kv_offload.base:LookupResult": ("HIT", "MISS", "RETRY"),
        "vllm.v1.kv_offload.base:Medium": ("STORAGE",),
        "vllm.v1.kv_offload.base:ReqContext": ("req_id",),
        "vllm.v1.kv_offload.base:RequestOffloadingContext": (),
        "vllm.v1.kv_offload.tiering.base:TransferJob": ("job_id", "keys", "chunk_ids", "req_context"),
        "vllm.v1.kv_offload.tiering.base:JobResult": (
            "job_id", "success", "successful_keys", "transfer_time", "transfer_bytes",
        ),
        "vllm.v1.kv_offload.tiering.base:SecondaryTierManager": (
            "offloading_spec", "primary_kv_view or parent_ctx", "tier_type", "on_new_request", "on_request_finished",
            "lookup", "submit_store", "submit_load", "on_schedule_end", "get_finished_jobs", "has_pending_work",
            "drain_jobs", "shutdown",
        ),
        # If one of these had a new name, it would drop out of the identity without a word.
        "vllm.config:ModelConfig": ("dtype", "quantization", "disable_sliding_window", "model_impl"),
        "vllm.config:CacheConfig": ("cache_dtype", "mamba_cache_dtype", "mamba_ssm_cache_dtype"),
    },
)  # fmt: skip
# vLLM's own file tier has these. They are accepted and ignored, so that a config carries over.
_FILE_TIER_SETTINGS = ("n_read_threads", "n_write_threads", "locality")
# The settings that change the KV's bytes or their meaning, and are not in vLLM's keys, by the config that has them.
# Their order is part of the identity.
_KV_SETTINGS = {
    "model": (
        "dtype",
        "quantization",
        "quantization_config",
        "disable_sliding_window",
        "model_impl",
        "model_class_overrides",
        "code_revision",
    ),
    "cache": (
        "cache_dtype",
        "kv_cache_dtype_skip_layers",
        "kv_sharing_fast_prefill",
        "mamba_cache_dtype",
        "mamba_ssm_cache_dtype",
        "mamba_cache_mode",
        "use_replayssm",
        "replayssm_buffer_len",
    ),
    "media": ("mm_processor_kwargs", "media_io_kwargs", "video_pruning_rate", "video_pruning_method"),
}
_PARALLEL_SPLIT = ("tp_size", "pp_size", "pcp_size", "dcp_size", "world_size")


def release() -> str:
    """vLLM's version without its patch number, as in "0.35"."""
    return ".".join(INTERFACE.version().split(".")[:2])


def tier_config(settings: Mapping[str, Any], chunk_bytes: int) -> Config:
    """`settings` are the tier's entry in vLLM's config. `chunk_bytes` is the size of what vLLM offloads at a time."""
    own: dict[str, Any] = {"block": chunk_bytes}  # A new directory's block is one chunk, so that nothing is padding.
    for name, value in settings.items():
        if name not in _FILE_TIER_SETTINGS:
            own["directory" if name == "root_dir" else name] = value  # That is the file tier's name for it.
    return hosted.config_from(own, "StrataTier")


def engine_config() -> Any:
    """vLLM's whole config, which the connector that is making the tier has."""
    config = hosted.variable_of_a_caller("vllm_config", ["model_config"])
    if config is None:
        raise ConfigError("StrataTier cannot find vLLM's config, and without it cannot tell one model from another")
    return config


def warn_of_unstable_keys(engine: Any) -> None:
    algorithm = engine.cache_config.prefix_caching_hash_algo
    if not algorithm.startswith("sha256") and "PYTHONHASHSEED" not in os.environ:
        log.warning(
            "with %s, vLLM's keys differ after each restart and nothing on disk will be found: "
            "set PYTHONHASHSEED=0, or use --prefix-caching-hash-algo sha256",
            algorithm,
        )


def _refuse_unsafe_settings(engine: Any, parallel: Any, config: Config) -> None:
    if engine.lora_config is not None and not config.identity_text:
        raise ConfigError(
            "vLLM's keys know a LoRA adapter only by its name, so a retrained one would get the old one's KV: "
            'set "identity_text", and change it whenever an adapter changes'
        )
    media = engine.model_config.multimodal_config
    if media is not None and media.mm_processor_cache_gb == 0 and not engine.cache_config.enable_prefix_caching:
        raise ConfigError(
            "with --no-enable-prefix-caching and --mm-processor-cache-gb 0, vLLM's keys know an image only by a "
            "counter, so after a restart one image would get another's KV: leave out either flag"
        )
    nodes = getattr(getattr(engine, "parallel_config", None), "nnodes_within_dp", None) or 1
    local_ranks = getattr(parallel, "local_world_size", None) or parallel.world_size
    if nodes > 1 or local_ranks != parallel.world_size:
        raise ConfigError("StrataTier sees only its own node's memory, and this engine has ranks on several nodes")


def _uses_long_rope(model: Any) -> bool:
    return "longrope" in str(getattr(model.hf_text_config, "rope_parameters", None))


def _weight_files(engine: Any, config: Config) -> list[Path]:
    """The model's files, and then those of its draft model, whose KV is offloaded with the model's own."""
    vouched_for = bool(config.identity_text)
    files = loaded_files(engine.model_config, engine.load_config, vouched_for=vouched_for)
    if draft := getattr(engine.speculative_config, "draft_model_config", None):
        files += loaded_files(draft, engine.load_config, vouched_for=vouched_for)
    return files


def _kv_settings(engine: Any) -> dict[str, list[object]]:
    model = engine.model_config
    owners = {"model": model, "cache": engine.cache_config, "media": model.multimodal_config}
    return {kind: [getattr(owners[kind], name, None) for name in names] for kind, names in _KV_SETTINGS.items()}


def model_identity(engine: Any, offloading: Any, chunk_bytes: int, config: Config) -> Identity:
    """All that decides a chunk's bytes beside its key. `offloading` is the config that vLLM gives a tier."""
    model = engine.model_config
    _refuse_unsafe_settings(engine, offloading.parallel, config)
    files = _weight_files(engine, config)
    settings = {
        # The bytes are in whatever form this release's attention backend keeps them.
        "vllm": [release(), engine.device_config.device_type, getattr(engine.attention_config, "backend", None)],
        "config": hosted.model_settings(model.hf_config),
        **_kv_settings(engine),
        # vLLM chooses LongRoPE's factors by the longest context that it will serve.
        "context": model.max_model_len if _uses_long_rope(model) else None,
        "kv": [offloading.model.dtype, chunk_bytes, dataclasses.asdict(offloading.cache), offloading.kv_cache_layout],
        "groups": [dataclasses.asdict(group) for group in offloading.groups],
        "split": [getattr(offloading.parallel, name) for name in _PARALLEL_SPLIT],
        "layout": [offloading.replicated_layout, offloading.canonical_layout],
        **unusual_settings(engine),
    }
    # As text, because vLLM's configs hold dtypes and enums, which JSON values may not.
    settings_text = json.dumps(settings, sort_keys=True, default=str)
    return Identity.from_files(files, engine=settings_text)._named(model.model)
