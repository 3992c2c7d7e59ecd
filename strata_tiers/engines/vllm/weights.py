"""The files from which vLLM loads a model's weights."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from ...errors import ConfigError
from ..weight_files import model_folder

_USUAL = ("*.safetensors", "*.bin", "*.pt", "*.gguf")
# For each load format, the patterns that it tries in turn.
_PATTERNS = {"pt": ("*.pt",), "npcache": ("*.bin", "*.pt")} | dict.fromkeys(
    (
        "auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "mistral", "gguf", "bitsandbytes",
        "runai_streamer", "runai_streamer_sharded", "sharded_state",
    ),
    _USUAL,
)  # fmt: skip
_NOT_WEIGHTS = ("training_args.bin", "optimizer.bin", "optimizer.pt", "scheduler.pt", "scaler.pt")


def _files_in(place: Path | None, patterns: tuple[str, ...]) -> list[Path]:
    if place is None or place.is_file():
        return [place] if place else []
    for pattern in patterns:
        files = {path for path in place.glob(pattern) if path.name not in _NOT_WEIGHTS}
        for index in place.glob("*.safetensors.index.json") if pattern == "*.safetensors" else ():
            shards = (place / name for name in json.loads(index.read_bytes())["weight_map"].values())
            files |= {shard for shard in shards if shard.is_file()}  # They may lie in a subfolder.
        if files:
            return sorted(files)
    return []


def _tensorizer_files(settings: Any) -> list[Path]:
    settings = settings if isinstance(settings, dict) else vars(settings)
    settings = settings.get("tensorizer_config", settings)
    if not (uri := settings.get("tensorizer_uri")):
        return sorted(Path(settings["tensorizer_dir"]).glob("*.tensors")) if settings.get("tensorizer_dir") else []
    path = Path(uri)
    return sorted(path.parent.glob(re.sub(r"%\d*d", "*", path.name)))  # A number stands for the rank.


def loaded_files(model: Any, loading: Any, *, vouched_for: bool) -> list[Path]:
    """`vouched_for` accepts the model's own files for a loader that gets its weights from elsewhere."""
    kind, source = str(loading.load_format or "auto"), model.model_weights or model.model
    if kind == "tensorizer":
        files, source = _tensorizer_files(loading.model_loader_extra_config or {}), "its tensorizer_uri"
    elif kind in _PATTERNS or (vouched_for and kind != "dummy"):
        patterns = _PATTERNS.get(kind, _USUAL)
        files = _files_in(model_folder(source, model.revision, loading.download_dir), patterns)
        if files and source != model.model:  # Only some loaders heed `model_weights`.
            files += _files_in(model_folder(model.model, model.revision, loading.download_dir), patterns)
    else:
        advice = "" if kind == "dummy" else ': set "identity_text", and change it whenever the weights change'
        raise ConfigError(
            f"StrataTier identifies a model by its weight files, and load_format={kind} uses none{advice}"
        )
    if not files:
        raise ConfigError(f"StrataTier identifies a model by its weight files, and finds none in use for {source}")
    return files
