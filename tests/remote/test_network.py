"""A bad network, or a store that refuses some requests, costs one deadline and then nothing."""

import os
import random
import threading
import time
from contextlib import suppress
from functools import partial

import pytest

from strata_tiers import StorageError
from strata_tiers.remote import health
from strata_tiers.stress import synthetic
from strata_tiers.transfer.machine import Machine

from ..support.disks import GatedDisk
from ..support.engine import BLOCK, CHUNK, EVERYTHING, HYBRID, WITH_DRAFT, tokens
from ..support.machines import names, share
from ..support.network import CUT, DROP, GARBLE, HANG, LOSE_REPLY
from ..support.waiting import eventually, in_background, returns

ID_DIGITS = 32  # An object's name ends with its id, in hex.


@pytest.mark.parametrize("fault", [DROP, CUT, GARBLE, LOSE_REPLY, 503])
def test_a_fault_in_the_first_try_of_each_request_loses_nothing(bucket, machine, fault):
    tries = {}

    def first_try(request):
        key = (request.method, request.path)
        tries[key] = tries.get(key, 0) + 1
        has_body = request.method == "GET" and any(map(request.path.endswith, bucket.sizes()))
        if fault in (CUT, GARBLE) and not has_body:
            return None
        is_first_try = tries[key] % 2 == 1  # The request after a retry is a first try again.
        return fault if is_first_try else None

    ids = tokens(100)
    bucket.network.fault = first_try
    writer = machine(HYBRID)
    share(writer, ids[:50])
    share(writer, ids)
    tries.clear()
    reader = machine(HYBRID)
    assert reader.reach(ids) == 100
    reader.come_to_rest()
    assert set(names(writer)) <= set(bucket.sizes())
    assert not reader.stats().remote.refusals


@pytest.mark.parametrize(
    ("fault", "reason"), [(HANG, "timeout"), (DROP, "unreachable"), (503, "throttled"), (403, "denied")]
)
def test_after_a_failure_the_bucket_is_left_alone_until_it_is_found_to_be_back(
    bucket, machine, monkeypatch, fault, reason
):
    monkeypatch.setattr(health, "FIRST_S", 1000)
    ids = tokens(300)
    share(machine(), ids)
    engine = machine(remote_timeout_s=2 if fault == HANG else 30)
    share(engine, ids[:100])
    bucket.network.fault = lambda request: fault
    restored = returns(lambda: engine.restore(ids))
    assert restored.tokens == 100
    assert restored.reason == "timeout"
    assert engine.stats().remote.refusals == {reason: 1}
    before = engine.stats().remote_requests
    other = tokens(100, 1)
    engine.park(other).wait()
    assert engine.reach(ids) == 100
    assert engine.cache.match(ids).tokens == 100
    assert engine.stats().remote_requests == before
    bucket.network.heal()
    engine.remote.health.reads.cut_short()
    eventually(lambda: not engine.stats().unsent_parks)
    assert engine.reach(ids) == 300
    assert machine().reach(other) == 100


def test_what_came_before_the_deadline_is_used_and_parks_go_on_meanwhile(bucket, machine):
    writer = machine()
    ids = tokens(1000)
    share(writer, ids)
    stuck = names(writer)[40][-ID_DIGITS:]
    engine = machine(remote_timeout_s=3)
    bucket.network.fault = lambda request: HANG if request.path.endswith(stuck) else None
    restoring = in_background(lambda: engine.restore(ids))
    eventually(lambda: engine.stats().remote.hits == 40)
    engine.park(tokens(100, 1)).wait()
    assert not restoring.done()
    assert (restoring.result().tokens, restoring.result().reason) == (40 * CHUNK, "timeout")


def test_a_fetch_that_runs_out_of_its_own_time_is_no_outage(bucket, machine):
    writer = machine()
    long = tokens(300)
    share(writer, long)
    stuck = names(writer)[10][-ID_DIGITS:]
    short = tokens(50, 1)
    share(writer, short)
    bucket.network.fault = lambda request: HANG if request.path.endswith(stuck) else None
    engine = machine(remote_timeout_s=3)
    assert engine.restore(long).reason == "timeout"
    assert engine.stats().remote.refusals == {"timeout": 1}
    assert engine.reach(short) == 50


def test_a_sequence_that_waits_for_the_bucket_lets_another_take_its_room(bucket, machine):
    engine = machine(ram=40 * BLOCK)
    answer = threading.Event()

    def wait_for_the_answer(request):
        answer.wait()

    ids = tokens(30 * CHUNK)
    share(engine, ids)
    with engine.cache.open([1]) as local:
        bucket.network.take()
        bucket.network.fault = wait_for_the_answer
        opening = in_background(lambda: engine.cache.open(ids + tokens(100, 1)))
        eventually(lambda: engine.shared.pool.live_blocks == 30 and bucket.network.requests)
        local.append(engine.rows(tokens(15 * CHUNK, 2)))
        assert not opening.done()
        assert not engine.stats().remote.refusals
        answer.set()
        with opening.result() as opened:
            kv = synthetic.blank_rows(engine.layout, len(ids))
            opened.read(kv)
            assert synthetic.same_bytes(kv["k"], engine.rows(ids)["k"])


