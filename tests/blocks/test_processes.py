"""One directory, many processes and threads."""

import contextlib
import os
import random
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from strata_tiers import UsageError
from strata_tiers.tiers.directory import bytes_used
from strata_tiers.upkeep.directory import DirectorySnapshot

from ..support.engine import ATTENTION, BLOCK, CHUNK, EVERYTHING, HYBRID, Engine, tokens

KILLS = int(os.environ.get("STRATA_TEST_KILLS", "25"))
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def python(code, *arguments):
    """Starts another process that runs the code, with the names of `tests.support.engine` at hand."""
    prelude = "import os, sys; from tests.support.engine import *; "
    return subprocess.Popen(
        [sys.executable, "-c", prelude + code, *arguments], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )


def test_engines_see_each_others_parks_and_share_one_recency(start):
    one = start(disk=70 * BLOCK)
    other = start(model="other", disk=70 * BLOCK)
    twin = start(disk=70 * BLOCK)
    one.park(tokens(20 * CHUNK)).wait()
    other.park(tokens(20 * CHUNK)).wait()
    assert twin.reach(tokens(20 * CHUNK)) == 20 * CHUNK
    twin.come_to_rest()
    one.park(tokens(20 * CHUNK, 1)).wait()
    assert other.reach(tokens(20 * CHUNK)) < 20 * CHUNK
    assert one.reach(tokens(20 * CHUNK)) == 20 * CHUNK


def test_a_lease_holds_across_processes_until_its_holder_is_killed(start, directory):
    engine = start(disk=70 * BLOCK)
    held = tokens(20 * CHUNK)
    engine.park(held).wait()
    code = (
        "engine = Engine(sys.argv[1], disk='auto');"
        "sequence = engine.cache.open(tokens(320));"
        "print(sequence.tokens, flush=True);"
        "input()"
    )
    with python(code, directory) as holder:
        assert int(holder.stdout.readline()) == 319
        for seed in range(1, 5):
            engine.park(tokens(20 * CHUNK, seed)).wait()
        assert engine.shared.store.leased_by_others().reading
        assert len(engine.shared.tree.find(engine.shared.store.leased_by_others().reading)) == 1
        holder.kill()
    engine.park(tokens(45 * CHUNK, 9)).wait()
    assert engine.reach(held) < len(held)
    assert len(list(directory.glob("*.holds"))) == 1


@pytest.mark.parametrize("call", ["write", "commit"])
def test_a_writer_killed_before_its_commit_leaves_no_reservation(start, directory, call):
    start(disk=70 * BLOCK).park(tokens(10 * CHUNK)).wait()
    code = (
        "from strata_tiers.tiers.disk import Disk;"
        "disk = Disk();"
        "engine = Engine(sys.argv[1], machine=stepped(disk), disk='auto');"
        f"disk.{call} = lambda *arguments: os._exit(9);"
        "engine.park(tokens(320, 1)).wait()"
    )
    with python(code, directory) as writer:
        assert writer.wait() == 9
    assert len(DirectorySnapshot(directory).tree.entries) == 11  # The first park's ten chunks, and their root.
    engine = start(disk=70 * BLOCK)
    engine.park(tokens(37 * CHUNK, 2)).wait()  # Exactly what is left, and none of it may land on the first.
    assert engine.reach(tokens(10 * CHUNK, 0)) == 10 * CHUNK
    assert engine.reach(tokens(20 * CHUNK, 1)) == 0
    assert engine.reach(tokens(37 * CHUNK, 2)) == 37 * CHUNK
    engine.check()


def park_until_killed(directory, first_seed, pipe):
    """Writes each conversation's seed to the pipe once `wait` has acknowledged its park."""
    with Engine(directory, HYBRID, disk=120 * BLOCK, ram=12 * BLOCK) as engine:
        for seed in range(first_seed, first_seed + 1000):
            engine.park(tokens(70, seed)[:40])
            engine.park(tokens(70, seed)).wait()
            os.write(pipe, b"%d " % seed)


