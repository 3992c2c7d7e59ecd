"""What a transfer costs the host, in calls. The bus can be no busier than Python is quick."""

from contextlib import contextmanager

import cupy
import numpy as np
import pytest

from strata_tiers import Layout
from strata_tiers.stress.devices import CudaArrays
from strata_tiers.transfer.machine import Machine
from tests.support.calls import calls_in
from tests.support.engine import ATTENTION, BLOCK, CHUNK, tokens

LAYOUT = Layout({f"{kind}{layer}": ((2, 8), "int8") for layer in range(32) for kind in "kv"})
WIDE_BLOCK = 64 * 16 * 16  # 64 parts, 16 tokens.
HOST_WAITS = ("cudaEventSynchronize", "cudaStreamSynchronize", "cudaDeviceSynchronize", "cudaMemcpy", "cudaFree")


@pytest.fixture(autouse=True)
def one_schedule(schedule):
    if schedule == "random":
        pytest.skip("counts do not depend on the schedule")


@pytest.fixture
def wide(start, monkeypatch):
    """Windows and pinned pieces have as many of these small blocks as they would of 2 MiB."""
    for module in ("transfer.link", "blocks.allocator"):
        monkeypatch.setattr(f"strata_tiers.{module}.WINDOW_BYTES", 32 * WIDE_BLOCK)
    monkeypatch.setattr("strata_tiers.transfer.cuda.pinning.PIECE_BYTES", 16 * WIDE_BLOCK)
    sizes = {"block": WIDE_BLOCK, "ram": 8192 * WIDE_BLOCK, "disk": 8192 * WIDE_BLOCK, "vram": 0}
    return lambda **settings: start(LAYOUT, machine=Machine(threads=False), **sizes | settings)


def by_head(count, names=LAYOUT.per_token, seed=0):
    """Arrays shaped (heads, tokens, width), as transformers keeps them."""
    rng = np.random.default_rng(seed)
    arrays = CudaArrays(LAYOUT).put({name: rng.integers(0, 99, (2, count, 8), np.int8) for name in names})
    return {name: array.transpose(1, 0, 2) for name, array in arrays.items()}


@contextmanager
def counting(standin, *names):
    counts = {name: standin.standin_count(name.encode()) for name in names}
    yield counts
    counts.update({name: standin.standin_count(name.encode()) - before for name, before in counts.items()})


@pytest.mark.parametrize("vram_blocks", [0, 64, 1024], ids=["direct", "staged", "cached"])
@pytest.mark.parametrize("on_disk", [True, False], ids=["with_disk", "ram_only"])
def test_a_block_costs_a_few_calls(wide, vram_blocks, on_disk):
    engine, blocks = wide(vram=vram_blocks * WIDE_BLOCK, **({} if on_disk else {"directory": None})), 512
    ids, kv = np.array(tokens(16 * blocks + 1)), by_head(16 * blocks)
    engine.cache.park(ids[1:17], kv)  # Opens the device.
    assert calls_in(lambda: engine.cache.park(ids[:-1], kv)) <= 60 * blocks
    assert calls_in(lambda: engine.cache.restore(ids, kv)) <= 20 * blocks
    assert engine.stats().usage.tokens_restored == 16 * blocks


@pytest.mark.parametrize("blocks", [32, 2048])
def test_a_layers_read_or_append_costs_a_few_calls_at_any_length(wide, blocks):
    engine, length = wide(vram=16 * WIDE_BLOCK, resident_tokens=64), 16 * blocks
    layers = [by_head(length, (f"k{layer}", f"v{layer}")) for layer in range(3)]
    numbers = np.random.default_rng(0).integers(0, length - 8, 256)
    on_device = cupy.asarray(numbers)
    with engine.cache.open([]) as sequence:
        for layer in layers:
            sequence.append({name: rows[: length - 8] for name, rows in layer.items()})
            sequence.read(layer)
        one_token = {name: rows[:1] for name, rows in layers[0].items()}
        for call in (
            lambda: sequence.append(one_token),
            lambda: sequence.read(layers[0]),
            lambda: sequence.read(layers[1], slice(5, -5)),
            lambda: sequence.read(layers[1], numbers),
            lambda: sequence.read(layers[1], on_device),
            lambda: sequence.read(layers[1], on_device, check=False),
        ):
            assert calls_in(call) <= 200


def test_a_window_is_one_copy_one_kernel_and_two_events(start, standin):
    engine, ids = start(vram=128 * BLOCK), tokens(40 * CHUNK)
    engine.cache.park(ids, kv := engine.rows(ids))
    engine.reach(tokens(3, 1))  # Opens the device.
    kv = engine.to_device(kv)
    with counting(standin, "cudaMemcpyAsync", "cuLaunchKernel", "cudaEventRecord", "pageable copies") as counts:
        assert engine.cache.restore([*ids, 0], kv).tokens == len(ids)
    assert list(counts.values()) == [2, 1, 2, 0]  # The other copy is of the table.


def test_unchecked_reads_and_appends_are_one_launch_and_the_host_never_waits(wide, standin):
    engine, kv = wide(vram=64 * WIDE_BLOCK), by_head(100)
    numbers, one_token = cupy.asarray(np.arange(50)), {name: rows[:1] for name, rows in kv.items()}
    with engine.cache.open([]) as sequence:
        sequence.append(kv)
        with counting(standin, "cuLaunchKernel", "pageable copies", *HOST_WAITS) as counts:
            for _ in range(20):  # Past the end of a block.
                sequence.append(one_token)
                sequence.read(kv, numbers, check=False)
    assert counts.pop("cuLaunchKernel") == 40
    assert not any(counts.values())


def test_rows_that_are_stored_do_not_cross_the_bus(start):
    engine, ids = start(ATTENTION), tokens(12 * CHUNK)
    engine.cache.park(ids[: 10 * CHUNK], engine.rows(ids))
    parked = engine.park(ids)
    assert parked.usage.pcie_bytes == parked.usage.written_bytes == 2 * BLOCK
    assert engine.park(ids).usage.pcie_bytes == 0
    assert engine.park(ids, variant=1).usage.pcie_bytes == 12 * BLOCK
