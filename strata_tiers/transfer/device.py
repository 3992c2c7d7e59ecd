"""What transfers need of a device. cuda/ has the real one, and host_device.py one for machines that have none."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ..tiers.vram import Range
from .jobs import Pattern
from .rows import DeviceNumbers, Numbers, Rows
from .views import Views

Addresses = NDArray[np.int64]
Placed = tuple[int, Pattern, int]  # A block's address as a kernel sees it, its pattern and its origin.

HANDOVER_BYTES = 136  # The size of a `Handover` in native/digest.cu.


class Event(Protocol):
    """A point in a stream. Any thread may call these, without entering the device."""

    def is_done(self) -> bool: ...
    def synchronize(self) -> None: ...


def wait_for(events: Iterable[Event]) -> None:
    for event in events:
        event.synchronize()


class DigestShare(NamedTuple):
    """What one card hashes. `sums` is scratch on it: for each entry, 64 bytes a KiB of the longest."""

    device: Device
    views: Views
    stream: int
    sums: int


class Device(Protocol):
    """All work is queued on the given stream and runs some time later.

    Every call needs `with device`, which admits one thread at a time, unless it says otherwise. After a call that
    sends a table (`prepare`, `move_rows`, `write`), record an event behind the work that reads it, and only then send
    another.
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
        """Pin these RAM blocks, and give the addresses at which kernels see them: 0 for one that stays pageable.

        The addresses hold for work that is queued before the device is left, and for as long as `keep_pinned` says.
        """

    def keep_pinned(self, owner: object, addresses: Addresses) -> None:
        """Pin a live sequence's blocks, if need be in place of blocks that no live sequence has.

        They stay pinned until the owner names others. Call it with no device entered, because it may enter them all.
        """

    @property
    def pinning_releases(self) -> int:
        """A count that rises whenever an owner lets go of pinned blocks."""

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

    def move_planned_rows(
        self, table: int, parts: int, most_bytes: int, numbers: DeviceNumbers | None, stream: int, *, append: bool
    ) -> None:
        """As `move_rows`, with a table that is on the device already. It is one launch, which a graph can capture."""

    def send_parts(self, blocks: Addresses, parts: Sequence[Rows]) -> list[Event]:
        """Read one part after another through this block table, on the ahead stream. Returns an event for each."""

    def digest(self, shares: Sequence[DigestShare], entries: Sequence[Placed], handovers: int, digests: int) -> None:
        """Write each entry's XXH3-128 to `digests`, which is pinned. This device is one of those that have a share.

        `handovers` is pinned scratch, with room for two for each entry. Call it with no device entered.
        """

    def close(self) -> None:
        """Call once nothing is queued."""
