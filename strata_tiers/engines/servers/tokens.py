"""A prompt as llama-server holds it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...identity import Media

IMAGE_TOKEN = -1


@dataclass(frozen=True, eq=False)
class Tokens:
    """Token ids, with IMAGE_TOKEN wherever one of the `media` lies.

    An image's digest is the engine's whole description of it: its grid, and the SHA-256 of its file.
    """

    ids: NDArray[np.int32] = field(default_factory=lambda: np.zeros(0, np.int32))
    media: Sequence[Media] = ()

    @classmethod
    def of(cls, ids: Any) -> Tokens:
        return cls(np.array(ids, np.int32))

    @classmethod
    def joined(cls, pieces: Iterable[Tokens]) -> Tokens:
        ids = [cls().ids]  # `concatenate` needs an array even if there are no pieces.
        media = []
        start = 0
        for piece in pieces:
            ids.append(piece.ids)
            media += [replace(image, start=start + image.start) for image in piece.media]
            start += len(piece)
        return cls(np.concatenate(ids), media)

    def __len__(self) -> int:
        return len(self.ids)

    def cut(self, start: int, end: int) -> Tokens:
        """Neither end may lie inside an image."""
        media = [replace(image, start=image.start - start) for image in self.media if start <= image.start < end]
        return Tokens(self.ids[start:end], media)

    def common(self, other: Tokens) -> int:
        """The length of the prefix that both have."""
        length = min(len(self), len(other))
        differences = np.flatnonzero(self.ids[:length] != other.ids[:length])
        if len(differences):
            length = int(differences[0])
        for image in set(self.media) ^ set(other.media):  # Different images can have the same tokens.
            length = min(length, image.start)
        return length
