"""Ordering scenarios that need the stand-in's controls or a disk, so the stress suite cannot run them on a GPU."""

import tempfile
from unittest import mock

import pytest

from strata_tiers.stress import synthetic
from strata_tiers.stress.devices import CudaArrays
from strata_tiers.tiers import cuda
from tests.support.engine import ATTENTION, BLOCK, CHUNK, Engine, tokens
from tests.test_live import append, assert_reads

ARRAYS = CudaArrays(ATTENTION)


class OnDevice(Engine):
    to_device, to_host = staticmethod(ARRAYS.put), staticmethod(ARRAYS.get)


def through_the_pinned_ring(standin):
    standin.standin_refuse_pinning_after(0)
    with OnDevice(None, vram=0) as engine:
        first, second = tokens(8 * CHUNK), tokens(8 * CHUNK, 1)
        engine.park(first)
        out = ARRAYS.put(synthetic.blank_rows(ATTENTION, len(first)))
        engine.cache.restore([*first, 0], out)
        with ARRAYS.streams():
            engine.park(second)
        assert synthetic.same_bytes(ARRAYS.get(out)["k"], synthetic.rows(ATTENTION, engine.hashes(first))["k"])
        assert engine.reach(second) == len(second)


def a_download_takes_the_ring_from_queued_uploads(standin):
    standin.standin_refuse_pinning_after(0)
    with OnDevice(None, vram=32 * BLOCK) as engine:
        first, second = tokens(4 * CHUNK), tokens(4 * CHUNK, 1)
        rows = synthetic.rows(ATTENTION, engine.hashes(first))
        engine.cache.park(first, rows)
        out = ARRAYS.put(synthetic.blank_rows(ATTENTION, len(first)))
        engine.cache.restore([*first, 0], out)
        with ARRAYS.streams():
            engine.park(second)
        assert synthetic.same_bytes(ARRAYS.get(out)["k"], rows["k"])


def a_live_prefix_passes_through_ram(standin):
    with tempfile.TemporaryDirectory() as directory, OnDevice(directory, ram=8 * BLOCK, disk_io="mapped") as engine:
        ids = tokens(16 * CHUNK)
        engine.park(ids)
        with engine.cache.open([*ids, 0]) as sequence:
            assert_reads(engine, sequence, ids, "k")


def rows_are_fetched_ahead_as_they_are_written(standin):
    with OnDevice(None, vram=64 * BLOCK, resident_tokens=CHUNK) as engine, engine.cache.open([]) as sequence:
        ids = tokens(6 * CHUNK)
        append(engine, sequence, ids, 0, len(ids))
        out = ARRAYS.put(synthetic.blank_rows(ATTENTION, len(ids)))
        sequence.read({"k": out["k"]})
        for entry in sequence._main.entries:
            engine.manager.vram.arenas[0].forget((entry, 0))
        assert_reads(engine, sequence, ids, "v")


def rows_are_uploaded_as_they_are_written(standin):
    with OnDevice(None, vram=64 * BLOCK) as engine, engine.cache.open([]) as sequence:
        ids, arena = tokens(6 * CHUNK), engine.manager.vram.arena(0)
        append(engine, sequence, ids, 0, len(ids))
        for entry in sequence._main.entries:  # As if they had been evicted, and the next slots were idle.
            arena._by_tag.pop((entry, 0))
        assert_reads(engine, sequence, ids, "v")


def a_failed_launch_leaves_no_copy_behind(standin):
    with OnDevice(None, vram=32 * BLOCK) as engine:
        ids, launches = tokens(4 * CHUNK), [cuda.CudaDevice.move] * 2

        def failing(*arguments):
            if not launches:
                raise RuntimeError("launch failed")
            launches.pop()(*arguments)

        with mock.patch.object(cuda.CudaDevice, "move", failing), pytest.raises(RuntimeError, match="launch failed"):
            engine.park(tokens(4 * CHUNK, 1))
        engine.cache.park(ids, synthetic.rows(ATTENTION, engine.hashes(ids)))
        standin.cudaDeviceSynchronize()
        assert engine.reach(ids) == len(ids)
        engine.check()


SCENARIOS = (
    through_the_pinned_ring,
    a_download_takes_the_ring_from_queued_uploads,
    a_live_prefix_passes_through_ram,
    rows_are_fetched_ahead_as_they_are_written,
    rows_are_uploaded_as_they_are_written,
    a_failed_launch_leaves_no_copy_behind,
)
