"""Reads and lays out llama-server's slot files, versions 2 and 4. docs/serve-internals.md draws them.

Arrays are views of the file's own bytes. A file has no checksum and does not say which sections it has, so the parser
takes the one reading that ends exactly where the file does.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...identity import Media
from .tokens import IMAGE_TOKEN, Tokens

Array = NDArray[Any]
Piece = bytes | int  # Bytes of a new file, or the size of a gap in it.

_MAGIC, _VERSIONS = b"qsgg", (2, 4)
_PACKED_TOKENS = struct.pack("<iI", -1, 1)
_CHECKPOINTS, _DRAFT = b"SCKP\1\0\0\0", b"SDFT\1\0\0\0"
_BLOB_HEAD_BYTES = 8
_MOST_STREAMS, _MOST_LAYERS, _MOST_TYPES, _MOST_SECTIONS = 256, 1024, 256, 4
# A cell is a position, a count of 1 and a slot. M-RoPE adds x and y, and version 4 then also the token.
_CELL_WORDS = {2: (3, 5), 4: (3, 6)}
_HEAD_WORDS = {2: 2, 4: 4}


class UnknownLayout(ValueError):
    """The file cannot be taken apart into rows and a state."""


class Tensor(NamedTuple):
    header: bytes
    rows: Array  # One for each cell. A transposed tensor's are strided.


@dataclass(frozen=True)
class Section:
    """One of the engine's caches. A recurrent one has one cell, and no streams."""

    streams: int
    cells: Array
    head: bytes
    tensors: Sequence[Tensor]

    @property
    def positions(self) -> Array:
        return self.cells[:, 0]

    @property
    def arrays(self) -> list[Array]:
        """All that differs between conversations. A cell's slot is left out: the engine ignores it on reading."""
        return [self.cells[:, :-1], *(tensor.rows for tensor in self.tensors)]

    @property
    def shape(self) -> tuple[object, ...]:
        return self.cells.shape[1], self.head, *(tensor.header for tensor in self.tensors)

    def without_data(self) -> Section:
        tensors = [Tensor(header, _nothing_like(rows[:1])) for header, rows in self.tensors]
        return replace(self, cells=_nothing_like(self.cells[:1]), tensors=tensors)

    def blank(self, count: int) -> Iterator[Piece]:
        """One of this shape with `count` cells, and gaps for its rows."""
        cells = np.zeros((count, self.cells.shape[1]), "<i4")
        cells[:, 1:-1] = 1
        yield struct.pack("<I", self.streams) * bool(self.streams) + struct.pack("<I", count)
        yield cells.tobytes() + self.head
        for header, rows in self.tensors:
            yield from (header, count * rows[0].nbytes)
        yield bytes(4 * max(0, self.streams - 1))


class Draft(NamedTuple):
    """A draft model's caches, and the drafter's own state."""

    head: bytes
    sections: Sequence[Section]
    drafter: Array


class Checkpoint(NamedTuple):
    """The sections that cannot be rewound, as they were after some of the tokens."""

    tokens: int
    sections: Sequence[Section]
    draft: Draft | None


