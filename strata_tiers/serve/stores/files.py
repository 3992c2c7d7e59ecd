"""Keeps the newest whole file of each conversation, under the digest of its messages."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from ...cache import Label
from ...config import Config
from ...engines.servers import mapping
from ...results import Usage
from ...values import BlobStore
from ..clients.conversation import TEXT_BYTES_A_TOKEN, Conversation

_MOST_BUCKET_PROBES = 15


@dataclass(frozen=True)
class StoredFile:
    key: bytes
    messages: int  # How many of the conversation's it has.
    size_bytes: int


class FileStore:
    def __init__(self, blobs: BlobStore, config: Config) -> None:
        self._blobs = blobs
        self.min_tokens = config.min_tokens
        self._least_gain_bytes = config.remote_min_tokens * TEXT_BYTES_A_TOKEN

    def find(self, conversation: Conversation, salt: bytes, held_messages: int) -> StoredFile | None:
        """The file of its latest turn, if that is later than what the slot holds."""
        counts = self._stored_here(conversation, salt)
        if self._blobs.can_ask_elsewhere:
            counts += self._in_bucket(conversation, salt, max([held_messages, *counts]))
        count = max(counts, default=0)
        if count <= held_messages:
            return None
        key = _key(conversation, salt, count)
        size = self._blobs.size(key)
        return StoredFile(key, count, size) if size else None

    def _stored_here(self, conversation: Conversation, salt: bytes) -> list[int]:
        """The numbers of messages of those of its turns that have a file."""
        counts = range(1, len(conversation.digests) + 1)
        present = self._blobs.stored_here([_key(conversation, salt, count) for count in counts])
        return [count for count, is_here in zip(counts, present, strict=True) if is_here]

    def _in_bucket(self, conversation: Conversation, salt: bytes, have_messages: int) -> list[int]:
        """Each question to the bucket is a request. So ask only for the last turns, and only if they add enough."""
        have_bytes = conversation.ends[have_messages - 1] if have_messages else 0
        counts = []
        for count in range(have_messages + 1, len(conversation.digests) + 1):
            was_a_request = conversation.roles[count : count + 1] in ([], ["assistant"])
            if was_a_request and conversation.ends[count - 1] - have_bytes >= self._least_gain_bytes:
                counts.append(count)
        counts = counts[-_MOST_BUCKET_PROBES:]
        present = self._blobs.has_elsewhere([_key(conversation, salt, count) for count in counts])
        return [count for count, is_there in zip(counts, present, strict=True) if is_there]

    def load(self, stored: StoredFile, path: Path) -> Usage | None:
        """Returns what was read from each tier, or None if the file was damaged or has been evicted."""
        return self._blobs.load(stored.key, mapping.create(path, [stored.size_bytes]))

    def reject(self, stored: StoredFile) -> None:
        """Our engine has refused this file. It stays in the bucket, for machines whose engines take it."""
        self._blobs.reject(stored.key)

    def store(self, conversation: Conversation, salt: bytes, path: Path, tokens: int, label: Label) -> None:
        """The conversation's older files go once the new one is durable."""
        key = _key(conversation, salt, len(conversation.digests))
        older = {_key(conversation, salt, count) for count in self._stored_here(conversation, salt)}
        if key in older:  # The same messages again, with another reply.
            self._blobs.drop([key])
            older.remove(key)
        is_stored = self._blobs.put(key, mapping.mapped(path), tokens=max(1, tokens), title=label)
        if is_stored and older and not self._blobs.is_over_budget:
            self._blobs.wait()
            self._blobs.drop(older, superseded=True)


def _key(conversation: Conversation, salt: bytes, messages: int) -> bytes:
    return salt + conversation.digests[messages - 1]
