"""Damage gives a shorter hit and is healed. A bad network costs one deadline, and then nothing."""

import itertools
import logging
import math
import os
import random
import subprocess
import sys
import threading
import time
import traceback
from contextlib import suppress
from functools import partial

import pytest

from strata_tiers import Config, ConfigError, StorageError
from strata_tiers.blocks.keys import SIDE, STATE
from strata_tiers.remote import health, trust
from strata_tiers.remote.client.faults import fault_of
from strata_tiers.remote.index.access import PageChain
from strata_tiers.stress import synthetic
from strata_tiers.tiers.directory import slab_files
from strata_tiers.transfer.machine import Machine

from ..support import s3
from ..support.disks import GatedDisk, flip
from ..support.engine import ATTENTION, CHUNK, EVERYTHING, HYBRID, WITH_DRAFT, tokens
from ..support.machines import PAGE, names, sent, share
from ..support.network import CUT, DROP, GARBLE, HANG, LOSE_REPLY
from ..support.waiting import eventually, in_background, returns

HARMS = ["missing", "truncated", "empty", "swapped", "flipped", "flipped early"]


@pytest.mark.parametrize("how", HARMS)
@pytest.mark.parametrize("healer", ["reader", "writer"])
def test_a_bad_chunk_shortens_the_hit_and_the_next_park_sends_only_that(bucket, machine, how, healer):
    writer = machine()
    ids = tokens(300)
    share(writer, ids)
    name = names(writer)[7]
    bucket.harm(name, how)
    reader = machine()
    restored = reader.restore([*ids, 0])
    assert restored.tokens == 7 * CHUNK
    assert restored.reason == "damaged"
    assert reader.stats().remote.refusals == {"damaged": 1}
    reader.come_to_rest()
    bucket.network.take()
    share(reader if healer == "reader" else writer, ids)
    assert [request.path[-ID_DIGITS:] for request in sent(bucket.network.take())] == [name[-ID_DIGITS:]]
    assert machine().reach(ids) == 300


@pytest.mark.parametrize("length", [300, 4 * PAGE], ids=["within a page", "at the end of one"])
def test_a_hole_that_a_shorter_prompt_has_met_is_healed_by_the_next_turn(bucket, machine, length):
    writer = machine()
    ids = tokens(320)
    share(writer, ids[:length])
    bucket.harm(names(writer)[2], "flipped")
    with machine() as reader:
        assert reader.reach(ids[:100]) == 2 * CHUNK
    share(writer, ids)
    assert machine().reach(ids) == 320


def test_a_machine_with_other_bytes_heals_it_too(bucket, machine):
    writer = machine()
    ids = tokens(600)
    share(writer, ids)
    bucket.harm(names(writer)[1], "missing")
    share(machine(), ids[:300], variant=1)
    assert machine().reach(ids, variant=1) == 300


@pytest.mark.parametrize("how", HARMS)
@pytest.mark.parametrize("piece", [0, 1])
def test_a_bad_state_gives_the_one_before(bucket, machine, how, piece):
    writer = machine(HYBRID)
    ids = tokens(300)
    for end in (100, 300):
        share(writer, ids[:end])
    bucket.harm(names(writer, STATE)[2 + piece], how)  # A state has two pieces, so this is in the one at 300.
    reader = machine(HYBRID)
    assert reader.reach(ids) == 100
    reader.come_to_rest()
    share(writer, ids)
    assert machine(HYBRID).reach(ids) == 300


def test_a_bad_side_costs_only_optional_rows(bucket, machine):
    writer = machine(WITH_DRAFT)
    ids = tokens(300)
    share(writer, ids)
    bucket.harm(names(writer, SIDE)[1], "flipped")
    reader = machine(WITH_DRAFT)
    restored = reader.restore([*ids, 0])
    assert restored.tokens == 300
    assert set(restored.missing.values()) == {64}
    share(reader, ids)
    assert machine(WITH_DRAFT).restore([*ids, 0]).missing == {}


