"""The ids by which coding agents name their sessions. docs/agents.md lists where each client puts them."""

from __future__ import annotations

import enum
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from ...engines.servers.connection import Json
from .conversation import Conversation

Headers = Mapping[str, str]  # By their names in lower case.


class Purpose(enum.Enum):
    MAIN = "main"  # The conversation that the person sees.
    SUBAGENT = "subagent"
    SIDE = "side"  # A request for a title or a summary, which has no next turn.


@dataclass(frozen=True)
class Thread:
    """One line of conversation in a client's session."""

    session: str
    name: str = ""  # It is empty for the main one.
    purpose: Purpose = Purpose.MAIN


def thread_of(headers: Headers, body: Json, conversation: Conversation) -> Thread | None:
    """None if the client sends no id."""
    thread = _of_claude_code(headers, body) or _of_codex(headers, body) or _of_opencode(headers)
    if thread and _is_side_request(headers, conversation):
        return Thread(thread.session, conversation.digests[0].hex(), Purpose.SIDE)
    if not thread and headers.get("x-session-id"):  # Any client may send this, and have no tools at all.
        return Thread(headers["x-session-id"])
    return thread


def _is_side_request(headers: Headers, conversation: Conversation) -> bool:
    """An agent gives the model tools in all other requests."""
    if not conversation.chat or conversation.has_tools:
        return False
    is_codex_summary = _field(headers.get("x-codex-turn-metadata"), "request_kind") == "compaction"
    return is_codex_summary or not conversation.has_reply


def _field(source: object, name: str) -> str:
    """A text field of an object, which may itself have been sent as JSON text. Empty if there is no such field."""
    if isinstance(source, str):
        with suppress(ValueError, RecursionError):
            source = json.loads(source)
    value = source.get(name) if isinstance(source, dict) else None
    return value if isinstance(value, str) else ""


def _main_or_subagent(session: str, subagent: str) -> Thread | None:
    if not session:
        return None
    return Thread(session, subagent, Purpose.SUBAGENT) if subagent else Thread(session)


def _of_claude_code(headers: Headers, body: Json) -> Thread | None:
    session = headers.get("x-claude-code-session-id") or _field(_field(body.get("metadata"), "user_id"), "session_id")
    return _main_or_subagent(session, headers.get("x-claude-code-agent-id", ""))


def _of_codex(headers: Headers, body: Json) -> Thread | None:
    """Codex gives a session the id of its main thread, so a thread with any other id is a subagent."""
    metadata = body.get("client_metadata")
    own = headers.get("thread-id") or _field(metadata, "thread_id")
    if not own:
        return None
    session = headers.get("session-id") or _field(metadata, "session_id") or headers.get("x-codex-parent-thread-id")
    return _main_or_subagent(session, own) if session and session != own else Thread(own)


def _of_opencode(headers: Headers) -> Thread | None:
    """A subagent has a session of its own, and names its parent's."""
    own, parent = headers.get("x-opencode-session-id", ""), headers.get("x-parent-session-id")
    if parent:
        return _main_or_subagent(parent, own or headers.get("x-session-id", ""))
    return _main_or_subagent(own, "")
