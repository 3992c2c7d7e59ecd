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


class Tracer:
    def __init__(self, path: Path) -> None:
        self._path, self._has_failed = path.absolute(), False

    def record(self, prompt: Prompt, root_key: bytes, secret: bytes) -> None:
        """Without the `secret`, whoever gets the trace cannot test a guess of a prompt."""
        digest, ids = hashlib.sha256(secret + root_key), []
        for start in range(0, prompt.length, BLOCK_TOKENS):
            digest.update(memoryview(prompt.ids)[start * TOKEN_BYTES : (start + BLOCK_TOKENS) * TOKEN_BYTES])
            digest.update(prompt.media_hashes(start, start + BLOCK_TOKENS))
            ids.append(int.from_bytes(digest.digest()[:_ID_BYTES]))
        request = {"timestamp": time.time_ns() // 10**6, "input_length": prompt.length, "block_size": BLOCK_TOKENS}
        line = json.dumps(request | {"hash_ids": ids}, separators=(",", ":")).encode() + b"\n"
        try:  # One write, so that the lines of several processes do not mix.
            with open(self._path, "ab", 0, opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                if (written := file.write(line)) < len(line):
                    file.truncate(file.tell() - written)
                    raise OSError("the disk is full")
        except OSError as error:
            if not self._has_failed:
                log.warning("cannot record the trace in %s: %s", self._path, error)
            self._has_failed = True
