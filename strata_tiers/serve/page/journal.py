"""What became of each request: its log line, the totals, and the recent ones for the status page."""

from __future__ import annotations

import itertools
import logging
from collections import Counter, OrderedDict, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from ...engines.servers.connection import EngineError
from ...engines.servers.engine import Api, Engine, TokenEngine
from ..clients.keys import salt_of
from ..slots.stages import Stage
from ..slots.turn import Turn
from .explaining import Explanation

log = logging.getLogger("strata_tiers")

_RECENT = 100
_QUOTED_TOKENS = 8
_LONGEST_ROUTE = 80
_TITLE_CHARACTERS = 80  # As the cache keeps them.
_MOST_SALTS = 256


@dataclass
class RequestRecord:
    number: int
    at: float  # When it came.
    owner: bytes
    api: str
    title: str  # Of its conversation.
    slot: int | None
    prompt: int | None  # None if the engine did not say.
    reused: int
    source: str  # Empty if nothing was reused.
    restore_s: float
    seconds: dict[Stage, float]
    notes: list[str]
    divergence: list[str]  # The log's short form of what the explanation has.
    explanation: Explanation = field(default_factory=Explanation)  # It takes calls to the engine, so it comes later.

    def __str__(self) -> str:
        head = self.api if self.slot is None else f"{self.api}, slot {self.slot}"
        if self.prompt is None:
            return f"{head}: {'; '.join(self.notes)}"
        line = f"{head}: {self.prompt:,} = {self.reused:,} reused + {self.prompt - self.reused:,} read"
        if self.source == "slot":
            line += ", from the slot"
        elif self.source:
            line += f", from {self.source} in {self.restore_s:.2f} s"
        return "; ".join([line, *self.notes, *self.divergence])


class Journal:
    def __init__(self) -> None:
        self.recent: deque[RequestRecord] = deque(maxlen=_RECENT)
        self.requests: Counter[str] = Counter()  # By source.
        self.reused_tokens = self.read_tokens = self.wasted_restores = 0
        self.saved_s = 0.0
        self.running: dict[Turn, int] = {}  # With each one's number.
        self._numbers = itertools.count(1)
        self._owners_of_salts = OrderedDict[bytes, bytes]()

    @contextmanager
    def while_running(self, turn: Turn) -> Iterator[None]:
        self.running[turn] = next(self._numbers)
        try:
            yield
        finally:
            self.running.pop(turn, None)

    def note_salt(self, owner: bytes, salt: bytes) -> None:
        """A salt also has the LoRA settings, so the page can tell whose a conversation is only once it has seen it."""
        self._owners_of_salts[salt] = owner
        if len(self._owners_of_salts) > _MOST_SALTS:
            self._owners_of_salts.popitem(last=False)

    def salts_of(self, owner: bytes) -> list[bytes]:
        return [salt_of(owner), *(salt for salt, its_owner in self._owners_of_salts.items() if its_owner == owner)]

    async def add(self, turn: Turn, slot: int | None, engine: Engine | None, saved_s: float) -> RequestRecord:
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
        self.saved_s += saved_s
        seconds = _seconds_of(turn)
        divergence = await _divergence(turn, engine) if prompt and isinstance(engine, TokenEngine) else []
        record = RequestRecord(
            number=self.running.pop(turn, 0) or next(self._numbers),
            at=outcome.timeline.started_at,
            owner=turn.owner,
            api=api_name(turn),
            title=title_of(turn),
            slot=slot,
            prompt=prompt,
            reused=reused,
            source=source,
            restore_s=outcome.restore_s,
            seconds=seconds,
            notes=notes,
            divergence=divergence,
        )
        self.recent.append(record)
        log.info("%s", record)
        return record


def api_name(turn: Turn) -> str:
    api = turn.request.api
    return repr(turn.route[:_LONGEST_ROUTE]) if api in (Api.OTHER, Api.INFILL) else api.value


def title_of(turn: Turn) -> str:
    conversation = turn.request.conversation
    words = conversation.title.split(maxsplit=_TITLE_CHARACTERS) if conversation else []
    return " ".join(words)[:_TITLE_CHARACTERS]


def _seconds_of(turn: Turn) -> dict[Stage, float]:
    """The timeline counts all of the engine's time as reading. The reply says how much of it really was."""
    seconds = turn.outcome.timeline.seconds()
    read_s = turn.client.reply.read_s
    if read_s is not None and Stage.READING in seconds:
        in_engine_s = seconds[Stage.READING]
        seconds[Stage.READING] = min(in_engine_s, turn.outcome.read_by_us_s + read_s)
        seconds[Stage.ANSWERING] = in_engine_s - seconds[Stage.READING]
    return seconds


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
