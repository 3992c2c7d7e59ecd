"""Keeps the newest whole file of each conversation, under the digest of its messages."""

from __future__ import annotations

import abc
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ...cache import Label
from ...config import Config
from ...engines.servers import mapping
from ...results import Usage
from ...values import BlobStore
from ..clients.conversation import Conversation
from .turn_index import TurnIndex, key_of, requests_after


@dataclass(frozen=True)
class StoredFile(abc.ABC):
    """The slot as it was after one of a conversation's requests."""

    messages: int  # How many that request had.
    size_bytes: int
    tokens: int  # It is 0 if that is not known.

    @abc.abstractmethod
    def write_to(self, path: Path) -> Usage | None:
        """Returns what was read from each tier, or None if the file was damaged or has been evicted."""

    @abc.abstractmethod
    def reject(self) -> None:
        """Our engine has refused this file. It stays in the bucket, for machines whose engines take it."""


@dataclass(frozen=True)
class _WholeFile(StoredFile):
    blobs: BlobStore
    key: bytes

    def write_to(self, path: Path) -> Usage | None:
        return self.blobs.load(self.key, mapping.create(path, [self.size_bytes]))

    def reject(self) -> None:
        self.blobs.reject(self.key)


class FileStore:
    def __init__(self, blobs: BlobStore, config: Config) -> None:
        self._blobs = blobs
        self._index = TurnIndex(blobs, config)
        self.min_tokens = config.min_tokens

    def find(self, conversation: Conversation, salt: bytes, held_messages: int) -> StoredFile | None:
        """The file of its latest turn, if that is later than what the slot holds."""
        counts = self._index.stored(conversation, salt, requests_after(conversation, held_messages), held_messages)
        if not counts:
            return None
        key = key_of(conversation, salt, counts[-1])
        size = self._blobs.size(key)
        return _WholeFile(counts[-1], size, tokens=0, blobs=self._blobs, key=key) if size else None

    def store(self, conversation: Conversation, salt: bytes, path: Path, tokens: int, label: Label) -> None:
        key = key_of(conversation, salt, len(conversation.digests))
        older = self._keys_here(conversation, salt)
        if key in older:  # The same messages again, with another reply.
            self._blobs.drop([key])
            older.remove(key)
        if self._blobs.put(key, mapping.mapped(path), tokens=max(1, tokens), title=label):
            self._drop_superseded(older, self._blobs.wait)

    def drop_all_of(self, conversation: Conversation, salt: bytes, wait_until_durable: Callable[[], None]) -> None:
        """The conversation has been stored in another way, which `wait_until_durable` waits for."""
        self._drop_superseded(self._keys_here(conversation, salt), wait_until_durable)

    def _keys_here(self, conversation: Conversation, salt: bytes) -> set[bytes]:
        counts = self._index.stored_here(conversation, salt, requests_after(conversation, 0))
        return {key_of(conversation, salt, count) for count in counts}

    def _drop_superseded(self, keys: set[bytes], wait_until_durable: Callable[[], None]) -> None:
        """A conversation's older files go only once what takes their place would survive a crash."""
        if keys and not self._blobs.is_over_budget:
            wait_until_durable()
            self._blobs.drop(keys, superseded=True)
