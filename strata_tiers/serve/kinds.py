"""The kinds of engine that `serve` knows, and what it says of any other."""

from __future__ import annotations

from contextlib import suppress

from ..engines.ik.server import IkKind
from ..engines.llama.server import LlamaKind
from ..engines.servers.connection import Connection, EngineError, Json
from ..engines.servers.kind import Kind
from ..engines.strata.server import StrataKind

# The others' /props imitate llama-server's, so they come first.
_KINDS: tuple[Kind, ...] = (StrataKind(), IkKind(), LlamaKind())

_UNKNOWN = "the engine is none of llama-server, ik_llama.cpp and Strata, so its requests pass untouched"
_BEHIND_LLAMA_SWAP = (
    "llama-swap is behind `serve`, where it hides the engine's slots. Put it in front, and give each model a line such "
    "as: cmd: strata-tiers serve --cache-dir DIR --port ${PORT} -- llama-server -m MODEL"
)


def kind_of(props: Json) -> Kind | None:
    return next((kind for kind in _KINDS if kind.recognises(props)), None)


async def props_while_down(connection: Connection) -> Json | None:
    """For an engine whose /props answers 503. None unless it is one that will stay down until it is asked to load."""
    for kind in _KINDS:
        if props := await kind.props_while_down(connection):
            return props
    return None


async def why_unknown(connection: Connection) -> str:
    """For a server that no kind recognises."""
    with suppress(EngineError):
        listed = await connection.call("/running")
        if isinstance(listed, dict) and "running" in listed:
            return _BEHIND_LLAMA_SWAP
    return _UNKNOWN