@pytest.mark.parametrize("how", HARMS)
@pytest.mark.parametrize("page", [0, 4])
def test_a_bad_page_shortens_the_hit_and_is_written_again(bucket, machine, how, page):
    writer = machine()
    ids = tokens(300)
    share(writer, ids)
    chunks = sorted((each for each in writer.shared.tree.entries.values() if each.size), key=lambda each: each.position)
    root_key = chunks[0].parent.key
    bucket.harm(PageChain.of_path(root_key, CHUNK, chunks).names[page], how)
    reader = machine()
    assert reader.reach(ids) == page * PAGE
    bucket.network.take()
    share(reader, ids)
    assert len(sent(bucket.network.take())) <= PAGE // CHUNK
    assert machine().reach(ids) == 300


def test_what_a_lifecycle_rule_has_expired_goes_up_again_with_a_later_turn(bucket, machine, monkeypatch):
    monkeypatch.setattr(trust, "TRUST_S", 0)
    writer = machine(HYBRID)
    ids = tokens(400)
    share(writer, ids[:200])
    old = list(bucket.sizes())
    share(writer, ids[:300])
    bucket.store.delete(old)
    share(writer, ids)
    assert machine(HYBRID).reach(ids) == 400
    assert bucket.sizes("root")


def test_an_emptied_bucket_is_noticed_at_the_next_turn(bucket, machine):
    writer = machine()
    ids = tokens(400)
    share(writer, ids[:300])
    bucket.store.delete(list(bucket.sizes()))
    share(writer, ids)
    assert machine().reach(ids) == 400


def test_the_bucket_makes_up_for_a_damaged_disk(machine):
    one = machine()
    ids = tokens(300)
    share(one, ids)
    one.close()
    flip(slab_files(one.config.directory)[1], 100)
    assert machine(directory=one.config.directory).reach(ids) == 300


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


@pytest.mark.parametrize("fate", ["evicted", "partly evicted", "thinned", "dropped"])
def test_a_park_that_is_gone_before_its_upload_is_not_acknowledged(bucket, machine, fate):
    engine = machine(HYBRID if fate == "thinned" else ATTENTION, disk=60 * BLOCK, checkpoints=2)
    engine.remote.health.writes.fail()
    engine.remote.health.writes._until = math.inf  # Nothing is uploaded until someone waits for it.
    ids = tokens(400)
    engine.park(ids[:50], keep=True).wait()
    parked = engine.park(ids[:300])
    parked.wait()
    if fate == "dropped":
        engine.manager.remove(lambda get: [parked._chain.last_chunk])
    elif fate == "thinned":
        for end in (310, 400):
            engine.park(ids[:end]).wait()
    elif fate == "evicted":
        engine.park(tokens(700, 1)).wait()
        engine.park(tokens(300, 2)).wait()
    else:
        engine.park(tokens(550, 1)).wait()
        engine.park(tokens(20, 2)).wait()
    left = engine.cache.match(ids[:301]).tokens
    assert left < 300
    assert (left > 0) == (fate != "evicted")
    for _ in range(2):
        with pytest.raises(StorageError, match="before it was uploaded: park it again"):
            parked.wait(remote=True)
    share(engine, ids[:300])
    assert machine(engine.layout).reach(ids[:300]) == 300


def test_a_park_whose_tail_was_replaced_before_its_upload_is_acknowledged(machine):
    engine = machine(HYBRID)
    engine.remote.health.writes.fail()
    ids = tokens(200)
    parked = engine.park(ids[:100])
    engine.park(ids).wait()
    parked.wait(remote=True)
    assert machine(HYBRID).reach(ids[:100]) == 100


def test_a_park_with_no_state_is_acknowledged_with_the_state_that_it_resumes_from(machine):
    engine = machine(HYBRID)
    ids = tokens(100)
    engine.remote.health.writes.fail()
    engine.park(ids)
    engine.park(ids + tokens(50, 1), state=False).wait()  # Its chunk takes the state over.
    assert share(engine, ids + tokens(50, 2), state=False).tokens == 100
    assert machine(HYBRID).reach(ids) == 100


