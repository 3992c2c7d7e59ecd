"""A synthetic engine: its own arrays, on the GPU if there is one, and a check of every byte that it gets back."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import Layout, LiveSequence, Parked, Restored, TieredCache
from . import synthetic
from .devices import CudaArrays, HostArrays
from .synthetic import Hashes

TokenArray = NDArray[np.int64]
_SLICE_TOKENS = 8192  # Rows are made and checked this many at a time, to bound the host's memory.
_DRAFT_TOKENS = 5
_PARTS_READ = 3  # Of a live sequence.
_SPARSE_ROWS = 64


class WrongBytes(AssertionError):
    """The cache gave back other bytes than were parked."""


def _slices(start: int, end: int) -> Iterator[tuple[int, int]]:
    for low in range(start, end, _SLICE_TOKENS):
        yield low, min(low + _SLICE_TOKENS, end)


def _complete_tokens(restored: Restored) -> int:
    """How many tokens came back with every part. An optional part may end sooner than the others."""
    return min([restored.tokens, *restored.missing.values()])


class SyntheticEngine:
    """Has arrays for one conversation of up to `most_tokens`."""

    def __init__(self, cache: TieredCache, layout: Layout, arrays: HostArrays | CudaArrays, most_tokens: int) -> None:
        self._cache = cache
        self._layout = layout
        self._arrays = arrays
        self.kv = {
            name: arrays.empty(name, (most_tokens // part.every, *part.shape), part.dtype)
            for name, part in layout.per_token.items()
        }
        self.state = {name: arrays.empty(name, part.shape, part.dtype) for name, part in layout.per_state.items()}
        self.checked_bytes = 0

    def _own_rows(self, start: int, end: int) -> dict[str, Any]:
        """The engine's arrays, cut to the rows of these tokens."""
        parts = self._layout.per_token
        return {name: rows[start // parts[name].every : end // parts[name].every] for name, rows in self.kv.items()}

    def _expect(self, found: dict[str, Any], expected: synthetic.NumpyArrays, where: str) -> None:
        for name, array in self._arrays.get(found).items():
            if not synthetic.same_bytes(array, expected[name]):
                raise WrongBytes(f"wrong bytes in {name}, {where}")
            self.checked_bytes += array.nbytes

    def _compute_state(self, hashes: Hashes, position: int) -> None:
        for name, array in synthetic.state(self._layout, hashes, position).items():
            self._arrays.fill(self.state[name], array)

    def compute(self, tokens: TokenArray, start: int) -> None:
        """Fill the arrays from token `start` on, and the state, as a prefill would."""
        hashes = synthetic.prefix_hashes(tokens)
        for low, high in _slices(start, len(tokens)):
            own = self._own_rows(low, high)
            for name, rows in synthetic.rows(self._layout, hashes, low, high).items():
                self._arrays.fill(own[name], rows)
        self._compute_state(hashes, len(tokens))

    def _expect_state(self, hashes: Hashes, position: int) -> None:
        if position:
            self._expect(self.state, synthetic.state(self._layout, hashes, position), f"the state at {position}")

    def _spoil(self, tokens: int) -> None:
        """Put other bytes into the arrays, so that a copy that never happened cannot pass for one that did."""
        for name, part in self._layout.per_token.items():
            for low, high in _slices(0, tokens):
                own = self._own_rows(low, high)[name]
                self._arrays.fill(own, np.ones(own.shape, part.dtype))
        self._compute_state(hashes=np.zeros(1, np.uint64), position=1)

    def restore(self, prompt: TokenArray) -> Restored:
        """Restore the prompt, and check all that came back."""
        self._spoil(len(prompt))
        restored = self._cache.restore(prompt, self.kv, self.state)
        hashes = synthetic.prefix_hashes(prompt)
        for low, high in _slices(0, restored.tokens):
            expected = synthetic.rows(self._layout, hashes, low, high)
            for name, first in restored.missing.items():
                expected[name][max(0, first - low) :] = 0
            self._expect(self._own_rows(low, high), expected, f"tokens {low} to {high} of {restored.tokens}")
        self._expect_state(hashes, restored.tokens)
        return restored

    def park(self, tokens: TokenArray, restored: Restored, *, keep: bool) -> Parked:
        """Compute what the restore did not bring, and park the conversation."""
        self.compute(tokens, _complete_tokens(restored))
        return self._cache.park(tokens, self.kv, self.state, base=restored, keep=keep)

    def stream(
        self, tokens: TokenArray, most_new: int, rng: np.random.Generator, *, cancel: bool, keep: bool
    ) -> Parked | None:
        """Go on with a conversation as a live sequence, with a rejected draft and both kinds of read.

        Returns None, and parks nothing, with `cancel` or if more than `most_new` tokens would have to be appended.
        """
        layout = self._layout
        hashes = synthetic.prefix_hashes(tokens)
        with self._cache.open(tokens, self.state) as sequence:
            self._expect_state(hashes, sequence.tokens)
            start = min([sequence.tokens, *sequence.restored.missing.values()])
            if len(tokens) - start > most_new:
                return None
            sequence.truncate(start)

            other_hashes = hashes + np.uint64(1)
            draft = synthetic.rows(layout, other_hashes, start, min(start + _DRAFT_TOKENS, len(tokens)))
            sequence.append(self._arrays.put(draft))
            sequence.truncate(start)

            for low, high in _slices(start, len(tokens)):
                sequence.append(self._arrays.put(synthetic.rows(layout, hashes, low, high)))
            self._check_reads(sequence, hashes, rng)
            self._compute_state(hashes, len(tokens))
            if cancel:
                return None
            return sequence.park(tokens, self.state, keep=keep)

    def _check_reads(self, sequence: LiveSequence, hashes: Hashes, rng: np.random.Generator) -> None:
        """Read a few random parts, each in full and by random row numbers."""
        for name in rng.permutation(list(self._layout.per_token))[:_PARTS_READ].tolist():
            expected = synthetic.part_rows(self._layout, name, hashes)
            numbers = rng.integers(0, len(expected), min(len(expected), _SPARSE_ROWS))
            for rows in (slice(None), numbers):
                out = {name: self.kv[name][: len(expected[rows])]}
                sequence.read(out, rows)
                self._expect(out, {name: expected[rows]}, "read from a live sequence")
