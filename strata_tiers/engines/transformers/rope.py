"""Two ways in which rotary embeddings (RoPE) can make equal tokens have different KV.

Some kinds change their frequencies with the length of the sequence. And any kind's frequencies can be edited in memory.
"""

from __future__ import annotations

import inspect
from typing import Any

import torch

from ...config import limits


def changes_with_length(module: object) -> bool:
    """Whether this is a RoPE module that rewrites its own buffers as the sequence grows."""
    kind = str(vars(module).get("rope_type", ""))
    return isinstance(module, torch.nn.Module) and ("dynamic" in kind or "longrope" in kind)


def stable_length(model: Any) -> int:
    """The longest sequence in which a token's rotation does not depend on how many follow it."""
    config = model.config.get_text_config(decoder=True)
    rope = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [value for value in rope.values() if isinstance(value, dict)]
    lengths = [limits.MAX_TOKENS]
    for settings in (rope, *by_layer_type):
        kind = settings.get("rope_type") or ""
        if "dynamic" in kind:
            # At exactly `max_position_embeddings`, the module keeps whatever frequencies an earlier call left.
            lengths.append(config.max_position_embeddings - 1)
        elif kind == "longrope":
            lengths.append(settings["original_max_position_embeddings"])
    return min(lengths)


def _can_be_made_anew(module: Any) -> bool:
    """Whether `type(module)(module.config)` would make its like, and nothing large with it."""
    _self, *parameters = inspect.signature(type(module).__init__).parameters.values()
    required = [
        parameter.name
        for parameter in parameters
        if parameter.default is parameter.empty and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
    ]
    return required == ["config"] and hasattr(module, "config") and not module._modules


def edited_frequencies(model: Any) -> dict[str, list[float]]:
    """The frequencies that differ from what the config gives, as after `.half()`, by the name of their buffer.

    They are in no weight file and no state dict, so an identity has to name them separately.
    """
    edited = {}
    for prefix, module in model.named_modules():
        names = [name for name, buffer in module._buffers.items() if name.endswith("inv_freq") and not buffer.is_meta]
        if not names or not _can_be_made_anew(module) or changes_with_length(module):
            continue
        with torch.device("cpu"):
            fresh_buffers = type(module)(module.config)._buffers
        for name in fresh_buffers.keys() & names:
            fresh = fresh_buffers[name]
            actual = module._buffers[name].detach().to("cpu", fresh.dtype)
            if actual.shape != fresh.shape or not torch.allclose(actual, fresh, rtol=1e-5, atol=0):
                edited[f"{prefix}.{name}"] = actual.tolist()
    return edited
