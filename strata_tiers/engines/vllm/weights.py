"""The files from which vLLM loads a model's weights."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from ...errors import ConfigError
from ..weight_files import LOADERS_PATTERNS, files_in, model_folder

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
_PATTERNS = dict.fromkeys(_USUAL_FORMATS, LOADERS_PATTERNS) | {"pt": ("*.pt",), "npcache": ("*.bin", "*.pt")}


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
        patterns = _PATTERNS.get(load_format, LOADERS_PATTERNS)
        files = files_in(model_folder(source, model.revision, loading.download_dir), patterns)
        if files and source != model.model:  # Only some loaders heed `model_weights`, so both places count.
            files += files_in(model_folder(model.model, model.revision, loading.download_dir), patterns)
    else:
        advice = "" if has_random_weights else ': set "identity_text", and change it whenever the weights change'
        raise ConfigError(
            f"StrataTier identifies a model by its weight files, and load_format={load_format} uses none{advice}"
        )
    if not files:
        raise ConfigError(f"StrataTier identifies a model by its weight files, and finds none in use for {source}")
    return files
