"""`--steady-prompts`: edits an agent's request so that its prompt begins as its earlier ones did.

The edits themselves are in clients/. This adds what they need from outside: the dates that a conversation has had, and
the forms that the engine's template accepts.
"""

from __future__ import annotations

import hashlib
import json
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import asdict, replace

from ..cache import Label
from ..config.prompt_rules import DATE, PromptRule
from ..engines.llama import calls
from ..engines.servers.connection import Connection, EngineError, Json
from .clients import late_messages, steady
from .clients.dialects import DIALECTS, Dialect
from .clients.late_messages import Form
from .clients.request import ClientRequest, encoded, read_request
from .stores.notes import Notes
from .tasks import reported

_MOST_REMEMBERED = 256  # Conversations, and runs of the engine.


class Steadier:
    def __init__(self, rules: Sequence[PromptRule], notes: Notes) -> None:
        self._rules, self._notes = rules, notes
        self._dates: OrderedDict[bytes, list[steady.Date]] = OrderedDict()  # By conversation and rule.
        self._forms: OrderedDict[str, dict[str, Form]] = OrderedDict()  # By run, and by the role of the message before.

    async def steadied(
        self, request: ClientRequest, connection: Connection, owner: bytes | None, run: str = ""
    ) -> ClientRequest:
        """`run` names the engine's run, if that is known. With no `owner`, dates are left alone."""
        dialect, body = DIALECTS.get(request.api), request.body
        if not dialect or not body or dialect.messages_key not in body:
            return request
        for rule in self._rules:
            found = steady.find(dialect, body, rule)
            if found and rule.kind != DATE:
                body = steady.replaced(dialect, body, rule, rule.replacement)
            elif found and owner and request.conversation:
                key, label = _dates_key(request, owner, rule), request.label_for(owner)
                body = await self._with_first_date(dialect, body, rule, found, key, label)
        if roles := late_messages.roles_before_late_messages(dialect, body):
            forms = {previous_role: await self._form(connection, run, previous_role) for previous_role in roles}
            body = late_messages.reshaped(dialect, body, forms)
        if body == request.body:
            return request
        return replace(read_request(request.api, encoded(body)), thread=request.thread)

    # Dates.

    async def _with_first_date(
        self, dialect: Dialect, body: Json, rule: PromptRule, today: str, key: bytes, label: Label
    ) -> Json:
        history = steady.History(dialect, body)
        # A conversation's first request has its date under `key` alone, which a later chat with the same question will
        # use too. From its first reply on, the conversation has a key of its own, and takes that date along.
        own_key = hashlib.sha256(key + history.first_reply().encode()).digest() if history.first_reply() else key
        recorded = await self._recorded_dates(own_key)
        if not recorded and own_key != key:
            dates_of_first_requests = await self._recorded_dates(key)
            recorded += dates_of_first_requests[-1:]
        if date := history.date_to_record(recorded, today):
            recorded.append(date)
        first, *changes = history.own_dates(recorded)
        # They are stored at each request, so that the cache does not evict them before the conversation's KV.
        with reported("cannot store a conversation's dates"):
            await self._notes.put_all(
                {_numbered(own_key, number): asdict(date) for number, date in enumerate(recorded)}, of=label
            )
        return steady.replaced(dialect, history.with_changes_told(changes), rule, first.text)

    async def _recorded_dates(self, key: bytes) -> list[steady.Date]:
        if key not in self._dates:
            recorded: list[steady.Date] = []
            while note := await self._notes.get(_numbered(key, len(recorded))):
                recorded.append(steady.Date(**note))
            self._dates.setdefault(key, recorded)
        self._dates.move_to_end(key)
        if len(self._dates) > _MOST_REMEMBERED:
            self._dates.popitem(last=False)
        return self._dates[key]

    # Late system messages.

    async def _form(self, connection: Connection, run: str, previous_role: str) -> Form:
        known = self._forms.setdefault(run, {}) if run else {}
        if len(self._forms) > _MOST_REMEMBERED:
            self._forms.popitem(last=False)
        if previous_role not in known:
            known[previous_role] = await first_accepted_form(connection, previous_role)
        return known[previous_role]


async def first_accepted_form(connection: Connection, previous_role: str) -> Form:
    for form in late_messages.FORMS_TO_TRY[previous_role]:
        try:
            prompt = await calls.render(connection, late_messages.trial_chat(previous_role, form))
        except EngineError as error:
            if error.is_unavailable:
                raise
            continue
        offsets = [prompt.find(text) for text in late_messages.TRIAL_TEXTS]
        if min(offsets) >= 0 and offsets == sorted(offsets):
            return form
    return late_messages.likeliest_form(previous_role)


def _dates_key(request: ClientRequest, owner: bytes, rule: PromptRule) -> bytes:
    """It is part of the on-disk format."""
    assert request.conversation
    thread = request.thread
    conversation = [thread.session, thread.name] if thread else [request.conversation.title]
    return hashlib.sha256(b"dates" + owner + json.dumps([rule.name, *conversation]).encode()).digest()


def _numbered(key: bytes, number: int) -> bytes:
    """A note cannot be changed, so each date has one of its own."""
    return key + str(number).encode()
