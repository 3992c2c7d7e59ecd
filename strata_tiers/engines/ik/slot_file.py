"""Reads and lays out ik_llama.cpp's slot files. docs/serve-internals.md draws them.

A save is three files: the slot's own, its tokens again as JSON, and the checkpoints of a model that has a state.
"""

from __future__ import annotations

import json
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ..servers import mapping
from ..servers.file_bytes import Array, ByteReader, FilePiece, NamedArrays, require
from ..servers.scratch import with_suffix
from ..servers.tokens import Tokens

TOKENS_SUFFIX = ".tokens.json"
CHECKPOINTS_SUFFIX = ".checkpoints"

_MAGIC = b"qsgg"
_VERSIONS = (3, 4)
_TOKENS_FILE_MAGIC = 0x6C6D7376
_V_AS_ROWS, _V_TRANSPOSED, _NO_V = 0, 1, 2
_MOST_LAYERS = 1024


@dataclass(frozen=True)
class Tensor:
    """The bytes that describe a tensor, and the array that follows them. Between tensors there may be bytes alone."""

    header: bytes
    name: str = ""  # Its name in the layout. It is empty if no array follows.
    array: Array | None = None  # A row for each cell, or a state's bytes. A transposed tensor's rows are strided.
    is_state: bool = False

    def size(self, cells: int) -> int:
        if self.array is None:
            return 0
        return self.array.nbytes if self.is_state else cells * self.array.shape[1] * self.array.itemsize


@dataclass(frozen=True)
class Body:
    """A slot's cells and tensors. A checkpoint is one too, with no rows."""

    positions: Array
    tensors: Sequence[Tensor]

    @property
    def shape(self) -> list[bytes]:
        return [tensor.header for tensor in self.tensors]

    @property
    def rows(self) -> NamedArrays:
        return {each.name: each.array for each in self.tensors if each.array is not None and not each.is_state}

    @property
    def state(self) -> NamedArrays:
        return {each.name: each.array for each in self.tensors if each.array is not None and each.is_state}

    @property
    def cells_in_order(self) -> int:
        """How many of the first cells are those of the first tokens. The engine can leave a token without one."""
        misplaced = np.flatnonzero(self.positions != np.arange(len(self.positions)))
        return int(misplaced[0]) if len(misplaced) else len(self.positions)

    def without_data(self) -> Body:
        """Its shapes alone, which do not keep the file in memory."""
        tensors = []
        for tensor in self.tensors:
            if tensor.array is None:
                tensors.append(tensor)
            else:
                tensors.append(
                    replace(tensor, array=np.broadcast_to(np.zeros(1, tensor.array.dtype), tensor.array.shape))
                )
        return Body(self.positions.copy(), tensors)

    def blank(self, cells: int) -> Iterator[FilePiece]:
        """The pieces of a body of this shape for so many tokens, with gaps for its arrays."""
        positions = np.zeros((cells, 2), "<i4")
        positions[:, 0] = np.arange(cells)
        yield struct.pack("<I", cells) + positions.tobytes()
        for tensor in self.tensors:
            yield tensor.header
            yield tensor.size(cells)


@dataclass(frozen=True)
class SlotFile:
    version: int
    tokens: Tokens  # Only those that have their rows. The engine also lists the last that it sampled, which has none.
    body: Body
    checkpoints: Sequence[Body]

    @property
    def checkpoint_tokens(self) -> list[int]:
        return [len(checkpoint.positions) for checkpoint in self.checkpoints]


def head_of(version: int, tokens: Tokens) -> bytes:
    return _MAGIC + struct.pack("<II", version, len(tokens)) + tokens.ids.astype("<i4").tobytes()


def head_of_one_checkpoint(version: int, tokens: int, body_bytes: int) -> bytes:
    last_position = tokens - 1  # It is given four times: as the first and the last, in the slot and in the prompt.
    return _MAGIC + struct.pack("<IQ4iQ", version, 1, *[last_position] * 4, body_bytes)


@dataclass(frozen=True)
class Listed:
    """The tokens that a file lists. They can be read even from a file that cannot be parsed."""

    tokens: Tokens
    may_have_phantom: bool  # Whether the last may be one that the engine has sampled and not read.


