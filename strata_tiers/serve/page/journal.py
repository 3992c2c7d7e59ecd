"""What became of each request: its log line, the totals, and the recent ones for the status page."""

from __future__ import annotations

import logging
import time
from collections import Counter, deque
from contextlib import suppress
from dataclasses import dataclass

from ...engines.servers.connection import EngineError
from ...engines.servers.engine import Api, Engine, TokenEngine
from ..slots.turn import Turn

log = logging.getLogger("strata_tiers")

_RECENT = 100
_QUOTED_TOKENS = 8
_LONGEST_ROUTE = 80


@dataclass(frozen=True)
class RequestRecord:
    at: float
    owner: bytes
    api: str
    slot: int | None
    prompt: int | None  # None if the engine did not say.
    reused: int
    source: str  # Empty if nothing was reused.
    restore_s: float
    notes: list[str]

    def __str__(self) -> str:
        head = self.api if self.slot is None else f"{self.api}, slot {self.slot}"
        if self.prompt is None:
            return f"{head}: {'; '.join(self.notes)}"
        line = f"{head}: {self.prompt:,} = {self.reused:,} reused + {self.prompt - self.reused:,} read"
        if self.source == "slot":
            line += ", from the slot"
        elif self.source:
            line += f", from {self.source} in {self.restore_s:.2f} s"
        return "; ".join([line, *self.notes])


class Journal:
    def __init__(self) -> None:
        self.recent: deque[RequestRecord] = deque(maxlen=_RECENT)
        self.requests: Counter[str] = Counter()  # By source.
        self.reused_tokens = self.read_tokens = self.wasted_restores = 0
        self.saved_s = 0.0

    async def add(self, turn: Turn, slot: int | None, engine: Engine | None, token_s: float) -> None:
        """`token_s` is how long the engine takes to read a token, or 0 if that is not known."""
        prompt, outcome, reused = turn.client.reply.prompt_tokens, turn.outcome, turn.reused_tokens
        notes = _notes(turn)
        # The engine may read the last restored token again.
        if prompt is not None and reused < max(outcome.restored - 1, min(outcome.restored, 1)):
            self.wasted_restores += 1
            notes.append("the engine did not reuse all that was restored")
        source = outcome.source if reused else ""
        self.requests[source.lower() or ("miss" if turn.is_cached else "uncached")] += 1
        self.reused_tokens += reused
        self.read_tokens += (prompt or 0) - reused
        if outcome.restored:
            self.saved_s += max(0.0, (reused - outcome.held) * token_s - outcome.restore_s)
        if prompt and isinstance(engine, TokenEngine):
            notes += await _divergence(turn, engine)
        api = turn.request.api
        name = repr(turn.route[:_LONGEST_ROUTE]) if api in (Api.OTHER, Api.INFILL) else api.value
        record = RequestRecord(time.time(), turn.owner, name, slot, prompt, reused, source, outcome.restore_s, notes)
        self.recent.append(record)
        log.info("%s", record)


def _notes(turn: Turn) -> list[str]:
    reply, prompt, notes = turn.client.reply, turn.prompt, []
    if reply.prompt_tokens is None:
        notes.append(f"status {reply.status}, with no count of tokens" if reply.is_complete else "ended early")
        if turn.outcome.restored:
            notes.append(f"restored from {turn.outcome.source}")
    if turn.why_uncached:
        notes.append(f"not cached: {turn.why_uncached}")
    notes += turn.outcome.notes
    if reply.prompt_tokens and prompt and prompt.is_whole and len(prompt.tokens) != reply.prompt_tokens:
        notes.append(f"we made {len(prompt.tokens):,} tokens of it, so this kind of request may miss")
    return notes


async def _divergence(turn: Turn, engine: TokenEngine) -> list[str]:
    """Quotes the prompt around the place where it parts from all that is stored."""
    at = turn.outcome.diverged_at
    if at is not None and turn.prompt:
        tokens = turn.prompt.tokens
        with suppress(EngineError):
            before = await engine.detokenize(turn.connection, tokens.cut(max(0, at - _QUOTED_TOKENS), at))
            after = await engine.detokenize(turn.connection, tokens.cut(at, at + _QUOTED_TOKENS))
            return [f"diverged at token {at:,}, between {before!r} and {after!r}"]
    return []
