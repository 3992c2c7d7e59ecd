"""Parks slot files as rows and states, and builds the file of any stored prefix."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ...cache import TieredCache
from ...results import Matched, Parked, Restored
from .codec import Arrays, Codec
from .slot_file import SlotFile
from .tokens import Tokens

_ATTEMPTS = 3


class RowStore:
    def __init__(self, cache: TieredCache, codec: Codec) -> None:
        self._cache, self.codec = cache, codec

    def match(self, prompt: Tokens, salt: bytes) -> Matched:
        return self._cache.match(prompt.ids.view(np.uint32), media=prompt.media, salt=salt)

    def trace(self, prompt: Tokens, salt: bytes) -> None:
        self._cache._trace(prompt.ids.view(np.uint32), prompt.media, salt)

    def park(self, file: SlotFile, salt: bytes, limits: Mapping[int, bool], title: str | None = None) -> None:
        """Park the longest prefix within each limit.

        A limit's value says whether to keep its state from thinning. That lasts until a later one is kept, except for
        a conversation's first, which is its system prompt's.
        """
        base: Parked | None = None
        for limit, keep in sorted(limits.items()):
            least = max(self.codec.least_tokens, base.tokens + (not keep) if base else 0)
            if (snapshot := self.codec.snapshot(file, limit)) and len(snapshot.tokens) >= least:
                tokens, kv, state = snapshot
                ids = tokens.ids.view(np.uint32)
                base = self._cache.park(
                    ids, kv, state or None, media=tokens.media, salt=salt, base=base, keep=keep, title=title
                )
                if keep:
                    self._cache._unkeep_earlier(base)

    def rebuild(self, prompt: Tokens, salt: bytes, match: Matched, path: Path) -> Restored | None:
        """The file is whole only if the result is not None. A truncated one would abort the engine."""
        results: list[Restored] = []

        def fill(kv: Arrays, state: Arrays) -> None:
            ids = np.append(tokens.ids, np.int32(0)).view(np.uint32)  # A match ends before the prompt's last token.
            results.append(self._cache.restore(ids, kv, state or None, media=tokens.media, salt=salt))

        length, missing = match.tokens, match.missing
        while length and len(results) < _ATTEMPTS:
            tokens = prompt.cut(0, length)
            self.codec.rebuild(path, tokens, not missing, fill)
            if results[-1].tokens == length and not results[-1].missing:
                return results[-1]
            length, missing = results[-1].tokens, missing or results[-1].missing  # A block was damaged or evicted.
        return None
