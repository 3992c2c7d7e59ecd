"""Rotary embeddings: those that change with the length of the sequence, and those that were edited."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from ...config import limits


def changes_with_length(module: object) -> bool:
    """Such a module rewrites its own buffers as it runs."""
    kind = str(vars(module).get("rope_type", ""))
    return isinstance(module, torch.nn.Module) and ("dynamic" in kind or "longrope" in kind)


def stable_length(model: Any) -> int:
    """The longest sequence in which a token's rotation does not depend on how many follow it."""
    config = model.config.get_text_config(decoder=True)
    rope = getattr(config, "rope_parameters", None) or {}
    lengths = [limits.MAX_TOKENS]
    for settings in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if "dynamic" in (kind := settings.get("rope_type") or ""):
            lengths.append(config.max_position_embeddings - 1)  # At that length it keeps an earlier call's frequencies.
        elif kind == "longrope":
            lengths.append(settings["original_max_position_embeddings"])
    return min(lengths)


def _can_be_made_anew(module: Any) -> bool:
    _, *needed = (
        each for each in inspect.signature(type(module).__init__).parameters.values() if each.default is each.empty
    )
    names = [each.name for each in needed if each.kind is each.POSITIONAL_OR_KEYWORD]
    return names == ["config"] and hasattr(module, "config") and not module._modules


def edited_frequencies(model: Any) -> dict[str, list[float]]:
    """The frequencies that are not those of the config, as after `.half()`. No file or state dict has them."""
    edited = {}
    for prefix, module in model.named_modules():
        own = {
            name: buffer for name, buffer in module._buffers.items() if name.endswith("inv_freq") and not buffer.is_meta
        }
        if own and _can_be_made_anew(module) and not changes_with_length(module):
            with torch.device("cpu"):
                fresh = type(module)(module.config)._buffers
            for name in own.keys() & fresh.keys():
                values = own[name].detach().to("cpu", fresh[name].dtype)
                if values.shape != fresh[name].shape or not torch.allclose(values, fresh[name], rtol=1e-5, atol=0):
                    edited[f"{prefix}.{name}"] = values.tolist()
    return edited
