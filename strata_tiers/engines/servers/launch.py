"""What it takes to start an engine from the user's own command, behind the proxy."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...errors import ConfigError
from .kind import Command

_LAST_PORT = 65535


@dataclass(frozen=True)
class Front:
    """How a command says that clients reach the engine. They now reach `serve` in the same way."""

    hosts: Sequence[str] = ()
    port: int | None = None
    key_file: str | None = None  # For TLS, as is the certificate.
    certificate_file: str | None = None
    api_prefix: str = ""
    shows_slots: bool = True  # Whether clients may GET /slots.


def port_number(text: str) -> int:
    if not (text.isascii() and text.isdigit() and int(text) <= _LAST_PORT):
        raise ConfigError(f"the engine's --port must be a number up to {_LAST_PORT}, not {text!r}")
    return int(text)


class Launch(abc.ABC):
    """One command line, read as one kind of engine reads it."""

    def __init__(self, command: Command) -> None:
        self.command = command

    @abc.abstractmethod
    def front(self) -> Front: ...

    @abc.abstractmethod
    def api_key(self) -> str:
        """One of the keys that the engine accepts, or an empty one."""

    @abc.abstractmethod
    def behind_proxy(self, port: int, slot_directory: Path) -> Command:
        """The same engine on a private loopback port, saving its slots in this folder."""

    def own_slot_directory(self) -> Path | None:
        """The folder for slot files that the user has chosen, if `serve` is to use that one."""
        return None

    @property
    def room_in_one_folder(self) -> int | None:
        """None if slot files may spill to a second folder. An engine that refuses symbolic links needs them all in one.

        For such an engine, this is how many bytes that folder must have free.
        """
        return None
