"""The little that is needed of a GGUF file. The `gguf` package would decode its whole vocabulary first."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import BinaryIO

_STRING, _ARRAY = 8, 9
_NUMBER_BYTES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


def shards(path: Path) -> list[Path]:
    """All files of a model, which is named by its first."""
    if not (found := _SHARD.fullmatch(path.name)):
        return [path]
    return [path.with_name(f"{found[1]}-{index + 1:05}-of-{found[2]}.gguf") for index in range(int(found[2]))]


def sliding_window(path: Path) -> int:
    """In tokens, or 0 if the model names none."""
    with path.open("rb") as file:
        file.seek(16)  # The magic, the version and the number of tensors.
        for _ in range(_number(file, 8)):
            key, kind = file.read(_number(file, 8)), _number(file, 4)
            if key.endswith(b".attention.sliding_window") and kind in _NUMBER_BYTES:
                return _number(file, _NUMBER_BYTES[kind])
            _skip(file, kind)
    return 0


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
