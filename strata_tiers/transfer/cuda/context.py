"""A device's context, and the events and memory that live in it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TypeVar

from cupy.cuda import driver, runtime

from ...config.sizes import format_size
from ...errors import ConfigError
from ..threads import on_another_thread

# Flags for pinning memory. They have the same values for cudaHostAlloc and cudaHostRegister.
_PORTABLE = 1  # It counts as pinned for every device.
_MAPPED = 2  # Kernels can read and write it.
PORTABLE_AND_MAPPED = _PORTABLE | _MAPPED

_SUCCESS = 0  # cudaSuccess.
_NOT_READY = 600  # cudaErrorNotReady.

T = TypeVar("T")


def _primary_context(index: int) -> int:
    """Call it on a thread of its own, because it changes the thread's device."""
    runtime.setDevice(index)
    return driver.ctxGetCurrent()


class CudaContext:
    """A device's primary context. `with context` makes it current, and admits one thread at a time.

    Leaving restores exactly the context that was current before, even if that was none. `setDevice` is never called
    on the engine's threads: using it to go back would make a context on the previous device, which takes its memory.
    """

    def __init__(self, index: int) -> None:
        self.index = index
        self._handle = on_another_thread(lambda: _primary_context(index), "strata-context")
        self._lock = threading.RLock()
        self._outer: list[int] = []  # The contexts to restore, one for each nested `with`.
        self._memory: dict[int, Callable[[int], None]] = {}  # Each allocation, and the function that frees it.
        self._events: list[int] = []  # Every event handle that was made.
        self.idle_events: list[int] = []  # The handles that are free to be recorded again.

    def __enter__(self) -> None:
        self._lock.acquire()
        self._outer.append(driver.ctxGetCurrent())
        driver.ctxSetCurrent(self._handle)

    def __exit__(self, *exception: object) -> None:
        try:
            driver.ctxSetCurrent(self._outer.pop())
        finally:
            self._lock.release()

    def call(self, function: Callable[[int], T], handle: int) -> T:
        """Make one CUDA call in this context, but without the lock, so that a wait holds up no other thread."""
        outer = driver.ctxGetCurrent()
        try:
            driver.ctxSetCurrent(self._handle)
            return function(handle)
        finally:
            driver.ctxSetCurrent(outer)

    def allocate(self, size: int, *, pinned: bool = False) -> int:
        try:
            address = runtime.hostAlloc(size, PORTABLE_AND_MAPPED) if pinned else runtime.malloc(size)
        except runtime.CUDARuntimeError as error:
            amount = format_size(size)
            cause = f"cannot pin even {amount}" if pinned else f"has no {amount} to spare"
            raise ConfigError(f"vram: device {self.index} {cause}: {error}") from error
        self._memory[address] = runtime.freeHost if pinned else runtime.free
        return address

    def free(self, address: int) -> None:
        release = self._memory.pop(address)
        release(address)

    def new_event(self) -> int:
        if self.idle_events:
            return self.idle_events.pop()
        handle = runtime.eventCreateWithFlags(runtime.eventDisableTiming)
        self._events.append(handle)
        return handle

    def close(self) -> None:
        while self._memory:
            self.free(next(iter(self._memory)))
        while self._events:
            runtime.eventDestroy(self._events.pop())


class CudaEvent:
    """A recorded event.

    When it is collected, its handle goes back to the context for reuse. Destroying the handle would be a CUDA call,
    and the collector may run on any thread at any time, even during a graph capture.
    """

    __slots__ = ("_context", "handle")

    def __init__(self, context: CudaContext, handle: int) -> None:
        self._context = context
        self.handle = handle

    def is_done(self) -> bool:
        status = self._context.call(runtime.eventQuery, self.handle)
        if status not in (_SUCCESS, _NOT_READY):
            raise runtime.CUDARuntimeError(status)
        return status == _SUCCESS

    def synchronize(self) -> None:
        self._context.call(runtime.eventSynchronize, self.handle)

    def __del__(self) -> None:
        self._context.idle_events.append(self.handle)
