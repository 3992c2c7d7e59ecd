"""Shows by experiment that a model can be cached, so that no list of supported models has to be kept.

Two things must hold. A prefix's KV must be the same whatever follows it. And a prefix that is restored from only what
would be parked must continue as if the whole prompt had been read at once.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ...errors import UsageError
from .codec import ModelCodec
from .layers import Tensors
from .rope import stable_length
from .steps import run_piece

# The test prompt is a head, which plays the restored prefix, and a tail.
_HEAD_TOKENS = 9
_TAIL_TOKENS = 3
# A mixture of experts can turn a rounding error into another choice of expert. A real fault shows with any tokens.
_ATTEMPTS = 3
_LONGEST_WINDOW = 8192  # A longer sliding window is not tested.
# The relative error that a tensor may have. Rounding stays well below it. A lost state or a wrong mask is far above.
_FULL_PRECISION_TOLERANCE = 2e-3
_LOW_PRECISION_TOLERANCE = 0.1
# A value that is to stand out among a window of zeros grows with the window, but must fit a float16.
_LOUDNESS_PER_TOKEN = 8
_MOST_LOUDNESS = 2**14


class _Reading(NamedTuple):
    """What one run of the model leaves."""

    cache: Any
    logits: torch.Tensor  # A row for each token that was read. Some models give only the last token's.


def _finite(tensor: torch.Tensor) -> torch.Tensor:
    return torch.nan_to_num(tensor.float(), nan=0, posinf=0, neginf=0)


def _differing(model: Any, expected: Tensors, found: Tensors) -> str | None:
    """The name of the first expected tensor that differs by more than rounding, if any does."""
    is_precise = model.dtype in (torch.float32, torch.float64)
    tolerance = _FULL_PRECISION_TOLERANCE if is_precise else _LOW_PRECISION_TOLERANCE
    for name in expected:
        right = _finite(expected[name])
        actual = _finite(found[name])
        if right.shape != actual.shape or (right - actual).norm() > tolerance * right.norm():
            return name
    return None


class Probe:
    """Making one runs the experiments, and raises UsageError if the model fails any."""

    def __init__(self, model: Any, codec: ModelCodec) -> None:
        self._model = model
        self._codec = codec
        # The keywords that the model's own `prepare_inputs_for_generation` adds to a step. They are no caller's doing.
        self.own_keywords: set[str] = set()
        try:
            self._require_no_fault(self._fault_in_pieces)
            self._require_no_fault(self._fault_past_window)
            self.token_types_matter = self._token_types_matter()
        except (UsageError, torch.OutOfMemoryError):
            raise
        except (RuntimeError, ValueError, IndexError, AssertionError) as error:
            name = type(model).__name__
            raise UsageError(f"{name} cannot be cached: it fails to continue a restored prefix ({error})") from error

    def run_once(self) -> None:
        """Run the model on a few tokens, so that its hooks show what they do."""
        self._run(self._tokens(seed=0))

    # The experiments.

    def _require_no_fault(self, find_fault: Callable[[int], str | None]) -> None:
        """`find_fault` takes a seed for its tokens. A fault counts only if it shows with every seed."""
        fault = find_fault(0)
        if fault and all(find_fault(seed) for seed in range(1, _ATTEMPTS)):
            raise UsageError(f"{type(self._model).__name__} cannot be cached: {fault}")

    def _fault_in_pieces(self, seed: int) -> str | None:
        """Compares a prompt that is read whole with the same prompt read as a head and a tail."""
        ids = self._tokens(seed)
        length = ids.shape[1]
        # The head is read first, so that whatever it leaves on the model itself is gone when the head is continued.
        head = self._run(ids[:, :_HEAD_TOKENS])
        whole = self._run(ids)

        head_alone = self._rows(head.cache, _HEAD_TOKENS)
        if len(head.logits) == _HEAD_TOKENS:
            head_alone["logits"] = head.logits
        head_in_whole = self._rows(whole.cache, _HEAD_TOKENS) | {"logits": whole.logits[:_HEAD_TOKENS]}
        if name := _differing(self._model, head_alone, head_in_whole):
            return f"a prefix's {name} depend on the tokens that follow it"

        continued = self._run(ids, self._restored(head.cache))
        expected = self._rows_and_state(whole.cache, length) | {"logits": whole.logits[-len(continued.logits) :]}
        found = self._rows_and_state(continued.cache, length) | {"logits": continued.logits}
        if name := _differing(self._model, expected, found):
            return f"a prompt that is read in two pieces gives other {name} than in one"
        return None

    def _fault_past_window(self, seed: int) -> str | None:
        """Compares two tokens after a full sliding window, read one by one and read together.

        A model may have no mask for its window, and leave it to its cache to drop old tokens. When tokens are read
        together, the later ones then see more than they should.
        """
        window = max(layer.window for layer in self._codec.layers)
        parts = self._codec.layout.per_token
        if any(part.every != 1 or "compressed" in name for name, part in parts.items()):
            return None
        if not 1 < window <= min(_LONGEST_WINDOW, stable_length(self._model) - 2):
            return None

        ids = self._tokens(seed).repeat(1, window)[:, : window + 2]
        first_step = self._run(ids[:, :-1], self._full_window(window))
        one_by_one = self._run(ids, first_step.cache)
        together = self._run(ids, self._full_window(window))
        if _differing(self._model, {"logits": one_by_one.logits[-1]}, {"logits": together.logits[-1]}):
            return "a prompt that is read in two pieces attends past its sliding window"
        return None

    def _token_types_matter(self) -> bool:
        """Whether zeros for `token_type_ids` give other KV than none: they may be embedded, or lift the causal mask."""
        if "token_type_ids" not in inspect.signature(self._model.forward).parameters:
            return False
        ids = self._tokens(seed=0)
        without = self._run(ids)
        with_zeros = self._run(ids, token_type_ids=torch.zeros_like(ids))
        return not torch.equal(without.logits, with_zeros.logits)

    # Their tools.

    def _tokens(self, seed: int) -> torch.Tensor:
        """A random test prompt. It avoids both ends of the vocabulary, where the special tokens are."""
        size = self._model.config.get_text_config(decoder=True).vocab_size
        generator = torch.Generator().manual_seed(seed)
        ids = torch.randint(size // 8, size // 2, (1, _HEAD_TOKENS + _TAIL_TOKENS), generator=generator, device="cpu")
        return ids.to(self._model.device)

    def _run(self, ids: torch.Tensor, cache: Any = None, **more_keywords: Any) -> _Reading:
        """Read those of `ids` that `cache` lacks. Without a cache, read all into a new one."""
        if cache is None:
            cache = self._codec.as_cache(self._codec.fresh_layers())
        keywords = {"attention_mask": torch.ones_like(ids), **more_keywords}
        keywords["position_ids"] = self._model._prepare_position_ids_for_generation(ids, keywords)
        every_token = {"logits_to_keep": 0} if self._model._supports_logits_to_keep() else {}
        step = run_piece(self._model, ids, int(cache.get_seq_length()), cache, keywords | every_token)
        self.own_keywords |= step.keywords.keys() - keywords.keys()
        return _Reading(cache, step.output.logits[0])

    def _rows(self, cache: Any, tokens: int) -> Tensors:
        return self._codec.cut(self._codec.rows(cache.layers, tokens), 0, tokens)

    def _rows_and_state(self, cache: Any, tokens: int) -> Tensors:
        return self._rows(cache, tokens) | (self._codec.state(cache.layers) or {})

    def _restored(self, cache: Any) -> Any:
        """A copy of the head's cache that has only what would be parked."""
        restored = self._codec.as_cache(self._codec.blank_layers(_HEAD_TOKENS))
        source = self._rows_and_state(cache, _HEAD_TOKENS)
        for name, tensor in self._rows_and_state(restored, _HEAD_TOKENS).items():
            tensor.copy_(source[name])
        self._codec.trim(restored.layers, _HEAD_TOKENS)
        return restored

    def _full_window(self, window: int) -> Any:
        """A cache that seems to have read `window` tokens, since really reading them would take too long.

        It is all zeros but for the window's oldest value, which is so large that attending to it shows in the logits.
        """
        cache = self._codec.as_cache(self._codec.blank_layers(window))
        for name, tensor in self._rows_and_state(cache, window).items():
            tensor.fill_(window if name.endswith(".length") else 0)
            if name.endswith("window.values"):
                tensor[:, :, 0] = min(_LOUDNESS_PER_TOKEN * window, _MOST_LOUDNESS)
        self._codec.trim(cache.layers, window)
        return cache
