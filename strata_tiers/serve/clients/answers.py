"""The text of a reply, without its thinking, as a client will send it back in its next request."""

from __future__ import annotations

import json

from ...engines.servers.connection import Json
from ...engines.servers.engine import Api

_EVENT = b"data: {"


def answer_of(api: Api, content: bytes, *, is_stream: bool) -> str:
    """`content` is the whole body of the engine's reply to a chat."""
    if not is_stream:
        return _of_body(api, json.loads(content))
    events = [json.loads(line.removeprefix(b"data: ")) for line in content.splitlines() if line.startswith(_EVENT)]
    return "".join(_of_event(api, event) for event in events)


def _of_body(api: Api, body: Json) -> str:
    if api is Api.MESSAGES:
        return "".join(block["text"] for block in body["content"] if block["type"] == "text")
    if api is Api.RESPONSES:
        return "".join(part["text"] for item in body["output"] if item["type"] == "message" for part in item["content"])
    return body["choices"][0]["message"].get("content") or ""


def _of_event(api: Api, event: Json) -> str:
    if api is Api.MESSAGES:
        return str(event.get("delta", {}).get("text", ""))
    if api is Api.RESPONSES:
        return str(event["delta"]) if event.get("type") == "response.output_text.delta" else ""
    return "".join(choice["delta"].get("content") or "" for choice in event.get("choices", ()))
