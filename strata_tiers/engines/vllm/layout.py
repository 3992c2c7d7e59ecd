"""Settings that change the bytes of vLLM's KV and not their number, and so would go unnoticed."""

from __future__ import annotations

import importlib
import logging
import os
import sys
from typing import Any

log = logging.getLogger("strata_tiers")

# Each with its default. Not every release has them all.
_SETTINGS: dict[str, dict[str, object]] = {
    "attention_config": {
        "backend_per_kind": {}, "indexer_kv_dtype": "auto", "use_non_causal": False, "hisparse_config": None,
        "indexer_decode_cp": False, "minimax_m3_indexer_cp": False,
    },
    "cache_config": {"swa_bounded_replay": True},
}  # fmt: skip
_VARIABLES = {
    "VLLM_SSM_CONV_STATE_LAYOUT": ("", "sd"),
    "VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT": ("", "0", "false"),
    "VLLM_MLA_DISABLE": ("", "0"),
}
_USUAL_BACKENDS = {"FLASH_ATTN", "CPU_ATTN"}


def _chosen_backends(engine: Any) -> list[str]:
    """Those that vLLM picked by itself, for this card and these packages. The others keep no keys and values."""
    if getattr(engine.attention_config, "backend", None) is not None:
        return []
    try:
        utilities = importlib.import_module("vllm.distributed.kv_transfer.kv_connector.utils")
        backends = utilities.get_current_attn_backends(engine)
    except (ImportError, ValueError) as error:
        log.warning("cannot tell vLLM's attention backend (%s): keep this directory to one kind of GPU", error)
        return []
    return sorted({each.get_name() for each in backends if not each.is_ssm() and not each.is_mla()} - _USUAL_BACKENDS)


def unusual_settings(engine: Any) -> dict[str, object]:
    """Only those that differ from their default, so that what was stored under the defaults stays reachable."""
    found: dict[str, object] = {}
    for owner, defaults in _SETTINGS.items():
        values = {name: getattr(getattr(engine, owner), name, None) for name in defaults}
        found |= {name: value for name, value in values.items() if value is not None and value != defaults[name]}
    for name, usual in _VARIABLES.items():
        if (value := os.environ.get(name, "").lower()) not in usual:
            found[name] = value
    if backends := _chosen_backends(engine):
        found["backends"] = backends
    if (torch := sys.modules.get("torch")) and torch.version.hip:  # ROCm calls its devices "cuda" too.
        found["rocm"] = True
    return found