@dataclass(frozen=True)
class SlotFile:
    version: int
    is_packed: bool  # Whether its token area has room for images.
    tokens: Tokens
    sections: Sequence[Section]
    checkpoints: Sequence[Checkpoint]
    draft: Draft | None

    def without_data(self) -> SlotFile:
        """Its shapes alone, which do not keep the file in memory."""
        draft = self.draft and Draft(
            self.draft.head, [each.without_data() for each in self.draft.sections], _nothing_like(self.draft.drafter)
        )
        return replace(self, sections=[each.without_data() for each in self.sections], checkpoints=(), draft=draft)

    def blank(self, tokens: Tokens, counts: Sequence[int], draft_counts: Sequence[int] | None) -> Iterator[Piece]:
        """A file like this one with so many cells in each section, gaps for their rows, and no checkpoints."""
        area = _pack_tokens(tokens) if self.is_packed else tokens.ids.astype("<i4").tobytes()
        yield _MAGIC + struct.pack("<II", self.version, len(area) // 4) + area
        yield from _blank_sections(self.sections, counts)
        if self.draft and draft_counts is not None:
            blob = [self.draft.head, *_blank_sections(self.draft.sections, draft_counts)]
            yield _DRAFT + struct.pack("<Q", size_of(blob))
            yield from (*blob, struct.pack("<Q", len(self.draft.drafter)), len(self.draft.drafter))


def _nothing_like(array: Array) -> Array:
    return np.broadcast_to(np.zeros((), array.dtype), array.shape)


def size_of(pieces: Sequence[Piece]) -> int:
    return sum(piece if isinstance(piece, int) else len(piece) for piece in pieces)


def _blank_sections(sections: Sequence[Section], counts: Sequence[int]) -> Iterator[Piece]:
    for section, count in zip(sections, counts, strict=True):
        yield from section.blank(count)


def _pack_tokens(tokens: Tokens) -> bytes:
    def counted(values: Any) -> bytes:
        return np.array([len(values), *values], "<i4").tobytes()

    descriptions = b"".join(struct.pack("<I", len(image.digest)) + image.digest for image in tokens.media)
    area = _PACKED_TOKENS + counted(tokens.ids) + counted([image.start for image in tokens.media]) + descriptions
    return area + bytes(-len(area) % 4)


class _Reader:
    def __init__(self, data: Array) -> None:
        self.data, self.at = data, 0

    @property
    def left(self) -> int:
        return len(self.data) - self.at

    def peek(self, size: int) -> bytes:
        return self.data[self.at : self.at + size].tobytes()

    def take(self, size: int) -> Array:
        _require(size <= self.left, "it ends early")
        self.at += size
        return self.data[self.at - size : self.at]

    def skip(self, expected: bytes) -> bool:
        is_there = self.peek(len(expected)) == expected
        self.at += len(expected) * is_there
        return is_there

    def number(self, size: int = 4) -> int:
        return int.from_bytes(self.take(size).tobytes(), "little")

    def words(self, count: int) -> Array:
        return self.take(4 * count).view("<i4")


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise UnknownLayout(otherwise)


def parse(data: Array) -> SlotFile:
    reader = _Reader(data)
    _require(reader.skip(_MAGIC), "it is not llama-server's kind of file")
    _require((version := reader.number()) in _VERSIONS, f"its version is {version}")
    area = _Reader(reader.take(4 * reader.number()))
    is_packed = area.skip(_PACKED_TOKENS)
    tokens = _unpack_tokens(area) if is_packed else Tokens.of(area.words(area.left // 4))
    _require(np.count_nonzero(tokens.ids < 0) == sum(image.length for image in tokens.media), "of its token area")
    sections, checkpoints = _sections(reader, version), []
    for _ in range(reader.number() if reader.skip(_CHECKPOINTS) else 0):
        length, _ = reader.number(8), reader.words(2)
        checkpoints.append(Checkpoint(length, _blob(reader, version)[1], _draft(reader, version)))
    draft = _draft(reader, version) if reader.skip(_DRAFT) else None
    _require(sections and not reader.left, "it has no section, or an unknown appendix")
    return SlotFile(version, is_packed, tokens, sections, checkpoints, draft)


def _unpack_tokens(reader: _Reader) -> Tokens:
    ids, media = np.array(reader.words(reader.number())), []
    for start, limit in pairwise([*reader.words(reader.number()).tolist(), len(ids)]):
        length = int(np.argmax(np.append(ids[start:limit], 0) != IMAGE_TOKEN))
        _require(start >= 0 and length and (description := reader.take(reader.number()).tobytes()), "of an image")
        media.append(Media(start, length, description))
    return Tokens(ids, media)


def _blob(reader: _Reader, version: int) -> tuple[bytes, list[Section]]:
    blob = _Reader(reader.take(reader.number(8)))
    return blob.take(min(blob.left, _BLOB_HEAD_BYTES)).tobytes(), _sections(blob, version)


def _draft(reader: _Reader, version: int) -> Draft | None:
    """A draft changes no answer, so one that is not understood is left out."""
    blob, drafter = reader.take(8 + int.from_bytes(reader.peek(8), "little")), reader.take(reader.number(8))
    with suppress(UnknownLayout):
        return Draft(*_blob(_Reader(blob), version), drafter)
    return None


def _sections(reader: _Reader, version: int, most: int = _MOST_SECTIONS) -> list[Section]:
    if reader.peek(8) in (b"", _CHECKPOINTS, _DRAFT):
        return []
    start, choices = reader.at, product(_CELL_WORDS[version], (True, False))
    readings: list[Callable[[_Reader], Section]] = [_recurrent]
    readings += [partial(_attention, _HEAD_WORDS[version], *choice) for choice in choices]
    for reading in readings if most else ():
        reader.at = start
        with suppress(UnknownLayout):
            return [reading(reader), *_sections(reader, version, most - 1)]
    raise UnknownLayout(f"no known section begins at byte {start}")


def _attention(head_words: int, cell_words: int, has_values: bool, reader: _Reader) -> Section:
    """Each slot has a stream, unless they share one. Only the saved slot's has cells."""
    _require(1 <= (streams := reader.number()) <= _MOST_STREAMS, "streams")
    later = streams - 1
    while not (count := reader.number()):
        _require((later := later - 1) >= 0, "no cells")
    cells = reader.words(count * cell_words).reshape(count, cell_words)
    is_transposed, layers = (head := reader.words(head_words))[:2].tolist()
    _require(is_transposed in (0, 1) and 0 < layers <= _MOST_LAYERS, "head")
    _require((cells[:, 1] == 1).all() and (cells[:, -1] == cells[0, -1]).all(), "cells")
    tensors = [_tensor(reader, count, False) for _ in range(layers)]
    tensors += [_tensor(reader, count, bool(is_transposed)) for _ in range(layers * has_values)]
    _require(reader.skip(bytes(4 * later)), "cells in two streams")
    return Section(streams, cells, head.tobytes(), tensors)


def _tensor(reader: _Reader, count: int, is_transposed: bool) -> Tensor:
    header, kind = reader.peek(12), reader.number()
    item_bytes, width = (reader.number(), reader.number()) if is_transposed else (1, reader.number(8))
    _require(kind < _MOST_TYPES and item_bytes in (1, 2, 4) and width, "tensor")
    data = reader.take(count * width * item_bytes).view(f"<u{item_bytes}")
    return Tensor(header, data.reshape(width, count).T if is_transposed else data.reshape(count, width))


def _recurrent(reader: _Reader) -> Section:
    """Its tensors are not counted. Each is float32, type 0, except that qwen4exp's PLE history has no type."""
    count, cells, head = reader.number(), reader.words(2).reshape(1, 2), reader.words(2)
    _require((count, cells[0, 1], head[0]) == (1, 0, 0), "not recurrent")
    tensors = []
    while len(header := reader.peek(12)) == 12:
        first, second = struct.unpack_from("<II", header)
        if first == 0:
            tensors.append(_tensor(reader, 1, False))
        elif first > _MOST_STREAMS and second == 0:  # What else can follow has a count of streams, or a version.
            tensors.append(Tensor(header[:8], reader.take(reader.number(8)).reshape(1, -1)))
        else:
            break
    _require(tensors, "no tensors")
    return Section(0, cells, head.tobytes(), tensors)
