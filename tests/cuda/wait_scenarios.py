"""Ordering scenarios that need the stand-in's controls or a disk, so the stress suite cannot run them on a GPU."""

import tempfile
from unittest import mock

import cupy
import pytest

from strata_tiers import Layout, Part
from strata_tiers.stress import synthetic
from strata_tiers.stress.devices import CudaArrays
from strata_tiers.transfer.cuda import CudaDevice, pinning, tables
from tests.conversations.test_live import append, assert_reads
from tests.support.engine import ATTENTION, BLOCK, CHUNK, TWO_CARDS, Engine, tokens

ARRAYS = CudaArrays(ATTENTION)


def small_pieces():
    return mock.patch.object(pinning, "PIECE_BYTES", BLOCK)


class OnDevice(Engine):
    to_device = staticmethod(ARRAYS.put)
    to_host = staticmethod(ARRAYS.get)


def assert_rows(engine, arrays, ids):
    found = ARRAYS.get(arrays)
    expected = engine.rows(ids)
    assert all(synthetic.same_bytes(found[name], expected[name]) for name in found)


def blank(ids):
    return ARRAYS.put(synthetic.blank_rows(ATTENTION, len(ids)))


def through_the_pinned_ring(standin):
    for vram in (0, 32 * BLOCK):
        standin.standin_refuse_pinning_after(0)
        with OnDevice(None, vram=vram) as engine:
            first = tokens(13 * CHUNK)
            second = tokens(13 * CHUNK, 1)
            engine.cache.park(first, engine.rows(first))
            out = blank(first)
            engine.cache.restore([*first, 0], out)
            with ARRAYS.streams():
                engine.park(second)
            assert_rows(engine, out, first)
            on_host = synthetic.blank_rows(ATTENTION, len(second))
            engine.cache.restore([*second, 0], on_host)
            assert_rows(engine, ARRAYS.put(on_host), second)


def a_live_prefix_passes_through_ram(standin):
    with tempfile.TemporaryDirectory() as directory, OnDevice(directory, ram=8 * BLOCK, disk_io="mapped") as engine:
        ids = tokens(16 * CHUNK)
        engine.park(ids)
        with engine.cache.open([*ids, 0]) as sequence:
            assert_reads(engine, sequence, ids, "k")


def rows_written_from_one_device_are_read_on_another(standin):
    """With a cap, the first rows are pinned and the later ones are not."""
    for pinned_ram in (None, 2 * BLOCK):
        with small_pieces(), OnDevice(None, pinned_ram=pinned_ram) as engine, engine.cache.open([]) as sequence:
            ids = tokens(3 * CHUNK)
            sequence.append({"v": engine.rows(ids)["v"]})
            sequence.append(ARRAYS.put({"k": engine.rows(ids)["k"][: 2 * CHUNK]}))
            with cupy.cuda.Device(1):
                out = {"k": cupy.empty((len(ids), 2, 4, 8), "float16")}
            sequence.append({"k": engine.rows(ids)["k"][2 * CHUNK :]})
            sequence.read(out)
            assert_rows(engine, out, ids)


def two_cards_hash_in_turns(standin):
    layout = Layout({name: Part((64,), "int8", stage=number % 2) for number, name in enumerate("abcd")})
    with OnDevice(None, layout) as engine:
        ids = tokens(3 * CHUNK)
        rows = engine.rows(ids)
        engine.cache.park(ids, rows)
        assert engine.cache.park(ids, CudaArrays(layout).put(rows)).usage.written_bytes == 0


def ram_is_unpinned_while_a_restore_is_queued(standin):
    with small_pieces(), OnDevice(None, pinned_ram=2 * BLOCK) as engine, engine.cache.open([]) as sequence:
        ids = tokens(2 * CHUNK)
        engine.cache.park(ids, engine.rows(ids))
        out = blank(ids)
        engine.cache.restore([*ids, 0], out)
        append(engine, sequence, ids, 0, len(ids))
        assert_rows(engine, out, ids)


def the_ring_of_tables_wraps_and_grows(standin):
    with mock.patch.object(tables, "HALF_BYTES", 2048), OnDevice(None) as engine, engine.cache.open([]) as sequence:
        ids = tokens(20 * CHUNK)
        sequence.append(engine.rows(ids))
        outputs = [blank(ids[:count]) for count in (*range(1, 12), len(ids))]
        for out in outputs:
            sequence.read(out, range(len(out["k"])))
        for out in outputs:
            assert_rows(engine, out, ids[: len(out["k"])])


def a_failed_launch_leaves_no_copy_behind(standin):
    """The second launch fails: in the next window on one device, or on the next device."""
    for layout in (ATTENTION, TWO_CARDS):
        with OnDevice(None, layout, vram=16 * BLOCK) as engine:
            ids = tokens(12 * CHUNK if layout is ATTENTION else 4 * CHUNK)
            launches = [CudaDevice.move_blocks]

            def failing(*arguments, launches=launches, **keywords):
                if not launches:
                    raise RuntimeError("launch failed")
                launches.pop()(*arguments, **keywords)

            other = tokens(len(ids), 1)
            kv = CudaArrays(layout).put(engine.rows(other))
            with mock.patch.object(CudaDevice, "move_blocks", failing), pytest.raises(RuntimeError, match="launch"):
                engine.cache.park(other, kv)
            engine.cache.park(ids, engine.rows(ids))
            standin.cudaDeviceSynchronize()
            on_host = synthetic.blank_rows(layout, len(ids))
            engine.cache.restore([*ids, 0], on_host)
            assert_rows(engine, ARRAYS.put(on_host), ids)
            engine.check()


SCENARIOS = (
    through_the_pinned_ring,
    a_live_prefix_passes_through_ram,
    rows_written_from_one_device_are_read_on_another,
    two_cards_hash_in_turns,
    ram_is_unpinned_while_a_restore_is_queued,
    the_ring_of_tables_wraps_and_grows,
    a_failed_launch_leaves_no_copy_behind,
)
