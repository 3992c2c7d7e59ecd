"""API keys, which keep one client's conversations from another's."""

from __future__ import annotations

import base64
import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress


def owner_of(key: bytes) -> bytes:
    """It goes into every key of the cache, so it is part of the on-disk format."""
    return hashlib.sha256(key.decode("latin-1").encode()).digest()


def salt_of(owner: bytes, scales: Sequence[tuple[int, float]] = ()) -> bytes:
    """`scales` has the id and the scale of each LoRA adapter in use. The salt is part of the on-disk format."""
    return owner + json.dumps(list(scales)).encode()


def client_name(owner: bytes) -> str:
    """Under this name the directory counts an owner's requests, so it too is part of the on-disk format."""
    return hashlib.sha256(b"counters" + owner).hexdigest()[:12]


def from_sign_in_box(key: bytes) -> bytes:
    """A browser can send a key only as the password of a sign-in box. Any other key is returned as it is."""
    if key.startswith(b"Basic "):
        with suppress(ValueError):
            return base64.b64decode(key.removeprefix(b"Basic ")).partition(b":")[2]
    return key
