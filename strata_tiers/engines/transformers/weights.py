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
# The keys of a config that have no effect on the KV.
IRRELEVANT = {"_name_or_path", "transformers_version", "use_cache", "architectures", "_commit_hash"}
# A model or a tensor up to this size is always hashed whole. A larger one may be sampled.
_WHOLE_MODEL_BYTES = 1 << 30
_WHOLE_TENSOR_BYTES = 1 << 20
_SAMPLES = 16
_SAMPLE_BYTES = 4096


def _relevant(value: Any) -> Any:
    """A config's value without the irrelevant keys at any depth, and with its sets in a fixed order."""
    if isinstance(value, dict):
        return {str(key): _relevant(item) for key, item in value.items() if key not in IRRELEVANT}
    if isinstance(value, set):
        return sorted(value)
    return value


def version_of(tensor: torch.Tensor) -> int:
    """How often the tensor was written to in place. One that was made in inference mode does not count that."""
    return 0 if tensor.is_inference() else tensor._version


def is_readable(tensor: torch.Tensor) -> bool:
    """Whether its bytes can be read. Those of offloaded weights, and of some quantisers' tensor classes, cannot."""
    return not tensor.is_meta and type(tensor.detach()) is torch.Tensor


def _in_memory_digest(model: Any, has_files: bool) -> str:
    """A digest of the weights as they are in memory, since files say nothing of a merged adapter or another edit.

    Hashing all of a large model would slow each start. So if it has files, its large tensors are only sampled, except
    for LoRA's and for those that were written to in place.
    """
    tensors = model.state_dict(keep_vars=True)
    may_sample = has_files and sum(tensor.nbytes for tensor in tensors.values()) > _WHOLE_MODEL_BYTES
    digest = xxhash.xxh3_128()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        if not is_readable(tensor):
            if not has_files:
                raise UsageError(f"cannot read the weight {name}, and the model has no files: pass identity=")
            continue
        data = tensor.detach().reshape(-1).view(torch.uint8)
        is_as_in_files = version_of(tensor) == 0 and "lora_" not in name
        if may_sample and is_as_in_files and len(data) > _WHOLE_TENSOR_BYTES:
            data = data.unfold(0, _SAMPLE_BYTES, len(data) // _SAMPLES)
        digest.update(data.contiguous().cpu().numpy().data)
    return digest.hexdigest()


def _patched_forwards(model: Any) -> dict[str, str]:
    """The name of each function that was put in the place of a module's own `forward`, by the module's name."""
    patched = {}
    for name, module in model.named_modules():
        attributes = vars(module)
        # accelerate keeps the original as `_old_forward`, and its replacement only moves tensors between devices.
        if module is not model and "forward" in attributes and "_old_forward" not in attributes:
            forward = attributes["forward"]
            patched[name] = getattr(forward, "__qualname__", type(forward).__name__)
    return patched


def model_identity(model: Any) -> Identity:
    name = str(model.config.name_or_path or "")
    files = loaded_files(name, model)
    adapters = AdapterLayers(dict(model.named_modules()))
    settings = {
        "engine": f"transformers {_KV_FORMAT}",
        # As text, because a config may hold infinities and dtypes, which JSON values may not.
        "config": json.dumps(_relevant(model.config.to_dict()), sort_keys=True, default=str),
        "attention": str(model.config._attn_implementation),
        "adapters": adapters.summary(),
    }
    unusual = {"layers": adapters.by_layer(), "rope": edited_frequencies(model), "patched": _patched_forwards(model)}
    for key, value in unusual.items():
        if value:  # An empty one is left out, so that a usual model keeps the identity under which it was parked.
            settings[key] = json.dumps(value, sort_keys=True)
    in_memory = _in_memory_digest(model, has_files=bool(files))
    identity = Identity.from_files(files, in_memory=in_memory, **settings) if files else Identity(in_memory, **settings)
    return identity._named(name or type(model).__name__)
