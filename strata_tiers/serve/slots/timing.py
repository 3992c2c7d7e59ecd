"""When a slot is saved. It weighs what a crash would lose against the stall of a save, and calls nothing.

A save writes the whole slot and stops the engine, however few of its tokens are new. Unless the user gives --idle:

1. A crash may lose a quarter of a long conversation at most. Past that, its save is overdue and waits for nothing. So
   saves grow further apart as the conversation grows, and together they write about four times its final size.
2. A crash loses nothing once the engine has been idle for 30 s.
3. In between, a slot is saved early if the model has answered the person, who will not be back at once.
"""

from __future__ import annotations

from dataclasses import dataclass

from . import plans
from .slot import Content
from .turn import Turn

_LONG_TOKENS = 2000
_MOST_UNSAVED_SHARE = 0.24  # A little under a quarter, since a state lies a few tokens before a prompt's end.
_READ_AHEAD_AFTER_S = 0.5  # A program that drives the engine is back sooner than this, and a person is not.
_SOON_S = 2.0
_AT_THE_LATEST_S = 20.0  # That leaves ten seconds for the save and the park.


@dataclass(frozen=True)
class Timing:
    given_idle_s: float | None = None
    sleep_after_s: float | None = None  # An engine that sleeps empties its slots.

    def is_overdue(self, tokens: int, stored_tokens: int) -> bool:
        is_at_risk = tokens > _LONG_TOKENS and tokens - stored_tokens > tokens * _MOST_UNSAVED_SHARE
        return self.given_idle_s is None and is_at_risk

    @property
    def longest_wait_s(self) -> float:
        wait_s = _AT_THE_LATEST_S if self.given_idle_s is None else self.given_idle_s
        return wait_s if self.sleep_after_s is None else min(wait_s, self.sleep_after_s / 2)

    @property
    def wait_to_read_ahead_s(self) -> float:
        """With an --idle of up to 2 s it waits for that save, because it overwrites what the save would store."""
        if self.given_idle_s is not None and _READ_AHEAD_AFTER_S < self.given_idle_s <= _SOON_S:
            return self.given_idle_s
        return _READ_AHEAD_AFTER_S

    def wait_s(self, content: Content | None) -> float:
        """How long the engine must be idle before a slot is saved. `content` is None if we do not know it."""
        if self.given_idle_s is not None:
            return self.longest_wait_s
        if content is None:
            is_soon = True
        else:
            is_persons_turn = not content.turn.client.reply.calls_tool
            is_soon = is_persons_turn and plans.save_pays(content.size, content.stored_tokens)
        return min(_SOON_S, self.longest_wait_s) if is_soon else self.longest_wait_s


def stored_after(before: Content | None, turn: Turn, reused_tokens: int | None) -> int:
    """How many of a slot's tokens the cache has after a turn. `reused_tokens` is None if the engine has not said."""
    stored_before, in_cache = before.stored_tokens if before else 0, turn.outcome.in_cache
    if reused_tokens is None:
        return stored_before if before and turn.continues(before.turn) else 0
    if reused_tokens >= stored_before:
        return max(stored_before, in_cache or 0)
    # The turn has gone back behind the last save. A model with a state may have none stored at that place.
    return reused_tokens if in_cache is None else in_cache
