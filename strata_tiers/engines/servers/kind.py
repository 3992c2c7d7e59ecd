"""What can be asked of an engine before it has been identified."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .actions import SlotActions
from .connection import Connection, Json
from .engine import Engine


@dataclass(frozen=True)
class Command:
    """How an engine was started. A wrapper script or a config file may add to it, so it is only ever a hint."""

    arguments: Sequence[str]
    environment: Mapping[str, str] = field(default_factory=dict)
    directory: Path = Path()  # What its relative paths start from.


@dataclass(frozen=True)
class Surroundings:
    command: Command | None  # None if it cannot be seen, as for an engine in a container.
    has_identity_text: bool  # Whether the config tells models apart, so that their files need not be read.


class Kind(abc.ABC):
    """One program, such as llama-server. `props` is always its answer to GET /props."""

    name: str

    @abc.abstractmethod
    def recognises(self, props: Json) -> bool: ...

    @abc.abstractmethod
    async def check_key(self, connection: Connection) -> None:
        """Raises the engine's refusal of a key that /props has let pass."""

    @abc.abstractmethod
    async def run_of(self, connection: Connection, props: Json) -> str:
        """A value that changes when the engine restarts, or serves another model."""

    @abc.abstractmethod
    async def identify(
        self, connection: Connection, props: Json, actions: SlotActions, surroundings: Surroundings
    ) -> Engine:
        """Also empties the slots, if it can. A ConfigError says why this run of the engine cannot be cached at all."""

    async def leaves_slots_alone(self, connection: Connection, path: str) -> bool:
        """Whether a POST to a path that we do not know is sure to leave the slots alone."""
        return False

    async def may_be_new_run(self, connection: Connection) -> bool:
        """For a kind whose `run_of` misses a restart: whether a run that was refused is worth another try."""
        return False

    # The methods below are for an engine that stays up without its model, and loads that when a request comes.

    async def props_while_down(self, connection: Connection) -> Json | None:
        """If /props answers 503, and this is such an engine, what to take for its props."""
        return None

    def must_be_loaded(self, props: Json) -> bool:
        """Whether it can do nothing with its slots before a `load`."""
        return False

    async def load(self, connection: Connection) -> None:  # noqa: B027
        """Returns once the model is loaded."""
