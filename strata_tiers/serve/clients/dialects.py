"""How each chat API writes its messages, for the code that edits a client's body in that API's own form."""

from __future__ import annotations

from collections.abc import Callable
from itertools import takewhile

from ...engines.servers.connection import Json
from ...engines.servers.engine import Api

SYSTEM, USER, ASSISTANT, TOOL = "system", "user", "assistant", "tool"

MessageContent = str | list[Json]  # A text, or parts that are mostly texts.


class Dialect:
    """That of chat completions. The others differ from it in a few places."""

    messages_key = "messages"
    system_key = ""  # The field for a system prompt, if the API has one beside its messages.
    text_type = "text"

    def role(self, item: Json) -> str:
        """One of the four above."""
        return SYSTEM if item["role"] == "developer" else str(item["role"])

    def message(self, role: str, text: str) -> Json:
        return {"role": role, "content": self.parts(text)}

    def tool_result(self, earlier: Json, text: str) -> Json:
        """One more result of the call that `earlier` answers."""
        return earlier | {"content": text}

    def parts(self, content: MessageContent) -> list[Json]:
        return [{"type": self.text_type, "text": content}] if isinstance(content, str) else content

    def items(self, body: Json) -> list[Json]:
        items = body[self.messages_key]
        return [self.message(USER, items)] if isinstance(items, str) else list(items)

    def leading_items(self, body: Json) -> list[Json]:
        """The system messages at the start of the list."""
        return list(takewhile(lambda item: self.role(item) == SYSTEM, self.items(body)))

    def system_texts(self, body: Json) -> list[str]:
        """Those of the system prompt, in order."""
        contents = [body.get(self.system_key) or [], *(item.get("content", []) for item in self.leading_items(body))]
        return [part["text"] for content in contents for part in self.parts(content) if part.get("text")]

    def with_system_prompt_edited(self, body: Json, edit: Callable[[str], str]) -> Json:
        """`edit` is given each of its `system_texts`."""
        if body.get(self.system_key):
            body = body | {self.system_key: _edited(body[self.system_key], edit)}
        if leading := self.leading_items(body):
            # Codex lists some of its tools in a developer's item that has no content.
            edited = [
                item | {"content": _edited(item["content"], edit)} if "content" in item else item for item in leading
            ]
            body = body | {self.messages_key: edited + self.items(body)[len(leading) :]}
        return body


def _edited(content: MessageContent, edit: Callable[[str], str]) -> MessageContent:
    """A part that the edit leaves empty is dropped, since the engine may put a line feed between parts."""
    if isinstance(content, str):
        return edit(content)
    parts = []
    for part in content:
        if not part.get("text"):
            parts.append(part)
        elif text := edit(part["text"]):
            parts.append(part | {"text": text})
    return parts


class _Anthropic(Dialect):
    system_key = "system"

    def role(self, item: Json) -> str:
        return TOOL if self._results(item) else super().role(item)

    def _results(self, item: Json) -> list[Json]:
        return [part for part in self.parts(item["content"]) if part["type"] == "tool_result"]

    def tool_result(self, earlier: Json, text: str) -> Json:
        result = {"type": "tool_result", "tool_use_id": self._results(earlier)[-1]["tool_use_id"], "content": text}
        return {"role": USER, "content": [result]}


class _Responses(Dialect):
    messages_key, system_key, text_type = "input", "instructions", "input_text"

    def role(self, item: Json) -> str:
        if "role" in item:
            return super().role(item)
        return TOOL if "output" in item else ASSISTANT

    def message(self, role: str, text: str) -> Json:
        return {"type": "message"} | super().message(role, text)

    def tool_result(self, earlier: Json, text: str) -> Json:
        return {"type": earlier["type"], "call_id": earlier["call_id"], "output": text}


DIALECTS = {Api.CHAT: Dialect(), Api.MESSAGES: _Anthropic(), Api.RESPONSES: _Responses()}
