"""A cache directory names the bucket that it was last used with, so that `rm` and `doctor` can find that bucket."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from ..tiers.directory import REMOTE, open_private


def bucket_of(directory: Path) -> str | None:
    with suppress(FileNotFoundError):
        return (directory / REMOTE).read_text("utf-8", "replace").strip() or None
    return None


def note_bucket(directory: Path, url: str) -> None:
    with suppress(OSError):  # Such as a full disk, which must not keep an engine from starting.
        if bucket_of(directory) != url:
            with open(open_private(directory / REMOTE), "wb") as file:
                file.truncate(file.write(f"{url}\n".encode()))
