"""llama-server's command line: the flags that matter to a cache, and those that `serve` takes over."""

from __future__ import annotations

import csv
import os
from dataclasses import replace
from pathlib import Path

from ..servers.kind import Command
from ..servers.launch import Front, Launch, port_number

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


def _shows_slots(command: Command) -> bool:
    switches = [word for word in map(_as_flag, command.arguments) if word in ("--slots", "--no-slots")]
    if switches:
        return switches[-1] == "--slots"
    is_turned_off = command.environment.get(_variable("--slots")) in _FALSE_WORDS
    return not is_turned_off and _NO_SLOTS_VARIABLE not in command.environment


class LlamaLaunch(Launch):
    """It suits ik_llama.cpp's server too, which has the same name and cannot be told apart before it runs."""

    def front(self) -> Front:
        command = self.command
        return Front(
            hosts=[host.strip() for host in value(command, "--host").split(",") if host.strip()],
            port=port_number(value(command, "--port")) if values(command, "--port") else None,
            key_file=value(command, "--ssl-key-file") or None,
            certificate_file=value(command, "--ssl-cert-file") or None,
            api_prefix=value(command, "--api-prefix"),
            shows_slots=_shows_slots(command),
        )

    def api_key(self) -> str:
        keys = next(csv.reader([value(self.command, "--api-key")]))
        if key_file := value(self.command, "--api-key-file"):
            lines = (self.command.directory / key_file).read_text("utf-8").splitlines()
            keys += [line for line in lines if not line.startswith("#")]
        return next((key for key in keys if key), "")

    def behind_proxy(self, port: int, slot_directory: Path) -> Command:
        """It also has its slots open to `serve`, and no prompt cache of its own."""
        arguments = []
        words = iter(self.command.arguments)
        for word in words:
            if _as_flag(word) in _TAKEN_OVER:
                next(words, None)  # The flag's value goes too.
            elif _as_flag(word) != "--no-slots":
                arguments.append(word)
        arguments += ["--host", "127.0.0.1", "--port", str(port), "--slot-save-path", f"{slot_directory}{os.sep}"]
        arguments += ["--cache-ram", "0"]
        dropped = {*map(_variable, _TAKEN_OVER), _NO_SLOTS_VARIABLE}
        environment = {name: text for name, text in self.command.environment.items() if name not in dropped}
        environment[_variable("--slots")] = "1"  # ik_llama.cpp has this variable, but would refuse the flag.
        return replace(self.command, arguments=arguments, environment=environment)
