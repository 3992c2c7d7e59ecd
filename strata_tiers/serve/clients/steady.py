"""Applies the rules of --steady-prompts to a client's system prompt. docs/agents.md describes them."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass

from ...config.prompt_rules import PromptRule
from ...engines.servers.connection import Json
from .dialects import ASSISTANT, SYSTEM, TOOL, Dialect
from .questions import texts_of


def find(dialect: Dialect, body: Json, rule: PromptRule) -> str | None:
    """The first text that a rule matches in the body's system prompt."""
    matches = (rule.search(text) for text in dialect.system_texts(body))
    return next((match[0] for match in matches if match), None)


def replaced(dialect: Dialect, body: Json, rule: PromptRule, new: str) -> Json:
    """Only the first match is replaced, because the user's own instructions often follow the client's text."""
    is_done = False

    def edit(text: str) -> str:
        nonlocal is_done
        match = None if is_done else rule.search(text)
        if not match:
            return text
        is_done = True
        return text[: match.start()] + new + text[match.end() :]

    return dialect.with_system_prompt_edited(body, edit)


@dataclass(frozen=True)
class Date:
    """What a date's rule matched from one turn of a conversation on. Its fields are part of the on-disk format."""

    text: str
    # How many messages stand between the system prompt and that turn. With none, it is the date of the system prompt.
    position: int
    digest: str  # Of those messages. After an edit of one of them, this date no longer belongs to the conversation.


class History:
    """The messages of a body that follow its system prompt."""

    def __init__(self, dialect: Dialect, body: Json) -> None:
        self._dialect, self._body = dialect, body
        self._start = len(dialect.leading_items(body))
        self._items = dialect.items(body)[self._start :]
        self._roles = [dialect.role(item) for item in self._items]
        self._digests = [""]  # Of the first N messages. Tools' results are left out, because clients shorten old ones.
        for role, item in zip(self._roles, self._items, strict=True):
            text = json.dumps([self._digests[-1], role, "" if role == TOOL else "".join(texts_of(item))])
            self._digests.append(hashlib.sha256(text.encode()).hexdigest())

    def first_reply(self) -> str:
        """It tells apart chats that began with the same question. Empty if the model has not replied yet."""
        if not self._turn_start():
            return ""
        index = next(index for index, role in enumerate(self._roles) if role in (ASSISTANT, TOOL))
        return json.dumps([self._digests[index + 1], self._items[index].get("tool_calls")], sort_keys=True)

    def _turn_start(self) -> int:
        """Just after the last reply, or after the results of its calls. It is 0 before the first reply."""
        position = len(self._roles)
        while position and self._roles[position - 1] == ASSISTANT:  # The client has begun the reply for the model.
            position -= 1
        while position and self._roles[position - 1] not in (ASSISTANT, TOOL):
            position -= 1
        return position

    def own_dates(self, recorded: Sequence[Date]) -> list[Date]:
        """Those that belong to the conversation as it is now, in their order. `recorded` has the oldest first."""
        dates: list[Date] = []
        turn_start = self._turn_start()
        for date in recorded:
            if date.position <= turn_start and date.digest == self._digests[date.position]:
                dates = [*(earlier for earlier in dates if earlier.position < date.position), date]
        return dates

    def date_to_record(self, recorded: Sequence[Date], today: str) -> Date | None:
        """None if the last date that the model has been told is today's."""
        dates = self.own_dates(recorded)
        if dates and dates[-1].text == today:
            return None
        position = self._turn_start() if dates else 0
        return Date(today, position, self._digests[position])

    def with_changes_told(self, changes: Sequence[Date]) -> Json:
        """The body with a system message at the place of each change."""
        items = self._dialect.items(self._body)
        for date in sorted(changes, key=lambda date: -date.position):
            told = f"This line of the system prompt has changed, and now reads:\n{date.text.strip()}"
            items.insert(self._start + date.position, self._dialect.message(SYSTEM, told))
        return self._body | {self._dialect.messages_key: items}
