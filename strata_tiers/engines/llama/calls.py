"""The calls to llama-server that are made both by the engine's classes and before there is one."""

from __future__ import annotations

import json

from ..servers.connection import Connection, EngineError, Json
from ..servers.engine import Adapters
from ..servers.tokens import Tokens

_EVENT = b"data: "


async def render(connection: Connection, chat: Json) -> str:
    """The prompt that the model's template makes of a chat completion."""
    return str((await connection.call("/apply-template", chat))["prompt"])


async def tokenize(connection: Connection, text: str, *, is_start: bool = True) -> Tokens:
    body = {"content": text, "add_special": is_start, "parse_special": True}
    return Tokens.of((await connection.call("/tokenize", body))["tokens"])


async def read(connection: Connection, slot: int, tokens: Tokens, adapters: Adapters) -> int:
    """A completion of no tokens leaves exactly its prompt in the slot. Returns how much of that was reused.

    It is streamed with its progress, because the engine notices a closed connection when it writes to it.
    """
    body: Json = {
        "prompt": tokens.ids.tolist(),
        "id_slot": slot,
        "n_predict": 0,
        "cache_prompt": True,
        "n_cache_reuse": 0,
        "stream": True,
        "return_progress": True,
        "response_fields": ["timings"],
        # The engine samples one token all the same, and version 2 answers with an error if that is half a character.
        "logit_bias": [["a", 1000]],
    }
    if adapters:
        body["lora"] = adapters
    content = await connection.fetch("POST", "/completion", body)
    events = [line.removeprefix(_EVENT) for line in content.splitlines() if line.startswith(_EVENT)]
    last = json.loads(events[-1].decode(errors="replace")) if events else {}
    if "timings" not in last:
        raise EngineError(f"the engine did not finish reading a prompt: {last.get('error', 'its stream ended')}")
    return int(last["timings"]["cache_n"])
