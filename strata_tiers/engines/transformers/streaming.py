"""A transformers cache whose attention KV lives in the tiers, so that a context may be larger than VRAM."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from transformers import cache_utils

from ... import LiveSequence
from .codec import Codec
from .layers import LayerCodec, Tensors, by_token, with_length


class _Streamed(cache_utils.DynamicLayer):
    """Keeps no rows itself. Only the layer that is being computed has its whole KV on the device."""

    def attach(self, sequence: LiveSequence, codec: LayerCodec) -> None:
        self._sequence, self._names, self._length = sequence, (codec.key_name, codec.value_name), sequence.tokens
        self.keys = self.values = None
        self.is_initialized = True

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *arguments: Any, **keywords: Any) -> Any:
        new = (key_states, value_states)
        self._sequence.append(dict(zip(self._names, map(by_token, new), strict=True)))
        self._length += key_states.shape[2]
        whole = tuple(with_length(states, 2, self._length) for states in new)
        self._sequence.read(dict(zip(self._names, map(by_token, whole), strict=True)))
        return whole

    def get_seq_length(self) -> int:
        return self._length

    def crop(self, tokens_to_remove: int) -> None:
        self._length -= abs(tokens_to_remove)
        self._sequence.truncate(self._length)


class _StreamedCompressed(_Streamed, cache_utils.DynamicCompressedLayer):
    """The indexer reads all its rows at each step, so those stay with the model."""

    is_croppable = False


class _StreamedHybrid(_Streamed, cache_utils.LinearAttentionAndFullAttentionLayer):
    """Its recurrent half stays with the model."""

    is_croppable = False


_STREAMED = {
    cache_utils.DynamicLayer: _Streamed,
    cache_utils.DynamicCompressedLayer: _StreamedCompressed,
    cache_utils.LinearAttentionAndFullAttentionLayer: _StreamedHybrid,
}


class StreamingCache(cache_utils.Cache):
    """Made by `CachedModel.restore(..., stream=True)`. Recurrent and sliding layers are the stock ones."""

    def __init__(self, sequence: LiveSequence, codec: Codec, layers: Sequence[Any]) -> None:
        self._sequence, self._codec, self._stored_tokens = sequence, codec, sequence.tokens
        streamed = []
        for layer_codec, layer in zip(codec.layers, layers, strict=True):
            if layer_codec.has_rows:
                stock, layer = layer, _STREAMED[type(layer)]()
                for name, value in vars(stock).items():
                    setattr(layer, name, value)
                layer.attach(sequence, layer_codec)
                if sequence.tokens:
                    layer_codec.make_compressed_room(layer, sequence.tokens)
            streamed.append(layer)
        super().__init__(layers=streamed)
        if sequence.tokens:
            sequence.read(codec.unstreamed_rows(streamed, sequence.tokens))

    def _peaks(self, start: int, end: int) -> Tensors:
        """Each part's largest value in a range of tokens, which is NaN if any is."""
        peaks = {}
        for name, part in self._codec.layout.per_token.items():
            rows = slice(start // part.every, end // part.every)
            if rows.start < rows.stop:
                device = "cpu" if part.stage is None else torch.device("cuda", part.stage)
                out = torch.empty(
                    (rows.stop - rows.start, *part.shape), dtype=getattr(torch, part.dtype), device=device
                )
                self._sequence.read({name: out}, rows)
                peaks[name] = out.amax()
        return peaks

    def _catch_up(self, tokens: int) -> None:
        """Append the rows that the model keeps for itself, as a park needs every part."""
        parts, start = self._codec.layout.per_token, self._stored_tokens
        rows = self._codec.unstreamed_rows(self.layers, tokens)
        self._sequence.append(
            {name: own[start // parts[name].every : tokens // parts[name].every] for name, own in rows.items()}
        )
        self._stored_tokens = max(start, tokens)
