"""Tells the user what `--steady-prompts` would have done for a request. The log has each habit only once."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from http import HTTPStatus

from ..config.prompt_rules import DATE, PromptRule
from .clients import late_messages, steady
from .clients.dialects import Dialect
from .clients.late_messages import Form
from .slots.prompts import Prompts
from .slots.turn import Turn
from .steadier import first_accepted_form

log = logging.getLogger("strata_tiers")

_LEAST_SAVING_TOKENS = 64
_LATE_MESSAGE = "a late system message"


class Adviser:
    def __init__(self, rules: Sequence[PromptRule]) -> None:
        self._rules = rules
        self._said: set[str] = set()  # The names of the habits that the log has had a line about.

    async def advise(self, turn: Turn, prompts: Prompts) -> str:
        """Call it once the turn has ended. Returns the advice, which is empty if there is none."""
        if not turn.is_cached or not turn.conversation.chat:
            return ""
        if turn.client.reply.status in (HTTPStatus.BAD_REQUEST, HTTPStatus.INTERNAL_SERVER_ERROR):
            if await _has_refused_late_message(turn):
                advice = "the model's template refuses that: --steady-prompts turns it into one it takes"
                return self._say(_LATE_MESSAGE, advice)
        elif turn.prompt and turn.client.reply.prompt_tokens:
            for rule in self._rules:
                tokens = await _tokens_lost_to(rule, turn, prompts)
                if tokens >= _LEAST_SAVING_TOKENS:
                    return self._say(
                        rule.name, f"it has changed: --steady-prompts would have saved reading {tokens:,} tokens"
                    )
        return ""

    def _say(self, habit: str, advice: str) -> str:
        if habit not in self._said:
            self._said.add(habit)
            log.warning("this prompt has %s, and %s", habit, advice)
        return f"This prompt has {habit}, and {advice}. Start serve with that option."


async def _has_refused_late_message(turn: Turn) -> bool:
    assert turn.conversation.chat
    for previous_role in late_messages.roles_before_late_messages(Dialect(), turn.conversation.chat):
        if await first_accepted_form(turn.connection, previous_role) is not Form.UNCHANGED:
            return True
    return False


async def _tokens_lost_to(rule: PromptRule, turn: Turn, prompts: Prompts) -> int:
    """0 unless the prompt parts from all earlier ones within the text that the rule matches."""
    conversation = turn.conversation
    assert conversation.chat
    parted_at = max(turn.outcome.diverged_at or 0, turn.outcome.held)
    found = steady.find(Dialect(), conversation.chat, rule)
    # The two limits in bytes are upper bounds in tokens, since a token has at least one byte.
    if not found or not 0 < parted_at < conversation.opening_bytes:
        return 0
    start = await prompts.start_of_match(turn, rule)
    if not start <= parted_at <= start + len(found.encode()):
        return 0
    if conversation.has_reply:
        return await prompts.last_question_start(turn) - parted_at
    # A new conversation has today's date with the switch too.
    return 0 if rule.kind == DATE else await prompts.system_prompt_end(turn) - parted_at
