"""Sessions in the shapes that Claude Code, Codex and OpenCode send, with filler in place of their prompts.

The sizes are in proportion to those of the real clients. docs/agents.md says which releases those were.
"""

import datetime
import hashlib
import json
import uuid
from dataclasses import dataclass

from .agent_model import CALL_START, TOOL
from .servers import text

MONDAY = datetime.date(2026, 3, 9)
# The tiny models have a token for each byte, and a real model has one for about four. So this is a third of real size.
REAL_BYTES_A_TOKEN = 12


@dataclass(frozen=True)
class Question:
    text: str


@dataclass(frozen=True)
class Reply:
    thinking: str
    text: str
    calls_tool: bool


@dataclass(frozen=True)
class Result:
    text: str


@dataclass(frozen=True)
class Note:
    """What the client tells the model in a system message of its own."""

    text: str


@dataclass(frozen=True)
class Request:
    path: str
    body: dict
    headers: dict


def filler(real_bytes, seed):
    return text(real_bytes // REAL_BYTES_A_TOKEN, seed)


def _tagged(tag, content):
    return f"<{tag}>\n{content}\n</{tag}>"


class Session:
    """A subagent is a session with a `parent`. It has the parent's tools but the last two."""

    tool_bytes = 0

    def __init__(self, question, *, parent=None, date=MONDAY):
        self.id, self.parent, self.history = str(uuid.uuid4()), parent, [Question(question)]
        self.first_date = self.date = parent.date if parent else date

    def ask(self, question):
        self.history.append(Question(question))
        return self

    def add_result(self, result):
        self.history.append(Result(result))
        return self

    def add_note(self, note):
        self.history.append(Note(note))
        return self

    def ask_next_day(self, question):
        self.date += datetime.timedelta(days=1)
        return self.ask(question)

    def edit_last_question(self, question):
        places = [index for index, entry in enumerate(self.history) if isinstance(entry, Question)]
        del self.history[places[-1] :]
        return self.ask(question)

    def request(self, *, ends_loop=False):
        raise NotImplementedError

    def title_request(self):
        """None if the client asks for no title."""
        return None

    def reply_in(self, body):
        raise NotImplementedError

    def send(self, server, *, ends_loop=False):
        """Returns the engine's answer, and adds the reply in it to the history."""
        request = self.request(ends_loop=ends_loop)
        answer = server.call(request.path, request.body, headers=request.headers)
        self.history.append(reply := self.reply_in(answer))
        assert reply.calls_tool != ends_loop, answer
        return answer

    def tool_descriptions(self):
        names = [TOOL, *(f"tool{number}" for number in range(7 if self.parent else 9))]
        return {name: filler(self.tool_bytes // 10 - 100 * REAL_BYTES_A_TOKEN, name) for name in names}


_NO_ARGUMENTS = {"type": "object", "properties": {}}
_MOST_TOKENS = 200


class ClaudeCode(Session):
    tool_bytes = 32_000

    def _system(self, prompt):
        stamp = hashlib.sha256(self.history[0].text.encode()).hexdigest()[:3]
        line = f"x-anthropic-billing-header: cc_version=2.1.358.{stamp}; cc_entrypoint=cli;"
        line += " cc_is_subagent=true;" if self.parent else ""
        return [{"type": "text", "text": each} for each in (line, filler(600, "who"), prompt)]

    def _headers(self):
        if self.parent:
            return {"X-Claude-Code-Session-Id": self.parent.id, "x-claude-code-agent-id": self.id}
        return {"X-Claude-Code-Session-Id": self.id}

    def ask_next_day(self, question):
        return super().ask_next_day(question).add_note(f"The date is now {self.date}.")

    def request(self, *, ends_loop=False):
        reminders = [_tagged("system-reminder", filler(1200, seed)) for seed in ("rules", "repository")]
        first = [{"type": "text", "text": each} for each in (*reminders, self.history[0].text)]
        environment = f"# Environment\n{filler(9000, 'environment')}\nToday's date is {self.first_date}."
        messages = [{"role": "user", "content": first}, {"role": "system", "content": environment}]
        messages += [self._message(entry, index) for index, entry in enumerate(self.history) if index]
        if isinstance(content := messages[-1]["content"], str):
            messages[-1]["content"] = [{"type": "text", "text": content}]
        messages[-1]["content"][-1]["cache_control"] = {"type": "ephemeral"}
        tools = [
            {"name": name, "description": description, "input_schema": _NO_ARGUMENTS}
            for name, description in self.tool_descriptions().items()
        ]
        system = self._system(filler(5500, "subagent" if self.parent else "main"))
        body = {"system": system, "messages": messages, "tools": tools, "max_tokens": _MOST_TOKENS, "temperature": 0}
        return Request("/v1/messages", body | ({"stop_sequences": [CALL_START]} if ends_loop else {}), self._headers())

    def _message(self, entry, index):
        match entry:
            case Question(words) | Note(words):
                return {"role": "user" if isinstance(entry, Question) else "system", "content": words}
            case Result(words):
                result = {"type": "tool_result", "tool_use_id": f"call{index - 1}", "content": words}
                return {"role": "user", "content": [result]}
        content = [{"type": "thinking", "thinking": entry.thinking}, {"type": "text", "text": entry.text}]
        if entry.calls_tool:
            content.append({"type": "tool_use", "id": f"call{index}", "name": TOOL, "input": {}})
        return {"role": "assistant", "content": content}

    def title_request(self):
        messages = [{"role": "user", "content": self.history[0].text}]
        body = {"system": self._system(filler(3500, "title")), "messages": messages, "max_tokens": 8, "temperature": 0}
        return Request("/v1/messages", body, self._headers())

    def reply_in(self, body):
        blocks = {block["type"]: block for block in body["content"]}
        return Reply(blocks["thinking"]["thinking"], blocks["text"]["text"], "tool_use" in blocks)


class Codex(Session):
    tool_bytes = 17_000

    def _context(self, date):
        return _tagged("environment_context", f"<cwd>/project</cwd>\n<current_date>{date}</current_date>")

    def ask_next_day(self, question):
        super().ask_next_day(question)
        self.history.insert(-1, Question(self._context(self.date)))
        return self

    def request(self, *, ends_loop=False):
        rules = f"# AGENTS.md instructions for /project\n\n{_tagged('INSTRUCTIONS', filler(2400, 'rules'))}"
        items = [
            self._message("developer", filler(17_000, "main")),
            self._message("developer", filler(4500, "permissions")),
            self._message("user", rules, self._context(self.first_date)),
        ]
        for index, entry in enumerate(self.history):
            items += self._items(entry, index)
        tools = [
            {"type": "function", "name": name, "description": description, "parameters": _NO_ARGUMENTS}
            for name, description in self.tool_descriptions().items()
        ]
        body = {"input": items, "tools": tools, "max_output_tokens": _MOST_TOKENS, "temperature": 0}
        headers = {"session-id": (self.parent or self).id, "thread-id": self.id}
        return Request("/v1/responses", body | ({"stop": [CALL_START]} if ends_loop else {}), headers)

    def _message(self, role, *texts):
        kind = "output_text" if role == "assistant" else "input_text"
        return {"type": "message", "role": role, "content": [{"type": kind, "text": each} for each in texts]}

    def _items(self, entry, index):
        match entry:
            case Question(words) | Note(words):
                return [self._message("user" if isinstance(entry, Question) else "developer", words)]
            case Result(words):
                return [{"type": "function_call_output", "call_id": f"call{index - 1}", "output": words}]
        thinking = {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": entry.thinking}]}
        items = [thinking, self._message("assistant", entry.text)]
        if entry.calls_tool:
            items.append({"type": "function_call", "call_id": f"call{index}", "name": TOOL, "arguments": "{}"})
        return items

    def reply_in(self, body):
        items = {item["type"]: item for item in body["output"]}
        thinking, words = (items[kind]["content"][0]["text"] for kind in ("reasoning", "message"))
        return Reply(thinking, words, "function_call" in items)


class OpenCode(Session):
    tool_bytes = 21_000

    def _headers(self):
        parent = {"x-parent-session-id": self.parent.id} if self.parent else {}
        return {"x-session-id": self.id, "x-opencode-session-id": self.id} | parent

    def add_note(self, note):
        return self  # It sends no late system message.

    def request(self, *, ends_loop=False):
        environment = f"<env>\n  Working directory: /project\n  Today's date: {self.date:%a %b %d %Y}\n</env>"
        system = "\n".join([filler(8800, "main"), environment, filler(2400, "rules")])
        messages = [{"role": "system", "content": system}]
        messages += [self._message(entry, index) for index, entry in enumerate(self.history)]
        tools = [
            {"type": "function", "function": {"name": name, "description": description, "parameters": _NO_ARGUMENTS}}
            for name, description in self.tool_descriptions().items()
        ]
        body = {"messages": messages, "tools": tools, "max_tokens": _MOST_TOKENS, "temperature": 0}
        return Request("/v1/chat/completions", body | ({"stop": [CALL_START]} if ends_loop else {}), self._headers())

    def _message(self, entry, index):
        match entry:
            case Question(words):
                return {"role": "user", "content": words}
            case Result(words):
                return {"role": "tool", "tool_call_id": f"call{index - 1}", "content": words}
        message = {"role": "assistant", "content": entry.text, "reasoning_content": entry.thinking}
        if entry.calls_tool:
            function = {"name": TOOL, "arguments": json.dumps({})}
            message["tool_calls"] = [{"id": f"call{index}", "type": "function", "function": function}]
        return message

    def title_request(self):
        asked = [{"role": "user", "content": each} for each in ("Name this conversation:", self.history[0].text)]
        messages = [{"role": "system", "content": filler(2500, "title")}, *asked]
        return Request(
            "/v1/chat/completions", {"messages": messages, "max_tokens": 8, "temperature": 0}, self._headers()
        )

    def reply_in(self, body):
        message = body["choices"][0]["message"]
        return Reply(message["reasoning_content"], message["content"], bool(message.get("tool_calls")))


CLIENTS = {"Claude Code": ClaudeCode, "Codex": Codex, "OpenCode": OpenCode}
