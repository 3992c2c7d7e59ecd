"""Scenarios in which a missing wait between streams gives wrong bytes. Each raises AssertionError if it gets any.

A scenario calls `delay` to hold up the engine's stream. What is queued behind that then runs late, while the host and
the other streams go on, and only the cache's waits keep them in order.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

from .. import Config, Identity, Layout, TieredCache
from ..transfer.link import LEAST_STAGING_BLOCKS
from . import synthetic
from .devices import CudaArrays

_LAYOUT = Layout({"k": ((2, 64), "float16"), "v": ((2, 64), "float16")})
_TOKEN_BYTES = 512  # In that layout.
_CHUNK = 32  # Tokens.
_BLOCK = _CHUNK * _TOKEN_BYTES

Delay = Callable[[], None]  # Keeps the current stream busy for a while.


class _Rig:
    """A small cache with no disk, and the means to make and check arrays on its device."""

    def __init__(self, cache: TieredCache, arrays: CudaArrays) -> None:
        self.cache = cache
        self.arrays = arrays

    @staticmethod
    def conversation(seed: int, chunks: int) -> tuple[list[int], synthetic.NumpyArrays]:
        """Its tokens, and their rows on the host."""
        tokens = np.random.default_rng(seed).integers(1, 50_000, chunks * _CHUNK).tolist()
        return tokens, synthetic.rows(_LAYOUT, synthetic.prefix_hashes(tokens))

    def blank(self, tokens: int) -> dict[str, Any]:
        """Arrays on the device, to be filled."""
        return self.arrays.put(synthetic.blank_rows(_LAYOUT, tokens))

    def expect(self, found: dict[str, Any], expected: synthetic.NumpyArrays) -> None:
        for name, array in self.arrays.get(found).items():
            if not synthetic.same_bytes(array, expected[name]):
                raise AssertionError(f"wrong bytes in {name}")

    def expect_parked(self, tokens: list[int], expected: synthetic.NumpyArrays) -> None:
        """Restore to the host and compare. A restore leaves out the prompt's last token, so one is added."""
        out = synthetic.blank_rows(_LAYOUT, len(tokens))
        self.cache.restore([*tokens, 0], out)
        if not all(synthetic.same_bytes(out[name], rows) for name, rows in expected.items()):
            raise AssertionError("wrong bytes were parked")


@contextmanager
def _rig(vram_blocks: int, ram_blocks: int = 64, **settings: Any) -> Iterator[_Rig]:
    arrays = CudaArrays(_LAYOUT)
    config = Config(block=_BLOCK, vram=vram_blocks * _BLOCK, ram=ram_blocks * _BLOCK, **settings)
    with arrays.streams(), TieredCache(config, Identity("ordering"), _LAYOUT) as cache:
        yield _Rig(cache, arrays)


def _direct_and_staged(ram_blocks: int = 64) -> Callable[[Callable[[_Rig, Delay], None]], Callable[[Delay], None]]:
    """Runs a scenario with no VRAM arena, and with the smallest one that stages blocks."""

    def decorate(scenario: Callable[[_Rig, Delay], None]) -> Callable[[Delay], None]:
        def run(delay: Delay) -> None:
            for vram_blocks in (0, LEAST_STAGING_BLOCKS):
                with _rig(vram_blocks, ram_blocks) as rig:
                    scenario(rig, delay)

        run.__name__ = scenario.__name__
        return run

    return decorate


@_direct_and_staged()
def park_after_a_slow_kernel(rig: _Rig, delay: Delay) -> None:
    tokens, rows = rig.conversation(0, chunks=20)
    kv = rig.blank(len(tokens))
    delay()
    _copy(kv, rig.arrays.put(rows))
    rig.cache.park(tokens, kv)
    _copy(kv, rig.blank(len(tokens)))  # The engine reuses its arrays at once.
    rig.expect_parked(tokens, rows)


@_direct_and_staged()
def restore_into_rows_still_being_read(rig: _Rig, delay: Delay) -> None:
    tokens, rows = rig.conversation(0, chunks=6)
    _, old_rows = rig.conversation(1, chunks=6)
    rig.cache.park(tokens, rows)
    kv = rig.arrays.put(old_rows)
    seen = rig.blank(len(tokens))
    delay()
    _copy(seen, kv)
    rig.cache.restore([*tokens, 0], kv)
    rig.expect(seen, old_rows)
    rig.expect(kv, rows)


