"""Reads config files into the keywords of `Config`.

Our own file is TOML or JSON, with the settings at its top or in a `strata_tiers` section. The Strata engine's file is
JSON with the engine's flags in `args`, and may have such a section too.
"""

from __future__ import annotations

import difflib
import json
import os
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import ConfigError
from . import flags, limits, text
from .sizes import parse_size

_SECTION = "strata_tiers"
SLOTS = "slot_save_path"  # The key in an engine's file for the folder in which it saves its slots.
_ENGINE_CLOSE = "engine_close_s"  # The one setting of ours that stands at the top of an engine's file.
# How alike a wrong key and a right one must be for a "did you mean". Most keys in an engine's file are not mistakes.
_OWN_KEY_LIKENESS = 0.5
_ENGINE_KEY_LIKENESS = 0.85
_COMPARED_CHARACTERS = 80  # difflib is slow on long texts.


def read_settings(path: Path, known: Sequence[str]) -> dict[str, Any]:
    """`known` are the names of all settings."""
    document = read_document(path)
    if "args" in document:
        return _engine_settings(document, known)
    if _SECTION not in document:
        return _own_settings(document, known)
    for key in document:
        if key in known:
            raise ConfigError(f"key {key!r} belongs inside {_SECTION}")
    return _own_settings(document[_SECTION], known)


def engine_folders(path: Path) -> dict[str, Path]:
    """The folders that an engine's file names, by the flag or the key that names each. Our own file names none."""
    document = read_document(path)
    return _folders(document) if isinstance(document.get("args"), list) else {}


def _folders(document: dict[str, Any]) -> dict[str, Path]:
    given = flags.from_list(document["args"], quietly=True)
    named = {name: given[name] for name in (flags.PERSIST_DIR, flags.SAVE, flags.SPILL_DIR) if name in given}
    if flags.PERSIST in given and flags.PERSIST_DIR not in given:
        named[flags.PERSIST] = flags.DEFAULT_DIRECTORY
    slot_folder = document.get(SLOTS)
    if isinstance(slot_folder, str) and slot_folder:
        named[SLOTS] = slot_folder
    return {name: _from_cwd(document, folder) for name, folder in named.items()}


def _from_cwd(document: dict[str, Any], path: str | os.PathLike[str]) -> Path:
    """The engine starts in the `cwd` that its file names, so relative paths in that file start there."""
    cwd = document.get("cwd") or ""
    if not isinstance(cwd, str):
        raise ConfigError(f"cwd must be a path, not {cwd!r:.80}")
    return Path(os.path.expanduser(cwd), os.path.expanduser(path))


def refuse_inside(directory: str | os.PathLike[str], folders: Mapping[str, Path]) -> None:
    """The cache directory must not lie in one of the engine's `folders`, since the engine deletes files there."""
    for name, folder in folders.items():
        if Path(os.path.abspath(directory)).is_relative_to(os.path.abspath(folder)):
            raise ConfigError(f"{directory} lies in the folder of {name}, which the engine manages: choose another")


def read_document(path: Path) -> dict[str, Any]:
    return _parse(_read_text(path), path.suffix.lower())


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(limits.MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot be read: {error.strerror}") from error
    if len(data) > limits.MAX_CONFIG_BYTES:
        raise ConfigError(f"a config file may have {limits.MAX_CONFIG_BYTES} bytes at most")
    content = text.decode(data)
    if content is None:
        raise ConfigError(text.NOT_TEXT)
    return content


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A JSON object. Left to itself, the parser would silently keep the last value of a repeated key."""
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
    except ConfigError:  # It is a ValueError too.
        raise
    except (ValueError, RecursionError) as error:
        hint = " (write a Windows path with / or \\\\)" if "\\" in content else ""
        raise ConfigError(f"not valid {'JSON' if is_json else 'TOML'}: {error}{hint}") from None
    if not isinstance(document, dict):
        raise ConfigError(f"must hold one object, not a {type(document).__name__}")
    return document


def _most_alike(key: str, candidates: Iterable[str], likeness: float) -> str | None:
    close = difflib.get_close_matches(key[:_COMPARED_CHARACTERS].lower(), candidates, n=1, cutoff=likeness)
    return close[0] if close else None


def _own_settings(table: Any, known: Sequence[str]) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise ConfigError(f"{_SECTION} must be a table of settings")
    for key in table:
        if key not in known:
            meant = _most_alike(key, [*known, _SECTION, "args"], _OWN_KEY_LIKENESS)
            hint = f"did you mean {meant!r}?" if meant else f"the keys are {', '.join(known)}"
            raise ConfigError(f"unknown key {key!r}; {hint}")
    directory = table.get("directory")
    if isinstance(directory, str) and not directory.isprintable():  # As when the \t of "C:\temp" was read as a tab.
        raise ConfigError(f"directory {directory!r} has a control character: write a Windows path with / or \\\\")
    return dict(table)


def _engine_settings(document: dict[str, Any], known: Sequence[str]) -> dict[str, Any]:
    """The settings that an engine's flags stand for, and those of our section, which must not contradict them."""
    if not isinstance(document["args"], list):
        raise ConfigError("args must be a list of strings")
    _refuse_near_misses(document)
    own = _own_settings(document.get(_SECTION, {}), known)
    settings = flags.to_settings(flags.from_list(document["args"]), defaults=own)
    if _ENGINE_CLOSE in document:
        settings[_ENGINE_CLOSE] = document[_ENGINE_CLOSE]
    for key, value in own.items():
        if not _agree(key, value, settings[key]):
            raise ConfigError(f"{_SECTION}.{key} = {value!r} conflicts with the engine's {settings[key]!r}")

    for key in ("directory", "trace"):
        if isinstance(settings.get(key), str) and settings[key].strip():
            settings[key] = _from_cwd(document, settings[key])
    directory = settings.get("directory")
    if isinstance(directory, Path):
        # The engine's other folders are those that name our directory.
        managed = {name: folder for name, folder in _folders(document).items() if name in (flags.SPILL_DIR, SLOTS)}
        refuse_inside(directory, managed)
    return settings


def _refuse_near_misses(document: dict[str, Any]) -> None:
    """An engine's file is mostly not ours, so an unknown key is a mistake only if it is nearly one of our two."""
    ours = (_ENGINE_CLOSE, _SECTION)
    for key in document:
        if key in ours:
            continue
        if meant := _most_alike(key, ours, _ENGINE_KEY_LIKENESS):
            raise ConfigError(f"unknown key {key!r}; did you mean {meant!r}?")


def _agree(key: str, ours: Any, engines: Any) -> bool:
    """Whether a value from our section means the same as the engine's, whose paths and sizes are parsed already."""
    if ours == engines:
        return True
    if key == "directory":
        return os.path.normpath(os.path.expanduser(str(ours))) == engines
    if key in ("ram", "disk", "ram_min_free") and ours != "auto":
        return parse_size(ours, key) == engines
    return False
