"""What `chat` needs to go on after a restart. It lies in the cache, so the quota, `prune` and `rm` cover it."""

from __future__ import annotations

import hashlib
import json
from dataclasses import asdict, dataclass, field
from datetime import datetime

from ..cache import TieredCache
from ..config import Config
from ..errors import UsageError
from ..identity import Identity
from .documents import Turns

_LAST_CHAT_KEY = b"last chat"  # A model has one transcript.


@dataclass
class Transcript:
    document: str | None
    images: list[str]  # PNG files in base64, which go with the first question.
    date: str  # The chat template is given this in place of the current time.
    turns: Turns = field(default_factory=list)


class Transcripts:
    def __init__(self, cache: TieredCache, config: Config, model: str) -> None:
        self._blobs = cache._backend.blobs(Identity(model), is_shared=False)
        self._keeps_text = config.titles

    def new(self, document: str | None, images: list[str]) -> Transcript:
        """A document keeps the date of its first reading. A template that stamped today's would void its KV daily."""
        date = datetime.now().isoformat().encode()
        if document:
            key = hashlib.sha256(document.encode()).digest()
            date = self._blobs.get(key) or date
            self._blobs.put(key, date)
        return Transcript(document, images, date.decode())

    def last(self) -> Transcript:
        data = self._blobs.get(_LAST_CHAT_KEY)
        if not data:
            why = "it was removed or evicted, or was another model's" if self._keeps_text else "titles is off"
            raise UsageError(f"there is no conversation to continue: {why}")
        return Transcript(**json.loads(data))

    def save(self, transcript: Transcript, title: str) -> None:
        """`rm` finds a transcript by its conversation's title. So with `titles` off, none is saved."""
        if self._keeps_text:
            self._blobs.drop([_LAST_CHAT_KEY])
            self._blobs.put(_LAST_CHAT_KEY, json.dumps(asdict(transcript)).encode(), title=title)
