"""What a page of the index holds. Part of the bucket's format."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace

from ...conversations.prompt import TOKEN_BYTES, media_before
from ..objects import ID_BYTES

PAGE_TOKENS = 512  # At least: a page has whole chunks.
# Where many conversations part, as after a system prompt, the oldest branches go. That loses at most a page of each.
_MOST_BYTES = 256 << 10
_LEAST_BRANCHES = 4
_MOST_MISSING = 16
_MOST_RETIRED = 64


def chunks_per_page(chunk_tokens: int) -> int:
    return -(-PAGE_TOKENS // chunk_tokens)


@dataclass(frozen=True, order=True)
class ListedState:
    position: int
    pieces: tuple[bytes, ...]
    is_kept: bool


@dataclass(frozen=True)
class ListedSide:
    position: int
    id: bytes


@dataclass(frozen=True)
class Branch:
    """One conversation, as far as the end of a page.

    It has the ids of the whole path from the first token, but only those tokens and images that lie in the page.
    """

    chunks: tuple[bytes, ...]
    token_ids: bytes
    media_hashes: bytes
    states: tuple[ListedState, ...] = ()  # In order. One that lies in an earlier page may have been thinned since.
    sides: tuple[ListedSide, ...] = ()
    signatures: bytes = b""  # These say which optional parts the sides have.
    title: bytes = b""
    parked_at: int = field(default=0, compare=False)

    @property
    def ids(self) -> set[bytes]:
        """Of every object that it names."""
        pieces = (id for state in self.states for id in state.pieces)
        return {*self.chunks, *pieces, *(side.id for side in self.sides)}

    @property
    def sides_end(self) -> int:
        """The token up to which it has optional rows."""
        return self.sides[-1].position if self.sides else 0

    def begins_with(self, other: Branch) -> bool:
        """A chunk's key covers all that came before it, so comparing one id is enough."""
        depth = len(other.chunks) - 1
        return depth < len(self.chunks) and self.chunks[depth] == other.chunks[depth]


@dataclass(frozen=True)
class Page:
    start: int  # Its first token.
    chunk_tokens: int
    branches: tuple[Branch, ...] = ()  # The newest first.
    missing: tuple[bytes, ...] = ()  # Objects that a reader could not get. Whoever has one sends it again.
    retired: tuple[bytes, ...] = ()  # Objects that a sweep may delete at any moment: see sweeping.py.

    @property
    def end(self) -> int:
        """The first token of the next page."""
        return self.start + chunks_per_page(self.chunk_tokens) * self.chunk_tokens

    def end_of(self, branch: Branch) -> int:
        return self.start + len(branch.token_ids) // TOKEN_BYTES

    def named_ids(self) -> set[bytes]:
        return {id for branch in self.branches for id in branch.ids}

    def cut(self, branch: Branch, chunks: int, position: int) -> Branch:
        """A branch's first chunks, with its states and sides up to a position. The title belongs to its last chunk."""
        end = max(self.start, min(self.end_of(branch), chunks * self.chunk_tokens))
        return replace(
            branch,
            chunks=branch.chunks[:chunks],
            token_ids=branch.token_ids[: (end - self.start) * TOKEN_BYTES],
            media_hashes=media_before(branch.media_hashes, end),
            states=tuple(state for state in branch.states if state.position <= position),
            sides=tuple(side for side in branch.sides if side.position <= position),
            title=branch.title if chunks >= len(branch.chunks) else b"",
        )

    def with_branches(self, branches: Iterable[Branch], *, spared: Branch | None = None) -> Page:
        """Empty branches and duplicates are left out. So are the oldest that do not fit, except for `spared`."""
        kept: list[Branch] = []
        size = 0
        for branch in sorted(dict.fromkeys(branches), key=lambda branch: -branch.parked_at):
            size += len(branch.token_ids) + ID_BYTES * len(branch.ids)
            has_room = size <= _MOST_BYTES or len(kept) < _LEAST_BRANCHES
            if branch.token_ids and (has_room or branch == spared):
                kept.append(branch)
        return replace(self, branches=tuple(kept))

    def with_missing(self, ids: Collection[bytes]) -> Page:
        return replace(self, missing=_newest_first(ids, self.missing, _MOST_MISSING))

    def without_missing(self, ids: Collection[bytes]) -> Page:
        return replace(self, missing=tuple(id for id in self.missing if id not in ids))

    def with_retired(self, ids: Collection[bytes]) -> Page:
        return replace(self, retired=_newest_first(ids, self.retired, _MOST_RETIRED))

    def without_retired(self, ids: Collection[bytes]) -> Page:
        return replace(self, retired=tuple(id for id in self.retired if id not in ids))


def _newest_first(new: Iterable[bytes], old: Iterable[bytes], most: int) -> tuple[bytes, ...]:
    return tuple(dict.fromkeys((*new, *old)))[:most]
