"""Translates between a transformers `DynamicCache` and the arrays of a `Layout`.

The layout is learnt by running the model on a few tokens, and looking at what its cache then holds.
"""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers import DynamicCache

from ...errors import UsageError
from ...layout import Layout, Part
from .layers import LayerCodec, Tensors

_PROBE_TOKENS = 9
_LARGEST_HEAP_BLOCK_BYTES = 31 << 20  # glibc never serves 32 MiB or more from its heap.
_CACHE_ATTRIBUTES = {"layers", "layer_class_to_replicate", "offloading"}
# A layout needs some part with a row per token. A purely recurrent model has none, so it gets this part, of zeros.
_FILLER = "filler"
_FILLER_BYTES = 256


def check_model(model: Any) -> None:
    name = type(model).__name__
    if not isinstance(model, torch.nn.Module) or not hasattr(model, "generate"):
        raise UsageError(f"model must be a transformers model that generates, not a {name}")
    if model.config.is_encoder_decoder:
        raise UsageError(f"{name} uses the cache class EncoderDecoderCache, which strata_tiers does not support")
    kind = model.generation_config.cache_implementation
    if kind not in (None, "dynamic", "hybrid"):
        raise UsageError(f"cache_implementation={kind!r} asks for another cache class than DynamicCache")


def _probe_layers(model: Any) -> list[LayerCodec]:
    """Run the model on a few tokens, and make a codec of each layer of its cache."""
    cache = DynamicCache(config=model.config)
    # A compressed layer does not keep how many tokens make one of its rows. The model says so only as it updates it.
    group_sizes: defaultdict[int, dict[str, int]] = defaultdict(dict)
    update = cache.update_compressed_states

    def note_group_size(*arguments: Any, **keywords: Any) -> Any:
        call = inspect.signature(update).bind(*arguments, **keywords)
        call.apply_defaults()
        sizes_of_layer = group_sizes[call.arguments["layer_idx"]]
        sizes_of_layer[call.arguments["name"]] = call.arguments["group_size"]
        return update(*arguments, **keywords)

    cache.update_compressed_states = note_group_size
    ids = torch.ones((1, _PROBE_TOKENS), dtype=torch.long, device=model.device)
    try:
        with torch.no_grad():
            output = model(input_ids=ids, cache=cache, use_cache=True)
    except ValueError as error:
        raise UsageError(f"{type(model).__name__} does not take the cache class DynamicCache: {error}") from error
    del cache.update_compressed_states

    returned: Any = getattr(output, "cache", None)
    unknown_attributes = vars(cache).keys() - _CACHE_ATTRIBUTES
    if returned is not cache or unknown_attributes or cache.get_seq_length() != _PROBE_TOKENS:
        raise UsageError(
            f"{type(model).__name__} keeps its state in a {type(returned).__name__} that strata_tiers does not "
            "fully understand"
        )
    return [LayerCodec(index, layer, group_sizes[index]) for index, layer in enumerate(cache.layers)]


class ModelCodec:
    """One model's `LayerCodec`s together. Wherever a method takes `layers`, they are those of a `DynamicCache`."""

    def __init__(self, model: Any) -> None:
        self._config = model.config
        self.layers = _probe_layers(model)
        per_token: dict[str, Part] = {}
        per_state: dict[str, Part] = {}
        for codec in self.layers:
            per_token.update(codec.row_parts())
            per_state.update(codec.state_parts())
        if not per_token:
            per_token[_FILLER] = Part((_FILLER_BYTES,), "uint8")
        self.layout = Layout(per_token, per_state)

    def fresh_layers(self) -> list[Any]:
        """Layers that have seen no token."""
        return list(DynamicCache(config=self._config).layers)

    def blank_layers(self, tokens: int) -> list[Any]:
        """Layers with room for `tokens`, for a restore to fill. `trim` them afterwards."""
        # This allocation is freed at once, and is only for speed. Once glibc has seen a large block freed, it keeps
        # such blocks in its heap. The next step replaces each of the layers' tensors by a longer one, and can then
        # reuse their pages: faulting in new pages takes longer than the step itself.
        torch.empty(_LARGEST_HEAP_BLOCK_BYTES, dtype=torch.uint8, device="cpu")
        return [codec.blank(tokens) for codec in self.layers]

    def trim(self, layers: Sequence[Any], tokens: int) -> None:
        for codec, layer in zip(self.layers, layers, strict=True):
            codec.trim(layer, tokens)

    def as_cache(self, layers: list[Any]) -> Any:
        cache = DynamicCache(config=self._config)
        cache.layers = layers
        return cache

    def rows(self, layers: Sequence[Any], tokens: int) -> Tensors:
        """Views of all the layers' rows, by the name of their part. `tokens` only sizes the filler."""
        return self._collect(layers, LayerCodec.rows) | self._filler(tokens)

    def unstreamed_rows(self, layers: Sequence[Any], tokens: int) -> Tensors:
        """Like `rows`, but only the parts that stay with the model while its attention KV is streamed."""
        return self._collect(layers, LayerCodec.compressed_rows) | self._filler(tokens)

    def state(self, layers: Sequence[Any]) -> Tensors | None:
        """The layers' state by the name of its parts, or None if the model has no state."""
        return self._collect(layers, LayerCodec.state) or None

    def cut(self, rows: Tensors, start: int, end: int) -> Tensors:
        """The rows of the tokens from `start` to `end`. A compressed part has fewer rows than there are tokens."""
        parts = self.layout.per_token
        return {name: tensor[start // parts[name].every : end // parts[name].every] for name, tensor in rows.items()}

    def _collect(self, layers: Sequence[Any], take: Callable[[LayerCodec, Any], Tensors]) -> Tensors:
        tensors: Tensors = {}
        for codec, layer in zip(self.layers, layers, strict=True):
            tensors |= take(codec, layer)
        return tensors

    def _filler(self, tokens: int) -> Tensors:
        if _FILLER not in self.layout.per_token:
            return {}
        return {_FILLER: torch.zeros((tokens, _FILLER_BYTES), dtype=torch.uint8)}