def test_a_park_that_is_too_large_is_acknowledged_up_to_its_earlier_state(machine):
    engine = machine(HYBRID, disk=60 * BLOCK)
    ids = tokens(2000)
    engine.park(ids[:100])
    assert share(engine, ids).tokens == 100
    assert machine(HYBRID).reach(ids) == 100


def test_the_upload_follows_the_disk_and_wait_does_not_wait_for_it(bucket, machine):
    disk = GatedDisk()
    engine = machine(machine=Machine(disk=disk))
    engine.come_to_rest()
    disk.hold("sync")
    parked = engine.park(tokens(100))
    may_answer = threading.Event()

    def hold_the_answer(request):
        may_answer.wait()

    bucket.network.fault = hold_the_answer
    time.sleep(0.5)
    assert bucket.network.requests == []
    disk.release()
    returns(parked.wait)
    waiting = in_background(lambda: parked.wait(remote=True))
    eventually(lambda: bucket.network.requests)
    assert not waiting.done()
    assert engine.stats().unsent_parks == 1
    may_answer.set()
    waiting.result()
    assert engine.stats().unsent_parks == 0


def test_close_uploads_what_is_left(machine):
    with machine(save="shutdown") as engine:
        ids = tokens(300)
        engine.park(ids)
    assert engine.close().unsent_conversations == 0
    assert machine().reach(ids) == 300


@pytest.mark.parametrize("fault", [HANG, 403])
def test_what_close_could_not_upload_is_reported_and_goes_after_the_next_start(bucket, machine, fault):
    engine = machine(HYBRID, engine_close_s=2)
    chats = [tokens(200, seed) for seed in range(2)]
    puts = itertools.count()
    bucket.network.fault = lambda request: fault if request.method == "PUT" and next(puts) > 5 else None
    for ids in chats:
        engine.park(ids[:100])
        engine.park(ids).wait()
    closed = returns(engine.close)
    assert (closed.unsaved_bytes, closed.unsent_conversations) == (0, 2)
    assert closed.unsent_bytes > 400 * BLOCK // CHUNK  # The rows of both chats.
    bucket.network.heal()
    there = set(bucket.sizes())
    bucket.network.take()
    assert machine(HYBRID, directory=engine.config.directory).close().unsent_conversations == 0
    assert not any(request.path.endswith(name) for request in sent(bucket.network.take()) for name in there)
    assert machine(HYBRID, directory=engine.config.directory).close().unsent_bytes == 0
    assert len(bucket.network.take()) == 0
    assert [machine(HYBRID).reach(ids[:end]) for ids in chats for end in (100, 200)] == [100, 200] * 2


@pytest.mark.parametrize("ending", ["", "os.kill(os.getpid(), 9)"], ids=["exit", "kill"])
def test_a_process_that_ends_with_requests_in_flight_leaves_its_upload_to_the_next(bucket, machine, directory, ending):
    program = f"""
import os, sys, time
from tests.support.engine import Engine, tokens
engine = Engine(sys.argv[1], remote=sys.argv[2], engine_close_s=0.5)
engine.park(tokens(50)).wait()
while engine.stats().remote_requests < 4:
    time.sleep(0.01)
{ending}"""
    bucket.network.fault = lambda request: HANG if request.method == "PUT" and "/data/" in request.path else None
    result = subprocess.run([sys.executable, "-c", program, directory, bucket.url], capture_output=True, text=True)
    warning = "closed with 1 conversations not uploaded: they go after the next start\n"
    if ending:
        assert (result.returncode, result.stderr) == (-9, "")
    else:
        assert (result.returncode, result.stderr) == (0, warning)
    bucket.network.heal()
    machine(directory=directory).close()
    assert machine().reach(tokens(50)) == 50


def test_a_block_that_is_damaged_on_disk_is_not_uploaded(bucket, machine):
    bucket.network.fault = lambda request: 403
    with machine() as engine:
        ids = tokens(100)
        engine.park(ids)
    flip(slab_files(engine.config.directory)[1], 3 * BLOCK + 100)
    bucket.network.heal()
    again = machine(directory=engine.config.directory)
    again.come_to_rest()
    assert again.stats().disk.refusals == {"damaged": 1}
    assert machine().reach(ids) <= 3 * CHUNK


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


