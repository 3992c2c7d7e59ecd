"""What each section of a slot file is to the cache: rows, of which any prefix can be used, or a state."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from .gguf import Window
from .sections import Array, Kind, Section

Arrays = dict[str, Array]


@dataclass(frozen=True)
class Role:
    name: str
    like: Section
    window: Window | None = None

    @property
    def is_state(self) -> bool:
        return self.window is not None or self.like.kind in (Kind.RECURRENT, Kind.COMPRESSOR)

    @property
    def state_rows(self) -> int:
        """A state has one size, so a window that is not full is padded to this."""
        return self.window.tokens if self.window else 1

    def rows(self, tokens: int) -> int:
        """How many the section has in the file of so many tokens."""
        if self.window and self.window.is_chunked:
            return (tokens - 1) % self.window.tokens + 1
        if self.is_state:
            return min(tokens, self.state_rows)
        return tokens // self.like.tokens_a_row

    def positions(self, tokens: int) -> Array:
        """Those of its cells in the file of so many tokens of text."""
        return np.arange(tokens - self.rows(tokens), tokens)

    def named(self, arrays: Sequence[Array]) -> Arrays:
        return {f"{self.name}.{index}": array for index, array in enumerate(arrays)}


def leading_attention(sections: Sequence[Section]) -> int:
    """How many attention sections come first. If one of them is a sliding window, it is the last."""
    return len(list(takewhile(lambda section: section.kind is Kind.ATTENTION, sections)))


def roles_of(prefix: str, sections: Sequence[Section], window: Window | None) -> list[Role]:
    window_index = leading_attention(sections) - 1
    return [
        Role(f"{prefix}{index}", section, window if index == window_index else None)
        for index, section in enumerate(sections)
    ]
