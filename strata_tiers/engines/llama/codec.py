"""Which of a slot file's sections are rows and which a state, as a `Layout`."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...layout import Layout, Part
from . import mapping
from .slot_file import Array, Checkpoint, Draft, Section, SlotFile, UnknownLayout, parse, size_of
from .tokens import Tokens

Arrays = dict[str, Array]

_SORT_BYTES = 16 << 20


class Snapshot(NamedTuple):
    """A slot after some of its tokens."""

    tokens: Tokens
    kv: Arrays
    state: Arrays


class _Role(NamedTuple):
    name: str
    like: Section
    state_cells: int  # 0 for a section that has a row for every token.

    def named(self, arrays: Sequence[Array]) -> Arrays:
        return {f"{self.name}.{index}": array for index, array in enumerate(arrays)}

    def cells(self, tokens: int) -> int:
        return min(tokens, self.state_cells or tokens)


def _roles(prefix: str, sections: Sequence[Section], window: int) -> list[_Role]:
    """A sliding window follows the full attention section directly. An indexer follows the recurrent one."""
    has_window = window and len(sections) > 1 and sections[0].streams and sections[1].streams
    return [
        _Role(f"{prefix}{index}", section, window if has_window and index == 1 else int(not section.streams))
        for index, section in enumerate(sections)
    ]


def _digest(sections: Sequence[Section]) -> str:
    digest = hashlib.sha256(repr([section.shape for section in sections]).encode())
    for section in sections:
        for array in section.arrays:
            digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def _sort(section: Section) -> None:
    """Cells come in the order of the engine's memory. Put them in that of the tokens, in place."""
    cells = section.cells
    # Under M-RoPE an image's cells share a position, and go by y and x.
    order = np.lexsort(cells[:, [2, 3, 0] if cells.shape[1] > 3 else [0]].T)
    if len(moved := np.flatnonzero(order != np.arange(len(order)))):
        for array in section.arrays:
            step = max(1, _SORT_BYTES // (len(moved) * array.itemsize))
            for column in range(0, array.shape[1], step):
                array[moved, column : column + step] = array[order[moved], column : column + step]


def _padded(array: Array, rows: int) -> Array:
    return array if len(array) == rows else np.pad(array, [(0, rows - len(array)), (0, 0)])


class Codec:
    def __init__(self, probe: SlotFile, window: int) -> None:
        """`probe` shows the engine's shapes. `window` is the model's sliding window in tokens, or 0."""
        self._like = like = probe.without_data()
        self._target = _roles("", like.sections, window)
        self.has_state = any(role.state_cells for role in self._target)
        has_window = any(role.state_cells and role.like.streams for role in self._target)
        # Version 4 makes no use of a restored window that is not full.
        self.least_tokens = window if has_window and probe.version >= 4 else 1
        for section in (*probe.sections, *(probe.draft.sections if probe.draft else ())):
            _sort(section)
        self.digest = _digest(probe.sections)
        # Optional parts are no part of a key. So with another draft model, only the draft's rows miss.
        prefix = f"draft {_digest(probe.draft.sections if probe.draft else ())[:16]} "
        draft = _roles(prefix, like.draft.sections, 0) if like.draft else None
        # A state would cost a model that has none all of its shorter prefixes.
        is_usable = self.has_state or not any(role.state_cells for role in draft or ())
        self._draft = draft if is_usable else None
        self._drafter_bytes = len(probe.draft.drafter) if probe.draft and self.has_state else 0
        self.layout = Layout(dict(self._parts(state=False)) or {"nothing": ((1,), "uint8")}, dict(self._parts(True)))

    def _parts(self, state: bool) -> Iterator[tuple[str, Part]]:
        for role in (*self._target, *(self._draft or ())):
            for name, array in role.named(role.like.arrays).items() if bool(role.state_cells) == state else ():
                shape = (role.state_cells, array.shape[1]) if state else array.shape[1:]
                yield name, Part(shape, array.dtype, optional=not state and role.name.startswith("draft"))
        if state and self._drafter_bytes:
            yield "drafter", Part((self._drafter_bytes,), "uint8")

    def file_bytes(self, tokens: int, checkpoints: int) -> int:
        rows, state = self.layout.per_token.values(), self.layout.per_state.values()
        return tokens * sum(part.row_bytes + 4 for part in rows) + (1 + checkpoints) * sum(p.row_bytes for p in state)

    # From a file.

    def snapshot(self, file: SlotFile, limit: int) -> Snapshot | None:
        """The longest that the file has of at most `limit` tokens."""
        if [section.shape for section in file.sections] != [role.like.shape for role in self._target]:
            raise UnknownLayout("its sections differ from those of the first file")
        states = [section for role, section in zip(self._target, file.sections, strict=True) if role.state_cells]
        draft = file.draft and file.draft._replace(sections=[each for each in file.draft.sections if not each.streams])
        end = Checkpoint(len(file.tokens) if self.has_state else min(limit, len(file.tokens)), states, draft)
        points = [point for point in (*file.checkpoints, end) if 0 < point.tokens <= min(limit, len(file.tokens))]
        snapshots = (self._at(file, point) for point in sorted(points, key=lambda point: -point.tokens))
        return next(filter(None, snapshots), None)

    def _at(self, file: SlotFile, point: Checkpoint) -> Snapshot | None:
        tokens = file.tokens.cut(0, point.tokens)
        if (target := self._arrays(self._target, file.sections, point.sections, tokens)) is None:
            return None
        snapshot = Snapshot(tokens, *target)
        if self._draft is not None and file.draft and point.draft:
            kv, state = self._arrays(self._draft, file.draft.sections, point.draft.sections, tokens, True) or ({}, {})
            snapshot.kv.update(kv)
            snapshot.state.update(state)
            if self._drafter_bytes and len(point.draft.drafter) == self._drafter_bytes:
                snapshot.state["drafter"] = point.draft.drafter
        return self._completed(snapshot)

    def _completed(self, snapshot: Snapshot) -> Snapshot:
        """Add zeros for a draft state that is not there, and for the rows of a model that has none."""
        for name in self.layout.per_state.keys() - snapshot.state.keys():
            snapshot.state[name] = np.zeros(self.layout.per_state[name].shape, self.layout.per_state[name].dtype)
        if "nothing" in self.layout.per_token:
            snapshot.kv["nothing"] = np.zeros((len(snapshot.tokens), 1), np.uint8)
        return snapshot

    def _arrays(
        self, roles: Sequence[_Role], whole: Sequence[Section], states: Sequence[Section], tokens: Tokens,
        is_draft: bool = False,
    ) -> tuple[Arrays, Arrays] | None:  # fmt: skip
        """Rows from the `whole` file, and the `states`. Returns None unless they all end at the last token."""
        pairs = [(role, section) for role, section in zip(roles, whole, strict=False) if not role.state_cells]
        pairs += zip((role for role in roles if role.state_cells), states, strict=False)
        if len(pairs) != len(roles) or any(role.like.shape != section.shape for role, section in pairs):
            return None
        kv, state, ends = Arrays(), Arrays(), set()
        for role, section in pairs:
            _sort(section)
            count = role.cells(len(tokens))
            if not is_draft:
                self._check_role(role, section)
            if len(section.cells) < count:
                return None
            chosen = slice(-count, None) if role.state_cells else slice(count)
            if not tokens.media and (section.positions[chosen] != np.arange(len(tokens) - count, len(tokens))).any():
                return None
            ends.add(int(section.positions[chosen][-1]))
            arrays = [_padded(array[chosen], role.state_cells or count) for array in section.arrays]
            (state if role.state_cells else kv).update(role.named(arrays))
        return (kv, state) if len(ends) <= 1 else None

    def _check_role(self, role: _Role, section: Section) -> None:
        if not role.state_cells and section.positions[0] != 0:
            raise UnknownLayout("it has a sliding window of unknown size")
        if role.state_cells and self._like.version >= 4 and len(section.cells) > role.state_cells:
            raise UnknownLayout("its sliding window is larger than the model says")  # Version 2 saves spare cells too.

    # To a file.

    def rebuild(self, path: Path, tokens: Tokens, with_draft: bool, fill: Callable[[Arrays, Arrays], None]) -> Array:
        """Write the file of some tokens. `fill` is given its rows and state, mostly as views of it."""
        draft = self._draft if with_draft else None
        counts = [role.cells(len(tokens)) for role in self._target]
        draft_counts = None if draft is None else [role.cells(len(tokens)) for role in draft]
        data = mapping.create(path, list(self._like.blank(tokens, counts, draft_counts)))
        file, snapshot, short = parse(data), Snapshot(tokens, {}, {}), Arrays()
        own: Draft | None = file.draft
        for role, section in zip(
            [*self._target, *(draft or ())], [*file.sections, *(own.sections if own else ())], strict=True
        ):
            arrays = role.named(section.arrays)
            if len(section.cells) < role.state_cells:  # A window that is not full yet.
                short |= arrays
            else:
                (snapshot.state if role.state_cells else snapshot.kv).update(arrays)
        if own and self._drafter_bytes:
            snapshot.state["drafter"] = own.drafter
        fill(*self._completed(snapshot)[1:])
        for name, array in short.items():
            array[:] = snapshot.state[name][: len(array)]
        return data

    def check(self, probe: SlotFile, original: Array, path: Path) -> None:
        """Take the probe's file apart, put it together at `path`, and compare."""
        if not (snapshot := self.snapshot(probe, len(probe.tokens))):
            raise UnknownLayout("its cells are not one for each token")

        def copy(kv: Arrays, state: Arrays) -> None:
            for name, array in (kv | state).items():
                array[:] = (snapshot.kv | snapshot.state)[name]

        rebuilt = self.rebuild(path, snapshot.tokens, False, copy)
        counts = [len(section.cells) for section in probe.sections]
        if not np.array_equal(rebuilt, original[: size_of(list(probe.blank(probe.tokens, counts, None)))]):
            raise UnknownLayout("it was not rebuilt byte for byte")
