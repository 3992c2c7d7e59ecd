"""Config files: our own TOML or JSON, and an engine's JSON."""

from __future__ import annotations

import difflib
import json
import os
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import ConfigError
from . import flags, limits, text
from .sizes import parse_size

_SECTION, SLOTS = "strata_tiers", "slot_save_path"


def read_settings(path: Path, known: Sequence[str]) -> dict[str, Any]:
    document = _parse(_read_text(path), path.suffix.lower())
    if "args" in document:
        return _engine_settings(document, known)
    if _SECTION in document:
        _refuse_strays(document, known)
        return _own_settings(document[_SECTION], known)
    return _own_settings(document, known)


def engine_folders(path: Path) -> dict[str, Path]:
    """The folders that an engine's file names, by flag or key."""
    document = _parse(_read_text(path), path.suffix.lower())
    return _folders(document) if isinstance(document.get("args"), list) else {}


def _folders(document: dict[str, Any]) -> dict[str, Path]:
    given = dict(flags.from_list(document["args"], quietly=True))
    named = {name: given[name] for name in (flags.PERSIST_DIR, flags.SAVE, flags.SPILL_DIR) if name in given}
    named |= (
        {flags.PERSIST: flags.DEFAULT_DIRECTORY} if flags.PERSIST in given and flags.PERSIST_DIR not in given else {}
    )
    named |= {SLOTS: document[SLOTS]} if isinstance(document.get(SLOTS), str) and document[SLOTS] else {}
    return {name: _from_cwd(document, folder) for name, folder in named.items()}


def _from_cwd(document: dict[str, Any], path: str | os.PathLike[str]) -> Path:
    """The engine starts in its file's `cwd`."""
    if not isinstance(cwd := document.get("cwd") or "", str):
        raise ConfigError(f"cwd must be a path, not {cwd!r:.80}")
    return Path(os.path.expanduser(cwd), os.path.expanduser(path))


def refuse_inside(directory: str | os.PathLike[str], folders: Mapping[str, Path]) -> None:
    """The engine lists and deletes the files of its folders."""
    for name, folder in folders.items():
        if Path(os.path.abspath(directory)).is_relative_to(os.path.abspath(folder)):
            raise ConfigError(f"{directory} lies in the folder of {name}, which the engine manages: choose another")


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(limits.MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot be read: {error.strerror}") from error
    if len(data) > limits.MAX_CONFIG_BYTES:
        raise ConfigError(f"a config file may have {limits.MAX_CONFIG_BYTES} bytes at most")
    if (content := text.decode(data)) is None:
        raise ConfigError(text.NOT_TEXT)
    return content


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    document: dict[str, Any] = {}
    for key, value in pairs:
        if key in document and document[key] != value:
            raise ConfigError(f"key {key!r} is given twice, with different values")
        document[key] = value
    return document


def _parse(content: str, suffix: str) -> dict[str, Any]:
    is_json = suffix == ".json" or (suffix != ".toml" and content.lstrip().startswith("{"))
    try:
        document = json.loads(content, object_pairs_hook=_without_conflicts) if is_json else tomllib.loads(content)
    except ConfigError:
        raise
    except (ValueError, RecursionError) as error:
        hint = " (write a Windows path with / or \\\\)" if "\\" in content else ""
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
    for key in ("directory", "trace"):
        if isinstance(settings.get(key), str) and settings[key].strip():
            settings[key] = _from_cwd(document, settings[key])
    if isinstance(directory := settings.get("directory"), Path):
        refuse_inside(
            directory, {name: each for name, each in _folders(document).items() if name in (flags.SPILL_DIR, SLOTS)}
        )
    return settings


def _same(key: str, ours: Any, engines: Any) -> bool:
    if key == "directory":
        return os.path.normpath(os.path.expanduser(str(ours))) == engines
    return key in ("ram", "disk", "ram_min_free") and ours != "auto" and parse_size(ours, key) == engines
