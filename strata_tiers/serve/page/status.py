"""Our own routes, under /strata: the page and its files, its JSON, and Prometheus metrics."""

from __future__ import annotations

import asyncio
import json
import re
from collections.abc import Collection
from http import HTTPStatus
from importlib.resources import files

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.requests import Request
from starlette.responses import Response

from ...backend import Backend
from ...config import Config
from ...engines.servers.connection import Connection, Json
from ...errors import UsageError
from ...prometheus import CacheCollector
from ..clients.keys import from_sign_in_box
from ..clients.reply import error_body
from ..models import Models
from .access import ACTION_HEADER, Access, Admission, Viewer, is_from_own_page
from .journal import Journal
from .metrics import ServeCollector
from .reports import Reports, Search
from .stored import SORT_KEYS

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
}
_CHALLENGE = {"WWW-Authenticate": 'Basic realm="Any name, and the engine\'s key as the password"'}
# These have nobody's data, so they need no key.
_FILES = {"/strata/status.css": "text/css", "/strata/status.js": "text/javascript", "/strata/dom.js": "text/javascript"}
_ACTION = re.compile(r"/strata/api/conversations/(?P<id>[0-9a-f]+)/(?P<action>pin|unpin|remove)")
_COMMANDS = {"pin": "pin", "unpin": "unpin", "remove": "rm"}
_PAGE_ROWS = 20
_MOST_ROWS = 1000


def _error(status: HTTPStatus, message: str) -> Response:
    return Response(error_body(int(status), message), int(status), _HEADERS, "application/json")


def _json(report: Json) -> Response:
    return Response(json.dumps(report), headers=_HEADERS, media_type="application/json")


def _file(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


def _search_of(request: Request) -> Search:
    query = request.query_params
    sort = query.get("sort", "used")
    if sort not in SORT_KEYS:
        raise UsageError(f"sort must be one of {', '.join(SORT_KEYS)}")
    offset, limit = query.get("offset", "0"), query.get("limit", str(_PAGE_ROWS))
    if not all(re.fullmatch(r"[0-9]{1,9}", number) for number in (offset, limit)):
        raise UsageError("offset and limit must be whole numbers")
    return Search(query.get("q", ""), sort, int(offset), min(int(limit), _MOST_ROWS))


class Status:
    def __init__(
        self, connection: Connection, models: Models, journal: Journal, backend: Backend, config: Config,
        own_names: Collection[str],
    ) -> None:  # fmt: skip
        self._backend = backend
        self._access = Access(connection, models, own_names)
        self._reports = Reports(models, journal, backend, config)
        self._registry = CollectorRegistry()
        for collector in (ServeCollector(models, journal), CacheCollector(backend)):  # type: ignore[arg-type]
            self._registry.register(collector)

    async def respond(self, request: Request, key: bytes) -> Response:
        if not self._access.is_our_name(request.url.hostname):
            return _error(HTTPStatus.FORBIDDEN, "use this machine's address or its own name")
        path = request.url.path.rstrip("/")
        is_reading = request.method in ("GET", "HEAD")
        if is_reading and path in _FILES:
            return Response(_file(path.rpartition("/")[2]), headers=_HEADERS, media_type=_FILES[path])
        admission = await self._access.admit(from_sign_in_box(key))
        if admission.engine == "ready" and not admission.viewer:
            return Response("This needs the engine's key.\n", HTTPStatus.UNAUTHORIZED, _CHALLENGE, "text/plain")
        try:
            if is_reading and path == "/strata":
                return await self._page(admission)
            if is_reading and path == "/strata/api/status":
                return _json(await self._status(admission))
            if not admission.viewer:
                message = f"the engine is {admission.engine}, and a key cannot be checked until it is ready"
                return _error(HTTPStatus.SERVICE_UNAVAILABLE, message)
            if is_reading:
                return await self._read(request, path, admission.viewer)
            return await self._act(request, path, admission.viewer)
        except UsageError as error:  # A bad query, or the cache has been closed because `serve` is stopping.
            return _error(HTTPStatus.BAD_REQUEST, str(error))

    async def _status(self, admission: Admission) -> Json:
        report = await self._reports.status(admission.viewer) if admission.viewer else {}
        return {"engine": admission.engine, **report}

    async def _page(self, admission: Admission) -> Response:
        """It comes with its first status, so that it is never shown empty. No text in that may end its element."""
        status = json.dumps(await self._status(admission)).replace("<", "\\u003c")
        return Response(_file("status.html").replace("FIRST_STATUS", status), headers=_HEADERS, media_type="text/html")

    async def _read(self, request: Request, path: str, viewer: Viewer) -> Response:
        if path == "/strata/metrics":
            await asyncio.to_thread(self._backend.stats)  # After a start, this waits for the catalog to load.
            return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)
        if path == "/strata/api/requests":
            return _json(self._reports.requests(viewer))
        if path == "/strata/api/conversations":
            return _json(await self._reports.conversations(viewer, _search_of(request)))
        routes = "/strata, /strata/metrics, and under /strata/api/ status, requests and conversations"
        return _error(HTTPStatus.NOT_FOUND, f"there are {routes}")

    async def _act(self, request: Request, path: str, viewer: Viewer) -> Response:
        action = _ACTION.fullmatch(path)
        if not action or request.method != "POST":
            return _error(HTTPStatus.NOT_FOUND, "POST to /strata/api/conversations/ID/ and pin, unpin or remove")
        if not is_from_own_page(request):
            return _error(
                HTTPStatus.FORBIDDEN, f"this needs the header {ACTION_HEADER}, and may not come from another site"
            )
        if not any(row.id == action["id"] for row in await self._reports.rows_of(viewer)):
            return _error(HTTPStatus.NOT_FOUND, "no conversation has that id now: an id changes with each turn")
        if fault := await self._reports.stored.run_command(_COMMANDS[action["action"]], action["id"]):
            return _error(HTTPStatus.CONFLICT, fault)
        return _json({"id": action["id"], "action": action["action"]})
