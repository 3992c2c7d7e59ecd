"""The proxy's own calls to the engine."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from ..engines.llama.chats import Json
from ..engines.llama.tokens import Tokens
from ..errors import StrataError


class EngineError(StrataError):
    def __init__(self, message: str, status: int = 0) -> None:
        """`status` is 0 if the engine did not answer."""
        super().__init__(message)
        self.status = status


def key_of(headers: Mapping[str, str]) -> str:
    """Found as llama-server finds it."""
    return (headers.get("authorization") or headers.get("x-api-key", "")).removeprefix("Bearer ")


def is_strata(props: Json) -> bool:
    return "strata" in str(props.get("build_info")).lower()


@dataclass(frozen=True)
class Control:
    """Calls are made with one client's key, and in router mode for its model."""

    session: aiohttp.ClientSession
    url: str
    key: str = field(default="", repr=False)
    model: str = ""

    @property
    def owner(self) -> bytes:
        return hashlib.sha256(self.key.encode()).digest()

    async def call(self, path: str, body: Json | None = None, *, load: bool = False, **query: str) -> Any:
        """A router loads a model for any call that names it, and may unload another for that, unless told not to."""
        if self.model:
            query |= {"model": self.model} | ({} if load else {"autoload": "false"})
            body = body if body is None else body | {"model": self.model}
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        method = "GET" if body is None else "POST"
        try:
            async with self.session.request(method, self.url + path, params=query, json=body, headers=headers) as reply:
                content = await reply.read()
        except aiohttp.ClientError as error:
            raise EngineError(f"the engine does not answer: {error}") from error
        if reply.status != 200:
            raise EngineError(f"{path} answered {reply.status}: {content[:300].decode(errors='replace')}", reply.status)
        return json.loads(content.decode(errors="replace"))

    async def instance(self, props: Json) -> str:
        """A value that changes when the engine restarts, or serves another model."""
        started = (await self.call("/v1/status"))["started"] if is_strata(props) else props.get("media_marker")
        return repr([started, *map(props.get, ("model_path", "model_alias", "build_info"))])

    async def is_admitted(self) -> bool:
        """Strata checks a slot action's key before it refuses an unknown one. That would wake a llama-server."""
        try:
            if is_strata(await self.call("/props")):
                await self.act("probe", 0)
        except EngineError as error:
            if error.status in (0, 502, 503):
                raise
            return error.status not in (401, 403)
        return True

    async def act(self, action: str, slot: int, filename: str = "none") -> Json:
        return await self.call(f"/slots/{slot}", {"filename": filename}, action=action)

    async def prefill(self, slot: int, tokens: Tokens, **more: Any) -> Json:
        """Leave exactly these tokens in a slot. Returns the engine's timings."""
        body = {"prompt": tokens.ids.tolist(), "n_predict": 0, "id_slot": slot, "n_cache_reuse": 0}
        return (await self.call("/completion", body | {"response_fields": ["timings"]} | more))["timings"]

    async def render(self, chat: Json) -> str:
        return (await self.call("/apply-template", chat))["prompt"]

    async def tokenize(self, text: str, *, is_start: bool = True) -> Tokens:
        body = {"content": text, "add_special": is_start, "parse_special": True}
        return Tokens.of((await self.call("/tokenize", body))["tokens"])

    async def detokenize(self, tokens: Tokens) -> str:
        return (await self.call("/detokenize", {"tokens": tokens.ids[tokens.ids >= 0].tolist()}))["content"]
