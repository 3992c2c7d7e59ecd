"""Who may see the status page, how much of it, and who may change something through it."""

from __future__ import annotations

import asyncio
import ipaddress
import socket
from collections import OrderedDict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from http import HTTPStatus

from starlette.requests import Request

from ...engines.servers.connection import Connection, EngineError
from ..clients.keys import owner_of
from ..models import Models

ACTION_HEADER = "X-Strata-Action"
_PATIENCE_S = 3.0
_MOST_REMEMBERED = 64


@dataclass(frozen=True)
class Viewer:
    owner: bytes
    sees_all: bool  # The engine checks no keys, so they keep nobody out.

    def may_see(self, owner: bytes) -> bool:
        return self.sees_all or owner == self.owner


@dataclass(frozen=True)
class Admission:
    engine: str  # "ready", "loading" or "down".
    viewer: Viewer | None  # None if the engine refuses the key, or cannot be asked and has not accepted it before.


class Access:
    def __init__(self, connection: Connection, models: Models, own_names: Collection[str]) -> None:
        self._connection = connection
        self._models = models
        self._names = {"localhost", *own_names, socket.gethostname().lower()}
        self._accepted = OrderedDict[bytes, Viewer]()  # By owner. They keep their view while the engine is down.

    def is_our_name(self, host: str | None) -> bool:
        """A web page can point a name of its own at this address, but it cannot make the browser send an address."""
        with suppress(ValueError):
            return bool(ipaddress.ip_address(host or ""))
        return host in self._names

    async def admit(self, key: bytes) -> Admission:
        owner = owner_of(key)
        try:
            async with asyncio.timeout(_PATIENCE_S):
                is_accepted = await self._engine_accepts(key)
                sees_all = is_accepted and (not key or await self._engine_accepts(b""))
        except (EngineError, TimeoutError) as error:
            is_loading = isinstance(error, EngineError) and error.status == HTTPStatus.SERVICE_UNAVAILABLE
            return Admission("loading" if is_loading else "down", self._accepted.get(owner))
        if not sees_all:  # The engine may have been given its keys only now.
            self._accepted = OrderedDict(
                (each, viewer) for each, viewer in self._accepted.items() if not viewer.sees_all
            )
        self._accepted.pop(owner, None)
        if not is_accepted:
            return Admission("ready", None)
        self._accepted[owner] = Viewer(owner, sees_all)
        if len(self._accepted) > _MOST_REMEMBERED:
            self._accepted.popitem(last=False)
        return Admission("ready", self._accepted[owner])

    async def _engine_accepts(self, key: bytes) -> bool:
        text = key.decode(errors="replace")
        if not text.isprintable():
            return False
        headers = {"Authorization": f"Bearer {text}"} if key else {}
        try:
            props = await self._models.admit(replace(self._connection, headers=headers), waits=False)
        except EngineError as error:
            if not error.is_unauthorized:
                raise
            return False
        if props is None:  # It has failed in some other way, and so has not judged the key.
            raise EngineError("the engine's /props does not answer")
        return True


def is_from_own_page(request: Request) -> bool:
    """Whether another site cannot have sent this request, though the browser would add the user's key to it.

    A page of another site can set a header of its own only after a CORS preflight, which we never grant.
    """
    headers = request.headers
    origin = headers.get("origin")
    is_same_origin = origin is None or origin.partition("://")[2].lower() == headers.get("host", "").lower()
    return ACTION_HEADER in headers and is_same_origin and headers.get("sec-fetch-site", "same-origin") == "same-origin"
