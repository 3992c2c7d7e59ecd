"""The pages of a bucket's index. Part of the bucket's format.

A page is named by the tokens before it, and lists the branches that go on from there for up to its own length. So a
prompt's pages exist up to where it parts from everything stored, and a binary search finds the last. Each branch names
all the objects that it needs, so no earlier page is read.
"""

from __future__ import annotations

import json
import zlib
from base64 import b64decode, b64encode
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import xxhash

from ...conversations.prompt import TOKEN_BYTES, Prompt, media_before
from ..client.bucket import Stored
from ..client.requests import Requests
from ..objects import ID_BYTES, INDEX, id_of, name_of

PAGE_TOKENS = 512  # At least: a page has whole chunks.
# Where many conversations part, as after a system prompt, the oldest branches go. That loses at most a page of each.
_MOST_BYTES, _LEAST_BRANCHES = 256 << 10, 4
_MOST_MISSING = 16
_MAGIC, _SEAL_BYTES = b"strata-i", 8


def chunks_per_page(chunk_tokens: int) -> int:
    return -(-PAGE_TOKENS // chunk_tokens)


def next_page(page: bytes, token_ids: bytes, media_hashes: bytes) -> bytes:
    return xxhash.xxh3_128_digest(page + token_ids + media_hashes)


def page_names(root_key: bytes, contents: Iterable[tuple[bytes, bytes]]) -> list[str]:
    """Of the first page, and of the one after each of these pages' tokens and images."""
    hashes = [id_of(root_key)]
    for token_ids, media_hashes in contents:
        hashes.append(next_page(hashes[-1], token_ids, media_hashes))
    return [name_of(root_key, INDEX, each) for each in hashes]


def pages_of_prompt(root_key: bytes, prompt: Prompt, tokens: int, page_tokens: int) -> list[str]:
    """The names of the pages that its first tokens lie in."""
    spans = ((end - page_tokens, end) for end in range(page_tokens, tokens, page_tokens))
    return page_names(root_key, ((prompt.token_ids(*span), prompt.media_hashes(*span)) for span in spans))


class State(NamedTuple):
    position: int
    pieces: tuple[bytes, ...]
    is_kept: bool


class Side(NamedTuple):
    position: int
    id: bytes


@dataclass(frozen=True)
class Branch:
    """The ids of a path from its first token, and the tokens and images of the part that lies in the page."""

    chunks: tuple[bytes, ...]
    token_ids: bytes
    media_hashes: bytes
    states: tuple[State, ...] = ()  # In order. One in an earlier page may have been thinned since.
    sides: tuple[Side, ...] = ()
    signatures: bytes = b""  # Of the sides' parts.
    title: bytes = b""
    parked_at: int = field(default=0, compare=False)

    @property
    def ids(self) -> set[bytes]:
        return {*self.chunks, *(side.id for side in self.sides), *(id for each in self.states for id in each.pieces)}

    def begins_with(self, other: Branch) -> bool:
        """A chunk's key covers all that came before it."""
        return self.chunks[len(other.chunks) - 1 :][:1] == other.chunks[-1:]


@dataclass(frozen=True)
class Page:
    start: int
    chunk_tokens: int
    branches: tuple[Branch, ...] = ()  # Newest first.
    missing: tuple[bytes, ...] = ()  # Objects that a reader could not get. Whoever has one sends it again.

    def end_of(self, branch: Branch) -> int:
        return self.start + len(branch.token_ids) // TOKEN_BYTES

    def cut(self, branch: Branch, chunks: int, position: int) -> Branch:
        """Its first chunks, with the states and sides up to a position."""
        end = max(self.start, min(self.end_of(branch), chunks * self.chunk_tokens))
        return replace(
            branch,
            chunks=branch.chunks[:chunks],
            token_ids=branch.token_ids[: (end - self.start) * TOKEN_BYTES],
            media_hashes=media_before(branch.media_hashes, end),
            states=tuple(state for state in branch.states if state.position <= position),
            sides=tuple(side for side in branch.sides if side.position <= position),
            title=branch.title * (chunks >= len(branch.chunks)),
        )

    def with_branches(self, branches: Iterable[Branch]) -> Page:
        kept, size = list[Branch](), 0
        for branch in sorted(dict.fromkeys(branches), key=lambda branch: -branch.parked_at):
            size += len(branch.token_ids) + ID_BYTES * len(branch.ids)
            if branch.token_ids and (size <= _MOST_BYTES or len(kept) < _LEAST_BRANCHES):
                kept.append(branch)
        return replace(self, branches=tuple(kept))

    def with_missing(self, ids: Collection[bytes]) -> Page:
        return replace(self, missing=tuple(dict.fromkeys((*ids, *self.missing)))[:_MOST_MISSING])

    def pack(self, name: str) -> bytes:
        document = {"start": self.start, "chunk_tokens": self.chunk_tokens, "missing": _text(*self.missing)}
        body = zlib.compress(json.dumps(document | {"branches": list(map(_pack_branch, self.branches))}).encode(), 1)
        return _MAGIC + xxhash.xxh3_64_digest(name.encode() + body) + body

    @classmethod
    def unpack(cls, name: str, stored: Stored | None) -> Page | None:
        """The seal covers the name, so a page in another's place is damaged too."""
        data = bytes(stored.data) if stored else b""
        body = data[len(_MAGIC) + _SEAL_BYTES :]
        if data[: len(_MAGIC) + _SEAL_BYTES] != _MAGIC + xxhash.xxh3_64_digest(name.encode() + body):
            return None
        document = json.loads(zlib.decompress(body))
        branches = tuple(map(_unpack_branch, document["branches"]))
        return cls(document["start"], document["chunk_tokens"], branches, _ids(document["missing"]))


class Read(NamedTuple):
    stored: Stored | None
    page: Page | None  # None if it is missing or damaged.


def read_pages(requests: Requests, names: Sequence[str]) -> list[Read]:
    return [checked(requests, name, stored) for name, stored in zip(names, requests.read(names), strict=True)]


def checked(requests: Requests, name: str, stored: Stored | None) -> Read:
    """One that is wrong is read once more, because the network may have garbled it."""
    if not (page := Page.unpack(name, stored)) and stored:
        page = Page.unpack(name, stored := requests.read([name])[0])
    return Read(stored, page)


def change_page(requests: Requests, name: str, stored: Stored | None, change: Callable[[Page], Page]) -> None:
    """For a page that exists. One that is left without branches is deleted."""

    def changed(stored: Stored | None) -> bytes | None:
        if not (page := checked(requests, name, stored).page) or (new := change(page)) == page:
            return None
        if not new.branches:
            requests.delete([name])
        return new.pack(name) if new.branches else None

    requests.update(name, stored, changed)


def _text(*values: bytes) -> str:
    return b64encode(b"".join(values)).decode()


def _ids(text: str) -> tuple[bytes, ...]:
    joined = b64decode(text)
    return tuple([joined[at : at + ID_BYTES] for at in range(0, len(joined), ID_BYTES)])


_AS_THEY_ARE = ("token_ids", "media_hashes", "signatures", "title")


def _pack_branch(branch: Branch) -> dict[str, Any]:
    return {name: _text(getattr(branch, name)) for name in _AS_THEY_ARE} | {
        "chunks": _text(*branch.chunks),
        "states": [[state.position, _text(*state.pieces), state.is_kept] for state in branch.states],
        "sides": [[side.position, _text(side.id)] for side in branch.sides],
        "parked_at": branch.parked_at,
    }


def _unpack_branch(fields: dict[str, Any]) -> Branch:
    return Branch(
        chunks=_ids(fields["chunks"]),
        states=tuple(State(position, _ids(pieces), is_kept) for position, pieces, is_kept in fields["states"]),
        sides=tuple(Side(position, b64decode(id)) for position, id in fields["sides"]),
        parked_at=fields["parked_at"],
        **{name: b64decode(fields[name]) for name in _AS_THEY_ARE},
    )
