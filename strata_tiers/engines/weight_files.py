"""Finds the files that a model was loaded from."""

from __future__ import annotations

from pathlib import Path

import huggingface_hub


def model_folder(name: str, revision: str | None = None, download_dir: str | None = None) -> Path | None:
    """A folder or a file, or the local copy of a hub repository, which may be under `download_dir`."""
    if not name or (place := Path(name).expanduser()).exists():
        return place if name else None
    try:
        config = huggingface_hub.try_to_load_from_cache(name, "config.json", revision=revision)
    except ValueError:  # Not the name of a repository either.
        return None
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    # vLLM puts only the weights there, under the same repository and commit.
    return Path(download_dir, *folder.parts[-3:]).expanduser() if download_dir else folder


def weight_files(name: str) -> list[Path]:
    """The weights that transformers would load."""
    if not (place := model_folder(name)) or place.is_file():
        return [place] if place else []
    patterns = ("*.safetensors", "pytorch_model*.bin", "*.gguf")
    return next((files for pattern in patterns if (files := sorted(place.glob(pattern)))), [])


def cached_revisions(name: str) -> list[list[Path]]:
    """The weights of each revision of a hub repository that has a local copy."""
    if not name or Path(name).expanduser().exists():
        return []
    snapshots = Path(huggingface_hub.constants.HF_HUB_CACHE, "--".join(["models", *name.split("/")]), "snapshots")
    return [files for folder in sorted(snapshots.glob("*")) if (files := weight_files(str(folder)))]
