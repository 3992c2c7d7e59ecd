"""Nobody waits for somebody else. A wait that must not happen would here last for ever, so no test is timed."""

import contextlib
import sqlite3
import threading

import filelock
import pytest

from strata_tiers import StorageError
from strata_tiers.tiers.directory import CATALOG
from strata_tiers.transfer.machine import Machine

from ..support.disks import GatedDisk
from ..support.engine import BLOCK, CHUNK, tokens
from ..support.waiting import LONG_S, eventually, in_background, returns

FOR_EVER_S = 3600
IDS = tokens(10 * CHUNK)


@contextlib.contextmanager
def suspended(directory, what):
    """The locks that a process holds when it is stopped in a write, in a commit, or in reading the catalog."""
    lock_names = {"write": ["write"], "commit": ["write", "catalog"], "read": []}[what]
    with contextlib.ExitStack() as held:
        for name in lock_names:
            held.enter_context(filelock.FileLock(directory / f"strata-{name}.lock"))
        if what != "write":
            catalog = held.enter_context(contextlib.closing(sqlite3.connect(directory / CATALOG, timeout=60)))
            catalog.execute("BEGIN EXCLUSIVE" if what == "commit" else "BEGIN")
            catalog.execute("SELECT count(*) FROM entries").fetchall()
        yield


@pytest.fixture
def disk(start):
    """A gated disk. The fixture depends on `start` so that the disk is released before the engines are closed."""
    disk = GatedDisk()
    yield disk
    disk.release()


@pytest.mark.parametrize("whose", ["own", "another's"])
@pytest.mark.parametrize("quota", [1024, 50], ids=["roomy", "full"])
def test_ram_hits_never_wait_for_a_commit(start, disk, quota, whose):
    settings = {"disk": quota * BLOCK, "io_timeout_s": FOR_EVER_S}
    writer = start(machine=Machine(disk), **settings)
    reader = writer if whose == "own" else start(**settings)
    for seed in (3, 2, 1, 0):
        writer.park(tokens(10 * CHUNK, seed)).wait()
    assert reader.reach(IDS) == writer.reach(IDS) == len(IDS)
    disk.hold("commit")
    writer.park(tokens(10 * CHUNK, 4))
    assert disk.reached.wait(30)
    assert returns(lambda: reader.restore([*IDS, 0])).usage.ram_bytes == 10 * BLOCK
    assert returns(lambda: reader.park(tokens(50, 5))).tokens == 50
    assert not returns(reader.stats).disk.refusals


@pytest.mark.parametrize("what", ["write", "commit", "read"])
def test_a_suspended_process_costs_one_timeout_and_then_nothing(start, directory, what):
    engine = start(io_timeout_s=0.5)
    engine.park(IDS).wait()
    with suspended(directory, what):
        parked = engine.park(tokens(50, 1))
        with pytest.raises(StorageError, match=r"not answered|locked"):
            parked.wait()
        engine.shared.store.locks._timeout_s = FOR_EVER_S
        engine.manager._flusher._patience_s = FOR_EVER_S
        assert returns(lambda: [engine.reach(IDS), engine.reach(tokens(50, 1)), engine.reach([7])]) == [160, 50, 0]
        with pytest.raises(StorageError):
            returns(parked.wait)
    parked.wait()
    assert start().reach(tokens(50, 1)) == 50


@pytest.mark.parametrize("what", ["write", "commit", "read"])
def test_close_keeps_its_deadline(start, directory, what):
    engine = start(io_timeout_s=FOR_EVER_S, engine_close_s=0.2, save="shutdown")
    engine.park(IDS).wait()
    engine.park(tokens(CHUNK, 1))
    with suspended(directory, what):
        assert returns(engine.close).unsaved_bytes == BLOCK
    assert start().reach(IDS) == len(IDS)


def test_opening_keeps_its_deadline_and_the_directory_is_tried_again(start, directory):
    with start() as engine:
        engine.park(IDS)
    with suspended(directory, "commit"):
        engine = returns(lambda: start(io_timeout_s=0.2))
        parked = engine.park(tokens(50, 1))
        assert engine.reach(IDS) == 0
        assert "catalog" in engine.stats().disk.refusals
    parked.wait()
    assert engine.reach(IDS) == len(IDS)
    assert start().reach(tokens(50, 1)) == 50


def test_listing_holds_no_lock_while_it_works(start, run, directory, monkeypatch):
    engine = start(io_timeout_s=FOR_EVER_S)
    engine.park(IDS).wait()

    def park(*arguments):
        returns(engine.park(tokens(50, 1)).wait)

    monkeypatch.setattr("strata_tiers.upkeep.directory.plant", park)
    run("ls", directory)
    assert start().reach(tokens(50, 1)) == 50


def test_a_lookup_does_wait_for_a_commit_that_drops_what_it_found(start, directory):
    engine = start(machine=Machine(threads=False), io_timeout_s=FOR_EVER_S)
    other = start()
    engine.park(IDS).wait()
    other.cache.drop(IDS[:1])
    with suspended(directory, "commit"):
        reached = in_background(lambda: engine.reach(IDS))
        eventually(lambda: engine.shared.leases or reached.done())
    assert reached.result(60) == 0


def test_close_ends_the_flushers_wait_for_a_lock_and_logs_no_fault(start, directory, monkeypatch, caplog):
    engine = start(io_timeout_s=FOR_EVER_S, engine_close_s=0)
    engine.park(IDS).wait()
    engine.come_to_rest()
    sync = engine.manager._sync
    thread = engine.manager._flusher._thread
    is_waiting = threading.Event()
    monkeypatch.setattr("strata_tiers.blocks.closing._LONGEST_JOIN_S", FOR_EVER_S)
    catch_up = sync.catch_up

    def announce_and_catch_up(wait):
        is_waiting.set()
        return catch_up(wait=wait)

    with suspended(directory, "commit"):
        monkeypatch.setattr(sync, "catch_up", announce_and_catch_up)
        monkeypatch.setattr(sync, "others_have_committed", lambda: True)
        monkeypatch.setattr(engine.shared.store, "stamp", lambda: "another")
        assert is_waiting.wait(LONG_S)
        eventually(lambda: is_taken(engine.shared.store.locks.catalog.threads))
        returns(engine.close)
        returns(thread.join)
    assert not caplog.records


def is_taken(lock):
    if not lock.acquire(blocking=False):
        return True
    lock.release()
    return False


def test_close_does_not_wait_past_its_deadline_for_a_thread_that_hangs(start, monkeypatch):
    engine = start(engine_close_s=0)
    engine.come_to_rest()
    monkeypatch.setattr("strata_tiers.blocks.closing._LONGEST_JOIN_S", FOR_EVER_S)
    hangs = threading.Event()
    may_go_on = threading.Event()

    def hang():
        hangs.set()
        may_go_on.wait()
        return False

    monkeypatch.setattr(engine.manager._sync, "others_have_committed", hang)
    assert hangs.wait(LONG_S)
    returns(engine.close)
    may_go_on.set()
