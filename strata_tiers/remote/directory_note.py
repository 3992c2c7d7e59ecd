"""A cache directory names the bucket that it was last used with, so that `rm` and `doctor` can find that bucket.

A copy of the directory has the same note, and `rm` on a backup must not empty the bucket that is in use. So a second
file ties the note to the directory in which it was written, by facts that no copy keeps.
"""

from __future__ import annotations

import enum
import json
import logging
import os
import secrets
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from ..tiers.directory import REMOTE, REMOTE_ORIGIN, open_private

log = logging.getLogger("strata_tiers")

_MOST_TRIES = 4


class Provenance(enum.Enum):
    """What a directory is to its note."""

    ORIGINAL = "the note was written in it"
    COPY = "the note was written in another directory"
    UNKNOWN = "an earlier release wrote the note, or something has touched it since"


@dataclass(frozen=True)
class _Origin:
    """Where a note is. `cp`, `rsync` and `tar` give it another inode, and a hard link to it changes its ctime."""

    inode: int
    ctime_ns: int
    # A file system's snapshot keeps the two above, and changes both of these. A rename or a container's bind mount
    # changes only the path, and a reboot only the device.
    path: str
    device: int


def bucket_of(directory: Path) -> str | None:
    with suppress(FileNotFoundError):
        return (directory / REMOTE).read_text("utf-8", "replace").strip() or None
    return None


def provenance_of(directory: Path) -> Provenance:
    """For a directory that has a note."""
    recorded = _recorded_origin(directory)
    if recorded is None:
        return Provenance.UNKNOWN
    actual = _actual_origin(directory)
    if actual.inode != recorded.inode:
        return Provenance.COPY
    is_same_path = actual.path == recorded.path
    if actual.ctime_ns != recorded.ctime_ns:
        # `chmod`, `chown` and `cp -al` do this to the original too, which must not pass for a mere copy.
        return Provenance.UNKNOWN if is_same_path else Provenance.COPY
    if is_same_path or actual.device == recorded.device:
        return Provenance.ORIGINAL
    return Provenance.COPY


def note_bucket(directory: Path, url: str) -> None:
    """An engine is starting on the directory, which makes it an original even if it was a copy."""
    try:
        if bucket_of(directory) != url or _recorded_origin(directory) != _actual_origin(directory):
            _write_note(directory, url)
    except OSError as error:  # Such as a full disk, which must not keep an engine from starting.
        log.warning("cannot note the bucket in %s (%s): `rm` there will need --remote", directory, error.strerror)


def _write_note(directory: Path, url: str) -> None:
    (directory / REMOTE_ORIGIN).unlink(missing_ok=True)  # After a failure below, it would call this directory a copy.
    _replace(directory / REMOTE, url)
    for _ in range(_MOST_TRIES):
        origin = _actual_origin(directory)
        _replace(directory / REMOTE_ORIGIN, json.dumps(asdict(origin)))
        if _actual_origin(directory) == origin:  # Otherwise an engine that starts beside us has replaced the note.
            return


def _actual_origin(directory: Path) -> _Origin:
    note = (directory / REMOTE).stat()
    return _Origin(note.st_ino, note.st_ctime_ns, str(directory.resolve()), note.st_dev)


def _recorded_origin(directory: Path) -> _Origin | None:
    try:
        return _Origin(**json.loads((directory / REMOTE_ORIGIN).read_bytes()))
    except (FileNotFoundError, TypeError, ValueError):
        return None


def _replace(path: Path, line: str) -> None:
    """Never in place, because a copy that was made with hard links shares the old file."""
    new = path.with_name(f"{path.name}.{secrets.token_hex(8)}")
    try:
        with open(open_private(new), "wb") as file:
            file.write(f"{line}\n".encode())
            file.flush()
            os.fsync(file.fileno())
        os.replace(new, path)
    finally:
        new.unlink(missing_ok=True)
