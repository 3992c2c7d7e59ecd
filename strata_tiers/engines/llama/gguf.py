"""The little that is needed of a GGUF file. The `gguf` package would decode its whole vocabulary first."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

_STRING, _ARRAY = 8, 9
_NUMBER_BYTES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


@dataclass(frozen=True)
class Window:
    tokens: int
    is_chunked: bool = False  # It does not slide, but starts afresh at each multiple of its size.


# llama.cpp gives these architectures their windows whatever size the file names, and the others if it names none.
_FIXED_WINDOWS = {"llama4": Window(8192, is_chunked=True), "smallthinker": Window(4096)}
_DEFAULT_WINDOWS = {"gemma2": Window(4096), "exaone4": Window(4096), "exaone-moe": Window(128)}


def shards(path: Path) -> list[Path]:
    """All files of a model, which is named by its first."""
    if not (found := _SHARD.fullmatch(path.name)):
        return [path]
    return [path.with_name(f"{found[1]}-{index + 1:05}-of-{found[2]}.gguf") for index in range(int(found[2]))]


def sliding_window(path: Path) -> Window | None:
    """The window of a model's sliding-window layers, should it have any. None if its size is not known."""
    architecture, named = "", None
    with path.open("rb") as file:
        file.seek(16)  # The magic, the version and the number of tensors.
        for _ in range(_number(file, 8)):
            key, kind = file.read(_number(file, 8)), _number(file, 4)
            if key == b"general.architecture" and kind == _STRING:
                architecture = file.read(_number(file, 8)).decode(errors="replace")
            elif key.endswith(b".attention.sliding_window") and kind in _NUMBER_BYTES:
                named = _number(file, _NUMBER_BYTES[kind])
                break
            else:
                _skip(file, kind)
    if named is None:
        return _FIXED_WINDOWS.get(architecture) or _DEFAULT_WINDOWS.get(architecture)
    return _FIXED_WINDOWS.get(architecture, Window(named)) if named else None


def _number(file: BinaryIO, size: int) -> int:
    if len(data := file.read(size)) < size:
        raise OSError(f"{file.name} ends within its metadata")
    return int.from_bytes(data, "little")


def _skip(file: BinaryIO, kind: int) -> None:
    if kind != _ARRAY:
        file.seek(_number(file, 8) if kind == _STRING else _NUMBER_BYTES[kind], os.SEEK_CUR)
        return
    kind, count = _number(file, 4), _number(file, 8)
    for _ in range(count):
        _skip(file, kind)
