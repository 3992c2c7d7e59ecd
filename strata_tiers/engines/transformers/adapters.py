"""PEFT adapters, read from the layers that they wrap. Imports no peft."""

from __future__ import annotations

import math
from collections.abc import Container, Mapping
from operator import itemgetter
from typing import Any

from ...errors import UsageError

SWITCHES = ("_active_adapter", "_disable_adapters", "merged_adapters", "scaling")
_WRAPPED = ("base_layer", "original_module")
# Each of these changes a layer by a fixed function of one token's own activations.
_SAFE_KINDS = ("LORA", "IA3", "LOHA", "LOKR", "OFT")
# LoRA's variants that choose adapters by the tokens, or by other adapters.
_UNSAFE_SETTINGS = ("alora_invocation_tokens", "arrow_config")


def require_safe_kinds(model: Any) -> None:
    for name, config in getattr(model, "peft_config", {}).items():
        kind = getattr(config.peft_type, "value", config.peft_type)
        variant = next((each for each in _UNSAFE_SETTINGS if getattr(config, each, None)), None)
        if kind not in _SAFE_KINDS or variant:
            raise UsageError(
                f"the adapter {name!r} is {kind}{f' with {variant}' if variant else ''}, and only these are known to "
                f"be safe to cache: plain {', '.join(_SAFE_KINDS)}"
            )


def belongs_to_adapter(name: str, layers: Container[str]) -> bool:
    """Whether a dotted name lies in one of these adapter layers, and not in the layer that it wraps."""
    parts = name.split(".")
    return any(".".join(parts[:end]) in layers and parts[end] not in _WRAPPED for end in range(1, len(parts)))


def plain_name(name: str) -> str:
    """The name that it has in the model without adapters."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPED)


def _active(layer: Mapping[str, Any]) -> list[str]:
    active = layer["_active_adapter"]
    return [] if layer.get("_disable_adapters") else [active] if isinstance(active, str) else list(active)


class AdapterLayers:
    def __init__(self, modules: Mapping[str, Any]) -> None:
        self._layers = {name: vars(module) for name, module in modules.items() if "_active_adapter" in vars(module)}
        self.names = self._layers.keys()
        self._getters = [
            (itemgetter(*(name for name in SWITCHES if name in layer)), layer) for layer in self._layers.values()
        ]
        self._active = {name for layer in self._layers.values() for name in _active(layer)}

    def switches(self) -> list[object]:
        return [get(layer) for get, layer in self._getters]

    def uses(self, name: str) -> bool:
        """Whether this names a tensor of an active adapter."""
        return belongs_to_adapter(name, self.names) and not self._active.isdisjoint(name.split("."))

    def in_use(self) -> list[object]:
        """What each layer applies. Adapters that are merely loaded do not show."""
        return [
            (prefix, name, layer.get("scaling", {}).get(name))
            for prefix, layer in self._layers.items()
            for name in _active(layer)
            if name in layer.get("scaling", [name])
        ]

    def summary(self) -> list[str]:
        """The different settings that the layers have, in no order. Part of the identity."""
        return sorted({repr([layer.get(name) for name in SWITCHES]) for layer in self._layers.values()})

    def by_layer(self) -> list[object] | None:
        """The layers' own settings, if somebody has set them one by one: `summary` does not say which has which."""
        layers = self._layers.values()
        tuners = [layer for layer in layers if "merged_adapters" in layer]
        alike = len({repr([layer.get(name) for name in SWITCHES[:3]]) for layer in tuners}) <= 1
        scalings = [
            (scaling, layer["lora_alpha"][name], layer["r"][name])
            for layer in tuners
            if "lora_alpha" in layer
            for name, scaling in layer["scaling"].items()
        ]
        as_loaded = all(scaling in (alpha / rank, alpha / math.sqrt(rank)) for scaling, alpha, rank in scalings)
        return None if alike and as_loaded else [repr([layer.get(name) for name in SWITCHES]) for layer in layers]
