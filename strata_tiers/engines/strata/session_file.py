"""Reads Strata's session file, version 1, and divides its bytes into rows, a state and a frame.

docs/serve-internals.md draws the file. It ends with a hash of all its bytes, which Strata checks at a restore. We never
compute that hash or edit a file: the three kinds of bytes are put back exactly where they were. So if we misunderstand
the format, Strata refuses our file, and cannot answer wrongly from it.

- Rows are the bytes that later turns leave as they are: each layer's whole pages of K and V, and its indexer's rows.
- The state is what has one size in every file: the recurrent states, each array's last page, and the trailer.
- The frame is the little that is left: the header, the counts, and the ids of the tokens and the images.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path

import numpy as np

from ...layout import Layout, Part
from ..servers import mapping
from ..servers.file_bytes import Array, ByteReader, FilePiece, NamedArrays, UnknownLayout, require

_MAGIC = b"STRSESS\1"
_END_MARK = b"STRSEND\1"
_VERSION = 1
_FINGERPRINTS = slice(16, 32)  # In the header: one of the model, and one of the engine's settings and version.
_TOKENS_AT = 64 + 21 * 8  # After the header, the geometry, the range of layers and a flag.
_TRAILER = "trailer"
_TRAILER_BYTES = 16
_IMAGE_BYTES = 16
_STATE_ARRAYS = ("gdn", "ple", "tails", "spare key", "block position")
_PAGED_ARRAYS = ("k", "v", "k scales", "v scales")
_TOKENS_AN_INDEXER_ROW = 4
# The indexer ends with a spare row. The row before it is in the state too, if the last token has just completed it.
_INDEXER_ROWS_IN_STATE = 2


@dataclass(frozen=True)
class Span:
    """A stretch of the file that holds one part of the layout."""

    name: str
    start: int
    size: int
    part_bytes: int  # Of one row, or of the whole part of the state. A shorter span of the state is padded to this.
    tokens_a_row: int = 0  # It is 0 for a part of the state.

    @property
    def is_state(self) -> bool:
        return self.tokens_a_row == 0

    def of(self, data: Array) -> Array:
        """Its bytes in the file, as a view."""
        stretch = data[self.start : self.start + self.size]
        return stretch if self.is_state else stretch.reshape(-1, self.part_bytes)


@dataclass(frozen=True)
class Outline:
    """All that it takes to write one file again, given its rows and its state."""

    spans: Sequence[Span]  # In the file's order.
    frame: bytes  # The bytes around the spans, joined.
    trailer: bytes  # The state has it too, and so shows whether it is the state of this very file.

    @property
    def fingerprints(self) -> str:
        return self.frame[_FINGERPRINTS].hex()

    @property
    def size(self) -> int:
        return len(self.frame) + sum(span.size for span in self.spans)

    @property
    def tokens(self) -> Array:
        """The ids of all the conversation's tokens. The rows are those of all but the last."""
        count = int.from_bytes(self.frame[_TOKENS_AT : _TOKENS_AT + 8], "little")
        return np.frombuffer(self.frame, "<u4", count, offset=_TOKENS_AT + 8)

    @property
    def layout(self) -> Layout:
        per_token = {}
        per_state = {}
        for span in self.spans:
            if span.is_state:
                per_state[span.name] = Part((span.part_bytes,), "uint8")
            else:
                per_token[span.name] = Part((span.part_bytes,), "uint8", every=span.tokens_a_row)
        return Layout(per_token, per_state)

    def packed(self) -> bytes:
        """It is part of the on-disk format."""
        head = json.dumps({"spans": [astuple(span) for span in self.spans], "trailer": self.trailer.hex()})
        return zlib.compress(head.encode() + b"\n" + self.frame, level=1)

    @classmethod
    def unpacked(cls, packed: bytes) -> Outline:
        line, _, frame = zlib.decompress(packed).partition(b"\n")
        head = json.loads(line)
        return cls([Span(*span) for span in head["spans"]], frame, bytes.fromhex(head["trailer"]))

    def rows_of(self, data: Array) -> NamedArrays:
        return {span.name: span.of(data) for span in self.spans if not span.is_state}

    def state_of(self, data: Array) -> NamedArrays:
        """Views of the file, except for the short spans, which are padded copies."""
        state = {}
        for span in self.spans:
            if span.is_state:
                missing_bytes = span.part_bytes - span.size
                state[span.name] = np.pad(span.of(data), (0, missing_bytes)) if missing_bytes else span.of(data)
        return state

    def rebuild(self, path: Path, fill: Callable[[NamedArrays, NamedArrays], None]) -> bool:
        """Writes the file, whose rows and state `fill` fills. Returns False if it gave another file's state."""
        pieces: list[FilePiece] = []
        end_of_last_span = 0
        frame_bytes_used = 0
        for span in self.spans:
            frame_bytes = span.start - end_of_last_span
            pieces += [self.frame[frame_bytes_used : frame_bytes_used + frame_bytes], span.size]
            frame_bytes_used += frame_bytes
            end_of_last_span = span.start + span.size
        data = mapping.create(path, pieces)
        state = self.state_of(data)
        fill(self.rows_of(data), state)
        for span in self.spans:
            if span.is_state and span.size < span.part_bytes:
                span.of(data)[:] = state[span.name][: span.size]
        return state[_TRAILER].tobytes() == self.trailer


