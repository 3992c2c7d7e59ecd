"""`wait(remote=True)` acknowledges only what is in the bucket. What `close` cannot upload goes after the next start."""

import itertools
import math
import subprocess
import sys
import threading
import time

import pytest

from strata_tiers import StorageError
from strata_tiers.transfer.machine import Machine

from ..support.disks import GatedDisk
from ..support.engine import ATTENTION, BLOCK, CHUNK, HYBRID, tokens
from ..support.machines import sent, share
from ..support.network import HANG
from ..support.waiting import eventually, in_background, returns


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


def test_both_of_two_equal_parks_are_acknowledged_after_close(machine):
    with machine(save="shutdown") as engine:
        both = [engine.park(tokens(50)) for _ in range(2)]
    for parked in both:
        parked.wait(remote=True)
    assert machine().reach(tokens(50)) == 50
