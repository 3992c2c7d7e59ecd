"""The one table of routes: what a request may do to the engine's slots, by its path as the engine will read it."""

from __future__ import annotations

import enum
import re
from dataclasses import dataclass

from ...engines.servers.engine import Api


class Effect(enum.Enum):
    OURS = "it is for the status page"
    NONE = "it uses no slot"
    USES_SLOT = "it has a prompt"
    COUNTS_TOKENS = "it has a prompt, which is only counted"
    UNLOADS = "it may unload a model"
    SLOT_ACTION = "it would save, restore or erase a slot behind our back"
    LISTS_SLOTS = "it shows what the slots are doing"
    UNKNOWN = "it is a POST that a later engine may know"


@dataclass(frozen=True)
class Route:
    effect: Effect
    path: str  # Decoded, and without the engine's --api-prefix.
    api: Api = Api.OTHER


_USING_SLOTS = {
    Api.COMPLETION: "/completion /completions /v1/completions",
    Api.CHAT: "/chat/completions /v1/chat/completions",
    Api.RESPONSES: "/responses /v1/responses",
    Api.MESSAGES: "/v1/messages",
    Api.INFILL: "/infill",
    Api.OTHER: "/embedding /embeddings /v1/embeddings /rerank /reranking /v1/rerank /v1/reranking /v1/systemone /tts "
    "/audio/speech /v1/audio/speech /audio/transcriptions /v1/audio/transcriptions",
}
_API_OF_PATH = {path: api for api, paths in _USING_SLOTS.items() for path in paths.split()}
_COUNTING = {
    "/v1/messages/count_tokens": Api.MESSAGES,
    "/chat/completions/input_tokens": Api.CHAT,
    "/v1/chat/completions/input_tokens": Api.CHAT,
    "/responses/input_tokens": Api.RESPONSES,
    "/v1/responses/input_tokens": Api.RESPONSES,
}
_SLOTLESS = {
    "/tokenize", "/detokenize", "/apply-template", "/props", "/lora-adapters", "/tools", "/cors-proxy",
    "/v1/streams/lookup", "/v1/chat/completions/control", "/load", "/v1/load", "/v1/vram", "/settings", "/config",
}  # fmt: skip
_UNLOADING = {"/models", "/models/load", "/models/unload", "/unload", "/v1/unload"}
_READING_METHODS = ("GET", "HEAD", "OPTIONS")
_ESCAPE = re.compile(rb"%u([0-9a-fA-F]{4})|%([0-9a-fA-F]{2})")


def _unescaped(escape: re.Match[bytes]) -> bytes:
    if escape[1]:
        # Version 2 drops half of a surrogate pair, which version 4 leaves as it is, and then finds no route for.
        return chr(int(escape[1], 16)).encode(errors="ignore")
    return bytes([int(escape[2], 16)])


def decoded_path(raw_path: bytes) -> str:
    """llama-server cuts a path at a #, and decodes %uXXXX as well as %XX."""
    return _ESCAPE.sub(_unescaped, raw_path.partition(b"#")[0]).decode(errors="replace")


def route_of(method: str, raw_path: bytes, api_prefix: str = "") -> Route:
    path = decoded_path(raw_path)
    if path == "/strata" or path.startswith("/strata/"):
        return Route(Effect.OURS, path)
    if method not in _READING_METHODS and "slots" in path.split("/"):
        return Route(Effect.SLOT_ACTION, path)
    if not path.startswith(f"{api_prefix}/"):
        return Route(Effect.NONE, path)
    path = path.removeprefix(api_prefix)
    if method in _READING_METHODS:
        return Route(Effect.LISTS_SLOTS if path == "/slots" and method != "OPTIONS" else Effect.NONE, path)
    if path in _UNLOADING:
        return Route(Effect.UNLOADS, path)
    if method != "POST" or path in _SLOTLESS:
        return Route(Effect.NONE, path)
    if path in _COUNTING:
        return Route(Effect.COUNTS_TOKENS, path, _COUNTING[path])
    if path in _API_OF_PATH:
        return Route(Effect.USES_SLOT, path, _API_OF_PATH[path])
    return Route(Effect.UNKNOWN, path)