def test_a_slow_bucket_is_asked_while_the_local_hit_loads(bucket, machine):
    def asked_before_the_hit_is_read(request):
        arrived.set()

    first = machine()
    ids = tokens(300)
    share(first, ids[:100])
    first.close()
    disk = GatedDisk()
    engine = machine(directory=first.config.directory, machine=Machine(disk=disk))
    arrived = threading.Event()
    bucket.network.fault = asked_before_the_hit_is_read
    disk.hold("read")
    restoring = in_background(lambda: engine.restore(ids))
    assert disk.reached.wait(60)
    assert arrived.wait(60)
    disk.release()
    assert restoring.result().tokens == 100


def test_uploads_do_not_pile_up_or_hold_the_disk_while_the_bucket_is_away(bucket, machine):
    bucket.network.fault = lambda request: 403
    engine = machine(disk=60 * BLOCK)
    for seed in range(100):
        ids = tokens(100, seed)
        engine.park(ids).wait()
    assert engine.stats().unsent_parks < 40
    bucket.network.heal()
    engine.come_to_rest()
    assert machine().reach(ids) == 100


def test_with_the_right_only_to_read_it_still_restores(bucket, machine):
    ids = tokens(300)
    share(machine(), ids)
    bucket.network.fault = lambda request: None if request.method in ("GET", "HEAD") else 403
    engine = machine()
    with pytest.raises(StorageError, match=r"access was denied \(403 AccessDenied\)"):
        share(engine, tokens(100, 1))
    assert engine.reach(ids) == 300


def test_without_the_right_to_delete_it_still_uploads(bucket, machine):
    bucket.network.fault = lambda request: 403 if request.method == "POST" else None
    engine = machine()
    ids = tokens(300)
    for end in (100, 200, 300):
        engine.park(ids[:end])
        engine.come_to_rest()
    assert engine.stats().remote.refusals == {"denied": 2}
    assert machine().reach(ids) == 300


def test_a_drop_that_keeps_failing_holds_up_only_its_own_conversation(bucket, machine):
    engine = machine()
    dropped = tokens(100)
    share(engine, dropped)
    bucket.network.fault = lambda request: 403 if request.method == "POST" else None
    with pytest.raises(StorageError, match="not yet from the bucket"):
        engine.cache.drop(dropped[:1])
    share(engine, tokens(50, 1))
    with pytest.raises(StorageError, match="denied"):
        share(engine, dropped)  # The drop would delete it as soon as it can.
    engine.park(tokens(50, 2))
    assert engine.close().unsent_conversations == 1
    assert [machine().reach(tokens(50, seed)) for seed in (1, 2)] == [50, 50]


def test_a_drop_that_succeeds_late_does_not_undo_a_later_park(bucket, machine):
    engine = machine()
    ids = tokens(100)
    share(engine, ids)
    bucket.network.fault = lambda request: 403 if request.method == "POST" else None
    with pytest.raises(StorageError):
        engine.cache.drop(ids[:1])
    engine.park(ids).wait()
    time.sleep(0.3)  # An upload that did not wait for the drop would run now.
    bucket.network.heal()
    engine.close()
    assert machine().reach(ids) == 100


@pytest.mark.parametrize("seed", range(int(os.environ.get("STRATA_TEST_NETWORK_RUNS", 2))))
@pytest.mark.slow
def test_threads_and_restarts_on_a_network_that_fails_at_random(bucket, machine, monkeypatch, tmp_path, seed):
    monkeypatch.setattr(health, "FIRST_S", 0.02)
    monkeypatch.setattr(health, "LONGEST_S", 0.02)
    luck = random.Random(seed)
    chats = [tokens(40)]
    layout = [WITH_DRAFT, EVERYTHING, HYBRID][seed % 3]
    bucket.network.fault = lambda request: luck.choice([None] * 60 + [DROP, CUT, GARBLE, LOSE_REPLY, 503, 403])

    def work(engine, rng):
        for _ in range(6):
            ids = rng.choice(chats[-5:])
            ids = ids[: len(ids) - rng.choice([0, 0, 30])] + tokens(rng.randrange(31, 90), rng.randrange(10**6))
            engine.restore(ids, variant=(0, 1))
            parked = engine.park(ids, variant=int(rng.random() < 0.2))
            chats.append(ids)
            with suppress(StorageError):
                parked.wait(remote=rng.random() < 0.5)
                if rng.random() < 0.1:
                    engine.cache.drop(ids[: len(ids) - 20])

    def start(number):
        return machine(layout, directory=tmp_path / str(number), ram=32 * BLOCK, checkpoints=2, engine_close_s=5)

    for _ in range(2):
        engines = [start(number) for number in (0, 0, 1)]  # Two of them share a directory.
        rngs = [random.Random(luck.random()) for _ in range(6)]
        workers = [in_background(partial(work, engine, rng)) for engine, rng in zip(engines * 2, rngs, strict=True)]
        for worker in workers:
            worker.result()
        assert not any(engine.remote.uploader._is_stopped for engine in engines)
        for engine in engines:
            engine.close()
    bucket.network.heal()
    engine = start(2)
    ids = chats[-1] + tokens(4)
    engine.restore(ids, variant=(0, 1))
    share(engine, ids)
    assert machine(layout).reach(ids, variant=(0, 1)) == len(ids)
