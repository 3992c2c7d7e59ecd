"""A model's whole cache as a layout, learnt by running the model on a few tokens."""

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
_LARGEST_HEAP_BLOCK_BYTES = 31 << 20
_CACHE_ATTRIBUTES = {"layers", "layer_class_to_replicate", "offloading"}
# A layout needs some row per token, and a purely recurrent model has none.
_FILLER, _FILLER_BYTES = "filler", 256


def check_model(model: Any) -> None:
    name = type(model).__name__
    if not isinstance(model, torch.nn.Module) or not hasattr(model, "generate"):
        raise UsageError(f"model must be a transformers model that generates, not a {name}")
    if model.config.is_encoder_decoder:
        raise UsageError(f"{name} uses the cache class EncoderDecoderCache, which strata_tiers does not support")
    if (kind := model.generation_config.cache_implementation) not in (None, "dynamic", "hybrid"):
        raise UsageError(f"cache_implementation={kind!r} asks for another cache class than DynamicCache")


class Codec:
    def __init__(self, model: Any) -> None:
        self._config = model.config
        cache = DynamicCache(config=model.config)
        group_sizes: defaultdict[int, dict[str, int]] = defaultdict(dict)
        update = cache.update_compressed_states

        def note_group_size(*arguments: Any, **keywords: Any) -> Any:
            bound = inspect.signature(update).bind(*arguments, **keywords)
            bound.apply_defaults()
            group_sizes[bound.arguments["layer_idx"]][bound.arguments["name"]] = bound.arguments["group_size"]
            return update(*arguments, **keywords)

        cache.update_compressed_states = note_group_size
        ids = torch.ones((1, _PROBE_TOKENS), dtype=torch.long, device=model.device)
        try:
            with torch.no_grad():
                returned: Any = getattr(model(input_ids=ids, cache=cache, use_cache=True), "cache", None)
        except ValueError as error:
            raise UsageError(f"{type(model).__name__} does not take the cache class DynamicCache: {error}") from error
        del cache.update_compressed_states
        if returned is not cache or vars(cache).keys() - _CACHE_ATTRIBUTES or cache.get_seq_length() != _PROBE_TOKENS:
            raise UsageError(
                f"{type(model).__name__} keeps its state in a {type(returned).__name__} that strata_tiers does not "
                "fully understand"
            )
        self.layers = [LayerCodec(index, layer, group_sizes[index]) for index, layer in enumerate(cache.layers)]
        rows = {name: part for codec in self.layers for name, part in codec.row_parts().items()}
        state = {name: part for codec in self.layers for name, part in codec.state_parts().items()}
        self.layout = Layout(rows or {_FILLER: Part((_FILLER_BYTES,), "uint8")}, state)

    def fresh_layers(self) -> list[Any]:
        return list(DynamicCache(config=self._config).layers)

    def blank_layers(self, tokens: int) -> list[Any]:
        # The next step replaces each tensor by a longer one. Once glibc has seen a large block freed, it keeps such
        # blocks in its heap, and that step reuses their pages: faulting in new ones takes longer than the step.
        torch.empty(_LARGEST_HEAP_BLOCK_BYTES, dtype=torch.uint8, device="cpu")
        return [codec.blank(tokens) for codec in self.layers]

    def trim(self, layers: Sequence[Any], tokens: int) -> None:
        for codec, layer in zip(self.layers, layers, strict=True):
            codec.trim(layer, tokens)

    def as_cache(self, layers: list[Any]) -> Any:
        cache = DynamicCache(config=self._config)
        cache.layers = layers
        return cache

    def _collect(self, layers: Sequence[Any], take: Callable[[LayerCodec, Any], Tensors]) -> Tensors:
        pairs = zip(self.layers, layers, strict=True)
        return {name: tensor for codec, layer in pairs for name, tensor in take(codec, layer).items()}

    def _filler(self, tokens: int) -> Tensors:
        needed = _FILLER in self.layout.per_token
        return {_FILLER: torch.zeros((tokens, _FILLER_BYTES), dtype=torch.uint8)} if needed else {}

    def rows(self, layers: Sequence[Any], tokens: int) -> Tensors:
        return self._collect(layers, LayerCodec.rows) | self._filler(tokens)

    def unstreamed_rows(self, layers: Sequence[Any], tokens: int) -> Tensors:
        return self._collect(layers, LayerCodec.compressed_rows) | self._filler(tokens)

    def state(self, layers: Sequence[Any]) -> Tensors | None:
        return self._collect(layers, LayerCodec.state) or None
