"""The files from which vLLM loads a model's weights."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from ...errors import ConfigError
from ..weight_files import model_folder

_USUAL_PATTERNS = ("*.safetensors", "*.bin", "*.pt", "*.gguf")
_USUAL_FORMATS = (
    "auto",
    "hf",
    "safetensors",
    "fastsafetensors",
    "instanttensor",
    "mistral",
    "gguf",
    "bitsandbytes",
    "runai_streamer",
    "runai_streamer_sharded",
    "sharded_state",
)
# For each load format that reads the model's folder, the patterns that it tries in turn.
_PATTERNS = dict.fromkeys(_USUAL_FORMATS, _USUAL_PATTERNS) | {"pt": ("*.pt",), "npcache": ("*.bin", "*.pt")}
_NOT_WEIGHTS = ("training_args.bin", "optimizer.bin", "optimizer.pt", "scheduler.pt", "scaler.pt")


def _indexed_shards(folder: Path) -> set[Path]:
    """The files that a safetensors index names. They may lie in a subfolder."""
    shards = set()
    for index in folder.glob("*.safetensors.index.json"):
        for name in set(json.loads(index.read_bytes())["weight_map"].values()):
            if (folder / name).is_file():
                shards.add(folder / name)
    return shards


def _files_in(place: Path | None, patterns: tuple[str, ...]) -> list[Path]:
    """The files of the first pattern that matches any."""
    if place is None:
        return []
    if place.is_file():
        return [place]
    for pattern in patterns:
        files = {path for path in place.glob(pattern) if path.name not in _NOT_WEIGHTS}
        if pattern == "*.safetensors":
            files |= _indexed_shards(place)
        if files:
            return sorted(files)
    return []


def _tensorizer_files(extra_config: Any) -> list[Path]:
    settings = extra_config if isinstance(extra_config, dict) else vars(extra_config)
    settings = settings.get("tensorizer_config", settings)
    if uri := settings.get("tensorizer_uri"):
        path = Path(uri)
        any_rank = re.sub(r"%\d*d", "*", path.name)  # A placeholder such as %03d stands for the rank.
        return sorted(path.parent.glob(any_rank))
    if folder := settings.get("tensorizer_dir"):
        return sorted(Path(folder).glob("*.tensors"))
    return []


def loaded_files(model: Any, loading: Any, *, vouched_for: bool) -> list[Path]:
    """`model` and `loading` are vLLM's ModelConfig and LoadConfig. Raises ConfigError if there are no files.

    Some loaders get their weights from elsewhere. With `vouched_for`, the model's own files stand in for those.
    """
    load_format = str(loading.load_format or "auto")
    has_random_weights = load_format == "dummy"
    if load_format == "tensorizer":
        source = "its tensorizer_uri"
        files = _tensorizer_files(loading.model_loader_extra_config or {})
    elif load_format in _PATTERNS or (vouched_for and not has_random_weights):
        source = model.model_weights or model.model
        patterns = _PATTERNS.get(load_format, _USUAL_PATTERNS)
        files = _files_in(model_folder(source, model.revision, loading.download_dir), patterns)
        if files and source != model.model:  # Only some loaders heed `model_weights`, so both places count.
            files += _files_in(model_folder(model.model, model.revision, loading.download_dir), patterns)
    else:
        advice = "" if has_random_weights else ': set "identity_text", and change it whenever the weights change'
        raise ConfigError(
            f"StrataTier identifies a model by its weight files, and load_format={load_format} uses none{advice}"
        )
    if not files:
        raise ConfigError(f"StrataTier identifies a model by its weight files, and finds none in use for {source}")
    return files
