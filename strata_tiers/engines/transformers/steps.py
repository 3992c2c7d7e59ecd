"""Running a model on a stretch of a prompt, the way that `generate` does."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch


class PieceRun(NamedTuple):
    keywords: dict[str, Any]  # What the model was called with.
    output: Any


def run_piece(model: Any, ids: torch.Tensor, start: int, cache: Any, keywords: dict[str, Any]) -> PieceRun:
    """Read `ids` from `start` on into a cache that has the tokens before `start`."""
    keywords = keywords | {"attention_mask": None}  # The mask is all ones, and `generate` drops such a mask too.
    prepared = model.prepare_inputs_for_generation(
        ids, next_sequence_length=ids.shape[1] - start, cache=cache, use_cache=True, is_first_iteration=True, **keywords
    )
    with torch.no_grad():
        return PieceRun(prepared, model(**prepared))
