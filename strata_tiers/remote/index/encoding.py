"""A page as bytes: a magic, a seal, and compressed JSON. Part of the bucket's format: see docs/format.md.

A right seal shows only that a page is as its writer made it. A faulty writer can seal nonsense, so each field is
checked here too. The rest of the code may then rely on a page making sense.
"""

from __future__ import annotations

import json
import zlib
from base64 import b64decode, b64encode
from collections.abc import Iterable, Sequence
from typing import Any

import xxhash

from ...conversations.prompt import IMAGE_BYTES, TOKEN_BYTES
from ..objects import ID_BYTES
from .pages import Branch, ListedSide, ListedState, Page

_MAGIC = b"strata-i"
_HEAD_BYTES = len(_MAGIC) + 8
_MOST_NUMBER = (1 << 63) - 1


def _head(name: str, body: bytes) -> bytes:
    """The seal covers the name, so a page in another page's place counts as damaged."""
    return _MAGIC + xxhash.xxh3_64_digest(name.encode() + body)


def pack_page(name: str, page: Page) -> bytes:
    document = {
        "start": page.start,
        "chunk_tokens": page.chunk_tokens,
        "missing": _pack_ids(page.missing),
        "branches": [_pack_branch(branch) for branch in page.branches],
    }
    if page.retired:
        document["retired"] = _pack_ids(page.retired)
    body = zlib.compress(json.dumps(document).encode(), 1)
    return _head(name, body) + body


def _pack_bytes(value: bytes) -> str:
    return b64encode(value).decode()


def _pack_ids(ids: Iterable[bytes]) -> str:
    return _pack_bytes(b"".join(ids))


def _pack_branch(branch: Branch) -> dict[str, Any]:
    return {
        "token_ids": _pack_bytes(branch.token_ids),
        "media_hashes": _pack_bytes(branch.media_hashes),
        "signatures": _pack_bytes(branch.signatures),
        "title": _pack_bytes(branch.title),
        "chunks": _pack_ids(branch.chunks),
        "states": [[state.position, _pack_ids(state.pieces), state.is_kept] for state in branch.states],
        "sides": [[side.position, _pack_bytes(side.id)] for side in branch.sides],
        "parked_at": branch.parked_at,
    }


def unpack_page(name: str, data: bytes) -> Page | None:
    """None if it is damaged or malformed."""
    body = data[_HEAD_BYTES:]
    if data[:_HEAD_BYTES] != _head(name, body):
        return None
    try:
        return _unpack_document(json.loads(zlib.decompress(body)))
    except (zlib.error, KeyError, TypeError, ValueError, RecursionError):
        return None  # A field is missing, or is not what it must be.


def _require(condition: object) -> None:
    if not condition:
        raise ValueError("a malformed page")


def _number(value: object, least: int = 0, most: int = _MOST_NUMBER) -> int:
    if type(value) is not int or not least <= value <= most:
        raise ValueError("a malformed page")
    return value


def _unpack_bytes(text: str, unit_bytes: int = 1) -> bytes:
    value = b64decode(text, validate=True)
    _require(len(value) % unit_bytes == 0)
    return value


def _unpack_ids(text: str) -> tuple[bytes, ...]:
    joined = _unpack_bytes(text, ID_BYTES)
    return tuple([joined[at : at + ID_BYTES] for at in range(0, len(joined), ID_BYTES)])


def _unpack_document(document: Any) -> Page:
    empty = Page(_number(document["start"]), _number(document["chunk_tokens"], least=1))
    _require(empty.start % (empty.end - empty.start) == 0)
    return Page(
        empty.start,
        empty.chunk_tokens,
        branches=tuple(_unpack_branch(fields, empty) for fields in document["branches"]),
        missing=_unpack_ids(document["missing"]),
        retired=_unpack_ids(document.get("retired", "")),
    )


def _unpack_branch(fields: Any, page: Page) -> Branch:
    token_ids = _unpack_bytes(fields["token_ids"], TOKEN_BYTES)
    end = page.start + len(token_ids) // TOKEN_BYTES
    _require(page.start < end <= page.end)
    chunks = _unpack_ids(fields["chunks"])
    _require(len(set(chunks)) == len(chunks) == -(-end // page.chunk_tokens))
    states = [
        ListedState(_number(position, 1, end), _unpack_ids(pieces), bool(is_kept))
        for position, pieces, is_kept in fields["states"]
    ]
    sides = [ListedSide(_number(position, 1, end), _unpack_bytes(id)) for position, id in fields["sides"]]
    _require(all(state.pieces for state in states) and _are_in_order(states))
    _require(all(len(side.id) == ID_BYTES for side in sides) and _are_in_order(sides))
    return Branch(
        chunks=chunks,
        token_ids=token_ids,
        media_hashes=_unpack_bytes(fields["media_hashes"], IMAGE_BYTES),
        states=tuple(states),
        sides=tuple(sides),
        signatures=_unpack_bytes(fields["signatures"]),
        title=_unpack_bytes(fields["title"]),
        parked_at=_number(fields["parked_at"]),
    )


def _are_in_order(items: Sequence[ListedState] | Sequence[ListedSide]) -> bool:
    positions = [item.position for item in items]
    return positions == sorted(positions)
