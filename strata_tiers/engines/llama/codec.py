"""Takes slot files apart into the rows and the state of a `Layout`, and puts them together again."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...layout import Layout, Part
from ..servers import mapping
from ..servers.file_bytes import Array, NamedArrays, UnknownLayout, size_of
from ..servers.row_codec import Fill, RowCodec, SlotSnapshot
from ..servers.tokens import Tokens
from .gguf import Window
from .roles import Role, roles_of
from .sections import Section, SectionKind
from .slot_file import Checkpoint, SlotFile, parse

_SORT_BYTES = 16 << 20  # The most that sorting copies at a time.
# A layout needs a part with a row for each token, so a purely recurrent model gets this one, of a zero byte.
_NOTHING = "nothing"
_DRAFTER = "drafter"


class UnexpectedWindow(UnknownLayout):
    """A section that had a row for every token has lost its first ones."""


def _add(snapshot: SlotSnapshot, role: Role, arrays: NamedArrays) -> None:
    (snapshot.state if role.is_state else snapshot.kv).update(arrays)


def has_gaps(sections: Sequence[Section]) -> bool:
    """Whether any section is DeepSeek V4's, or has no layers or an empty tensor.

    The first release could not read such sections. What it stored for those models is named accordingly.
    """
    for section in sections:
        if section.cells is None or not section.tensors or not all(tensor.row_bytes for tensor in section.tensors):
            return True
    return False


def _is_placeholder(section: Section) -> bool:
    """An MTP head's recurrent section, which has a position and no state."""
    return section.kind is SectionKind.RECURRENT and not section.tensors