def listed_in(path: Path) -> Listed:
    reader = ByteReader(mapping.mapped(path))
    reader.take(len(_MAGIC) + 4)
    tokens = Tokens.of(reader.words(reader.number()))
    cells = reader.number()
    return Listed(tokens, may_have_phantom=cells != len(tokens))


def write_tokens_file(path: Path, tokens: Tokens) -> None:
    """Without it, a restore leaves the slot with a list of tokens as long as its context."""
    listed = {"has_mtmd": False, "map_idx_to_media": [], "tokens": tokens.ids.tolist()}
    text = json.dumps(listed | {"magic": _TOKENS_FILE_MAGIC, "version": 1}).encode()
    mapping.create(with_suffix(path, TOKENS_SUFFIX), [text])


def read(path: Path) -> SlotFile:
    checkpoints = with_suffix(path, CHECKPOINTS_SUFFIX)
    return parse(mapping.mapped(path), mapping.mapped(checkpoints) if checkpoints.exists() else None)


def parse(data: Array, checkpoints: Array | None = None) -> SlotFile:
    reader = ByteReader(data)
    version = _version(reader)
    ids = reader.words(reader.number())
    body = parse_body(reader, version)
    require(body.rows, "it has no rows")
    tokens = Tokens.of(ids[: body.cells_in_order])
    return SlotFile(version, tokens, body, [] if checkpoints is None else parse_checkpoints(checkpoints))


def parse_checkpoints(data: Array) -> list[Body]:
    reader = ByteReader(data)
    version = _version(reader)
    bodies = []
    for _ in range(reader.number(8)):
        reader.words(4)  # Its first and last positions, which its cells have too.
        bodies.append(parse_body(ByteReader(reader.take(reader.number(8))), version))
    return bodies


def _version(reader: ByteReader) -> int:
    require(reader.skip(_MAGIC), "it is not ik_llama.cpp's kind of file")
    version = reader.number()
    require(version in _VERSIONS, f"its version is {version}")
    return version


def parse_body(reader: ByteReader, version: int) -> Body:
    cells = reader.number()
    positions = reader.words(2 * cells).reshape(cells, 2)[:, 0]
    tensors = [Tensor(reader.peek(8))]
    v_mode, layers = reader.number(), reader.number()
    require(v_mode in (_V_AS_ROWS, _V_TRANSPOSED, _NO_V) and layers <= _MOST_LAYERS, "its layers are not as expected")
    tensors += [_rows(reader, f"k.{layer}", cells) for layer in range(layers)]
    if v_mode != _NO_V:
        read_v = _columns if v_mode == _V_TRANSPOSED else _rows
        tensors += [read_v(reader, f"v.{layer}", cells) for layer in range(layers)]
    tensors.append(Tensor(reader.peek(4)))
    if reader.number():
        tensors += [_state(reader, f"state.{layer}") for layer in range(layers)]
    if version >= 4:
        tensors.append(Tensor(reader.peek(4)))
        require(reader.number() == 0, "it has an indexer")
    require(not reader.left, "something unknown follows its tensors")
    return Body(positions, tensors)


def _rows(reader: ByteReader, name: str, cells: int) -> Tensor:
    """A layer that has no such tensor has a row of 0 bytes."""
    header = reader.take(12).tobytes()
    _type, row_bytes = struct.unpack("<iQ", header)
    if not row_bytes:
        return Tensor(header)
    require(row_bytes < 1 << 32, "a row is too large")
    return Tensor(header, name, reader.take(cells * row_bytes).reshape(cells, row_bytes))


def _columns(reader: ByteReader, name: str, cells: int) -> Tensor:
    header = reader.take(12).tobytes()
    _type, item_bytes, width = struct.unpack("<iII", header)
    if not width:
        return Tensor(header)
    require(item_bytes in (1, 2, 4), "a transposed tensor has items of an unknown size")
    return Tensor(header, name, reader.take(cells * width * item_bytes).view(f"<u{item_bytes}").reshape(width, cells).T)


def _state(reader: ByteReader, name: str) -> Tensor:
    header = reader.take(16).tobytes()
    _type, row_bytes, rows = struct.unpack("<iQI", header)
    size = rows * row_bytes
    return Tensor(header, name, reader.take(size), is_state=True) if size else Tensor(header)
