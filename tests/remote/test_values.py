"""Blobs, and the vLLM tier's chunks, between machines."""

import random
from contextlib import ExitStack, closing

import pytest

from strata_tiers import Config, Identity
from strata_tiers.remote.objects import VALUES, name_of

from ..engines.vllm.imitation import imitation, keys, serve  # noqa: F401 - fixtures.
from ..support.blobs import Blobs
from ..support.engine import BLOCK
from ..support.network import HANG
from ..support.waiting import eventually, in_background, returns


def value(seed, size=3 * BLOCK + 5):
    return random.Random(seed).randbytes(size)


@pytest.fixture
def blobs(bucket, tmp_path):
    """Opens the blob store of the machine with this name, on the test's bucket."""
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
    other = blobs("two")
    assert other.get(b"key") == value(0, size)
    assert other.get(b"other key") is None
    bucket.network.take()
    other.backend.come_to_rest()
    assert other.get(b"key") == value(0, size)
    assert bucket.network.take() == []


def test_two_writers_of_one_key_are_never_mixed(blobs):
    caches = [blobs(f"writer {seed}") for seed in range(3)]
    names = [b"%d" % number for number in range(8)]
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
    other = blobs("two")
    assert other.get(b"key") is None
    store(other, {b"key": value(0)})
    assert blobs("three").get(b"key") == value(0)


def test_one_readers_missing_piece_deletes_nothing(bucket, blobs):
    store(blobs("one"), {b"key": value(0)})
    bucket.network.fault = lambda request: 404 if "/data/" in request.path else None
    unlucky = blobs("two")
    assert unlucky.get(b"key") is None
    unlucky.close()
    bucket.network.heal()
    assert blobs("three").get(b"key") == value(0)


def test_a_superseded_blob_stays_until_its_successor_has_arrived(bucket, blobs):
    one = blobs("one")
    store(one, {b"old": value(0)})
    bucket.network.fault = lambda request: 403 if request.method == "PUT" else None
    one.put(b"new", value(1))
    one.drop([b"old"], superseded=True)
    one.put(b"new", value(1))
    one.close()
    assert blobs("two").get(b"old") == value(0)


def test_a_rejected_blob_is_not_fetched_again_and_stays_for_others(blobs):
    store(blobs("one"), {b"key": value(0)})
    other = blobs("two")
    assert other.get(b"key") == value(0)
    other.reject(b"key")
    assert other.get(b"key") is None
    assert other.has_elsewhere([b"key"]) == [False]
    store(other, {b"key": value(1)})
    other.drop([b"key"], superseded=True)
    other.close()
    assert blobs("three").get(b"key") == value(0)


def test_drop_ls_and_rm_reach_values_and_local_ones_stay_here(bucket, blobs, run):
    one = blobs("one")
    store(one, {b"old": value(0)}, tokens=10)
    one.backend.blobs(Identity("files"), is_shared=False).put(b"note", b"of this machine")
    store(one, {b"new": value(1)}, tokens=20, title="Tides")
    one.drop([b"old"], superseded=True)
    one.close()
    assert [blobs("two").get(key) for key in (b"old", b"note", b"new")] == [None, None, value(1)]
    assert [(each["tokens"], each["title"]) for each in run("ls", bucket.url)["conversations"]] == [(20, "Tides")]
    assert run("verify", bucket.url)["damaged_entries"] == 0
    assert run("stats", bucket.url)["unnamed_bytes"] == 0
    run("rm", one.config.directory, "--all")
    assert bucket.sizes("data") == bucket.sizes("values") == {}


@pytest.fixture
def engine(bucket, serve, tmp_path):
    """Starts the vLLM tier of the machine with this name, on the test's bucket."""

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
    long = 16384
    assert other.hits(keys(1, long)) == [False] * long
    assert len(bucket.network.take()) == 1
    request = other.request(keys(0, long))
    assert other.hits(keys(0, long), request) == [True] * 40 + [False] * (long - 40)
    assert len(bucket.network.take()) <= 15
    assert other.load(keys(0, 40), request) == keys(0, 40)
    eventually(lambda: other.hits(keys(0, 40)) == [True] * 40 and other.load(keys(0, 40)))
    assert len(bucket.network.take()) == 40
    assert other.tier.stats().remote.hits == 40
    for place in (bucket.url, tmp_path / "two"):
        assert [each["tokens"] for each in run("ls", place)["conversations"]] == [40 * 16]  # 16 tokens to a chunk.


def test_vllm_does_not_ask_for_a_small_gain(bucket, engine):
    one = engine("one")
    share(one, keys(0, 5))
    bucket.network.take()
    assert one.hits(keys(0, 6)) == [True] * 5 + [False]
    assert bucket.network.take() == []


def test_vllm_finds_a_state_by_scanning_backwards_and_gives_up_in_time(bucket, engine):
    states = keys(0, 200, group=1)
    one = engine("one")
    other = engine("two")
    share(one, [states[20], states[180]], one.request(states))
    bucket.network.take()
    found = other.hits(states[::-1], other.request(states))[::-1]
    assert [index for index, is_hit in enumerate(found) if is_hit] == [180]
    assert len(bucket.network.take()) < 50


@pytest.mark.parametrize("how", ["missing", "flipped", "swapped"])
def test_a_bad_vllm_chunk_ends_the_hit_and_is_stored_again(bucket, engine, how):
    one = engine("one")
    some = keys(0, 9)
    share(one, some)
    space = one.tier._chunks._space
    bucket.harm(name_of(space.root_key, VALUES, space.entry_key(some[5])), how)
    other = engine("two")
    request = other.request(some)
    promised = [key for key, is_hit in zip(some, other.hits(some, request), strict=True) if is_hit]
    assert other.load(promised, request) == some[:5]
    assert other.hits(some, request) == [True] * 5 + [False] * 4
    share(other, some[5:], request)
    third = engine("three")
    assert third.hits(some) == [True] * 9
    assert third.load(some) == some


def test_vllm_is_not_kept_waiting_by_a_bucket_that_hangs(bucket, engine):
    one = engine("one", remote_timeout_s=2)
    share(one, keys(0, 5))
    bucket.network.fault = lambda request: HANG
    assert returns(lambda: one.hits(keys(0, 20))) == [True] * 5 + [False] * 15
    eventually(lambda: one.tier.stats().remote.refusals)
    assert one.load(keys(0, 5)) == keys(0, 5)
