"""Translates between one layer of a transformers cache and the parts of a `Layout`.

Full attention gives rows, of which any prefix can be restored. A sliding window or a recurrent layer gives a state.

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

Tensors = dict[str, torch.Tensor]  # By the name of a part, or of one of the model's inputs.

_TOKEN_AXIS = 2  # Of keys and values, which are (batch, heads, tokens, width).
_COMPRESSED_ROW_AXIS = 1

# The attributes that each kind of layer may have.
_ATTENTION = {"keys", "values", "is_initialized", "device", "dtype"}
_SLIDING = _ATTENTION | {"sliding_window", "cumulative_length", "_sliding_window_tensor", "record_past"}
_COMPRESSED = _ATTENTION | {"compressed_states", "compression_tails", "compression_history", "record_past"}
_LINEAR = {
    "number_of_states",
    "conv_states",
    "recurrent_states",
    "is_conv_states_initialized",
    "has_previous_state",
    "is_recurrent_states_initialized",
    "conv_kernel_size",
    "cumulative_length_linear",
    "device",
    "dtype",
    "record_past",
}
_KNOWN_ATTRIBUTES = {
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


def with_length(like: torch.Tensor, length: int, axis: int = _TOKEN_AXIS) -> torch.Tensor:
    """An uninitialised tensor that differs from `like` only in the length of one axis."""
    shape = list(like.shape)
    shape[axis] = length
    return like.new_empty(shape)


def _window_room(layer: Any) -> int:
    """The tokens that a sliding layer keeps between steps. The last token of a window is the step's own."""
    return layer.sliding_window - 1


def _padded_window(states: torch.Tensor, room: int) -> torch.Tensor:
    """A state has one size, so a window that is not full yet is copied, with zeros after its tokens."""
    window = states[:, :, -room:]
    missing = room - window.shape[_TOKEN_AXIS]
    if missing:
        return torch.nn.functional.pad(window, (0, 0, 0, missing))
    return window


class LayerCodec:
    """Knows one layer of a model. Its methods take that layer of any of the model's caches."""

    def __init__(self, index: int, probed: Any, group_sizes: dict[str, int]) -> None:
        """`probed` is the layer after a few tokens, so it shows its shapes and flags.

        `group_sizes` has, for each kind of compressed row in the layer, the number of tokens that make one row.
        """
        name = type(probed).__name__
        if type(probed) not in _KNOWN_ATTRIBUTES:
            raise UsageError(f"layer {index} has the cache class {name}, which strata_tiers does not support")
        if unknown := sorted(vars(probed).keys() - _KNOWN_ATTRIBUTES[type(probed)]):
            raise UsageError(f"the cache class {name} has attributes that strata_tiers does not know: {unknown}")
        self._prefix = f"{index}."
        self._probed = probed
        self._group_sizes = group_sizes
        has_keys = getattr(probed, "keys", None) is not None
        self._slides = has_keys and probed.is_sliding
        self.window: int = probed.sliding_window if self._slides else 0
        self.has_rows = has_keys and not probed.is_sliding
        self.key_name = self._prefix + "keys"
        self.value_name = self._prefix + "values"

    def row_parts(self) -> dict[str, Part]:
        rates = {f"{self._prefix}compressed.{name}": size for name, size in self._group_sizes.items()}
        parts = {}
        for name, rows in self.rows(self._probed).items():
            parts[name] = Part(tuple(rows.shape[1:]), rows.dtype, every=rates.get(name, 1), stage=rows.device.index)
        return parts

    def state_parts(self) -> dict[str, Part]:
        return {name: Part(tuple(array.shape), array.dtype) for name, array in self.state(self._probed).items()}

    def rows(self, layer: Any) -> Tensors:
        """Views of the layer's rows, so that filling them fills the layer."""
        rows = {}
        if self.has_rows:
            rows[self.key_name] = by_token(layer.keys)
            rows[self.value_name] = by_token(layer.values)
        return rows | self.compressed_rows(layer)

    def compressed_rows(self, layer: Any) -> Tensors:
        found = getattr(layer, "compressed_states", {})
        return {f"{self._prefix}compressed.{name}": states[0] for name, states in found.items()}

    def state(self, layer: Any) -> Tensors:
        """The layer's own tensors, so that filling them fills the layer. Only a window that is not full is a copy."""
        state = {f"tail.{name}": tail for name, tail in getattr(layer, "compression_tails", {}).items()}
        if self._slides:
            room = _window_room(layer)
            state["window.keys"] = _padded_window(layer.keys, room)
            state["window.values"] = _padded_window(layer.values, room)
        if isinstance(layer, cache_utils.LinearAttentionLayer):
            for kind, tensors in (("conv", layer.conv_states), ("recurrent", layer.recurrent_states)):
                for number, tensor in tensors.items():
                    if tensor is not None:
                        state[f"{kind}.{number}"] = tensor
            state["length"] = layer.cumulative_length_linear
        return {self._prefix + name: tensor for name, tensor in state.items()}

    def blank(self, tokens: int) -> Any:
        """A layer with uninitialised room for `tokens`. Its flags say that it is in use, as they must once filled."""
        layer = copy.deepcopy(self._probed)
        if self.has_rows or self._slides:
            room = _window_room(layer) if self._slides else tokens
            layer.keys = with_length(layer.keys, room)
            layer.values = with_length(layer.values, room)
        self.make_compressed_room(layer, tokens)
        return layer

    def make_compressed_room(self, layer: Any, tokens: int) -> None:
        for name, size in self._group_sizes.items():
            rows = layer.compressed_states[name]
            layer.compressed_states[name] = with_length(rows, tokens // size, _COMPRESSED_ROW_AXIS)

    def trim(self, layer: Any, tokens: int) -> None:
        """Cut a blank layer to the tokens that were restored into it."""
        if self.has_rows or self._slides:
            layer.keys = layer.keys[:, :, :tokens]
            layer.values = layer.values[:, :, :tokens]
        if self._slides:
            layer.cumulative_length = tokens
        for name, size in self._group_sizes.items():
            layer.compressed_states[name] = layer.compressed_states[name][:, : tokens // size]
