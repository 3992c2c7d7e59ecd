"""What makes KV bytes mean the same thing: the weights, the settings and the images."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import platformdirs
from tqdm import tqdm

from .errors import UsageError
from .layout import is_count

log = logging.getLogger("strata_tiers")

# How long a file system's clock may stand still. It is taken to be coarse if a file's time is in whole seconds.
_TIMESTAMP_TICK_S = 0.02
_COARSE_TIMESTAMP_TICK_S = 2.0
_NS_PER_S = 10**9
_HEX_DIGEST_LENGTH = 64
_READ_BYTES = 1 << 18
_SHOWN_NAME_LENGTH = 24


def canonical_json(value: Any) -> str:
    """The one spelling of a JSON value that goes into keys."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False)


@dataclass(frozen=True, init=False)
class Identity:
    """A model's weights, and every setting that changes its KV. Settings are JSON values, in any order."""

    model: str
    _settings_json: str
    _name: str = field(default="", compare=False, repr=False)  # For `ls`. It is no part of any key.

    def __init__(self, model: str, **settings: Any) -> None:
        if not isinstance(model, str) or not model:
            raise UsageError(f"model must be a non-empty string, such as the weights' digest, not {model!r}")
        for name, value in settings.items():
            try:
                canonical_json(value)
            except (TypeError, ValueError, RecursionError) as error:
                raise UsageError(f"setting {name!r} is not a JSON value: {error}") from None
        object.__setattr__(self, "model", model)
        object.__setattr__(self, "_settings_json", canonical_json(settings))

    @property
    def settings(self) -> dict[str, Any]:
        return json.loads(self._settings_json)

    def _named(self, name: str) -> Identity:
        """Sets the name that `ls` shows, in place, and returns this same identity."""
        object.__setattr__(self, "_name", name)
        return self

    @classmethod
    def from_files(cls, paths: Iterable[str | os.PathLike[str]], **settings: Any) -> Identity:
        """Identify weights by their full content. An unchanged file is hashed once, not at each start."""
        if isinstance(paths, str | os.PathLike):
            paths = [paths]
        if "model" in settings:
            raise UsageError("from_files derives `model` from the files; give the setting another name")
        try:
            files = [Path(path).expanduser() for path in paths]
            digests = sorted(map(_file_digest, files))
        except (OSError, TypeError) as error:
            raise UsageError(f"cannot read the weights: {error}") from error
        if not digests:
            raise UsageError("from_files needs at least one file")
        model = hashlib.sha256("".join(digests).encode()).hexdigest()
        return cls(model, **settings)._named(files[0].name)


@dataclass(frozen=True)
class Media:
    """An image that fills `length` tokens from `start`. The digest covers its pixels or embeddings, and its grid."""

    start: int
    length: int
    digest: bytes

    def __post_init__(self) -> None:
        if not is_count(self.start) or not is_count(self.length, 1):
            raise UsageError(f"media needs start >= 0 and length >= 1, not {self.start!r} and {self.length!r}")
        if not isinstance(self.digest, bytes) or not self.digest:
            raise UsageError(f"a media digest must be non-empty bytes, not {self.digest!r}")


def _fingerprint(path: Path) -> str:
    """A text that changes when the file is written to or replaced."""
    status = path.stat()
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


def _file_digest(path: Path) -> str:
    """The file's SHA-256. A memo in the user's cache folder keeps it, for as long as the fingerprint stays the same."""
    path = path.resolve(strict=True)
    memo = platformdirs.user_cache_path("strata_tiers") / "digests" / hashlib.sha256(bytes(path)).hexdigest()
    fingerprint = _fingerprint(path)
    try:
        remembered_fingerprint, _, digest = memo.read_text("ascii", "replace").partition("=")
        if remembered_fingerprint == fingerprint and len(digest) == _HEX_DIGEST_LENGTH:
            return digest
    except OSError:
        log.debug("no remembered digest for %s", path)

    _wait_for_next_tick(path)
    digest = _hash_file(path)
    if _fingerprint(path) != fingerprint:
        raise UsageError(f"{path} changed while it was being hashed")
    try:
        memo.parent.mkdir(parents=True, exist_ok=True)
        memo.write_text(f"{fingerprint}={digest}")
    except OSError as error:
        log.warning("cannot remember the digest of %s, so each start will hash it: %s", path, error)
    return digest


def _wait_for_next_tick(path: Path) -> None:
    """Returns once a new write would change the file's times. One in the same tick as the last write would not."""
    status = path.stat()
    changed_ns = max(status.st_ctime_ns, status.st_mtime_ns)
    tick_s = _COARSE_TIMESTAMP_TICK_S if changed_ns % _NS_PER_S == 0 else _TIMESTAMP_TICK_S
    remaining_s = changed_ns / _NS_PER_S + tick_s - time.time()
    time.sleep(min(tick_s, max(0.0, remaining_s)))  # The file's time may lie in the future.


def _hash_file(path: Path) -> str:
    digest = hashlib.sha256()
    buffer = memoryview(bytearray(_READ_BYTES))
    label = f"hashing {path.name[:_SHOWN_NAME_LENGTH]}"
    with (
        path.open("rb") as file,
        tqdm(desc=label, total=path.stat().st_size, unit="B", unit_scale=True, delay=1, disable=None) as bar,
    ):
        while size := file.readinto(buffer):
            digest.update(buffer[:size])
            bar.update(size)
    return digest.hexdigest()
