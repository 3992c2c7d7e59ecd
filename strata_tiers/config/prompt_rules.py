"""The rules of `serve --steady-prompts`: which parts of a client's system prompt change for no good reason."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import ConfigError

STAMP = "stamp"
DATE = "date"
_KEYS = ("name", "kind", "pattern", "replacement")


@dataclass(frozen=True)
class PromptRule:
    """One habit of one client. `pattern` is searched for in the system messages at the start of a conversation.

    A stamp means nothing to the model, so it becomes `replacement`. A date does mean something: it stays as it was
    when the conversation began, and the model is told of each change in the turn where that happens.
    """

    name: str
    kind: str
    pattern: str
    replacement: str = ""

    def search(self, text: str) -> re.Match[str] | None:
        return re.search(self.pattern, text, re.MULTILINE)


BUILT_IN_RULES = (
    PromptRule("Claude Code's stamp", STAMP, r"\Ax-anthropic-billing-header:( \w+=[^;\s]*;)+\n?"),
    PromptRule("OpenCode's date", DATE, r"^  Today's date: \w{3} \w{3} \d\d \d{4}(?=\n[^<]*</env>)"),
)


def checked_rules(tables: Any) -> tuple[PromptRule, ...]:
    """The rules of a config's `prompt_rules`."""
    if isinstance(tables, str) or not isinstance(tables, Sequence):
        raise ConfigError("prompt_rules must be a list of tables: in TOML, begin each with [[prompt_rules]]")
    rules = tuple(_checked_rule(f"prompt_rules[{index}]", table) for index, table in enumerate(tables))
    names = [rule.name for rule in (*BUILT_IN_RULES, *rules)]
    for name in names:
        if names.count(name) > 1:
            raise ConfigError(f"prompt_rules: two rules are named {name!r}")
    return rules


def _checked_rule(place: str, table: Any) -> PromptRule:
    """`place` names the table in messages."""
    if isinstance(table, PromptRule):  # `dataclasses.replace` checks a config's values again.
        table = vars(table)
    if not isinstance(table, Mapping):
        raise ConfigError(f"{place} must be a table with a name, a kind and a pattern")
    for key, value in table.items():
        if key not in _KEYS:
            raise ConfigError(f"{place} has the unknown key {key!r}; the keys are {', '.join(_KEYS)}")
        if not isinstance(value, str):
            raise ConfigError(f"{place}.{key} must be text, not {value!r}")
    for key in ("name", "kind", "pattern"):
        if not table.get(key):
            raise ConfigError(f"{place} has no {key}")
    rule = PromptRule(**{**table, "kind": table["kind"].strip().lower()})
    if rule.kind not in (STAMP, DATE):
        raise ConfigError(f"{place}.kind must be {STAMP} or {DATE}, not {rule.kind!r}")
    if rule.kind == DATE and rule.replacement:
        raise ConfigError(f"{place} is a date, which takes no replacement")
    try:
        matches_empty_text = rule.search("")
    except re.error as error:
        raise ConfigError(f"{place}.pattern is not a regular expression: {error}") from None
    if matches_empty_text:
        raise ConfigError(f"{place}.pattern matches the empty text, and so every prompt")
    return rule
