"""The kinds of entry, and their keys. Part of the on-disk format."""

from __future__ import annotations

import hashlib

from ..blocks.entry import PARTIAL, Entry
from ..identity import Identity, canonical_json

ROOT, CHUNK, STATE, SIDE, OPAQUE = range(5)

LONGEST_NAME_BYTES = 160
_DOMAIN = b"strata_tiers key 1"


def derive(kind: int, *fields: bytes) -> bytes:
    message = _DOMAIN + bytes([kind])
    for field in fields:
        message += len(field).to_bytes(8, "little") + field
    return hashlib.sha256(message).digest()


class Space:
    """All conversations of one identity and layout. Each salt has a tree of its own, under a root with no blocks."""

    def __init__(self, identity: Identity, text: str, layout: object, block_bytes: int) -> None:
        whole = canonical_json({"model": identity.model, "settings": identity.settings, "text": text, "layout": layout})
        self.digest = derive(ROOT, whole.encode())
        self._label = (identity._name or identity.model).encode(errors="replace")[-LONGEST_NAME_BYTES:]
        self._block_bytes = block_bytes

    def root_key(self, salt: bytes) -> bytes:
        return derive(ROOT, self.digest, salt)

    def new_root(self, salt: bytes) -> Entry:
        root = Entry(0, self._block_bytes)
        root.key, root.kind, root.flags, root.ram = self.root_key(salt), ROOT, PARTIAL, []
        root.label, root.note = self._label, self.digest
        return root
