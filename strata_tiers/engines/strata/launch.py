"""The command line of Strata's server, and the keys of its config that stand in for flags."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from ...config import files
from ...errors import ConfigError
from ..servers.kind import Command
from ..servers.launch import Front, Launch, port_number

_DEFAULT_PORT = 8095
# Clients connect to `serve`, so the first two now describe it. The engine gets a private port, and our folder.
_TAKEN_OVER = ("--host", "--port", "--slot-save-path")
_OPENS_BROWSER = "--open"  # It would open the private port, and so pass by the cache.
# Strata saves only if 4 GiB are left afterwards. The file of a full context has a little over 4 GB, and one may be
# saved while the last is still being parked.
_ROOM_BYTES = 12 << 30


def _words(command: Command) -> list[str]:
    """Its arguments, with each --flag=value as two."""
    words = []
    for argument in command.arguments:
        words += argument.split("=", 1) if argument.startswith("--") else [argument]
    return words


def _flag(words: Sequence[str], name: str) -> str | None:
    """Of a repeated flag, Strata takes the last."""
    given = [value for word, value in pairwise(words) if word == name]
    return given[-1] if given else None


def is_stratas(command: Command) -> bool:
    """No llama-server has both these flags."""
    return {"--engine", "--config"} <= set(_words(command))


def unloads_after_s(command: Command) -> float | None:
    """For how long Strata may be idle before it unloads its model. None if it never does, or that cannot be read."""
    try:
        return float(StrataLaunch(command).setting("--idle-unload", "idle_unload_s") or 0) or None
    except (ConfigError, TypeError, ValueError):
        return None


class StrataLaunch(Launch):
    def __init__(self, command: Command) -> None:
        super().__init__(command)
        self._words = _words(command)
        self._config_path = path = command.directory / (_flag(self._words, "--config") or "")
        try:
            self._config = files.read_document(path)
        except ConfigError as error:
            raise ConfigError(f"Strata's config {path}: {error}") from error

    def setting(self, flag: str, key: str) -> Any:
        """A flag overrides the config."""
        return _flag(self._words, flag) or self._config.get(key)

    def front(self) -> Front:
        host = self.setting("--host", "host")
        port = _flag(self._words, "--port")
        return Front(hosts=[str(host)] if host else [], port=_DEFAULT_PORT if port is None else port_number(port))

    def api_key(self) -> str:
        given = _flag(self._words, "--api-key") or self.command.environment.get("STRATA_API_KEY")
        return str(given or self._config.get("api_key") or "")

    def own_slot_directory(self) -> Path | None:
        given = _flag(self._words, "--slot-save-path")
        folder = Path(given).expanduser() if given else files.engine_folders(self._config_path).get(files.SLOTS)
        return self.command.directory / folder if folder else None

    @property
    def room_in_one_folder(self) -> int:
        return _ROOM_BYTES

    def behind_proxy(self, port: int, slot_directory: Path) -> Command:
        arguments = []
        given = iter(self.command.arguments)
        for argument in given:
            flag, equals_sign, _ = argument.partition("=")
            if flag in _TAKEN_OVER:
                if not equals_sign:
                    next(given, None)  # The flag's value goes too.
            elif argument != _OPENS_BROWSER:
                arguments.append(argument)
        arguments += ["--host", "127.0.0.1", "--port", str(port), "--slot-save-path", str(slot_directory)]
        return replace(self.command, arguments=arguments)
