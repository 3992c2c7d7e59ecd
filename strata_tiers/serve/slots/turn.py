"""A request on its way through a slot, and what becomes of it."""

from __future__ import annotations

import asyncio
import enum
from dataclasses import dataclass, field
from typing import Protocol

from ...cache import Label
from ...engines.servers.connection import Connection
from ...engines.servers.engine import Adapters
from ...engines.servers.tokens import Tokens
from ..clients.conversation import Conversation
from ..clients.reply import Reply
from ..clients.request import ClientRequest
from ..clients.threads import Purpose
from .stages import Timeline


class WaitingClient(Protocol):
    """The other end of a request, as http/relay.py provides it."""

    reply: Reply
    gone: asyncio.Event  # It is set once the client has left, or the proxy is stopping.
    stream_id: str  # The name under which it may resume its stream, or empty.

    async def forward(self, content: bytes, *, outlives_client: bool = False) -> None:
        """Send the request with this body. Returns when the engine is done, however slowly the client reads."""

    async def answer(self, status: int, content: bytes) -> None:
        """Give an answer that the engine has given to a call of ours."""

    async def start_pings(self, interval_s: float) -> None:
        """Send the headers of a stream now, and then comments until the engine has something to say."""


class Placement(enum.Enum):
    PINNED = "the body names its slot"
    # The engine takes the slot whose tokens are most like the prompt, so we have it read the prompt in ours first.
    STEERED = "the engine is led to its slot"
    STRAY = "the engine chooses any slots"


@dataclass(frozen=True)
class TurnPrompt:
    """The tokens that we expect the engine to make of a request. Unless `is_whole`, they stop at a new image."""

    tokens: Tokens
    is_whole: bool = True


@dataclass(frozen=True)
class Parting:
    """Where a prompt parts from the closest earlier one, in the slot or in the cache."""

    at: int
    earlier: Tokens  # The first few tokens that the earlier one had from there on.


@dataclass
class TurnOutcome:
    source: str = "slot"  # Or the tier that a restore came from: "RAM", "disk" or "remote".
    notes: list[str] = field(default_factory=list)
    held: int = 0  # The tokens that the slot could have given without a restore.
    restored: int = 0  # The least that the engine should reuse after a restore.
    restore_s: float = 0.0
    in_cache: int | None = None  # The tokens that the cache could give. None if we did not ask, or a park was running.
    read_by_us: int = 0  # Tokens that we had the engine read first, which its reply counts as reused.
    reason: str = "end"  # As in `Restored`.
    diverged_at: int | None = None  # Where it parts from all that the cache has.
    parting: Parting | None = None
    read_by_us_s: float = 0.0
    timeline: Timeline = field(default_factory=Timeline)


@dataclass(eq=False)
class Turn:
    request: ClientRequest
    route: str  # For the log.
    owner: bytes  # A digest of the client's key.
    connection: Connection
    client: WaitingClient
    outcome: TurnOutcome = field(default_factory=TurnOutcome)
    # The rest is filled in once the model is known.
    placement: Placement = Placement.PINNED
    why_uncached: str = ""
    adapters: Adapters = ()
    salt: bytes = b""  # The owner and the adapters. Only turns with one salt may share rows.
    prompt: TurnPrompt | None = None  # It is made only when needed.
    # It is set if this is only our guess at the turn after that one. The guess has that turn's request, and its
    # `prompt` is as much of the next prompt as can be known.
    expected_after: Turn | None = None

    @property
    def is_expected(self) -> bool:
        return self.expected_after is not None

    @property
    def as_sent(self) -> Turn:
        """For an expected turn, the real turn before it. For a real turn, itself."""
        return self.expected_after or self

    @property
    def is_cached(self) -> bool:
        return self.request.conversation is not None and not self.why_uncached

    @property
    def conversation(self) -> Conversation:
        assert self.request.conversation
        return self.request.conversation

    @property
    def purpose(self) -> Purpose:
        return self.request.thread.purpose if self.request.thread else Purpose.MAIN

    @property
    def label(self) -> Label:
        return self.request.label_for(self.owner)

    @property
    def reused_tokens(self) -> int:
        return max(0, self.client.reply.reused_tokens - self.outcome.read_by_us)

    def _is_comparable(self, other: Turn) -> bool:
        return self.owner == other.owner and self.is_cached and other.is_cached

    def shared_messages(self, other: Turn) -> int:
        return self.conversation.shared_messages(other.conversation) if self._is_comparable(other) else 0

    def continues(self, earlier: Turn) -> bool:
        return self._is_comparable(earlier) and self.conversation.continues(earlier.conversation)
