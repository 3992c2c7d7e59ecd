"""Scenarios in which a missing wait between streams gives wrong bytes. Each raises AssertionError if it does."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from .. import Config, Identity, Layout, TieredCache
from . import synthetic
from .devices import CudaArrays

_LAYOUT = Layout({"k": ((2, 64), "float16"), "v": ((2, 64), "float16")})
_CHUNK = 32
_BLOCK = _CHUNK * 512


class _Rig:
    def __init__(self, cache: TieredCache, arrays: CudaArrays) -> None:
        self.cache, self.arrays = cache, arrays

    @staticmethod
    def conversation(seed: int, chunks: int) -> tuple[list[int], synthetic.Arrays]:
        tokens = np.random.default_rng(seed).integers(1, 50_000, chunks * _CHUNK).tolist()
        return tokens, synthetic.rows(_LAYOUT, synthetic.prefix_hashes(tokens))

    def blank(self, tokens: int) -> dict[str, Any]:
        return self.arrays.put(synthetic.blank_rows(_LAYOUT, tokens))

    def expect(self, found: dict[str, Any], expected: synthetic.Arrays) -> None:
        for name, array in self.arrays.get(found).items():
            if not synthetic.same_bytes(array, expected[name]):
                raise AssertionError(f"wrong bytes in {name}")

    def expect_parked(self, tokens: list[int], expected: synthetic.Arrays) -> None:
        out = synthetic.blank_rows(_LAYOUT, len(tokens))
        self.cache.restore([*tokens, 0], out)
        if not all(synthetic.same_bytes(out[name], rows) for name, rows in expected.items()):
            raise AssertionError("wrong bytes were parked")


@contextmanager
def _rig(vram_blocks: int, ram_blocks: int = 64) -> Iterator[_Rig]:
    arrays = CudaArrays(_LAYOUT)
    config = Config(block=_BLOCK, vram=vram_blocks * _BLOCK, ram=ram_blocks * _BLOCK)
    with arrays.streams(), TieredCache(config, Identity("ordering"), _LAYOUT) as cache:
        yield _Rig(cache, arrays)


def park_after_a_slow_kernel(delay: Callable[[], None]) -> None:
    with _rig(2) as rig:
        tokens, rows = rig.conversation(0, 6)
        kv = rig.blank(len(tokens))
        delay()
        _copy(kv, rig.arrays.put(rows))
        rig.cache.park(tokens, kv)
        _copy(kv, rig.blank(len(tokens)))  # The engine reuses its arrays at once.
        rig.expect_parked(tokens, rows)


def restore_into_rows_still_being_read(delay: Callable[[], None]) -> None:
    with _rig(2) as rig:
        (tokens, rows), (_, old_rows) = rig.conversation(0, 6), rig.conversation(1, 6)
        rig.cache.park(tokens, rows)
        kv, seen = rig.arrays.put(old_rows), rig.blank(len(tokens))
        delay()
        _copy(seen, kv)
        rig.cache.restore([*tokens, 0], kv)
        rig.expect(seen, old_rows)
        rig.expect(kv, rows)


def two_restores_through_two_staging_blocks(delay: Callable[[], None]) -> None:
    with _rig(2) as rig:
        conversations = [rig.conversation(seed, 5) for seed in range(2)]
        outputs = [rig.blank(len(tokens)) for tokens, _ in conversations]
        for tokens, rows in conversations:
            rig.cache.park(tokens, rows)
        delay()
        for (tokens, _), out in zip(conversations, outputs, strict=True):
            rig.cache.restore([*tokens, 0], out)
        for (_, rows), out in zip(conversations, outputs, strict=True):
            rig.expect(out, rows)


def ram_is_reused_while_uploads_are_queued(delay: Callable[[], None]) -> None:
    with _rig(2, ram_blocks=8) as rig:
        tokens, rows = rig.conversation(0, 6)
        rig.cache.park(tokens, rows)
        out = rig.blank(len(tokens))
        delay()
        rig.cache.restore([*tokens, 0], out)
        rig.cache.park(*rig.conversation(1, 7))
        rig.expect(out, rows)


def a_park_takes_the_staging_of_a_queued_restore(delay: Callable[[], None]) -> None:
    with _rig(2) as rig:
        (tokens, rows), (other, other_rows) = rig.conversation(0, 2), rig.conversation(1, 2)
        rig.cache.park(tokens, rows)
        out = rig.blank(len(tokens))
        delay()
        rig.cache.restore([*tokens, 0], out)
        with rig.arrays.streams():
            rig.cache.park(other, rig.arrays.put(other_rows))
        rig.expect(out, rows)
        rig.expect_parked(other, other_rows)


def closing_with_copies_queued(delay: Callable[[], None]) -> None:
    with _rig(8) as rig:
        tokens, rows = rig.conversation(0, 3)
        rig.cache.park(tokens, rig.arrays.put(rows))
        out = rig.blank(len(tokens))
        delay()
        rig.cache.restore([*tokens, 0], out)
        rig.cache.close()
        rig.expect(out, rows)


def a_live_sequence_reads_what_it_just_wrote(delay: Callable[[], None]) -> None:
    """The second part's rows push the first part's out of VRAM, so these come from RAM, as soon as they are there."""
    tokens, rows = _Rig.conversation(0, 20)
    for vram_blocks, way in itertools.product((0, 16), ("sparse", "dense", "host", "park")):
        with _rig(vram_blocks) as rig, rig.cache.open([]) as sequence:
            out = synthetic.blank_rows(_LAYOUT, len(tokens)) if way == "host" else rig.blank(len(tokens))
            delay()
            for name, array in rig.arrays.put(rows).items():
                sequence.append({name: array})
            if way == "park":
                sequence.park(tokens)
                rig.expect_parked(tokens, rows)
                continue
            for name in out:
                sequence.read({name: out[name]}, range(len(tokens)) if way == "sparse" else None)
            rig.expect(rig.arrays.put(out) if way == "host" else out, rows)


def rows_are_rewritten_while_a_read_is_queued(delay: Callable[[], None]) -> None:
    with _rig(0) as rig, rig.cache.open([]) as sequence:
        (tokens, rows), (_, other_rows) = rig.conversation(0, 4), rig.conversation(1, 4)
        sequence.append(rows)
        out = rig.blank(len(tokens))
        delay()
        sequence.read(out)
        sequence.truncate(0)
        sequence.append(other_rows)
        rig.expect(out, rows)


def _current_stream() -> Any:
    import cupy

    return cupy.cuda.get_current_stream()


def _copy(to: dict[str, Any], source: dict[str, Any]) -> None:
    for name, array in to.items():
        array.data.copy_from_device_async(source[name].data, array.nbytes, _current_stream())


def spinning_kernel() -> Callable[[], None]:
    """For a real GPU: keeps the current stream busy for some tens of milliseconds."""
    import cupy

    source = 'extern "C" __global__ void spin() { for (long long end = clock64() + 50000000; clock64() < end;); }'
    kernel = cupy.RawKernel(source, "spin")
    return lambda: kernel((1,), (1,), ())


SCENARIOS = (
    park_after_a_slow_kernel,
    restore_into_rows_still_being_read,
    two_restores_through_two_staging_blocks,
    ram_is_reused_while_uploads_are_queued,
    a_park_takes_the_staging_of_a_queued_restore,
    closing_with_copies_queued,
    a_live_sequence_reads_what_it_just_wrote,
    rows_are_rewritten_while_a_read_is_queued,
)
