"""The catalog is loaded in the background. These tests hold the load at a chosen step, so none is timed."""

import gc
import os
import signal
import threading

import filelock
import pytest

from strata_tiers import Identity, UsageError
from strata_tiers.blocks.tree import PrefixTree
from strata_tiers.tiers.catalog import Catalog, RowPage
from strata_tiers.tiers.directory import CATALOG, SET_ASIDE, bytes_used, slab_path
from strata_tiers.transfer.machine import Machine

from ..support.calls import calls_in
from ..support.disks import overwrite
from ..support.engine import BLOCK, CHUNK, tokens
from ..support.waiting import LONG_S, eventually, in_background, returns

FOR_EVER_S = 3600
CHATS = [tokens(10 * CHUNK, seed) for seed in range(3)]
ENTRIES = 31  # The chats' chunks, and their root.
# For each step of the load: a class, its method, and how many calls of the method pass before one is held.
STEPS = {
    "checking": (Catalog, "check_structure", 0),
    "reading": (RowPage, "unpack_into", 2),
    "planting": (PrefixTree, "add", 15),
}
each_step = pytest.mark.parametrize("step", STEPS)
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


class HeldLoad:
    """Stops the first background thread that reaches a step, until `release`."""

    def __init__(self, monkeypatch, step):
        owner, name, self._skips = STEPS[step]
        self.reached = threading.Event()
        self._released = threading.Event()
        self.thread = None  # The thread that is held.
        self.error = None  # If a test sets this, the held step raises it on its release.
        original = getattr(owner, name)

        def held(*arguments, **keywords):
            if threading.current_thread().name == "strata-flusher" and not self.reached.is_set():
                self._skips -= 1
                if self._skips < 0:
                    self._stop()
            return original(*arguments, **keywords)

        monkeypatch.setattr(owner, name, held)

    def _stop(self):
        self.thread = threading.current_thread()
        self.reached.set()
        self._released.wait()
        if self.error:
            raise self.error

    def release(self):
        self._released.set()


@pytest.fixture
def filled(start, monkeypatch):
    """Parks `CHATS` in the directory, and makes the load take many small steps."""
    monkeypatch.setattr("strata_tiers.tiers.catalog._ROWS_PER_READ", 4)
    monkeypatch.setattr("strata_tiers.blocks.catalog_sync._ENTRIES_PER_STEP", 4)
    with start() as engine:
        for ids in CHATS:
            engine.park(ids).wait()


@pytest.fixture
def loading(filled, start, monkeypatch, request):
    """Opens an engine, and returns it with its load, which is held."""

    def loading(step="planting", **settings):
        load = HeldLoad(monkeypatch, step)
        request.addfinalizer(load.release)
        engine = returns(lambda: start(**settings))
        assert load.reached.wait(LONG_S)
        return engine, load

    return loading


def waiting(engine, call):
    """Starts a call, and returns its future once the call is waiting for the load."""
    loader = engine.manager._loader
    loader._is_wanted.clear()
    future = in_background(call)
    eventually(lambda: loader._is_wanted.is_set() or future.done())
    assert not future.done()
    return future


def test_the_constructor_does_the_same_work_at_any_size(start, tmp_path):
    def cost(blocks):
        settings = {"directory": tmp_path / str(blocks), "disk": "64MiB", "warm": True}
        with start(**settings) as engine:
            engine.park(tokens(blocks * CHUNK))
        return calls_in(lambda: start(**settings))

    assert cost(2000) <= 1.5 * cost(20)


def test_the_constructor_takes_no_lock_and_knows_the_block_size(filled, start, directory):
    with filelock.FileLock(directory / "strata-catalog.lock"):
        engine = returns(lambda: start(block=2 * BLOCK, io_timeout_s=FOR_EVER_S))
        assert engine.backend.block_bytes == BLOCK
    assert engine.reach(CHATS[0]) == 10 * CHUNK


def test_without_threads_the_constructor_loads(filled, start):
    engine = start(machine=Machine(threads=False))
    assert len(engine.manager._shared.tree.entries) == ENTRIES


@each_step
def test_first_calls_wait_and_see_everything(loading, start, step):
    engine, load = loading(step, daily_writes=BLOCK, io_timeout_s=0.2)
    manager = engine.manager
    longer = CHATS[0] + tokens(CHUNK, 9)
    calls = [
        lambda: engine.reach(CHATS[2]),
        lambda: engine.park(longer).usage.written_bytes,
        lambda: engine.stats().disk.used_bytes,
        lambda: manager.accounts.is_over_budget,
        lambda: len(manager.secret),
        lambda: bool(manager.transaction()),
    ]
    futures = [waiting(engine, call) for call in calls]
    assert returns(lambda: manager.get(b"no such key")) is None
    returns(manager.flush)
    load.release()
    assert [future.result(LONG_S) for future in futures] == [10 * CHUNK, BLOCK, 30 * BLOCK, True, 16, True]
    assert "catalog" not in engine.stats().disk.refusals
    engine.close()
    assert [start().reach(ids) for ids in (longer, *CHATS[1:])] == [11 * CHUNK, 10 * CHUNK, 10 * CHUNK]


def test_the_collector_is_left_alone_while_nobody_waits(loading):
    engine, load = loading()
    assert gc.isenabled()
    load.release()
    engine.stats()
    assert gc.isenabled()


