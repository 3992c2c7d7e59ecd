import logging

import cupy
import pytest

from strata_tiers import ConfigError, Layout, Part, UsageError
from strata_tiers.stress import ordering, synthetic
from strata_tiers.stress.devices import CudaArrays
from tests.support.engine import ATTENTION, BLOCK, CHUNK, EVERYTHING, tokens
from tests.test_live import append, assert_reads


@pytest.mark.parametrize("scenario", ordering.SCENARIOS)
def test_ordering(scenario, delay):
    scenario(delay)


def test_hot_blocks_are_served_from_vram(start):
    engine, ids = start(vram=16 * BLOCK), tokens(10 * CHUNK)
    assert engine.park(ids).usage.pcie_bytes == 10 * BLOCK
    usage = engine.restore([*ids, 0]).usage
    assert (usage.vram_bytes, usage.pcie_bytes, engine.stats().vram.hits) == (10 * BLOCK, 0, 10)


def test_when_the_third_piece_fails_to_pin_the_rest_works_pageable(start, standin, monkeypatch, caplog):
    monkeypatch.setattr("strata_tiers.transfer.cuda.pinning.PIECE_BYTES", 4 * BLOCK)
    standin.standin_refuse_pinning_after(2)
    engine, ids = start(vram=8 * BLOCK, ram=64 * BLOCK), tokens(30 * CHUNK)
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


def test_a_conversation_parked_under_one_split_restores_under_another(start, two_devices):
    ids, settings = tokens(90), {"block": 4 * BLOCK, "vram": 16 * BLOCK}
    layouts = [synthetic.reference_layout(stages, shrink=32) for stages in (1, 2)]
    for parker, restorer, salt in ((*layouts, "a"), (*layouts[::-1], "b")):
        with start(parker, **settings) as engine, CudaArrays(parker).streams():
            parked = engine.park(ids, salt=salt)
            assert parked.usage.pcie_bytes == parked.usage.written_bytes  # Each byte crosses to one device.
            assert len(engine.manager._devices.links) == (parker is layouts[1]) + 1
        with start(restorer, **settings) as engine, CudaArrays(restorer).streams():
            assert engine.reach(ids, salt=salt) == 90


def test_parts_may_be_split_between_the_host_and_a_device(start):
    engine, ids = start(EVERYTHING), tokens(50)
    hashes = engine.hashes(ids)
    kv = synthetic.rows(EVERYTHING, hashes)
    engine.cache.park(ids, kv | engine.to_device({"v": kv["v"]}), synthetic.state(EVERYTHING, hashes))
    assert engine.reach(ids) == 50


def test_many_small_parts(start):
    engine = start(Layout({f"layer{index}": ((3,), "float32") for index in range(60)}))
    assert engine.park(tokens(30)).tokens == engine.reach(tokens(30)) == 30


def test_an_array_on_another_stage_is_refused(start):
    engine = start(Layout({"k": Part((4,), "int8", stage=1)}))
    with pytest.raises(UsageError, match="is on device 0, and the layout says stage 1"):
        engine.cache.park([1], {"k": cupy.empty((1, 4), "int8")})


def test_more_vram_than_there_is_gets_a_clear_error(start):
    with pytest.raises(ConfigError, match="vram: device 0 has no"):
        start(ATTENTION, vram="900GiB").park(tokens(5))
