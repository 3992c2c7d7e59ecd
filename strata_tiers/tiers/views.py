"""numpy, torch and cupy arrays, reduced to an address and strides. Imports neither torch nor cupy."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import UsageError

MAX_DIMS = 6
VIEW_WORDS = 3 + 2 * MAX_DIMS

Bytes = NDArray[np.uint8]


def memory_at(address: int, size: int) -> Bytes:
    interface = {"version": 3, "data": (address, False), "shape": (size,), "typestr": "|u1"}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


@dataclass(frozen=True, slots=True)
class View:
    """An array as runs of contiguous bytes. `device` is None in host memory; `stream` is the caller's."""

    address: int
    run_bytes: int
    extents: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    device: int | None = None
    stream: int = 0

    def words(self) -> list[int]:
        """The `View` struct of the native core and the kernels."""
        padding = [0] * (MAX_DIMS - len(self.extents))
        return [self.address, self.run_bytes, len(self.extents), *self.extents, *padding, *self.strides, *padding]

    def as_numpy(self) -> Bytes:
        first_run = memory_at(self.address, self.run_bytes)
        return np.lib.stride_tricks.as_strided(first_run, (*self.extents, self.run_bytes), (*self.strides, 1))


@dataclass(frozen=True, slots=True)
class Described:
    view: View
    shape: tuple[int, ...]
    dtype: str
    writable: bool


def describe(array: Any) -> Described:
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    device, stream, writable = None, 0, True
    if isinstance(array, np.ndarray):
        address, strides, dtype, writable = array.ctypes.data, array.strides, str(array.dtype), array.flags.writeable
    elif torch and isinstance(array, torch.Tensor):
        if array.device.type not in ("cpu", "cuda") or array.layout != torch.strided:
            raise UsageError(f"is a {array.layout} tensor on {array.device}; only dense CPU and CUDA tensors work")
        if array.is_conj() or array.is_neg():
            raise UsageError("is a lazily conjugated or negated tensor; resolve it first")
        address, dtype = array.data_ptr(), str(array.dtype).removeprefix("torch.")
        strides = tuple(stride * array.itemsize for stride in array.stride())
        if array.is_cuda:
            device, stream = array.device.index, torch.cuda.current_stream(array.device).cuda_stream
    elif cupy and isinstance(array, cupy.ndarray):
        address, strides, dtype, device = array.data.ptr, array.strides, str(array.dtype), array.device.id
        stream = cupy.cuda.get_current_stream(device).ptr
    else:
        raise UsageError(f"must be a numpy, torch or cupy array, not a {type(array).__name__}")

    shape = tuple(array.shape)
    run_bytes, dims = _collapse(shape, strides, array.itemsize)
    if len(dims) > MAX_DIMS:
        raise UsageError(f"has {len(dims)} separately strided dimensions; the limit is {MAX_DIMS}")
    view = View(address, run_bytes, tuple(dim[0] for dim in dims), tuple(dim[1] for dim in dims), device, stream)
    return Described(view, shape, dtype, writable and (0 not in view.strides or 0 in shape))


def _collapse(shape: tuple[int, ...], strides: tuple[int, ...], item_bytes: int) -> tuple[int, list[tuple[int, int]]]:
    """Merge dimensions that continue one another, so that copies move the longest runs."""
    dims = [(item_bytes, 1)]
    for extent, stride in zip(reversed(shape), reversed(strides), strict=True):
        inner_extent, inner_stride = dims[-1]
        if extent > 1 and stride == inner_extent * inner_stride:
            dims[-1] = (extent * inner_extent, inner_stride)
        elif extent > 1:
            dims.append((extent, stride))
    return dims[0][0], dims[:0:-1]
