"""Where `chat` puts a document, so that the chat template renders it the same in every turn and on every day."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from os.path import commonprefix

import jinja2

Turns = list[tuple[str, str]]  # Roles and texts.

_STAMP = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_SAMPLE = "\x01 the document \x02"
_CHATS: list[Turns] = [[("user", "A?")], [("user", "B?")], [("user", "A?"), ("assistant", "Yes."), ("user", "C?")]]


def at_date(template: str, date: datetime) -> str:
    """A template that stamps this date in place of today's. transformers lets no function be passed in."""
    return _STAMP.sub(lambda found: json.dumps(date.strftime(found[2]), ensure_ascii=False), template)


def place(document: str | None, turns: Turns, as_system: bool) -> Turns:
    if not document:
        return turns
    return [("system", document), *turns] if as_system else [("user", f"{document}\n\n{turns[0][1]}"), *turns[1:]]


def choose_place(render: Callable[[Turns], str]) -> tuple[bool, str]:
    """Whether it goes in a system message or else in the first question, and why it will be read again, if it will.

    Some templates refuse a system message, some drop it, and some move it to the latest question.
    """
    fault = "this model's chat template cannot render it"
    for as_system in (True, False):
        prompts = []
        with suppress(jinja2.TemplateError, TypeError, ValueError):
            for chat in _CHATS:
                prompts.append(render(place(_SAMPLE, chat, as_system)))
        if not prompts:
            continue
        if _SAMPLE in commonprefix(prompts):
            return as_system, ""
        fault = "this model's chat template changes what comes before it from one turn to the next"
    return False, f"the document will be read again each time: {fault}"
