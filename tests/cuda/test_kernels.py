"""The kernels against numpy and the xxhash package, at every stride and alignment."""

import logging
import random

import cupy
import numpy as np
import pytest
import xxhash

from strata_tiers import Layout
from strata_tiers.transfer.cuda import CudaDevice
from tests.support.arrays import strided
from tests.support.engine import BLOCK, CHUNK, EVERYTHING, tokens


def twin_on_device(view):
    """A device array with the strides and the alignment of a numpy view, and the allocation behind it."""
    base = view.base
    whole = cupy.asarray(base)
    offset = view.ctypes.data - base.ctypes.data
    return cupy.ndarray(view.shape, view.dtype, whole.data + offset, view.strides), whole


@pytest.mark.parametrize("vram", [0, 32 * BLOCK], ids=["direct", "staged"])
def test_any_array_is_parked_hashed_restored_and_streamed_as_numpy_sees_it(start, vram):
    rng = random.Random(0)
    for _ in range(25):
        view = strided(rng)
        ids = tokens(len(view))
        layout = Layout({"k": (view.shape[1:], str(view.dtype))})
        array, whole = twin_on_device(view)
        expected = view.base.copy()
        with start(layout, directory=None, vram=vram, block=4 * BLOCK) as engine:
            engine.cache.park(ids, {"k": array})
            assert engine.cache.park(ids, {"k": view}).usage.written_bytes == 0  # The host finds the same keys.
            view[...] = 0
            whole.set(view.base)
            assert engine.cache.restore([*ids, 0], {"k": array}).tokens == len(ids)
            assert np.array_equal(whole.get(), expected)
            with engine.cache.open([]) as sequence:
                sequence.append({"k": array})
                whole.set(view.base)
                sequence.read({"k": array})
            assert np.array_equal(whole.get(), expected)


@pytest.mark.parametrize("size", [1, 240, 241, 255, 256, 257, 1023, 1024, 1025, 1088, 2048, 3 * BLOCK + 1, 300_001])
def test_digests_are_xxh3s(start, size):
    two_parts = Layout({"a": ((size // 3 + 1,), "uint8"), "b": ((size,), "uint8")})
    for layout in (Layout({"k": ((size,), "uint8")}), two_parts):
        with start(layout, directory=None, ram=2**22) as engine:
            engine.park([7])
            (chunk,) = (entry for entry in engine.shared.tree.entries.values() if entry.size)
            rows = b"".join(array.tobytes() for array in engine.rows([7]).values())
            assert chunk.digest == xxhash.xxh3_128_digest(rows)


def test_digests_take_several_launches_when_scratch_is_short(start, monkeypatch):
    monkeypatch.setattr("strata_tiers.transfer.digests.MOST_SCRATCH_BYTES", 2560)
    engine = start()
    ids = tokens(25 * CHUNK + 3)
    engine.cache.park(ids, engine.rows(ids))
    assert engine.park(ids).usage.pcie_bytes == 0


def test_a_device_whose_digests_are_wrong_is_not_asked_again(start, monkeypatch, caplog):
    launches = []
    monkeypatch.setattr(CudaDevice, "digest", lambda *arguments: launches.append(arguments))
    engine = start(EVERYTHING)
    ids = tokens(90)
    with caplog.at_level(logging.WARNING):
        engine.park(ids)
    assert "digests differ from the host's" in caplog.text
    assert len(launches) == 1
    assert engine.stats().vram.refusals == {"digests": 1}
    assert engine.cache.park(ids, engine.rows(ids)).usage.written_bytes == 0
    assert engine.reach(ids) == 90


@pytest.mark.parametrize("dtype", ["int64", "int32", "uint32", "int16"])
@pytest.mark.parametrize("step", [1, 2])
def test_row_numbers_may_be_on_the_device(start, dtype, step):
    engine = start(vram=16 * BLOCK, resident_tokens=CHUNK)
    ids = tokens(100)
    numbers = np.array([99, 0, 100, 17, -1, 17, 30_000, 90]).astype(dtype)[::step]
    is_valid = (numbers >= 0) & (numbers < 100)
    expected = engine.rows(ids)["v"][np.where(is_valid, numbers, 0)]
    expected[~is_valid] = 0
    with engine.cache.open([]) as sequence:
        sequence.append(engine.to_device(engine.rows(ids)))
        out = engine.to_device({"v": np.ones_like(expected)})
        on_device, _ = twin_on_device(numbers)
        sequence.read(out, on_device if dtype != "int16" else cupy.asarray(numbers.copy()), check=False)
    assert engine.to_host(out)["v"].tobytes() == expected.tobytes()


def test_a_card_with_no_memory_left_leaves_the_digests_to_the_host(start, monkeypatch):
    engine = start()
    ids = tokens(200 * CHUNK)
    engine.park(tokens(3, 1))  # Opens the device.
    rows = engine.rows(ids)
    kv = engine.to_device(rows)
    allocate = CudaDevice.allocate
    monkeypatch.setattr(CudaDevice, "allocate", lambda device, size, **how: allocate(device, 1 << 50, **how))
    assert engine.cache.park(ids, kv).tokens == len(ids)
    assert engine.cache.park(ids, rows).usage.written_bytes == 0
