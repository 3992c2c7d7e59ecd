"""Config files: our own TOML or JSON, and an engine's JSON."""

from __future__ import annotations

import codecs
import difflib
import json
import os
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .. import limits
from ..errors import ConfigError
from . import flags
from .sizes import parse_size

_SECTION = "strata_tiers"


def read_settings(path: Path, known: Sequence[str]) -> dict[str, Any]:
    document = _parse(_read_text(path), path.suffix.lower())
    if "args" in document:
        return _engine_settings(document, known)
    if _SECTION in document:
        _refuse_strays(document, known)
        return _own_settings(document[_SECTION], known)
    return _own_settings(document, known)


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(limits.MAX_CONFIG_BYTES + 1)
        if len(data) > limits.MAX_CONFIG_BYTES:
            raise ConfigError(f"a config file may have {limits.MAX_CONFIG_BYTES} bytes at most")
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise ConfigError(f"cannot be read: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"byte {error.start} is not UTF-8: save the file as UTF-8") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    document: dict[str, Any] = {}
    for key, value in pairs:
        if key in document and document[key] != value:
            raise ConfigError(f"key {key!r} is given twice, with different values")
        document[key] = value
    return document


def _parse(text: str, suffix: str) -> dict[str, Any]:
    is_json = suffix == ".json" or (suffix != ".toml" and text.lstrip().startswith("{"))
    try:
        document = json.loads(text, object_pairs_hook=_without_conflicts) if is_json else tomllib.loads(text)
    except ConfigError:
        raise
    except (ValueError, RecursionError) as error:
        hint = " (write a Windows path with / or \\\\)" if "\\" in text else ""
        raise ConfigError(f"not valid {'JSON' if is_json else 'TOML'}: {error}{hint}") from None
    if not isinstance(document, dict):
        raise ConfigError(f"must hold one object, not a {type(document).__name__}")
    return document


def _own_settings(table: Any, known: Sequence[str]) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise ConfigError(f"{_SECTION} must be a table of settings")
    for key in table:
        if key not in known:
            close = difflib.get_close_matches(key[:80].lower(), [*known, _SECTION, "args"], 1, 0.5)
            hint = f"did you mean {close[0]!r}?" if close else f"the keys are {', '.join(known)}"
            raise ConfigError(f"unknown key {key!r}; {hint}")
    if isinstance(directory := table.get("directory"), str) and not directory.isprintable():
        raise ConfigError(f"directory {directory!r} has a control character: write a Windows path with / or \\\\")
    return dict(table)


def _refuse_strays(document: dict[str, Any], known: Sequence[str]) -> None:
    for key in document.keys() & set(known):
        raise ConfigError(f"key {key!r} belongs inside {_SECTION}")


def _engine_settings(document: dict[str, Any], known: Sequence[str]) -> dict[str, Any]:
    """An engine's file is mostly not ours, so only near misses of our two keys count as mistakes."""
    if not isinstance(document["args"], list):
        raise ConfigError("args must be a list of strings")
    for key in document.keys() - {"engine_close_s", _SECTION}:
        if close := difflib.get_close_matches(key[:80].lower(), ["engine_close_s", _SECTION], 1, 0.85):
            raise ConfigError(f"unknown key {key!r}; did you mean {close[0]!r}?")
    own = _own_settings(document.get(_SECTION, {}), known)
    settings = flags.to_settings(flags.from_list(document["args"]), defaults=own)
    if "engine_close_s" in document:
        settings["engine_close_s"] = document["engine_close_s"]
    for key, value in own.items():
        if settings[key] != value and not _same(key, value, settings[key]):
            raise ConfigError(f"{_SECTION}.{key} = {value!r} conflicts with the engine's {settings[key]!r}")
    return settings


def _same(key: str, ours: Any, engines: Any) -> bool:
    if key == "directory":
        return os.path.normpath(os.path.expanduser(str(ours))) == engines
    return key in ("ram", "disk", "ram_min_free") and ours != "auto" and parse_size(ours, key) == engines
