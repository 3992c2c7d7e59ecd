"""The command-line flags of the Strata engine, and the settings that they stand for."""

from __future__ import annotations

import argparse
import difflib
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..errors import ConfigError
from .sizes import parse_size

DEFAULT_DIRECTORY = "data/kv-cache"
PERSIST, SAVE = "--kv-persist", "--conversation-cache-save"


class Flag(NamedTuple):
    setting: str
    kind: str  # DIR, TEXT, N, or the unit of a bare number.
    help: str


FLAGS = {
    "--kv-persist-dir": Flag("directory", "DIR", f"directory for {PERSIST} (default {DEFAULT_DIRECTORY})"),
    "--kv-persist-max-mib": Flag("disk", "MiB", "disk quota (default 30720, or what safely fits)"),
    "--kv-persist-identity": Flag("identity_text", "TEXT", "extra text for the cache's identity"),
    SAVE: Flag("directory", "DIR", "keep conversations on disk, in DIR"),
    "--conversation-cache-save-max-gib": Flag("disk", "GiB", "disk quota"),
    "--conversation-cache-mib": Flag("ram", "MiB", "size of the RAM tier"),
    "--conversation-cache-min-free-mib": Flag("ram_min_free", "MiB", "RAM to leave free (default 2560)"),
    "--conversation-cache-min-tokens": Flag("min_tokens", "N", "shortest conversation worth parking"),
    "--kv-resident": Flag("resident_tokens", "N", "tokens of KV kept in VRAM while streaming"),
    "--prompt-cache": Flag("checkpoints", "N", "checkpoints kept per conversation (default 6)"),
    "--prompt-cache-every": Flag("checkpoint_every", "N", "tokens between checkpoints (default 16384)"),
}
_OUR_FAMILIES = (PERSIST, "--conversation-cache")

Given = list[tuple[str, str]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("KV cache")
    group.add_argument(PERSIST, action="store_true", help="keep conversations on disk")
    for name, flag in FLAGS.items():
        group.add_argument(name, metavar=flag.kind, help=flag.help)


def from_namespace(arguments: argparse.Namespace) -> Given:
    values = ((name, getattr(arguments, name[2:].replace("-", "_"), None)) for name in (PERSIST, *FLAGS))
    return [(name, str(value)) for name, value in values if value is not None and value is not False]


def from_list(arguments: Sequence[Any]) -> Given:
    """Pick our flags out of an engine's arguments, most of which are not ours."""
    given = []
    for index, argument in enumerate(arguments):
        if not isinstance(argument, str):
            continue
        name, has_value, value = argument.strip().partition("=")
        if name == PERSIST:
            if has_value and value.lower() not in ("true", "1", "false", "0"):
                raise ConfigError(f"{PERSIST} takes no value, but has {value!r}")
            given += [] if value.lower() in ("false", "0") else [(name, "")]
        elif name in FLAGS:
            following = arguments[index + 1] if index + 1 < len(arguments) else None
            if not has_value and (not isinstance(following, str | int | float) or str(following).startswith("--")):
                raise ConfigError(f"{name} needs a value")
            given.append((name, value if has_value else str(following)))
        elif name.startswith("-"):
            _refuse_near_miss(name)
    return given


def _refuse_near_miss(name: str) -> None:
    plain = "--" + name.lstrip("-").lower().replace("_", "-")
    if (words := plain.split())[0] in FLAGS and len(words) > 1:
        raise ConfigError(f"{name!r} must be two strings, or be written with =")
    cutoff = 0.0 if plain.startswith(_OUR_FAMILIES) else 0.9
    if close := difflib.get_close_matches(plain[:80], [PERSIST, *FLAGS], 1, cutoff):
        raise ConfigError(f"unknown flag {name}; did you mean {close[0]}?")


def _value(name: str, text: str) -> Any:
    kind, text = FLAGS[name].kind, text if FLAGS[name].kind == "TEXT" else text.strip()
    if kind == "N":
        if not re.fullmatch(r"\d{1,18}", text, re.ASCII):
            raise ConfigError(f"{name} needs a whole number, not {text!r}")
        # An engine's "no checkpoints" still needs the state at the end, or nothing could be restored.
        return max(1, int(text)) if name == "--prompt-cache" else int(text)
    if kind in ("MiB", "GiB"):
        if text.lower() == "auto":
            return "auto"
        return parse_size(text + kind if re.fullmatch(r"[\d._]+", text) else text, name)
    if kind == "DIR" and not text:
        raise ConfigError(f"{name} needs a directory")
    return os.path.normpath(os.path.expanduser(text)) if kind == "DIR" else text


def to_settings(given: Given, defaults: Mapping[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    sources: dict[str, str] = {}
    for name, text in given:
        if name != PERSIST:
            setting, value = FLAGS[name].setting, _value(name, text)
            if settings.setdefault(setting, value) != value:
                raise ConfigError(f"{sources[setting]} conflicts with {name} {text}")
            sources[setting] = f"{name} {text}"
    names = {name for name, _ in given}
    if not names & {PERSIST, SAVE}:
        settings.pop("directory", None)
    implied = {"directory": DEFAULT_DIRECTORY, "ram": 0} if PERSIST in names else {}
    return implied | dict(defaults) | settings
