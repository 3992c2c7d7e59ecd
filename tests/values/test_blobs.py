"""The face for opaque keys. test_vllm_tier.py has its chunks."""

import numpy as np
import pytest

from strata_tiers import Config, Identity, Layout, UsageError
from strata_tiers.blocks import invariants
from strata_tiers.keyed import KeyedCache
from strata_tiers.tiers.directory import bytes_used, slab_files

from ..support.disks import flip
from ..support.engine import BLOCK, tokens


def value(size, seed=0):
    return np.random.default_rng(seed).bytes(size)


@pytest.fixture
def keyed(directory):
    caches = []

    def keyed(model="model", **settings):
        config = Config(**{"directory": directory, "block": BLOCK, "ram": 8 * BLOCK, "disk": 400 * BLOCK} | settings)
        caches.append(KeyedCache(config, Identity(model)))
        return caches[-1]

    yield keyed
    for cache in caches:
        if cache._manager.gate.is_open:
            invariants.check(cache._manager, idle=False)
        cache.close()


@pytest.mark.parametrize("size", [0, 1, BLOCK - 1, BLOCK, BLOCK + 1, 100 * BLOCK + 7])
def test_a_value_of_any_size_comes_back_through_a_small_ram_tier(keyed, size):
    cache = keyed()
    assert cache.store({b"key": value(size)}) == [b"key"]
    assert cache.get(b"key") == value(size)
    cache.close()
    assert [keyed().get(b"key"), keyed().get(b"other"), keyed("another").get(b"key")] == [value(size), None, None]


def test_without_a_disk_the_least_recently_used_goes(keyed):
    cache = keyed(directory=None, ram=40 * BLOCK)
    for seed in range(4):
        cache.store({b"%d" % seed: value(10 * BLOCK, seed)})
        assert cache.get(b"0") == value(10 * BLOCK)
    assert [cache.get(b"%d" % seed) is not None for seed in range(4)] == [True, False, True, True]


def test_a_value_that_cannot_fit_is_refused_and_evicts_nothing(keyed, directory):
    cache = keyed(disk=60 * BLOCK)
    cache.store({b"small": value(5 * BLOCK)})
    assert cache.store({b"large": value(100 * BLOCK, 1)}) == []
    cache.wait()
    assert (cache.get(b"small"), cache.stats().disk.refusals) == (value(5 * BLOCK), {"too_large": 1})
    assert bytes_used(directory) <= 60 * BLOCK


def test_values_share_a_common_start_and_a_drop_leaves_it(keyed):
    cache, start = keyed(), value(20 * BLOCK)
    for key in (b"one", b"two"):
        cache.store({key: start + key})
    cache.wait()
    assert cache.stats().disk.used_bytes == 22 * BLOCK
    assert cache.drop([b"one"]) == 3
    assert (keyed().get(b"one"), keyed().get(b"two")) == (None, start + b"two")


def test_two_writers_of_one_key_are_never_spliced(keyed):
    caches = [keyed(save="shutdown", ram=64 * BLOCK) for _ in range(2)]
    for seed, cache in enumerate(caches):
        cache.store({b"key": value(10 * BLOCK, seed)})
    for cache in caches:
        cache.wait()
    assert {cache.get(b"key") for cache in (*caches, keyed())} in ({value(10 * BLOCK)}, {value(10 * BLOCK, 1)})


def test_a_damaged_value_is_a_miss_and_can_be_stored_again(keyed, directory):
    (cache := keyed()).store({b"key": value(10 * BLOCK)})
    cache.close()
    flip(slab_files(directory)[1], 3 * BLOCK + 5)
    cache = keyed()
    assert cache.get(b"key") is None
    cache.store({b"key": value(10 * BLOCK)})
    assert cache.get(b"key") == value(10 * BLOCK)


def test_other_identities_and_the_face_for_tokens_share_its_tiers(keyed):
    for is_first in (True, False):
        cache, rows = keyed(ram=64 * BLOCK), {"k": np.full((32, 256), is_first, "uint8")}
        other, by_tokens = (
            cache.under(Identity("other")),
            cache.for_tokens(Identity("m"), Layout({"k": ((256,), "u1")})),
        )
        if is_first:
            other.store({b"key": value(5 * BLOCK)})
            by_tokens.park(tokens(32), rows)
        assert (cache.get(b"key"), other.get(b"key")) == (None, value(5 * BLOCK))
        assert by_tokens.restore([*tokens(32), 0], rows).tokens == 32 and rows["k"].all()
        assert cache.stats().ram.used_bytes == 7 * BLOCK
        cache.close()


def test_mistakes_are_named(keyed):
    (cache := keyed()).store({b"key": value(10)})
    for buffer, message in [(bytearray(9), "10 bytes"), (bytes(10), "writable"), (np.zeros(20, "u1")[::2], "contig")]:
        with pytest.raises(UsageError, match=message):
            cache.load({b"key": buffer})
