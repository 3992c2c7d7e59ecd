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
PERSIST = "--kv-persist"
PERSIST_DIR = "--kv-persist-dir"
SAVE = "--conversation-cache-save"
# The flags of the engine's own SSD tier. They are read from its config file, and are not added to a parser.
SPILL_DIR = "--conversation-spill-dir"
SPILL_MIB = "--conversation-spill-mib"
SPILL_PERSIST = "--conversation-spill-persist"


class Flag(NamedTuple):
    setting: str  # The field of `Config` that it sets.
    kind: str  # What its value is: "DIR", "TEXT", "N" for a count, or the unit of a size, "MiB" or "GiB".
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
_SWITCHES = (PERSIST, SPILL_PERSIST)
_ON_WORDS = ("true", "1")
_OFF_WORDS = ("false", "0")
# These flags of the engine look like ours, but stand for no setting here.
_NOT_FOR_US = [f"--conversation-cache-{name}" for name in ("slots", "park-gain", "rewind-keep", "swap-block-mib")]
_OUR_PREFIXES = (PERSIST, "--conversation-cache", "--conversation-spill")
_TYPO_LIKENESS = 0.91  # An unknown flag that is so alike one of ours is a typing error, and not the engine's own.
_COMPARED_CHARACTERS = 80  # difflib is slow on long texts.

GivenFlags = dict[str, str]  # The text of each flag that was given. A switch that is off is left out.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("KV cache")
    group.add_argument(PERSIST, action="store_true", help="keep conversations on disk")
    for name, flag in FLAGS.items():
        group.add_argument(name, metavar=flag.kind, help=flag.help)


def from_namespace(arguments: argparse.Namespace) -> GivenFlags:
    given = {}
    for name in (PERSIST, *FLAGS):
        value = getattr(arguments, name.removeprefix("--").replace("-", "_"), None)
        if value is not None and value is not False:
            given[name] = str(value)
    return given


def from_list(arguments: Sequence[Any], *, quietly: bool = False) -> GivenFlags:
    """Pick our flags out of an engine's arguments, most of which are not ours. A flag's last use counts.

    Unless `quietly`, a flag that is nearly one of ours is an error or a warning.
    """
    given: GivenFlags = {}
    for index, argument in enumerate(arguments):
        if not isinstance(argument, str):
            continue
        name, equals_sign, value = argument.strip().partition("=")
        if name in _SWITCHES:
            if equals_sign and value.lower() not in (*_ON_WORDS, *_OFF_WORDS):
                raise ConfigError(f"{name} takes no value, but has {value!r}")
            if value.lower() in _OFF_WORDS:
                given.pop(name, None)
            else:
                given[name] = ""
        elif name in _WITH_VALUES:
            given[name] = value if equals_sign else _word_after(name, arguments, index)
        elif name.startswith("-") and name not in _NOT_FOR_US and not quietly:
            _refuse_near_miss(name)
    return given


def _word_after(name: str, arguments: Sequence[Any], index: int) -> str:
    following = arguments[index + 1] if index + 1 < len(arguments) else None
    if not isinstance(following, str | int | float) or str(following).startswith("--"):
        raise ConfigError(f"{name} needs a value")
    return str(following)


def _refuse_near_miss(name: str) -> None:
    plain = "--" + name.lstrip("-").lower().replace("_", "-")
    words = plain.split()
    if len(words) > 1 and words[0] in _WITH_VALUES:
        raise ConfigError(f"{name!r} must be two strings, or be written with =")
    known = [*_SWITCHES, *_WITH_VALUES, *_NOT_FOR_US]
    if close := difflib.get_close_matches(plain[:_COMPARED_CHARACTERS], known, n=1, cutoff=_TYPO_LIKENESS):
        raise ConfigError(f"unknown flag {name}; did you mean {close[0]}?")
    if plain.startswith(_OUR_PREFIXES):  # A newer engine may have it.
        log.warning("the engine's flag %s is not known here, and is ignored", name)


def _value(name: str, text: str) -> Any:
    """What a flag's text means for its setting."""
    kind = _WITH_VALUES[name].kind
    if kind == "TEXT":
        return text
    text = text.strip()
    if kind == "N":
        return _count(name, text)
    if kind == "DIR":
        if not text:
            raise ConfigError(f"{name} needs a directory")
        return os.path.normpath(os.path.expanduser(text))
    if text.lower() == "auto":
        return "auto"
    is_bare_number = re.fullmatch(r"[\d._]+", text)
    return parse_size(text + kind if is_bare_number else text, name)


def _count(name: str, text: str) -> int | None:
    if not re.fullmatch(r"\d{1,18}", text, re.ASCII):
        raise ConfigError(f"{name} needs a whole number, not {text!r}")
    count = int(text)
    if name == "--prompt-cache" and count == 0:
        return 1  # The engine's "no checkpoints" still needs the state at the end, or nothing could be restored.
    if name == "--kv-resident" and count == 0:
        return None  # The engine's 0 means that nothing streams.
    return count


def to_settings(given: GivenFlags, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of `Config`. A flag overrides `defaults`, and those override what the flags merely imply."""
    stated = _stated_settings(given)
    if PERSIST not in given and SAVE not in given:  # --kv-persist-dir alone does not turn the disk tier on.
        stated.pop("directory", None)
    chosen = dict(defaults) | stated
    if PERSIST in given:
        return {"directory": DEFAULT_DIRECTORY, "ram": 0} | chosen
    if "directory" not in chosen:
        return _from_spill(given) | chosen
    return chosen


def _stated_settings(given: GivenFlags) -> dict[str, Any]:
    """Two flags may stand for one setting, and must then agree."""
    settings: dict[str, Any] = {}
    sources: dict[str, str] = {}
    for name, text in given.items():
        if name not in FLAGS:
            continue
        setting = FLAGS[name].setting
        value = _value(name, text)
        if setting in settings and settings[setting] != value:
            raise ConfigError(f"{sources[setting]} conflicts with {name} {text}")
        settings[setting] = value
        sources[setting] = f"{name} {text}"
    return settings


def beside(folder: str | os.PathLike[str]) -> str:
    """The cache directory that goes next to a folder that the engine manages."""
    return os.path.normpath(folder) + ".strata-tiers"


def _from_spill(given: GivenFlags) -> dict[str, Any]:
    """A disk tier of ours that is like the engine's own SSD tier, if the engine has one that outlives it."""
    quota = _value(SPILL_MIB, given.get(SPILL_MIB, "auto"))
    if SPILL_DIR not in given or quota == 0:
        return {}
    if SPILL_PERSIST not in given:
        log.warning("there is no disk tier: ours outlives the engine, so it needs %s or a directory", SPILL_PERSIST)
        return {}
    directory = beside(_value(SPILL_DIR, given[SPILL_DIR]))
    log.warning("the engine manages its %s itself, so the disk tier is in %s", SPILL_DIR, directory)
    return {"directory": directory, "disk": quota}
