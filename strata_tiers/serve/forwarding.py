"""Passes a request to the engine, and its reply back, as they are."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable

import aiohttp
from starlette.responses import JSONResponse, Response
from starlette.types import Scope, Send
from starlette.websockets import WebSocket
from yarl import URL

from .reply import Reply

# These describe one connection, and not the message.
_HOP_HEADERS = {b"connection", b"keep-alive", b"te", b"trailer", b"transfer-encoding", b"upgrade", b"proxy-connection"}
_NO_DEFAULT_HEADERS = ("Accept", "Accept-Encoding", "Content-Type", "User-Agent")


def new_session() -> aiohttp.ClientSession:
    """A connection for each call: an idle one would hold one of the engine's threads, or be closed under a request."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True), timeout=aiohttp.ClientTimeout(sock_connect=10),
        cookie_jar=aiohttp.DummyCookieJar(), auto_decompress=False, skip_auto_headers=("Accept-Encoding",),
    )  # fmt: skip


def error_response(status: int, message: str) -> Response:
    """In llama-server's form."""
    return JSONResponse({"error": {"code": status, "message": message, "type": "proxy_error"}}, status)


def _without(headers: Iterable[tuple[bytes, bytes]], *more: bytes) -> list[tuple[bytes, bytes]]:
    return [(name, value) for name, value in headers if name.lower() not in {*_HOP_HEADERS, *more}]


def _target(url: str, scope: Scope) -> URL:
    query = b"?" + scope["query_string"] if scope["query_string"] else b""
    return URL(url + (scope["raw_path"] + query).decode("latin-1"), encoded=True)


def _request_headers(scope: Scope) -> list[tuple[str, str]]:
    headers = _without(scope["headers"], b"content-length", b"expect")
    return [(name.decode(), value.decode(errors="replace")) for name, value in headers]


async def forward(
    session: aiohttp.ClientSession, url: str, scope: Scope, content: bytes, send: Send, reply: Reply
) -> None:
    """Cancelling this closes the connection, which is how the engine learns to stop."""
    reply.sending()
    async with session.request(
        scope["method"], _target(url, scope), headers=_request_headers(scope), data=content or None,
        allow_redirects=False, skip_auto_headers=_NO_DEFAULT_HEADERS,
    ) as response:  # fmt: skip
        reply.begin(response.status, response.content_type)
        await send(
            {"type": "http.response.start", "status": response.status, "headers": _without(response.raw_headers)}
        )
        async for chunk in response.content.iter_any():
            reply.add(chunk)
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
        reply.is_complete = True
        await send({"type": "http.response.body"})


async def relay(session: aiohttp.ClientSession, url: str, client: WebSocket, reply: Reply) -> None:
    """The same for a WebSocket."""
    headers = [pair for pair in _request_headers(client.scope) if not pair[0].startswith("sec-websocket")]
    reply.sending()
    async with session.ws_connect(
        _target(url, client.scope), headers=headers, protocols=client.scope["subprotocols"], max_msg_size=0
    ) as engine:
        await client.accept(engine.protocol)
        reply.begin(101, "")

        async def upwards() -> None:
            while (message := await client.receive())["type"] == "websocket.receive":
                text = message.get("text")
                await (engine.send_bytes(message["bytes"]) if text is None else engine.send_str(text))

        async def downwards() -> None:
            async for message in engine:
                if message.type in (aiohttp.WSMsgType.TEXT, aiohttp.WSMsgType.BINARY):
                    await client.send(
                        {"type": "websocket.send", "text" if isinstance(message.data, str) else "bytes": message.data}
                    )
            await client.close(engine.close_code or 1000)

        directions = [asyncio.create_task(upwards()), asyncio.create_task(downwards())]
        try:
            await next(asyncio.as_completed(directions))
        finally:
            for task in directions:
                task.cancel()
