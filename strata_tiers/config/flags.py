"""The command-line flags of the Strata engine, and the settings that they stand for."""

from __future__ import annotations

import argparse
import difflib
import logging
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..errors import ConfigError
from .sizes import parse_size

log = logging.getLogger("strata_tiers")

DEFAULT_DIRECTORY = "data/kv-cache"
PERSIST, PERSIST_DIR, SAVE = "--kv-persist", "--kv-persist-dir", "--conversation-cache-save"
# The engine's own SSD tier. They are read from its file, and are not added to a parser.
SPILL_DIR, SPILL_MIB, SPILL_PERSIST = (f"--conversation-spill-{name}" for name in ("dir", "mib", "persist"))


class Flag(NamedTuple):
    setting: str
    kind: str  # DIR, TEXT, N, or the unit of a bare number.
    help: str


FLAGS = {
    PERSIST_DIR: Flag("directory", "DIR", f"directory for {PERSIST} (default {DEFAULT_DIRECTORY})"),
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
_WITH_VALUES = FLAGS | {SPILL_DIR: Flag("directory", "DIR", ""), SPILL_MIB: Flag("disk", "MiB", "")}
_NOT_FOR_US = [f"--conversation-cache-{name}" for name in ("slots", "park-gain", "rewind-keep", "swap-block-mib")]
_OUR_FAMILIES = (PERSIST, "--conversation-cache", "--conversation-spill")

Given = list[tuple[str, str]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("KV cache")
    group.add_argument(PERSIST, action="store_true", help="keep conversations on disk")
    for name, flag in FLAGS.items():
        group.add_argument(name, metavar=flag.kind, help=flag.help)


def from_namespace(arguments: argparse.Namespace) -> Given:
    values = ((name, getattr(arguments, name[2:].replace("-", "_"), None)) for name in (PERSIST, *FLAGS))
    return [(name, str(value)) for name, value in values if value is not None and value is not False]


def from_list(arguments: Sequence[Any], *, quietly: bool = False) -> Given:
    """Pick our flags out of an engine's arguments, most of which are not ours. As there, a flag's last use counts."""
    given: dict[str, str] = {}
    for index, argument in enumerate(arguments):
        if not isinstance(argument, str):
            continue
        name, has_value, value = argument.strip().partition("=")
        if name in (PERSIST, SPILL_PERSIST):
            if has_value and value.lower() not in ("true", "1", "false", "0"):
                raise ConfigError(f"{name} takes no value, but has {value!r}")
            given[name] = ""
            if value.lower() in ("false", "0"):
                del given[name]
        elif name in _WITH_VALUES:
            following = arguments[index + 1] if index + 1 < len(arguments) else None
            if not has_value and (not isinstance(following, str | int | float) or str(following).startswith("--")):
                raise ConfigError(f"{name} needs a value")
            given[name] = value if has_value else str(following)
        elif name.startswith("-") and name not in _NOT_FOR_US and not quietly:
            _refuse_near_miss(name)
    return list(given.items())


def _refuse_near_miss(name: str) -> None:
    plain = "--" + name.lstrip("-").lower().replace("_", "-")
    if (words := plain.split())[0] in _WITH_VALUES and len(words) > 1:
        raise ConfigError(f"{name!r} must be two strings, or be written with =")
    if close := difflib.get_close_matches(plain[:80], [PERSIST, SPILL_PERSIST, *_WITH_VALUES, *_NOT_FOR_US], 1, 0.91):
        raise ConfigError(f"unknown flag {name}; did you mean {close[0]}?")
    if plain.startswith(_OUR_FAMILIES):  # A newer engine may have it.
        log.warning("the engine's flag %s is not known here, and is ignored", name)


def _value(name: str, text: str) -> Any:
    kind = _WITH_VALUES[name].kind
    text = text if kind == "TEXT" else text.strip()
    if kind == "N":
        if not re.fullmatch(r"\d{1,18}", text, re.ASCII):
            raise ConfigError(f"{name} needs a whole number, not {text!r}")
        # An engine's "no checkpoints" still needs the state at the end, or nothing could be restored.
        if name == "--prompt-cache":
            return max(1, int(text))
        return int(text) or None if name == "--kv-resident" else int(text)  # Its 0 means that nothing streams.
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
        if name in FLAGS:
            setting, value = FLAGS[name].setting, _value(name, text)
            if settings.setdefault(setting, value) != value:
                raise ConfigError(f"{sources[setting]} conflicts with {name} {text}")
            sources[setting] = f"{name} {text}"
    names = {name for name, _ in given}
    if not names & {PERSIST, SAVE}:
        settings.pop("directory", None)
    implied = {"directory": DEFAULT_DIRECTORY, "ram": 0} if PERSIST in names else {}
    if "directory" not in implied | dict(defaults) | settings:
        implied = _from_spill(dict(given))
    return implied | dict(defaults) | settings


def beside(folder: str | os.PathLike[str]) -> str:
    return os.path.normpath(folder) + ".strata-tiers"


def _from_spill(given: Mapping[str, str]) -> dict[str, Any]:
    quota = _value(SPILL_MIB, given.get(SPILL_MIB, "auto"))
    if SPILL_DIR not in given or not quota:
        return {}
    if SPILL_PERSIST not in given:
        log.warning("there is no disk tier: ours outlives the engine, so it needs %s or a directory", SPILL_PERSIST)
        return {}
    directory = beside(_value(SPILL_DIR, given[SPILL_DIR]))
    log.warning("the engine manages its %s itself, so the disk tier is in %s", SPILL_DIR, directory)
    return {"directory": directory, "disk": quota}
