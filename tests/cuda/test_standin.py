"""The stand-in's own strictness. The tests of capture also run on a card, which shows that its rules are CUDA's."""

import faulthandler
import os
from concurrent.futures import ThreadPoolExecutor

import cupy
import numpy as np
import pytest
from cupy.cuda import runtime

from strata_tiers.transfer.cuda import CudaDevice
from tests.support.engine import CHUNK, tokens


def fill(array, value, stream):
    runtime.memsetAsync(array.data.ptr, value, array.nbytes, stream.ptr)


def test_captured_work_runs_at_each_replay_and_not_before():
    source = cupy.asarray(np.zeros(8, np.uint8))
    target = cupy.asarray(np.zeros(8, np.uint8))
    runtime.deviceSynchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        fill(source, 1, stream)
        stream.begin_capture(runtime.streamCaptureModeGlobal)
        target.data.copy_from_device_async(source.data, 8, stream)
        graph = stream.end_capture()
        assert target.get().tolist() == [0] * 8
        for value in (2, 3):
            fill(source, value, stream)
            graph.launch()
            assert target.get().tolist() == [value] * 8


def on_another_thread(call):
    with ThreadPoolExecutor(1) as other:
        other.submit(call).result()


FORBIDDEN = {
    "allocating": lambda stream, earlier: runtime.malloc(256),
    "pinning": lambda stream, earlier: runtime.hostAlloc(256, 0),
    "waiting for the stream": lambda stream, earlier: stream.synchronize(),
    "waiting for the device": lambda stream, earlier: runtime.deviceSynchronize(),
    "waiting for an earlier event": lambda stream, earlier: earlier.synchronize(),
    "waiting on another thread": lambda stream, earlier: on_another_thread(earlier.synchronize),
    "waiting for a captured event": lambda stream, earlier: stream.record().synchronize(),
    "following work from outside": lambda stream, earlier: stream.wait_event(earlier),
}


@pytest.mark.parametrize("name", FORBIDDEN)
def test_a_forbidden_call_fails_and_ruins_the_capture(name):
    other = cupy.cuda.Stream(non_blocking=True)
    stream = cupy.cuda.Stream(non_blocking=True)
    earlier = other.record()
    stream.begin_capture(runtime.streamCaptureModeGlobal)
    try:
        with pytest.raises(runtime.CUDARuntimeError, match="Capture"):
            FORBIDDEN[name](stream, earlier)
    finally:
        with pytest.raises(runtime.CUDARuntimeError, match="CaptureInvalidated"):
            stream.end_capture()


def test_a_branch_must_join_the_capture_before_its_end():
    array = cupy.empty(8, "uint8")
    stream = cupy.cuda.Stream()
    branch = cupy.cuda.Stream()

    def capture(join):
        stream.begin_capture(runtime.streamCaptureModeGlobal)
        branch.wait_event(stream.record())
        fill(array, 7, branch)
        if join:
            stream.wait_event(branch.record())
        return stream.end_capture()

    capture(join=True).launch(stream)
    stream.synchronize()
    assert array.get().tolist() == [7] * 8
    with pytest.raises(runtime.CUDARuntimeError, match="Unjoined"):
        capture(join=False)


def test_the_default_stream_may_not_be_used_beside_a_blocking_stream_that_captures():
    array = cupy.empty(8, "uint8")
    stream = cupy.cuda.Stream()
    stream.begin_capture(runtime.streamCaptureModeRelaxed)
    try:
        with pytest.raises(runtime.CUDARuntimeError, match="Implicit"):
            fill(array, 0, cupy.cuda.Stream.null)
    finally:
        with pytest.raises(runtime.CUDARuntimeError, match="CaptureInvalidated"):
            stream.end_capture()


def ends_the_process(action):
    """Whether the stand-in kills a forked child that runs the action."""
    child = os.fork()
    if child == 0:
        try:
            faulthandler.disable()
            action()
            runtime.deviceSynchronize()
        finally:
            os._exit(0)
    _, status = os.waitpid(child, 0)
    return status != 0


@pytest.mark.parametrize(
    ("steps", "is_a_race"),
    [((1, 1, 0), False), ((0, 1, 1), False), ((1, 1, 1), True), ((1, 0, 9), True), ((0, 1, 0), True)],
    ids=["own word", "all load one", "store to a neighbour's", "all store to one", "one stores what all load"],
)
def test_threads_that_race_end_the_process(standin, capfd, steps, is_a_race):
    kernel = cupy.RawKernel('extern "C" __global__ void move_words() {}', "move_words")  # twins.cpp has its body.
    words = cupy.empty(16, "int64")
    standin.standin_check_races(True)
    assert ends_the_process(lambda: kernel((1,), (4,), (words.data.ptr, *steps))) == is_a_race
    assert ("race at" in capfd.readouterr().err) == is_a_race


def test_as_under_windows_a_kernel_cannot_use_the_hosts_address(start, standin, schedule, monkeypatch, capfd):
    def reach_at_the_hosts_address(device, addresses, *, reach=CudaDevice.reach):
        reach(device, addresses)
        return np.array(addresses)

    monkeypatch.setattr(CudaDevice, "reach", reach_at_the_hosts_address)
    assert ends_the_process(lambda: start(directory=None).park(tokens(CHUNK))) == (schedule == "random")
    assert ("cannot reach" in capfd.readouterr().err) == (schedule == "random")
