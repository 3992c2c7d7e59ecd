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
    sets = {tuple(path.resolve() for path in files): files for files in cached_revisions(name)}
    candidates = list(sets.values())
    if len(candidates) <= 1:
        return candidates[0] if candidates else weight_files(name)
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    with ExitStack() as stack:
        opened = {index: _open(files, stack) for index, files in enumerate(candidates)}
        for key, tensor in inner.state_dict().items():
            if (key := plain_name(key)) and not tensor.is_meta and all(key in each for each in opened.values()):
                own = tensor.cpu()
                same = [index for index, each in opened.items() if _equal(each[key].get_tensor(key), own)]
                opened = {index: opened[index] for index in same} or opened  # None: it was edited in memory.
            if len(opened) == 1:
                return candidates[next(iter(opened))]
    return []


def _open(files: list[Path], stack: ExitStack) -> dict[str, Any]:
    """The open file that has each tensor."""
    readers = [
        stack.enter_context(safetensors.safe_open(path, "pt")) for path in files if path.suffix == ".safetensors"
    ]
    return {key: reader for reader in readers for key in reader.keys()}  # noqa: SIM118


def _equal(stored: torch.Tensor, loaded: torch.Tensor) -> bool:
    return stored.shape == loaded.shape and torch.equal(stored.to(loaded.dtype), loaded)
