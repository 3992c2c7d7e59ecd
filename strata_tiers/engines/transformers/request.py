"""Sorts a call of `generate` into its prompt and its options, or says why it cannot be cached."""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple

from transformers import GenerationMixin

from ...config import limits
from ...errors import UsageError
from .rope import stable_length

_NAMED_PARAMETERS = list(inspect.signature(GenerationMixin.generate).parameters)[1:-1]  # Less `self` and `**kwargs`.
# `generate` uses these itself. Any other keyword is a setting of the generation config, or an input of the model.
_NOT_FOR_THE_MODEL = {*_NAMED_PARAMETERS, "tokenizer", "assistant_tokenizer", "trust_remote_code"}
_ONE_SEQUENCE_MODES = ("greedy_search", "sample", "assisted_generation")
# These rewrite the prompt, bring their own cache, or need what the model computed for every token of the prompt.
_UNCACHED_SETTINGS = (
    "token_healing",
    "output_attentions",
    "output_hidden_states",
    "use_mtp",
    "speculation_type",
    "assistant_early_exit",
)


class GenerateCall(NamedTuple):
    inputs: dict[str, Any]  # The prompt: its ids, its mask and its images.
    options: dict[str, Any]  # All other arguments, by name.
    config: Any  # The generation config, with the options applied.


def sort_call(model: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> GenerateCall:
    """Raises UsageError if the call cannot be cached."""
    given = dict(zip(_NAMED_PARAMETERS, arguments, strict=False)) | keywords
    settings = {name: value for name, value in given.items() if name not in _NOT_FOR_THE_MODEL}
    config, inputs = model._prepare_generation_config(given.get("generation_config"), **settings)
    _require_cacheable(model, given, config, inputs)

    # `generate` calls its first parameter "inputs". It is another way to pass `input_ids`.
    options = {name: value for name, value in given.items() if name not in inputs and name != "inputs"}
    if "logits_to_keep" in inputs:  # It goes to the model, but is no part of the prompt.
        options["logits_to_keep"] = inputs.pop("logits_to_keep")
    inputs = {name: value for name, value in inputs.items() if value is not None}
    if given.get("inputs") is not None:
        if "input_ids" in inputs:
            raise UsageError("the prompt was given twice")
        inputs["input_ids"] = given["inputs"]
    return GenerateCall(inputs, options, config)


def _require_cacheable(model: Any, given: dict[str, Any], config: Any, inputs: dict[str, Any]) -> None:
    mode = config.get_generation_mode(given.get("assistant_model")).value
    if mode not in _ONE_SEQUENCE_MODES or config.num_return_sequences > 1:
        raise UsageError(
            f"the cache keeps one sequence at a time, and this is {mode} for {config.num_return_sequences}"
        )
    for name in _UNCACHED_SETTINGS:
        if getattr(config, name, None):
            raise UsageError(f"{name} is set")
    if config.cache_implementation not in (None, "dynamic") or given.get("custom_generate"):
        raise UsageError("cache_implementation or custom_generate is set")
    if not config.use_cache and stable_length(model) < limits.MAX_TOKENS:
        raise UsageError("use_cache is off, and this model's RoPE changes with the length")
    if given.get("assistant_model") is not None and inputs.get("pixel_values") is not None:
        raise UsageError("an assistant model needs the prompt's images, also those that are restored")