@_direct_and_staged()
def two_restores_through_the_same_frames(rig: _Rig, delay: Delay) -> None:
    conversations = [rig.conversation(seed, chunks=20) for seed in range(2)]
    outputs = [rig.blank(len(tokens)) for tokens, _ in conversations]
    for tokens, rows in conversations:
        rig.cache.park(tokens, rows)
    delay()
    for (tokens, _), out in zip(conversations, outputs, strict=True):
        rig.cache.restore([*tokens, 0], out)
    for (_, rows), out in zip(conversations, outputs, strict=True):
        rig.expect(out, rows)


@_direct_and_staged(ram_blocks=8)
def ram_is_reused_while_uploads_are_queued(rig: _Rig, delay: Delay) -> None:
    tokens, rows = rig.conversation(0, chunks=6)
    rig.cache.park(tokens, rows)
    out = rig.blank(len(tokens))
    delay()
    rig.cache.restore([*tokens, 0], out)
    rig.cache.park(*rig.conversation(1, chunks=7))
    rig.expect(out, rows)


@_direct_and_staged()
def other_streams_use_the_frames_of_a_queued_restore(rig: _Rig, delay: Delay) -> None:
    for seed, way in enumerate(("restore", "park", "stream")):
        tokens, rows = rig.conversation(seed, chunks=8)
        other, other_rows = rig.conversation(seed + 10, chunks=16)
        rig.cache.park(tokens, rig.arrays.put(rows) if way == "stream" else rows)
        out = rig.blank(len(tokens))
        delay()
        rig.cache.restore([*tokens, 0], out)
        with rig.arrays.streams():
            if way == "restore":
                again = rig.blank(len(tokens))
                rig.cache.restore([*tokens, 0], again)
                rig.expect(again, rows)
            elif way == "park":
                rig.cache.park(other, rig.arrays.put(other_rows))
                rig.expect_parked(other, other_rows)
            else:
                with rig.cache.open([]) as sequence:
                    sequence.append(rig.arrays.put(other_rows))
        rig.expect(out, rows)


@_direct_and_staged()
def closing_with_copies_queued(rig: _Rig, delay: Delay) -> None:
    tokens, rows = rig.conversation(0, chunks=3)
    rig.cache.park(tokens, rig.arrays.put(rows))
    out = rig.blank(len(tokens))
    delay()
    rig.cache.restore([*tokens, 0], out)
    rig.cache.close()
    rig.expect(out, rows)


def a_live_sequence_reads_what_it_just_wrote(delay: Delay) -> None:
    """Rows outside the window come from RAM, as soon as they are there, or are fetched ahead from it."""
    tokens, rows = _Rig.conversation(0, chunks=20)
    for vram_blocks, way in itertools.product((0, 48), ("sparse", "dense", "host", "park", "other stream")):
        with _rig(vram_blocks, resident_tokens=2 * _CHUNK) as rig, rig.cache.open([]) as sequence:
            kv = rig.arrays.put(rows)
            _current_stream().synchronize()
            delay()
            sequence.append({name: array[:-_CHUNK] for name, array in kv.items()})
            with rig.arrays.streams() if way == "other stream" else nullcontext():
                sequence.append({name: array[-_CHUNK:] for name, array in kv.items()})
                if way == "park":
                    sequence.park(tokens[:-1])
                    rig.expect_parked(tokens[:-1], {name: array[:-1] for name, array in rows.items()})
                    continue
                out = synthetic.blank_rows(_LAYOUT, len(tokens)) if way == "host" else rig.blank(len(tokens))
                for name in out:
                    sequence.read({name: out[name]}, range(len(tokens)) if way == "sparse" else None)
                rig.expect(rig.arrays.put(out) if way == "host" else out, rows)


def rows_are_rewritten_while_a_read_is_queued(delay: Delay) -> None:
    with _rig(vram_blocks=0) as rig, rig.cache.open([]) as sequence:
        tokens, rows = rig.conversation(0, chunks=4)
        _, other_rows = rig.conversation(1, chunks=4)
        sequence.append(rows)
        out = rig.blank(len(tokens))
        delay()
        sequence.read(out)
        sequence.truncate(0)
        sequence.append(other_rows)
        rig.expect(out, rows)


