"""What one of the engine's slots holds. It is in one state, which only its own methods change.

docs/serve-internals.md draws the states.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...engines.servers.engine import Api
from ...engines.servers.tokens import Tokens
from ..clients.conversation import TEXT_BYTES_A_TOKEN
from .turn import Turn


@dataclass(frozen=True)
class Content:
    """A conversation in a slot."""

    turn: Turn  # The request that left it.
    length: int  # In tokens, or 0 if the engine has not said.
    tokens: Tokens | None = None  # All of them, where a file has shown them.
    is_answered: bool = False  # Whether it is exactly that turn's prompt and reply.
    # A model with a state cannot go back to any token, but only to one where the engine has a checkpoint.
    checkpoints: Sequence[int] = ()
    restored_at: int = 0  # A sliding window can go back a little way, but not past the tokens that were restored.
    stored_tokens: int = 0  # How many of its tokens would come back after a crash.

    @property
    def size(self) -> int:
        """Its length in tokens. If the engine has not said that, it is a guess from the size of the messages."""
        return self.length or max(self.turn.conversation.ends, default=0) // TEXT_BYTES_A_TOKEN


@dataclass(frozen=True)
class Empty:
    pass


@dataclass(frozen=True)
class Busy:
    """The engine is working on a turn."""

    turn: Turn
    before: SlotState


@dataclass(frozen=True)
class Unsaved:
    content: Content


@dataclass(frozen=True)
class Saved:
    content: Content


@dataclass(frozen=True)
class Foreign:
    """One key's tokens, which are never parked: their rows may have been moved, or computed with other settings."""

    owner: bytes
    api: Api


@dataclass(frozen=True)
class Unknown:
    """It may hold the prompt of one of the `suspects`, which all have one salt, and a save will show which.

    With no suspects it may hold anybody's tokens.
    """

    suspects: Sequence[Turn] = ()


SlotState = Empty | Busy | Unsaved | Saved | Foreign | Unknown


def turns_of(state: SlotState) -> Sequence[Turn]:
    """The requests whose prompts a slot holds, or may hold. The latest is last."""
    match state:
        case Unsaved(content) | Saved(content):
            return [content.turn]
        case Busy(turn):
            return [turn]
        case Unknown(suspects):
            return suspects
    return []


def holds_only(state: SlotState, salt: bytes) -> bool:
    """Whether all its rows, if it has any, could be parked under this salt."""
    turns = turns_of(state)
    return isinstance(state, Empty) or bool(turns and turns[-1].salt == salt)


class Slot:
    def __init__(self, number: int, state: SlotState) -> None:
        self.number, self._state = number, state

    @property
    def state(self) -> SlotState:
        return self._state

    @property
    def content(self) -> Content | None:
        return self._state.content if isinstance(self._state, Unsaved | Saved) else None

    @property
    def turns(self) -> Sequence[Turn]:
        return turns_of(self._state)

    @property
    def needs_saving(self) -> bool:
        return isinstance(self._state, Unsaved | Unknown) and bool(self.turns)

    @property
    def last_content(self) -> Content | None:
        """Its content, or that before the request which is running."""
        state = self._state.before if isinstance(self._state, Busy) else self._state
        return state.content if isinstance(state, Unsaved | Saved) else None

    @property
    def length(self) -> int:
        """The tokens that it is known to hold."""
        return self.last_content.length if self.last_content else 0

    def is_private_to(self, owner: bytes) -> bool:
        """Whether it holds nothing of another key's."""
        if isinstance(self._state, Foreign):
            return self._state.owner == owner
        return isinstance(self._state, Empty) or bool(self.turns and self.turns[-1].owner == owner)

    # A request begins, and ends in one of these three ways or by `mark_foreign`.
    # If the slot has become foreign meanwhile, it stays so.

    def begin(self, turn: Turn) -> None:
        assert not isinstance(self._state, Busy)
        self._state = Busy(turn, self._state)

    def end_refused(self) -> None:
        if isinstance(self._state, Busy):
            self._state = self._state.before

    def end_with(self, content: Content) -> None:
        if isinstance(self._state, Busy):
            self._state = Unsaved(content)

    def end_in_doubt(self) -> None:
        """After an error or a cancel, the engine may have run all of the request, some of it or none."""
        if isinstance(self._state, Busy):
            turn, before = self._state.turn, self._state.before
            if turn.is_cached and holds_only(before, turn.salt):
                self._state = Unknown([*turns_of(before)[:1], turn])
            else:
                self._state = Unknown()

    # What our own calls, and other requests, do to it.

    def mark_saved(self, content: Content) -> None:
        """It needs no further save: it was just saved or restored, or is not worth it. Its park may still fail."""
        self._state = Saved(replace(content, stored_tokens=content.size))

    def mark_unsaved(self, content: Content) -> None:
        self._state = Unsaved(content)

    def mark_empty(self) -> None:
        self._state = Empty()

    def mark_foreign(self, owner: bytes, api: Api) -> None:
        self._state = Foreign(owner, api)

    def doubt(self) -> None:
        """The engine may have emptied it."""
        if self.content:
            self._state = Unknown([self.content.turn])

    def forget(self) -> None:
        self._state = Unknown()
