"""Parks slot files as rows and states, and builds the file of any stored prefix."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ...cache import Label, TieredCache
from ...engines.servers.file_bytes import Array, NamedArrays
from ...engines.servers.row_codec import AnyCodec, ParsedFile
from ...engines.servers.tokens import Tokens
from ...results import Matched, Parked, Restored

_ATTEMPTS = 3


@dataclass(frozen=True, order=True)
class Stop:
    """A place from which a later prompt will go on. The longest prefix that a file has up to there is parked.

    `keep` exempts its state from thinning, until a later state of the conversation is kept. The states of a
    conversation's opening stay exempt, because other conversations share them.
    """

    tokens: int
    keep: bool = False


def _ids(tokens: Tokens) -> NDArray[np.uint32]:
    return tokens.ids.view(np.uint32)


def _with_one_more(tokens: Tokens) -> NDArray[np.uint32]:
    """The cache never matches a prompt's last token, because the engine has to read one."""
    return np.append(_ids(tokens), np.uint32(0))


class RowStore:
    def __init__(self, cache: TieredCache, codec: AnyCodec) -> None:
        self._cache, self.codec = cache, codec

    def match(self, prompt: Tokens, salt: bytes, *, with_last_token: bool = False) -> Matched:
        ids = _with_one_more(prompt) if with_last_token else _ids(prompt)
        return self._cache.match(ids, media=prompt.media, salt=salt)

    def stored_after_match(self, prompt: Tokens, salt: bytes, count: int) -> NDArray[np.int32]:
        """Up to `count` tokens with which the closest stored conversation goes on, from where the prompt leaves it."""
        return np.frombuffer(self._cache._stored_after_match(_ids(prompt), prompt.media, salt, count), np.int32)

    def trace(self, prompt: Tokens, salt: bytes) -> None:
        self._cache._trace(_ids(prompt), prompt.media, salt)

    def park(
        self, file: ParsedFile, salt: bytes, stops: Iterable[Stop], label: Label | None = None, opening_tokens: int = 0
    ) -> None:
        base: Parked | None = None
        for stop in sorted(stops):
            snapshot = self.codec.snapshot(file, stop.tokens)
            if not snapshot or (base and base.tokens == len(snapshot.tokens) and not stop.keep):
                continue
            tokens = snapshot.tokens
            base = self._cache.park(
                _ids(tokens), snapshot.kv, snapshot.state or None, media=tokens.media, salt=salt, base=base,
                keep=stop.keep, title=label,
            )  # fmt: skip
            if stop.keep:
                self._cache._unkeep_earlier(base, after=opening_tokens)

    def rebuild(
        self,
        prompt: Tokens,
        salt: bytes,
        match: Matched,
        path: Path,
        take_mapping: Callable[[Array], None] | None = None,
    ) -> Restored | None:
        """The file is whole only if the result is not None. A truncated one would abort the engine.

        `take_mapping` is given the whole file's mapping, for a caller that would rather unmap it later.
        """
        results: list[Restored] = []

        def fill(kv: NamedArrays, state: NamedArrays) -> None:
            results.append(
                self._cache.restore(_with_one_more(tokens), kv, state or None, media=tokens.media, salt=salt)
            )

        length, with_draft = match.tokens, not match.missing
        while length and len(results) < _ATTEMPTS:
            tokens = prompt.cut(0, length)
            mapping = self.codec.rebuild(path, tokens, with_draft, fill)
            restored = results[-1]
            if restored.tokens == length and not restored.missing:
                if take_mapping:
                    take_mapping(mapping)
                return restored
            del mapping  # Windows cannot write a file anew while it is mapped.
            # A block was damaged, or has been evicted since the match. Try again with what is left.
            length, with_draft = restored.tokens, with_draft and not restored.missing
        return None
