"""Sees each step that runs on a turn's cache, and stops one that would not continue that cache exactly."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np
import torch

from ...errors import UsageError
from .guard import Guard, Version
from .hooks import Hooks, Observed
from .inputs import BY_TOKEN, PER_IMAGE, Inputs

# These change what a step returns, or are checked one by one.
_UNDERSTOOD = {"input_ids", "attention_mask", "cache", "use_cache", "return_dict", "logits_to_keep", *BY_TOKEN}
_IMAGES = {*PER_IMAGE, "mm_encoder_outputs"}


def _remove(handles: list[Any]) -> None:
    for handle in handles:
        handle.remove()


class Watch:
    """`seen` are the tokens that the cache's first rows are known to stand for. `fault` says why the turn stopped."""

    def __init__(
        self, model: Any, guard: Guard, version: Version, prompt: Inputs, cache: Any, restored: int,
        own_keywords: set[str], stable_length: int,
    ) -> None:  # fmt: skip
        self._guard, self.version, self._prompt, self._stable_length = guard, version, prompt, stable_length
        self._known_keywords = _UNDERSTOOD | _IMAGES | own_keywords
        self._cache = weakref.ref(cache)
        self.seen: list[int] = prompt.tokens[:restored].tolist()
        self.fault: str | None = None
        self.has_outgrown = False  # The rest of the turn is right, but would not be for another.
        self.check_model = False  # Whether the caller has had the model since it was last checked.
        self._step: tuple[list[int], dict[Observed, int]] | None = None

        # Plain functions, so that a copy of the model does not copy the turn.
        def before(_: Any, arguments: tuple[Any, ...], keywords: dict[str, Any] | None = None) -> Any:
            return self._before(arguments, keywords) if self._is_ours(keywords) and keywords else None

        def after(_: Any, arguments: Any, *rest: Any) -> None:
            if self._is_ours(rest[0] if len(rest) == 2 else None):
                self._after()

        with version.hooks.adding_ours():
            handles = [
                model.register_forward_pre_hook(before, with_kwargs=True),
                model.register_forward_hook(after, with_kwargs=True, prepend=True),
            ]
        self.close = weakref.finalize(cache, _remove, handles)  # A turn that is simply dropped leaves no hook.

    def _is_ours(self, keywords: dict[str, Any] | None) -> bool:
        cache = keywords and keywords.get("cache", keywords.get("past_key_values"))
        return cache is not None and cache is self._cache() and not self.has_outgrown

    def _before(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        try:
            if self.fault or self._step:
                raise UsageError(self.fault or "an earlier step of this turn did not finish: begin a new turn")
            if self.check_model or not self.version.snapshot.has_same_switches():
                self.version, self.check_model = self._guard.require_same(self.version), False
            if len(arguments) > 1:
                raise UsageError("on a turn's cache, call the model with keywords")
            keywords = self._checked(dict(zip(["input_ids"], arguments, strict=False)) | keywords)
        except UsageError as error:
            self._stop(str(error))
            raise
        return (), keywords

    def _after(self) -> None:
        if self._step:
            (tokens, counts), self._step = self._step, None
            if fault := Hooks.changed_since(counts):
                self._stop(fault)
                raise UsageError(fault)
            self.seen += tokens

    def _stop(self, fault: str) -> None:
        self.fault = fault
        self.version.hooks.remove_pefts()

    def _checked(self, keywords: dict[str, Any]) -> dict[str, Any]:
        prompt, ids = self._prompt, keywords.get("input_ids")
        for name, value in keywords.items():
            if name not in self._known_keywords and value is not None and not name.startswith("output_"):
                raise UsageError(f"the input {name} may change the KV in ways that the cache cannot identify")
        if not isinstance(ids, torch.Tensor) or ids.ndim != 2 or ids.shape[0] != 1:
            raise UsageError("a turn is one sequence of token ids: no batch, no beams and no num_return_sequences")
        if (start := int(self._cache().get_seq_length())) > len(self.seen):  # type: ignore[union-attr]
            raise UsageError("the turn's cache has rows that were not seen to go through the model")
        del self.seen[start:]  # Drafts that were rejected.
        tokens = ids[0].tolist()

        # Assisted decoding sends the whole prompt whatever the cache has, and `use_cache=False` does so at each step.
        is_uncached = keywords.get("use_cache") is False
        resent = len(tokens) >= prompt.length > start or (is_uncached and len(tokens) == start + 1)
        if start and resent and tokens[:start] == self.seen:
            if len(tokens) > self._stable_length:
                raise UsageError(f"past {self._stable_length} tokens, this model's RoPE would change the cached KV")
            keywords, tokens = self._without_first(keywords, start), tokens[start:]
        end = start + len(tokens)

        if not self._continues(keywords, tokens, start, end):
            raise UsageError(
                f"these tokens or positions do not continue the turn's {start} tokens. A turn runs `generate` once, "
                "on `turn.inputs` as they are: call `restore` again for another"
            )
        mask = keywords.get("attention_mask")
        if mask is not None and not (isinstance(mask, torch.Tensor) and mask.shape == (1, end) and mask.all()):
            raise UsageError("attention_mask has padding, or is not the plain mask of the turn's tokens")
        has_images = any(keywords.get(name) is not None for name in _IMAGES)
        if not has_images and any(start <= item.start < end for item in prompt.media):
            raise UsageError("the step has an image's tokens without the image: pass `turn.inputs` as they are")

        self.has_outgrown = end > self._stable_length
        self._step = None if self.has_outgrown else (tokens, self.version.hooks.counts())
        return keywords | {"use_cache": True} if is_uncached else keywords

    def _without_first(self, keywords: dict[str, Any], start: int) -> dict[str, Any]:
        if keywords.get("output_hidden_states") or keywords.get("output_attentions"):
            raise UsageError("the hidden states and attentions of restored tokens are not kept")
        cut = {name: keywords[name][..., start:] for name in ("input_ids", *BY_TOKEN) if keywords.get(name) is not None}
        done = not any(item.start >= start for item in self._prompt.media)
        return {name: value for name, value in (keywords | cut).items() if not (done and name in _IMAGES)}

    def _continues(self, keywords: dict[str, Any], tokens: list[int], start: int, end: int) -> bool:
        prompt = self._prompt
        if start < prompt.length:
            count = min(end, prompt.length) - start
            if tokens[:count] != prompt.tokens[start:end].tolist():
                return False
            for name, expected in prompt.token_types.items():
                if (found := keywords.get(name)) is None or not torch.equal(found[:, :count], expected[:, start:end]):
                    return False
        positions = keywords.get("position_ids")
        found = np.arange(start, end) if positions is None else positions.cpu().numpy()
        return found.shape[-1] == end - start and bool((found == prompt.positions(start, end)).all())
