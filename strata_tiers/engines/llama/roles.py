"""What each section of a slot file is to the cache: rows, of which any prefix can be used, or a state."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from ..servers.file_bytes import Array, NamedArrays
from .gguf import Window
from .sections import Section, SectionKind


@dataclass(frozen=True)
class Role:
    """What one section is to the cache, in every file of one engine."""

    name: str  # The names of its parts in the layout begin with this.
    like: Section  # The section in the probe's file, without its data.
    window: Window | None = None  # Given if the section is a sliding window.

    @property
    def is_state(self) -> bool:
        return self.window is not None or self.like.kind in (SectionKind.RECURRENT, SectionKind.COMPRESSOR)

    @property
    def state_rows(self) -> int:
        """A state has one size, so a window that is not full is padded to this."""
        return self.window.tokens if self.window else 1

    def rows(self, tokens: int) -> int:
        """How many rows the section has in the file of so many tokens."""
        if self.window and self.window.is_chunked:
            return (tokens - 1) % self.window.tokens + 1
        if self.is_state:
            return min(tokens, self.state_rows)
        return tokens // self.like.tokens_a_row

    def positions(self, tokens: int) -> Array:
        """The positions of its cells in the file of so many tokens of text."""
        return np.arange(tokens - self.rows(tokens), tokens)

    def named(self, arrays: Sequence[Array]) -> NamedArrays:
        return {f"{self.name}.{index}": array for index, array in enumerate(arrays)}


def leading_attention(sections: Sequence[Section]) -> int:
    """How many attention sections come first. If one of them is a sliding window, it is the last."""
    return len(list(takewhile(lambda section: section.kind is SectionKind.ATTENTION, sections)))


def roles_of(prefix: str, sections: Sequence[Section], window: Window | None) -> list[Role]:
    window_index = leading_attention(sections) - 1
    return [
        Role(f"{prefix}{index}", section, window if index == window_index else None)
        for index, section in enumerate(sections)
    ]
