"""A model's identity: its weights, and the settings that change its KV."""

from __future__ import annotations

import json
from typing import Any

import torch
import xxhash

from ...errors import UsageError
from ...identity import Identity
from .adapters import AdapterLayers
from .revision import loaded_files
from .rope import edited_frequencies

# Raise this when the meaning of a stored part changes.
_KV_FORMAT = 1
IRRELEVANT = {"_name_or_path", "transformers_version", "use_cache", "architectures", "_commit_hash"}
_WHOLE_MODEL_BYTES = 1 << 30
_WHOLE_TENSOR_BYTES = 1 << 20
_SAMPLES, _SAMPLE_BYTES = 16, 4096


def _relevant(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _relevant(item) for key, item in value.items() if key not in IRRELEVANT}
    return sorted(value) if isinstance(value, set) else value


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def is_readable(tensor: torch.Tensor) -> bool:
    """Offloaded weights and those of some quantisers are not."""
    return not tensor.is_meta and type(tensor.detach()) is torch.Tensor


def _in_memory_digest(model: Any, has_files: bool) -> str:
    """Files say nothing of a merged adapter or an edit in memory. Hashing all of a large model would slow each
    start, so there a tensor that was never written to in place is only sampled."""
    tensors = model.state_dict(keep_vars=True)
    sampling = has_files and sum(tensor.nbytes for tensor in tensors.values()) > _WHOLE_MODEL_BYTES
    digest = xxhash.xxh3_128()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        if not is_readable(tensor):
            if not has_files:
                raise UsageError(f"cannot read the weight {name}, and the model has no files: pass identity=")
            continue
        data = tensor.detach().reshape(-1).view(torch.uint8)
        if sampling and len(data) > _WHOLE_TENSOR_BYTES and not version_of(tensor) and "lora_" not in name:
            data = data.unfold(0, _SAMPLE_BYTES, len(data) // _SAMPLES)
        digest.update(data.contiguous().cpu().numpy().data)
    return digest.hexdigest()


def _patched_forwards(model: Any) -> dict[str, str]:
    """Functions that were put in the place of a module's own. Those of accelerate only move tensors."""
    patched = {name: vars(module) for name, module in model.named_modules() if module is not model}
    return {
        name: getattr(own["forward"], "__qualname__", type(own["forward"]).__name__)
        for name, own in patched.items()
        if "forward" in own and "_old_forward" not in own
    }


def model_identity(model: Any) -> Identity:
    name = str(model.config.name_or_path or "")
    files, adapters = loaded_files(name, model), AdapterLayers(dict(model.named_modules()))
    settings = {
        "engine": f"transformers {_KV_FORMAT}",
        # As text, because a config may hold infinities and dtypes, which JSON values may not.
        "config": json.dumps(_relevant(model.config.to_dict()), sort_keys=True, default=str),
        "attention": str(model.config._attn_implementation),
        "adapters": adapters.summary(),
    }
    # Only where there is something to say, so that other models keep the identity under which they were parked.
    unusual = {"layers": adapters.by_layer(), "rope": edited_frequencies(model), "patched": _patched_forwards(model)}
    settings |= {key: json.dumps(value, sort_keys=True) for key, value in unusual.items() if value}
    in_memory = _in_memory_digest(model, bool(files))
    identity = Identity.from_files(files, in_memory=in_memory, **settings) if files else Identity(in_memory, **settings)
    return identity._named(name or type(model).__name__)
