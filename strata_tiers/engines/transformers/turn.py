"""One turn of a conversation: restore, read on to the checkpoints, let the caller generate, and park."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from ...cache import Salt, TieredCache
from ...errors import UsageError
from ...results import Parked, Restored
from .arriving import hold_until_arrived
from .codec import ModelCodec
from .guard import Guard, Version
from .inputs import Inputs
from .layers import Tensors
from .steps import run_piece
from .streaming import StreamingCache
from .watch import Watch

log = logging.getLogger("strata_tiers")


class KnownModel(NamedTuple):
    """What is known of a model, for all its turns."""

    model: Any
    codec: ModelCodec
    guard: Guard
    own_keywords: set[str]  # Those that the model itself adds to a step.
    stable_length: int  # Past so many tokens, the model's RoPE makes a token's KV depend on what follows it.


def _first_with_nans(tensors: Tensors) -> str | None:
    """The name of the first tensor that has a NaN, which makes its largest value NaN too."""
    peaks = {}
    for name, tensor in tensors.items():  # All are launched before the first is awaited.
        if tensor.is_floating_point() and tensor.numel():
            peaks[name] = tensor.amax()
    for name, peak in peaks.items():
        if peak.isnan():
            return name
    return None


class Turn:
    """Pass `**turn.inputs` to `generate`, and its result to `turn.park`. `restored` says what was reused."""

    inputs: dict[str, Any]
    restored: Restored

    def __init__(
        self, engine: KnownModel, version: Version, cache: TieredCache, prompt: Inputs, salt: Salt, stream: bool
    ) -> None:
        self._engine = engine
        self._codec = engine.codec
        self._cache = cache
        self._prompt = prompt
        self._salt = salt
        # The title is found only when a park needs it, which may be after the first token.
        self._title: Callable[[], str | None] = lambda: None
        self._kv = self._open_stream() if stream else self._restore()  # The transformers cache that the model runs on.
        self._base: Restored | Parked = self.restored  # What the next park continues.
        self._finite_tokens = self.restored.tokens  # The rows before this token are known to have no NaN.
        self._checkpoints: list[int] = []  # Where `_prefill` has parked.
        self._watch = Watch(
            engine.model,
            engine.guard,
            version,
            prompt,
            self._kv,
            restored_tokens=self.restored.tokens,
            own_keywords=engine.own_keywords,
            stable_length=engine.stable_length,
        )

    def park(self, output: Any = None) -> Parked | None:
        """End the turn, and keep it. Without `generate`'s result, as after an interrupt, only the prompt is kept.

        Returns None if there was nothing right to keep.
        """
        with self:
            if output is None:
                return self._park_prompt()
            return self._park_output(output)

    def __enter__(self) -> Turn:
        return self

    def __exit__(self, *exception: object) -> None:
        self._watch.close()
        if isinstance(self._kv, StreamingCache):
            self._kv._sequence.close()

    # Before the caller generates.

    def _restore(self) -> Any:
        """Sets `restored`, and returns a stock cache that holds those tokens."""
        prompt = self._prompt
        layers = self._codec.blank_layers(prompt.length)
        rows = self._codec.rows(layers, prompt.length)
        state = self._codec.state(layers)
        self.restored = self._cache.restore(
            prompt.tokens, rows, state, media=prompt.media, salt=self._salt, by_layer=True
        )
        if not self.restored.tokens:
            return self._codec.as_cache(self._codec.fresh_layers())
        self._codec.trim(layers, self.restored.tokens)
        hold_until_arrived(self._codec, layers, self.restored)
        return self._codec.as_cache(layers)

    def _open_stream(self) -> StreamingCache:
        """Like `_restore`, but only the state is copied into the layers. The rows stay in a live sequence."""
        prompt = self._prompt
        layers = self._codec.blank_layers(tokens=0)
        sequence = self._cache.open(prompt.tokens, self._codec.state(layers), media=prompt.media, salt=self._salt)
        self.restored = sequence.restored
        if not self.restored.tokens:
            return StreamingCache(sequence, self._codec, self._codec.fresh_layers())
        self._codec.trim(layers, self.restored.tokens)
        return StreamingCache(sequence, self._codec, layers)

    def _prefill(self, stops: list[int], kept: int) -> None:
        """Read the prompt up to each of `stops` and park there, then set `inputs` for the rest of the prompt.

        The state at the stop `kept` is never thinned out.
        """
        prompt = self._prompt
        model = self._engine.model
        position = self.restored.tokens
        for stop in stops:
            keywords = prompt.keywords(position, stop)
            if model._supports_logits_to_keep():
                keywords["logits_to_keep"] = 1  # None are needed, but 0 would mean all.
            run_piece(model, prompt.ids[:, :stop], position, self._kv, keywords)
            if self._park(prompt.tokens[:stop], keep=stop == kept):
                self._checkpoints.append(stop)
            position = stop
        self.inputs = {"input_ids": prompt.ids, "cache": self._kv, **prompt.keywords(position, prompt.length)}
        if model.generation_config.cache_implementation:  # `generate` refuses that setting beside a given cache.
            self.inputs["cache_implementation"] = None

    # Parking.

    def _park_prompt(self) -> Parked | None:
        # Rows can be cut back to the prompt's end, but a state may have moved past it.
        has_state = bool(self._codec.layout.per_state)
        if self._watch.fault or has_state or len(self._watch.seen) < self._prompt.length:
            return None
        self._require_same_model()
        return self._park(self._prompt.tokens)

    def _park_output(self, output: Any) -> Parked | None:
        watch = self._watch
        if watch.fault:
            raise UsageError(f"this turn was stopped: {watch.fault}")
        sequences = getattr(output, "sequences", output)
        if not isinstance(sequences, torch.Tensor) or sequences.ndim != 2 or sequences.shape[0] != 1:
            raise UsageError("park takes the result of generate for one sequence")
        tokens = sequences[0].cpu().numpy()
        cached_tokens = int(self._kv.get_seq_length())
        seen = watch.seen[:cached_tokens]

        # Some models drop their cache at the stable length, so the watch may not have seen the turn pass it.
        has_outgrown = watch.has_outgrown or len(tokens) - 1 > self._engine.stable_length
        is_all_seen = len(seen) == cached_tokens and cached_tokens >= self._prompt.length
        # The last token was sampled but never run, so the cache may be one token short.
        ends_with_cache = len(tokens) - cached_tokens in (0, 1)
        has_right_length = has_outgrown or (is_all_seen and ends_with_cache)
        if not has_right_length or not np.array_equal(tokens[: len(seen)], seen):
            raise UsageError("this is not the result of generate(**turn.inputs) for this turn")

        self._require_same_model()
        if has_outgrown and self._codec.layout.per_state:  # The state has moved past the last token that may be kept.
            return None
        return self._park(tokens[: len(seen)])

    def _require_same_model(self) -> None:
        """Compares all of the weights. If the model has changed, this turn's checkpoints are dropped too."""
        try:
            self._engine.guard.require_same(self._watch.version, thorough=True)
        except UsageError:
            if self._checkpoints:  # Only a sample of the weights had been compared when these were parked.
                first = self._checkpoints[0]
                self._cache.drop(self._prompt.tokens[:first], media=self._prompt.media_before(first), salt=self._salt)
            raise

    def _park(self, tokens: Any, keep: bool = False) -> Parked | None:
        """Park the rows of `tokens` with the model's present state. Returns None if either has a NaN."""
        length = len(tokens)
        media = self._prompt.media_before(length)
        if isinstance(self._kv, StreamingCache):
            self._kv._catch_up(length)
        state = self._codec.state(self._kv.layers)
        if name := _first_with_nans(self._unchecked_rows(length) | (state or {})):
            log.warning("not parking %d tokens: the model computed NaNs in %s", length, name)
            return None
        self._finite_tokens = length

        if isinstance(self._kv, StreamingCache):
            return self._kv._sequence.park(tokens, state, media=media, keep=keep, title=self._title())
        rows = self._codec.rows(self._kv.layers, length)
        self._base = self._cache.park(
            tokens, rows, state, media=media, salt=self._salt, base=self._base, keep=keep, title=self._title()
        )
        return self._base

    def _unchecked_rows(self, end: int) -> Tensors:
        """The rows up to `end` that have not been searched for NaNs. Of streamed rows, only their largest values."""
        if isinstance(self._kv, StreamingCache):
            return self._kv._peaks(self._finite_tokens, end)
        return self._codec.cut(self._codec.rows(self._kv.layers, end), self._finite_tokens, end)
