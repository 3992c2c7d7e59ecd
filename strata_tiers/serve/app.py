"""The ASGI application: sorts requests into ours, those that may use a slot, and those that only pass."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import aiohttp
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.types import Receive, Scope, Send
from starlette.websockets import WebSocket, WebSocketDisconnect

from .. import limits
from .control import Control, key_of
from .forwarding import error_response, forward, relay
from .models import Models
from .reply import Reply
from .status import Status
from .tasks import Gone, logged, unless
from .turn import APIS, Turn, json_object

# Any other POST may use a slot, as far as we know.
_SLOTLESS = re.compile(
    r"/((de)?tokenize|apply-template|props|tools|cors-proxy|streams/lookup|.*/(input_tokens|count_tokens|control))"
)
_UNLOADING = re.compile(r"/models(/.*)?")


class Proxy:
    def __init__(self, control: Control, models: Models, status: Status) -> None:
        self._control, self._models, self._status = control, models, status
        self._requests: set[asyncio.Event] = set()
        self._is_stopping = False

    async def stop(self) -> None:
        """Cancel the requests that are under way, and refuse new ones."""
        self._is_stopping = True
        for gone in self._requests:
            gone.set()
        while self._requests:
            await asyncio.sleep(0.01)

    @contextmanager
    def _tracked(self) -> Iterator[asyncio.Event]:
        self._requests.add(gone := asyncio.Event())
        if self._is_stopping:
            gone.set()
        try:
            yield gone
        finally:
            self._requests.remove(gone)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            return await self._websocket(WebSocket(scope, receive, send))
        request, path = Request(scope, receive), scope["path"]
        if path == "/strata" or path.startswith("/strata/"):
            response = await self._status.respond(request)
        elif not path.startswith("/"):
            response = error_response(400, "the request's target must be a path")
        elif request.method not in ("GET", "HEAD", "OPTIONS") and "slots" in path.split("/"):
            response = error_response(403, "strata-tiers saves and restores the slots itself")
        elif (content := await _content(request)) is None:
            response = error_response(413, f"a body may have {limits.MAX_BODY_BYTES >> 20} MiB at most")
        elif not (failure := await self._pass(request, content, send)):
            return
        else:
            response = error_response(503 if self._is_stopping else 502, failure)
        await response(scope, receive, send)

    def _turn(self, connection: HTTPConnection, api: str, content: bytes, gone: asyncio.Event) -> Turn:
        body = json_object(content)
        model = body.get("model", connection.query_params.get("model"))
        model = model if isinstance(model, str) and model.isprintable() and len(model) < 1000 else ""
        return Turn(api, content, body, replace(self._control, key=key_of(connection.headers), model=model), gone)

    async def _pass(self, request: Request, content: bytes, send: Send) -> str:
        """Returns what went wrong, if the client has had no answer."""
        path, reply = request.scope["path"].removeprefix("/v1"), Reply()

        async def watch() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass
            gone.set()

        async def send_on(content: bytes) -> None:
            if gone.is_set():
                raise Gone
            await unless(gone, forward(self._control.session, self._control.url, request.scope, content, send, reply))

        with self._tracked() as gone:
            watcher = asyncio.create_task(watch())
            try:
                if request.method != "POST" or _SLOTLESS.fullmatch(path):
                    await send_on(content)
                elif _UNLOADING.fullmatch(path):
                    with logged("cannot save before a model is unloaded"):
                        if await replace(self._control, key=key_of(request.headers)).is_admitted():
                            await self._models.save_all()
                    await send_on(content)
                else:
                    turn = self._turn(request, APIS.get(path, path), content, gone)
                    reply = turn.reply
                    await self._models.serve(turn, send_on)
            except Gone:
                return "" if reply.status else "strata-tiers is stopping"
            except aiohttp.ClientError as error:
                return "" if reply.status else f"the engine does not answer: {error}"
            finally:
                watcher.cancel()
        return ""

    async def _websocket(self, client: WebSocket) -> None:
        with self._tracked() as gone, suppress(Gone, WebSocketDisconnect):
            turn, control = self._turn(client, client.scope["path"], b"", gone), self._control
            try:
                await self._models.serve(
                    turn, lambda _: unless(gone, relay(control.session, control.url, client, turn.reply))
                )
            except aiohttp.ClientError as error:
                if not turn.reply.status:
                    status = error.status if isinstance(error, aiohttp.ClientResponseError) else 502
                    await client.send_denial_response(error_response(status, "the engine refused the WebSocket"))


async def _content(request: Request) -> bytes | None:
    """None if it is too large, or never came."""
    content = bytearray()
    with suppress(ClientDisconnect):
        async for chunk in request.stream():
            content += chunk
            if max(len(content), int(request.headers.get("content-length", 0))) > limits.MAX_BODY_BYTES:
                return None
        return bytes(content)
    return None
