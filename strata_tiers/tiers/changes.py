"""A small file that describes the catalog's latest commits, and is read without any lock.

SQLite lets nobody read during a commit. From this file a lookup can tell that it has missed nothing, or nothing that
concerns it, and so need not wait. It also names the deleted rows, which the catalog itself shows only to a full scan.
It is never synced and never needed: whoever finds a gap in it reads the catalog.
"""

from __future__ import annotations

import json
import secrets
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

import xxhash

from .catalog import Header
from .directory import CHANGES, open_private
from .record import Record

T = TypeVar("T")

# The file is a seal in hex and then JSON, padded with spaces. Its size is fixed, so it never needs truncating.
_FILE_BYTES = 8192
_SEAL_BYTES = 16
_LONGEST_LIST_BYTES = _FILE_BYTES // 4
_READ_TRIES = 3


def mark(key: bytes) -> str:
    """Enough of a key to tell that a commit may concern it."""
    return key[:4].hex()


class Touched(NamedTuple):
    """The keys of the entries at which a commit changes what a lookup finds."""

    gone: set[bytes]  # The topmost entries that it removes, or moves to other slots.
    grown: set[bytes]  # The entries on which it hangs new ones.


def keys_touched(old: Mapping[bytes, Record], put: Sequence[Record], remove: Collection[bytes]) -> Touched:
    """`old` has the catalog's rows before the commit."""
    moved = {new.key for new in put if new.key in old and old[new.key].places != new.places}
    gone = moved.union(remove)
    parents_of_added = {new.key: new.parent for new in put if new.key not in old}
    return Touched(
        gone={key for key in gone if key in old and old[key].parent not in gone},
        grown=set(parents_of_added.values()) - parents_of_added.keys(),
    )


class Commit(NamedTuple):
    """A list is None if it was too long for the file."""

    before: int  # The catalog's version.
    author: str  # Random, and different for each open cache.
    deleted: list[list[int]] | None  # Ranges of sequence numbers, each as its first and its end.
    gone: list[str] | None  # Marks of the topmost entries that were removed or moved.
    grown: list[str] | None  # Marks of the entries that got new children.


class Changes(NamedTuple):
    """The commits that led up to a version of the catalog."""

    epoch: str = ""
    version: int = 0
    commits: Sequence[Commit] = ()

    @classmethod
    def parse(cls, content: bytes) -> Changes:
        if not content:
            return cls()
        epoch, version, commits = json.loads(content)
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
        self.path = directory / CHANGES
        self.author = secrets.token_hex(4)

    def read(self) -> bytes:
        """Its content, or nothing if it cannot be had."""
        with suppress(OSError):
            for _ in range(_READ_TRIES):  # A read can catch half of a write.
                data = self.path.read_bytes().rstrip()
                if data[:_SEAL_BYTES] == xxhash.xxh3_64_hexdigest(data[_SEAL_BYTES:]).encode():
                    return data[_SEAL_BYTES:]
        return b""

    def append(self, before: Header, after: Header, deleted_rows: Iterable[int], touched: Touched) -> None:
        """Log the commit that led from one header to the other. Needs the catalog lock, as `write` does."""
        commit = Commit(
            before=before.version,
            author=self.author,
            deleted=_unless_too_long(_as_ranges(deleted_rows)),
            gone=_unless_too_long([mark(key) for key in touched.gone]),
            grown=_unless_too_long([mark(key) for key in touched.grown]),
        )
        earlier = Changes.parse(self.read())
        if earlier.end_at(before):
            self.write(after, [*earlier.commits, commit])
        else:
            self.write(after, [commit])

    def write(self, header: Header, commits: list[Commit]) -> None:
        """The oldest commits are left out until the rest fit."""
        content = _text([header.epoch, header.version, commits])
        while len(content) > _FILE_BYTES - _SEAL_BYTES:
            del commits[: 1 + len(commits) // 8]
            content = _text([header.epoch, header.version, commits])
        seal = xxhash.xxh3_64_hexdigest(content).encode()
        with suppress(OSError), open(open_private(self.path), "wb", buffering=0) as file:  # A full disk leaves a gap.
            file.write((seal + content).ljust(_FILE_BYTES))


def _text(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _as_ranges(numbers: Iterable[int]) -> list[list[int]]:
    ranges: list[list[int]] = []
    for number in sorted(numbers):
        if ranges and ranges[-1][1] == number:
            ranges[-1][1] = number + 1
        else:
            ranges.append([number, number + 1])
    return ranges


def _unless_too_long(items: list[T]) -> list[T] | None:
    return items if len(_text(items)) < _LONGEST_LIST_BYTES else None
