"""These tests need a process of their own, which tests/test_cuda.py gives them.

STRATA_TEST_CUDA=standin runs them on the stand-in, and STRATA_TEST_CUDA=real on a GPU.
"""

import dataclasses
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
def schedule(request):
    if STANDIN:
        STANDIN.standin_schedule(cuda.LAZY if request.param == "lazy" else cuda.RANDOM, len(request.node.name))
    return request.param


@pytest.fixture
def standin():
    return STANDIN or pytest.skip("needs the stand-in's controls")


@pytest.fixture
def two_devices():
    if len(cuda_devices()) < 2:
        pytest.skip("needs two devices")


@pytest.fixture
def delay():
    return (lambda: None) if STANDIN else ordering.spinning_kernel()


@pytest.fixture(autouse=True)
def arrays_on_the_device(monkeypatch):
    """Every Engine keeps its arrays on a device, and uses the real VRAM tier in place of the host-backed one."""
    original = Engine.__init__

    def on_cuda(self, *arguments, machine=None, **settings):
        original(self, *arguments, machine=machine and dataclasses.replace(machine, host_vram=False), **settings)

    monkeypatch.setattr(Engine, "__init__", on_cuda)
    monkeypatch.setattr(Engine, "to_device", lambda self, arrays: CudaArrays(self.layout).put(arrays))
    monkeypatch.setattr(Engine, "to_host", lambda self, arrays: CudaArrays(self.layout).get(arrays))
