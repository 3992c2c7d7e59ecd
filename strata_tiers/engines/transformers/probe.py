"""Shows by experiment that a model can be cached, so that no list of models has to."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from ...errors import UsageError
from .codec import Codec
from .layers import Tensors
from .rope import stable_length
from .steps import run_piece

_HEAD_TOKENS, _TAIL_TOKENS = 9, 3
# A mixture of experts can turn a rounding error into another choice of expert. A real fault shows with any tokens.
_ATTEMPTS = 3
_LONGEST_WINDOW = 8192


def _tolerance(model: Any) -> float:
    """Of a tensor's relative error. Rounding stays well below it, and a lost state or a wrong mask is far above."""
    return 2e-3 if model.dtype in (torch.float32, torch.float64) else 0.1


def _differing(model: Any, expected: Tensors, found: Tensors) -> str | None:
    for name, tensor in expected.items():
        one, other = (torch.nan_to_num(each.float(), 0, 0, 0) for each in (tensor, found[name]))
        if one.shape != other.shape or (one - other).norm() > _tolerance(model) * one.norm():
            return name
    return None


class Probe:
    """Raises UsageError unless a prefix's KV is the same whatever follows, and a restored prefix can be continued."""

    def __init__(self, model: Any, codec: Codec) -> None:
        self._model, self._codec = model, codec
        # What the model's own `prepare_inputs_for_generation` adds is no caller's doing.
        self.own_keywords: set[str] = set()
        name = type(model).__name__
        try:
            for find_fault in (self._fault_in_pieces, self._fault_past_window):
                if (fault := find_fault(0)) and all(map(find_fault, range(1, _ATTEMPTS))):
                    raise UsageError(f"{name} cannot be cached: {fault}")
            self.token_types_matter = self._token_types_matter()
        except (UsageError, torch.OutOfMemoryError):
            raise
        except (RuntimeError, ValueError, IndexError, AssertionError) as error:
            raise UsageError(f"{name} cannot be cached: it fails to continue a restored prefix ({error})") from error

    def run_once(self) -> None:
        self._run(self._tokens(0))

    def _tokens(self, seed: int) -> torch.Tensor:
        # Special tokens are at either end of a vocabulary.
        size = self._model.config.get_text_config(decoder=True).vocab_size
        generator = torch.Generator().manual_seed(seed)
        ids = torch.randint(size // 8, size // 2, (1, _HEAD_TOKENS + _TAIL_TOKENS), generator=generator, device="cpu")
        return ids.to(self._model.device)

    def _run(self, ids: torch.Tensor, cache: Any = None, **more: Any) -> tuple[Any, torch.Tensor]:
        """Read what the cache lacks, and return it with the logits of those tokens."""
        cache = self._codec.as_cache(self._codec.fresh_layers()) if cache is None else cache
        keywords = {"attention_mask": torch.ones_like(ids), **more}
        keywords["position_ids"] = self._model._prepare_position_ids_for_generation(ids, keywords)
        every_token = {"logits_to_keep": 0} if self._model._supports_logits_to_keep() else {}
        given, output = run_piece(self._model, ids, int(cache.get_seq_length()), cache, keywords | every_token)
        self.own_keywords |= given.keys() - keywords.keys()
        return cache, output.logits[0]

    def _rows(self, cache: Any, tokens: int) -> Tensors:
        parts = self._codec.layout.per_token
        return {
            name: own[: tokens // parts[name].every] for name, own in self._codec.rows(cache.layers, tokens).items()
        }

    def _everything(self, cache: Any, tokens: int) -> Tensors:
        return self._rows(cache, tokens) | (self._codec.state(cache.layers) or {})

    def _restored(self, cache: Any) -> Any:
        """A new cache with only what would be parked."""
        codec = self._codec
        restored = codec.as_cache(codec.blank_layers(_HEAD_TOKENS))
        source = self._everything(cache, _HEAD_TOKENS)
        for name, tensor in self._everything(restored, _HEAD_TOKENS).items():
            tensor.copy_(source[name])
        codec.trim(restored.layers, _HEAD_TOKENS)
        return restored

    def _fault_in_pieces(self, seed: int) -> str | None:
        ids, model = self._tokens(seed), self._model
        # The short run comes first, so that whatever it leaves on the model itself is gone when it is continued.
        head, head_logits = self._run(ids[:, :_HEAD_TOKENS])
        whole, logits = self._run(ids)
        alone = self._rows(head, _HEAD_TOKENS)
        alone |= {"logits": head_logits} if len(head_logits) == _HEAD_TOKENS else {}  # Some give only the last.
        if name := _differing(model, alone, self._rows(whole, _HEAD_TOKENS) | {"logits": logits[:_HEAD_TOKENS]}):
            return f"a prefix's {name} depend on the tokens that follow it"
        continued, last_logits = self._run(ids, self._restored(head))
        expected = self._everything(whole, ids.shape[1]) | {"logits": logits[-len(last_logits) :]}
        if name := _differing(model, expected, self._everything(continued, ids.shape[1]) | {"logits": last_logits}):
            return f"a prompt that is read in two pieces gives other {name} than in one"
        return None

    def _fault_past_window(self, seed: int) -> str | None:
        """A model may leave it to its cache to drop old tokens. Then a piece sees more than single steps do.

        Reading a whole window would take too long, so it is filled with zeros, but for a large oldest value.
        """
        codec = self._codec
        window = max(layer.window for layer in codec.layers)
        is_plain = all(part.every == 1 and "compressed" not in name for name, part in codec.layout.per_token.items())
        if not is_plain or not 1 < window <= min(_LONGEST_WINDOW, stable_length(self._model) - 2):
            return None

        def full_window() -> Any:
            cache = codec.as_cache(codec.blank_layers(window))
            for name, tensor in self._everything(cache, window).items():
                tensor.fill_(window if name.endswith(".length") else 0)
                if name.endswith("window.values"):
                    tensor[:, :, 0] = min(8 * window, 2**14)
            codec.trim(cache.layers, window)
            return cache

        ids = self._tokens(seed).repeat(1, window)[:, : window + 2]
        stepped = self._run(ids, self._run(ids[:, :-1], full_window())[0])[1]
        if _differing(self._model, {"logits": stepped[-1]}, {"logits": self._run(ids, full_window())[1][-1]}):
            return "a prompt that is read in two pieces attends past its sliding window"
        return None

    def _token_types_matter(self) -> bool:
        """Whether zeros for `token_type_ids` give other KV than none: they may be embedded, or lift the causal mask."""
        if "token_type_ids" not in inspect.signature(self._model.forward).parameters:
            return False
        ids = self._tokens(0)
        return not torch.equal(self._run(ids)[1], self._run(ids, token_type_ids=torch.zeros_like(ids))[1])
