"""When only some of the RAM tier is pinned, or none: by the config's cap, or because CUDA refuses, as under WSL2."""

import logging
import random
from concurrent.futures import ThreadPoolExecutor

import cupy
import numpy as np
import pytest

from strata_tiers.stress.devices import CudaArrays, cuda_devices
from tests.conversations.test_live import ROW_BYTES, append, assert_reads
from tests.support.engine import ATTENTION, AWKWARD, BLOCK, CHUNK, TWO_CARDS, tokens

PIECE = 4 * BLOCK


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr("strata_tiers.transfer.cuda.pinning.PIECE_BYTES", PIECE)


def pinned_pieces(engine):
    return int(engine.manager._devices._pinning.is_pinned.sum())


def is_all_pinned(sequence):
    residents = sequence._streamer._residents.values()
    return not any(resident.has_pageable_rows(sequence._parts.values()) for resident in residents)


def test_when_the_third_piece_fails_to_pin_the_rest_works_pageable(start, standin, caplog):
    standin.standin_refuse_pinning_after(2)
    engine = start(vram=8 * BLOCK, ram=64 * BLOCK)
    ids = tokens(30 * CHUNK)
    with caplog.at_level(logging.WARNING):
        engine.park(ids[:-20])
    assert "pinned only" in caplog.text
    assert standin.standin_peek_error() == 0
    assert engine.stats().vram.refusals == {"pinning": 1}
    assert engine.reach(ids) == len(ids) - 20
    with engine.cache.open(ids) as sequence:
        append(engine, sequence, ids, sequence.tokens, len(ids))
        assert_reads(engine, sequence, ids, "k")
        assert_reads(engine, sequence, ids, "v", [5, 400, 470])


@pytest.mark.parametrize("pinned_ram", [0, 3 * PIECE])
@pytest.mark.parametrize("vram", [0, 24 * BLOCK])
@pytest.mark.parametrize("layout", [ATTENTION, AWKWARD], ids=["attention", "awkward"])
def test_random_calls_give_the_same_bytes_through_the_ring(start, layout, vram, pinned_ram, monkeypatch, request):
    monkeypatch.setattr("strata_tiers.transfer.bounce.HALF_BYTES", 2 * BLOCK)
    rng = random.Random(request.node.name)
    ids = tokens(200)
    engine = start(layout, vram=vram, resident_tokens=30, pinned_ram=pinned_ram)
    engine.park(ids)
    with engine.cache.open([*ids, 0]) as sequence:
        for _ in range(25):
            name = rng.choice(list(layout.per_token))
            length = len(ids)
            choice = rng.random()
            rows = length // layout.per_token[name].every
            if choice < 0.25:
                ids += tokens(rng.choice([1, 4, 90]), rng.getrandbits(30))
                append(engine, sequence, ids, length, len(ids))
            elif choice < 0.35:
                del ids[max(20, length - rng.randrange(60)) :]
                sequence.truncate(len(ids))
            elif choice < 0.7:
                assert_reads(engine, sequence, ids, name, rng.choice([None, slice(rng.randrange(rows), rows)]))
            else:
                assert_reads(engine, sequence, ids, name, rng.choices(range(rows), k=rng.choice([3, 150])))
        sequence.park(ids)
    assert engine.reach(ids) >= len(ids) - 3
    assert pinned_pieces(engine) * PIECE == pinned_ram
    assert not engine.stats().vram.refusals


def test_bad_numbers_on_the_card_give_zeros_and_a_dense_read_fills_the_window(start):
    engine = start(vram=24 * BLOCK, resident_tokens=32, pinned_ram=0)
    ids = tokens(100)
    engine.park(ids)
    with engine.cache.open([*ids, 0]) as sequence:
        out = engine.to_device({"k": np.ones((3, 2, 4, 8), "float16")})
        sequence.read(out, cupy.asarray(np.array([-1, 70, 100])), check=False)
        zeros = bytes(ROW_BYTES)
        assert engine.to_host(out)["k"].tobytes() == zeros + engine.rows(ids)["k"][70].tobytes() + zeros
        for _ in range(2):
            assert_reads(engine, sequence, ids, "k")
        assert sequence.usage.vram_bytes == 32 * ROW_BYTES


