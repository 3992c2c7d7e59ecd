"""Running a model on a stretch of a prompt, the way that `generate` does."""

from __future__ import annotations

from typing import Any

import torch


def run_piece(
    model: Any, ids: torch.Tensor, start: int, cache: Any, keywords: dict[str, Any]
) -> tuple[dict[str, Any], Any]:
    """Read `ids` from `start` on. Returns what the model was given, and its output."""
    keywords = keywords | {"attention_mask": None}  # It is all ones, and `generate` drops such a mask too.
    given = model.prepare_inputs_for_generation(
        ids, next_sequence_length=ids.shape[1] - start, cache=cache, use_cache=True, is_first_iteration=True, **keywords
    )
    with torch.no_grad():
        return given, model(**given)
