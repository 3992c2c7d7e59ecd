"""Whose conversation a request is, as far as its messages tell. Nothing here needs the engine or its tokens."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from os.path import commonprefix

from ...engines.servers.connection import Json
from . import questions
from .questions import Question

RawPrompt = str | list[int]  # A completion's text, or its tokens.

# The fields beside the messages that change a prompt. They and the digests below name whole files, so they are part of
# the on-disk format.
_TEMPLATE_KEYS = ("tools", "tool_choice", "chat_template_kwargs", "reasoning_effort", "response_format", "lora")
# A raw prompt has no messages. Pieces of this many characters or tokens stand in for them.
_PIECE_LENGTH = 256
_OPENING_PIECES = 4
# A host that renders the chat itself may rewrite this much of the end of a raw prompt in its next turn.
_REWRITTEN_LENGTH = 64
TEXT_BYTES_A_TOKEN = 3  # For a guess at a conversation's tokens, where the engine does not show them.


@dataclass(frozen=True, eq=False)
class Conversation:
    chat: Json | None  # As a chat completion, whichever API it came by. None for a raw prompt.
    raw: RawPrompt
    digests: list[bytes]  # For each message, a digest of it and of all before it.
    ends: list[int]  # For each message, the bytes of text up to its end.

    @classmethod
    def of_chat(cls, chat: Json) -> Conversation:
        messages = [_canonical(message) for message in chat["messages"]]
        if not messages or not all(isinstance(message["role"], str) for message in messages):
            raise TypeError("a chat needs messages with roles")
        return cls._chained(chat, "", chat, messages)

    @classmethod
    def of_raw(cls, prompt: RawPrompt, body: Json) -> Conversation:
        ends = range(_PIECE_LENGTH, len(prompt) + 1, _PIECE_LENGTH)
        return cls._chained(None, prompt, body, [prompt[end - _PIECE_LENGTH : end] for end in ends])

    @classmethod
    def _chained(
        cls, chat: Json | None, raw: RawPrompt, fields: Json, pieces: list[Json] | list[RawPrompt]
    ) -> Conversation:
        digest = json.dumps([fields.get(key) for key in _TEMPLATE_KEYS]).encode()
        size, digests, ends = len(digest), [], []
        for piece in pieces:
            text = json.dumps(piece, sort_keys=True).encode()
            digest = hashlib.sha256(digest + text).digest()
            size += len(text)
            digests.append(digest)
            ends.append(size)
        return cls(chat, raw, digests, ends)

    @cached_property
    def roles(self) -> list[str]:
        return [message["role"] for message in self.chat["messages"]] if self.chat else []

    @cached_property
    def first_question(self) -> Question | None:
        return questions.first_question(self.chat) if self.chat else None

    @cached_property
    def last_question(self) -> Question | None:
        return questions.last_question(self.chat) if self.chat else None

    @property
    def title(self) -> str:
        return self.first_question.text if self.first_question else ""

    @property
    def has_reply(self) -> bool:
        return "assistant" in self.roles

    @property
    def has_tools(self) -> bool:
        return bool(self.chat and self.chat.get("tools"))

    @property
    def is_in_tool_loop(self) -> bool:
        """Whether the model has yet to answer a tool's result. An agent may add a user's message to that."""
        return self.was_in_tool_loop(len(self.roles))

    def was_in_tool_loop(self, messages: int) -> bool:
        """The same of the earlier request that had only so many of these messages."""
        since_last_reply = takewhile(lambda role: role != "assistant", reversed(self.roles[:messages]))
        return "tool" in since_last_reply

    @property
    def ends_with_question(self) -> bool:
        """Whether the model has yet to reply to the person's last words."""
        return self.last_question is not None and "assistant" not in self.roles[self.last_question.message :]

    @property
    def first_question_end(self) -> int:
        """The messages up to the person's first words. Requests that share these are taken for one conversation."""
        if not self.chat:
            return _OPENING_PIECES
        return self.first_question.message + 1 if self.first_question else len(self.roles) + 1

    @property
    def opening_bytes(self) -> int:
        """The text up to the end of the first question. Its tokens are fewer than that."""
        return self.ends[min(self.first_question_end, len(self.ends)) - 1] if self.chat else 0

    def shared_messages(self, other: Conversation) -> int:
        return len(commonprefix([self.digests, other.digests]))

    def continues(self, earlier: Conversation) -> bool:
        """Whether this is the same conversation again, or a later turn of it."""
        if self.chat:
            return earlier.chat is not None and self.shared_messages(earlier) == len(earlier.digests)
        if earlier.chat:
            return False
        settled = len(earlier.raw) - _REWRITTEN_LENGTH if len(earlier.raw) > _PIECE_LENGTH else len(earlier.raw)
        return self.raw[:settled] == earlier.raw[:settled]


def _canonical(message: Json) -> Json:
    """Clients move cache markers between turns, and write the same text as a string or as a list."""
    content = message.get("content") or []
    parts = [content] if isinstance(content, str) else [part.get("text", part) for part in content]
    return {key: value for key, value in message.items() if key != "cache_control"} | {"content": parts}