@needs_fork
@pytest.mark.timeout(0)
@pytest.mark.filterwarnings("ignore:.*fork")
def test_kill_9_loses_nothing_acknowledged(directory):
    rng = random.Random(0)
    acknowledged = 0
    for round_number in range(KILLS):
        reading, writing = os.pipe()
        child = os.fork()
        if child == 0:
            try:
                park_until_killed(directory, 1000 * round_number, writing)
            finally:
                os._exit(1)
        os.close(writing)
        with os.fdopen(reading, "rb", buffering=0) as pipe:
            # Most children live to acknowledge a park. The others die in opening, or in their first park.
            first = pipe.read(1) if rng.random() < 0.8 else b""
            time.sleep(rng.uniform(0, 0.06))
            os.kill(child, signal.SIGKILL)
            _, status = os.waitpid(child, 0)
            assert status == signal.SIGKILL
            seeds = [int(word) for word in (first + pipe.read()).split()][-5:]  # Older ones may have been evicted.
        with Engine(directory, HYBRID, disk=120 * BLOCK) as engine:
            assert [engine.reach(tokens(70, seed)) for seed in seeds] == [70] * len(seeds)
            assert DirectorySnapshot(directory).damaged(lambda size: None) == []
            engine.come_to_rest()
            engine.check()
        assert bytes_used(directory) <= 120 * BLOCK
        acknowledged += len(seeds)
    assert acknowledged
    print(f"{KILLS} kills, {acknowledged} acknowledged parks checked")


def chatter(engine, seed):
    """Restores, parks and drops at random, among conversations that share their beginnings."""
    rng = random.Random(seed)
    for _ in range(25):
        ids = tokens(30, rng.randrange(2)) + tokens(rng.randrange(1, 90), rng.randrange(6))
        parked = engine.park(ids, base=engine.restore(ids))
        if rng.random() < 0.3:
            parked.wait()
        if rng.random() < 0.05:
            engine.cache.drop(ids)
        engine.stats()


@pytest.mark.parametrize("caches", [1, 3])
@pytest.mark.parametrize("layout", [ATTENTION, EVERYTHING], ids=["attention", "everything"])
def test_threads_and_caches_contend_without_failing(start, layout, caches):
    engines = [start(layout, ram=16 * BLOCK, disk=90 * BLOCK) for _ in range(caches)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda seed: chatter(engines[seed % caches], seed), range(6)))
    for engine in engines:
        engine.come_to_rest()
    for engine in engines:
        engine.check()
        assert not engine.stats().disk.refusals


def test_threads_share_a_cache_that_has_no_disk(start):
    engine = start(directory=None, ram=32 * BLOCK)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda seed: chatter(engine, seed), range(6)))
    engine.check()


@needs_fork
@pytest.mark.filterwarnings("ignore:.*fork")
def test_use_after_a_fork_gets_a_clear_error(start):
    engine = start()
    parked = engine.park(tokens(50))
    sequence = engine.cache.open(tokens(50))
    child = os.fork()
    if child == 0:
        named = 0  # The child's exit code is the number of calls that were refused.
        for call in (lambda: engine.reach(tokens(50)), parked.wait, engine.stats, lambda: sequence.truncate(0)):
            with contextlib.suppress(BaseException), pytest.raises(UsageError, match="fork") as raised:
                call()
            if raised.type is UsageError:
                named += 1
        sequence.close()
        engine.close()
        os._exit(named)
    _, status = os.waitpid(child, 0)
    assert os.waitstatus_to_exitcode(status) == 4
    parked.wait()
    assert engine.reach(tokens(50)) == 50


def test_a_process_that_forgets_to_close_still_saves(start, directory):
    with python("Engine(sys.argv[1], save='shutdown').park(tokens(50))", directory) as process:
        assert process.wait() == 0
    assert start().reach(tokens(50)) == 50
