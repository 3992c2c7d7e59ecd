"""What transfers need of a device. cuda/ has the real one, and host_device.py one for machines that have none."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ..tiers.vram import Range
from .jobs import Pattern
from .rows import DeviceNumbers, Numbers, RowMove
from .views import Views

Addresses = NDArray[np.int64]
# A block that a kernel is to move: (its address as the kernel sees it, its pattern, its origin).
# It is a plain tuple, because a named one would cost a Python call for each block.
Placed = tuple[int, Pattern, int]

WORD_BYTES = 8  # Every field of every table is a 64-bit integer.
HANDOVER_BYTES = 136  # The size of a `Handover` in native/digest.cu.


class Event(Protocol):
    """A point in a stream. Any thread may call these, without entering the device."""

    def is_done(self) -> bool: ...
    def synchronize(self) -> None: ...


def wait_for(events: Iterable[Event]) -> None:
    for event in events:
        event.synchronize()


class DigestShare(NamedTuple):
    """The arrays that one card hashes, and the stream on which it does so."""

    device: Device
    views: Views
    stream: int
    sums: int  # The address of scratch on the card. Each entry gets 64 bytes for every KiB of the longest entry.


class Device(Protocol):
    """A card. All work is queued on the given stream and runs some time later.

    Unless a method says otherwise, call it with the device entered, which means inside `with device`. That admits one
    thread at a time, and makes the card's context current.

    `prepare`, `move_rows` and `write` send a table to the card through a ring. After each, queue the work that reads
    the table and record an event behind it, before sending another table. The ring learns from those events which of
    its room is free again.
    """

    upload_stream: int  # For copies from RAM to the VRAM arena.
    download_stream: int  # For copies from the VRAM arena to RAM.
    ahead_stream: int  # For small kernels that fetch rows beside the engine's work.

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

        The blocks stay pinned until `owner` names others. Call it with no device entered: it may enter them all.
        """

    @property
    def pinning_releases(self) -> int:
        """A count that rises whenever an owner lets go of pinned blocks."""

    def record(self, stream: int) -> Event: ...
    def wait(self, stream: int, events: Iterable[Event | None]) -> None:
        """Make the stream's later work wait for these events. The host does not wait."""

    def copy(
        self, frames: Sequence[int], blocks: Sequence[int], ranges: Sequence[Sequence[Range]], *, upload: bool
    ) -> None:
        """Copy ranges between VRAM frames and pinned blocks, on the upload or the download stream."""

    def write(self, address: int, words: Addresses, stream: int) -> None:
        """Copy a few words from pageable memory to the device."""

    def prepare(self, views: Views, blocks: Sequence[Placed], stream: int) -> Any:
        """Send the table that describes a window of blocks. Returns the `window` that `move_blocks` takes."""

    def move_blocks(self, window: Any, stream: int, *, gather: bool, in_ram: bool) -> None:
        """Launch one kernel that gathers or scatters the blocks. They are in VRAM, or with `in_ram` in pinned RAM."""

    def move_rows(
        self, parts: Sequence[RowMove], numbers: Numbers | None, stream: int, *, append: bool = False
    ) -> None:
        """Launch one kernel that reads or appends rows of a live sequence. `numbers` picks the rows of a read."""

    def move_planned_rows(
        self, table: int, parts: int, most_bytes: int, numbers: DeviceNumbers | None, stream: int, *, append: bool
    ) -> None:
        """As `move_rows`, with a table that is on the device already. It is one launch, which a graph can capture."""

    def send_parts(self, blocks: Addresses, parts: Sequence[RowMove]) -> list[Event]:
        """Read one part after another through this block table, on the ahead stream. Returns an event for each."""

    def digest(self, shares: Sequence[DigestShare], entries: Sequence[Placed], handovers: int, digests: int) -> None:
        """Queue kernels that write each entry's XXH3-128 to the pinned memory at `digests`.

        This device is one of those that have a share. `handovers` is pinned scratch, with room for two handovers for
        each entry. Call it with no device entered.
        """

    def close(self) -> None:
        """Call once nothing is queued."""
