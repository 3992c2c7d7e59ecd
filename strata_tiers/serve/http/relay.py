"""One request and its answer: passes the one to the engine and the other back, as they are."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from http import HTTPStatus

import aiohttp
from starlette.types import Receive, Scope, Send

from ...config import limits
from ...engines.servers.engine import Api
from ..clients.reply import Reply
from ..tasks import Gone, unless
from .caller import Caller, RawHeaders, without
from .outbox import Outbox
from .upstream import Upstream

_NO_DEFAULT_HEADERS = ("Accept", "Accept-Encoding", "Content-Type", "User-Agent")
_JSON = (b"content-type", b"application/json; charset=utf-8")
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"x-accel-buffering", b"no")]
_PING = b":\n\n"  # A comment, which every reader of server-sent events passes over.


class Exchange:
    """It is the `Client` of slots/turn.py."""

    def __init__(self, upstream: Upstream, caller: Caller, scope: Scope, receive: Receive, send: Send) -> None:
        self._upstream, self.caller, self.scope, self._receive = upstream, caller, scope, receive
        self._outbox = Outbox(send)
        self.reply, self.gone = Reply(), asyncio.Event()
        self.stream_id = caller.header(b"x-conversation-id").decode(errors="replace")
        self.api = Api.OTHER
        self._outlives_client = self._has_early_headers = False
        self._pinging: asyncio.Task[None] | None = None
        self._helpers: list[asyncio.Task[None]] = []

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        """At its end, it waits until the client has taken the whole answer."""
        delivering = asyncio.create_task(self._outbox.deliver())
        try:
            yield
            self._outbox.close()
            if not self._outbox.is_discarded:
                await delivering
        finally:
            for task in (delivering, *self._helpers):
                task.cancel()

    async def read_body(self) -> bytes | None:
        """Returns None if it is too large. From its end on, `gone` is set when the client leaves."""
        declared = next((value for name, value in self.scope["headers"] if name == b"content-length"), b"0")
        if int(declared) > limits.MAX_BODY_BYTES:
            return None
        content = bytearray()
        while True:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                raise Gone
            content += message.get("body", b"")
            if len(content) > limits.MAX_BODY_BYTES:
                return None
            if not message.get("more_body"):
                self._helpers.append(asyncio.create_task(self._watch()))
                return bytes(content)

    async def _watch(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        if not self._outlives_client:
            self.gone.set()

    # The engine's answer.

    async def forward(
        self, content: bytes, *, outlives_client: bool = False, rewrite: Callable[[bytes], bytes] | None = None
    ) -> None:
        """If the client leaves, the connection to the engine is closed, which is how the engine learns to stop.

        `rewrite` is given the whole body of the answer.
        """
        if self.gone.is_set():
            raise Gone
        self._outlives_client = outlives_client
        self.reply.note_sent()
        await unless(self.gone, self._relay(content, rewrite))

    async def _relay(self, content: bytes, rewrite: Callable[[bytes], bytes] | None) -> None:
        async with self._upstream.session.request(
            self.scope["method"], self._upstream.target(self.scope), headers=self.caller.headers, data=content or None,
            allow_redirects=False, skip_auto_headers=_NO_DEFAULT_HEADERS,
        ) as response:  # fmt: skip
            self.reply.note_headers(response.status, response.content_type)
            headers = self.caller.for_client(response.raw_headers)
            self._upstream.note_cors(self.caller, headers)
            self._stop_pings()
            if rewrite or (self._has_early_headers and response.status != HTTPStatus.OK):
                body = await response.read()
                self._answer(response.status, without(headers, b"content-length"), rewrite(body) if rewrite else body)
                return
            if not self._has_early_headers:
                self._outbox.start(response.status, headers)
            await self._relay_body(response)

    async def _relay_body(self, response: aiohttp.ClientResponse) -> None:
        async for chunk in response.content.iter_any():
            self.reply.note_chunk(chunk)
            self._outbox.write(chunk)
            try:
                await self._outbox.room()
            except TimeoutError:
                self._outbox.discard()
                self.gone.set()
                return
        self.reply.is_complete = True
        self._outbox.end()

    # Answers of our own.

    def _answer(self, status: int, headers: RawHeaders, content: bytes) -> None:
        self._stop_pings()
        if self._has_early_headers:
            # The status is already out, so the error goes into the stream, where the engine puts its later ones.
            event = b"event: error\n" if self.api is Api.MESSAGES else b""
            self._outbox.write(event + b"data: " + content.replace(b"\n", b" ") + b"\n\n")
        else:
            self._outbox.start(status, [*headers, (b"content-length", str(len(content)).encode())])
            self._outbox.write(content)
        self._outbox.end()

    async def answer(self, status: int, content: bytes) -> None:
        """An error in JSON. It comes too late, and is left out, once the engine's own answer has begun."""
        cors_headers = await self._upstream.cors_headers(self.caller)
        if self.reply.status is None and self._outbox.is_open:
            self._answer(status, [_JSON, *cors_headers], content)

    async def start_pings(self, interval_s: float) -> None:
        cors_headers = await self._upstream.cors_headers(self.caller)
        if not self._outbox.has_started and not self.reply.is_sent:
            self._has_early_headers = True
            self._outbox.start(HTTPStatus.OK, [*_STREAM_HEADERS, *cors_headers])
            self._pinging = asyncio.create_task(self._ping(interval_s))
            self._helpers.append(self._pinging)

    async def _ping(self, interval_s: float) -> None:
        while True:
            self._outbox.write(_PING)
            await asyncio.sleep(interval_s)

    def _stop_pings(self) -> None:
        if self._pinging:
            self._pinging.cancel()