def check_rebuilding(outline: Outline, data: Array, path: Path) -> None:
    """Raises UnknownLayout unless the file's outline, rows and state make the same bytes again, at `path`."""
    source = outline.rows_of(data) | outline.state_of(data)

    def copy(rows: NamedArrays, state: NamedArrays) -> None:
        for name, array in (rows | state).items():
            array[:] = source[name]

    Outline.unpacked(outline.packed()).rebuild(path, copy)
    require(mapping.are_equal(mapping.mapped(path), data), "it was not rebuilt byte for byte")


def outline_of(data: Array) -> Outline:
    """Raises UnknownLayout for a file that is not as we know them."""
    reader = ByteReader(data)
    require(reader.skip(_MAGIC), "it is not Strata's kind of file")
    version = reader.number()
    require(version == _VERSION, f"its version is {version}")
    reader.take(_TOKENS_AT - reader.at)
    tokens = _skip_tokens(reader)
    require(tokens > 1, "it has no rows")
    live = _state_spans(reader, "live")
    spans = [*live, *_checkpoint_spans(reader, live)]
    for layer in range(reader.number(8)):
        spans += _layer_spans(reader, layer, tokens)
    require(any(not span.is_state for span in spans), "it has no layer")
    require(reader.left == _TRAILER_BYTES, "something unknown follows its layers")
    spans.append(Span(_TRAILER, reader.at, _TRAILER_BYTES, _TRAILER_BYTES))
    trailer = reader.take(_TRAILER_BYTES).tobytes()
    require(trailer.endswith(_END_MARK), "it has no end mark")
    return Outline(spans, _bytes_around(spans, data), trailer)


def _bytes_around(spans: Sequence[Span], data: Array) -> bytes:
    pieces = []
    end_of_last_span = 0
    for span in spans:
        pieces.append(data[end_of_last_span : span.start].tobytes())
        end_of_last_span = span.start + span.size
    return b"".join(pieces)


def _skip_tokens(reader: ByteReader) -> int:
    """In the file, a state begins with its prompt's token ids and images. Skips both, and returns the token count."""
    tokens = reader.number(8)
    reader.words(tokens)
    reader.take(_IMAGE_BYTES * reader.number(8))
    return tokens


def _state_spans(reader: ByteReader, prefix: str) -> list[Span]:
    spans = []
    for name in _STATE_ARRAYS:
        size = reader.number(8)
        if size:
            spans.append(Span(f"{prefix} {name}", reader.at, size, size))
        reader.take(size)
    reader.take(8)  # When it was last used.
    return spans


def _checkpoint_spans(reader: ByteReader, live: Sequence[Span]) -> list[Span]:
    """A file has the state from before the model's last reply too, unless the engine took none."""
    count = reader.number(8)
    if count > 1:
        raise UnknownLayout(f"it has {count} checkpoints")
    if count == 0:  # Empty spans give it the same layout as a file with a checkpoint.
        return [Span(span.name.replace("live", "checkpoint"), reader.at, 0, span.part_bytes) for span in live]
    _skip_tokens(reader)
    return _state_spans(reader, "checkpoint")


def _layer_spans(reader: ByteReader, layer: int, tokens: int) -> list[Span]:
    _format, cells, _heads, _head_dim, page_tokens, indexer_rows, _indexer_dim = (reader.number(8) for _ in range(7))
    require(page_tokens > 0, "its pages have no size")
    # The last token's page is not kept as a row even if it is full: the draft layer fills that cell a step later.
    whole_pages = (tokens - 1) // page_tokens
    require(cells == (whole_pages + 1) * page_tokens, f"layer {layer} has {cells} cells for {tokens} tokens")
    spans = []
    for name in _PAGED_ARRAYS:
        spans += _array_spans(reader, f"{layer} {name}", whole_pages + 1, whole_pages, page_tokens, rows_in_state=1)
    expected_rows = tokens // _TOKENS_AN_INDEXER_ROW + 1
    require(indexer_rows in (0, expected_rows), f"layer {layer} has {indexer_rows} indexer rows for {tokens} tokens")
    settled_rows = (tokens - 1) // _TOKENS_AN_INDEXER_ROW
    name = f"{layer} indexer"
    return spans + _array_spans(
        reader, name, expected_rows, settled_rows, _TOKENS_AN_INDEXER_ROW, rows_in_state=_INDEXER_ROWS_IN_STATE
    )


def _array_spans(
    reader: ByteReader, name: str, rows: int, settled_rows: int, tokens_a_row: int, *, rows_in_state: int
) -> list[Span]:
    """An array that is not empty has `rows`. Later turns leave the first `settled_rows` as they are."""
    size = reader.number(8)
    start = reader.at
    reader.take(size)
    if size == 0:
        return []
    require(size % rows == 0, f"its array {name!r} is not made of {rows} rows")
    row_bytes = size // rows
    settled_bytes = settled_rows * row_bytes
    return [
        Span(name, start, settled_bytes, row_bytes, tokens_a_row),
        Span(f"{name} end", start + settled_bytes, size - settled_bytes, rows_in_state * row_bytes),
    ]