def _digest(sections: Sequence[Section]) -> str:
    digest = hashlib.sha256(repr([section.shape for section in sections]).encode())
    for section in sections:
        for array in section.arrays:
            digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def _sort(section: Section) -> None:
    """Cells come in the order of the engine's memory. Put them in that of the tokens, in place."""
    cells = section.cells
    if cells is None:
        return
    # Under M-RoPE an image's cells share a position, and go by y and x. The last key is the one that counts most.
    has_x_and_y = cells.shape[1] > 3
    sort_keys = [2, 3, 0] if has_x_and_y else [0]
    order = np.lexsort(cells[:, sort_keys].T)
    moved = np.flatnonzero(order != np.arange(len(order)))
    if len(moved) == 0:
        return
    for array in section.arrays:
        columns = max(1, _SORT_BYTES // (len(moved) * array.itemsize))
        for first in range(0, array.shape[1], columns):
            array[moved, first : first + columns] = array[order[moved], first : first + columns]


def _padded(array: Array, rows: int) -> Array:
    return array if len(array) == rows else np.pad(array, [(0, rows - len(array)), (0, 0)])


class Codec(RowCodec[SlotFile]):
    """The target is the engine's main model, as opposed to its draft model."""

    def __init__(self, probe: SlotFile, window: Window | None) -> None:
        """`probe` shows the engine's shapes. `window` is given if one of its sections is a sliding window."""
        for section in (*probe.sections, *_draft_sections(probe)):
            _sort(section)
        self.digest = _digest(probe.sections)
        self._like = probe.without_data()
        self._target = roles_of("", self._like.sections, window)
        self._states = [role for role in self._target if role.is_state]
        self.has_state = bool(self._states)
        self._draft = self._draft_roles(probe)
        self._drafter_bytes = 0
        # The drafter's state only improves the first draft after a restore. Adding it for a draft that the first
        # release left out would change the layout, and so void what that release stored.
        if probe.draft and self.has_state and not has_gaps(probe.draft.sections):
            self._drafter_bytes = len(probe.draft.drafter)
        states = [role for role in (*self._target, *(self._draft or ())) if role.is_state]
        self.has_only_windows = self.has_state and all(role.window for role in states)
        self.drops_draft = probe.has_unknown_draft or (probe.draft is not None and self._draft is None)
        self.layout = self._layout()

    def _draft_roles(self, probe: SlotFile) -> list[Role] | None:
        """None if there is no draft model, or if its KV cannot be kept."""
        if not probe.draft or not self._like.draft:
            return None
        # Optional parts are no part of a key. So with another draft model, only the draft's rows miss.
        # qwen4exp's MTP head is named by its shapes alone, because its first rows depend on what the slot held before.
        named_by = self._like.draft if has_gaps(probe.draft.sections) else probe.draft
        prefix = f"draft {_digest(named_by.sections)[:16]} "
        roles = [role for role in roles_of(prefix, self._like.draft.sections, None) if not _is_placeholder(role.like)]
        if any(role.is_state for role in roles) and not self.has_state:
            return None  # A state would cost a model that has none all of its shorter prefixes.
        for checkpoint in probe.checkpoints:
            if checkpoint.draft and any(each.kind is SectionKind.ATTENTION for each in checkpoint.draft.sections):
                return None  # It has a sliding window, whose size we do not know.
        return roles

    def _layout(self) -> Layout:
        per_token = {}
        per_state = {}
        draft = self._draft or []
        for role in (*self._target, *draft):
            for name, array in role.named(role.like.arrays).items():
                if role.is_state:
                    per_state[name] = Part((role.state_rows, array.shape[1]), array.dtype)
                else:
                    is_draft = any(role is each for each in draft)
                    per_token[name] = Part(
                        array.shape[1:], array.dtype, every=role.like.tokens_a_row, optional=is_draft
                    )
        if all(part.optional for part in per_token.values()):
            per_token[_NOTHING] = Part((1,), "uint8")
        if self._drafter_bytes:
            per_state[_DRAFTER] = Part((self._drafter_bytes,), "uint8")
        return Layout(per_token, per_state)

    # From a file.

    def read(self, path: Path) -> SlotFile:
        return parse(mapping.mapped(path))

    def snapshot(self, file: SlotFile, limit: int) -> SlotSnapshot | None:
        if [section.shape for section in file.sections] != [role.like.shape for role in self._target]:
            raise UnknownLayout("its sections differ from those of the first file")
        limit = min(limit, len(file.tokens))
        end = self._end_of(file, limit if self.reaches(file, limit) else len(file.tokens))
        points = [point for point in (*file.checkpoints, end) if 0 < point.tokens <= limit]
        for point in sorted(points, key=lambda point: -point.tokens):
            if snapshot := self._snapshot_at(file, point):
                return snapshot
        return None

    def reaches(self, file: SlotFile, tokens: int) -> bool:
        """A sliding window can be cut as far back as it has cells: version 2 saves some hundreds more than it needs."""
        if super().reaches(file, tokens):
            return True
        if not self.has_only_windows or file.tokens.media:
            return False
        for role, section in zip(self._target, file.sections, strict=False):
            if role.window and not np.isin(role.positions(tokens), section.positions).all():
                return False
        return True

    def _end_of(self, file: SlotFile, tokens: int) -> Checkpoint:
        """The file's own states as one more checkpoint."""
        states = [section for role, section in zip(self._target, file.sections, strict=True) if role.is_state]
        draft = file.draft
        if draft:
            draft = replace(draft, sections=[each for each in draft.sections if each.kind is SectionKind.RECURRENT])
        return Checkpoint(tokens, states, draft)

    def _snapshot_at(self, file: SlotFile, point: Checkpoint) -> SlotSnapshot | None:
        tokens = file.tokens.cut(0, point.tokens)
        self._check_windows(file)
        snapshot = _cut(self._target, file.sections, point.sections, tokens)
        if snapshot is None:
            return None
        if self._draft is not None and file.draft and point.draft:
            if draft := _cut(self._draft, _real(file.draft.sections), _real(point.draft.sections), tokens):
                snapshot.kv.update(draft.kv)
                snapshot.state.update(draft.state)
            if self._drafter_bytes and len(point.draft.drafter) == self._drafter_bytes:
                snapshot.state[_DRAFTER] = point.draft.drafter
        return self._completed(snapshot)

    def _check_windows(self, file: SlotFile) -> None:
        for role, section in zip(self._target, file.sections, strict=True):
            if section.kind is not SectionKind.ATTENTION:
                continue
            if not role.window and section.positions.min() != 0:
                raise UnexpectedWindow("it has a sliding window of unknown size")
            # Version 2 saves spare cells too.
            if role.window and file.version >= 4 and len(section.positions) > role.state_rows:
                raise UnknownLayout("its sliding window is larger than the model says")

    def _completed(self, snapshot: SlotSnapshot) -> SlotSnapshot:
        """Add zeros for a draft's state that is not there, and for the rows of a model that has none."""
        for name, part in self.layout.per_state.items():
            if name not in snapshot.state:
                snapshot.state[name] = np.zeros(part.shape, part.dtype)
        if _NOTHING in self.layout.per_token:
            snapshot.kv[_NOTHING] = np.zeros((len(snapshot.tokens), 1), np.uint8)
        return snapshot

    # To a file.

    def rebuild(self, path: Path, tokens: Tokens, with_draft: bool, fill: Fill) -> Array:
        like = self._like
        length = len(tokens)
        pieces = list(like.blank(tokens, [role.rows(length) for role in self._target]))
        if self._needs_checkpoint(tokens):
            pieces += like.blank_checkpoint(length, length - 1, [role.rows(length) for role in self._states])
        if with_draft and self._draft is not None and like.draft:
            counts = [length if each.kind is SectionKind.ATTENTION else 1 for each in like.draft.sections]
            pieces += like.blank_draft(counts, self._drafter_bytes)
        data = mapping.create(path, pieces)
        self._fill(parse(data), fill)
        return data

    def _needs_checkpoint(self, tokens: Tokens) -> bool:
        """Version 4 makes no use of a restored window that is not full, unless it is also there as a checkpoint.

        The engine reads a checkpoint's last token again, which only a window allows, and no other kind of state.
        """
        if not self._like.checkpoints or tokens.media:
            return False
        if not self.has_state:  # The engine does the same for a model that names a window, and has no layer with one.
            return not self._like.checkpoints[0].sections
        return self.has_only_windows and all(role.rows(len(tokens)) < role.state_rows for role in self._states)

    def _fill(self, file: SlotFile, fill: Fill) -> None:
        """Has `fill` write into a blank file, and then copies the state to wherever else the file needs it."""
        snapshot = SlotSnapshot(file.tokens)
        short_windows: NamedArrays = {}
        pairs = list(zip(self._target, file.sections, strict=True))
        if file.draft:
            pairs += zip(self._draft or (), _real(file.draft.sections), strict=True)
            if self._drafter_bytes:
                snapshot.state[_DRAFTER] = file.draft.drafter
        for role, section in pairs:
            if role.window and len(section.positions) < role.state_rows:
                short_windows |= role.named(section.arrays)  # A whole state would not fit, so it is copied later.
            else:
                _add(snapshot, role, role.named(section.arrays))
        self._completed(snapshot)
        fill(snapshot.kv, snapshot.state)
        copies = list(short_windows.items())
        for checkpoint in file.checkpoints:
            for role, section in zip(self._states, checkpoint.sections, strict=True):
                copies += role.named(section.arrays).items()
        for name, array in copies:
            array[:] = snapshot.state[name][: len(array)]
        for section in _draft_sections(file):
            if _is_placeholder(section):
                section.positions[:] = file.sections[0].positions[-1]

    def check(self, probe: SlotFile, original: Array, path: Path) -> None:
        """Take the probe's file apart, put it together at `path`, and compare all but their appendices."""
        snapshot = self.snapshot(probe, len(probe.tokens))
        if not snapshot or len(snapshot.tokens) < len(probe.tokens):
            raise UnknownLayout("its cells are not one for each token")
        rebuilt = self.rebuild(path, snapshot.tokens, False, snapshot.copy_into)
        size = size_of(list(probe.blank(probe.tokens, [role.rows(len(probe.tokens)) for role in self._target])))
        if not np.array_equal(rebuilt[:size], original[:size]):
            raise UnknownLayout("it was not rebuilt byte for byte")


def _draft_sections(file: SlotFile) -> Sequence[Section]:
    return file.draft.sections if file.draft else ()


def _real(sections: Sequence[Section]) -> list[Section]:
    return [section for section in sections if not _is_placeholder(section)]


def _cut(
    roles: Sequence[Role], whole: Sequence[Section], states: Sequence[Section], tokens: Tokens
) -> SlotSnapshot | None:
    """Rows from the `whole` file, and the `states` of one checkpoint. None unless they all end at the last token."""
    pairs = [(role, section) for role, section in zip(roles, whole, strict=False) if not role.is_state]
    pairs += zip((role for role in roles if role.is_state), states, strict=False)
    if len(pairs) != len(roles) or any(role.like.shape != section.shape for role, section in pairs):
        return None
    snapshot = SlotSnapshot(tokens)
    last_positions = set()
    for role, section in pairs:
        _sort(section)
        count = role.rows(len(tokens))
        if any(len(array) < count for array in section.arrays):
            return None
        chosen = slice(count)
        if role.window:
            end = len(section.positions) if tokens.media else int(np.searchsorted(section.positions, len(tokens)))
            chosen = slice(max(0, end - count), end)
        if section.cells is not None:
            positions = section.positions[chosen]
            # An image's tokens do not have one position each.
            if not tokens.media and not np.array_equal(positions, role.positions(len(tokens))):
                return None
            last_positions.add(int(positions[-1]))
        rows = role.state_rows if role.is_state else count
        _add(snapshot, role, role.named([_padded(array[chosen], rows) for array in section.arrays]))
    return snapshot if len(last_positions) <= 1 else None
