"""The proxy's own calls to the engine."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

import aiohttp

from ...errors import StrataError

Json = dict[str, Any]

_QUOTED_BYTES = 300


class EngineError(StrataError):
    """A call of ours failed. `status` and `content` are the engine's answer, and `status` is None if it gave none."""

    def __init__(self, message: str, status: int | None = None, content: bytes = b"") -> None:
        super().__init__(message)
        self.status = status
        self.content = content

    @property
    def is_unavailable(self) -> bool:
        """Whether the engine is down or loading, as opposed to refusing this call."""
        return self.status in (None, HTTPStatus.BAD_GATEWAY, HTTPStatus.SERVICE_UNAVAILABLE)

    @property
    def is_unauthorized(self) -> bool:
        return self.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)


@dataclass(frozen=True)
class Connection:
    """Calls are made on behalf of one client. `headers` carry its key, and `model` names its model to a router."""

    session: aiohttp.ClientSession
    url: str
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    model: str = ""

    async def call(self, path: str, body: Json | None = None, **query: str) -> Any:
        """A GET, or a POST if there is a body. Returns the JSON of the answer."""
        content = await self.fetch("GET" if body is None else "POST", path, body, **query)
        try:
            return json.loads(content.decode(errors="replace"))
        except ValueError:
            raise EngineError(f"{path} did not answer with JSON", HTTPStatus.OK, content) from None

    async def fetch(self, method: str, path: str, body: Json | None = None, **query: str) -> bytes:
        if self.model:
            # A router loads a model for any call that names it, and may unload another to make room for it.
            query = {"model": self.model, "autoload": "false"} | query
            if body is not None:
                body = body | {"model": self.model}
        try:
            async with self.session.request(
                method, self.url + path, params=query, json=body, headers=self.headers, allow_redirects=False
            ) as response:
                content = await response.read()
        except aiohttp.ClientError as error:
            raise EngineError(f"the engine does not answer: {error}") from error
        if response.status not in (HTTPStatus.OK, HTTPStatus.NO_CONTENT):
            quoted = content[:_QUOTED_BYTES].decode(errors="replace")
            raise EngineError(f"{path} answered {response.status}: {quoted}", response.status, content)
        return content
