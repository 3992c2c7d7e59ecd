"""Finds a conversation's title for `strata-tiers ls`, which is the first user message in its prompt.

A prompt comes as tokens. So it is decoded, and searched for the markers that the chat template puts around a question.
"""

from __future__ import annotations

from os.path import commonprefix
from typing import Any, NamedTuple

import jinja2
import numpy as np

_QUESTION = "\x01"
# The sample chats from which the markers are learnt, as the role and the text of each message.
_CHATS = (
    (("user", _QUESTION),),
    (("system", "x"), ("user", _QUESTION)),
    (("user", _QUESTION), ("assistant", "x"), ("user", "x")),
    (("user", "x"), ("assistant", "x"), ("user", _QUESTION)),
)
# Only the start of a long prompt is decoded. If the question does not end there, the next look is longer.
_FIRST_LOOK_TOKENS = 1024
_LOOK_GROWTH = 4


class _KnownTitle(NamedTuple):
    """Any prompt that begins with these tokens has this title."""

    tokens: Any
    title: str


def _common_suffix(texts: list[str]) -> str:
    return commonprefix([text[::-1] for text in texts])[::-1]


class Titles:
    def __init__(self, processor: Any) -> None:
        """`processor` may also be a tokenizer. Without either, or without a chat template, there are no titles."""
        self._tokenizer = getattr(processor, "tokenizer", processor)
        self._opening = ""
        self._closing = ""
        self._latest: _KnownTitle | None = None  # It spares a conversation's later turns the decoding.
        if getattr(processor, "chat_template", None):
            self._find_markers(processor)

    def _find_markers(self, processor: Any) -> None:
        """The markers are the text that surrounds the question in every sample chat that the template accepts."""
        texts_before = []
        texts_after = []
        for chat in _CHATS:
            messages = []
            for role, text in chat:
                content = text if processor is self._tokenizer else [{"type": "text", "text": text}]
                messages.append({"role": role, "content": content})
            try:
                rendered = processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
                before, after = rendered.split(_QUESTION)
            except (jinja2.TemplateError, TypeError, ValueError):
                continue  # The template refuses this chat, or does not render the question exactly once.
            texts_before.append(before)
            texts_after.append(after)
        self._opening = _common_suffix(texts_before).lstrip()
        self._closing = commonprefix(texts_after).strip()

    def of(self, tokens: Any) -> str | None:
        if not self._opening or not self._closing:
            return None
        latest = self._latest
        if latest and np.array_equal(tokens[: len(latest.tokens)], latest.tokens):
            return latest.title
        length = _FIRST_LOOK_TOKENS
        while True:
            text = self._tokenizer.decode(tokens[:length], clean_up_tokenization_spaces=False)
            _, _, after_opening = text.partition(self._opening)
            question, found_closing, _ = after_opening.partition(self._closing)
            if found_closing or length >= len(tokens):
                break
            length *= _LOOK_GROWTH
        title = self._without_special_tokens(question)
        if found_closing:
            self._latest = _KnownTitle(np.array(tokens[:length]), title)
        return title

    def _without_special_tokens(self, text: str) -> str:
        """A question may hold an image's placeholders, which are no part of a title."""
        tokens = self._tokenizer.encode(text, add_special_tokens=False)
        return self._tokenizer.decode(tokens, skip_special_tokens=True)
