"""The settings of vLLM that arrange its KV differently in the same number of bytes.

A chunk that was stored under other such settings would load without an error, and give wrong answers. So they go into
the identity.
"""

from __future__ import annotations

import importlib
import logging
import os
import sys
from typing import Any

log = logging.getLogger("strata_tiers")

# For each part of vLLM's config, its settings and their defaults. Not every release has them all.
_SETTINGS: dict[str, dict[str, object]] = {
    "attention_config": {
        "backend_per_kind": {},
        "indexer_kv_dtype": "auto",
        "use_non_causal": False,
        "hisparse_config": None,
        "indexer_decode_cp": False,
        "minimax_m3_indexer_cp": False,
        "flashinfer_paged_backend": "trtllm-gen",
    },
    "cache_config": {"swa_bounded_replay": True, "sliding_window_cache_dtype": None},
}
# Environment variables, and the values that mean their default.
_VARIABLES = {
    "VLLM_SSM_CONV_STATE_LAYOUT": ("", "sd"),
    "VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT": ("", "0", "false"),
    "VLLM_MLA_DISABLE": ("", "0"),
}
_USUAL_BACKENDS = {"FLASH_ATTN", "CPU_ATTN"}


def _chosen_backends(engine: Any) -> list[str]:
    """The unusual attention backends that vLLM picked by itself, for this card and these packages.

    A backend that the user named is in the identity already. SSM and MLA backends keep no keys and values to arrange.
    """
    if getattr(engine.attention_config, "backend", None) is not None:
        return []
    try:
        utilities = importlib.import_module("vllm.distributed.kv_transfer.kv_connector.utils")
        backends = utilities.get_current_attn_backends(engine)
    except (ImportError, ValueError) as error:
        log.warning("cannot tell vLLM's attention backend (%s): keep this directory to one kind of GPU", error)
        return []
    names = {backend.get_name() for backend in backends if not backend.is_ssm() and not backend.is_mla()}
    return sorted(names - _USUAL_BACKENDS)


def unusual_settings(engine: Any) -> dict[str, object]:
    """Only the settings that differ from their default, so that what was stored under the defaults stays reachable."""
    found: dict[str, object] = {}
    for owner_name, defaults in _SETTINGS.items():
        owner = getattr(engine, owner_name)
        for name, default in defaults.items():
            value = getattr(owner, name, None)
            if value is not None and value != default:
                found[name] = value
    for name, usual_values in _VARIABLES.items():
        value = os.environ.get(name, "").lower()
        if value not in usual_values:
            found[name] = value
    if backends := _chosen_backends(engine):
        found["backends"] = backends
    torch = sys.modules.get("torch")
    if torch and torch.version.hip:  # ROCm calls its devices "cuda" too, so the device's type does not show it.
        found["rocm"] = True
    return found
