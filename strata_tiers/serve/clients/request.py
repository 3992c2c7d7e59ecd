"""Reads the body of a request that may use a slot, and decides how far it can be cached."""

from __future__ import annotations

import json
from dataclasses import dataclass

from ...cache import Label
from ...engines.servers.connection import Json
from ...engines.servers.engine import Api
from . import chats
from .conversation import Conversation, RawPrompt
from .threads import Headers, Thread, thread_of

# Without its field, the engine refuses a request before it looks for a slot.
_REQUIRED_FIELDS = {Api.COMPLETION: "prompt", Api.CHAT: "messages", Api.MESSAGES: "messages", Api.RESPONSES: "input"}
# What reading a body of an unexpected shape can raise. The engine may still accept such a body.
SHAPE_ERRORS = (KeyError, IndexError, TypeError, AttributeError, ValueError, RecursionError)


@dataclass(frozen=True)
class ClientRequest:
    api: Api
    content: bytes
    body: Json | None = None  # None if the content could not be read as a JSON object.
    conversation: Conversation | None = None  # None if it is not cached, and then `why_uncached` says why.
    why_uncached: str = ""
    fits_one_slot: bool = False  # Whether it is known to be one prompt with one reply.
    is_invalid: bool = False  # Whether the engine is sure to refuse it, without touching a slot.
    thread: Thread | None = None  # None if the client does not name its session.

    def label_for(self, owner: bytes) -> Label:
        """What `ls` shows of it. Two keys that send one id have two sessions."""
        assert self.conversation
        title, thread = self.conversation.title, self.thread
        if not thread:
            return Label(title)
        session, name = (text.encode(errors="backslashreplace") for text in (thread.session, thread.name))
        return Label(title, owner + session, name, thread.purpose.value)

    def field(self, name: str) -> object:
        return self.body.get(name) if self.body else None


def encoded(body: Json) -> bytes:
    return json.dumps(body, ensure_ascii=False).encode(errors="backslashreplace")


def read_request(api: Api, content: bytes, headers: Headers | None = None) -> ClientRequest:
    headers = headers or {}
    is_form = headers.get("content-type", "").lower().startswith("multipart/")
    if is_form or headers.get("content-encoding"):  # The engine reads these, and we do not.
        return ClientRequest(api, content, why_uncached="its body is not plain JSON")
    try:
        # The engine's parser takes a zero byte for the end of its input.
        body = json.loads(content.partition(b"\0")[0].decode("utf-8-sig"))
    except (json.JSONDecodeError, UnicodeDecodeError):
        return ClientRequest(api, content, why_uncached="its body is not JSON", is_invalid=api is not Api.OTHER)
    except (ValueError, RecursionError):  # These are limits of Python's, which the engine may not have.
        return ClientRequest(api, content, why_uncached="its body was not understood")
    if not isinstance(body, dict):
        return ClientRequest(api, content, why_uncached="its body is not an object", is_invalid=api is not Api.OTHER)
    if api is Api.OTHER:
        return ClientRequest(api, content, body, why_uncached="it is no completion")
    try:
        return _read_completion(api, content, body, headers)
    except SHAPE_ERRORS:
        return ClientRequest(api, content, body, why_uncached="its body was not understood")


def _read_completion(api: Api, content: bytes, body: Json, headers: Headers) -> ClientRequest:
    def uncached(reason: str, *, fits_one_slot: bool = True, is_invalid: bool = False) -> ClientRequest:
        return ClientRequest(api, content, body, None, reason, fits_one_slot, is_invalid)

    extra = body.get("extra_params") if api in (Api.MESSAGES, Api.RESPONSES) else None
    extra = extra if isinstance(extra, dict) else {}
    fields = body | extra
    required = _REQUIRED_FIELDS.get(api)
    if required and required not in fields:
        return uncached(f"it has no {required}", is_invalid=True)
    if any(fields.get(name) not in (None, 1) for name in ("n", "n_cmpl")):
        return uncached("it asks for several replies", fits_one_slot=False)
    if api is Api.INFILL:
        return uncached("the engine makes an infill's prompt itself")
    raw = _only_prompt(fields["prompt"]) if api is Api.COMPLETION else ""
    if raw is None:
        return uncached("its prompt is not one text or one list of tokens", fits_one_slot=False)
    if fields.get("cache_prompt") is False or fields.get("n_cache_reuse"):
        return uncached("it sets cache_prompt or n_cache_reuse")
    if extra.get("lora"):
        return uncached("it sets lora in extra_params")
    try:
        conversation = Conversation.of_raw(raw, fields) if raw else Conversation.of_chat(chats.as_chat(api, fields))
    except SHAPE_ERRORS:
        return uncached("its messages were not understood")
    return ClientRequest(
        api, content, body, conversation, fits_one_slot=True, thread=thread_of(headers, body, conversation)
    )


def _only_prompt(prompt: object) -> RawPrompt | None:
    if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
        prompt = prompt[0]
    if isinstance(prompt, str):
        return prompt or None
    if isinstance(prompt, list) and all(type(each) is int and 0 <= each < 2**31 for each in prompt):
        return prompt or None
    return None