@pytest.mark.parametrize("limit", ["config", "cuda"])
def test_a_live_sequence_takes_pinned_ram_from_parked_conversations(start, limit, request):
    engine = start(pinned_ram=4 * PIECE if limit == "config" else None)
    parked = tokens(30 * CHUNK)
    first = tokens(12 * CHUNK, 1)
    second = tokens(12 * CHUNK, 2)
    if limit == "cuda":
        engine.park(parked[: 16 * CHUNK])
        engine.manager._devices._pinning._free_spare()
        request.getfixturevalue("standin").standin_pin_at_most(0)
    engine.park(parked)
    with engine.cache.open([]) as later:
        with engine.cache.open([]) as earlier:
            append(engine, earlier, first, 0, len(first))
            append(engine, later, second, 0, len(second))
            assert is_all_pinned(earlier)
            assert not is_all_pinned(later)
            assert engine.reach(parked) == len(parked)  # A restore takes nothing back.
            assert_reads(engine, earlier, first, "k")
        assert_reads(engine, later, second, "k")
        assert is_all_pinned(later)
    assert engine.reach(parked) == len(parked)
    assert pinned_pieces(engine) == 4


def test_the_cap_holds_in_cudas_own_count(start, standin):
    before = standin.standin_registered_bytes()
    start(pinned_ram=5 * PIECE - 1).park(tokens(40 * CHUNK))
    assert standin.standin_registered_bytes() - before == 4 * PIECE


def test_a_second_card_opens_after_cuda_has_refused_to_pin_more(start, standin):
    layout = TWO_CARDS
    ids = tokens(200 * CHUNK)
    engine = start(layout)
    kv = CudaArrays(layout).put(engine.rows(ids))
    with engine.cache.open([]) as sequence:
        sequence.append({"k": kv["k"][:1]})
        standin.standin_pin_at_most(8 * PIECE)
        sequence.append({"k": kv["k"][1:]})
        sequence.append({"v": kv["v"]})
        assert_reads(engine, sequence, ids, "v")
    assert engine.stats().vram.refusals == {"pinning": 1}


def test_threads_trade_pinned_ram_while_others_park_and_restore(start):
    layout = TWO_CARDS if len(cuda_devices()) > 1 else ATTENTION
    engine = start(layout, pinned_ram=3 * PIECE, vram=16 * BLOCK, resident_tokens=CHUNK)

    def work(seed):
        with CudaArrays(layout).streams():
            for turn in range(6):
                ids = tokens(7 * CHUNK + turn, 10 * seed + turn)
                engine.park(ids)
                assert engine.reach(ids) == len(ids)
                with engine.cache.open(ids[:-20]) as sequence:
                    append(engine, sequence, ids, sequence.tokens, len(ids))
                    assert_reads(engine, sequence, ids, "v" if turn % 2 else "k")

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))
    assert pinned_pieces(engine) == 3


def test_pieces_that_cuda_refused_in_an_exchange_are_asked_for_again(start, standin):
    engine = start()
    ids = tokens(8 * CHUNK, 1)
    standin.standin_refuse_pinning_after(2)
    engine.park(tokens(12 * CHUNK))
    with engine.cache.open([]) as sequence:
        standin.standin_refuse_pinning_after(0)
        append(engine, sequence, ids, 0, 7 * CHUNK)
        assert pinned_pieces(engine) == 0
        append(engine, sequence, ids, 7 * CHUNK, 8 * CHUNK)
        assert pinned_pieces(engine) == 2
        assert_reads(engine, sequence, ids, "k")