@pytest.mark.parametrize("step", ["reading", "planting"])
def test_other_processes_commit_during_the_load(loading, start, step):
    engine, load = loading(step)
    other = start(io_timeout_s=FOR_EVER_S)
    new = tokens(10 * CHUNK, 7)
    returns(lambda: other.cache.drop(CHATS[0][:1]))
    assert other.reach(CHATS[2][: 3 * CHUNK]) == 3 * CHUNK  # This rewrites a row whose children are not read yet.
    returns(other.park(new).wait)  # Into the slots that were dropped.
    returns(other.come_to_rest)
    load.release()
    assert [engine.reach(ids) for ids in (*CHATS, new)] == [0, 10 * CHUNK, 10 * CHUNK, 10 * CHUNK]
    engine.check()
    assert not engine.stats().disk.refusals


def test_nothing_is_tidied_or_warmed_before_the_load_ends(filled, loading, directory):
    stray = slab_path(directory, 99)
    stray.write_bytes(b"left by a crash")
    engine, load = loading(warm=True)
    assert stray.exists()
    load.release()
    engine.come_to_rest()
    assert not stray.exists()
    assert engine.stats().ram.used_bytes == 30 * BLOCK


@each_step
def test_close_does_not_wait_for_a_long_load(loading, start, step, caplog):
    engine, load = loading(step, engine_close_s=None, warm=True)
    call = waiting(engine, lambda: engine.reach(CHATS[0]))
    bookmarked = in_background(lambda: engine.manager.bookmarked(lambda root: True))
    assert returns(engine.close).unsaved_bytes == 0
    with pytest.raises(UsageError, match="closed"):
        call.result(LONG_S)
    assert bookmarked.result(LONG_S) == []
    load.release()
    load.thread.join(LONG_S)
    assert len(engine.manager._shared.tree.entries) < ENTRIES
    assert not caplog.records
    assert [start().reach(ids) for ids in CHATS] == [10 * CHUNK] * 3


def test_close_waits_to_apply_a_lower_quota(filled, start, directory, monkeypatch):
    monkeypatch.setattr("strata_tiers.blocks.manager._LOAD_AT_CLOSE_S", 0)
    start(disk=30 * BLOCK).close()
    assert bytes_used(directory) <= 30 * BLOCK


def test_an_unexpected_error_reaches_every_call_and_destroys_nothing(loading, start):
    engine, load = loading()
    engine.check_at_end = False
    load.error = ZeroDivisionError()
    load.release()
    blobs = engine.backend.blobs(Identity("notes"))
    for call in (lambda: engine.park(CHATS[0]), engine.stats, blobs.wait):
        with pytest.raises(ZeroDivisionError):
            returns(call)
    returns(engine.close)
    assert [start().reach(ids) for ids in CHATS] == [10 * CHUNK] * 3


def test_damage_behind_a_sound_header_is_set_aside(filled, start, directory):
    overwrite(directory / CATALOG, (directory / CATALOG).stat().st_size - 1024, b"\xff" * 1024)
    engine = start()
    assert engine.reach(CHATS[0]) == 0
    assert (directory / SET_ASIDE).exists()
    engine.park(CHATS[0]).wait()
    assert start().reach(CHATS[0]) == 10 * CHUNK


def test_a_suspended_process_costs_the_load_one_timeout(filled, start, directory):
    with filelock.FileLock(directory / "strata-catalog.lock"):
        engine = start(io_timeout_s=0.2)
        parked = returns(lambda: engine.park(tokens(50, 8)))
    parked.wait()
    assert [start().reach(ids) for ids in (*CHATS, tokens(50, 8))] == [10 * CHUNK] * 3 + [50]


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs POSIX signals")
def test_ctrl_c_ends_the_wait(loading, request):
    engine, load = loading()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))

    def press():
        eventually(engine.manager._loader._is_wanted.is_set)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    in_background(press)
    with pytest.raises(KeyboardInterrupt):
        engine.reach(CHATS[0])
    load.release()
    assert engine.reach(CHATS[0]) == 10 * CHUNK
    assert gc.isenabled()
    engine.check()


def exit_code_of_child(action):
    """Runs the action in a forked child, which exits with 0 if the action returns, and with 1 if it raises."""
    child = os.fork()
    if child == 0:
        try:
            action()
            os._exit(0)
        finally:
            os._exit(1)
    _, status = os.waitpid(child, 0)
    return os.waitstatus_to_exitcode(status)


@needs_fork
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_refused_and_does_not_wait(loading):
    engine, load = loading()

    def in_child():
        for call in (lambda: engine.reach(CHATS[0]), engine.stats, engine.manager.transaction):
            with pytest.raises(UsageError, match="fork"):
                returns(call)
        engine.close()

    assert exit_code_of_child(in_child) == 0
    load.release()
    assert engine.reach(CHATS[0]) == 10 * CHUNK


@needs_fork
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_that_is_forked_during_a_read_can_commit(filled, start, monkeypatch):
    is_reading = threading.Event()
    read_page = Catalog.read_page

    def slow_read(catalog, *arguments):
        if not is_reading.is_set():
            catalog._run("BEGIN")
            catalog.is_empty()  # SQLite now has its lock, as in the middle of a statement.
            is_reading.set()
            threading.Event().wait(0.5)
            catalog._run("ROLLBACK")
        return read_page(catalog, *arguments)

    monkeypatch.setattr(Catalog, "read_page", slow_read)
    start()
    assert is_reading.wait(LONG_S)
    assert exit_code_of_child(lambda: start(io_timeout_s=5).park(tokens(50, 8)).wait()) == 0
