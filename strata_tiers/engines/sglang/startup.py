"""What is settled when SGLang starts: its interface, the model's identity, and a watch on its weights."""

from __future__ import annotations

import functools
import importlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ...config import Config
from ...errors import ConfigError
from ...identity import Identity
from .. import hosted
from ..weight_files import LOADERS_PATTERNS, files_in, model_folder

_STORAGE = "sglang.srt.mem_cache.hicache_storage"
_CONTEXT = "sglang.srt.runtime_context"
_UPDATER = "sglang.srt.managers.scheduler_components.weight_updater"
INTERFACE = hosted.Interface(
    engine="SGLang",
    package="sglang",
    tested=("1.0.1",),
    needs={
        f"{_STORAGE}:HiCacheStorage": (
            "register_mem_pool_host", "register_mem_host_pool_v2", "on_host_pools_registered", "batch_exists",
            "batch_get_v1", "batch_set_v1", "batch_exists_v2", "batch_get_v2", "batch_set_v2", "clear", "close",
            "rank_keyed_mha_drafts", "requires_rank_local_backup",
        ),
        f"{_STORAGE}:HiCacheStorageConfig": (
            "tp_rank", "tp_size", "pp_rank", "pp_size", "attn_cp_rank", "attn_cp_size", "is_rank_replicated",
            "model_name", "extra_config", "dcp_size", "kv_sharded_store",
        ),
        f"{_STORAGE}:HiCacheStorageExtraInfo": ("prefix_keys", "extra_info"),
        f"{_STORAGE}:PoolTransfer": ("name", "keys", "host_indices", "hit_policy"),
        f"{_STORAGE}:PoolTransferResult": ("kv_hit_pages", "extra_pool_hit_pages", "restorable_prefix_pages"),
        f"{_STORAGE}:l3_page_span": (),
        f"{_CONTEXT}:RuntimeContext": ("resolved_server_args_dict",),
        f"{_CONTEXT}:get_context": (),
        f"{_UPDATER}:SchedulerWeightUpdaterManager": ("update_weights_from_disk", "update_weights_from_tensor"),
    },
)  # fmt: skip

# SGLang reads these from the same JSON as our settings.
_SGLANGS_OWN_SETTINGS = (
    "backend_name", "module_path", "class_name", "interface_v1", "tp_lcm_size", "prefetch_threshold",
    "prefetch_timeout_base", "prefetch_timeout_per_ki_token", "hicache_storage_pass_prefix_keys",
)  # fmt: skip
# A server argument is in the identity if its name has one of these in it, so that a later release's new argument of the
# same kind is too. Where it is unclear whether one changes the KV, it is listed: that costs a miss at worst.
_KV_ARGUMENTS = (
    # What is computed. The models with "loop" run their layers several times, and "enable_mis" changes the mask.
    "model_impl", "model_config_parser", "rope", "loop", "engram_config", "hisparse", "indexer", "bounded_replay",
    "dllm_algorithm", "is_embedding", "enable_mis", "forward_hooks", "lora_target_modules", "outer_loras", "kt_method",
    "kt_max_deferred", "kt_num_gpu_experts",
    # The precision in which the KV is computed, and the kernels that compute it.
    "dtype", "quant", "fp4", "int8_mamba", "tf32", "stochastic_rounding", "deterministic", "rl_on_policy", "replayssm",
    "attention_backend", "attn_backend", "prefill_backend", "decode_backend", "mamba_backend", "gemm",
    "moe_runner_backend",
    # How it is laid out.
    "kv_layout", "cp_strategy", "cache_layer_split",
    # How images become tokens.
    "enable_multimodal", "disable_multimodal", "mm_process_config", "image_processor_backend",
    "embedding_interpolation",
    # What a draft model keeps.
    "speculative_algorithm", "speculative_draft_window", "speculative_draft_sink", "multi_layer_eagle",
)  # fmt: skip
# These arguments name files or folders whose content changes the KV.
_FILE_ARGUMENTS = (
    "quantization_param_path", "modelopt_checkpoint_restore_path", "kt_weight_path", "uno_lora_path",
    "decrypted_draft_config_file", "dllm_algorithm_config",
)  # fmt: skip
# The load formats that read the model's own folder, each with the patterns that it tries in turn.
_PATTERNS = dict.fromkeys(
    (
        "auto",
        "safetensors",
        "fastsafetensors",
        "mistral",
        "gguf",
        "bitsandbytes",
        "layered",
        "sharded_state",
        "runai_streamer",
    ),
    LOADERS_PATTERNS,
) | {"pt": ("*.pt",), "npcache": ("*.bin", "*.pt")}
_ADVICE = 'set "identity_text", and change it whenever the weights change'


def storage_config(extra_config: Mapping[str, Any]) -> Config:
    own = {name: value for name, value in extra_config.items() if name not in _SGLANGS_OWN_SETTINGS}
    return hosted.config_from(own, "StrataStorage")


def _starting_scheduler() -> Any:
    scheduler = hosted.variable_of_a_caller("self", ["model_config", "server_args", "init_weight_updater"])
    if scheduler is None:
        raise ConfigError(
            "StrataStorage cannot find SGLang's scheduler, and without it cannot tell one model from another"
        )
    if hasattr(scheduler, "weight_updater"):  # A scheduler makes that only after its storage, as it starts.
        raise ConfigError(
            "StrataStorage cannot be attached to a running server, whose weights may no longer be those of its files: "
            "give it on the command line"
        )
    return scheduler


