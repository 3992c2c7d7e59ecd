"""Takes ik_llama.cpp's slot files apart into the rows and the state of a `Layout`, and puts them together again."""

from __future__ import annotations

import hashlib
from pathlib import Path

import numpy as np

from ...layout import Layout, Part
from ..servers import mapping
from ..servers.file_bytes import Array, NamedArrays, require, size_of
from ..servers.row_codec import Fill, RowCodec, SlotSnapshot
from ..servers.scratch import with_suffix
from ..servers.tokens import Tokens
from . import slot_file
from .slot_file import Body, SlotFile


class IkCodec(RowCodec[SlotFile]):
    def __init__(self, probe: SlotFile) -> None:
        """`probe` shows the engine's shapes."""
        self.digest = _digest(probe.body)
        self._version = probe.version
        self._like = probe.body.without_data()
        self._like_checkpoint = probe.checkpoints[0].without_data() if probe.checkpoints else None
        self.has_state = bool(probe.body.state)
        self.layout = Layout(
            {name: Part(array.shape[1:], array.dtype) for name, array in probe.body.rows.items()},
            {name: Part(array.shape, array.dtype) for name, array in probe.body.state.items()},
        )

    def read(self, path: Path) -> SlotFile:
        return slot_file.read(path)

    def snapshot(self, file: SlotFile, limit: int) -> SlotSnapshot | None:
        require(file.body.shape == self._like.shape, "its tensors differ from those of the first file")
        length = min(limit, len(file.tokens))
        state: NamedArrays = {}
        if self.has_state:
            # A state is valid only if it has seen each token once, up to its end.
            bodies = [body for body in (*file.checkpoints, file.body) if body.cells_in_order == len(body.positions)]
            earlier = [body for body in bodies if len(body.positions) <= length and self._has_whole_state(body)]
            if not earlier:
                return None
            latest = max(earlier, key=lambda body: len(body.positions))
            length, state = len(latest.positions), latest.state
        if not length:
            return None
        rows = {name: array[:length] for name, array in file.body.rows.items()}
        return SlotSnapshot(file.tokens.cut(0, length), rows, state)

    def _has_whole_state(self, body: Body) -> bool:
        return {name: array.shape for name, array in body.state.items()} == {
            name: part.shape for name, part in self.layout.per_state.items()
        }

    def rebuild(self, path: Path, tokens: Tokens, with_draft: bool, fill: Fill) -> Array:
        data = mapping.create(path, [slot_file.head_of(self._version, tokens), *self._like.blank(len(tokens))])
        body = slot_file.parse(data).body
        fill(body.rows, body.state)
        if self._like_checkpoint:
            self._write_checkpoint(path, self._like_checkpoint, len(tokens), body.state)
        return data

    def _write_checkpoint(self, path: Path, like: Body, tokens: int, state: NamedArrays) -> None:
        """The restored state is given as a checkpoint too. Otherwise a retry of the next request would start from 0."""
        pieces = list(like.blank(tokens))
        head = slot_file.head_of_one_checkpoint(self._version, tokens, size_of(pieces))
        data = mapping.create(with_suffix(path, slot_file.CHECKPOINTS_SUFFIX), [head, *pieces])
        (checkpoint,) = slot_file.parse_checkpoints(data)
        for name, array in checkpoint.state.items():
            array[:] = state[name]

    def check(self, probe: SlotFile, original: Array, path: Path) -> None:
        """Takes the probe's file apart, puts it together at `path`, and compares all that follows their tokens."""
        snapshot = self.snapshot(probe, len(probe.tokens))
        require(snapshot and len(snapshot.tokens) == len(probe.body.positions), "its cells are not one for each token")
        assert snapshot
        rebuilt = self.rebuild(path, snapshot.tokens, False, snapshot.copy_into)
        body_bytes = len(rebuilt) - len(slot_file.head_of(self._version, snapshot.tokens))
        require(mapping.are_equal(rebuilt[-body_bytes:], original[-body_bytes:]), "it was not rebuilt byte for byte")


def _digest(body: Body) -> str:
    digest = hashlib.sha256(repr(body.shape).encode())
    for array in (body.rows | body.state).values():
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()
