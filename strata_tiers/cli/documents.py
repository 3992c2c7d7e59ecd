"""Where `chat` puts a document, so that the chat template renders it the same in every turn and on every day."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from os.path import commonprefix
from typing import NamedTuple

import jinja2

Turns = list[tuple[str, str]]  # The role and the text of each message.

_DATE_CALL = re.compile(r"""strftime_now\(\s*(?P<quote>["'])(?P<format>.*?)(?P=quote)\s*\)""")
_SAMPLE_DOCUMENT = "\x01 the document \x02"
# Two conversations, and a later turn of one of them. All should begin alike up to the document's end.
_SAMPLE_CHATS: list[Turns] = [
    [("user", "A?")],
    [("user", "B?")],
    [("user", "A?"), ("assistant", "Yes."), ("user", "C?")],
]


class DocumentPlace(NamedTuple):
    as_system: bool  # Whether the document is a system message. Otherwise it goes before the first question.
    warning: str  # Why it will be read again in each turn. Empty if it will not.


def at_date(template: str, date: datetime) -> str:
    """A chat template that writes this date wherever it would write today's.

    The template's text is edited, because transformers does not let a caller replace `strftime_now`.
    """

    def as_literal(call: re.Match[str]) -> str:
        return json.dumps(date.strftime(call["format"]), ensure_ascii=False)

    return _DATE_CALL.sub(as_literal, template)


def place(document: str | None, turns: Turns, as_system: bool) -> Turns:
    """The turns with the document in them."""
    if not document:
        return turns
    if as_system:
        return [("system", document), *turns]
    _, first_question = turns[0]
    return [("user", f"{document}\n\n{first_question}"), *turns[1:]]


def choose_place(render: Callable[[Turns], str]) -> DocumentPlace:
    """Tries both places on sample chats, which `render` puts through the model's template.

    A system message is preferred. But some templates refuse one, some drop it, and some move it to the latest question.
    """
    fault = "this model's chat template cannot render it"
    for as_system in (True, False):
        prompts = []
        with suppress(jinja2.TemplateError, TypeError, ValueError):
            for chat in _SAMPLE_CHATS:
                prompts.append(render(place(_SAMPLE_DOCUMENT, chat, as_system)))
        if not prompts:
            continue
        if _SAMPLE_DOCUMENT in commonprefix(prompts):
            return DocumentPlace(as_system, warning="")
        fault = "this model's chat template changes what comes before it from one turn to the next"
    return DocumentPlace(as_system=False, warning=f"the document will be read again each time: {fault}")
