"""A model's identity: its weights, and the settings that change its KV."""

from __future__ import annotations

import json
from typing import Any

import torch
import xxhash

from ...errors import UsageError
from ...identity import Identity
from ..weight_files import weight_files

# Raise this when the meaning of a stored part changes.
_KV_FORMAT = 1
_IRRELEVANT = {"_name_or_path", "transformers_version", "use_cache", "architectures", "_commit_hash"}
_WHOLE_MODEL_BYTES = 1 << 30
_WHOLE_TENSOR_BYTES = 1 << 20
_SAMPLES, _SAMPLE_BYTES = 16, 4096


def _relevant(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _relevant(item) for key, item in value.items() if key not in _IRRELEVANT}
    return sorted(value) if isinstance(value, set) else value


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _in_memory_digest(model: Any, has_files: bool) -> str:
    """Files say nothing of a merged adapter or an edit in memory. Hashing all of a large model would slow each
    start, so there a tensor that was never written to in place is only sampled."""
    tensors = model.state_dict(keep_vars=True)
    sampling = has_files and sum(tensor.nbytes for tensor in tensors.values()) > _WHOLE_MODEL_BYTES
    digest = xxhash.xxh3_128()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        if tensor.is_meta or type(tensor.detach()) is not torch.Tensor:
            if not has_files:
                raise UsageError(f"cannot read the weight {name}, and the model has no files: pass identity=")
            continue
        data = tensor.detach().reshape(-1).view(torch.uint8)
        if sampling and len(data) > _WHOLE_TENSOR_BYTES and not _version(tensor) and "lora_" not in name:
            data = data.unfold(0, _SAMPLE_BYTES, len(data) // _SAMPLES)
        digest.update(data.contiguous().cpu().numpy().data)
    return digest.hexdigest()


def _adapter_switches(model: Any) -> list[str]:
    switches = ("_active_adapter", "_disable_adapters", "merged_adapters")
    layers = (vars(module) for module in model.modules() if "_active_adapter" in vars(module))
    return sorted({repr([own.get(name) for name in (*switches, "scaling")]) for own in layers})


def change_mark(model: Any) -> object:
    """Differs after most changes to a loaded model, and is cheap enough to take on every turn."""
    return [(_version(weight), weight.dtype) for weight in model.parameters()], _adapter_switches(model)


def model_identity(model: Any) -> Identity:
    name = str(model.config.name_or_path or "")
    files = weight_files(name, getattr(model.config, "_commit_hash", None))
    settings = {
        "engine": f"transformers {_KV_FORMAT}",
        # As text, because a config may hold infinities and dtypes, which JSON values may not.
        "config": json.dumps(_relevant(model.config.to_dict()), sort_keys=True, default=str),
        "attention": str(model.config._attn_implementation),
        "adapters": _adapter_switches(model),
    }
    in_memory = _in_memory_digest(model, bool(files))
    identity = Identity.from_files(files, in_memory=in_memory, **settings) if files else Identity(in_memory, **settings)
    return identity._named(name or type(model).__name__)
