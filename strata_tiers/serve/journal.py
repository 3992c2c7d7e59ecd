"""What became of each request: its log line, the totals, and the recent ones for the status page."""

from __future__ import annotations

import logging
import time
from collections import Counter, deque
from contextlib import suppress
from dataclasses import dataclass

from .control import EngineError
from .turn import APIS, Turn

log = logging.getLogger("strata_tiers")

_RECENT = 100
_BEFORE_TOKENS, _AFTER_TOKENS = 8, 8


@dataclass(frozen=True)
class Record:
    at: float
    owner: bytes
    api: str
    slot: int | None
    prompt: int | None  # None if the engine did not say.
    reused: int
    source: str
    restore_s: float
    notes: list[str]

    def __str__(self) -> str:
        head = self.api + ("" if self.slot is None else f", slot {self.slot}")
        if self.prompt is None:
            return f"{head}: {'; '.join(self.notes)}"
        line = f"{head}: {self.prompt:,} = {self.reused:,} reused + {self.prompt - self.reused:,} read"
        if self.source:
            line += ", from the slot" if self.source == "slot" else f", from {self.source} in {self.restore_s:.2f} s"
        return "; ".join([line, *self.notes])


class Journal:
    def __init__(self) -> None:
        self.recent: deque[Record] = deque(maxlen=_RECENT)
        self.requests: Counter[str] = Counter()  # By source.
        self.reused_tokens = self.read_tokens = self.wasted_restores = 0
        self.saved_s = 0.0

    async def add(self, turn: Turn, slot: int | None, token_s: float) -> None:
        """`token_s` is how long the engine takes to read a token, or 0 if that is not known."""
        reply, outcome, notes = turn.reply, turn.outcome, list(turn.outcome.notes)
        reused = turn.reused
        if reply.prompt is None:
            notes.insert(0, f"status {reply.status}, with no count of tokens" if reply.is_complete else "ended early")
            notes += [f"restored from {outcome.source}"] * bool(outcome.restored)
        elif reused < outcome.restored:
            self.wasted_restores += 1
            notes.append("the engine did not reuse all that was restored")
        if reply.prompt and turn.is_whole and turn.tokens and len(turn.tokens) != reply.prompt:
            notes.append(f"we made {len(turn.tokens):,} tokens of it, so this kind of request may miss")
        if (at := outcome.diverged_at) is not None and turn.tokens and reply.prompt:
            with suppress(EngineError):
                before = await turn.control.detokenize(turn.tokens.cut(max(0, at - _BEFORE_TOKENS), at))
                after = await turn.control.detokenize(turn.tokens.cut(at, at + _AFTER_TOKENS))
                notes.append(f"diverged at token {at:,}, between {before!r} and {after!r}")
        source = (outcome.source or "slot") if reused else ""
        api = turn.api if turn.api in APIS.values() else repr(turn.api[:80])
        record = Record(time.time(), turn.owner, api, slot, reply.prompt, reused, source, outcome.restore_s, notes)
        self.recent.append(record)
        self.requests[source.lower() or ("uncached" if turn.is_uncached else "miss")] += 1
        self.reused_tokens += reused
        self.read_tokens += (reply.prompt or 0) - reused
        if outcome.restored:
            self.saved_s += max(0.0, (reused - outcome.held) * token_s - outcome.restore_s)
        log.info("%s", record)
