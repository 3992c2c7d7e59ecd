"""What entries carry for people to read: a conversation's title, and a root's identity. Part of the on-disk format."""

from __future__ import annotations

import hashlib
import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from ..errors import UsageError

_TITLE_CHARACTERS, _TITLE_DIGEST_BYTES = 80, 8
_LONGEST_VALUE, _MOST_FACTS_BYTES = 60, 4096


def pack_title(title: str | None) -> bytes:
    """Its beginning, after a digest of all of it. Agents' first messages often begin alike."""
    if not isinstance(title, str | None):
        raise UsageError(f"title must be text, not a {type(title).__name__}")
    if not title or title.isspace():
        return b""
    digest = hashlib.sha256(title.encode(errors="replace")).digest()[:_TITLE_DIGEST_BYTES]
    return digest + " ".join(title.split(maxsplit=_TITLE_CHARACTERS))[:_TITLE_CHARACTERS].encode(errors="replace")


def unpack_title(description: bytes) -> str:
    return description[_TITLE_DIGEST_BYTES:].decode(errors="replace")


def _digest(text: str) -> str:
    return "#" + hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]


def _flattened(name: str, value: Any) -> Iterator[tuple[str, str]]:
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
    for name in [*sorted(flat, key=lambda name: -len(flat[name])), ""]:
        packed = zlib.compress(json.dumps({key: text for each in flat.values() for key, text in each.items()}).encode())
        if len(packed) <= _MOST_FACTS_BYTES:
            return packed
        flat[name] = {name: _digest(repr(flat.get(name)))}
    return b""


def unpack_facts(description: bytes) -> dict[str, str]:
    return json.loads(zlib.decompress(description)) if description else {}
