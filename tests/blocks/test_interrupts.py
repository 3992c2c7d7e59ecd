"""Ctrl-C, or another signal whose handler raises, at any moment."""

import gc
import itertools
import signal
import sys
import threading

import pytest

from ..support.disks import GatedDisk
from ..support.engine import ATTENTION, BLOCK, CHUNK, EVERYTHING, Machine, tokens
from ..support.waiting import in_background


class Terminated(BaseException):
    pass


@pytest.fixture(params=[signal.SIGINT, signal.SIGTERM], ids=["SIGINT", "SIGTERM"])
def number(request):
    """The number of a signal whose handler raises `Terminated`. The test must leave that handler in place."""

    def handler(*arguments):
        raise Terminated

    previous = signal.signal(request.param, handler)
    yield request.param
    handler_after_the_test = signal.signal(request.param, previous)
    assert handler_after_the_test is handler


def is_interrupted(action, number, at):
    """Run with a real signal sent at the package's nth function call. Returns False if there were fewer."""
    calls = itertools.count()

    def trace(frame, event, argument):
        if event == "call" and "strata_tiers" in frame.f_code.co_filename and next(calls) == at:
            signal.raise_signal(number)

    sys.settrace(trace)
    try:
        action()
    except Terminated:
        return True
    finally:
        sys.settrace(None)
    assert next(calls) <= at, "the signal was lost"
    return False


def live_turn(engine, ids):
    with engine.cache.open(ids[:40]) as sequence:
        sequence.truncate(0)
        sequence.append(engine.rows(ids))
        sequence.park(ids)


def park_and_drop(engine, ids):
    engine.park(ids)
    engine.cache.drop(ids)
    engine.stats()


ACTIONS = {
    "park": lambda engine, ids: engine.park(ids).wait(),
    "restore": lambda engine, ids: engine.reach(ids[:40]),
    "drop": park_and_drop,
    "live": live_turn,
}


@pytest.mark.parametrize("action", ACTIONS)
def test_a_signal_at_any_call_leaks_nothing_and_close_saves_everything(start, number, action):
    layout = ATTENTION if action == "live" else EVERYTHING
    engine = start(layout, ram=32 * BLOCK, disk="64MiB", save="shutdown")
    count = 0
    moments = itertools.chain(range(12), itertools.count(12, 17))  # Each of the first 12 calls, then every 17th.
    for count, at in enumerate(moments):
        ids = tokens(80, count)
        engine.park(ids[:40])
        if not is_interrupted(lambda ids=ids: ACTIONS[action](engine, ids), number, at):
            break
        # A sequence that never reached its `with` is closed by the first call after it has been collected.
        if engine.manager._sequences:
            gc.collect()
            engine.cache.match(ids)
        engine.check()
    assert count > 12
    assert engine.close().unsaved_bytes == 0
    engine = start(layout, disk="64MiB")
    assert {engine.reach(tokens(80, seed)[:40]) for seed in range(count)} == {40}


def test_a_signal_during_close_waits_until_all_is_saved(start, number):
    engine = start(save="shutdown")
    engine.park(tokens(100))
    assert is_interrupted(engine.close, number, 20)
    assert start().reach(tokens(100)) == 100


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs POSIX signals")
def test_wait_ends_at_one_signal_and_close_at_two_ctrl_cs(start, request):
    def press(times):
        disk.reached.wait()
        for _ in range(times):
            threading.Event().wait(0.3)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    disk = GatedDisk()
    engine = start(machine=Machine(disk), io_timeout_s=3600)
    request.addfinalizer(disk.release)
    disk.hold("sync")
    parked = engine.park(tokens(10 * CHUNK))
    for call, times in [(parked.wait, 1), (engine.close, 2)]:
        in_background(lambda times=times: press(times))
        with pytest.raises(KeyboardInterrupt):
            call()
    assert engine.close().unsaved_bytes == 10 * BLOCK
