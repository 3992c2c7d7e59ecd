"""What the engine says that it reused and read, picked out of a reply as it passes."""

from __future__ import annotations

import re
import time

# Within a JSON string a quote has a backslash before it, and a line feed is escaped. So no text matches these.
_COUNT = re.compile(
    rb'"(cache_n|prompt_n|predicted_n|prompt_ms|cached_tokens|cache_read_input_tokens'
    rb'|(?:prompt|input|output|completion)_tokens)": ?(\d+)[.,}\s]'
)
_END = re.compile(rb'\ndata: \[DONE\]|\nevent: (?:message_stop|response\.completed)|"stop":true')
_REUSED = ("cache_n", "cache_read_input_tokens", "cached_tokens")
_OVERLAP_BYTES = 64


class Reply:
    def __init__(self) -> None:
        self.status = 0
        self.is_complete = False  # The engine has finished, though the last bytes may still be on their way.
        self._counts: dict[str, int] = {}
        self._tail, self._is_stream = b"", False
        self._sent_at = self._first_at = 0.0

    def sending(self) -> None:
        self._sent_at = time.monotonic()

    def begin(self, status: int, content_type: str) -> None:
        self.status, self._is_stream = status, content_type == "text/event-stream"
        self.is_complete = not self._is_stream

    def add(self, chunk: bytes) -> None:
        text = self._tail + chunk
        self._counts |= {name.decode(): int(digits) for name, digits in _COUNT.findall(text)}
        self.is_complete |= bool(_END.search(text))
        self._tail, self._first_at = text[-_OVERLAP_BYTES:], self._first_at or time.monotonic()

    def _first(self, *names: str) -> int | None:
        return next((self._counts[name] for name in names if name in self._counts), None)

    @property
    def is_sent(self) -> bool:
        return bool(self._sent_at)

    @property
    def is_refused(self) -> bool:
        """Its slot is then as it was."""
        return 400 <= self.status < 500

    @property
    def reused(self) -> int:
        return self._first(*_REUSED) or 0

    @property
    def prompt(self) -> int | None:
        """None unless the engine has said how much of it was reused."""
        if self._first(*_REUSED) is None:
            return None
        if "prompt_n" in self._counts or "cache_read_input_tokens" in self._counts:  # These leave out what was reused.
            return self.reused + (self._first("prompt_n", "input_tokens") or 0)
        return self._first("prompt_tokens", "input_tokens")

    @property
    def total(self) -> int | None:
        """The tokens of the prompt and of the whole reply."""
        generated = self._first("predicted_n", "output_tokens", "completion_tokens")
        return self.prompt + generated if self.is_complete and self.prompt and generated is not None else None

    @property
    def read_s(self) -> float | None:
        if "prompt_ms" in self._counts:
            return self._counts["prompt_ms"] / 1000
        return self._first_at - self._sent_at if self._is_stream and self._first_at else None
