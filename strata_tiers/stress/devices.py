"""Where a synthetic engine keeps its arrays: in host memory, or on CUDA devices."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..layout import Layout
from .synthetic import NumpyArrays

STAND_IN = "CUDA stand-in"  # The name of the devices that the tests emulate.


def cuda_devices() -> list[str]:
    """The names of the usable CUDA devices."""
    try:
        from cupy.cuda import runtime
    except ImportError:
        return []
    try:
        return [runtime.getDeviceProperties(index)["name"].decode() for index in range(runtime.getDeviceCount())]
    except RuntimeError:  # No driver, or no device.
        return []


class HostArrays:
    """Has the same methods as `CudaArrays`, for numpy arrays."""

    @contextmanager
    def streams(self) -> Iterator[None]:
        yield

    def empty(self, name: str, shape: tuple[int, ...], dtype: Any) -> Any:
        return np.empty(shape, dtype)

    def put(self, arrays: NumpyArrays) -> dict[str, Any]:
        return arrays

    def fill(self, target: Any, source: NDArray[Any]) -> None:
        target[...] = source

    def get(self, arrays: Mapping[str, Any]) -> NumpyArrays:
        return dict(arrays)


class CudaArrays:
    """Makes and fills cupy arrays, each on the device of its part's stage.

    It uses none of cupy's own kernels, which the stand-in cannot run. A copy to a device stays queued on the current
    stream, as an engine's work would.
    """

    def __init__(self, layout: Layout) -> None:
        import cupy

        self._cupy = cupy
        parts = {**layout.per_token, **layout.per_state}
        self._device_of = {name: part.stage or 0 for name, part in parts.items()}

    @contextmanager
    def streams(self) -> Iterator[None]:
        """Give this thread a stream of its own on each device, as an engine has."""
        cuda = self._cupy.cuda

        def switch_back(own: Any, previous: Any) -> None:
            with cuda.Device(own.device_id):
                own.synchronize()
                previous.use()

        with ExitStack() as stack:
            for device in set(self._device_of.values()):
                with cuda.Device(device):
                    own = cuda.Stream(non_blocking=True)
                    stack.callback(switch_back, own, cuda.get_current_stream())
                    own.use()
            yield

    def empty(self, name: str, shape: tuple[int, ...], dtype: Any) -> Any:
        with self._cupy.cuda.Device(self._device_of[name]):
            return self._cupy.empty(shape, dtype)

    def fill(self, target: Any, source: NDArray[Any]) -> None:
        """Queue a copy from the host into an array on a device."""
        runtime = self._cupy.cuda.runtime
        source = np.ascontiguousarray(source)
        with target.device:
            stream = self._cupy.cuda.get_current_stream().ptr
            if source.nbytes:
                runtime.memcpyAsync(
                    target.data.ptr, source.ctypes.data, source.nbytes, runtime.memcpyHostToDevice, stream
                )

    def put(self, arrays: NumpyArrays) -> dict[str, Any]:
        """Copies of these host arrays, on the devices."""
        placed = {name: self.empty(name, array.shape, array.dtype) for name, array in arrays.items()}
        for name, array in arrays.items():
            self.fill(placed[name], array)
        return placed

    def get(self, arrays: Mapping[str, Any]) -> NumpyArrays:
        """Copies of these arrays, on the host. It waits for the current stream of each array's device."""
        cuda = self._cupy.cuda
        fetched = {}
        for name, array in arrays.items():
            with array.device:
                target = np.empty(array.shape, array.dtype)
                fetched[name] = target
                stream = cuda.get_current_stream()
                if array.nbytes:
                    cuda.runtime.memcpyAsync(
                        target.ctypes.data, array.data.ptr, array.nbytes, cuda.runtime.memcpyDeviceToHost, stream.ptr
                    )
                stream.synchronize()
        return fetched
