"""llama-server's command line: the flags that matter to a cache, and those that `serve` takes over."""

from __future__ import annotations

import csv
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ...errors import ConfigError
from ..servers.kind import Command

_SPELLINGS = {
    "--batch-size": ("-b",),
    "--cache-ram": ("-cram",),
    "--mmproj": ("-mm",),
    "--ctx-checkpoints": ("-ctxcp", "--swa-checkpoints"),
    "--hf-repo": ("-hf", "-hfr"),
}
_VARIABLES = {"--api-key": "LLAMA_API_KEY", "--batch-size": "LLAMA_ARG_BATCH", "--slots": "LLAMA_ARG_ENDPOINT_SLOTS"}
# Clients connect to `serve`, so these now describe it. The engine gets a private port and folder.
_TAKEN_OVER = ("--host", "--port", "--ssl-key-file", "--ssl-cert-file", "--slot-save-path")
_NO_SLOTS_VARIABLE = "LLAMA_ARG_NO_ENDPOINT_SLOTS"
_FALSE_WORDS = ("0", "false", "off", "disabled")
_LAST_PORT = 65535


def _names(flag: str) -> tuple[str, ...]:
    return flag, *_SPELLINGS.get(flag, ())


def _variable(flag: str) -> str:
    return _VARIABLES.get(flag, "LLAMA_ARG_" + flag.removeprefix("--").upper().replace("-", "_"))


def _as_flag(word: str) -> str:
    """The engine reads _ in a flag as -."""
    return word.replace("_", "-")


def values(command: Command, flag: str) -> list[str]:
    """The word after each use of a flag, or else the value of its environment variable."""
    following = [*command.arguments[1:], ""]
    given = [value for word, value in zip(command.arguments, following, strict=False) if _as_flag(word) in _names(flag)]
    if not given and _variable(flag) in command.environment:
        return [command.environment[_variable(flag)]]
    return given


def value(command: Command, flag: str, default: str = "") -> str:
    """Of a repeated flag, the engine takes the last."""
    given = values(command, flag)
    return given[-1] if given else default


def api_key(command: Command) -> str:
    """One of the keys that the engine accepts, or an empty one."""
    keys = next(csv.reader([value(command, "--api-key")]))
    if key_file := value(command, "--api-key-file"):
        lines = (command.directory / key_file).read_text("utf-8").splitlines()
        keys += [line for line in lines if not line.startswith("#")]
    return next((key for key in keys if key), "")


def projector_files(command: Command, model: Path) -> list[Path]:
    """The files that may turn its images into embeddings. `-hf` downloads one beside the model."""
    if named := value(command, "--mmproj"):
        return [command.directory / named]
    return sorted(model.parent.glob("*mmproj*.gguf")) if values(command, "--hf-repo") else []


def sleep_after_s(command: Command) -> float | None:
    seconds = value(command, "--sleep-idle-seconds")
    return float(seconds) if seconds.isdigit() else None


def batch_tokens(command: Command) -> int | None:
    tokens = value(command, "--batch-size")
    return int(tokens) if tokens.isdecimal() else None


def warnings(command: Command) -> list[str]:
    found = []
    if value(command, "--cache-ram") != "0":
        found.append("add --cache-ram 0: the engine's own prompt cache empties idle slots, and ignores API keys")
    if value(command, "--cache-reuse", "0") != "0":
        found.append("--cache-reuse is off for cached requests: it moves rows that were computed after other text")
    if value(command, "--ctx-checkpoints") == "0":
        found.append(
            "remove --ctx-checkpoints 0: hybrid and sliding-window models then hit only after an unchanged reply"
        )
    return found


@dataclass(frozen=True)
class Front:
    """How a command says that clients reach the engine. They now reach `serve` in the same way."""

    hosts: Sequence[str] = ()
    port: int | None = None
    key_file: str | None = None  # For TLS, as is the certificate.
    certificate_file: str | None = None
    api_prefix: str = ""
    shows_slots: bool = True  # Whether clients may GET /slots.


def _shows_slots(command: Command) -> bool:
    switches = [word for word in map(_as_flag, command.arguments) if word in ("--slots", "--no-slots")]
    if switches:
        return switches[-1] == "--slots"
    is_turned_off = command.environment.get(_variable("--slots")) in _FALSE_WORDS
    return not is_turned_off and _NO_SLOTS_VARIABLE not in command.environment


def front_of(command: Command) -> Front:
    port = value(command, "--port")
    if values(command, "--port") and not (port.isascii() and port.isdigit() and int(port) <= _LAST_PORT):
        raise ConfigError(f"the engine's --port must be a number up to {_LAST_PORT}, not {port!r}")
    return Front(
        hosts=[host.strip() for host in value(command, "--host").split(",") if host.strip()],
        port=int(port) if port else None,
        key_file=value(command, "--ssl-key-file") or None,
        certificate_file=value(command, "--ssl-cert-file") or None,
        api_prefix=value(command, "--api-prefix"),
        shows_slots=_shows_slots(command),
    )


def behind_proxy(command: Command, port: int, slot_directory: Path) -> Command:
    """The same engine on a private port, with its slots open to `serve`, and with no prompt cache of its own."""
    arguments = []
    words = iter(command.arguments)
    for word in words:
        if _as_flag(word) in _TAKEN_OVER:
            next(words, None)  # The flag's value goes too.
        elif _as_flag(word) != "--no-slots":
            arguments.append(word)
    arguments += ["--host", "127.0.0.1", "--port", str(port), "--slot-save-path", f"{slot_directory}/"]
    arguments += ["--cache-ram", "0", "--slots"]
    dropped = {*map(_variable, _TAKEN_OVER), _NO_SLOTS_VARIABLE}
    environment = {name: text for name, text in command.environment.items() if name not in dropped}
    return replace(command, arguments=arguments, environment=environment)
