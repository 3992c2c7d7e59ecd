"""transformers' cache layers as parts of a layout.

Leaving out one attribute of a layer gives wrong logits and no error. So a layer is accepted only if its exact class
and every one of its attributes is known here.
"""

from __future__ import annotations

import copy
from typing import Any

import torch
from transformers import cache_utils

from ...errors import UsageError
from ...layout import Part

Tensors = dict[str, torch.Tensor]

_ATTENTION = {"keys", "values", "is_initialized", "device", "dtype"}
_SLIDING = _ATTENTION | {"sliding_window", "cumulative_length", "_sliding_window_tensor", "record_past"}
_COMPRESSED = _ATTENTION | {"compressed_states", "compression_tails", "compression_history", "record_past"}
_LINEAR = {
    "number_of_states", "conv_states", "recurrent_states", "is_conv_states_initialized", "has_previous_state",
    "is_recurrent_states_initialized", "conv_kernel_size", "cumulative_length_linear", "device", "dtype", "record_past",
}  # fmt: skip
_KNOWN = {
    cache_utils.DummyLayer: _ATTENTION,
    cache_utils.DynamicLayer: _ATTENTION,
    cache_utils.DynamicSlidingWindowLayer: _SLIDING,
    cache_utils.DynamicCompressedLayer: _COMPRESSED,
    cache_utils.LinearAttentionLayer: _LINEAR,
    cache_utils.LinearAttentionAndFullAttentionLayer: _LINEAR | _ATTENTION,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer: _LINEAR | _SLIDING,
}


def by_token(states: torch.Tensor) -> torch.Tensor:
    """(1, heads, tokens, width) seen as (tokens, heads, width)."""
    if states.shape[0] != 1:
        raise UsageError(f"the cache keeps one sequence at a time, not a batch of {states.shape[0]}: no beams either")
    return states[0].transpose(0, 1)


def with_length(like: torch.Tensor, axis: int, length: int) -> torch.Tensor:
    return like.new_empty((*like.shape[:axis], length, *like.shape[axis + 1 :]))


class LayerCodec:
    """Made from a layer that has seen a few tokens, and so shows its shapes and flags."""

    def __init__(self, index: int, probed: Any, group_sizes: dict[str, int]) -> None:
        name = type(probed).__name__
        if type(probed) not in _KNOWN:
            raise UsageError(f"layer {index} has the cache class {name}, which strata_tiers does not support")
        if unknown := sorted(vars(probed).keys() - _KNOWN[type(probed)]):
            raise UsageError(f"the cache class {name} has attributes that strata_tiers does not know: {unknown}")
        self._prefix, self._probed, self._group_sizes = f"{index}.", probed, group_sizes
        has_keys = getattr(probed, "keys", None) is not None
        self._slides = has_keys and probed.is_sliding
        self.window: int = probed.sliding_window if self._slides else 0
        self.has_rows = has_keys and not probed.is_sliding
        self.key_name, self.value_name = self._prefix + "keys", self._prefix + "values"

    def row_parts(self) -> dict[str, Part]:
        rates = {f"{self._prefix}compressed.{name}": size for name, size in self._group_sizes.items()}
        return {
            name: Part(tuple(rows.shape[1:]), rows.dtype, every=rates.get(name, 1), stage=rows.device.index)
            for name, rows in self.rows(self._probed).items()
        }

    def state_parts(self) -> dict[str, Part]:
        return {name: Part(tuple(array.shape), array.dtype) for name, array in self.state(self._probed).items()}

    def rows(self, layer: Any) -> Tensors:
        own = {self.key_name: by_token(layer.keys), self.value_name: by_token(layer.values)} if self.has_rows else {}
        return own | self.compressed_rows(layer)

    def compressed_rows(self, layer: Any) -> Tensors:
        found = getattr(layer, "compressed_states", {})
        return {f"{self._prefix}compressed.{name}": states[0] for name, states in found.items()}

    def state(self, layer: Any) -> Tensors:
        """The layer's own tensors, so that filling them fills the layer; but a window that is not full is padded."""
        state = {f"tail.{name}": tail for name, tail in getattr(layer, "compression_tails", {}).items()}
        if self._slides:
            room = layer.sliding_window - 1
            for name in ("keys", "values"):
                window = getattr(layer, name)[:, :, -room:]
                short = room - window.shape[2]
                state[f"window.{name}"] = torch.nn.functional.pad(window, (0, 0, 0, short)) if short else window
        if isinstance(layer, cache_utils.LinearAttentionLayer):
            for kind, tensors in (("conv", layer.conv_states), ("recurrent", layer.recurrent_states)):
                state |= {f"{kind}.{number}": tensor for number, tensor in tensors.items() if tensor is not None}
            state["length"] = layer.cumulative_length_linear
        return {self._prefix + name: tensor for name, tensor in state.items()}

    def blank(self, tokens: int) -> Any:
        """A layer with the flags of one in use, and room for `tokens`."""
        layer = copy.deepcopy(self._probed)
        if self.has_rows or self._slides:
            room = layer.sliding_window - 1 if self._slides else tokens
            layer.keys, layer.values = with_length(layer.keys, 2, room), with_length(layer.values, 2, room)
        self.make_compressed_room(layer, tokens)
        return layer

    def make_compressed_room(self, layer: Any, tokens: int) -> None:
        for name, size in self._group_sizes.items():
            layer.compressed_states[name] = with_length(layer.compressed_states[name], 1, tokens // size)

    def trim(self, layer: Any, tokens: int) -> None:
        """Cut a filled blank to the tokens that were restored."""
        if self.has_rows or self._slides:
            layer.keys, layer.values = layer.keys[:, :, :tokens], layer.values[:, :, :tokens]
        if self._slides:
            layer.cumulative_length = tokens
        for name, size in self._group_sizes.items():
            layer.compressed_states[name] = layer.compressed_states[name][:, : tokens // size]
