"""Checks each step that runs on a turn's cache, and stops one that would not continue that cache exactly.

Between `restore` and `park`, the caller has the model and the cache, and can run anything on them. A park would then
store rows under tokens that they do not stand for. So two hooks on the model see each call of `forward`, and note
which tokens really went through it.
"""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import numpy as np
import torch

from ...errors import UsageError
from .guard import Guard, Version
from .hooks import Hooks, Observed
from .inputs import BY_TOKEN, PER_IMAGE, Inputs

# A step may have these keywords. Each is either checked below, or changes only what the step returns.
_UNDERSTOOD = {"input_ids", "attention_mask", "cache", "use_cache", "return_dict", "logits_to_keep", *BY_TOKEN}
_IMAGES = {*PER_IMAGE, "mm_encoder_outputs"}


class _RunningStep(NamedTuple):
    tokens: list[int]
    hook_counts: dict[Observed, int]  # As they were before the step.


def _remove(handles: list[Any]) -> None:
    for handle in handles:
        handle.remove()


class Watch:
    """Watches one turn, until `close` is called or the turn's cache is collected."""

    def __init__(
        self,
        model: Any,
        guard: Guard,
        version: Version,
        prompt: Inputs,
        cache: Any,
        *,
        restored_tokens: int,
        own_keywords: set[str],
        stable_length: int,
    ) -> None:
        self.version = version
        # The tokens that the cache's first rows are known to stand for.
        self.seen: list[int] = prompt.tokens[:restored_tokens].tolist()
        self.fault: str | None = None  # Why the turn was stopped, if it was.
        # Whether the turn has passed `stable_length`. Its later rows are right for it, but for no other turn.
        self.has_outgrown = False
        self.check_model = False  # Whether the caller has had a chance to change the model since it was last checked.
        self._guard = guard
        self._prompt = prompt
        self._stable_length = stable_length
        self._known_keywords = _UNDERSTOOD | _IMAGES | own_keywords
        self._cache = weakref.ref(cache)
        self._step: _RunningStep | None = None
        with version.hooks.adding_ours():
            handles = self._add_hooks(model)
        self.close = weakref.finalize(cache, _remove, handles)  # A turn that is simply dropped leaves no hook.

    def _add_hooks(self, model: Any) -> list[Any]:
        """The hooks are plain functions and not methods, so that a copy of the model does not copy the turn.

        If another thread adds or removes a hook while the model runs, torch may call it without the keywords.
        """

        def before(_: Any, arguments: tuple[Any, ...], keywords: dict[str, Any] | None = None) -> Any:
            if keywords and self._is_ours(keywords):
                return self._before(arguments, keywords)
            return None

        def after(_: Any, arguments: Any, *keywords_and_output: Any) -> None:
            has_keywords = len(keywords_and_output) == 2
            if has_keywords and self._is_ours(keywords_and_output[0]):
                self._after()

        return [
            model.register_forward_pre_hook(before, with_kwargs=True),
            model.register_forward_hook(after, with_kwargs=True, prepend=True),
        ]

    def _is_ours(self, keywords: dict[str, Any]) -> bool:
        """Whether a call of the model runs on this turn's cache, and adds rows that may be parked."""
        cache = keywords.get("cache", keywords.get("past_key_values"))
        return cache is not None and cache is self._cache() and not self.has_outgrown

    def _before(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Returns the arguments and the keywords with which the step may run."""
        try:
            if self.fault:
                raise UsageError(self.fault)
            if self._step:
                raise UsageError("an earlier step of this turn did not finish: begin a new turn")
            if self.check_model or not self.version.snapshot.has_same_switches():
                self.version = self._guard.require_same(self.version)
                self.check_model = False
            if len(arguments) > 1:
                raise UsageError("on a turn's cache, call the model with keywords")
            if arguments:
                keywords = {"input_ids": arguments[0]} | keywords
            return (), self._begin_step(keywords)
        except UsageError as error:
            self._stop(str(error))
            raise

    def _after(self) -> None:
        step = self._step
        if step is None:
            return
        self._step = None
        if fault := Hooks.changed_since(step.hook_counts):
            self._stop(fault)
            raise UsageError(fault)
        self.seen += step.tokens

    def _stop(self, fault: str) -> None:
        self.fault = fault
        self.version.hooks.remove_pefts()

    def _begin_step(self, keywords: dict[str, Any]) -> dict[str, Any]:
        """Checks a step, and notes its tokens. Returns its keywords, less any tokens that the cache has already."""
        tokens = self._tokens_of(keywords)
        cache: Any = self._cache()
        start = int(cache.get_seq_length())
        if start > len(self.seen):
            raise UsageError("the turn's cache has rows that were not seen to go through the model")
        del self.seen[start:]  # Assisted decoding crops the cache when it rejects drafted tokens.

        # Assisted decoding begins with the whole prompt, whatever the cache has. With `use_cache=False`, every step
        # has all the tokens so far.
        is_uncached = keywords.get("use_cache") is False
        may_be_whole_prompt = start < self._prompt.length <= len(tokens)
        may_be_all_tokens = is_uncached and len(tokens) == start + 1
        if start > 0 and (may_be_whole_prompt or may_be_all_tokens) and tokens[:start] == self.seen:
            if len(tokens) > self._stable_length:
                raise UsageError(f"past {self._stable_length} tokens, this model's RoPE would change the cached KV")
            keywords = self._without_first(keywords, start)
            tokens = tokens[start:]
        end = start + len(tokens)

        if not self._continues(keywords, tokens, start, end):
            raise UsageError(
                f"these tokens or positions do not continue the turn's {start} tokens. A turn runs `generate` once, "
                "on `turn.inputs` as they are: call `restore` again for another"
            )
        self._check_mask_and_images(keywords, start, end)

        self.has_outgrown = end > self._stable_length
        if not self.has_outgrown:
            self._step = _RunningStep(tokens, self.version.hooks.counts())
        if is_uncached:
            return keywords | {"use_cache": True}
        return keywords

    def _tokens_of(self, keywords: dict[str, Any]) -> list[int]:
        """Raises unless the step is one sequence of token ids, with no input that is unknown here."""
        for name, value in keywords.items():
            if name not in self._known_keywords and value is not None and not name.startswith("output_"):
                raise UsageError(f"the input {name} may change the KV in ways that the cache cannot identify")
        ids = keywords.get("input_ids")
        if not isinstance(ids, torch.Tensor) or ids.ndim != 2 or ids.shape[0] != 1:
            raise UsageError("a turn is one sequence of token ids: no batch, no beams and no num_return_sequences")
        return ids[0].tolist()

    def _without_first(self, keywords: dict[str, Any], start: int) -> dict[str, Any]:
        """The keywords of the same step without its first `start` tokens."""
        if keywords.get("output_hidden_states") or keywords.get("output_attentions"):
            raise UsageError("the hidden states and attentions of restored tokens are not kept")
        shortened = dict(keywords)
        for name in ("input_ids", *BY_TOKEN):
            if keywords.get(name) is not None:
                shortened[name] = keywords[name][..., start:]
        are_all_images_cached = all(image.start < start for image in self._prompt.media)
        if are_all_images_cached:
            for name in _IMAGES:
                shortened.pop(name, None)
        return shortened

    def _continues(self, keywords: dict[str, Any], tokens: list[int], start: int, end: int) -> bool:
        """Whether a step has the right positions and, as far as it lies in the prompt, the prompt's tokens."""
        prompt = self._prompt
        if start < prompt.length:
            in_prompt = min(end, prompt.length) - start
            if tokens[:in_prompt] != prompt.tokens[start:end].tolist():
                return False
            for name, expected_types in prompt.token_types.items():
                types = keywords.get(name)
                if types is None or not torch.equal(types[:, :in_prompt], expected_types[:, start:end]):
                    return False
        position_ids = keywords.get("position_ids")
        positions = np.arange(start, end) if position_ids is None else position_ids.cpu().numpy()
        return positions.shape[-1] == end - start and bool((positions == prompt.positions(start, end)).all())

    def _check_mask_and_images(self, keywords: dict[str, Any], start: int, end: int) -> None:
        mask = keywords.get("attention_mask")
        if mask is not None and not (isinstance(mask, torch.Tensor) and mask.shape == (1, end) and mask.all()):
            raise UsageError("attention_mask has padding, or is not the plain mask of the turn's tokens")
        has_image_tokens = any(start <= image.start < end for image in self._prompt.media)
        if has_image_tokens and all(keywords.get(name) is None for name in _IMAGES):
            raise UsageError("the step has an image's tokens without the image: pass `turn.inputs` as they are")
