"""KV that needs no model. Each byte depends on every token before it and on its own place, so any mix-up shows."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..identity import Media
from ..layout import Layout, Part

Hashes = NDArray[np.uint64]  # One for each prefix of a conversation. All of its KV follows from them.
NumpyArrays = dict[str, NDArray[Any]]  # By the names of their parts.

_BLANK_BYTE = 0xA5


def reference_layout(stages: int = 1, shrink: int = 1) -> Layout:
    """Qwen3.8-Flash-Next with int8 KV: 15,264 bytes a token and 118 MB a state. `shrink` divides the widths.

    The layers come in two halves, so that the same parts serve one GPU or two.
    """
    width = 256 // shrink
    rows: dict[str, Part] = {}
    state: dict[str, Part] = {}
    for half in (0, 1):
        stage = half % stages
        for name in "kv":
            rows[f"{name}{half}"] = Part((6, 2, width), "int8", stage=stage)
            rows[f"{name}_scale{half}"] = Part((6, 2, max(1, 4 // shrink)), "float16", stage=stage)
        rows[f"indexer{half}"] = Part((6, width // 2), "float32", every=4, stage=stage)
        state[f"gdn{half}"] = Part((18, width // 2, 48, width // 2), "float32", stage=stage)
        state[f"conv{half}"] = Part((18, 10240 // shrink**2, 3), "float32", stage=stage)
    for name in "kv":
        rows[f"draft_{name}"] = Part((2, width), "int8", optional=True, stage=stages - 1)
        rows[f"draft_{name}_scale"] = Part((2, max(1, 4 // shrink)), "float16", optional=True, stage=stages - 1)
    state["ple"] = Part((98304 // shrink**2,), "float32", stage=0)
    state["position"] = Part((6,), "int64", stage=0)
    return Layout(rows, state)


def _mixed(values: Hashes) -> Hashes:
    """Spreads every bit of each value over all of its bits."""
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        values = (values ^ (values >> np.uint64(29))) * np.uint64(multiplier)
    return values ^ (values >> np.uint64(32))


def prefix_hashes(tokens: Any, media: Sequence[Media] = (), variant: int = 0) -> Hashes:
    """One hash for each prefix. Another `variant` stands for the same tokens computed in another order."""
    positions = np.arange(1, len(tokens) + 1, dtype=np.uint64)
    values = np.asarray(tokens, np.uint64) + (positions << np.uint64(32))
    for item in media:  # The slice is empty if the tokens end before the item.
        values[item.start : item.start + 1] += np.uint64((zlib.crc32(item.digest) << 20) | item.length)
    return _mixed(np.cumsum(_mixed(values), dtype=np.uint64) + np.uint64(variant))


@functools.lru_cache(maxsize=256)
def _multipliers(name: str, words: int) -> Hashes:
    """An odd number for each word of a part's row, so that no two words or parts have the same bytes."""
    return _mixed(np.arange(words, dtype=np.uint64) + np.uint64(zlib.crc32(name.encode()) << 32)) | np.uint64(1)


def _expand(name: str, part: Part, hashes: Hashes) -> NDArray[Any]:
    """One row of the part for each hash."""
    word_count = -(-part.row_bytes // 8)
    words = np.multiply.outer(hashes, _multipliers(name, word_count))
    extra_bytes = 8 * word_count - part.row_bytes  # The lowest bytes of a product vary least, so those are dropped.
    data = np.ascontiguousarray(words.view(np.uint8)[:, extra_bytes:])
    return data.view(part.dtype).reshape(len(hashes), *part.shape)


def part_rows(layout: Layout, name: str, hashes: Hashes, start: int = 0, end: int | None = None) -> NDArray[Any]:
    """The rows that a part gains from token `start` to token `end`."""
    part = layout.per_token[name]
    if end is None:
        end = len(hashes)
    row_hashes = hashes[part.every - 1 :: part.every]  # A row has the hash of its last token.
    return _expand(name, part, row_hashes[start // part.every : end // part.every])


def rows(layout: Layout, hashes: Hashes, start: int = 0, end: int | None = None) -> NumpyArrays:
    return {name: part_rows(layout, name, hashes, start, end) for name in layout.per_token}


def state(layout: Layout, hashes: Hashes, position: int | None = None) -> NumpyArrays:
    """The state after `position` tokens, or after all of them."""
    last = hashes[:position][-1:]  # An array of one hash.
    return {name: _expand(name, part, last).reshape(part.shape) for name, part in layout.per_state.items()}


def blank_rows(layout: Layout, tokens: int) -> NumpyArrays:
    """Filled with a byte that is not zero, so that both a missing copy and a missing clear show."""
    return {name: _blank((tokens // part.every, *part.shape), part) for name, part in layout.per_token.items()}


def blank_state(layout: Layout) -> NumpyArrays:
    return {name: _blank(part.shape, part) for name, part in layout.per_state.items()}


def _blank(shape: tuple[int, ...], part: Part) -> NDArray[Any]:
    array = np.empty(shape, part.dtype)
    array.reshape(-1).view(np.uint8)[:] = _BLANK_BYTE
    return array


def same_bytes(one: NDArray[Any], other: NDArray[Any]) -> bool:
    """Compares bits, because random floats are often NaN."""
    one_bytes = np.ascontiguousarray(one).reshape(-1).view(np.uint8)
    other_bytes = np.ascontiguousarray(other).reshape(-1).view(np.uint8)
    if len(one_bytes) % 8 == 0 and len(other_bytes) % 8 == 0:  # Whole words compare faster.
        return bool(np.array_equal(one_bytes.view(np.uint64), other_bytes.view(np.uint64)))
    return bool(np.array_equal(one_bytes, other_bytes))
