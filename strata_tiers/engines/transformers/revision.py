"""Finds the files of the revision that a model was loaded from. transformers keeps only the repository's name."""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import safetensors
import torch

from ..weight_files import cached_revisions, weight_files
from .adapters import plain_name


def loaded_files(name: str, model: Any) -> list[Path]:
    """No files, if the hub's cache has several sets of weights and the model's own do not tell them apart."""
    # Revisions that have the same weights link to the same files.
    distinct = {tuple(path.resolve() for path in files): files for files in cached_revisions(name)}
    revisions = list(distinct.values())
    if not revisions:
        return weight_files(name)
    if len(revisions) == 1:
        return revisions[0]
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model  # Under PEFT's wrapper.
    return _matching_files(revisions, inner)


class _Candidate:
    """One revision's weights, which can be read for as long as `stack` is open."""

    def __init__(self, files: list[Path], stack: ExitStack) -> None:
        self.files = files
        self.readers_by_tensor: dict[str, Any] = {}
        for path in files:
            if path.suffix == ".safetensors":
                reader = stack.enter_context(safetensors.safe_open(path, "pt"))
                self.readers_by_tensor.update(dict.fromkeys(reader.keys(), reader))

    def has_same(self, name: str, loaded: torch.Tensor) -> bool:
        stored = self.readers_by_tensor[name].get_tensor(name)
        return stored.shape == loaded.shape and torch.equal(stored.to(loaded.dtype), loaded)


def _matching_files(revisions: list[list[Path]], model: Any) -> list[Path]:
    """Compares the model's tensors with each revision's, until only one revision is left."""
    with ExitStack() as stack:
        candidates = [_Candidate(files, stack) for files in revisions]
        for name_with_adapters, tensor in model.state_dict().items():
            name = plain_name(name_with_adapters)
            if tensor.is_meta or any(name not in candidate.readers_by_tensor for candidate in candidates):
                continue
            loaded = tensor.cpu()
            matching = [candidate for candidate in candidates if candidate.has_same(name, loaded)]
            if matching:  # A tensor that matches no revision was edited in memory, and tells nothing.
                candidates = matching
            if len(candidates) == 1:
                return candidates[0].files
    return []
