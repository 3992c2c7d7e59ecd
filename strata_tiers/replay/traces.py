"""Reads traces of requests: Mooncake's, Bailian's or our own JSON lines, or WEKA's file for each conversation.

A trace has no tokens. It gives each request's time, and an id for each block of its prompt. The files may be
compressed, and may lie in a directory or a tar archive. In this module, `where` names a file and a line, for errors.
"""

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

_DECOMPRESS = {b"\x1f\x8b": gzip.decompress, b"\xfd7zXZ": lzma.decompress, b"BZh": bz2.decompress}  # By first bytes.
_TAR_MAGIC = b"ustar"
_TAR_MAGIC_OFFSET = 257

# The tokens that an id stands for in each format, unless the trace or the user says otherwise.
_MOONCAKE_BLOCK_TOKENS = 512
_BAILIAN_BLOCK_TOKENS = 16
_WEKA_BLOCK_TOKENS = 64

_ROUNDING_S = 0.01  # Times that differ by less may be the same time.
_WHOLE_TRACE = "all"  # The scope of ids that mean the same in every file.


class TraceRequest(NamedTuple):
    """`blocks` has a number for each prefix of the prompt, which is the same wherever that prefix recurs."""

    at_s: float
    blocks: list[int]


class Trace(NamedTuple):
    block_tokens: int
    requests: list[TraceRequest]


def _decompressed(data: bytes) -> bytes:
    for magic, decompress in _DECOMPRESS.items():
        if data.startswith(magic):
            return decompress(data)
    return data


def _texts(name: str, data: bytes) -> Iterator[tuple[str, str]]:
    """The name and the text of a file, or of each trace in it if it is an archive."""
    try:
        data = _decompressed(data)
        if not data.startswith(_TAR_MAGIC, _TAR_MAGIC_OFFSET):
            yield name, data.decode(json.detect_encoding(data))
            return
        with tarfile.open(fileobj=io.BytesIO(data)) as archive:
            for member in sorted(archive, key=lambda member: member.name):
                if not _is_trace(Path(member.name)):
                    continue
                if file := archive.extractfile(member):
                    yield from _texts(f"{name}/{member.name}", file.read())
    except (OSError, EOFError, lzma.LZMAError, zlib.error, tarfile.TarError, UnicodeDecodeError) as error:
        raise UsageError(f"{name} cannot be read as a trace: {error}") from error


def _is_trace(path: Path) -> bool:
    return not path.name.startswith(".") and bool({".json", ".jsonl"} & set(path.suffixes))


def _documents(name: str, text: str) -> Iterator[tuple[str, Any]]:
    """Each JSON value of a file, after its `where`. A list counts as its items."""
    decoder = json.JSONDecoder()
    at = 0
    line = 1
    while True:
        start = json.decoder.WHITESPACE.match(text, at).end()  # type: ignore[attr-defined]
        if start == len(text):
            return
        line += text.count("\n", at, start)
        try:
            value, at = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{name} is not JSON: {error}") from None
        for item in value if isinstance(value, list) else [value]:
            yield f"{name}, line {line}", item
        line += text.count("\n", start, at)


def _start_of_subagent(where: str, agent: dict[str, Any]) -> float:
    """What to add to the times of a subagent's requests, in a WEKA trace.

    Older traces count those times from the subagent's start, and newer ones from the file's. No field says which, so
    the time of the first request decides.
    """
    start = _time(where, agent, "t")
    if not isinstance(agent["requests"], list):
        raise UsageError(f"{where}: requests must be a list")
    first = min((_time(where, request, "t") for request in agent["requests"]), default=start)
    if first < start - _ROUNDING_S:  # Counted from the file's start, it would ask before it began.
        return start
    if start > _ROUNDING_S and first > 2 * start:
        raise UsageError(
            f"{where}: a subagent starts at {start:g} s and first asks at {first:g} s, which may count from its start "
            "or from the file's: make its first request's t 0, or equal to its own"
        )
    return 0.0


