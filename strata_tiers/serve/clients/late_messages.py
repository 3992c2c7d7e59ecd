"""Turns a system message that is not the first into one that a template accepts in the same place.

Many templates refuse such a message. Others leave it out, or move it to the start, which changes the whole prompt.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping

from ...engines.servers.connection import Json
from .dialects import ASSISTANT, SYSTEM, TOOL, USER, Dialect
from .questions import texts_of


class Form(enum.Enum):
    UNCHANGED = "it stays a system message"
    TOOL_RESULT = "it becomes one more result of the last tool call"
    USER_MESSAGE = "it becomes a user's message"
    JOINED = "it becomes a part of the system or user's message beside it"


# The forms to try, best first, by the role of the message before. After a tool's result, a user's message would end
# the tool loop in the template's eyes, and one that drops old thinking would then write the whole loop anew.
FORMS_TO_TRY = {
    SYSTEM: (Form.UNCHANGED, Form.JOINED),
    USER: (Form.UNCHANGED, Form.USER_MESSAGE, Form.JOINED),
    ASSISTANT: (Form.UNCHANGED, Form.USER_MESSAGE, Form.JOINED),
    TOOL: (Form.UNCHANGED, Form.TOOL_RESULT, Form.USER_MESSAGE),
}


def likeliest_form(previous_role: str) -> Form:
    """For an engine that cannot be asked what its template accepts."""
    return Form.JOINED if previous_role == SYSTEM else Form.USER_MESSAGE


def _text_of(dialect: Dialect, item: Json) -> str | None:
    """None unless it is a system message of nothing but text."""
    if dialect.role(item) != SYSTEM or "content" not in item:
        return None
    if not all("text" in part for part in dialect.parts(item["content"])):
        return None
    return "\n".join(texts_of(item))


def _roles_before(dialect: Dialect, body: Json) -> list[str | None]:
    """For each item, the role of the last one before it that is not a late system message. None if it is first."""
    roles, last = [], None if body.get(dialect.system_key) is None else SYSTEM
    for item in dialect.items(body):
        roles.append(last)
        if last is None or dialect.role(item) != SYSTEM:
            last = dialect.role(item)
    return roles


def roles_before_late_messages(dialect: Dialect, body: Json) -> set[str]:
    pairs = zip(dialect.items(body), _roles_before(dialect, body), strict=True)
    return {
        previous_role
        for item, previous_role in pairs
        if previous_role in FORMS_TO_TRY and _text_of(dialect, item) is not None
    }


def reshaped(dialect: Dialect, body: Json, forms: Mapping[str, Form]) -> Json:
    """`forms` has the form of a late message by the role of the message before it."""
    items: list[Json] = []
    joins_next_user = False
    for item, previous_role in zip(dialect.items(body), _roles_before(dialect, body), strict=True):
        text, form = _text_of(dialect, item), forms.get(previous_role or "", Form.UNCHANGED)
        if text is None or form is Form.UNCHANGED:
            if joins_next_user and dialect.role(item) == USER:
                items[-1] = item | {"content": [*items[-1]["content"], *dialect.parts(item["content"])]}
            else:
                items.append(item)
            joins_next_user = False
        elif form is Form.TOOL_RESULT:
            items.append(dialect.tool_result(items[-1], _marked(text)))
        elif form is Form.USER_MESSAGE:
            items.append(dialect.message(USER, _marked(text)))
        # The form is JOINED: to the system prompt's own field, to the message before, or to the user's message after.
        elif previous_role == SYSTEM and not items:
            body = body | {dialect.system_key: _with_more(dialect, body[dialect.system_key], text)}
        elif previous_role == SYSTEM and "content" not in items[-1]:  # Codex's list of tools, which no text can join.
            items.append(item)
        elif previous_role == SYSTEM:
            items[-1] = items[-1] | {"content": _with_more(dialect, items[-1]["content"], text)}
        elif dialect.role(items[-1]) == USER:
            items[-1] = items[-1] | {"content": _with_more(dialect, items[-1]["content"], _marked(text))}
        else:
            items.append(dialect.message(USER, _marked(text) + "\n\n"))
            joins_next_user = True
    return body | {dialect.messages_key: items}


def _marked(text: str) -> str:
    """So that neither the model nor our own search for a question takes it for the person's words."""
    return f"<system-reminder>\n{text}\n</system-reminder>"


def _with_more(dialect: Dialect, content: str | list[Json], text: str) -> str | list[Json]:
    return f"{content}\n\n{text}" if isinstance(content, str) else [*content, *dialect.parts(f"\n\n{text}")]


# A template is tried with a short chat. It accepts a form if it shows all of these texts, in this order.
TRIAL_TEXTS = ("trial-before", "trial-late", "trial-after")


def trial_chat(previous_role: str, form: Form) -> Json:
    """A chat completion that has a late message in this form, after a message of this role."""
    dialect, (before, late, later) = Dialect(), TRIAL_TEXTS
    system, user = dialect.message(SYSTEM, "rules"), dialect.message(USER, "question")
    call = {"id": "a" * 9, "type": "function", "function": {"name": "look", "arguments": "{}"}}
    chat: Json = {}
    if previous_role == SYSTEM:
        start = [dialect.message(SYSTEM, before)]
    elif previous_role == USER:
        start = [system, dialect.message(USER, before)]
    elif previous_role == ASSISTANT:
        start = [system, user, dialect.message(ASSISTANT, before)]
    else:
        result = {"role": TOOL, "tool_call_id": call["id"], "content": before}
        start = [system, user, {"role": ASSISTANT, "content": "", "tool_calls": [call]}, result]
        function = {"name": "look", "description": "Looks", "parameters": {"type": "object", "properties": {}}}
        chat["tools"] = [{"type": "function", "function": function}]
    reply = [dialect.message(ASSISTANT, "answer")] if previous_role in (USER, TOOL) else []
    chat["messages"] = [*start, dialect.message(SYSTEM, late), *reply, dialect.message(USER, later)]
    return reshaped(dialect, chat, {previous_role: form})
