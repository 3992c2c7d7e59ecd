"""Reuse and persistence around your own `generate()`. Needs the `hf` extra. See docs/transformers.md."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from ...cache import Salt, TieredCache
from ...config import Config
from ...errors import UsageError
from ...identity import Identity
from ...results import Closed, Parked, Restored
from ...transfer.machine import Machine
from .codec import Codec
from .inputs import Inputs
from .streaming import StreamingCache
from .weights import change_mark, model_identity

__all__ = ["CachedModel", "StreamingCache", "Turn"]

_LONGEST_GENERATION_PROMPT = 32


def _generation_opener(tokenizer: Any) -> int | None:
    """The token with which the chat template begins its generation prompt."""
    if not getattr(tokenizer, "chat_template", None):
        return None
    text = getattr(tokenizer, "tokenizer", tokenizer)
    messages = [{"role": "user", "content": "x" if text is tokenizer else [{"type": "text", "text": "x"}]}]
    without, whole = (
        tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=add) for add in (False, True)
    )
    opening = text.encode(whole[len(without) :], add_special_tokens=False) if whole.startswith(without) else []
    return opening[0] if opening else None


class CachedModel:
    """A model's conversations, kept in a TieredCache whose layout and identity come from the model.

    With a `tokenizer` or processor, a model that has a state takes it just before the generation prompt.
    """

    def __init__(
        self, model: Any, config: Config, *, tokenizer: Any = None, identity: Identity | None = None,
        _machine: Machine | None = None,
    ) -> None:  # fmt: skip
        self.model = model
        self._codec, self._opener, self._mark = Codec(model), _generation_opener(tokenizer), change_mark(model)
        self.cache = TieredCache(config, identity or model_identity(model), self._codec.layout, _machine=_machine)

    def restore(
        self,
        inputs: Mapping[str, Any] | torch.Tensor,
        *,
        salt: Salt = None,
        system_tokens: int = 0,
        boundaries: Iterable[int] = (),
        stream: bool = False,
    ) -> Turn:
        """Begin a turn: restore what the cache has of the prompt, and read on to its last checkpoint.

        The state after `system_tokens` is kept for good, and one is taken at each of `boundaries`.
        With `stream`, attention KV stays in the tiers and VRAM holds only a window of it.
        """
        if change_mark(self.model) != self._mark:
            raise UsageError("the model's weights or adapters changed since this CachedModel was made: make a new one")
        prompt = Inputs(self.model, inputs)
        with torch.no_grad(), ExitStack() as on_failure:
            turn = on_failure.enter_context(Turn(self, prompt, salt, stream))
            turn._prefill(self._stops(prompt, turn.restored.tokens, [system_tokens, *boundaries]), system_tokens)
            on_failure.pop_all()
        return turn

    def _stops(self, prompt: Inputs, position: int, boundaries: list[int]) -> list[int]:
        if not self._codec.layout.per_state:
            return []
        # Templates may drop a reply's thinking from later prompts, so the last state that is sure to be matched
        # again lies before the generation prompt.
        first = max(0, prompt.length - _LONGEST_GENERATION_PROMPT)
        openers = first + np.flatnonzero(prompt.tokens[first:] == self._opener)
        end = int(openers[-1]) if len(openers) else prompt.length - 1
        end = next((item.start for item in prompt.media if item.start < end < item.start + item.length), end)
        stops = []
        while position < end:
            position = self.cache.next_checkpoint(position, end, boundaries=boundaries, media=prompt.media_before(end))
            stops.append(position)
        return stops

    def close(self) -> Closed:
        return self.cache.close()

    def __enter__(self) -> CachedModel:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Turn:
    """Pass `**turn.inputs` to `generate`, and its result to `turn.park`. `restored` says what was reused."""

    inputs: dict[str, Any]
    restored: Restored

    def __init__(self, owner: CachedModel, prompt: Inputs, salt: Salt, stream: bool) -> None:
        self._model, self._cache, self._codec = owner.model, owner.cache, owner._codec
        self._prompt, self._salt = prompt, salt
        self._close: Callable[[], None] = lambda: None
        codec, room = self._codec, 0 if stream else prompt.length
        layers = codec.blank_layers(room)
        if stream:
            sequence = self._cache.open(prompt.tokens, codec.state(layers), media=prompt.media, salt=salt)
            self.restored, self._close = sequence.restored, sequence.close
        else:
            rows, state = codec.rows(layers, room), codec.state(layers)
            self.restored = self._cache.restore(prompt.tokens, rows, state, media=prompt.media, salt=salt)
        for layer_codec, layer in zip(codec.layers, layers, strict=True):
            layer_codec.trim(layer, self.restored.tokens)
        layers = layers if self.restored.tokens else codec.fresh_layers()
        self._kv = StreamingCache(sequence, codec, layers) if stream else codec.as_cache(layers)
        self._base: Restored | Parked = self.restored

    def _prefill(self, stops: list[int], kept: int) -> None:
        prompt, model, position = self._prompt, self._model, self.restored.tokens
        last_only = {"logits_to_keep": 1} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}
        for stop in stops:
            keywords = prompt.keywords(position, stop) | last_only
            model(**model.prepare_inputs_for_generation(
                prompt.ids[:, :stop], next_sequence_length=stop - position, cache=self._kv, use_cache=True,
                is_first_iteration=True, **keywords,
            ))  # fmt: skip
            self._park(prompt.tokens[:stop], keep=stop == kept)
            position = stop
        self.inputs = {"input_ids": prompt.ids, "cache": self._kv, **prompt.keywords(position, prompt.length)}
        if model.generation_config.cache_implementation:
            self.inputs["cache_implementation"] = None

    def _park(self, tokens: Any, keep: bool = False) -> Parked:
        codec, layers, media = self._codec, self._kv.layers, self._prompt.media_before(len(tokens))
        if isinstance(self._kv, StreamingCache):
            self._kv._catch_up(len(tokens))
            return self._kv._sequence.park(tokens, codec.state(layers), media=media, keep=keep)
        rows, state = codec.rows(layers, len(tokens)), codec.state(layers)
        self._base = self._cache.park(tokens, rows, state, media=media, salt=self._salt, base=self._base, keep=keep)
        return self._base

    def park(self, output: Any = None) -> Parked | None:
        """End the turn, and keep it. Without `generate`'s result, as after an interrupt, only the prompt is kept."""
        prompt = self._prompt
        with self:
            lengths = {int(layer.get_seq_length()) for layer in self._kv.layers if hasattr(layer, "get_seq_length")}
            if output is None:
                has_prompt = not self._codec.layout.per_state and min(lengths) >= prompt.length
                return self._park(prompt.tokens) if has_prompt else None
            sequences = getattr(output, "sequences", output)
            if not isinstance(sequences, torch.Tensor) or sequences.ndim != 2 or sequences.shape[0] != 1:
                raise UsageError("park takes the result of generate for one sequence")
            tokens, length = sequences[0].cpu().numpy(), int(self._kv.get_seq_length())
            # The last token was sampled but never run, so the cache is one short.
            if not np.array_equal(tokens[: prompt.length], prompt.tokens) or not 0 <= len(tokens) - length <= 1:
                raise UsageError("this is not the result of generate(**turn.inputs) for this turn")
            return self._park(tokens[:length])

    def __enter__(self) -> Turn:
        return self

    def __exit__(self, *exception: object) -> None:
        self._close()
