"""What entries say about themselves: a conversation's title and session, and a root's identity.

It is part of the on-disk format. There are two kinds of description:
    a conversation's end    a digest of the title, the title's beginning, and with a session a `ThreadId`
    a root                  three zlib streams: the identity's facts as JSON, its `RowSize`s, and its `Sibling`s
"""

from __future__ import annotations

import hashlib
import json
import struct
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ..errors import UsageError

_TITLE_CHARACTERS = 80
_TITLE_DIGEST_BYTES = 8
_LONGEST_VALUE = 60  # A fact with more characters is stored as a digest.
_MOST_FACTS_BYTES = 4096
_ROW_SIZE = struct.Struct("<QI")
_SIBLING = struct.Struct("<I32s32s")

MAIN = "main"
SUBAGENT = "subagent"
SIDE_REQUEST = "side"
# A thread's kind is stored as its index here, so new kinds go at the end.
KINDS = (MAIN, SUBAGENT, SIDE_REQUEST)
_ID_DIGEST_BYTES = 8
# UTF-8 never has this byte, so it ends a title. After it come the kind, the session's digest and the thread's.
_END_OF_TITLE = b"\xff"
_THREAD = struct.Struct(f"<B{_ID_DIGEST_BYTES}s{_ID_DIGEST_BYTES}s")


@dataclass(frozen=True)
class Label:
    """A title, and whose conversation it is. It may be given wherever a title may. It is for adapters, and not public.

    `session` is a client's id, which its main thread, its subagents and its side requests have in common. `thread`
    tells the lines of conversation in a session apart. Without a session, a label is only its title.
    """

    title: str
    session: bytes = b""
    thread: bytes = b""
    kind: str = MAIN

    def __post_init__(self) -> None:
        for name, wanted in (("title", str), ("session", bytes), ("thread", bytes)):
            value = getattr(self, name)
            if not isinstance(value, wanted):
                raise UsageError(f"a label's {name} must be {wanted.__name__}, not {type(value).__name__}")
        if self.kind not in KINDS:
            raise UsageError(f"a label's kind must be one of {', '.join(KINDS)}, not {self.kind!r}")


@dataclass(frozen=True)
class ThreadId:
    """What is stored of a label beside its title. The two ids are there only as digests."""

    session: bytes
    thread: bytes
    kind: str


def pack_title(title: str | Label | None, *, with_text: bool = True) -> bytes:
    """The description of a conversation's end. Without `with_text`, only a label's digests are in it."""
    if not isinstance(title, str | Label | None):
        raise UsageError(f"title must be text, not a {type(title).__name__}")
    label = title if isinstance(title, Label) else Label(title or "")
    text = _pack_text(label.title) if with_text else b""
    if not label.session:
        return text
    session = hashlib.sha256(label.session).digest()
    thread = hashlib.sha256(session + label.thread).digest()
    trailer = _THREAD.pack(KINDS.index(label.kind), session[:_ID_DIGEST_BYTES], thread[:_ID_DIGEST_BYTES])
    return text.ljust(_TITLE_DIGEST_BYTES, b"\0") + _END_OF_TITLE + trailer


def _pack_text(title: str) -> bytes:
    """A digest of the whole title, and then its beginning. Agents' titles often differ only after the beginning."""
    if not title or title.isspace():
        return b""
    digest = hashlib.sha256(title.encode(errors="replace")).digest()[:_TITLE_DIGEST_BYTES]
    on_one_line = " ".join(title.split(maxsplit=_TITLE_CHARACTERS))
    return digest + on_one_line[:_TITLE_CHARACTERS].encode(errors="replace")


def unpack_title(description: bytes) -> str:
    text, _, _ = description[_TITLE_DIGEST_BYTES:].partition(_END_OF_TITLE)
    return text.decode(errors="replace")


def title_digest(description: bytes) -> bytes:
    """Empty if there is no title."""
    digest = description[:_TITLE_DIGEST_BYTES]
    return digest if any(digest) else b""


