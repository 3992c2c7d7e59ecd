"""What the engine says that it reused and read, and how it ended, picked out of a reply as it passes."""

from __future__ import annotations

import json
import re
import time
from http import HTTPStatus

# Within a JSON string a quote has a backslash before it, and a line feed is escaped. So no text matches these.
_COUNT = re.compile(
    rb'"(cache_n|prompt_n|predicted_n|prompt_ms|cached_tokens|cache_(?:read|creation)_input_tokens'
    rb'|(?:prompt|input|output|completion)_tokens)": ?(\d+)[.,}\s]'
)
_END = re.compile(rb'\ndata: \[DONE\]|\nevent: (?:message_stop|response\.(?:completed|incomplete))|"stop":true')
_CUT_SHORT = re.compile(
    rb'"(?:finish_reason|stop_reason|stop_type|reason)": ?"(?:length|max_(?:output_)?tokens|limit)"'
)
_CALLS_TOOL = re.compile(rb'"finish_reason": ?"tool_calls"|"type": ?"(?:tool_use|function_call|custom_tool_call)"')
_DELTA = re.compile(rb'"(?:content|reasoning_content|arguments|text|thinking|partial_json|delta)": ?"[^"]')
_REUSED = ("cache_n", "cache_read_input_tokens", "cached_tokens")
# A match can lie across two chunks, so this much of each is searched again with the next.
_OVERLAP_BYTES = 64
_MOST_KEPT_BYTES = 16 << 20  # A stream of about 60,000 tokens.


def error_body(status: int, message: str, kind: str = "proxy_error") -> bytes:
    """An error of our own, in llama-server's form."""
    return json.dumps({"error": {"code": status, "message": message, "type": kind}}, separators=(",", ":")).encode()


class Reply:
    def __init__(self) -> None:
        self.status: int | None = None  # None until the engine's headers have come.
        self.is_complete = False  # The engine has finished, though the last bytes may still be on their way.
        self.is_cut_short = False  # It stopped at the client's limit of tokens.
        self.calls_tool = False
        self.is_stream = False
        self.deltas = 0  # About how many of a stream's events had the model's words. Most have one token.
        self._counts: dict[str, int] = {}
        self._assumed_prompt_tokens: int | None = None
        self._overlap = b""
        self._content: bytearray | None = bytearray()
        self._sent_at: float | None = None
        self._first_chunk_at: float | None = None

    def assume_all_but_one_reused(self, prompt_tokens: int) -> None:
        """For an engine that does not say what it has reused, and that we have had read all but the last token."""
        self._assumed_prompt_tokens = prompt_tokens

    def note_sent(self) -> None:
        self._sent_at = time.monotonic()

    def note_headers(self, status: int, content_type: str) -> None:
        self.status, self.is_stream = status, content_type == "text/event-stream"
        self.is_complete = not self.is_stream

    def note_chunk(self, chunk: bytes) -> None:
        text = self._overlap + chunk
        self._overlap = text[-_OVERLAP_BYTES:]
        self._counts |= {name.decode(): int(digits) for name, digits in _COUNT.findall(text)}
        self.is_complete |= bool(_END.search(text))
        self.is_cut_short |= bool(_CUT_SHORT.search(text))
        self.calls_tool |= bool(_CALLS_TOOL.search(text))
        self.deltas += len(_DELTA.findall(chunk))
        if self._content is not None and len(self._content) + len(chunk) <= _MOST_KEPT_BYTES:
            self._content += chunk
        else:
            self._content = None
        if self._first_chunk_at is None:
            self._first_chunk_at = time.monotonic()

    @property
    def content(self) -> bytes | None:
        """The body so far. None if it was too long to keep."""
        return None if self._content is None else bytes(self._content)

    def _first_of(self, *names: str) -> int | None:
        return next((self._counts[name] for name in names if name in self._counts), None)

    @property
    def is_sent(self) -> bool:
        return self._sent_at is not None

    @property
    def is_refused(self) -> bool:
        """The engine found fault with the request, and has not touched a slot for it."""
        return self.status is not None and HTTPStatus.BAD_REQUEST <= self.status < HTTPStatus.INTERNAL_SERVER_ERROR

    @property
    def is_answered(self) -> bool:
        return self.status == HTTPStatus.OK and self.is_complete

    @property
    def has_read_prompt(self) -> bool:
        """Whether the engine is known to have run the request. A stream can have status 200, and only an error."""
        return bool(self.deltas or self.total_tokens or (self.is_answered and not self.is_stream))

    @property
    def reused_tokens(self) -> int:
        if self._assumed_prompt_tokens and self._first_of(*_REUSED) is None:
            return max(0, (self.prompt_tokens or 0) - self._counts.get("prompt_n", 1))
        return self._first_of(*_REUSED) or 0

    @property
    def prompt_tokens(self) -> int | None:
        """None unless we know how many of them were reused."""
        if self._first_of(*_REUSED) is None:
            if not self._assumed_prompt_tokens or self.status != HTTPStatus.OK:
                return None
            # An engine that cuts a prompt to fit its context reports the shorter one.
            return max(self._assumed_prompt_tokens, self._first_of("prompt_tokens", "input_tokens") or 0)
        if "prompt_n" in self._counts or "cache_read_input_tokens" in self._counts:  # These leave out what was reused.
            # Strata reports most of what it has read for Claude Code as having been written to a cache.
            read = self._first_of("prompt_n", "input_tokens") or 0
            return self.reused_tokens + read + self._counts.get("cache_creation_input_tokens", 0)
        return self._first_of("prompt_tokens", "input_tokens")

    @property
    def total_tokens(self) -> int | None:
        """Those of the prompt and of the whole reply."""
        prompt, generated = self.prompt_tokens, self._first_of("predicted_n", "output_tokens", "completion_tokens")
        if self.is_answered and prompt and generated is not None:
            return prompt + generated
        return None

    @property
    def read_s(self) -> float | None:
        """How long the engine took to read the prompt."""
        if "prompt_ms" in self._counts:
            return self._counts["prompt_ms"] / 1000
        if self.is_stream and self._first_chunk_at is not None and self._sent_at is not None:
            return self._first_chunk_at - self._sent_at
        return None
