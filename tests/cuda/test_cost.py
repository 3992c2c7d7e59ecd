"""What a transfer costs the host, in calls. The bus can be no busier than Python is quick."""

import cProfile
from contextlib import contextmanager

import cupy
import numpy as np
import pytest

from strata_tiers import Layout, Part
from strata_tiers.stress.devices import CudaArrays
from strata_tiers.transfer.cuda import CudaDevice
from strata_tiers.transfer.machine import Machine
from tests.cuda.graphs import captured
from tests.support.calls import calls_in
from tests.support.engine import ATTENTION, BLOCK, CHUNK, tokens

LAYOUT = Layout({f"{kind}{layer}": ((2, 8), "int8") for layer in range(32) for kind in "kv"})
PIPELINE = Layout({name: Part((2, 8), "int8", stage=int(name[1:]) // 16) for name in LAYOUT.per_token})
WIDE_BLOCK = 64 * 16 * 16  # 64 parts, 16 tokens.
HOST_WAITS = ("cudaEventSynchronize", "cudaStreamSynchronize", "cudaDeviceSynchronize", "cudaMemcpy", "cudaFree")


@pytest.fixture(autouse=True)
def one_schedule(schedule):
    if schedule == "random":
        pytest.skip("counts do not depend on the schedule")


@pytest.fixture
def wide(start, monkeypatch):
    """Windows, rings and pinned pieces have as many of these small blocks as they would of 2 MiB."""
    for module in ("transfer.link", "blocks.allocator"):
        monkeypatch.setattr(f"strata_tiers.{module}.WINDOW_BYTES", 32 * WIDE_BLOCK)
    monkeypatch.setattr("strata_tiers.transfer.cuda.pinning.PIECE_BYTES", 16 * WIDE_BLOCK)
    monkeypatch.setattr("strata_tiers.blocks.opening._RING_BYTES", 16 * WIDE_BLOCK)
    sizes = {"block": WIDE_BLOCK, "ram": 8192 * WIDE_BLOCK, "disk": 8192 * WIDE_BLOCK, "vram": 0}
    return lambda layout=LAYOUT, **settings: start(layout, machine=Machine(threads=False), **sizes | settings)


def by_head(count, names=LAYOUT.per_token, seed=0, layout=LAYOUT):
    """Arrays shaped (heads, tokens, width), as transformers keeps them."""
    rng = np.random.default_rng(seed)
    arrays = CudaArrays(layout).put({name: rng.integers(0, 99, (2, count, 8), np.int8) for name in names})
    return {name: array.transpose(1, 0, 2) for name, array in arrays.items()}


@contextmanager
def counting(standin, *names):
    """Yields a dict which, after the `with`, says how often the stand-in saw each of the named things within it."""
    counts = {name: standin.standin_count(name.encode()) for name in names}
    yield counts
    counts.update({name: standin.standin_count(name.encode()) - before for name, before in counts.items()})


MACHINES = {
    "with_disk": {},
    "ram_only": {"directory": None},
    "ram_only_and_full": {"directory": None, "ram": 544 * WIDE_BLOCK},
    "two_cards": {"layout": PIPELINE},
    "not_pinned": {"pinned_ram": 0},
}


@pytest.mark.parametrize("vram_blocks", [0, 64, 1024], ids=["direct", "staged", "cached"])
@pytest.mark.parametrize("machine", MACHINES)
def test_a_block_costs_a_few_calls(wide, vram_blocks, machine, request):
    if machine == "two_cards":
        request.getfixturevalue("two_devices")
    engine = wide(vram=vram_blocks * WIDE_BLOCK, **MACHINES[machine])
    blocks = 512
    ids = np.array(tokens(16 * blocks + 1))
    kv = by_head(16 * blocks, layout=engine.layout)
    first_ids = ids[1:] if machine == "ram_only_and_full" else ids[1:17]  # Enough to fill RAM, or one block.
    engine.cache.park(first_ids, kv)  # Opens the devices.
    park_calls = calls_in(lambda: engine.cache.park(ids[:-1], kv)) / blocks
    restore_calls = calls_in(lambda: engine.cache.restore(ids, kv)) / blocks
    print(f"calls a block: {restore_calls:.0f} to restore, and {park_calls:.0f} to park")
    assert engine.stats().usage.tokens_restored == 16 * blocks
    calls_to_evict = 40 if machine == "ram_only_and_full" else 0
    assert restore_calls <= 20
    assert park_calls <= 60 + calls_to_evict


def test_the_first_copy_of_a_restore_waits_for_no_more_calls_at_eight_times_the_length(wide, monkeypatch):
    engine = wide(vram=64 * WIDE_BLOCK)
    profiles = []
    monkeypatch.setattr(CudaDevice, "copy", lambda *arguments, **keywords: profiles[-1].disable())
    for blocks in (256, 256, 2048):  # The first opens the device.
        ids = np.array(tokens(16 * blocks + 1, len(profiles)))
        kv = by_head(16 * blocks)
        engine.cache.park(ids[:-1], dict.fromkeys(kv, np.zeros((16 * blocks, 2, 8), np.int8)))
        profiles.append(cProfile.Profile())
        with profiles[-1]:
            assert engine.cache.restore(ids, kv).tokens == 16 * blocks
    _, short, long = (sum(entry.callcount for entry in profile.getstats()) for profile in profiles)
    print(f"calls before the first copy: {short} and {long}")
    assert long <= 1.1 * short


@pytest.mark.parametrize("blocks", [32, 1024, 4096])
def test_a_read_from_ram_that_is_not_pinned_costs_a_few_calls_for_each_window(wide, blocks):
    engine = wide(vram=16 * WIDE_BLOCK, resident_tokens=64, pinned_ram=0)
    length = 16 * blocks
    layer = by_head(length, ("k0", "v0"))
    numbers = cupy.asarray(np.random.default_rng(0).integers(0, length, 256))
    windows = -(-length * 32 // (32 * WIDE_BLOCK))  # A layer has 32 bytes a token. A window stands for 64 MiB.
    with engine.cache.open([]) as sequence:
        sequence.append(layer)
        dense = calls_in(lambda: sequence.read(layer))
        sparse = calls_in(lambda: sequence.read(layer, numbers, check=False))
    print(f"calls: {dense / windows:.0f} for each window of a dense read, and {sparse} for a sparse read")
    assert dense <= 600 * windows
    assert sparse <= 600


@pytest.mark.parametrize("layers", [1, 32])
def test_advancing_a_plan_costs_a_few_calls_for_any_number_of_layers(wide, standin, layers):
    engine = wide(vram=64 * WIDE_BLOCK, resident_tokens=64)
    numbers = cupy.asarray(np.arange(8))
    with engine.cache.open([]) as sequence, sequence.plan(100) as plan, cupy.cuda.Stream() as stream:
        launches = []
        for layer in range(layers):
            names = (f"k{layer}", f"v{layer}")
            launches += [plan.append(by_head(1, names)), plan.read(by_head(8, names), numbers)]
        graph = captured(stream, launches)
        plan.advance(0)
        calls = []
        with counting(standin, "pageable copies", "cuLaunchKernel", *HOST_WAITS) as counts:
            for position in range(1, 40):  # Past the ends of two blocks.
                graph.launch()
                calls.append(calls_in(lambda position=position: plan.advance(position)))
    print(f"calls between two replays: {max(calls)}")
    assert max(calls) <= 100
    assert not any(counts.values())


@pytest.mark.parametrize("blocks", [32, 2048])
def test_a_layers_read_or_append_costs_a_few_calls_at_any_length(wide, blocks):
    engine = wide(vram=16 * WIDE_BLOCK, resident_tokens=64)
    length = 16 * blocks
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
            calls = calls_in(call)
            print(f"calls for a layer: {calls}")
            assert calls <= 200


def test_a_window_is_one_copy_one_kernel_and_two_events(start, standin):
    engine = start(vram=128 * BLOCK)
    ids = tokens(40 * CHUNK)
    kv = engine.rows(ids)
    engine.cache.park(ids, kv)
    engine.reach(tokens(3, 1))  # Opens the device.
    kv = engine.to_device(kv)
    with counting(standin, "cudaMemcpyAsync", "cuLaunchKernel", "cudaEventRecord", "pageable copies") as counts:
        assert engine.cache.restore([*ids, 0], kv).tokens == len(ids)
    assert counts == {
        "cudaMemcpyAsync": 2,  # The other copy is of the table.
        "cuLaunchKernel": 1,
        "cudaEventRecord": 2,
        "pageable copies": 0,
    }


def test_unchecked_reads_and_appends_are_one_launch_and_the_host_never_waits(wide, standin):
    engine = wide(vram=64 * WIDE_BLOCK)
    kv = by_head(100)
    numbers = cupy.asarray(np.arange(50))
    one_token = {name: rows[:1] for name, rows in kv.items()}
    with engine.cache.open([]) as sequence:
        sequence.append(kv)
        with counting(standin, "cuLaunchKernel", "pageable copies", *HOST_WAITS) as counts:
            for _ in range(20):  # Past the end of a block.
                sequence.append(one_token)
                sequence.read(kv, numbers, check=False)
    assert counts.pop("cuLaunchKernel") == 40
    assert not any(counts.values())


def test_rows_that_are_stored_do_not_cross_the_bus(start):
    engine = start(ATTENTION)
    ids = tokens(12 * CHUNK)
    engine.cache.park(ids[: 10 * CHUNK], engine.rows(ids))
    parked = engine.park(ids)
    assert parked.usage.pcie_bytes == parked.usage.written_bytes == 2 * BLOCK
    assert engine.park(ids).usage.pcie_bytes == 0
    assert engine.park(ids, variant=1).usage.pcie_bytes == 12 * BLOCK
