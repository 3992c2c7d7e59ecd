"""Parks and restores with arrays on a device: their order on its streams, its VRAM tier, and mistakes."""

import cupy
import pytest

from strata_tiers import ConfigError, Layout, Media, Part, UsageError
from strata_tiers.stress import ordering, synthetic
from strata_tiers.stress.devices import CudaArrays
from tests.support.engine import ATTENTION, BLOCK, CHUNK, EVERYTHING, tokens


@pytest.mark.parametrize("scenario", ordering.SCENARIOS)
def test_ordering(scenario, delay):
    scenario(delay)


def test_hot_blocks_are_served_from_vram(start):
    engine = start(vram=16 * BLOCK)
    ids = tokens(10 * CHUNK)
    assert engine.park(ids).usage.pcie_bytes == 10 * BLOCK
    usage = engine.restore([*ids, 0]).usage
    assert usage.vram_bytes == 10 * BLOCK
    assert usage.pcie_bytes == 0
    assert engine.stats().vram.hits == 10


def test_parts_may_be_split_between_the_host_and_a_device(start):
    engine = start(EVERYTHING)
    ids = tokens(50)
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


def test_a_head_that_was_sent_early_gives_way_to_the_match(start, monkeypatch):
    """The newest rows for the prompt's first chunks are of a shorter conversation, with other bytes."""
    monkeypatch.setattr("strata_tiers.blocks.allocator.WINDOW_BYTES", 2 * BLOCK)
    engine = start()
    ids = tokens(20 * CHUNK)
    image = [Media(4 * CHUNK - 3, 10, b"image")]
    for media, salt in (([], "text"), (image, "image")):
        engine.park(ids, media=media, salt=salt)
        assert engine.restore([*ids, 0], media=media, salt=salt).usage.ram_bytes == 20 * BLOCK
        engine.park(ids[: 6 * CHUNK], variant=1, media=media, salt=salt)
        restored = engine.restore([*ids, 0], media=media, salt=salt)
        assert restored.tokens == len(ids)
        assert restored.usage.ram_bytes > 20 * BLOCK
    with pytest.raises(UsageError, match="has 3 rows"):
        engine.cache.restore(ids, engine.to_device(engine.rows(ids[:3])), salt="text")


def test_a_park_into_full_ram_evicts_no_more_from_a_card_than_from_the_host(start, monkeypatch):
    monkeypatch.setattr("strata_tiers.blocks.opening._RING_BYTES", 2 * BLOCK)
    conversations = [tokens(count * CHUNK + 3, count) for count in (20, 21, 22, 12)]
    kept = []
    for to_device in (lambda rows: rows, CudaArrays(ATTENTION).put):
        with start(directory=None, ram=50 * BLOCK) as engine:
            for ids in (*conversations, conversations[-1][:-1]):
                engine.cache.park(ids, to_device(engine.rows(ids)))
            kept.append([engine.reach(ids) for ids in conversations])
            engine.check()
    from_host, from_card = kept
    assert from_host == from_card
    assert 0 < from_host[1] < len(conversations[1])
