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
from .codec import Codec
from .guard import Guard, Version
from .inputs import Inputs
from .layers import Tensors
from .steps import run_piece
from .streaming import StreamingCache
from .watch import Watch

log = logging.getLogger("strata_tiers")


class Engine(NamedTuple):
    """What is known of a model, for all its turns."""

    model: Any
    codec: Codec
    guard: Guard
    own_keywords: set[str]
    stable_length: int


def _first_with_nans(tensors: Tensors) -> str | None:
    peaks = {name: each.amax() for name, each in tensors.items() if each.is_floating_point() and each.numel()}
    return next((name for name, peak in peaks.items() if peak.isnan()), None)


class Turn:
    """Pass `**turn.inputs` to `generate`, and its result to `turn.park`. `restored` says what was reused."""

    inputs: dict[str, Any]
    restored: Restored

    def __init__(
        self, engine: Engine, version: Version, cache: TieredCache, prompt: Inputs, salt: Salt, stream: bool
    ) -> None:
        self._engine, self._cache, self._codec, self._prompt, self._salt = engine, cache, engine.codec, prompt, salt
        self._close: Callable[[], None] = lambda: None
        self._title: Callable[[], str | None] = lambda: None  # Finding it may wait until after the first token.
        codec, room = self._codec, 0 if stream else prompt.length
        layers = codec.blank_layers(room)
        if stream:
            sequence = cache.open(prompt.tokens, codec.state(layers), media=prompt.media, salt=salt)
            self.restored, self._close = sequence.restored, sequence.close
        else:
            rows, state = codec.rows(layers, room), codec.state(layers)
            self.restored = cache.restore(prompt.tokens, rows, state, media=prompt.media, salt=salt, by_layer=True)
        codec.trim(layers, self.restored.tokens)
        if self.restored.tokens and not stream:
            hold_until_arrived(codec, layers, self.restored)
        layers = layers if self.restored.tokens else codec.fresh_layers()
        self._kv = StreamingCache(sequence, codec, layers) if stream else codec.as_cache(layers)
        self._base: Restored | Parked = self.restored
        self._finite_tokens = self.restored.tokens  # The rows before this are known to have no NaN.
        self._checkpoints: list[int] = []
        self._watch = Watch(
            engine.model, engine.guard, version, prompt, self._kv, self.restored.tokens, engine.own_keywords,
            engine.stable_length,
        )  # fmt: skip

    def _prefill(self, stops: list[int], kept: int) -> None:
        prompt, model, position = self._prompt, self._engine.model, self.restored.tokens
        last_only = {"logits_to_keep": 1} if stops and model._supports_logits_to_keep() else {}
        for stop in stops:
            run_piece(model, prompt.ids[:, :stop], position, self._kv, prompt.keywords(position, stop) | last_only)
            if self._park(prompt.tokens[:stop], keep=stop == kept):
                self._checkpoints.append(stop)
            position = stop
        self.inputs = {"input_ids": prompt.ids, "cache": self._kv, **prompt.keywords(position, prompt.length)}
        if model.generation_config.cache_implementation:
            self.inputs["cache_implementation"] = None

    def _new_rows(self, tokens: int) -> Tensors:
        if isinstance(self._kv, StreamingCache):
            return self._kv._peaks(self._finite_tokens, tokens)
        parts, rows = self._codec.layout.per_token, self._codec.rows(self._kv.layers, tokens)
        return {
            name: own[self._finite_tokens // parts[name].every : tokens // parts[name].every]
            for name, own in rows.items()
        }

    def _park(self, tokens: Any, keep: bool = False) -> Parked | None:
        codec, layers, media = self._codec, self._kv.layers, self._prompt.media_before(len(tokens))
        if isinstance(self._kv, StreamingCache):
            self._kv._catch_up(len(tokens))
        state = codec.state(layers)
        if name := _first_with_nans(self._new_rows(len(tokens)) | (state or {})):
            log.warning("not parking %d tokens: the model computed NaNs in %s", len(tokens), name)
            return None
        self._finite_tokens = len(tokens)
        if isinstance(self._kv, StreamingCache):
            return self._kv._sequence.park(tokens, state, media=media, keep=keep, title=self._title())
        rows = codec.rows(layers, len(tokens))
        self._base = self._cache.park(
            tokens, rows, state, media=media, salt=self._salt, base=self._base, keep=keep, title=self._title()
        )
        return self._base

    def _require_same_model(self) -> None:
        try:
            self._engine.guard.require_same(self._watch.version, thorough=True)
        except UsageError:
            if self._checkpoints:  # Only a sample of the weights had been compared when these were parked.
                first = self._checkpoints[0]
                self._cache.drop(self._prompt.tokens[:first], media=self._prompt.media_before(first), salt=self._salt)
            raise

    def park(self, output: Any = None) -> Parked | None:
        """End the turn, and keep it. Without `generate`'s result, as after an interrupt, only the prompt is kept.

        Returns None if there was nothing right to keep.
        """
        prompt, watch, has_state = self._prompt, self._watch, bool(self._codec.layout.per_state)
        with self:
            if output is None:
                if watch.fault or has_state or len(watch.seen) < prompt.length:
                    return None
                self._require_same_model()
                return self._park(prompt.tokens)
            if watch.fault:
                raise UsageError(f"this turn was stopped: {watch.fault}")
            sequences = getattr(output, "sequences", output)
            if not isinstance(sequences, torch.Tensor) or sequences.ndim != 2 or sequences.shape[0] != 1:
                raise UsageError("park takes the result of generate for one sequence")
            tokens, length = sequences[0].cpu().numpy(), int(self._kv.get_seq_length())
            seen = watch.seen[:length]
            # Some models drop their cache at that length, so the watch may not have seen it pass.
            has_outgrown = watch.has_outgrown or len(tokens) - 1 > self._engine.stable_length
            # The last token was sampled but never run, so the cache is one short.
            is_whole = has_outgrown or (len(seen) == length >= prompt.length and 0 <= len(tokens) - length <= 1)
            if not is_whole or not np.array_equal(tokens[: len(seen)], seen):
                raise UsageError("this is not the result of generate(**turn.inputs) for this turn")
            self._require_same_model()
            return None if has_outgrown and has_state else self._park(tokens[: len(seen)])

    def __enter__(self) -> Turn:
        return self

    def __exit__(self, *exception: object) -> None:
        self._watch.close()
        self._close()
