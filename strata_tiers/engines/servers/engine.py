"""What `serve` asks of an engine. Each kind of engine is one class, and each of its traps is dealt with inside the verb
that it affects.

The contract, which tests/serve/test_engines.py checks of every class:
1. After `restore`, a slot holds that file and nothing else.
2. After an `erase` that returns True, a slot holds no token that a request could reuse.
3. A request that was pinned runs in its slot, and leaves there only rows that were computed for its own tokens.
"""

from __future__ import annotations

import abc
import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ...identity import Identity
from .actions import SlotActions
from .connection import Connection, EngineError, Json
from .row_codec import AnyCodec
from .scratch import ScratchFile
from .tokens import Tokens

# The scale of each LoRA adapter for one request, as in [{"id": 0, "scale": 0.5}]. Empty if the engine has none.
Adapters = Sequence[Json]


class Api(enum.Enum):
    """The kinds of request that use a slot."""

    COMPLETION = "completion"
    CHAT = "chat"
    RESPONSES = "responses"
    MESSAGES = "messages"  # Anthropic's.
    INFILL = "infill"
    OTHER = "other"  # Embeddings and the like, which cannot name their slot.


class Memory(enum.Enum):
    """To which of a slot's tokens a model can go back."""

    ROWS = "any"
    WINDOW = "the last few hundred, or a checkpoint"
    STATE = "only a checkpoint"


@dataclass(frozen=True)
class RowFormat:
    """How an engine's files are taken apart into rows and states, and the identity under which those are kept."""

    identity: Identity
    codec: AnyCodec


@dataclass(frozen=True)
class Description:
    """What `identify` finds out about one run of an engine with one model."""

    name: str
    identity: Identity  # Of its whole files.
    rows: RowFormat | None = None  # None if only whole files can be kept.
    slots: int = 1
    context: int | None = None  # The tokens that a slot can hold, if that is known.
    shares_context: bool = False  # Whether `context` is for all its slots together.
    fills_one_slot_only: bool = False  # Whether it may abort unless all its other slots are empty during a request.
    batch_tokens: int = 2048  # How many tokens it reads before it looks for other work.
    has_adapters: bool = False
    caches_images: bool = True
    token_bytes: int = 0  # What a token adds to a whole file, at most.
    # Whether it would take a restored sliding window back past its start, should the model turn out to have one.
    rewinds_past_window: bool = False
    checkpoint_margin: int = 0  # How many tokens a prompt must share past a checkpoint for the engine to use that.
    sleep_after_s: float | None = None  # When it unloads an idle model, if its flags say so.
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Activity:
    """What a slot is doing. `task` is the engine's number for the slot's latest request, or None if it has had none."""

    task: int | None
    is_busy: bool


class Engine(abc.ABC):
    """One run of an engine with one model."""

    def __init__(self, description: Description, actions: SlotActions) -> None:
        self.description = description
        self.actions = actions

    @property
    def starts_empty(self) -> bool:
        """Whether its slots were emptied when it was identified."""
        return False

    @abc.abstractmethod
    def can_pin(self, api: Api) -> bool:
        """Whether the engine lets a request of this kind be bound to a slot."""

    @abc.abstractmethod
    def pin(self, api: Api, body: Json, slot: int | None, *, may_reuse: bool, adapters: Adapters | None) -> Json:
        """Returns the body that runs in this slot, or in any for None.

        Without `may_reuse`, the request ignores what the slot holds. `adapters` are given for a request whose rows will
        be parked. Such a request is also kept from anything that would make its rows differ from those of a cold read.
        """

    @abc.abstractmethod
    async def erase(self, connection: Connection, slot: int) -> bool:
        """Returns False if this kind of engine cannot."""

    @abc.abstractmethod
    async def restore(self, connection: Connection, slot: int, file: ScratchFile, adapters: Adapters) -> None:
        """`adapters` are those that the file was computed with. After an error, the slot may hold anything."""

    async def save(self, connection: Connection, slot: int, expected_bytes: int) -> ScratchFile | None:
        """Returns None if the slot is empty. The caller removes the file."""
        return await self.actions.save(connection, slot, expected_bytes)

    # The methods below are optional. Their defaults suit an engine that has no route for the question.

    async def activity(self, connection: Connection) -> list[Activity] | None:
        """What each slot is doing. Asking also keeps the engine from falling asleep."""
        return None

    async def adapters(self, connection: Connection, requested: Any) -> Adapters:
        """The adapters that a request runs with. `requested` is its "lora" field."""
        return []

    async def refusal(self, connection: Connection, api: Api, body: Json) -> EngineError | None:
        """The error that a request would get, if the engine can say so without a slot."""
        return None

    async def stop_stream(self, connection: Connection, stream_id: str) -> None:  # noqa: B027
        """End a resumable stream, which goes on when its connection closes."""

    @property
    def has_resumable_streams(self) -> bool:
        return False

    async def after_request(self, connection: Connection, *, has_begun: bool, is_complete: bool) -> None:  # noqa: B027
        """A client's request has ended. Unless it `is_complete`, the engine may not have noticed that yet.

        `has_begun` says whether the engine had sent the headers of an answer.
        """

    async def was_used_by_others(self, connection: Connection) -> bool:
        """Whether something that did not come through us may have emptied its slots since our last call."""
        return False


