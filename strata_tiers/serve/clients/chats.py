"""Anthropic and Responses bodies as the chat completions that llama-server makes of them.

`/apply-template` takes only those. A mistake here costs a hit and nothing else: the client's own body is what goes to
the engine, and parks use the tokens of the engine's file.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator

from ...engines.servers.connection import Json
from ...engines.servers.engine import Api

# Older releases of Claude Code put a new `cch` value at the head of each request, and the engine overwrites it.
_BILLING_STAMP = re.compile(r"\A(x-anthropic-billing-header:.*?cch=).{5}(?=;)", re.DOTALL)
_MEDIA_TYPES = ("image_url", "input_audio", "input_video", "video_url")
_EMPTY_MEDIA_URL = "data:image/png;base64,AAAA"


def as_chat(api: Api, body: Json) -> Json:
    """Clients write null for a field that they do not use, and the engine reads most such fields as absent."""
    if api is Api.MESSAGES:
        return _from_anthropic(body)
    if api is Api.RESPONSES:
        return _from_responses(body)
    return body


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _image(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def tool_call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _from_anthropic(body: Json) -> Json:
    chat: Json = {"messages": [each for message in body["messages"] for each in _anthropic_messages(message)]}
    if (system := body.get("system")) is not None:
        texts = [system] if isinstance(system, str) else [block.get("text") or "" for block in system]
        content = "".join(_BILLING_STAMP.sub(r"\1fffff", text) for text in texts)
        chat["messages"].insert(0, {"role": "system", "content": content})
    if body.get("tools") is not None:
        chat["tools"] = [_anthropic_tool(tool) for tool in body["tools"]]
    if (body.get("tool_choice") or {}).get("type") in ("any", "tool"):
        chat["tool_choice"] = "required"
    if effort := (body.get("output_config") or {}).get("effort"):
        chat["reasoning_effort"] = effort
    return chat | _picked(body, "chat_template_kwargs")


def _picked(source: Json, *keys: str) -> Json:
    return {key: source[key] for key in keys if key in source}


def _anthropic_tool(tool: Json) -> Json:
    function = {"name": tool["name"], "description": tool.get("description") or ""}
    function["parameters"] = tool.get("input_schema", {})
    return {"type": "function", "function": function} | _picked(tool, "defer_loading")


def _anthropic_parts(blocks: list[Json]) -> Iterator[Json]:
    for block in blocks:
        if block["type"] == "text":
            yield _text(block["text"])
        elif block["type"] == "image":
            source = block["source"]
            yield _image(source.get("url") or f"data:{source.get('media_type', 'image/jpeg')};base64,{source['data']}")
        elif block["type"] == "tool_reference":
            yield {"type": "tool_reference", "name": block["tool_name"]}


def _anthropic_messages(message: Json) -> Iterator[Json]:
    """Tool results become messages of their own, after the one that held them."""
    if not isinstance(blocks := message["content"], list):
        yield message
        return

    def of_type(kind: str) -> list[Json]:
        return [block for block in blocks if block["type"] == kind]

    own = {
        "content": list(_anthropic_parts(blocks)),
        "tool_calls": [
            tool_call(use["id"], use["name"], json.dumps(use["input"], ensure_ascii=False, separators=(",", ":")))
            for use in of_type("tool_use")
        ],
        "reasoning_content": "".join(block["thinking"] for block in of_type("thinking")),
    }
    if any(own.values()):
        yield {"role": message["role"], "content": ""} | {key: value for key, value in own.items() if value}
    for result in of_type("tool_result"):
        content = result.get("content") or ""
        if isinstance(content, list):
            parts = list(_anthropic_parts(content))
            content = "".join(part["text"] for part in parts) if all("text" in part for part in parts) else parts
        yield {"role": "tool", "tool_call_id": result["tool_use_id"], "content": content}


def _from_responses(body: Json) -> Json:
    chat = {key: value for key, value in body.items() if key not in ("input", "instructions", "tools", "reasoning")}
    messages = [{"role": "system", "content": body["instructions"] or ""}] if "instructions" in body else []
    if isinstance(body["input"], str):
        messages.append({"role": "user", "content": body["input"]})
    else:
        for item in body["input"]:
            _add_responses_item(messages, item)
    functions = [tool for tool in body.get("tools") or () if tool["type"] == "function"]
    if functions:
        chat["tools"] = [{"type": "function", "function": _responses_function(tool)} for tool in functions]
    if effort := (body.get("reasoning") or {}).get("effort"):
        chat["reasoning_effort"] = effort
    return chat | {"messages": messages}


def _responses_function(tool: Json) -> Json:
    return {key: value for key, value in tool.items() if key != "type"} | {"strict": tool.get("strict", True)}


def _responses_parts(content: str | list[Json]) -> list[Json]:
    parts = [_text(content)] if isinstance(content, str) else content
    return [_image(part["image_url"]) if part.get("image_url") else _text(part.get("text") or "") for part in parts]


def _add_responses_item(messages: list[Json], item: Json) -> None:
    """An assistant's reasoning, text and calls are separate items, and one message.

    llama-server refuses custom tools, additional tools and encrypted reasoning. Strata takes them, and for it any form
    will do that tells conversations apart.
    """
    kind = item.get("type")
    if kind in ("function_call_output", "custom_tool_call_output"):
        content = item["output"] if isinstance(item["output"], str) else _responses_parts(item["output"])
        messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": content})
        return
    if kind == "additional_tools":
        messages.append({"role": "system", "content": json.dumps(item["tools"])})
        return
    if item.get("role") not in (None, "assistant"):
        messages.append({"role": item["role"], "content": _responses_parts(item["content"])})
        return
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant"})
    reply = messages[-1]
    if kind == "function_call":
        reply.setdefault("tool_calls", []).append(tool_call(item["call_id"], item["name"], item["arguments"]))
    elif kind == "custom_tool_call":  # Its input is free text, such as a patch.
        arguments = json.dumps({"input": item["input"]})
        reply.setdefault("tool_calls", []).append(tool_call(item["call_id"], item["name"], arguments))
    elif kind == "reasoning":
        reply.setdefault("content", [])
        thoughts = item.get("content")
        reply["reasoning_content"] = thoughts[0]["text"] if thoughts else item.get("encrypted_content") or ""
    else:
        reply.setdefault("content", []).extend(_responses_parts(item["content"]))


def media_of(chat: Json) -> list[Json]:
    """Each part that the template shows as a marker, in order."""
    contents = (message.get("content") for message in chat["messages"])
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return [part for part in parts if part.get("type") in _MEDIA_TYPES]


def without_media_data(chat: Json) -> Json:
    """The template shows only a marker for an image. Yet the engine would fetch or decode it for each of our calls."""

    def emptied(part: Json) -> Json:
        kind = part.get("type")
        if kind not in _MEDIA_TYPES:
            return part
        return part | {kind: {"data": "AAAA", "format": "wav"} if kind == "input_audio" else {"url": _EMPTY_MEDIA_URL}}

    messages = []
    for message in chat["messages"]:
        content = message.get("content")
        messages.append(message | {"content": list(map(emptied, content))} if isinstance(content, list) else message)
    return chat | {"messages": messages}
