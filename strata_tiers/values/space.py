"""What all stores share: the root of an identity's values, and the way from an engine's key to an entry."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from ..blocks.descriptions import without_text
from ..blocks.entry import Entry
from ..blocks.insertion import Insertion
from ..blocks.keys import OPAQUE, Space, derive
from ..blocks.manager import BlockManager, Get, Lease
from ..config import Config
from ..errors import UsageError
from ..identity import Identity
from ..transfer.views import View, view_of_buffer
from .elsewhere import ValuesElsewhere


class FoundValues(NamedTuple):
    """The answer to a lookup: an entry or None, for each thing that was looked for."""

    entries: list[Entry | None]

    @property
    def ends(self) -> list[Entry]:
        return [entry for entry in self.entries if entry]


def checked_view(buffer: Any, *, writing: bool) -> View:
    """`buffer` is anything that has the buffer protocol."""
    memory = memoryview(buffer)
    if writing and (memory.readonly or not memory.c_contiguous):
        raise UsageError("a value must be contiguous memory, and writable")
    if not memory.c_contiguous:
        raise UsageError("a value must be contiguous memory")
    return view_of_buffer(memory)


def require_size(key: bytes, stored_bytes: int, view: View) -> None:
    if stored_bytes != view.run_bytes:
        raise UsageError(f"the value of {key!r} has {stored_bytes} bytes, and its buffer {view.run_bytes}")


class ValueSpace:
    """All values of one identity. The size of a chunk is a part of the root's key, and is 0 for blobs."""

    def __init__(self, manager: BlockManager, config: Config, identity: Identity, chunk_bytes: int) -> None:
        self.manager = manager
        self.keeps_titles = config.titles
        self.chunk_bytes = chunk_bytes
        self.space = Space(identity, config.identity_text, {"opaque": chunk_bytes}, manager.block_bytes)
        self.root_key = self.space.root_key(b"")
        self.elsewhere = ValuesElsewhere()  # The backend that makes a space may change it.

    def entry_key(self, key: bytes) -> bytes:
        return derive(OPAQUE, self.root_key, key)

    def get(self, key: bytes) -> Entry | None:
        """Takes no lock, and asks no other process."""
        return self.manager.get(self.entry_key(key))

    def last_cached(self, chains: Iterable[Sequence[bytes]], get: Get) -> FoundValues:
        """For each chain of keys, the entry of the last key that is cached."""
        entries: list[Entry | None] = []
        for keys in chains:
            entry = None
            for key in reversed(keys):
                if entry := get(self.entry_key(key)):
                    break
            entries.append(entry)
        return FoundValues(entries)

    def look_up(self, chains: Sequence[Sequence[bytes]], lease: Lease) -> FoundValues:
        """The same among every process's entries. What is found is leased."""
        return self.manager.lookup(partial(self.last_cached, chains), lease)

    def begin(self, insertion: Insertion, ends: Iterable[Entry]) -> Entry:
        """Begin to insert under the root, which is returned, or under these entries."""
        return insertion.begin(self.space.new_root(b""), ends)

    def title_to_keep(self, description: bytes) -> bytes:
        """A fetched value may have a title, though this machine stores none."""
        return description if self.keeps_titles else without_text(description)

    def refresh(self) -> None:
        """Catch up with other processes."""
        with self.manager.gate:
            self.manager.refresh()
