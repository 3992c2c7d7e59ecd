"""A small file that describes the catalog's latest commits, and is read without any lock.

SQLite lets nobody read during a commit. From this file a lookup can tell that it has missed nothing, or nothing that
concerns it, and so need not wait. It also names the deleted rows, which the catalog itself shows only to a full scan.
It is never synced and never needed: whoever finds a gap in it reads the catalog.
"""

from __future__ import annotations

import json
import secrets
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, TypeVar

import xxhash

from .catalog import Header
from .directory import CHANGES, open_private

T = TypeVar("T")

_FILE_BYTES = 8192
_SEAL_BYTES = 16


def mark(key: bytes) -> str:
    """Enough of a key to tell that a commit may concern it."""
    return key[:4].hex()


class Commit(NamedTuple):
    """A list is None if it was too long for the file."""

    before: int  # The catalog's version.
    author: str
    deleted: list[list[int]] | None  # Ranges of sequence numbers.
    gone: list[str] | None  # Marks of the topmost entries that were removed or moved.
    grown: list[str] | None  # Marks of the entries that got new children.


class Changes(NamedTuple):
    """The commits that led up to a version of the catalog."""

    epoch: str = ""
    version: int = 0
    commits: Sequence[Commit] = ()

    @classmethod
    def parse(cls, content: bytes) -> Changes:
        epoch, version, commits = json.loads(content) if content else cls()
        return cls(epoch, version, [Commit(*each) for each in commits])

    def end_at(self, header: Header) -> bool:
        return (self.epoch, self.version) == (header.epoch, header.version)

    def since(self, known: Header) -> list[Commit] | None:
        """The commits that followed a header, or None if some are missing."""
        commits = [commit for commit in self.commits if commit.before >= known.version]
        first = commits[0].before if commits else self.version
        return commits if (self.epoch, first) == (known.epoch, known.version) else None


class ChangeLog:
    def __init__(self, directory: Path) -> None:
        self.path, self.author = directory / CHANGES, secrets.token_hex(4)

    def read(self) -> bytes:
        """Its content, or nothing if it cannot be had."""
        with suppress(OSError):
            for _ in range(3):  # A read can catch half of a write.
                data = self.path.read_bytes().rstrip()
                if data[:_SEAL_BYTES] == xxhash.xxh3_64_hexdigest(data[_SEAL_BYTES:]).encode():
                    return data[_SEAL_BYTES:]
        return b""

    def append(self, before: Header, after: Header, rows: Iterable[int], gone: set[bytes], grown: set[bytes]) -> None:
        """Needs the catalog lock, as `write` does."""
        runs = [list(run) for _, run in groupby(enumerate(sorted(rows)), lambda pair: pair[1] - pair[0])]
        deleted = [[run[0][1], run[-1][1] + 1] for run in runs]
        commit = Commit(before.version, self.author, _cut(deleted), _cut([*map(mark, gone)]), _cut([*map(mark, grown)]))
        earlier = Changes.parse(self.read())
        self.write(after, [*(earlier.commits if earlier.end_at(before) else ()), commit])

    def write(self, header: Header, commits: list[Commit]) -> None:
        while len(content := _text([header.epoch, header.version, commits])) > _FILE_BYTES - _SEAL_BYTES:
            del commits[: 1 + len(commits) // 8]
        with suppress(OSError), open(open_private(self.path), "wb", buffering=0) as file:  # A full disk leaves a gap.
            file.write((xxhash.xxh3_64_hexdigest(content).encode() + content).ljust(_FILE_BYTES))


def _text(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _cut(items: list[T]) -> list[T] | None:
    return items if len(_text(items)) < _FILE_BYTES // 4 else None
