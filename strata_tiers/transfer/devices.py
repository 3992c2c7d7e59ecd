"""The devices that the engine's arrays are on, and those arrays sorted by device."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, NamedTuple, cast

from ..errors import ConfigError
from ..tiers import capacity
from ..tiers.ram import RamArena
from .capture import refuse_capture
from .device import Device
from .host_device import HostDevice
from .jobs import NO_VIEWS, Copier
from .link import Lane, Link
from .views import View, Views

if TYPE_CHECKING:
    from .cuda import CudaDevice, Pinning


class Arrays(NamedTuple):
    """The arrays of one call: those in host memory, and a lane for each device and stream that has any."""

    host: Views
    lanes: Sequence[Lane]

    @staticmethod
    def of(lane: Lane) -> Arrays:
        return Arrays(NO_VIEWS, [lane])


NO_ARRAYS = Arrays(NO_VIEWS, ())


class Devices:
    """The cache's link to each device. No device is opened, and cupy is not imported, until an array is on one."""

    def __init__(
        self,
        ram: RamArena,
        copier: Copier,
        vram_bytes: Callable[[int], int | None],
        pinned_bytes: int | None,
        *,
        on_host: bool,
    ) -> None:
        """`vram_bytes` gives the size of a device's arena by its number, or None for a share of its free memory.

        With `on_host`, every array counts as being on a `HostDevice`, one for each stage.
        """
        self._ram = ram
        self._copier = copier
        self._vram_bytes = vram_bytes
        self._pinned_bytes = pinned_bytes
        self._on_host = on_host
        self.links: dict[int, Link] = {}
        self.refusals: Counter[str] = Counter()
        self._pinning: Pinning | None = None  # Set once the first CUDA device is opened.
        self._lock = threading.Lock()

    def refuse_capture(self) -> None:
        if self._pinning:
            refuse_capture()

    def sort(self, views: Mapping[int, View], stages: Mapping[int, int]) -> Arrays:
        """Sort a call's arrays by device and stream. Both mappings are by the number of the view."""
        host = Views()
        lanes: dict[tuple[int, int], Lane] = {}
        for index, view in views.items():
            device = stages.get(index, 0) if self._on_host else view.device
            if device is None:
                host[index] = view
                continue
            if (device, view.stream) not in lanes:
                lanes[device, view.stream] = Lane(self._link(device), view.stream, Views())
            lanes[device, view.stream].views[index] = view
        arrays = Arrays(host, list(lanes.values()))
        for lane in arrays.lanes:
            if lane.link.arriving:  # The engine may pass us arrays that it has not waited for.
                lane.link.follow_arrivals(lane)
        return arrays

    def _link(self, index: int) -> Link:
        if index not in self.links:
            with self._lock:
                if index not in self.links:  # Another thread may have opened it meanwhile.
                    self.links[index] = self._open_link(index)
        return self.links[index]

    def _open_link(self, index: int) -> Link:
        device, arena_bytes = self._open_device(index)
        block_bytes = self._ram.block_bytes
        with ExitStack() as on_failure:
            on_failure.callback(_close, device)
            link = Link(index, device, self._copier, arena_bytes // block_bytes, block_bytes)
            on_failure.pop_all()
        if not link.hasher.trusted:
            self.refusals["digests"] += 1
        if self._pinning:
            self._pinning.add_device(cast("CudaDevice", device))
        return link

    def _open_device(self, index: int) -> tuple[Device, int]:
        """Returns the device, and the size in bytes that its VRAM arena is to have."""
        size = self._vram_bytes(index)
        if self._on_host:
            return HostDevice(), size or 0
        refuse_capture()
        try:
            from . import cuda
        except ImportError as error:
            raise ConfigError(
                f"CUDA arrays need cupy: install the cu12 or cu13 extra of strata-tiers ({error})"
            ) from error
        refusals = self.refusals  # If the callback below used `self`, the two objects would form a cycle.
        if not self._pinning:
            self._pinning = cuda.Pinning(
                self._ram, self._copier, self._pinned_bytes, lambda: refusals.update(["pinning"])
            )
        if size is None:
            size = capacity.auto_vram_bytes(cuda.free_bytes(index))
        return cuda.CudaDevice(index, self._pinning), size

    def close(self) -> None:
        """Call once no transfer uses RAM."""
        for link in self.links.values():
            link.settle()
        for link in self.links.values():
            if self._pinning:
                with link.device:
                    self._pinning.close()
            _close(link.device)
        self._pinning = None


def _close(device: Device) -> None:
    with device:
        device.close()
