"""These tests need a process of their own, which tests/transfer/test_on_standin.py gives them.

STRATA_TEST_CUDA=standin runs them on the stand-in, and STRATA_TEST_CUDA=real on a GPU.
"""

import dataclasses
import mmap
import os

import pytest

from strata_tiers.stress import ordering
from strata_tiers.stress.devices import CudaArrays, cuda_devices
from tests.support import cuda
from tests.support.engine import Engine

MODE = os.environ.get("STRATA_TEST_CUDA")
collect_ignore_glob = [] if MODE else ["test_*.py"]
STANDIN = cuda.install() if MODE == "standin" else None


@pytest.fixture(autouse=True, params=["lazy", "random"] if STANDIN else ["real"])
def schedule(request, monkeypatch):
    """The stand-in runs each test twice. The second time, it also looks for races between a launch's threads, and
    gives pinned RAM another address on each device, as Windows does."""
    if STANDIN:
        is_second = request.param == "random"
        STANDIN.standin_schedule(cuda.RANDOM if is_second else cuda.LAZY, len(request.node.name))
        STANDIN.standin_check_races(is_second)
        STANDIN.standin_be_like_windows(is_second)
        STANDIN.standin_refuse_pinning_after(-1)
        STANDIN.standin_pin_at_most(cuda.NO_LIMIT)
        if is_second:
            monkeypatch.setattr(mmap, "MAP_PRIVATE", mmap.MAP_SHARED)  # Only shared pages can have two addresses.
    return request.param


@pytest.fixture(autouse=True)
def few_allocations(schedule):
    """The stand-in opens and closes every allocation around each operation, so a full pool slows later tests."""
    import cupy

    for device in range(len(cuda_devices())):
        with cupy.cuda.Device(device):
            cupy.get_default_memory_pool().free_all_blocks()


@pytest.fixture
def standin():
    """The stand-in's controls. On a card, the test is skipped."""
    if not STANDIN:
        pytest.skip("needs the stand-in's controls")
    return STANDIN


@pytest.fixture
def two_devices():
    if len(cuda_devices()) < 2:
        pytest.skip("needs two devices")


@pytest.fixture
def delay():
    """A function that keeps the current stream busy. The stand-in needs none, because its schedule delays the work."""
    if STANDIN:
        return lambda: None
    return ordering.spinning_kernel()


@pytest.fixture(autouse=True)
def arrays_on_the_device(monkeypatch):
    """Every Engine keeps its arrays on a device, and uses the real VRAM tier in place of the host-backed one."""
    original = Engine.__init__

    def on_cuda(self, *arguments, machine=None, **settings):
        if machine:
            machine = dataclasses.replace(machine, host_vram=False)
        original(self, *arguments, machine=machine, **settings)

    monkeypatch.setattr(Engine, "__init__", on_cuda)
    monkeypatch.setattr(Engine, "to_device", lambda self, arrays: CudaArrays(self.layout).put(arrays))
    monkeypatch.setattr(Engine, "to_host", lambda self, arrays: CudaArrays(self.layout).get(arrays))
