"""Request traces: Mooncake's, Bailian's or our own JSON lines, or WEKA's file for each conversation."""

from __future__ import annotations

import bz2
import gzip
import io
import json
import lzma
import math
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import UsageError

_DECOMPRESS = {b"\x1f\x8b": gzip.decompress, b"\xfd7zXZ": lzma.decompress, b"BZh": bz2.decompress}
_MOONCAKE_BLOCK_TOKENS, _BAILIAN_BLOCK_TOKENS, _WEKA_BLOCK_TOKENS = 512, 16, 64
_ROUNDING_S = 0.01


class Request(NamedTuple):
    """`blocks` has a number for each prefix of the prompt, which is the same wherever that prefix recurs."""

    at_s: float
    blocks: list[int]


class Trace(NamedTuple):
    block_tokens: int
    requests: list[Request]


def _texts(name: str, data: bytes) -> Iterator[tuple[str, str]]:
    try:
        data = next((undo(data) for magic, undo in _DECOMPRESS.items() if data.startswith(magic)), data)
        if data[257:262] != b"ustar":
            yield name, data.decode(json.detect_encoding(data))
            return
        with tarfile.open(fileobj=io.BytesIO(data)) as archive:
            for member in sorted(archive, key=lambda member: member.name):
                if _is_trace(Path(member.name)) and (file := archive.extractfile(member)):
                    yield from _texts(f"{name}/{member.name}", file.read())
    except (OSError, EOFError, lzma.LZMAError, zlib.error, tarfile.TarError, UnicodeDecodeError) as error:
        raise UsageError(f"{name} cannot be read as a trace: {error}") from error


def _is_trace(path: Path) -> bool:
    return not path.name.startswith(".") and bool({".json", ".jsonl"} & set(path.suffixes))


def _documents(name: str, text: str) -> Iterator[tuple[str, Any]]:
    """Each JSON value of a file, with its place. A list counts as its items."""
    decoder, at, line = json.JSONDecoder(), 0, 1
    while (start := json.decoder.WHITESPACE.match(text, at).end()) < len(text):  # type: ignore[attr-defined]
        line += text.count("\n", at, start)
        try:
            value, at = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{name} is not JSON: {error}") from None
        for item in value if isinstance(value, list) else [value]:
            yield f"{name}, line {line}", item
        line += text.count("\n", start, at)


def _start_of_subagent(where: str, agent: dict[str, Any]) -> float:
    """What to add to its requests' times. Older traces count those from its start, and newer ones from the file's."""
    start = _time(where, agent, "t")
    if not isinstance(agent["requests"], list):
        raise UsageError(f"{where}: requests must be a list")
    first = min((_time(where, request, "t") for request in agent["requests"]), default=start)
    if first < start - _ROUNDING_S:
        return start
    if start > _ROUNDING_S and first > 2 * start:
        raise UsageError(
            f"{where}: a subagent starts at {start:g} s and first asks at {first:g} s, which may count from its start "
            "or from the file's: make its first request's t 0, or equal to its own"
        )
    return 0.0


class _Reader:
    def __init__(self, block_tokens: int | None) -> None:
        self.requests: list[Request] = []
        self.block_tokens: set[int] = set()
        self._given = block_tokens
        self._prefixes: dict[tuple[object, object], int] = {}

    def _block_size(self, where: str, document: dict[str, Any], usual: int) -> int:
        size = document.get("block_size", self._given or usual)
        if type(size) is not int or size < 1:
            raise UsageError(f"{where}: block_size must be a positive integer, not {size!r}")
        self.block_tokens.add(size)
        return size

    def read(self, where: str, document: Any) -> None:
        if isinstance(document, dict) and "requests" in document:
            self._block_size(where, document, _WEKA_BLOCK_TOKENS)
            scope = "all" if document.get("hash_id_scope") == "global" else object()
            self._conversation(where, document["requests"], 0.0, scope)
            return
        at = _time(where, document, "timestamp")
        is_bailian = "chat_id" in document and "parent_chat_id" in document
        size = self._block_size(where, document, _BAILIAN_BLOCK_TOKENS if is_bailian else _MOONCAKE_BLOCK_TOKENS)
        self._add(where, document, at if is_bailian else at / 1000, "all")
        length, ids = document.get("input_length"), len(self.requests[-1].blocks)
        if not self._given and isinstance(length, int) and ids and not length // size - 1 <= ids <= length // size + 2:
            raise UsageError(f"{where}: {ids} ids for {length} tokens are not one for each {size}: give --block-tokens")

    def _conversation(self, where: str, requests: Any, start_s: float, scope: object) -> None:
        if not isinstance(requests, list):
            raise UsageError(f"{where}: requests must be a list")
        for request in requests:
            at_s = start_s + _time(where, request, "t")
            if "requests" in request:
                self._conversation(where, request["requests"], start_s + _start_of_subagent(where, request), scope)
            else:
                self._add(where, request, at_s, scope)

    def _add(self, where: str, request: dict[str, Any], at_s: float, scope: object) -> None:
        ids = request.get("hash_ids")
        if not isinstance(ids, list) or not set(map(type, ids)) <= {int, str}:
            raise UsageError(f"{where}: a request needs hash_ids, a list of ids")
        blocks, prefixes = [], self._prefixes
        previous: object = scope
        for block in ids:
            blocks.append(previous := prefixes.setdefault((previous, block), len(prefixes)))
        self.requests.append(Request(at_s, blocks))


def _time(where: str, request: Any, key: str) -> float:
    value = request.get(key) if isinstance(request, dict) else None
    if not isinstance(value, int | float) or not math.isfinite(value):
        raise UsageError(f"{where}: a request needs a number as {key!r}")
    return value


def read_trace(path: Path, block_tokens: int | None = None) -> Trace:
    """`block_tokens` is for a trace that does not say how many an id stands for."""
    reader = _Reader(block_tokens)
    for file in sorted(filter(_is_trace, path.rglob("*"))) if path.is_dir() else [path]:
        for name, text in _texts(str(file), file.read_bytes()):
            for where, document in _documents(name, text):
                reader.read(where, document)
    if not any(request.blocks for request in reader.requests):
        raise UsageError(f"{path} has no requests")
    if len(reader.block_tokens) > 1:
        raise UsageError(f"{path} mixes blocks of {sorted(reader.block_tokens)} tokens")
    return Trace(reader.block_tokens.pop(), sorted(reader.requests, key=lambda request: request.at_s))
