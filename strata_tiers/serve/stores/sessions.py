"""Parks Strata's session files as rows and states, and writes them again for a later request.

The cache finds rows by their tokens, but Strata does not say what tokens it will make of a request. So each file's
outline, which has its tokens, is kept as a blob under the digest of the request's messages:

    a request's messages -> the outline of an earlier request's file -> its tokens -> its rows and its state

The cache thins and evicts states as for any model. An outline whose state has gone is passed over, and is dropped at
the conversation's next park.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...backend import Backend
from ...cache import Label, TieredCache
from ...config import Config
from ...engines.servers import mapping
from ...engines.servers.file_bytes import NamedArrays
from ...engines.servers.scratch import Scratch
from ...engines.strata.session_file import Outline, check_rebuilding, outline_of
from ...identity import Identity
from ...results import Restored, Usage
from ...values import BlobStore
from ..clients.conversation import Conversation
from .files import StoredFile
from .turn_index import TurnIndex, key_of, requests_after


def _masked(data: bytes, key: bytes) -> bytes:
    """Masks an outline, or unmasks it.

    An outline has all of a conversation's tokens. `strata-tiers rm` finds it by that conversation's title or session,
    and there may be neither. The cache stores only a hash of a blob's key. So what stays behind can be read only by
    someone who has the messages anyway.
    """
    mask = hashlib.shake_256(b"outline" + key).digest(len(data))
    return (np.frombuffer(data, np.uint8) ^ np.frombuffer(mask, np.uint8)).tobytes()


@dataclass(frozen=True)
class _StoredSession(StoredFile):
    outline: Outline
    cache: TieredCache
    salt: bytes
    outlines: BlobStore
    key: bytes

    def write_to(self, path: Path) -> Usage | None:
        results: list[Restored] = []

        def fill(rows: NamedArrays, state: NamedArrays) -> None:
            results.append(self.cache.restore(self.outline.tokens, rows, state, salt=self.salt))

        has_own_state = self.outline.rebuild(path, fill)
        return results[0].usage if has_own_state and results[0].tokens == self.tokens - 1 else None

    def reject(self) -> None:
        self.outlines.reject(self.key)


class SessionStore:
    def __init__(self, backend: Backend, config: Config, identity: Identity, scratch: Scratch) -> None:
        """`identity` is that of the engine's whole files."""
        self._backend = backend
        self._config = config
        self._identity = identity
        self._scratch = scratch
        self._outlines = backend.blobs(self._identity_with(outlines=1))
        self._index = TurnIndex(self._outlines, config)
        self._caches: dict[str, TieredCache] = {}  # By `_kind_of`, as is the next.
        self._trusted_kinds: set[str] = set()
        self._fingerprints: str | None = None  # Those that the engine writes now, once it has saved a file.

    def _identity_with(self, **settings: object) -> Identity:
        return Identity(self._identity.model, **self._identity.settings, **settings)._named(self._identity._name)

    def _cache_for(self, outline: Outline) -> TieredCache:
        """Only a file shows the engine's layout, and its fingerprints of the model and the settings."""
        kind = _kind_of(outline)
        if kind not in self._caches:
            identity = self._identity_with(fingerprints=outline.fingerprints)
            self._caches[kind] = TieredCache(self._config, identity, outline.layout, _backend=self._backend)
        return self._caches[kind]

    def _outline_at(self, key: bytes) -> Outline | None:
        data = self._outlines.get(key)
        return Outline.unpacked(_masked(data, key)) if data else None

    def find(
        self, conversation: Conversation, salt: bytes, among: Sequence[int], held_messages: int
    ) -> StoredFile | None:
        """The file of the latest request `among` these. They all have more than the engine's `held_messages`."""
        return self._latest(conversation, salt, self._index.stored(conversation, salt, among, held_messages))

    def find_here(self, conversation: Conversation, salt: bytes, among: Sequence[int]) -> StoredFile | None:
        """The same without a search of the bucket."""
        return self._latest(conversation, salt, self._index.stored_here(conversation, salt, among))

    def _latest(self, conversation: Conversation, salt: bytes, requests: Sequence[int]) -> StoredFile | None:
        for messages in reversed(requests):
            key = key_of(conversation, salt, messages)
            outline = self._outline_at(key)
            if not outline or self._fingerprints not in (None, outline.fingerprints):
                continue
            cache, tokens = self._cache_for(outline), len(outline.tokens)
            if cache.match(outline.tokens, salt=salt).tokens == tokens - 1:
                self._trusted_kinds.add(_kind_of(outline))  # It was checked before it was parked.
                return _StoredSession(messages, outline.size, tokens, outline, cache, salt, self._outlines, key)
        return None

    def has(self, conversation: Conversation, salt: bytes) -> bool:
        """Whether the file of this very request is stored here."""
        return self.find_here(conversation, salt, [len(conversation.digests)]) is not None

    def store(self, conversation: Conversation, salt: bytes, path: Path, label: Label, *, keep: bool) -> bool:
        """Returns whether there was room for it. Raises UnknownLayout, with nothing stored, if it cannot be divided.

        `keep` exempts its state from thinning, until the conversation has two later states that are kept.
        """
        data = mapping.mapped(path)
        outline = outline_of(data)
        if _kind_of(outline) not in self._trusted_kinds:
            rebuilt = self._scratch.new(outline.size)
            try:
                check_rebuilding(outline, data, rebuilt.path)
            finally:
                rebuilt.remove()
            self._trusted_kinds.add(_kind_of(outline))
        self._fingerprints = outline.fingerprints
        # A request that failed leaves an earlier one's tokens. A second state for those would void that one's outline.
        earlier = self.find_here(conversation, salt, requests_after(conversation, 0)[:-1])
        if isinstance(earlier, _StoredSession) and np.array_equal(earlier.outline.tokens, outline.tokens):
            return True
        # The cache never matches a prompt's last token, and the rows do not have that token either.
        tokens = outline.tokens[:-1]
        rows, state = outline.rows_of(data), outline.state_of(data)
        parked = self._cache_for(outline).park(tokens, rows, state, salt=salt, keep=keep, title=label)
        if parked.tokens < len(tokens):
            return False
        key = key_of(conversation, salt, len(conversation.digests))
        if self._outlines.stored_here([key])[0]:  # The same messages again, with another reply.
            self._outlines.drop([key])
        if not self._outlines.put(key, _masked(outline.packed(), key), title=label):
            return False
        self._tidy_earlier(conversation, salt, has_kept=keep)
        return True

    def wait(self) -> None:
        """Return once all that was stored is durable."""
        self._outlines.wait()

    def _tidy_earlier(self, conversation: Conversation, salt: bytes, *, has_kept: bool) -> None:
        """Drops the outlines whose states have gone, and leaves older kept states to thinning."""
        earlier = self._index.stored_here(conversation, salt, requests_after(conversation, 0)[:-1])
        # An edit of the person's last words goes on from the question before them, so that one's state stays kept.
        previous_question = max((each for each in earlier if not conversation.was_in_tool_loop(each)), default=0)
        useless = []
        for messages in earlier:
            key = key_of(conversation, salt, messages)
            if not (outline := self._outline_at(key)):
                continue
            cache = self._cache_for(outline)
            match = cache.match(outline.tokens, salt=salt)
            if match.tokens < len(outline.tokens) - 1:
                if match.reason != "timeout":  # Otherwise the bucket may still have it.
                    useless.append(key)
            elif has_kept and messages < previous_question:
                cache._unkeep(outline.tokens[:-1], salt)
        if useless:
            self._outlines.drop(useless, superseded=True)


def _kind_of(outline: Outline) -> str:
    """Files of one kind have one identity and one layout."""
    return outline.fingerprints + repr(outline.layout)
