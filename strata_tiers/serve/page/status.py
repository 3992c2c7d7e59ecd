"""Our own routes: the page at /strata, and Prometheus metrics at /strata/metrics."""

from __future__ import annotations

import asyncio
import ipaddress
import socket
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import humanfriendly
import jinja2
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from ...backend import Backend
from ...config import Config
from ...config.sizes import format_size
from ...config.text import ago, printable
from ...engines.servers.connection import Connection, EngineError
from ...errors import StrataError
from ...prometheus import CacheCollector
from ...upkeep.directory import DirectorySnapshot
from ...upkeep.inventory import ListedConversation, conversations
from ..clients.keys import from_sign_in_box, owner_of
from ..clients.reply import error_body
from ..models import Models
from .journal import Journal

_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'",
    "Cache-Control": "no-store",
}
_MOST_CONVERSATIONS = 20


def _error(status: int, message: str) -> Response:
    return Response(error_body(status, message), status, media_type="application/json")


class Status(Collector):
    def __init__(
        self, connection: Connection, models: Models, journal: Journal, backend: Backend, config: Config,
        own_names: Collection[str],
    ) -> None:  # fmt: skip
        self._connection, self._models, self._journal, self._backend = connection, models, journal, backend
        self._directory, self._remote = Path(config.directory or ""), config.remote
        self._names = {"localhost", *own_names, socket.gethostname().lower()}
        self._registry = CollectorRegistry()
        for collector in (self, CacheCollector(backend)):  # type: ignore[arg-type]
            self._registry.register(collector)
        pages = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
        pages.filters |= {"printable": printable, "size": format_size, "ago": ago, "count": "{:,}".format}
        pages.filters["span"] = lambda seconds: humanfriendly.format_timespan(round(seconds, 1), max_units=2)
        self._page = pages.get_template("status.html")

    def _is_our_name(self, host: str | None) -> bool:
        """A web page can point a name of its own at this address, but it cannot make the browser send an address."""
        with suppress(ValueError):
            return bool(ipaddress.ip_address(host or ""))
        return host in self._names

    async def _admits(self, key: bytes) -> bool:
        text = key.decode(errors="replace")
        if not text.isprintable():
            return False
        headers = {"Authorization": f"Bearer {text}"} if key else {}
        try:
            await self._models.admit(replace(self._connection, headers=headers), waits=False)
        except EngineError as error:
            if not error.is_unauthorized:
                raise
            return False
        return True

    async def respond(self, request: Request, key: bytes) -> Response:
        if not self._is_our_name(request.url.hostname):
            return _error(403, "use this machine's address or its own name")
        key = from_sign_in_box(key)
        try:
            if not await self._admits(key):
                challenge = {"WWW-Authenticate": 'Basic realm="Any name, and the engine\'s key as the password"'}
                return Response("This needs the engine's key.\n", 401, challenge, "text/plain")
            is_open = not key or await self._admits(b"")
        except EngineError as error:
            return _error(503, f"a key cannot be checked until the engine is ready: {error}")
        path = request.url.path.rstrip("/") if request.method in ("GET", "HEAD") else ""
        if path not in ("/strata", "/strata/metrics"):
            return _error(404, "there are GET /strata and GET /strata/metrics")
        stats = await asyncio.to_thread(self._backend.stats)  # After a start, this waits for the catalog to load.
        if path == "/strata/metrics":
            return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)
        stored = await asyncio.to_thread(self._conversations)
        page = self._page.render(
            journal=self._journal, stats=stats, models=self._models, directory=self._directory,
            requests=[record for record in reversed(self._journal.recent) if is_open or record.owner == owner_of(key)],
            conversations=stored[:_MOST_CONVERSATIONS], stored=len(stored), with_titles=is_open,
            remote=self._remote, answers=self._backend.is_remote_reachable,
        )  # fmt: skip
        return HTMLResponse(page, headers=_PAGE_HEADERS)

    def _conversations(self) -> list[ListedConversation]:
        with suppress(StrataError):  # The cache has logged what is wrong with its directory.
            return conversations(DirectorySnapshot(self._directory).tree)
        return []

    def collect(self) -> Iterator[Metric]:
        journal, unsaved = self._journal, sum(model.saver.unsaved for model in self._models.all)
        requests = CounterMetricFamily(
            "strata_requests", "Requests, by where their prompt came from", labels=["source"]
        )
        for source in ("slot", "ram", "disk", "remote", "miss", "uncached"):
            requests.add_metric([source], journal.requests[source])
        yield requests
        yield CounterMetricFamily(
            "strata_prompt_reused_tokens", "Prompt tokens that were reused", journal.reused_tokens
        )
        yield CounterMetricFamily("strata_prompt_read_tokens", "Prompt tokens that were read", journal.read_tokens)
        yield CounterMetricFamily("strata_saved_seconds", "Estimated time that restores saved", journal.saved_s)
        yield CounterMetricFamily(
            "strata_wasted_restores", "Restores that were not all reused", journal.wasted_restores
        )
        actions = [model.engine.actions for model in self._models.all]
        yield CounterMetricFamily(
            "strata_slot_saves", "Files that the engine wrote", sum(each.saves for each in actions)
        )
        yield CounterMetricFamily(
            "strata_slot_restores", "Files that the engine read", sum(each.restores for each in actions)
        )
        read_ahead = [model.read_ahead for model in self._models.all if model.read_ahead]
        yield CounterMetricFamily(
            "strata_read_ahead_tokens", "Tokens that were read ahead", sum(each.read_tokens for each in read_ahead)
        )
        is_pending = any(each.has_work for each in read_ahead)
        yield GaugeMetricFamily("strata_reading_ahead", "1 until the slots are ready for their next turns", is_pending)
        parks = sum(len(model.saver.pending.subjects) for model in self._models.all)
        yield GaugeMetricFamily("strata_parks_under_way", "Saves that have begun and are not in the cache yet", parks)
        yield GaugeMetricFamily("strata_unsaved_slots", "Slots that are in use, or not parked yet", unsaved)
