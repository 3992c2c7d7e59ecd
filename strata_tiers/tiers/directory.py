"""A cache directory's file names, and who may use them."""

from __future__ import annotations

import os
import re
import stat
import sys
from contextlib import suppress
from pathlib import Path

from ..errors import ConfigError
from .catalog import read_header
from .disk import OPEN_FLAGS

CATALOG = "strata-catalog.sqlite"
SET_ASIDE = "strata-catalog.damaged"
CHANGES = "strata-changes"
REMOTE = "strata-remote"
REMOTE_ORIGIN = "strata-remote-origin"
KEY_BYTES = 32

_OURS = re.compile(
    r"strata-(catalog\.(sqlite(-journal|-wal|-shm)?|damaged|lock)|write\.lock|changes|\d+\.slab"
    r"|remote(-origin)?(\.[0-9a-f]{16})?|[0-9a-f]{16}\.(holds|alive))"
)
_SYSTEM_LITTER = re.compile(r"lost\+found|\.DS_Store|Thumbs\.db|desktop\.ini|\.nfs\w+")


def slab_path(directory: Path, slab: int) -> Path:
    return directory / f"strata-{slab:06}.slab"


def own_files(directory: Path, pattern: str) -> list[Path]:
    """The cache's files that match a pattern. A file manager's "strata-000001 copy.slab" is not among them."""
    return [path for path in directory.glob(pattern) if _OURS.fullmatch(path.name)]


def slab_files(directory: Path) -> dict[int, Path]:
    return {int(path.stem.removeprefix("strata-")): path for path in own_files(directory, "strata-*.slab")}


def bytes_used(directory: Path) -> int:
    total = 0
    for path in own_files(directory, "strata-*"):
        with suppress(FileNotFoundError):  # Another process just closed.
            total += path.stat().st_size
    return total


def check_usable(directory: Path) -> None:
    """Refuse a directory of a newer format, or someone else's. Changes nothing."""
    try:
        if not directory.exists():
            return
        read_header(directory / CATALOG)
        names = sorted(os.listdir(directory))
    except ConfigError as error:
        raise ConfigError(f"{directory}: {error}") from None
    except OSError as error:
        raise ConfigError(f"{directory} cannot be the cache directory: {error.strerror}") from error
    foreign = [name for name in names if not _OURS.fullmatch(name) and not _SYSTEM_LITTER.fullmatch(name)]
    if foreign and CATALOG not in names:  # Once it is ours, other programs may leave files there. Those stay.
        raise ConfigError(
            f"{directory} holds files that are not a cache's ({', '.join(foreign[:3])}): choose an empty directory"
        )


def make_private(directory: Path) -> None:
    """Create the directory. It will hold people's prompts, so only its owner may enter."""
    try:
        directory.mkdir(0o700, parents=True, exist_ok=True)
        if os.name == "posix" and stat.S_IMODE(directory.stat().st_mode) & 0o077:
            with suppress(PermissionError):  # Not ours to change; each file is still owner-only.
                directory.chmod(0o700)
    except (PermissionError, FileExistsError, NotADirectoryError, FileNotFoundError) as error:
        raise ConfigError(f"{directory} cannot be the cache directory: {error.strerror}") from error
    check_writable(directory)


def check_writable(directory: Path) -> None:
    """Refuse a directory that cannot be written, or that is not there and cannot be made."""
    nearest = directory
    for path in (directory, *directory.parents):
        if os.path.lexists(path):
            nearest = path
            break
    if not nearest.is_dir():
        fault = "is not a folder"
    elif not os.access(nearest, os.W_OK | os.X_OK):
        fault = "is not writable"
    else:
        return
    subject = "it" if nearest == directory else nearest
    raise ConfigError(f"{directory} cannot be the cache directory: {subject} {fault}")


def give_to_owner(path: Path) -> None:
    """A file that root made in a user's directory would lock that user out."""
    if sys.platform != "win32" and os.geteuid() == 0:
        owner = path.parent.stat()
        if owner.st_uid == 0:
            return
        with suppress(PermissionError):  # A network file system may not let root do it.
            os.chown(path, owner.st_uid, owner.st_gid, follow_symlinks=False)


def open_private(path: Path) -> int:
    """Open a file for writing, and create it if need be, for the directory's owner alone."""
    fd = os.open(path, OPEN_FLAGS | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0), 0o600)
    give_to_owner(path)
    return fd
