"""The engine as an HTTP server."""

from __future__ import annotations

import sys
from contextlib import suppress

import aiohttp
from starlette.types import Scope
from yarl import URL

from ...engines.servers.connection import Connection
from ..listening import LOOPBACK_NAMES
from .caller import Caller, RawHeaders

_MOST_CONNECTIONS = 512  # The engine's backlog.
_MOST_ORIGINS = 64
_CORS_TIMEOUT = aiohttp.ClientTimeout(total=2)


def _raise_descriptor_limit() -> int:
    """Each request takes a descriptor for its client and one for the engine. Returns how many the process may have."""
    if sys.platform == "win32":
        return sys.maxsize
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS reports a hard limit that it does not grant.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        soft = hard
    return sys.maxsize if soft == resource.RLIM_INFINITY else soft


def new_session() -> aiohttp.ClientSession:
    """A connection for each call: an idle one would hold one of the engine's threads, or be closed under a request.

    Calls past the limit wait their turn, which leaves most descriptors for clients.
    """
    connector = aiohttp.TCPConnector(limit=min(_MOST_CONNECTIONS, _raise_descriptor_limit() // 8), force_close=True)
    return aiohttp.ClientSession(
        connector=connector, timeout=aiohttp.ClientTimeout(sock_connect=10), cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False, skip_auto_headers=("Accept-Encoding",),
    )  # fmt: skip


class Upstream:
    def __init__(self, session: aiohttp.ClientSession, url: str, api_prefix: str) -> None:
        """Clients put the `api_prefix` into their paths themselves, and we into those of our own calls."""
        self.session, self.url, self.api_prefix = session, url, api_prefix
        self._base = URL(url)
        self.is_local = self._base.host in LOOPBACK_NAMES
        self._cors_by_origin: dict[bytes, RawHeaders] = {}

    def connection(self, headers: dict[str, str], model: str = "") -> Connection:
        return Connection(self.session, self.url + self.api_prefix, headers, model)

    def target(self, scope: Scope) -> URL:
        """Exactly what the client asked for, with nothing decoded or normalised."""
        return URL.build(
            scheme=self._base.scheme, authority=self._base.raw_authority,
            path=self._base.raw_path.rstrip("/") + scope["raw_path"].decode("latin-1"),
            query_string=scope["query_string"].decode("latin-1"), encoded=True,
        )  # fmt: skip

    def note_cors(self, caller: Caller, headers: RawHeaders) -> None:
        """`headers` are those of an answer to this caller."""
        self._cors_by_origin.pop(caller.origin, None)
        self._cors_by_origin[caller.origin] = [
            pair for pair in headers if pair[0].lower().startswith(b"access-control-")
        ]
        if len(self._cors_by_origin) > _MOST_ORIGINS:
            del self._cors_by_origin[next(iter(self._cors_by_origin))]

    async def cors_headers(self, caller: Caller) -> RawHeaders:
        """Those that the engine gives this caller, or last gave it. Without them a web page cannot read our answer."""
        if not caller.origin:
            return []
        with suppress(aiohttp.ClientError, TimeoutError):
            url, headers = f"{self.url}{self.api_prefix}/health", caller.site_headers
            async with self.session.get(url, headers=headers, timeout=_CORS_TIMEOUT, allow_redirects=False) as response:
                self.note_cors(caller, caller.for_client(response.raw_headers))
        return self._cors_by_origin.get(caller.origin, [])
