"""The cache shares its process with an engine: it takes no more than it needs, and breaks nothing of the engine's."""

import gc
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import cupy
import numpy as np
import psutil
import pytest

from strata_tiers import Layout, Part, UsageError
from strata_tiers.transfer.cuda import pinning
from tests.cuda.conftest import STANDIN
from tests.support.engine import BLOCK, CHUNK, tokens


@contextmanager
def capturing():
    """Ending a capture raises if any thread has ruined it. The stand-in also shows that no CUDA call was made."""
    gc.collect()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
        try:
            before = STANDIN.standin_count(b"calls") if STANDIN else None
            yield
            if STANDIN:
                assert STANDIN.standin_count(b"calls") == before
        finally:
            stream.end_capture()


@pytest.mark.parametrize("used", [False, True], ids=["first_use", "later"])
def test_a_call_inside_a_capture_is_refused_before_it_touches_cuda(start, used):
    engine = start()
    ids = tokens(40)
    kv = engine.to_device(engine.rows(ids))
    on_device = cupy.asarray(np.array(ids))
    sequence = engine.cache.open([])
    calls = [
        lambda: engine.cache.park(ids, kv),
        lambda: engine.cache.park(on_device, engine.rows(ids)),
        lambda: engine.cache.restore(ids, kv),
        lambda: sequence.append(kv),
        lambda: sequence.read(kv),
        lambda: sequence.read(kv, on_device, check=False),
    ]
    if used:
        sequence.append(kv)
        calls += [lambda: sequence.truncate(0), lambda: sequence.park(ids), sequence.close, engine.close]
    with capturing():
        for call in calls:
            with pytest.raises(UsageError, match="inside a CUDA graph capture"):
                call()
    assert sequence.tokens == (40 if used else 0)
    assert engine.park(ids).tokens == engine.reach(ids) == 40


def test_stats_warming_and_writing_leave_another_threads_capture_alone(start):
    cold = tokens(8 * CHUNK)
    hot = tokens(8 * CHUNK, 1)
    with start() as engine:
        engine.park(cold)
    engine = start(warm=True, vram=16 * BLOCK)
    with engine.manager.gate:  # Keeps warming back.
        parked = engine.cache.park(hot, engine.rows(hot))
        out = engine.to_device(engine.rows(hot))
        engine.cache.restore([*hot, 0], out)  # Leaves uploads to be reaped.
        capture = capturing()  # Entered by hand, because it must begin inside the gate and outlast it.
        capture.__enter__()
    with ThreadPoolExecutor(1) as other:
        while other.submit(engine.stats).result().ram.used_bytes < 16 * BLOCK:
            time.sleep(0.01)
        other.submit(parked.wait).result()
    capture.__exit__(None, None, None)
    assert engine.to_host(out)["k"].tobytes() == engine.rows(hot)["k"].tobytes()


def test_a_cache_on_the_second_device_makes_no_context_on_the_first(start, standin):
    engine = start(Layout({"k": Part((256,), "int8", stage=1)}), vram=32 * BLOCK)
    ids = tokens(100)
    kv = engine.to_device(engine.rows(ids))
    gc.collect()

    def use():  # On a new thread, whose current device is the first.
        engine.cache.park(ids, kv)
        engine.cache.restore(ids, kv)
        with engine.cache.open(ids) as sequence:
            sequence.append({"k": kv["k"][:1]})
            sequence.read(kv)
        engine.stats()
        engine.close()
        gc.collect()
        return cupy.cuda.runtime.getDevice(), cupy.cuda.driver.ctxGetCurrent()

    on_first_before = standin.standin_count(b"context 0")
    on_second_before = standin.standin_count(b"context 1")
    with ThreadPoolExecutor(1) as other:
        assert other.submit(use).result() == (0, 0)
    assert standin.standin_count(b"context 0") == on_first_before
    assert standin.standin_count(b"context 1") > on_second_before


def test_ram_is_pinned_and_committed_as_it_fills(start, standin):
    engine = start(Layout({"k": ((1 << 20,), "int8")}), directory=None, block="2MiB", ram="16GiB")
    ids = tokens(40)
    kv = engine.to_device({"k": np.zeros((40, 1 << 20), np.int8)})
    pinned = standin.standin_registered_bytes()
    resident = psutil.Process().memory_info().rss
    engine.cache.park(ids[:2], kv)
    assert standin.standin_registered_bytes() - pinned == pinning.PIECE_BYTES
    engine.cache.park(ids, kv)
    assert standin.standin_registered_bytes() - pinned == 2 * pinning.PIECE_BYTES
    assert psutil.Process().memory_info().rss - resident < 512 << 20
    engine.close()
    assert standin.standin_registered_bytes() == pinned


def test_no_copy_spans_two_pinned_pieces(start, monkeypatch):
    monkeypatch.setattr(pinning, "PIECE_BYTES", 3 * BLOCK)
    engine = start(vram=32 * BLOCK)
    first = tokens(20 * CHUNK)
    second = tokens(40 * CHUNK, 1)
    assert [engine.park(ids).tokens for ids in (first, second)] == [len(first), len(second)]
    assert engine.restore([*first, 0]).usage.ram_bytes == 20 * BLOCK


PROGRAM = """
import threading
from tests.cuda import conftest
import cupy
from strata_tiers import Config, Identity, Layout, TieredCache

def engine(kv):
    threading.main_thread().join()
    with TieredCache(Config(ram="16MiB", vram=0), Identity("model"), Layout({"k": ((64,), "int8")})) as cache:
        tokens = cache.park([1, 2, 3], kv).tokens
        print(tokens, "tokens, on device", cupy.cuda.runtime.getDevice())

with cupy.cuda.Device(cupy.cuda.runtime.getDeviceCount() - 1):
    kv = {"k": cupy.empty((3, 64), "int8")}
threading.Thread(target=engine, args=(kv,)).start()
"""


def test_the_first_call_may_come_after_the_main_thread_has_returned_and_keeps_its_threads_device(schedule):
    """In a new process, because cupy compiles the kernels only once."""
    if schedule == "random":
        pytest.skip("it does not depend on the schedule")
    result = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("3 tokens, on device 0\n", "")