@dataclass(frozen=True)
class OwnParking:
    """An engine's own store of the conversations that it has switched away from, in its RAM."""

    conversations: int  # How many it has there now. They are the latest.


class SessionEngine(Engine):
    """An engine that shows no tokens, and whose files are Strata's session files.

    It takes a checkpoint at the end of each request's messages. It can go on from one of the last few of those, or from
    the end of its last reply. A file has that end, and only the last checkpoint.
    """

    @property
    @abc.abstractmethod
    def drops_thinking(self) -> bool:
        """Whether its template leaves out the thinking of the replies before the person's last words."""

    @abc.abstractmethod
    async def own_parking(self, connection: Connection) -> OwnParking | None:
        """None if it has that turned off."""

    @abc.abstractmethod
    async def park_in_own_ram(self, connection: Connection) -> None:
        """Have it park the conversation in its slot, which a restore would drop. The slot then holds nothing of use."""


class TokenEngine(Engine):
    """An engine that shows its tokens, and can be made to read any."""

    @property
    @abc.abstractmethod
    def memory(self) -> Memory: ...

    @property
    @abc.abstractmethod
    def saves_checkpoints(self) -> bool:
        """Whether its files have states from earlier tokens too. Otherwise those take a `save_earlier`."""

    @abc.abstractmethod
    async def tokenize_chat(self, connection: Connection, chat: Json) -> list[Tokens]:
        """The tokens before, between and after a chat's images."""

    @abc.abstractmethod
    async def tokenize(self, connection: Connection, text: str) -> Tokens: ...

    @abc.abstractmethod
    async def detokenize(self, connection: Connection, tokens: Tokens) -> str: ...

    @abc.abstractmethod
    async def read(
        self, connection: Connection, slot: int, tokens: Tokens, adapters: Adapters, *, rewinds: bool
    ) -> int:
        """Leave exactly these tokens in a slot. Returns how many of them were there already.

        `rewinds` says that the slot may hold all of them, and perhaps more.
        """

    @property
    def must_prepare_rewind(self) -> bool:
        """Whether a request whose whole prompt the slot may hold needs a `prepare_rewind` first."""
        return False

    @property
    def must_prepare_every_request(self) -> bool:
        """Whether every other request needs one too. That then leaves just the prompt's last token to be read."""
        return False

    async def prepare_rewind(self, connection: Connection, slot: int, prompt: Tokens, adapters: Adapters) -> int:
        """Returns how many of the prompt's tokens were there already."""
        return len(prompt)

    @abc.abstractmethod
    async def save_earlier(
        self,
        connection: Connection,
        slot: int,
        tokens: Tokens,
        adapters: Adapters,
        expected_bytes: int,
        put_back: ScratchFile | None,
    ) -> ScratchFile | None:
        """Save the slot as it was after `tokens`, which are a prefix of what it holds.

        The slot is left with just `tokens`, unless `put_back` is given, which is a file of all that it holds now.
        """

    @abc.abstractmethod
    def checkpoints_of(self, prompt_tokens: int) -> list[int]:
        """Where the engine takes checkpoints of a model's state while it reads a prompt of this length."""
