"""What the cache needs in order to keep an engine's slot files as rows and states, if that engine shows its tokens."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from ...layout import Layout
from .file_bytes import Array, NamedArrays
from .tokens import Tokens

Fill = Callable[[NamedArrays, NamedArrays], None]  # Is given a new file's rows and its state, and fills them.


class ParsedFile(Protocol):
    """A slot file that a codec has read. Its arrays are views of the file."""

    @property
    def tokens(self) -> Tokens: ...

    @property
    def checkpoint_tokens(self) -> Sequence[int]:
        """After how many tokens each of its checkpoints was taken."""


@dataclass(frozen=True)
class SlotSnapshot:
    """The rows and the state that a slot file has for its first `tokens`, in the form that the cache parks."""

    tokens: Tokens
    kv: NamedArrays = field(default_factory=dict)
    state: NamedArrays = field(default_factory=dict)

    def copy_into(self, kv: NamedArrays, state: NamedArrays) -> None:
        """Copies its arrays into those of a new file. It can be given to `rebuild` as the `fill`."""
        source = self.kv | self.state
        for name, array in (kv | state).items():
            array[:] = source[name]


File = TypeVar("File", bound=ParsedFile)


class RowCodec(abc.ABC, Generic[File]):
    """Splits an engine's slot files into rows and states, and builds such files again.

    It is made from a sample file of the running engine, and raises UnknownLayout for a file with another layout.
    """

    layout: Layout
    has_state: bool
    has_only_windows = False  # Whether it has a state, and all of that is sliding windows.

    @abc.abstractmethod
    def read(self, path: Path) -> File: ...

    @abc.abstractmethod
    def snapshot(self, file: File, limit: int) -> SlotSnapshot | None:
        """The longest snapshot that the file has of at most `limit` tokens."""

    def reaches(self, file: File, tokens: int) -> bool:
        """Whether the file can be cut at this token without a checkpoint. That of a model with no state always can."""
        return not self.has_state or tokens == len(file.tokens)

    @abc.abstractmethod
    def rebuild(self, path: Path, tokens: Tokens, with_draft: bool, fill: Fill) -> Array:
        """Write the file of some tokens, and return its mapping. `fill` is mostly given views of the file."""

    def file_bytes(self, tokens: int, checkpoints: int) -> int:
        """About how large a file is."""
        row_bytes = sum(part.row_bytes // part.every + 4 for part in self.layout.per_token.values())
        state_bytes = sum(part.row_bytes for part in self.layout.per_state.values())
        return tokens * row_bytes + (1 + checkpoints) * state_bytes


AnyCodec = RowCodec[Any]
