"""Finds a person's own words among the notes that an agent sends in the user's name."""

from __future__ import annotations

import re
from dataclasses import dataclass
from itertools import takewhile

from ...engines.servers.connection import Json

# An agent encloses each note in a tag, such as <system-reminder> or <environment_context>. These names have a hyphen
# or an underscore, which tells them from the HTML that a person may paste. Codex puts a heading above one of its tags.
_NOTE = re.compile(
    r"\s*(?:<([a-zA-Z]++[-_][\w-]++)[^>]*+>.*?</\1>|# AGENTS\.md instructions.*?</INSTRUCTIONS>)\s*", re.DOTALL
)


@dataclass(frozen=True)
class Question:
    """A person's words, and where they are in a chat."""

    text: str
    message: int  # The index of their message.
    part: int  # The index of their part in that message's content.
    offset: int  # The length of the notes before them in that part.


def texts_of(message: Json) -> list[str]:
    """One for each part of its content. A part that is not text, such as an image, gives an empty one."""
    content = message.get("content") or []
    return [content] if isinstance(content, str) else [str(part.get("text") or "") for part in content]


def _question_in(chat: Json, index: int) -> Question | None:
    message = chat["messages"][index]
    if message["role"] != "user":
        return None
    texts = texts_of(message)
    for part, text in enumerate(texts):
        offset = 0
        while note := _NOTE.match(text, offset):
            offset = note.end()
        if text[offset:].strip():
            return Question(" ".join([text[offset:], *texts[part + 1 :]]), index, part, offset)
    return None


def first_question(chat: Json) -> Question | None:
    """The words that the conversation began with. If it began with nothing but notes, the first of those."""
    messages = chat["messages"]
    before_reply = range(len(list(takewhile(lambda message: message["role"] != "assistant", messages))))
    for index in before_reply:
        if question := _question_in(chat, index):
            return question
    for index, message in enumerate(messages):
        if message["role"] == "user":
            return Question(" ".join(texts_of(message)), index, 0, 0)
    return None


def last_question(chat: Json) -> Question | None:
    """The words that a person is most likely to edit."""
    for index in reversed(range(len(chat["messages"]))):
        if question := _question_in(chat, index):
            return question
    return first_question(chat)