def unpack_thread(description: bytes) -> ThreadId | None:
    """None if it was stored with no session. A kind that a later release has added counts as a side request."""
    _, _, trailer = description[_TITLE_DIGEST_BYTES:].partition(_END_OF_TITLE)
    if len(trailer) < _THREAD.size:
        return None
    kind, session, thread = _THREAD.unpack_from(trailer)
    return ThreadId(session, thread, KINDS[kind] if kind < len(KINDS) else SIDE_REQUEST)


def may_replace(new: bytes, old: bytes) -> bool:
    """Whether an entry can take a new description without a thread losing its end to another conversation."""
    return unpack_thread(old) in (None, unpack_thread(new))


def without_text(description: bytes) -> bytes:
    """What would have been stored with titles turned off."""
    _, end_of_title, trailer = description[_TITLE_DIGEST_BYTES:].partition(_END_OF_TITLE)
    return bytes(_TITLE_DIGEST_BYTES) + end_of_title + trailer if end_of_title else b""


def _digest(text: str) -> str:
    return "#" + hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]


def _flattened(name: str, value: Any) -> Iterator[tuple[str, str]]:
    """A short text for each value in nested dicts, under a dotted name."""
    if isinstance(value, str) and value.startswith("{"):  # Adapters give a model's config as text.
        with suppress(ValueError):
            value = json.loads(value)
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _flattened(f"{name}.{key}", inner)
    else:
        text = value if isinstance(value, str) else json.dumps(value)
        yield name, text if len(text) <= _LONGEST_VALUE else _digest(text)


def pack_facts(facts: Mapping[str, Any]) -> bytes:
    """Enough to show how two identities differ. Where that is too much, digests stand for the largest facts."""
    flat = {name: dict(_flattened(name, value)) for name, value in facts.items()}
    largest_first = sorted(flat, key=lambda name: -len(flat[name]))
    while True:
        merged = {key: text for texts in flat.values() for key, text in texts.items()}
        packed = zlib.compress(json.dumps(merged).encode())
        if len(packed) <= _MOST_FACTS_BYTES:
            return packed
        if not largest_first:
            return zlib.compress(b"{}")
        name = largest_first.pop(0)
        flat[name] = {name: _digest(repr(flat[name]))}


def unpack_facts(description: bytes) -> dict[str, str]:
    return json.loads(zlib.decompress(description)) if description else {}


@dataclass(frozen=True)
class RowSize:
    """A part of a chunk has one row of `row_bytes` for `every` tokens."""

    row_bytes: int
    every: int

    def size(self, tokens: int) -> int:
        return tokens // self.every * self.row_bytes


def pack_row_sizes(parts: Iterable[RowSize]) -> bytes:
    """`rm` and `import` run with no model, and learn from these sizes where a chunk has each token's rows.

    They are stored after a root's facts, where earlier releases do not look.
    """
    numbers = b"".join(_ROW_SIZE.pack(part.row_bytes, part.every) for part in parts)
    return zlib.compress(numbers) if numbers else b""


def _stream_of_root(description: bytes, number: int) -> bytes:
    """The content of one of a root's streams, counted from 0. It is empty if an earlier release did not write it."""
    content = b""
    for _ in range(number + 1):
        stream = zlib.decompressobj()
        content = stream.decompress(description)
        description = stream.unused_data
    return content


def unpack_row_sizes(description: bytes) -> list[RowSize]:
    return [RowSize(*numbers) for numbers in _ROW_SIZE.iter_unpack(_stream_of_root(description, 1))]


@dataclass(frozen=True)
class Sibling:
    """The root that the same identity and salt have in a directory with another size of block.

    `import` needs it. It cannot work it out, because neither the whole identity nor the salt is ever stored.
    """

    block_bytes: int
    space: bytes
    key: bytes


def pack_siblings(siblings: Iterable[Sibling]) -> bytes:
    packed = b"".join(_SIBLING.pack(each.block_bytes, each.space, each.key) for each in siblings)
    return zlib.compress(packed) if packed else b""


def unpack_siblings(description: bytes) -> list[Sibling]:
    return [Sibling(*fields) for fields in _SIBLING.iter_unpack(_stream_of_root(description, 2))]
