"""Finds the files that a model was loaded from."""

from __future__ import annotations

import json
from pathlib import Path

import huggingface_hub

_WEIGHT_PATTERNS = ("*.safetensors", "pytorch_model*.bin", "*.gguf")  # In the order in which transformers prefers them.
LOADERS_PATTERNS = ("*.safetensors", "*.bin", "*.pt", "*.gguf")  # The same for the loaders of vLLM and SGLang.
_NOT_WEIGHTS = ("training_args.bin", "optimizer.bin", "optimizer.pt", "scheduler.pt", "scaler.pt")


def model_folder(
    name: str, revision: str | None = None, download_dir: str | None = None, *, marker: str = "config.json"
) -> Path | None:
    """Where a model lies on this machine, or None if it is not here.

    `name` is a path, which may be that of a single file, or the name of a hub repository that has a local copy.
    Such a copy is found by its file `marker`.
    """
    if not name:
        return None
    path = Path(name).expanduser()
    if path.exists():
        return path
    try:
        config = huggingface_hub.try_to_load_from_cache(name, marker, revision=revision)
    except ValueError:  # Not the name of a repository either.
        return None
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    if download_dir:
        # vLLM puts only the weights there, under the same "models--name/snapshots/commit" as in the hub's cache.
        return Path(download_dir, *folder.parts[-3:]).expanduser()
    return folder


def _indexed_shards(folder: Path) -> set[Path]:
    """The files that a safetensors index names. They may lie in a subfolder."""
    shards = set()
    for index in folder.glob("*.safetensors.index.json"):
        for name in set(json.loads(index.read_bytes())["weight_map"].values()):
            if (folder / name).is_file():
                shards.add(folder / name)
    return shards


def files_in(place: Path | None, patterns: tuple[str, ...]) -> list[Path]:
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


def weight_files(name: str) -> list[Path]:
    """The weights that transformers would load."""
    place = model_folder(name)
    if place is None:
        return []
    if place.is_file():
        return [place]
    for pattern in _WEIGHT_PATTERNS:
        if files := sorted(place.glob(pattern)):
            return files
    return []


def cached_revisions(name: str) -> list[list[Path]]:
    """The weights of each revision of a hub repository that has a local copy."""
    if not name or Path(name).expanduser().exists():
        return []
    repository = Path(huggingface_hub.constants.HF_HUB_CACHE, "models--" + name.replace("/", "--"))
    revisions = [weight_files(str(folder)) for folder in sorted((repository / "snapshots").glob("*"))]
    return [files for files in revisions if files]
