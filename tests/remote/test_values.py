"""Blobs, and the vLLM tier's chunks, between machines."""

import random
from contextlib import ExitStack, closing

import pytest

from strata_tiers import Config, Identity
from strata_tiers.remote.objects import VALUES, name_of

from ..engines.vllm.test_tier import imitation, keys, serve  # noqa: F401 - fixtures.
from ..support.blobs import Blobs
from ..support.engine import BLOCK
from ..support.network import HANG
from ..support.waiting import eventually, in_background, returns


def value(seed, size=3 * BLOCK + 5):
    return random.Random(seed).randbytes(size)


@pytest.fixture
def blobs(bucket, tmp_path):
    with ExitStack() as stack:

        def blobs(name):
            config = Config(tmp_path / name, block=BLOCK, ram=2 * BLOCK, disk="8MiB", remote=bucket.url)
            return stack.enter_context(closing(Blobs(config, "files")))

        yield blobs
        bucket.network.heal()


def store(cache, values, **more):
    for key, content in values.items():
        cache.put(key, content, **more)
    cache.backend.come_to_rest()


@pytest.mark.parametrize("size", [0, 1, BLOCK, 40 * BLOCK + 1])
def test_a_value_of_any_size_comes_from_another_machine_and_is_then_here(bucket, blobs, size):
    store(blobs("one"), {b"key": value(0, size)})
    assert (other := blobs("two")).get(b"key") == value(0, size) and other.get(b"other key") is None
    bucket.network.take()
    other.backend.come_to_rest()
    assert (other.get(b"key"), bucket.network.take()) == (value(0, size), [])


def test_two_writers_of_one_key_are_never_mixed(blobs):
    caches, names = [blobs(f"writer {seed}") for seed in range(3)], [b"%d" % number for number in range(8)]
    writers = [
        in_background(lambda seed=seed: store(caches[seed], {name: value(0) + value(seed) for name in names}))
        for seed in range(3)
    ]
    for writer in writers:
        writer.result()
    reader = blobs("reader")
    assert {reader.get(name) for name in names} <= {value(0) + value(seed) for seed in range(3)}


@pytest.mark.parametrize("folder", ["values", "data"])
@pytest.mark.parametrize("how", ["missing", "flipped", "truncated"])
def test_a_damaged_value_is_a_miss_and_is_healed(bucket, blobs, folder, how):
    store(blobs("one"), {b"key": value(0)})
    bucket.harm(max(bucket.sizes(folder)), how)
    assert (other := blobs("two")).get(b"key") is None
    store(other, {b"key": value(0)})
    assert blobs("three").get(b"key") == value(0)


def test_a_rejected_blob_is_not_fetched_again_and_stays_for_others(blobs):
    store(blobs("one"), {b"key": value(0)})
    assert (other := blobs("two")).get(b"key") == value(0)
    other.reject(b"key")
    assert (other.get(b"key"), other.has_elsewhere([b"key"])) == (None, [False])
    store(other, {b"key": value(1)})
    other.drop([b"key"], superseded=True)
    other.close()
    assert blobs("three").get(b"key") == value(0)


def test_drop_ls_and_rm_reach_values_and_local_ones_stay_here(bucket, blobs, run):
    store(one := blobs("one"), {b"old": value(0)}, tokens=10)
    one.backend.blobs(Identity("files"), is_shared=False).put(b"note", b"of this machine")
    store(one, {b"new": value(1)}, tokens=20, title="Tides")
    one.drop([b"old"], superseded=True)
    one.close()
    assert [blobs("two").get(key) for key in (b"old", b"note", b"new")] == [None, None, value(1)]
    assert [(each["tokens"], each["title"]) for each in run("ls", bucket.url)["conversations"]] == [(20, "Tides")]
    assert (run("verify", bucket.url)["damaged_entries"], run("stats", bucket.url)["unnamed_bytes"]) == (0, 0)
    run("rm", one.config.directory, "--all")
    assert bucket.sizes("data") == bucket.sizes("values") == {}


@pytest.fixture
def engine(bucket, serve, tmp_path):
    def engine(name, **settings):
        return serve({"directory": str(tmp_path / name), "remote": bucket.url, "remote_min_tokens": 32} | settings)

    yield engine
    bucket.network.heal()


def share(engine, some, request=None):
    assert engine.store(some, request)
    eventually(lambda: not engine.tier.stats().unsent_parks)


def test_vllm_finds_a_prefix_in_few_requests_and_loads_it(bucket, engine, run, tmp_path):
    share(engine("one"), keys(0, 40))
    other = engine("two")
    bucket.network.take()
    assert (other.hits(keys(1, 16384)), len(bucket.network.take())) == ([False] * 16384, 1)
    assert other.hits(keys(0, 16384), request := other.request(keys(0, 16384))) == [True] * 40 + [False] * 16344
    assert len(bucket.network.take()) <= 15
    assert other.load(keys(0, 40), request) == keys(0, 40)
    eventually(lambda: other.hits(keys(0, 40)) == [True] * 40 and other.load(keys(0, 40)))
    assert (len(bucket.network.take()), other.tier.stats().remote.hits) == (40, 40)
    assert [[each["tokens"] for each in run("ls", at)["conversations"]] for at in (bucket.url, tmp_path / "two")] == [
        [640]
    ] * 2


def test_vllm_does_not_ask_for_a_small_gain(bucket, engine):
    share(one := engine("one"), keys(0, 5))
    bucket.network.take()
    assert (one.hits(keys(0, 6)), bucket.network.take()) == ([True] * 5 + [False], [])


def test_vllm_finds_a_state_by_scanning_backwards_and_gives_up_in_time(bucket, engine):
    states, one, other = keys(0, 200, group=1), engine("one"), engine("two")
    share(one, [states[20], states[180]], one.request(states))
    bucket.network.take()
    found = other.hits(states[::-1], other.request(states))[::-1]
    assert [index for index, is_hit in enumerate(found) if is_hit] == [180] and len(bucket.network.take()) < 50


@pytest.mark.parametrize("how", ["missing", "flipped", "swapped"])
def test_a_bad_vllm_chunk_ends_the_hit_and_is_stored_again(bucket, engine, how):
    share(one := engine("one"), some := keys(0, 9))
    bucket.harm(name_of(one.tier._chunks._space.root_key, VALUES, one.tier._chunks._space.entry_key(some[5])), how)
    request = (other := engine("two")).request(some)
    promised = [key for key, is_hit in zip(some, other.hits(some, request), strict=True) if is_hit]
    assert other.load(promised, request) == some[:5]
    assert other.hits(some, request) == [True] * 5 + [False] * 4
    share(other, some[5:], request)
    assert (third := engine("three")).hits(some) == [True] * 9 and third.load(some) == some


def test_vllm_is_not_kept_waiting_by_a_bucket_that_hangs(bucket, engine):
    share(one := engine("one", remote_timeout_s=2), keys(0, 5))
    bucket.network.fault = lambda request: HANG
    assert returns(lambda: one.hits(keys(0, 20))) == [True] * 5 + [False] * 15
    eventually(lambda: one.tier.stats().remote.refusals)
    assert one.load(keys(0, 5)) == keys(0, 5)
