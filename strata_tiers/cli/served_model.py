"""Asks a running `serve` which model it has, and how long that model's context is."""

from __future__ import annotations

import json
from contextlib import closing
from dataclasses import dataclass, field
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import urlencode, urlsplit

from ..config.text import printable
from ..errors import ConfigError

# Claude Code asks for a login if it has no key. Every agent gets this one, so that it is the same client to `serve`.
PLACEHOLDER_KEY = "local"

_ANSWER_TIMEOUT_S = 30.0
_LOAD_TIMEOUT_S = 600.0  # A router loads a model before it answers a question about it.
_MOST_ANSWER_BYTES = 16 << 20

JsonReply = dict[str, Any]


@dataclass(frozen=True)
class Server:
    url: str  # Without /v1.
    key: str = field(repr=False)


@dataclass(frozen=True)
class ServedModel:
    server: Server
    name: str
    context_tokens: int


def find_model(server: Server, name: str | None, context_tokens: int | None) -> ServedModel:
    """Asks the server for `name` and `context_tokens`, where they are None.

    Even if both are given, it checks that the server is ready and accepts the key.
    """
    props = _get(server, "/props")
    listing = _get(server, "/v1/models")
    if not props and not listing:
        raise ConfigError(f"what answers at {server.url} is not `strata-tiers serve`: it has no /props or /v1/models")
    models = _models_by_name(listing)
    name = name or _obvious_model(server, models)
    is_router = props.get("role") == "router"
    if is_router and not _has_model(models, name):
        raise ConfigError(f"{server.url} has no model {name!r}. It has {_names(models)}")
    if context_tokens is None:
        if is_router:
            props = _get(server, f"/props?{urlencode({'model': name})}", _LOAD_TIMEOUT_S)
        context_tokens = _nested(props, "default_generation_settings", "n_ctx")
        if not isinstance(context_tokens, int) or context_tokens <= 0:
            raise ConfigError(f"{server.url} does not say how many tokens its context has: give --context")
    return ServedModel(server, name, context_tokens)


def _models_by_name(listing: JsonReply) -> dict[str, JsonReply]:
    entries = listing.get("data")
    if not isinstance(entries, list):
        return {}
    return {entry["id"]: entry for entry in entries if is_model_name(_nested(entry, "id"))}


def _has_model(models: dict[str, JsonReply], name: str) -> bool:
    return name in models or any(name in entry.get("aliases", ()) for entry in models.values())


def is_model_name(name: object) -> bool:
    return isinstance(name, str) and name != "" and name.isprintable()


def _obvious_model(server: Server, models: dict[str, JsonReply]) -> str:
    """The only model, or else the only one that a router has loaded."""
    if not models:
        raise ConfigError(f"{server.url} names no model: give --model")
    loaded = [name for name, entry in models.items() if _nested(entry, "status", "value") == "loaded"]
    candidates = loaded or list(models)
    if len(candidates) > 1:
        raise ConfigError(f"{server.url} has several models, so give --model with one of {_names(models)}")
    return candidates[0]


def _names(models: dict[str, JsonReply]) -> str:
    return ", ".join(models) or "none"


def _nested(value: Any, outer: str, *inner: str) -> Any:
    """`value[outer][inner]...`, or None if the server's answer has some other shape."""
    for name in (outer, *inner):
        if not isinstance(value, dict):
            return None
        value = value.get(name)
    return value


def _get(server: Server, path: str, timeout_s: float = _ANSWER_TIMEOUT_S) -> JsonReply:
    """The JSON object at that path, which is empty if the server has none there.

    Unlike urllib, http.client uses no proxy and follows no redirect, so the key goes to this server alone.
    """
    url = urlsplit(server.url)
    connection_type = HTTPSConnection if url.scheme == "https" else HTTPConnection
    try:
        with closing(connection_type(url.netloc, timeout=timeout_s)) as connection:
            connection.request("GET", url.path + path, headers={"Authorization": f"Bearer {server.key}"})
            response = connection.getresponse()
            content = response.read(_MOST_ANSWER_BYTES)
    except ConnectionRefusedError as error:
        raise ConfigError(
            f"nothing listens at {server.url}: start `strata-tiers serve`, or give --url before the agent's name"
        ) from error
    except (OSError, HTTPException) as error:
        raise ConfigError(f"{server.url} does not answer: {printable(str(error))}") from error
    try:
        answer = json.loads(content)
    except ValueError:
        answer = None
    if response.status not in (HTTPStatus.OK, HTTPStatus.NOT_FOUND):
        raise ConfigError(_refusal(server, path, response.status, answer))
    return answer if response.status == HTTPStatus.OK and isinstance(answer, dict) else {}


def _refusal(server: Server, path: str, status: int, answer: object) -> str:
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        problem = "needs an API key" if server.key == PLACEHOLDER_KEY else "refuses the API key"
        return f"{server.url} {problem}: set LLAMA_API_KEY to the engine's key"
    reason = printable(str(_nested(answer, "error", "message") or "no reason given"))
    if status == HTTPStatus.SERVICE_UNAVAILABLE:
        return f"{server.url} is still loading its model ({reason}): try again when `serve` says that it is ready"
    if status == HTTPStatus.BAD_GATEWAY:
        return f"the engine behind {server.url} is starting or has stopped ({reason}): see what `serve` says"
    return f"{server.url} answers {path} with status {status} ({reason})"
