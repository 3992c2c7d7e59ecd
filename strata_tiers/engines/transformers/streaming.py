"""A transformers cache whose attention KV lives in the tiers, so that a context may be larger than VRAM."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from transformers import cache_utils

from ... import LiveSequence
from .codec import ModelCodec
from .layers import LayerCodec, Tensors, by_token, with_length


class _Streamed(cache_utils.DynamicLayer):
    """A layer that keeps its rows in a live sequence. Only the layer being computed has all its KV on the device."""

    def attach(self, sequence: LiveSequence, codec: LayerCodec) -> None:
        self._sequence = sequence
        self._key_name = codec.key_name
        self._value_name = codec.value_name
        self._length = sequence.tokens
        self.keys = self.values = None
        self.is_initialized = True

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *arguments: Any, **keywords: Any) -> Any:
        """Append a step's rows, and return the keys and values of all tokens so far."""
        self._sequence.append({self._key_name: by_token(key_states), self._value_name: by_token(value_states)})
        self._length += key_states.shape[2]
        keys = with_length(key_states, self._length)
        values = with_length(value_states, self._length)
        self._sequence.read({self._key_name: by_token(keys), self._value_name: by_token(values)})
        return keys, values

    def get_seq_length(self) -> int:
        return self._length

    def crop(self, tokens_to_remove: int) -> None:
        self._length -= abs(tokens_to_remove)
        self._sequence.truncate(self._length)


class _StreamedCompressed(_Streamed, cache_utils.DynamicCompressedLayer):
    """Its compressed rows stay with the model, because the model's indexer reads them all at each step."""

    is_croppable = False


class _StreamedHybrid(_Streamed, cache_utils.LinearAttentionAndFullAttentionLayer):
    """Its recurrent half stays with the model."""

    is_croppable = False


_STREAMED = {
    cache_utils.DynamicLayer: _Streamed,
    cache_utils.DynamicCompressedLayer: _StreamedCompressed,
    cache_utils.LinearAttentionAndFullAttentionLayer: _StreamedHybrid,
}


def _streamed_like(stock: Any, sequence: LiveSequence, codec: LayerCodec) -> Any:
    """The streamed layer that takes the place of a stock one, and takes over its state."""
    layer = _STREAMED[type(stock)]()
    for name, value in vars(stock).items():
        setattr(layer, name, value)
    layer.attach(sequence, codec)
    if sequence.tokens:
        codec.make_compressed_room(layer, sequence.tokens)
    return layer


class StreamingCache(cache_utils.Cache):
    """Made by `CachedModel.restore(..., stream=True)`. Recurrent and sliding layers are the stock ones."""

    def __init__(self, sequence: LiveSequence, codec: ModelCodec, layers: Sequence[Any]) -> None:
        self._sequence = sequence
        self._codec = codec
        self._stored_tokens = sequence.tokens  # How far the sequence has the rows that stay with the model.
        own_layers = [
            _streamed_like(layer, sequence, layer_codec) if layer_codec.has_rows else layer
            for layer_codec, layer in zip(codec.layers, layers, strict=True)
        ]
        super().__init__(layers=own_layers)
        if sequence.tokens:
            sequence.read(codec.unstreamed_rows(own_layers, sequence.tokens))

    def _peaks(self, start: int, end: int) -> Tensors:
        """Each part's largest value in a range of tokens, which is NaN if any value is.

        The parts are read one at a time, because they need not all fit on the device.
        """
        peaks = {}
        for name, part in self._codec.layout.per_token.items():
            first_row = start // part.every
            end_row = end // part.every
            if first_row >= end_row:
                continue
            device = "cpu" if part.stage is None else torch.device("cuda", part.stage)
            rows = torch.empty((end_row - first_row, *part.shape), dtype=getattr(torch, part.dtype), device=device)
            self._sequence.read({name: rows}, slice(first_row, end_row))
            peaks[name] = rows.amax()
        return peaks

    def _catch_up(self, tokens: int) -> None:
        """Append the new rows of the parts that stay with the model, because a park needs every part."""
        rows = self._codec.unstreamed_rows(self.layers, tokens)
        self._sequence.append(self._codec.cut(rows, self._stored_tokens, tokens))
        self._stored_tokens = max(self._stored_tokens, tokens)