def test_a_drop_that_a_damaged_page_leads_astray_says_so(bucket, machine):
    ids = tokens(300)
    share(machine(), ids)
    for name in bucket.sizes("index"):
        bucket.harm(name, "flipped")
    with pytest.raises(StorageError, match="index is damaged, so some of the conversation may still be there"):
        machine().cache.drop(ids[:100])


def test_both_of_two_equal_parks_are_acknowledged_after_close(machine):
    with machine(save="shutdown") as engine:
        both = [engine.park(tokens(50)) for _ in range(2)]
    for parked in both:
        parked.wait(remote=True)
    assert machine().reach(tokens(50)) == 50


def test_the_bandwidth_cap_paces_each_object(machine, monkeypatch):
    pauses = []
    engine = machine(remote_bandwidth="4 KiB/s")
    monkeypatch.setattr(
        "strata_tiers.remote.client.requests.Requests.pause", lambda self, seconds: pauses.append(seconds)
    )
    share(engine, tokens(10 * CHUNK))
    assert sum(pause > 0.5 for pause in pauses) == 10
    assert max(pauses) < 1.2


def test_no_key_is_in_a_log_an_error_or_a_file(bucket, machine, monkeypatch, caplog, capsys, run):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("AWS_SESSION_TOKEN", "test-token")
    bucket.network.fault = lambda request: 403
    engine = machine()
    ids = tokens(100)
    engine.restore(ids)
    with pytest.raises(StorageError) as raised:
        share(engine, ids)
    engine.close()
    reports = [run(command, bucket.url, code=1) for command in ("ls", "doctor")]
    text = "".join([*traceback.format_exception(raised.value), caplog.text, *capsys.readouterr(), str(reports)])
    text += "".join(path.read_text("latin-1") for path in engine.config.directory.iterdir())
    assert "access was denied" in caplog.text
    assert [secret for secret in (s3.KEY_ID, s3.SECRET, "test-token") if secret in text] == []
    assert "sig=" not in str(fault_of(OSError("Error performing GET https://host/x?sig=abc"), "az://container"))


def test_a_bucket_that_does_not_exist_is_named(machine, caplog):
    assert machine(remote="s3://no-such-bucket").reach(tokens(100)) == 0
    assert "cannot use s3://no-such-bucket: there is no such bucket" in caplog.text


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("AWS_ENDPOINT_URL", "127.0.0.1:9000", "AWS_ENDPOINT_URL must be an address"),
        ("AWS_ACCESS_KEY_ID", "test\r", "AWS_ACCESS_KEY_ID has a space, a line end"),
        ("AWS_SECRET_ACCESS_KEY", None, "no usable credentials"),
    ],
)
def test_a_wrong_environment_is_refused_at_the_start(machine, monkeypatch, name, value, message):
    if value is None:
        monkeypatch.delenv(name)
    else:
        monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match=message):
        machine()


@pytest.mark.parametrize("url", ["s3://bucket/a/b", " S3://bucket/a//b/ ", "s3://bucket/a/b\r\n"])
def test_a_url_as_people_type_it(url):
    assert Config(remote=url).remote == "s3://bucket/a/b"


@pytest.mark.parametrize(
    "url", ["", "bucket", "s3://", "s3://id:hunter2@bucket", "az://c?sig=hunter2", "https://host/b", "s3://b/../a", 7]
)
def test_a_wrong_url_is_refused_and_not_quoted(url):
    with pytest.raises(ConfigError, match="remote") as raised:
        Config(remote=url)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("rate", ["100Mb/s", "100 Mbit/s", "100mbps", 0])
def test_a_bandwidth_in_bits_or_of_nothing_is_refused(rate):
    with pytest.raises(ConfigError, match=r"looks like bits|cannot be 0"):
        Config(remote_bandwidth=rate)


@pytest.mark.parametrize("seed", range(int(os.environ.get("STRATA_TEST_NETWORK_RUNS", 2))))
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
