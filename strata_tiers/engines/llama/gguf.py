"""The little that is needed of a GGUF file. The `gguf` package would decode its whole vocabulary first."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

_HEADER_BYTES = 16  # The magic, the version and the number of tensors.
# The types of a metadata value: two that have a length, and the size of each type of number.
_STRING = 8
_ARRAY = 9
_NUMBER_BYTES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
_SHARD = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})\.gguf")


@dataclass(frozen=True)
class Window:
    tokens: int
    is_chunked: bool = False  # It does not slide, but starts afresh at each multiple of its size.


# llama.cpp gives an architecture its fixed window whatever size the file names, and its default if the file names none.
_FIXED_WINDOWS = {"llama4": Window(8192, is_chunked=True), "smallthinker": Window(4096)}
_DEFAULT_WINDOWS = {"gemma2": Window(4096), "exaone4": Window(4096), "exaone-moe": Window(128)}


def shards(path: Path) -> list[Path]:
    """All files of a model, which is named by its first."""
    shard = _SHARD.fullmatch(path.name)
    if not shard:
        return [path]
    stem, count = shard.groups()
    return [path.with_name(f"{stem}-{number:05}-of-{count}.gguf") for number in range(1, int(count) + 1)]


def sliding_window(path: Path) -> Window | None:
    """The window of a model's sliding-window layers, should it have any. None if its size is not known."""
    architecture = ""
    named_size = None
    with path.open("rb") as file:
        file.seek(_HEADER_BYTES)
        for _ in range(_number(file, 8)):
            key = _string(file)
            kind = _number(file, 4)
            if key == b"general.architecture" and kind == _STRING:
                architecture = _string(file).decode(errors="replace")
            elif key.endswith(b".attention.sliding_window") and kind in _NUMBER_BYTES:
                named_size = _number(file, _NUMBER_BYTES[kind])
                break
            else:
                _skip(file, kind)
    if named_size == 0:
        return None
    if architecture in _FIXED_WINDOWS:
        return _FIXED_WINDOWS[architecture]
    return _DEFAULT_WINDOWS.get(architecture) if named_size is None else Window(named_size)


def _string(file: BinaryIO) -> bytes:
    return file.read(_number(file, 8))


def _number(file: BinaryIO, size: int) -> int:
    data = file.read(size)
    if len(data) < size:
        raise OSError(f"{file.name} ends within its metadata")
    return int.from_bytes(data, "little")


def _skip(file: BinaryIO, kind: int) -> None:
    """Passes over one value of this type."""
    if kind == _ARRAY:
        item_kind = _number(file, 4)
        for _ in range(_number(file, 8)):
            _skip(file, item_kind)
    elif kind == _STRING:
        file.seek(_number(file, 8), os.SEEK_CUR)
    else:
        file.seek(_NUMBER_BYTES[kind], os.SEEK_CUR)
