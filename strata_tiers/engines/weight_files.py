"""Finds the files that a model was loaded from."""

from __future__ import annotations

from pathlib import Path

import huggingface_hub


def weight_files(name: str, revision: str | None = None, download_dir: str | None = None) -> list[Path]:
    """The weights in a folder, or in the local copy of a hub repository, which may be under `download_dir`."""
    folder = Path(name).expanduser()
    if folder.is_file():
        return [folder]
    if name and not folder.exists():
        try:
            config = huggingface_hub.try_to_load_from_cache(name, "config.json", revision=revision)
        except ValueError:  # Not the name of a repository either.
            return []
        if isinstance(config, str):
            folder = Path(config).parent
            if download_dir:  # vLLM puts only the weights there, under the same repository and commit.
                folder = Path(download_dir, *folder.parts[-3:]).expanduser()
    for pattern in ("*.safetensors", "pytorch_model*.bin", "*.gguf") if name else ():
        if files := sorted(folder.glob(pattern)):
            return files
    return []
