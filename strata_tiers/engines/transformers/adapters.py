"""Which PEFT adapters a model applies, since they change its KV.

PEFT replaces a layer by an adapter layer, which holds the original and the weights of each adapter. Everything is
read from the attributes of those layers, so peft need not be installed.
"""

from __future__ import annotations

import math
from collections.abc import Container, Mapping, Sequence
from operator import itemgetter
from typing import Any

from ...errors import UsageError

# The switches are the attributes of an adapter layer that say which adapters it applies, and how strongly.
_CHOICE_SWITCHES = ("_active_adapter", "_disable_adapters", "merged_adapters")
_SWITCHES = (*_CHOICE_SWITCHES, "scaling")
# The names under which an adapter layer holds the layer that it wraps.
_WRAPPED = ("base_layer", "original_module")
# Each of these kinds changes a layer by a fixed function of one token's own activations.
_SAFE_KINDS = ("LORA", "IA3", "LOHA", "LOKR", "OFT")
# LoRA's variants that choose adapters by the tokens, or by other adapters.
_UNSAFE_SETTINGS = ("alora_invocation_tokens", "arrow_config")

_Attributes = Mapping[str, Any]  # An adapter layer's own `vars`, which show each later change too.


def require_safe_kinds(model: Any) -> None:
    for name, config in getattr(model, "peft_config", {}).items():
        kind = getattr(config.peft_type, "value", config.peft_type)
        variants = [setting for setting in _UNSAFE_SETTINGS if getattr(config, setting, None)]
        if kind in _SAFE_KINDS and not variants:
            continue
        described = f"{kind} with {variants[0]}" if variants else kind
        raise UsageError(
            f"the adapter {name!r} is {described}, and only these are known to be safe to cache: "
            f"plain {', '.join(_SAFE_KINDS)}"
        )


def belongs_to_adapter(name: str, layers: Container[str]) -> bool:
    """Whether a dotted name lies in one of these adapter layers, and not in the layer that it wraps."""
    parts = name.split(".")
    for end in range(1, len(parts)):
        owner = ".".join(parts[:end])
        if owner in layers and parts[end] not in _WRAPPED:
            return True
    return False


def plain_name(name: str) -> str:
    """The dotted name that a tensor or a module has in the model without adapters."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPED)


def _active_adapters(layer: _Attributes) -> list[str]:
    if layer.get("_disable_adapters"):
        return []
    active = layer["_active_adapter"]
    return [active] if isinstance(active, str) else list(active)


def _switches_text(layer: _Attributes, switches: Sequence[str] = _SWITCHES) -> str:
    return repr([layer.get(name) for name in switches])


def _is_scaled_as_loaded(layer: _Attributes) -> bool:
    """Whether each LoRA's scaling is still the one that follows from its config, with or without rsLoRA."""
    if "lora_alpha" not in layer:
        return True
    for adapter, scaling in layer["scaling"].items():
        alpha = layer["lora_alpha"][adapter]
        rank = layer["r"][adapter]
        if scaling not in (alpha / rank, alpha / math.sqrt(rank)):
            return False
    return True


class AdapterLayers:
    """All adapter layers of one model. What `in_use`, `summary` and `by_layer` return goes into stored keys."""

    def __init__(self, modules: Mapping[str, Any]) -> None:
        self._layers: dict[str, _Attributes] = {
            name: vars(module) for name, module in modules.items() if "_active_adapter" in vars(module)
        }
        self.names = self._layers.keys()
        self._active: set[str] = set()
        self._getters = []
        for layer in self._layers.values():
            self._active.update(_active_adapters(layer))
            present = [name for name in _SWITCHES if name in layer]
            self._getters.append((itemgetter(*present), layer))

    def switches(self) -> list[object]:
        """Each layer's switches as they are now. This runs before every step, so the getters are made beforehand."""
        return [get(layer) for get, layer in self._getters]

    def uses(self, name: str) -> bool:
        """Whether this names a tensor of an active adapter."""
        return belongs_to_adapter(name, self.names) and not self._active.isdisjoint(name.split("."))

    def in_use(self) -> list[object]:
        """The layer, the name and the scaling of each adapter that is applied. Those merely loaded are left out."""
        applied: list[object] = []
        for layer_name, layer in self._layers.items():
            for adapter in _active_adapters(layer):
                if "scaling" not in layer:
                    applied.append((layer_name, adapter, None))
                elif adapter in layer["scaling"]:  # An active adapter need not target every layer.
                    applied.append((layer_name, adapter, layer["scaling"][adapter]))
        return applied

    def summary(self) -> list[str]:
        """The distinct settings of the switches, without saying which layer has which."""
        return sorted({_switches_text(layer) for layer in self._layers.values()})

    def by_layer(self) -> list[str] | None:
        """Each layer's switches, if somebody has set them one by one. Otherwise None, as `summary` then says all."""
        # The other layers wrap PEFT's `modules_to_save`, and have fewer switches.
        tuners = [layer for layer in self._layers.values() if "merged_adapters" in layer]
        choices = {_switches_text(layer, _CHOICE_SWITCHES) for layer in tuners}
        if len(choices) <= 1 and all(_is_scaled_as_loaded(layer) for layer in tuners):
            return None
        return [_switches_text(layer) for layer in self._layers.values()]
