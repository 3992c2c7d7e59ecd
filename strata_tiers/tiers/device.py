"""What the VRAM arena needs of a device, and a version in host memory for machines that have none."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from .jobs import Pattern, Views
from .portable import copy_range
from .ram import RamArena
from .views import View, memory_at

Spans = NDArray[np.int64]  # Rows of (source address, start in the view, size).


class Event(Protocol):
    stream: int


class Device(Protocol):
    """All work is queued on the given stream and runs some time later."""

    upload_stream: int
    download_stream: int

    def current(self) -> Any:
        """A context in which the calls below go to this device."""

    def allocate(self, size: int) -> int: ...
    def record(self, stream: int) -> Event: ...
    def wait(self, stream: int, event: Event) -> None: ...
    def is_done(self, event: Event) -> bool: ...
    def synchronize(self, event: Event) -> None: ...
    def upload(self, to: int, source: int, size: int, stream: int) -> None: ...
    def download(self, to: int, source: int, size: int, stream: int) -> None: ...

    def reachable(self, address: int) -> int | None:
        """The address at which kernels can read this RAM block, if it is pinned."""

    def prepare(self, pattern: Pattern, views: Views) -> Sequence[Any]:
        """The launch arguments for a pattern, to be used for many blocks."""

    def move(self, prepared: Sequence[Any], block: int, origin: int, gather: bool, stream: int) -> None: ...
    def collect(self, view: View, spans: Spans, scratch: int, stream: int) -> None: ...
    def close(self) -> None: ...


class _Done:
    stream = 0


class HostDevice:
    """Does everything at once, in host memory. It exercises the tier's logic and says nothing of its speed."""

    upload_stream = download_stream = 0

    def current(self) -> HostDevice:
        return self

    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...

    def allocate(self, size: int) -> int:
        self._memory: RamArena | None = RamArena(1, size)
        return self._memory.address

    def record(self, stream: int) -> Event:
        return _Done()

    def wait(self, stream: int, event: Event) -> None: ...
    def synchronize(self, event: Event) -> None: ...

    def is_done(self, event: Event) -> bool:
        return True

    def upload(self, to: int, source: int, size: int, stream: int) -> None:
        ctypes.memmove(to, source, size)

    download = upload

    def reachable(self, address: int) -> int | None:
        return address

    def prepare(self, pattern: Pattern, views: Views) -> Sequence[Any]:
        return [(piece, views[piece.view].as_numpy()) for piece in pattern.pieces]

    def move(self, prepared: Sequence[Any], block: int, origin: int, gather: bool, stream: int) -> None:
        for piece, strided in prepared:
            copy_range(strided, piece.start_at(origin), memory_at(block + piece.offset, piece.size), gather=gather)

    def collect(self, view: View, spans: Spans, scratch: int, stream: int) -> None:
        strided = view.as_numpy()
        for source, start, size in spans.tolist():
            copy_range(strided, start, memory_at(source, size), gather=False)

    def close(self) -> None:
        self._memory = None
