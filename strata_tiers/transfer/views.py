"""numpy, torch and cupy arrays, reduced to an address and strides. Imports neither torch nor cupy."""

from __future__ import annotations

import functools
import sys
from array import array
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..errors import UsageError
from ..tiers.ram import Bytes, memory_at

MAX_DIMS = 6
VIEW_WORDS = 3 + 2 * MAX_DIMS
_ZEROS = (0,) * MAX_DIMS

# The current stream of each library and device. Asking torch takes as long as all the rest, so a call asks once.
Streams = dict[tuple[str, int], int]


class View(NamedTuple):
    """An array as runs of contiguous bytes. `device` is None in host memory; `stream` is the caller's."""

    address: int
    run_bytes: int
    extents: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    device: int | None = None
    stream: int = 0

    def words(self) -> list[int]:
        """The `View` struct of native/tables.h."""
        padding = _ZEROS[(dims := len(self.extents)) :]
        return [self.address, self.run_bytes, dims, *self.extents, *padding, *self.strides, *padding]

    def bounds(self) -> range:
        """The addresses from its lowest byte to its highest. Other arrays may lie in its gaps."""
        reaches = [(extent - 1) * stride for extent, stride in zip(self.extents, self.strides, strict=True)]
        below, above = sum([min(0, reach) for reach in reaches]), sum([max(0, reach) for reach in reaches])
        return range(self.address + below, self.address + above + self.run_bytes)

    def as_numpy(self) -> Bytes:
        first_run = memory_at(self.address, self.run_bytes)
        return np.lib.stride_tricks.as_strided(first_run, (*self.extents, self.run_bytes), (*self.strides, 1))


def view_of_buffer(memory: memoryview) -> View:
    """Its caller keeps the memory alive."""
    return View(np.frombuffer(memory, np.uint8).ctypes.data, memory.nbytes)


class Views(dict[int, View]):
    """Views by their number. It must not change once `table` has been read."""

    @functools.cached_property
    def table(self) -> array[int]:
        """A struct for every number up to the highest. Those that are not given are all zeros."""
        words = [0] * (VIEW_WORDS * (max(self, default=-1) + 1))
        for index, view in self.items():
            words[index * VIEW_WORDS : (index + 1) * VIEW_WORDS] = view.words()
        return array("q", words)


class Described(NamedTuple):
    view: View
    shape: tuple[int, ...]
    dtype: str
    writable: bool


def is_on_device(array: Any) -> bool:
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    return bool(
        (cupy and isinstance(array, cupy.ndarray)) or (torch and isinstance(array, torch.Tensor) and array.is_cuda)
    )


class Stream(NamedTuple):
    handle: int
    owner: object  # The library's own object. cupy destroys a stream when the last reference to that goes.


def stream_finder(array: Any) -> Callable[[], Stream]:
    """A function that gives the current stream of a CUDA array's library and device. It does not keep the array."""
    cupy = sys.modules.get("cupy")
    if cupy and isinstance(array, cupy.ndarray):
        ask, device, handle_name = cupy.cuda.get_current_stream, array.data.device_id, "ptr"
    else:
        ask, device, handle_name = sys.modules["torch"].cuda.current_stream, array.device.index, "cuda_stream"

    def current_stream() -> Stream:
        stream = ask(device)
        return Stream(getattr(stream, handle_name), stream)

    return current_stream


def describe(array: Any, streams: Streams | None = None) -> Described:
    streams = {} if streams is None else streams
    device, stream, writable, stride_bytes = None, 0, True, 1
    if isinstance(array, np.ndarray):
        address, strides, writable = array.ctypes.data, array.strides, array.flags.writeable
    elif (cupy := sys.modules.get("cupy")) and isinstance(array, cupy.ndarray):
        address, strides, device = array.data.ptr, array.strides, array.data.device_id
        if ("cupy", device) not in streams:
            streams["cupy", device] = cupy.cuda.get_current_stream(device).ptr
        stream = streams["cupy", device]
    elif (torch := sys.modules.get("torch")) and isinstance(array, torch.Tensor):
        if not (array.is_cuda or array.is_cpu) or array.layout != torch.strided:
            raise UsageError(f"is a {array.layout} tensor on {array.device}; only dense CPU and CUDA tensors work")
        if array.is_conj() or array.is_neg():
            raise UsageError("is a lazily conjugated or negated tensor; resolve it first")
        address, strides, stride_bytes = array.data_ptr(), array.stride(), array.itemsize
        if array.is_cuda:
            device = array.device.index
            if ("torch", device) not in streams:
                streams["torch", device] = torch.cuda.current_stream(device).cuda_stream
            stream = streams["torch", device]
    else:
        raise UsageError(f"must be a numpy, torch or cupy array, not a {type(array).__name__}")

    shape = tuple(array.shape)
    run_bytes, extents, strides = _collapse(shape, strides, stride_bytes, array.itemsize)
    view = View(address, run_bytes, extents, strides, device, stream)
    return Described(view, shape, _name_of(array.dtype), writable and (0 not in strides or 0 in shape))


@functools.lru_cache(64, typed=True)
def _name_of(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


@functools.lru_cache(256)
def _collapse(
    shape: tuple[int, ...], strides: tuple[int, ...], stride_bytes: int, item_bytes: int
) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    """Merge dimensions that continue one another, so that copies move the longest runs."""
    extents, steps = [item_bytes], [1]
    for extent, stride in zip(reversed(shape), reversed(strides), strict=True):
        if extent > 1 and stride * stride_bytes == extents[-1] * steps[-1]:
            extents[-1] *= extent
        elif extent > 1:
            extents.append(extent)
            steps.append(stride * stride_bytes)
    if (dims := len(extents) - 1) > MAX_DIMS:
        raise UsageError(f"has {dims} separately strided dimensions; the limit is {MAX_DIMS}")
    return extents[0], tuple(extents[:0:-1]), tuple(steps[:0:-1])