class _Reader:
    """Collects the requests of all of a trace's files."""

    def __init__(self, block_tokens: int | None) -> None:
        self.requests: list[TraceRequest] = []
        self.block_tokens: set[int] = set()  # Every block size that was seen.
        self._given = block_tokens
        # The number of each prefix, by (the number of the prefix before it, its last id). A prompt's first block has
        # a scope in place of that number, so that equal ids in different scopes are different blocks.
        self._prefixes: dict[tuple[object, object], int] = {}

    def _block_size(self, where: str, document: dict[str, Any], usual: int) -> int:
        size = document.get("block_size", self._given or usual)
        if type(size) is not int or size < 1:
            raise UsageError(f"{where}: block_size must be a positive integer, not {size!r}")
        self.block_tokens.add(size)
        return size

    def read(self, where: str, document: Any) -> None:
        if isinstance(document, dict) and "requests" in document:
            self._read_weka_file(where, document)
        else:
            self._read_line(where, document)

    def _read_weka_file(self, where: str, document: dict[str, Any]) -> None:
        self._block_size(where, document, _WEKA_BLOCK_TOKENS)
        scope = _WHOLE_TRACE if document.get("hash_id_scope") == "global" else object()
        self._conversation(where, document["requests"], 0.0, scope)

    def _read_line(self, where: str, request: Any) -> None:
        timestamp = _time(where, request, "timestamp")
        if "chat_id" in request and "parent_chat_id" in request:  # Only Bailian's traces have these.
            at_s = timestamp
            size = self._block_size(where, request, _BAILIAN_BLOCK_TOKENS)
        else:
            at_s = timestamp / 1000
            size = self._block_size(where, request, _MOONCAKE_BLOCK_TOKENS)
        self._add(where, request, at_s, _WHOLE_TRACE)

        # If the request gives its length, that shows whether the block size is about right.
        length = request.get("input_length")
        ids = len(self.requests[-1].blocks)
        if self._given or not isinstance(length, int) or not ids:
            return
        whole_blocks = length // size
        if not whole_blocks - 1 <= ids <= whole_blocks + 2:
            raise UsageError(f"{where}: {ids} ids for {length} tokens are not one for each {size}: give --block-tokens")

    def _conversation(self, where: str, requests: Any, start_s: float, scope: object) -> None:
        if not isinstance(requests, list):
            raise UsageError(f"{where}: requests must be a list")
        for request in requests:
            at_s = start_s + _time(where, request, "t")
            if "requests" in request:  # It is a subagent, with requests of its own.
                self._conversation(where, request["requests"], start_s + _start_of_subagent(where, request), scope)
            else:
                self._add(where, request, at_s, scope)

    def _add(self, where: str, request: dict[str, Any], at_s: float, scope: object) -> None:
        ids = request.get("hash_ids")
        if not isinstance(ids, list) or not set(map(type, ids)) <= {int, str}:
            raise UsageError(f"{where}: a request needs hash_ids, a list of ids")
        blocks = []
        prefixes = self._prefixes
        previous: object = scope
        for block_id in ids:
            number = prefixes.setdefault((previous, block_id), len(prefixes))
            blocks.append(number)
            previous = number
        self.requests.append(TraceRequest(at_s, blocks))


def _time(where: str, request: Any, key: str) -> float:
    value = request.get(key) if isinstance(request, dict) else None
    if not isinstance(value, int | float) or not math.isfinite(value):
        raise UsageError(f"{where}: a request needs a number as {key!r}")
    return value


def read_trace(path: Path, block_tokens: int | None = None) -> Trace:
    """`block_tokens` is for a trace that does not say how many an id stands for."""
    reader = _Reader(block_tokens)
    files = sorted(filter(_is_trace, path.rglob("*"))) if path.is_dir() else [path]
    for file in files:
        for name, text in _texts(str(file), file.read_bytes()):
            for where, document in _documents(name, text):
                reader.read(where, document)
    if not any(request.blocks for request in reader.requests):
        raise UsageError(f"{path} has no requests")
    if len(reader.block_tokens) > 1:
        raise UsageError(f"{path} mixes blocks of {sorted(reader.block_tokens)} tokens")
    return Trace(reader.block_tokens.pop(), sorted(reader.requests, key=lambda request: request.at_s))
