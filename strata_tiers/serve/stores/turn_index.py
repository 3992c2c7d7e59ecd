"""Finds what is stored for a conversation's earlier requests, where only their messages can tell them apart.

Each request is named by the digest of all its messages. A later request of the same conversation begins with those
messages, so it can work out the names of all earlier ones. Here a request is given by its number of messages.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...config import Config
from ...values import BlobStore
from ..clients.conversation import TEXT_BYTES_A_TOKEN, Conversation

_MOST_BUCKET_PROBES = 15


def key_of(conversation: Conversation, salt: bytes, messages: int) -> bytes:
    """The key of the request that had so many of these messages. It is part of the on-disk format."""
    return salt + conversation.digests[messages - 1]


def requests_after(conversation: Conversation, messages: int) -> range:
    """Each number of messages past this one at which a request may have ended."""
    return range(messages + 1, len(conversation.digests) + 1)


class TurnIndex:
    def __init__(self, blobs: BlobStore, config: Config) -> None:
        self._blobs = blobs
        self._least_gain_bytes = config.remote_min_tokens * TEXT_BYTES_A_TOKEN

    def stored(self, conversation: Conversation, salt: bytes, among: Sequence[int], held_messages: int) -> list[int]:
        """Those requests `among` these that have a blob, here or in the bucket, in order.

        The engine has `held_messages` already, so the bucket is asked only for what adds enough to those.
        """
        counts = self.stored_here(conversation, salt, among)
        if self._blobs.can_ask_elsewhere:
            counts += self._in_bucket(conversation, salt, among, max([held_messages, *counts]))
        return counts

    def stored_here(self, conversation: Conversation, salt: bytes, among: Sequence[int]) -> list[int]:
        present = self._blobs.stored_here([key_of(conversation, salt, count) for count in among])
        return [count for count, is_here in zip(among, present, strict=True) if is_here]

    def _in_bucket(
        self, conversation: Conversation, salt: bytes, among: Sequence[int], have_messages: int
    ) -> list[int]:
        """Each question to the bucket is a request. So ask only for the last turns, and only if they add enough."""
        have_bytes = conversation.ends[have_messages - 1] if have_messages else 0
        counts = []
        for count in among:
            # A request ends before a reply, or at the end of the messages.
            was_a_request = conversation.roles[count : count + 1] in ([], ["assistant"])
            adds_enough = conversation.ends[count - 1] - have_bytes >= self._least_gain_bytes
            if count > have_messages and was_a_request and adds_enough:
                counts.append(count)
        counts = counts[-_MOST_BUCKET_PROBES:]
        present = self._blobs.has_elsewhere([key_of(conversation, salt, count) for count in counts])
        return [count for count, is_there in zip(counts, present, strict=True) if is_there]
