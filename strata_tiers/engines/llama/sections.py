"""The sections of a slot file. Each is one of the engine's caches. docs/serve-internals.md draws them.

Arrays are views of the file's own bytes. A file does not say which sections it has, so the parser takes the one
reading that ends exactly where they must.
"""

from __future__ import annotations

import enum
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import numpy as np

from ..servers.file_bytes import Array, ByteReader, FilePiece, UnknownLayout, require

# A reading that finds more than these is taken to be the wrong one.
_MOST_STREAMS = 256
_MOST_LAYERS = 1024
_MOST_TYPES = 256
_MOST_SECTIONS = 4
# By the file's version. A cell is a position, a count of 1 and a slot. M-RoPE adds x and y, and version 4 the token.
_CELL_WORDS = {2: (3, 5), 4: (3, 6)}
_HEAD_WORDS = {2: 2, 4: 4}
_TENSOR_HEADER_BYTES = 12
_DEEPSEEK_4 = b"DSV4\1\0\0\0"
_DEEPSEEK_4_CACHES = 3


class SectionKind(enum.Enum):
    ATTENTION = "a cell and a row for each token, or for each token of a sliding window"
    RECURRENT = "one cell, and the state after it"
    COMPRESSED = "DeepSeek V4's row for every few tokens, with no cells"
    COMPRESSOR = "DeepSeek V4's state of the tokens that are not compressed yet, with no cells"


@dataclass(frozen=True)
class Tensor:
    header: bytes
    rows: Array  # Those of a transposed tensor are strided.

    @property
    def row_bytes(self) -> int:
        return int(self.rows.shape[1] * self.rows.itemsize)


@dataclass(frozen=True)
class Section:
    kind: SectionKind
    head: bytes
    tensors: Sequence[Tensor]
    cells: Array | None = None
    streams: int = 0  # Of an attention section: one for each slot, or one that they all share.
    tokens_a_row: int = 1
    marker: bytes = b""  # What stands before the first section of a DeepSeek V4.

    @property
    def positions(self) -> Array:
        assert self.cells is not None
        return self.cells[:, 0]

    @property
    def arrays(self) -> list[Array]:
        """All that differs between conversations. A cell's slot is left out: the engine ignores it on reading."""
        cells = [] if self.cells is None else [self.cells[:, :-1]]
        return [*cells, *(tensor.rows for tensor in self.tensors if tensor.row_bytes)]

    @property
    def shape(self) -> tuple[object, ...]:
        cell_words = 0 if self.cells is None else self.cells.shape[1]
        return cell_words, self.head, *(tensor.header for tensor in self.tensors)

    def without_data(self) -> Section:
        """Its shapes alone, which do not keep the file in memory."""
        tensors = [Tensor(tensor.header, tensor.rows[:0].copy()) for tensor in self.tensors]
        return replace(self, cells=None if self.cells is None else self.cells[:0].copy(), tensors=tensors)

    def blank(self, count: int) -> Iterator[FilePiece]:
        """The pieces of a section of this shape with `count` rows, and gaps for them."""
        yield self.marker
        if self.kind is SectionKind.COMPRESSED:
            yield self.head[:4] + struct.pack("<I", count) + self.head[4:]
            for tensor in self.tensors:
                yield tensor.header + struct.pack("<QQ", count, tensor.row_bytes)
                yield count * tensor.row_bytes
            return
        if self.kind is SectionKind.ATTENTION:
            yield struct.pack("<I", self.streams)
        if self.cells is not None:
            cells = np.zeros((count, self.cells.shape[1]), "<i4")
            cells[:, 1:-1] = 1
            yield struct.pack("<I", count) + cells.tobytes()
        yield self.head
        for tensor in self.tensors:
            yield tensor.header
            yield count * tensor.row_bytes
        yield bytes(4 * max(0, self.streams - 1))  # The other slots' streams have no cells.


def read_sections(reader: ByteReader, version: int, is_at_end: Callable[[ByteReader], bool]) -> list[Section]:
    if reader.peek(len(_DEEPSEEK_4)) == _DEEPSEEK_4:
        return _deepseek_4(reader, version, is_at_end)

    def nothing_more(reader: ByteReader) -> list[Section]:
        require(is_at_end(reader), "more follows")
        return []

    return _sections(reader, version, nothing_more)


def _sections(
    reader: ByteReader, version: int, ending: Callable[[ByteReader], list[Section]], most: int = _MOST_SECTIONS
) -> list[Section]:
    """Try each reading of the next section, until one lets all that follows be read too, up to the `ending`."""
    start = reader.at
    with suppress(UnknownLayout):
        return ending(reader)
    if most > 0:
        for reading in _readings(version):
            reader.at = start
            with suppress(UnknownLayout):
                return [reading(reader), *_sections(reader, version, ending, most - 1)]
    raise UnknownLayout(f"no known section begins at byte {start}")


def _readings(version: int) -> list[Callable[[ByteReader], Section]]:
    """Every way in which a section of this version may be laid out."""
    readings: list[Callable[[ByteReader], Section]] = [_recurrent]
    for cell_words, has_values in product(_CELL_WORDS[version], (True, False)):
        readings.append(partial(_attention, _HEAD_WORDS[version], cell_words, has_values))
    return readings


