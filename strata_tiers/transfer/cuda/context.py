"""A device's context, and the events and memory that live in it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TypeVar

from cupy.cuda import driver, runtime

from ...config.sizes import format_size
from ...errors import ConfigError
from ..threads import on_another_thread

PORTABLE_AND_MAPPED = 1 | 2
_NOT_READY = 600

T = TypeVar("T")


def _primary_context(index: int) -> int:
    runtime.setDevice(index)
    return driver.ctxGetCurrent()


class Context:
    """Entering makes it current and admits one thread at a time. Leaving restores exactly what was current.

    `setDevice` is never called on the engine's threads: going back by it would make a context on the previous device.
    """

    def __init__(self, index: int) -> None:
        self.index = index
        self._handle = on_another_thread(lambda: _primary_context(index), "strata-context")
        self._lock = threading.RLock()
        self._outer: list[int] = []
        self._memory: dict[int, Callable[[int], None]] = {}
        self._events: list[int] = []
        self.idle_events: list[int] = []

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
        """Make one call without the lock, so that a wait holds up no other thread."""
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
        self._memory.pop(address)(address)

    def new_event(self) -> int:
        if not self.idle_events:
            self._events.append(runtime.eventCreateWithFlags(runtime.eventDisableTiming))
            return self._events[-1]
        return self.idle_events.pop()

    def close(self) -> None:
        while self._memory:
            self.free(next(iter(self._memory)))
        while self._events:
            runtime.eventDestroy(self._events.pop())


class Event:
    """Its handle goes back to the context unharmed, because the collector may run on any thread, at any time."""

    __slots__ = ("_context", "handle")

    def __init__(self, context: Context, handle: int) -> None:
        self._context, self.handle = context, handle

    def is_done(self) -> bool:
        status = self._context.call(runtime.eventQuery, self.handle)
        if status not in (0, _NOT_READY):
            raise runtime.CUDARuntimeError(status)
        return status == 0

    def synchronize(self) -> None:
        self._context.call(runtime.eventSynchronize, self.handle)

    def __del__(self) -> None:
        self._context.idle_events.append(self.handle)
