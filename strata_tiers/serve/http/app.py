"""The ASGI application. It looks at a request's route, its key and its size, and only then reads its body."""

from __future__ import annotations

import asyncio
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus

import aiohttp
from starlette.requests import HTTPConnection, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send
from starlette.websockets import WebSocket, WebSocketDisconnect, WebSocketState

from ...config import limits
from ...engines.servers.connection import EngineError, Json
from ...engines.servers.engine import Api
from ..clients.keys import owner_of
from ..clients.reply import error_body
from ..clients.request import read_request
from ..models import Models
from ..page.status import Status
from ..slots.turn import Turn
from ..tasks import Gone, reported, unless
from . import websocket
from .caller import Caller
from .relay import Exchange
from .routes import Effect, Route, route_of
from .upstream import Upstream

_LONGEST_MODEL_NAME = 1000
_NO_SLOTS = "This server does not support slots endpoint. Start it with `--slots`"


class _Refused(Exception):
    """An answer of our own."""

    def __init__(self, status: HTTPStatus, message: str, kind: str = "proxy_error") -> None:
        self.status, self.content = int(status), error_body(int(status), message, kind)


class Proxy:
    def __init__(
        self, upstream: Upstream, models: Models, status: Status, own_names: Collection[str], *, shows_slots: bool
    ) -> None:
        """Unless it `shows_slots`, the engine was told --no-slots, which we have overridden for our own calls."""
        self._upstream, self._models, self._status = upstream, models, status
        self._own_names, self._shows_slots = own_names, shows_slots
        self._requests: set[asyncio.Event] = set()
        self._is_stopping = False

    def stop(self) -> None:
        """Cancel the requests that are under way, and refuse new ones."""
        self._is_stopping = True
        for gone in self._requests:
            gone.set()

    @contextmanager
    def _tracked(self, gone: asyncio.Event) -> Iterator[None]:
        self._requests.add(gone)
        if self._is_stopping:
            gone.set()
        try:
            yield
        finally:
            self._requests.remove(gone)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        caller = Caller(scope, self._own_names, is_engine_local=self._upstream.is_local)
        if scope["type"] == "websocket":
            await self._websocket(caller, WebSocket(scope, receive, send))
            return
        route = route_of(scope["method"], scope["raw_path"], self._upstream.api_prefix)
        if route.effect is Effect.OURS:
            response = await self._status.respond(Request(scope, receive), caller.key)
            await response(scope, receive, send)
            return
        exchange = Exchange(self._upstream, caller, scope, receive, send)
        async with exchange.open():
            try:
                with self._tracked(exchange.gone):
                    await self._handle(exchange, route)
            except _Refused as refusal:
                await exchange.answer(refusal.status, refusal.content)
            except Gone:
                if self._is_stopping:
                    await exchange.answer(503, error_body(503, "strata-tiers is stopping"))
            except aiohttp.ClientError as error:
                await exchange.answer(502, error_body(502, f"the engine does not answer: {error}"))
            except EngineError as error:
                await exchange.answer(502, error_body(502, str(error)))

    async def _handle(self, exchange: Exchange, route: Route) -> None:
        scope, caller = exchange.scope, exchange.caller
        if not scope["raw_path"].startswith(b"/"):
            raise _Refused(HTTPStatus.BAD_REQUEST, "the request's target must be a path")
        is_hidden = route.effect is Effect.LISTS_SLOTS and not self._shows_slots
        props = None
        if _has_body(scope) or is_hidden or route.effect not in (Effect.NONE, Effect.LISTS_SLOTS):
            asking = self._upstream.connection(caller.key_headers | caller.site_headers)
            try:
                props = await unless(exchange.gone, self._models.admit(asking))
            except EngineError as error:
                if not error.is_unauthorized:
                    raise
                await exchange.answer(error.status or HTTPStatus.UNAUTHORIZED, error.content)
                return
        if route.effect is Effect.SLOT_ACTION and not self._models.is_unknown:
            raise _Refused(HTTPStatus.FORBIDDEN, "strata-tiers saves and restores the slots itself")
        if is_hidden:
            raise _Refused(HTTPStatus.NOT_IMPLEMENTED, _NO_SLOTS, "not_supported_error")
        content = await unless(exchange.gone, exchange.read_body())
        if content is None:
            message = f"a body may have {limits.MAX_BODY_BYTES >> 20} MiB at most"
            raise _Refused(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)
        if await self._may_use_a_slot(caller, route, content, props):
            await self._take_turn(exchange, route, content, props)
        else:
            await self._pass(exchange, route, content)

    async def _may_use_a_slot(self, caller: Caller, route: Route, content: bytes, props: Json | None) -> bool:
        if route.effect is Effect.UNKNOWN and content:  # Most are a client's telemetry.
            return not await self._models.leaves_slots_alone(
                self._upstream.connection(caller.key_headers), props, route.path
            )
        return route.effect is Effect.USES_SLOT

    async def _take_turn(self, exchange: Exchange, route: Route, content: bytes, props: Json | None) -> None:
        caller, query = exchange.caller, HTTPConnection(exchange.scope).query_params
        request = read_request(route.api, content, caller.first_headers)
        connection = self._upstream.connection(caller.key_headers, _model_name(request.field("model")))
        exchange.api = route.api
        turn = Turn(request, route.path, owner_of(caller.key), connection, exchange)
        if request.is_invalid:
            await self._models.before_naming(connection)
            await self._models.pass_by(turn)
        else:
            await self._models.serve(turn, props, query.get("autoload", ""))

    async def _pass(self, exchange: Exchange, route: Route, content: bytes) -> None:
        with reported("cannot save before a model is unloaded"):
            if route.effect is Effect.UNLOADS:
                await self._models.save_all()
            elif self._models.is_router and route.effect is not Effect.UNKNOWN:
                await self._before_naming(exchange.caller, exchange.scope, content)
        if route.effect is Effect.COUNTS_TOKENS:
            content = await self._steadied(exchange.caller, route, content)
        hides_slots = route.path == "/props" and exchange.scope["method"] == "GET" and not self._shows_slots
        await exchange.forward(content, rewrite=_with_slots_off if hides_slots else None)

    async def _steadied(self, caller: Caller, route: Route, content: bytes) -> bytes:
        """A template that refuses a client's prompt refuses to count its tokens too."""
        request = read_request(route.api, content, caller.first_headers)
        name = _model_name(request.field("model")) if self._models.is_router else ""
        return (await self._models.steadied(request, self._upstream.connection(caller.key_headers, name), None)).content

    async def _before_naming(self, caller: Caller, scope: Scope, content: bytes) -> None:
        """A router takes the model from a POST's body, and from any other request's query."""
        query = HTTPConnection(scope).query_params
        if query.get("autoload", "") in ("", "true", "1"):
            name = read_request(Api.OTHER, content).field("model") if content else query.get("model")
            await self._models.before_naming(self._upstream.connection(caller.key_headers, _model_name(name)))

    async def _websocket(self, caller: Caller, client: WebSocket) -> None:
        gone, was_accepted = asyncio.Event(), True
        with self._tracked(gone), suppress(Gone, WebSocketDisconnect):
            try:
                await self._before_naming(caller, client.scope, b"")
                was_accepted = await unless(gone, websocket.relay(self._upstream, caller, client))
            except aiohttp.ClientError as error:
                if client.application_state is WebSocketState.CONNECTING:
                    content = error_body(502, f"the engine does not answer: {error}")
                    await client.send_denial_response(Response(content, 502, media_type="application/json"))
        if was_accepted:  # A session reuses nothing, and leaves its slot empty.
            self._models.doubt_slots()


def _has_body(scope: Scope) -> bool:
    headers = dict(scope["headers"])
    return b"transfer-encoding" in headers or int(headers.get(b"content-length", 0)) > 0


def _model_name(name: object) -> str:
    return name if isinstance(name, str) and name.isprintable() and len(name) < _LONGEST_MODEL_NAME else ""


def _with_slots_off(props: bytes) -> bytes:
    return props.replace(b'"endpoint_slots":true', b'"endpoint_slots":false')
