"""What a conversation may become. The tokens that a prompt shares with each of these show where a state is needed."""

from __future__ import annotations

from ...engines.servers.connection import Json
from .chats import tool_call
from .dialects import Dialect
from .questions import Question

OTHER_TEXT = "~"
_ANOTHER_USER = {"role": "user", "content": OTHER_TEXT}


def _with_reply(chat: Json, reply: Json, following: Json) -> Json:
    """If the client has begun the reply for the model, the whole reply takes the place of that beginning."""
    messages = chat["messages"]
    if messages[-1]["role"] == "assistant":
        begun = messages[-1].get("content") or ""
        content = begun + reply["content"] if isinstance(begun, str) else [*begun, *Dialect().parts(reply["content"])]
        reply, messages = messages[-1] | reply | {"content": content}, messages[:-1]
    return chat | {"messages": [*messages, reply, following]}


def with_user_turn(chat: Json) -> Json:
    return _with_reply(chat, {"role": "assistant", "content": OTHER_TEXT}, _ANOTHER_USER)


def with_answer(chat: Json, answer: str) -> list[Json]:
    """Two next turns after the model's real answer. What their prompts share, the real next prompt begins with.

    They differ in the next question, and in whether the client sends the model's thinking back.
    """
    reply = {"role": "assistant", "content": answer}
    return [
        _with_reply(chat, reply, _ANOTHER_USER),
        _with_reply(chat, reply | {"reasoning_content": OTHER_TEXT}, {"role": "user", "content": "Why"}),
    ]


def with_tool_turns(chat: Json) -> list[Json]:
    """Some clients send the model's thinking back, and some do not."""
    call = tool_call("a" * 9, chat["tools"][0]["function"]["name"], "{}")
    reply = {"role": "assistant", "content": "", "tool_calls": [call]}
    result = {"role": "tool", "tool_call_id": call["id"], "content": OTHER_TEXT}
    return [_with_reply(chat, each, result) for each in (reply, reply | {"reasoning_content": OTHER_TEXT})]


def with_other_opening(chat: Json) -> Json:
    """Another conversation with the same system prompt and tools."""
    return chat | {"messages": [*Dialect().leading_items(chat), _ANOTHER_USER]}


def with_other_question(chat: Json, question: Question) -> Json:
    """The chat after an edit of this question. The agent's notes before it stay."""
    message = chat["messages"][question.message]
    content = message.get("content") or ""
    if isinstance(content, str):
        content = content[: question.offset] + OTHER_TEXT
    else:
        notes = str(content[question.part].get("text") or "")[: question.offset]
        content = [*content[: question.part], *Dialect().parts(notes + OTHER_TEXT)]
    return chat | {"messages": [*chat["messages"][: question.message], message | {"content": content}]}


def without_generation_prompt(chat: Json) -> Json:
    return chat | {"add_generation_prompt": False}
