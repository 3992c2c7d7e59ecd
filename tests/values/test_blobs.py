"""Values of any size. tests/engines/vllm/test_tier.py covers the other store, for chunks."""

import numpy as np
import pytest

from strata_tiers import Config, Identity, Layout, TieredCache, UsageError
from strata_tiers.blocks import invariants
from strata_tiers.tiers.directory import bytes_used, slab_files

from ..support.blobs import Blobs
from ..support.disks import flip
from ..support.engine import BLOCK, tokens


def value(size, seed=0):
    return np.random.default_rng(seed).bytes(size)


@pytest.fixture
def blobs(directory):
    """Opens stores of blobs on the test's directory. Each that is still open at the end has its invariants checked."""
    caches = []

    def blobs(model="model", **settings):
        config = Config(**{"directory": directory, "block": BLOCK, "ram": 8 * BLOCK, "disk": 400 * BLOCK} | settings)
        caches.append(Blobs(config, model))
        return caches[-1]

    yield blobs
    for cache in caches:
        if cache.backend._manager.gate.is_open:
            invariants.check(cache.backend._manager, idle=False)
        cache.close()


@pytest.mark.parametrize("size", [0, 1, BLOCK - 1, BLOCK, BLOCK + 1, 100 * BLOCK + 7])
def test_a_value_of_any_size_comes_back_through_a_small_ram_tier(blobs, size):
    cache = blobs()
    assert cache.put(b"key", value(size))
    assert cache.get(b"key") == value(size)
    cache.close()
    assert blobs().get(b"key") == value(size)
    assert blobs().get(b"other") is None
    assert blobs("another").get(b"key") is None


def test_without_a_disk_the_least_recently_used_goes(blobs):
    cache = blobs(directory=None, ram=40 * BLOCK)
    for seed in range(4):
        cache.put(b"%d" % seed, value(10 * BLOCK, seed))
        assert cache.get(b"0") == value(10 * BLOCK)
    assert [cache.get(b"%d" % seed) is not None for seed in range(4)] == [True, False, True, True]


def test_a_value_that_cannot_fit_is_refused_and_evicts_nothing(blobs, directory):
    cache = blobs(disk=60 * BLOCK)
    cache.put(b"small", value(5 * BLOCK))
    assert not cache.put(b"large", value(100 * BLOCK, 1))
    cache.wait()
    assert cache.get(b"small") == value(5 * BLOCK)
    assert cache.stats().disk.refusals == {"too_large": 1}
    assert bytes_used(directory) <= 60 * BLOCK


def test_values_share_a_common_start_and_a_drop_leaves_it(blobs):
    cache = blobs()
    start = value(20 * BLOCK)
    for key in (b"one", b"two"):
        cache.put(key, start + key)
    cache.wait()
    assert cache.stats().disk.used_bytes == 22 * BLOCK
    assert cache.drop([b"one"]) == 3
    assert blobs().get(b"one") is None
    assert blobs().get(b"two") == start + b"two"


def test_two_writers_of_one_key_are_never_spliced(blobs):
    caches = [blobs(save="shutdown", ram=64 * BLOCK) for _ in range(2)]
    for seed, cache in enumerate(caches):
        cache.put(b"key", value(10 * BLOCK, seed))
    for cache in caches:
        cache.wait()
    found = {cache.get(b"key") for cache in (*caches, blobs())}
    assert found in ({value(10 * BLOCK)}, {value(10 * BLOCK, 1)})


def test_a_damaged_value_is_a_miss_and_can_be_stored_again(blobs, directory):
    cache = blobs()
    cache.put(b"key", value(10 * BLOCK))
    cache.close()
    flip(slab_files(directory)[1], 3 * BLOCK + 5)
    cache = blobs()
    assert cache.get(b"key") is None
    cache.put(b"key", value(10 * BLOCK))
    assert cache.get(b"key") == value(10 * BLOCK)


def test_other_identities_and_the_face_for_tokens_share_its_tiers(blobs):
    for is_first in (True, False):
        cache = blobs(ram=64 * BLOCK)
        rows = {"k": np.full((32, 256), is_first, "uint8")}
        other = cache.backend.blobs(Identity("other"))
        by_tokens = TieredCache(cache.config, Identity("m"), Layout({"k": ((256,), "u1")}), _backend=cache.backend)
        if is_first:
            other.put(b"key", value(5 * BLOCK))
            by_tokens.park(tokens(32), rows)
        assert cache.get(b"key") is None
        assert other.get(b"key") == value(5 * BLOCK)
        assert by_tokens.restore([*tokens(32), 0], rows).tokens == 32
        assert rows["k"].all()
        assert cache.stats().ram.used_bytes == 7 * BLOCK
        cache.close()


def test_mistakes_are_named(blobs):
    cache = blobs()
    cache.put(b"key", value(10))
    for buffer, message in [(bytearray(9), "10 bytes"), (bytes(10), "writable"), (np.zeros(20, "u1")[::2], "contig")]:
        with pytest.raises(UsageError, match=message):
            cache.load(b"key", buffer)
