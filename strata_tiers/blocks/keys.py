"""The kinds of entry, and their keys. Part of the on-disk format.

    root      an identity, a layout and a salt. It has no blocks.
    chunk     the required rows of a run of tokens
    state     one block of a model's recurrent state
    side      the optional rows of several chunks
    opaque    a value under an engine's own key

Equal tokens can have different KV bytes. So the key of a chunk, a state or a side covers the digest of its bytes, and
the key of what comes before it.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from ..identity import Identity, canonical_json
from .descriptions import RowSize, Sibling, pack_facts, pack_row_sizes, pack_siblings
from .entry import PARTIAL, Entry

ROOT, CHUNK, STATE, SIDE, OPAQUE = range(5)

LONGEST_NAME_BYTES = 160
_CACHED_SALTS = 256
_DOMAIN = b"strata_tiers key 1"


def derive(kind: int, *fields: bytes) -> bytes:
    message = _DOMAIN + bytes([kind])
    for field in fields:
        message += len(field).to_bytes(8, "little") + field
    return hashlib.sha256(message).digest()


def chunk_key(parent: bytes, token_ids: bytes, media_hashes: bytes, digest: bytes) -> bytes:
    return derive(CHUNK, parent, token_ids, media_hashes, digest)


def state_key(previous: bytes, digest: bytes) -> bytes:
    """`previous` is the key of the piece before, or of a chunk that ends where the state is."""
    return derive(STATE, previous, digest)


def side_key(host: bytes, position: int, media_hashes: bytes, digest: bytes) -> bytes:
    """`host` is the key of a chunk that ends where the side does."""
    return derive(SIDE, host, position.to_bytes(8, "little"), media_hashes, digest)


def piece_key(previous: bytes, digest: bytes) -> bytes:
    """Of a piece of a blob. `previous` is the key of the piece before, or of the root."""
    return derive(OPAQUE, previous, b"piece", digest)


def root_key(space: bytes, salt: bytes) -> bytes:
    return derive(ROOT, space, salt)


def model_of(root: Entry) -> str:
    """A root has no tokens. It keeps its model's name in `token_ids`, and its space's digest in `media_hashes`."""
    return root.token_ids.decode(errors="replace")


def _space_digest(identity: Identity, text: str, layout: Mapping[str, Any]) -> bytes:
    whole = canonical_json({"model": identity.model, "settings": identity.settings, "text": text, "layout": layout})
    return derive(ROOT, whole.encode())


class Space:
    """All conversations of one identity and layout. Each salt has a tree of its own, under a root with no blocks."""

    def __init__(
        self,
        identity: Identity,
        text: str,
        layout: Mapping[str, Any],
        block_bytes: int,
        row_sizes: Iterable[RowSize] = (),
        other_layouts: Mapping[int, Mapping[str, Any]] = {},
    ) -> None:
        """`other_layouts` has what `layout` would be with other sizes of block, by those sizes."""
        self.digest = _space_digest(identity, text, layout)
        self._other_digests = {size: _space_digest(identity, text, other) for size, other in other_layouts.items()}
        self.describe_root = lru_cache(_CACHED_SALTS)(self._describe_root)
        self._name = (identity._name or identity.model).encode(errors="replace")[-LONGEST_NAME_BYTES:]
        self._block_bytes = block_bytes
        dtypes = sorted({part[2] for part in layout.get("rows", ())})
        facts = {
            "weights": identity.model,
            "identity_text": text,
            "layout": [canonical_json(layout)],
            "rows": " ".join(dtypes),
        }
        self._shared_description = pack_facts(facts | identity.settings) + pack_row_sizes(row_sizes)

    def root_key(self, salt: bytes) -> bytes:
        return derive(ROOT, self.digest, salt)

    def _describe_root(self, salt: bytes) -> bytes:
        siblings = [Sibling(size, digest, root_key(digest, salt)) for size, digest in self._other_digests.items()]
        return self._shared_description + pack_siblings(siblings)

    def owns(self, root: Entry) -> bool:
        return root.media_hashes == self.digest

    def new_root(self, salt: bytes) -> Entry:
        root = Entry(0, self._block_bytes)
        root.key = self.root_key(salt)
        root.kind = ROOT
        root.flags = PARTIAL
        root.ram = []
        root.token_ids = self._name
        root.media_hashes = self.digest
        root.description = self.describe_root(salt)
        return root