def rows_pass_through_the_pinned_ring(delay: Delay) -> None:
    """As under WSL2. The conversation is longer than both halves of the ring, so each is used several times."""
    with _rig(vram_blocks=0, ram_blocks=192, pinned_ram=0) as rig, rig.cache.open([]) as sequence:
        tokens, rows = rig.conversation(0, chunks=50)
        kv = rig.arrays.put(rows)
        out = rig.blank(len(tokens))
        delay()
        sequence.append(kv)
        other = [1, *tokens[1:]]
        rig.cache.park(other, kv)
        rig.expect_parked(other, rows)
        delay()
        sequence.read(out)
        rig.expect(out, rows)


def layers_arrive_beside_the_engines_work(delay: Delay) -> None:
    for way in ("waited for", "parked unawaited", "RAM reused", "not pinned"):
        ram_blocks = 8 if way == "RAM reused" else 64
        pinned_ram = 0 if way == "not pinned" else None
        with _rig(vram_blocks=0, ram_blocks=ram_blocks, pinned_ram=pinned_ram) as rig:
            tokens, rows = rig.conversation(0, chunks=6)
            other, old_rows = rig.conversation(1, chunks=6)
            rig.cache.park(tokens, rows)
            kv = rig.blank(len(tokens))
            seen = rig.blank(len(tokens))
            old_kv = rig.arrays.put(old_rows)
            delay()
            _copy(kv, old_kv)
            _copy(seen, kv)
            restored = rig.cache.restore([*tokens, 0], kv, by_layer=True)
            if way == "parked unawaited":
                rig.cache.park(other, kv)
                rig.expect_parked(other, rows)
            elif way == "RAM reused":
                rig.cache.park(*rig.conversation(2, chunks=7))
            with rig.arrays.streams():  # The engine computes on another stream than it restores on.
                restored.wait_for()
                rig.expect(kv, rows)
            rig.expect(seen, old_rows)


def a_graph_replays_between_plain_calls(delay: Delay) -> None:
    with _rig(vram_blocks=48, resident_tokens=_CHUNK) as rig, rig.cache.open([]) as sequence:
        tokens, rows = rig.conversation(0, chunks=4)
        kv = rig.arrays.put(rows)
        out = rig.blank(len(tokens))
        with sequence.plan(len(tokens)) as plan:
            append = plan.append({name: array[-1:] for name, array in kv.items()})
            read = plan.read(out)
            stream = _current_stream()
            stream.begin_capture()
            append()
            read()
            graph = stream.end_capture()
            delay()
            sequence.append({name: array[:-1] for name, array in kv.items()})
            with rig.arrays.streams():
                plan.advance(len(tokens) - 1)
                delay()
                graph.launch()
                sequence.park(tokens)
                rig.expect_parked(tokens, rows)
                rig.expect(out, rows)


def _current_stream() -> Any:
    import cupy

    return cupy.cuda.get_current_stream()


def _copy(to: dict[str, Any], source: dict[str, Any]) -> None:
    """Queue copies between arrays on the device. They stand for the engine's kernels."""
    for name, array in to.items():
        array.data.copy_from_device_async(source[name].data, array.nbytes, _current_stream())


def spinning_kernel() -> Delay:
    """For a real GPU: keeps the current stream busy for some tens of milliseconds."""
    import cupy

    source = 'extern "C" __global__ void spin() { for (long long end = clock64() + 50000000; clock64() < end;); }'
    kernel = cupy.RawKernel(source, "spin")
    return lambda: kernel((1,), (1,), ())


SCENARIOS = (
    park_after_a_slow_kernel,
    restore_into_rows_still_being_read,
    two_restores_through_the_same_frames,
    ram_is_reused_while_uploads_are_queued,
    other_streams_use_the_frames_of_a_queued_restore,
    closing_with_copies_queued,
    a_live_sequence_reads_what_it_just_wrote,
    rows_are_rewritten_while_a_read_is_queued,
    rows_pass_through_the_pinned_ring,
    layers_arrive_beside_the_engines_work,
    a_graph_replays_between_plain_calls,
)
