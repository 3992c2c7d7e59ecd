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

_LAST = b"last chat"


@dataclass
class Transcript:
    document: str | None
    images: list[str]  # PNG files in base64, which go with the first question.
    date: str  # What the chat template is told that now is.
    turns: Turns = field(default_factory=list)


class Transcripts:
    def __init__(self, cache: TieredCache, config: Config, model: str) -> None:
        self._blobs = cache._backend.blobs(Identity(model), is_shared=False)
        self._keeps_text = config.titles

    def new(self, document: str | None, images: list[str]) -> Transcript:
        """A document keeps the date of its first reading. A template that stamped today's would void it each day."""
        now = datetime.now().isoformat().encode()
        if document:
            key = hashlib.sha256(document.encode()).digest()
            now = self._blobs.get(key) or now
            self._blobs.put(key, now)
        return Transcript(document, images, now.decode())

    def last(self) -> Transcript:
        if not (data := self._blobs.get(_LAST)):
            why = "it was removed or evicted, or was another model's" if self._keeps_text else "titles is off"
            raise UsageError(f"there is no conversation to continue: {why}")
        return Transcript(**json.loads(data))

    def save(self, transcript: Transcript, title: str) -> None:
        """`rm` finds it by its title, so there is none without."""
        if self._keeps_text:
            self._blobs.drop([_LAST])
            self._blobs.put(_LAST, json.dumps(asdict(transcript)).encode(), title=title)