def _attention(head_words: int, cell_words: int, has_values: bool, reader: ByteReader) -> Section:
    """Only the saved slot's stream has cells. It has no layers where all of a model's attention is in a window."""
    streams = reader.number()
    require(1 <= streams <= _MOST_STREAMS, "streams")
    later_streams = streams - 1
    count = reader.number()
    while count == 0:  # Another slot's stream.
        require(later_streams, "no cells")
        later_streams -= 1
        count = reader.number()
    cells = reader.words(count * cell_words).reshape(count, cell_words)
    head = reader.words(head_words)
    is_transposed, layers = head[:2].tolist()
    require(is_transposed in (0, 1) and 0 <= layers <= _MOST_LAYERS, "head")
    require((cells[:, 1] == 1).all() and (cells[:, -1] == cells[0, -1]).all(), "cells")
    tensors = [_tensor(reader, count, is_transposed=False) for _ in range(layers)]
    if has_values:
        tensors += [_tensor(reader, count, bool(is_transposed)) for _ in range(layers)]
    require(all(tensor.row_bytes for tensor in tensors), "an empty tensor")
    require(reader.skip(bytes(4 * later_streams)), "cells in two streams")
    return Section(SectionKind.ATTENTION, head.tobytes(), tensors, cells, streams)


def _tensor(reader: ByteReader, count: int, is_transposed: bool) -> Tensor:
    header = reader.peek(_TENSOR_HEADER_BYTES)
    ggml_type = reader.number()
    if is_transposed:
        item_bytes = reader.number()
        width = reader.number()
    else:
        item_bytes = 1
        width = reader.number(8)
    require(ggml_type < _MOST_TYPES and item_bytes in (1, 2, 4), "tensor")
    data = reader.take(count * width * item_bytes).view(f"<u{item_bytes}")
    return Tensor(header, data.reshape(width, count).T if is_transposed else data.reshape(count, width))


def _recurrent(reader: ByteReader) -> Section:
    """Its tensors are not counted. Each is float32, type 0, except that qwen4exp's PLE history has no type.

    A tensor may be empty, as half of LFM2's are. An MTP head that has no recurrent layer writes none at all.
    """
    count = reader.number()
    cells = reader.words(2).reshape(1, 2)
    head = reader.words(2)
    require(count == 1 and cells[0, 1] == 0 and head[0] == 0, "not recurrent")
    tensors = []
    while reader.left >= _TENSOR_HEADER_BYTES:
        header = reader.peek(_TENSOR_HEADER_BYTES)
        first, second = struct.unpack_from("<II", header)
        if first == 0:
            tensors.append(_tensor(reader, 1, is_transposed=False))
        elif first > _MOST_STREAMS and second == 0:  # What else can follow has a count of streams, or a version.
            tensors.append(Tensor(header[:8], reader.take(reader.number(8)).reshape(1, -1)))
        else:
            break
    return Section(SectionKind.RECURRENT, head.tobytes(), tensors, cells)


def _deepseek_4(reader: ByteReader, version: int, is_at_end: Callable[[ByteReader], bool]) -> list[Section]:
    """After its attention sections come three compressed caches, except in a checkpoint, and their three states."""
    marker = reader.take(len(_DEEPSEEK_4) + 4).tobytes()
    is_checkpoint = any(marker[len(_DEEPSEEK_4) :])

    def ending(reader: ByteReader) -> list[Section]:
        caches = [] if is_checkpoint else [_compressed(reader) for _ in range(_DEEPSEEK_4_CACHES)]
        states = [_compressor(reader) for _ in range(_DEEPSEEK_4_CACHES)]
        require(is_at_end(reader), "more follows")
        # A state's head begins with a version, and the number of tokens that make one row of its cache.
        rates = [struct.unpack_from("<II", state.head)[1] for state in states]
        require(all(rates), "a ratio of 0")
        caches = [replace(cache, tokens_a_row=rate) for cache, rate in zip(caches, rates, strict=False)]
        return caches + states

    first, *others = _sections(reader, version, ending)
    return [replace(first, marker=marker), *others]


def _compressed(reader: ByteReader) -> Section:
    version, count, streams, layers = (reader.number() for _ in range(4))
    require((version, streams) == (2, 1) and layers <= _MOST_LAYERS, "not compressed")
    tensors = []
    for _ in range(layers):
        header = reader.take(16).tobytes()  # The layer, the type and the width.
        require(reader.number(8) == count, "rows")
        row_bytes = reader.number(8)
        require(0 < row_bytes < 1 << 32, "row bytes")
        tensors.append(Tensor(header, reader.take(count * row_bytes).reshape(count, row_bytes)))
    return Section(SectionKind.COMPRESSED, struct.pack("<III", version, streams, layers), tensors)


def _compressor(reader: ByteReader) -> Section:
    head = reader.words(6)
    version, *_, streams, layers = head.tolist()
    require((version, streams) == (1, 1) and 0 <= layers <= _MOST_LAYERS, "not a compressor")
    tensors = []
    for _ in range(layers):
        for header_bytes in (32, 28):  # Of its two tensors, the first has the layer's number before it.
            header = reader.take(header_bytes).tobytes()
            rows, row_bytes = struct.unpack("<QQ", header[-16:])
            tensors.append(Tensor(header, reader.take(rows * row_bytes).reshape(1, rows * row_bytes)))
    return Section(SectionKind.COMPRESSOR, head.tobytes(), tensors)
