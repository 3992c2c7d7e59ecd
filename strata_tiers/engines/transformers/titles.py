"""A prompt's first user message, found between the markers that the chat template puts around one."""

from __future__ import annotations

from contextlib import suppress
from os.path import commonprefix
from typing import Any

import jinja2
import numpy as np

_QUESTION = "\x01"
# Each has the roles of a chat, and the place of the question in it.
_CHATS = [("user", 0), ("system user", 1), ("user assistant user", 0), ("user assistant user", 2)]
_FIRST_LOOK_TOKENS = 1024


class Titles:
    def __init__(self, processor: Any) -> None:
        self._tokenizer = getattr(processor, "tokenizer", processor)
        self._opening = self._closing = ""
        self._latest: tuple[Any, str | None] = np.zeros(1) - 1, None  # Some first tokens, and the title within them.
        if getattr(processor, "chat_template", None):
            self._find_markers(processor)

    def _find_markers(self, processor: Any) -> None:
        """They are what a question has around it in every chat that the template takes."""
        before, after = [], []
        for names, place in _CHATS:
            roles = names.split()
            texts = [_QUESTION if index == place else "x" for index in range(len(roles))]
            contents = texts if self._tokenizer is processor else [[{"type": "text", "text": text}] for text in texts]
            messages = [{"role": role, "content": content} for role, content in zip(roles, contents, strict=True)]
            with suppress(jinja2.TemplateError, TypeError, ValueError):
                head, tail = processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=True).split(
                    _QUESTION
                )
                before.append(head[::-1])
                after.append(tail)
        self._opening, self._closing = commonprefix(before)[::-1].lstrip(), commonprefix(after).strip()

    def of(self, tokens: Any) -> str | None:
        if not self._opening or not self._closing:
            return None
        known, title = self._latest
        if np.array_equal(tokens[: len(known)], known):
            return title
        length = _FIRST_LOOK_TOKENS
        while True:
            text = self._tokenizer.decode(tokens[:length], clean_up_tokenization_spaces=False)
            title, is_whole, _ = text.partition(self._opening)[2].partition(self._closing)
            if is_whole or length >= len(tokens):
                break
            length *= 4
        # An image's placeholders are no part of it.
        title = self._tokenizer.decode(
            self._tokenizer.encode(title, add_special_tokens=False), skip_special_tokens=True
        )
        if is_whole:
            self._latest = np.array(tokens[:length]), title
        return title
