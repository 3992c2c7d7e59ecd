"""What transfers need of a device. cuda.py has the real one, and host_device.py one for machines that have none."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ..tiers.vram import Range
from .jobs import Pattern
from .rows import Numbers, Rows
from .views import Views

Addresses = NDArray[np.int64]
Placed = tuple[int, Pattern, int]  # A block's address as a kernel sees it, its pattern and its origin.


class Event(Protocol):
    """A point in a stream. Any thread may call these, without entering the device."""

    def is_done(self) -> bool: ...
    def synchronize(self) -> None: ...


def wait_for(events: Iterable[Event]) -> None:
    for event in events:
        event.synchronize()


class Device(Protocol):
    """All work is queued on the given stream and runs some time later.

    Every call needs `with device`, which admits one thread at a time. After a call that sends a table (`prepare`,
    `move_rows`, `write`, `digest`), record an event behind the work that reads it before sending another.
    """

    upload_stream: int
    download_stream: int
    ahead_stream: int

    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...

    def allocate(self, size: int, *, pinned: bool = False) -> int:
        """Memory on the device, or pinned on the host. What is not freed goes at `close`."""

    def free(self, address: int) -> None: ...

    def reach(self, addresses: Sequence[int]) -> Addresses:
        """Pin these RAM blocks, and give the addresses at which kernels see them: 0 for one that stays pageable."""

    def record(self, stream: int) -> Event: ...
    def wait(self, stream: int, events: Iterable[Event | None]) -> None: ...

    def copy(
        self, frames: Sequence[int], blocks: Sequence[int], ranges: Sequence[Sequence[Range]], *, upload: bool
    ) -> None:
        """Copy ranges between VRAM frames and pinned blocks, on the upload or the download stream."""

    def write(self, address: int, words: Addresses, stream: int) -> None:
        """Copy a few words from pageable memory to the device."""

    def prepare(self, views: Views, blocks: Sequence[Placed], stream: int) -> Any:
        """Send a window's table."""

    def move_blocks(self, window: Any, stream: int, *, gather: bool, in_ram: bool) -> None: ...

    def move_rows(
        self, parts: Sequence[Rows], numbers: Numbers | None, stream: int, *, append: bool = False
    ) -> None: ...

    def digest(self, views: Views, entries: Sequence[Placed], sums: int, digests: int, stream: int) -> None:
        """Write each entry's XXH3-128 to `digests`. `sums` is scratch: 64 bytes a KiB of the longest, for each."""

    def close(self) -> None:
        """Call once nothing is queued."""
