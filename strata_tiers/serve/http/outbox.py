"""What is on its way to a client. The engine's reply is read at the engine's pace, so a slow client holds no slot."""

from __future__ import annotations

import asyncio
from collections import deque

from starlette.types import Message, Send

from .caller import RawHeaders

_MOST_BUFFERED_BYTES = 64 << 20
# A client that has taken nothing of so much for this long is dropped.
_STALL_S = 30.0


class Outbox:
    def __init__(self, send: Send) -> None:
        self._send = send
        self._messages: deque[Message] = deque()
        self._buffered_bytes = 0
        self._has_news, self._has_room = asyncio.Event(), asyncio.Event()
        self.is_open, self.has_started, self.is_discarded = True, False, False

    def start(self, status: int, headers: RawHeaders) -> None:
        self.has_started = True
        self._add({"type": "http.response.start", "status": status, "headers": headers})

    def write(self, chunk: bytes) -> None:
        self._buffered_bytes += len(chunk)
        self._add({"type": "http.response.body", "body": chunk, "more_body": True})

    def end(self) -> None:
        self._add({"type": "http.response.body"})
        self.close()

    def close(self) -> None:
        """Without an `end`, the client sees its connection break after what was written."""
        self.is_open = False
        self._has_news.set()

    def discard(self) -> None:
        self._messages.clear()
        self.is_discarded = True
        self.close()

    def _add(self, message: Message) -> None:
        if self.is_open:
            self._messages.append(message)
            self._has_news.set()

    async def room(self) -> None:
        """Wait while the buffer is full. Raises TimeoutError if the client has stopped reading."""
        while self._buffered_bytes > _MOST_BUFFERED_BYTES:
            self._has_room.clear()
            await asyncio.wait_for(self._has_room.wait(), _STALL_S)

    async def deliver(self) -> None:
        """Returns once the outbox is closed and empty."""
        while self._messages or self.is_open:
            if self._messages:
                message = self._messages.popleft()
                await self._send(message)
                self._buffered_bytes -= len(message.get("body", b""))
                self._has_room.set()
            else:
                self._has_news.clear()
                await self._has_news.wait()
