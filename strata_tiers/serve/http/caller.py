"""A request's headers: whose it is, and how the engine will get them."""

from __future__ import annotations

import ipaddress
from collections.abc import Collection, Iterable
from contextlib import suppress

from starlette.types import Scope

from ..listening import LOOPBACK_NAMES

RawHeaders = list[tuple[bytes, bytes]]

# These describe one connection, and not the message.
_HOP_HEADERS = {b"connection", b"keep-alive", b"te", b"trailer", b"transfer-encoding", b"upgrade", b"proxy-connection"}
_KEY_HEADERS = (b"authorization", b"x-api-key")
_SITE_HEADERS = (b"host", b"origin", b"sec-fetch-site", b"sec-fetch-mode")
_LOOPBACK_HOST = b"127.0.0.1"


def without(headers: Iterable[tuple[bytes, bytes]], *names: bytes) -> RawHeaders:
    """Without these, and those that concern only one connection."""
    return [(name, value) for name, value in headers if name.lower() not in _HOP_HEADERS and name.lower() not in names]


def host_name(host: bytes) -> str:
    """The name in a Host header, without its port."""
    text = host.decode("latin-1").lower()
    return text[1:].partition("]")[0] if text.startswith("[") else text.partition(":")[0]


def _is_remote_address(address: str) -> bool:
    with suppress(ValueError):
        return not ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback
    return False


def _as_text(headers: Iterable[tuple[bytes, bytes]]) -> list[tuple[str, str]]:
    """aiohttp sends text as UTF-8, so a key such as "clé" arrives as the client sent it."""
    return [(name.decode(), value.decode(errors="replace")) for name, value in headers]


class Caller:
    def __init__(self, scope: Scope, own_names: Collection[str], *, is_engine_local: bool) -> None:
        """`own_names` are those that `serve` was told to listen on."""
        self._headers: RawHeaders = []
        for header, value in without(scope["headers"], b"content-length", b"expect"):
            # Of two keys, builds differ in which they read. So they get only the one that we go by.
            if header not in _KEY_HEADERS or not any(header == earlier for earlier, _ in self._headers):
                self._headers.append((header, value))
        self.origin = self.header(b"origin")
        name, local_address = host_name(self.header(b"host")), (scope.get("server") or [""])[0]
        is_honest = _is_remote_address(local_address) or name in own_names
        if is_engine_local and is_honest and name not in LOOPBACK_NAMES:
            self._call_it_loopback()

    def _call_it_loopback(self) -> None:
        """With --tools or --cors-origins, the engine refuses a loopback connection that names another host, as a web
        page's would after DNS rebinding. All of ours are on loopback, so an honest name has to be translated."""
        host = self.header(b"host")
        replaced = {b"host": _LOOPBACK_HOST}
        if host and self.origin.partition(b"://")[2].lower() == host.lower():
            replaced[b"origin"] = b"http://" + _LOOPBACK_HOST
        self._headers = [(name, replaced.get(name, value)) for name, value in self._headers]

    def header(self, name: bytes) -> bytes:
        """As the engine will get it."""
        return next((value for other, value in self._headers if other == name), b"")

    @property
    def key(self) -> bytes:
        """Found as llama-server finds it."""
        return (self.header(b"authorization") or self.header(b"x-api-key")).removeprefix(b"Bearer ")

    @property
    def headers(self) -> list[tuple[str, str]]:
        return _as_text(self._headers)

    @property
    def first_headers(self) -> dict[str, str]:
        """By name. Of a header that is repeated, this has the first, which is the one that the engine reads."""
        return dict(reversed(self.headers))

    @property
    def key_headers(self) -> dict[str, str]:
        return dict(_as_text(pair for pair in self._headers if pair[0] in _KEY_HEADERS))

    @property
    def site_headers(self) -> dict[str, str]:
        """Those by which the engine judges a browser's request."""
        return dict(_as_text(pair for pair in self._headers if pair[0] in _SITE_HEADERS))

    def for_client(self, headers: Iterable[tuple[bytes, bytes]]) -> RawHeaders:
        """The engine's headers, in which it may have echoed an origin that we translated."""
        echo = (b"access-control-allow-origin", self.header(b"origin"))
        return [(name, self.origin if (name.lower(), value) == echo else value) for name, value in without(headers)]
