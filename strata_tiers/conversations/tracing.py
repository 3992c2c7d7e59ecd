"""Records a cache's requests as a trace for `strata-tiers replay`. It has no text, and no token ids."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import time
from pathlib import Path

from .prompt import TOKEN_BYTES, Prompt

log = logging.getLogger("strata_tiers")

BLOCK_TOKENS = 256
_ID_BYTES = 6


def _open_private(name: str, flags: int) -> int:
    return os.open(name, flags, 0o600)


def _block_ids(prompt: Prompt, seed: bytes) -> list[int]:
    """An id for each block of tokens. It covers all tokens before it too, so equal ids mean equal prefixes."""
    digest = hashlib.sha256(seed)
    ids = []
    for start in range(0, prompt.length, BLOCK_TOKENS):
        end = start + BLOCK_TOKENS
        digest.update(memoryview(prompt.ids)[start * TOKEN_BYTES : end * TOKEN_BYTES])
        digest.update(prompt.media_hashes(start, end))
        ids.append(int.from_bytes(digest.digest()[:_ID_BYTES]))
    return ids


class Tracer:
    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        self._has_failed = False

    def record(self, prompt: Prompt, root_key: bytes, secret: bytes) -> None:
        """Without the `secret`, whoever gets the trace cannot test a guess of a prompt."""
        request = {
            "timestamp": time.time_ns() // 10**6,
            "input_length": prompt.length,
            "block_size": BLOCK_TOKENS,
            "hash_ids": _block_ids(prompt, secret + root_key),
        }
        try:
            self._append(json.dumps(request, separators=(",", ":")).encode() + b"\n")
        except OSError as error:
            if not self._has_failed:
                log.warning("cannot record the trace in %s: %s", self._path, error)
            self._has_failed = True

    def _append(self, line: bytes) -> None:
        """With one write, so that the lines of several processes do not mix."""
        with open(self._path, "ab", buffering=0, opener=_open_private) as file:
            written = file.write(line)
            if written < len(line):
                file.truncate(file.tell() - written)
                raise OSError("the disk is full")
