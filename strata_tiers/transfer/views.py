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

# The current stream's handle, by (library, device). Asking torch for it takes as long as all the rest of `describe`,
# so each call of the cache asks once and keeps the answer here.
Streams = dict[tuple[str, int], int]


class View(NamedTuple):
    """An array as runs of contiguous bytes, which are laid out along up to `MAX_DIMS` outer dimensions."""

    address: int
    run_bytes: int
    extents: tuple[int, ...] = ()  # Outermost first. A contiguous array has none.
    strides: tuple[int, ...] = ()  # In bytes.
    device: int | None = None  # None in host memory.
    stream: int = 0  # The caller's current stream on that device.

    def words(self) -> list[int]:
        """The `View` struct of native/tables.h."""
        dims = len(self.extents)
        padding = _ZEROS[dims:]
        return [self.address, self.run_bytes, dims, *self.extents, *padding, *self.strides, *padding]

    def bounds(self) -> range:
        """The addresses from its lowest byte to its highest. Other arrays may lie in its gaps."""
        reaches = [(extent - 1) * stride for extent, stride in zip(self.extents, self.strides, strict=True)]
        below = sum([min(0, reach) for reach in reaches])  # A stride may be negative.
        above = sum([max(0, reach) for reach in reaches])
        return range(self.address + below, self.address + above + self.run_bytes)

    def as_numpy(self) -> Bytes:
        first_run = memory_at(self.address, self.run_bytes)
        return np.lib.stride_tricks.as_strided(first_run, (*self.extents, self.run_bytes), (*self.strides, 1))


def view_of_buffer(memory: memoryview) -> View:
    """The view holds no reference to the memory, so the caller must keep it alive."""
    return View(np.frombuffer(memory, np.uint8).ctypes.data, memory.nbytes)


class Views(dict[int, View]):
    """Views by their number. Do not change the dict once `table` has been read, because that is cached."""

    @functools.cached_property
    def table(self) -> array[int]:
        """A `View` struct for every number up to the highest. The struct of a missing view is all zeros."""
        words = [0] * (VIEW_WORDS * (max(self, default=-1) + 1))
        for index, view in self.items():
            words[index * VIEW_WORDS : (index + 1) * VIEW_WORDS] = view.words()
        return array("q", words)


class Described(NamedTuple):
    """An array's view, and what is needed to check the array against the layout."""

    view: View
    shape: tuple[int, ...]
    dtype: str
    writable: bool


def is_on_device(array: Any) -> bool:
    # A library that has not been imported cannot have made the array.
    torch = sys.modules.get("torch")
    cupy = sys.modules.get("cupy")
    if cupy and isinstance(array, cupy.ndarray):
        return True
    return bool(torch and isinstance(array, torch.Tensor) and array.is_cuda)


class Stream(NamedTuple):
    handle: int
    owner: object  # The library's own object. cupy destroys a stream when the last reference to that goes.


def stream_finder(array: Any) -> Callable[[], Stream]:
    """A function that gives the current stream of a CUDA array's library and device. It does not keep the array."""
    cupy = sys.modules.get("cupy")
    if cupy and isinstance(array, cupy.ndarray):
        ask = cupy.cuda.get_current_stream
        device = array.data.device_id
        handle_name = "ptr"
    else:
        ask = sys.modules["torch"].cuda.current_stream
        device = array.device.index
        handle_name = "cuda_stream"

    def current_stream() -> Stream:
        stream = ask(device)
        return Stream(getattr(stream, handle_name), stream)

    return current_stream


def describe(array: Any, streams: Streams | None = None) -> Described:
    """Reduce an array to a view. A UsageError's message is written to follow the array's name.

    This runs for each array of each call, so the three libraries share one function.
    """
    if streams is None:
        streams = {}
    device = None
    stream = 0
    writable = True
    stride_unit_bytes = 1
    if isinstance(array, np.ndarray):
        address = array.ctypes.data
        strides = array.strides
        writable = array.flags.writeable
    elif (cupy := sys.modules.get("cupy")) and isinstance(array, cupy.ndarray):
        address = array.data.ptr
        strides = array.strides
        device = array.data.device_id
        if ("cupy", device) not in streams:
            streams["cupy", device] = cupy.cuda.get_current_stream(device).ptr
        stream = streams["cupy", device]
    elif (torch := sys.modules.get("torch")) and isinstance(array, torch.Tensor):
        if not (array.is_cuda or array.is_cpu) or array.layout != torch.strided:
            raise UsageError(f"is a {array.layout} tensor on {array.device}; only dense CPU and CUDA tensors work")
        if array.is_conj() or array.is_neg():
            raise UsageError("is a lazily conjugated or negated tensor; resolve it first")
        address = array.data_ptr()
        strides = array.stride()
        stride_unit_bytes = array.itemsize  # torch counts strides in items.
        if array.is_cuda:
            device = array.device.index
            if ("torch", device) not in streams:
                streams["torch", device] = torch.cuda.current_stream(device).cuda_stream
            stream = streams["torch", device]
    else:
        raise UsageError(f"must be a numpy, torch or cupy array, not a {type(array).__name__}")

    shape = tuple(array.shape)
    run_bytes, extents, strides = _collapse(shape, strides, stride_unit_bytes, array.itemsize)
    if 0 in strides and 0 not in shape:
        writable = False  # It is broadcast, so several of its items share their bytes.
    view = View(address, run_bytes, extents, strides, device, stream)
    return Described(view, shape, _name_of(array.dtype), writable)


@functools.lru_cache(64, typed=True)
def _name_of(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


@functools.lru_cache(256)
def _collapse(
    shape: tuple[int, ...], strides: tuple[int, ...], stride_unit_bytes: int, item_bytes: int
) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    """Merge dimensions that continue one another, so that copies move the longest runs.

    Returns a view's `run_bytes`, `extents` and `strides`.
    """
    # These are built from the inside out, and begin with the bytes of one item as a dimension of their own.
    extents = [item_bytes]
    steps = [1]
    for extent, stride in zip(reversed(shape), reversed(strides), strict=True):
        if extent <= 1:
            continue
        step = stride * stride_unit_bytes
        if step == extents[-1] * steps[-1]:
            extents[-1] *= extent
        else:
            extents.append(extent)
            steps.append(step)
    run_bytes, *outer_extents = extents
    if len(outer_extents) > MAX_DIMS:
        raise UsageError(f"has {len(outer_extents)} separately strided dimensions; the limit is {MAX_DIMS}")
    return run_bytes, tuple(reversed(outer_extents)), tuple(reversed(steps[1:]))