def _digest_of(name: str, arguments: Mapping[str, Any], revision: str | None, patterns: tuple[str, ...]) -> str:
    """Of the files that match the first possible pattern, in a file, a folder or a hub repository."""
    # SGLang downloads only the weights to `download_dir`, and only those that the hub's own cache lacks.
    places = {model_folder(name, revision, folder) for folder in (None, arguments["download_dir"])}
    files = sorted({file for place in places for file in files_in(place, patterns)})
    if not files:
        raise ConfigError(f"StrataStorage identifies a model by its weight files, and finds none for {name}")
    return Identity.from_files(files).model


def _patterns_of(load_format: str, arguments: Mapping[str, Any], config: Config) -> tuple[str, ...]:
    if load_format == "dummy":
        raise ConfigError("StrataStorage identifies a model by its weight files, and --load-format dummy uses none")
    if not config.identity_text:
        if load_format not in _PATTERNS:
            raise ConfigError(f"--load-format {load_format} may not read the model's own files: {_ADVICE}")
        if arguments.get("weight_cache_mode") not in (None, "off"):
            raise ConfigError(f"with --weight-cache-mode, the weights come from another process: {_ADVICE}")
    return _PATTERNS.get(load_format, LOADERS_PATTERNS)


def _adapter_digests(arguments: Mapping[str, Any]) -> dict[str, str]:
    """SGLang's keys know an adapter from --lora-paths only by its name and path. One loaded later has a random id."""
    digests = {}
    for adapter in arguments["lora_paths"] or ():
        folder = model_folder(adapter["lora_path"], marker="adapter_config.json")
        weights = files_in(folder, LOADERS_PATTERNS)
        if not folder or not weights:
            raise ConfigError(
                f"StrataStorage identifies a LoRA adapter by its files, and finds none for {adapter['lora_path']}"
            )
        digests[adapter["lora_name"]] = Identity.from_files([*weights, *folder.glob("*.json")]).model
    return digests


def _digest_of_path(path: Path) -> str:
    files = [path] if path.is_file() else sorted(each for each in path.rglob("*") if each.is_file())
    return Identity.from_files(files).model


def _as_json(value: object) -> object:
    """SGLang's configs hold dtypes, enums and sets. A set's own order differs from one process to the next."""
    return sorted(map(str, value)) if isinstance(value, set | frozenset) else str(value)


def model_identity(storage: Any, config: Config) -> Identity:
    """All that decides a page's bytes, beside its key, its pool and its rank. `storage` is SGLang's config for us."""
    if storage.dcp_size > 1 or storage.kv_sharded_store:  # So far, SGLang itself refuses these first.
        raise ConfigError("StrataStorage cannot store KV whose pages are spread over the ranks, as with --dcp-size")
    model = _starting_scheduler().model_config
    arguments = importlib.import_module(_CONTEXT).get_context().resolved_server_args_dict()
    patterns = _patterns_of(arguments["load_format"], arguments, config)
    settings = {
        "sglang": INTERFACE.version(),  # The bytes are in whatever form this release keeps them.
        "device": arguments["device"],
        "rocm": bool(importlib.import_module("torch").version.hip),  # It calls its devices "cuda" too.
        "config": hosted.model_settings(model.hf_config),
        "resolved": {"dtype": model.dtype, "quantization": model.quantization},
        "context": model.context_len,  # Some kinds of RoPE choose their factors by it.
        "arguments": {name: value for name, value in arguments.items() if any(part in name for part in _KV_ARGUMENTS)},
        "files": {name: _digest_of_path(Path(arguments[name])) for name in _FILE_ARGUMENTS if arguments.get(name)},
        "adapters": _adapter_digests(arguments),
        "split": {"tp": storage.tp_size, "pp": storage.pp_size, "cp": storage.attn_cp_size},
        "replicated": storage.is_rank_replicated,
    }
    if draft := arguments["speculative_draft_model_path"]:
        draft_patterns = _patterns_of(
            arguments["speculative_draft_load_format"] or arguments["load_format"], arguments, config
        )
        revision = arguments["speculative_draft_model_revision"]
        settings["draft"] = [
            _digest_of(draft, arguments, revision, each) for each in (draft_patterns, ("config.json",))
        ]
    weights = _digest_of(arguments["model_path"], arguments, arguments["revision"], patterns)
    return Identity(weights, **json.loads(json.dumps(settings, default=_as_json)))._named(arguments["model_path"])


def require_sound_window_attention(config: Config) -> None:
    """Call it for a model that has a sliding window."""
    arguments = importlib.import_module(_CONTEXT).get_context().resolved_server_args_dict()
    backends = [arguments.get(f"{phase}attention_backend") for phase in ("", "prefill_", "decode_")]
    if "torch_native" in backends and not config.identity_text:
        raise ConfigError(
            "SGLang's torch_native attention reads a restored sliding window from the wrong slots, which changes the "
            'answer: choose another --attention-backend, or set "identity_text" if your build has mended that'
        )


def call_before_weight_updates(callback: Callable[[], None]) -> None:
    """SGLang tells its storage nothing of new weights, so each of the methods that load them is wrapped."""
    updater = importlib.import_module(_UPDATER).SchedulerWeightUpdaterManager

    def wrap(name: str, changes_weights: Callable[[Any], bool]) -> None:
        method = getattr(updater, name)

        @functools.wraps(method)
        def wrapped(self: Any, request: Any, *arguments: Any, **options: Any) -> Any:
            if changes_weights(request):
                callback()
            return method(self, request, *arguments, **options)

        setattr(updater, name, wrapped)

    for name in list(vars(updater)):
        if name.startswith("update_weights") or name in ("begin_weight_update", "plugin_weight_update"):
            wrap(name, lambda request: True)
        elif name == "check_weights":
            wrap(name, lambda request: request.action == "reset_tensors")
