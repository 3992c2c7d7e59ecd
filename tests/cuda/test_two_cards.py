"""A model whose layers are on two cards."""

import random

import cupy
import numpy as np
import pytest
import xxhash

from strata_tiers import Layout, Part
from strata_tiers.stress import synthetic
from strata_tiers.stress.devices import CudaArrays, cuda_devices
from strata_tiers.tiers.ram import RamArena
from strata_tiers.transfer.cuda import CudaDevice, Pinning
from strata_tiers.transfer.digests import CardArrays, Hasher, digests_of
from strata_tiers.transfer.jobs import Pattern, Piece
from strata_tiers.transfer.views import Views, describe
from tests.support import cuda
from tests.support.engine import BLOCK, tokens


def pipeline(stages, layers=8, width=64):
    """A layout with half of its layers on each card. Without `stages`, it does not say where they are."""
    parts = {}
    for layer in range(layers):
        stage = layer * 2 // layers if stages else None
        for kind in "kv":
            parts[f"{kind}{layer}"] = Part((width,), "int8", stage=stage)
    return Layout(parts)


def test_a_conversation_parked_under_one_split_restores_under_another(start, two_devices):
    ids = tokens(90)
    settings = {"block": 4 * BLOCK, "vram": 16 * BLOCK}
    one_card = synthetic.reference_layout(1, shrink=32)
    two_cards = synthetic.reference_layout(2, shrink=32)
    for parker, restorer, salt in ((one_card, two_cards, "a"), (two_cards, one_card, "b")):
        with start(parker, **settings) as engine, CudaArrays(parker).streams():
            parked = engine.park(ids, salt=salt)
            assert parked.usage.pcie_bytes == parked.usage.written_bytes  # Each byte crosses to one device.
            assert len(engine.manager._devices.links) == (2 if parker is two_cards else 1)
        with start(restorer, **settings) as engine, CudaArrays(restorer).streams():
            assert engine.reach(ids, salt=salt) == 90
            assert engine.park(ids, salt=salt).usage.written_bytes == 0


def test_digests_taken_in_turns_are_xxh3s_wherever_the_cards_pieces_meet():
    """With one card, three of the cache's devices are opened on it, each with a stream of its own."""
    rng = random.Random(0)
    arena = RamArena(1, BLOCK)
    numbers = sorted(number % len(cuda_devices()) for number in range(3))
    devices = [CudaDevice(number, Pinning(arena, None, None, None)) for number in numbers]
    hashers = [Hasher(device) for device in devices]
    data = np.frombuffer(rng.randbytes(1 << 14), np.uint8)
    arrays = []
    for number in numbers:
        with cupy.cuda.Device(number):
            arrays.append(cupy.asarray(data))
            cupy.cuda.runtime.deviceSynchronize()
    entries = []
    expected = []
    for _ in range(150):
        pieces = []
        flat = b""
        while len(flat) <= 240 or rng.random() < 0.7:  # The kernels hash only entries of over 240 bytes.
            size = rng.choice([1, 7, 8, 60, 64, 65, 1000, 1024, 2048, rng.randint(1, 5000)])
            start = rng.randrange(64)
            pieces.append(Piece(rng.randrange(3), len(flat), size, start))
            flat += data[start : start + size].tobytes()
        entries.append((0, Pattern(pieces), 0))
        expected.append(xxhash.xxh3_128_digest(flat))
    cards = [
        CardArrays(hasher, Views({view: describe(array).view}), hasher.device.upload_stream)
        for view, (hasher, array) in enumerate(zip(hashers, arrays, strict=True))
    ]
    assert digests_of(cards, entries) == expected
    for device in devices:
        with device:
            device.close()


@pytest.mark.parametrize("width", [1024, 1001])
def test_parking_a_stored_conversation_again_moves_under_a_hundredth_of_it(start, standin, width):
    """The stand-in counts all that crosses a bus: tables and the cards' handovers too."""
    layout = pipeline(True, layers=32, width=width)
    ids = tokens(100)
    engine = start(layout, directory=None, block="2MiB", ram="64MiB")
    rows = engine.rows(ids)
    size = engine.cache.park(ids, rows).usage.written_bytes
    kv = engine.to_device(rows)
    engine.cache.park(tokens(1, 1), kv)  # Opens the devices.
    cupy.cuda.runtime.deviceSynchronize()
    before = standin.standin_count(b"bus bytes")
    usage = engine.cache.park(ids, kv).usage
    share = (standin.standin_count(b"bus bytes") - before) / size
    print(f"{share:.2%} of the conversation crossed a bus")
    assert usage.written_bytes == usage.pcie_bytes == 0
    assert 0 < share < 0.01


@pytest.mark.parametrize("pinned_ram", [None, 0])
def test_both_cards_copies_are_queued_before_the_host_waits_for_either(start, standin, pinned_ram, monkeypatch):
    engine = start(pipeline(True), directory=None, pinned_ram=pinned_ram)
    ids = tokens(48)
    engine.park(tokens(4, 1))
    cards = []
    bytes_crossed = []  # Over the first card's bus, as each card's copy is queued.
    move_blocks = CudaDevice.move_blocks

    def noting(device, *arguments, **keywords):
        cards.append(device.index)
        bytes_crossed.append(standin.standin_count(b"bus bytes 0") - before)
        move_blocks(device, *arguments, **keywords)

    monkeypatch.setattr(CudaDevice, "move_blocks", noting)
    kv = engine.to_device(engine.rows(ids))
    standin.standin_schedule(cuda.LAZY, 0)  # Nothing runs until the host waits for it.
    before = standin.standin_count(b"bus bytes 0")
    engine.cache.park(ids, kv)
    assert cards == [0, 1]
    assert bytes_crossed[0] == bytes_crossed[1]


def test_each_cards_arena_fits_only_its_own_parts(start, two_devices):
    def capacity(layout):
        with start(layout, directory=None, vram="auto", resident_tokens=4096) as engine:
            engine.park(tokens(4))
            return engine.stats().vram.capacity_bytes

    assert capacity(pipeline(True)) <= 1.01 * capacity(pipeline(False))


@pytest.mark.parametrize("stages", [True, False], ids=["declared", "learnt"])
def test_each_cards_window_has_only_its_own_parts(start, two_devices, stages):
    engine = start(pipeline(stages), vram=16 * BLOCK)
    ids = tokens(200)
    arrays = CudaArrays(pipeline(True))
    rows = arrays.put(engine.rows(ids))
    with engine.cache.open([]) as sequence:
        for first, end in ((0, 10), (10, 200)):
            for name in rows:
                sequence.append({name: rows[name][first:end]})
        out = arrays.put({name: np.zeros((96, 64), "int8") for name in rows})
        for name in rows:
            sequence.read({name: out[name]}, range(104, 200))
        assert sequence.usage.vram_bytes == 96 * 16 * 64  # Twelve blocks on each card hold 96 rows of eight parts.
    assert all(np.array_equal(found, engine.rows(ids)[name][104:]) for name, found in arrays.get(out).items())
