"""The VRAM arenas, one for each device that the engine's arrays are on, and those arrays sorted by device."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ..errors import ConfigError
from ..tiers import capacity
from ..tiers.device import Device, HostDevice
from ..tiers.jobs import Pattern, Views
from ..tiers.ram import RamArena
from ..tiers.views import View
from ..tiers.vram import Range, VramArena, merged

if TYPE_CHECKING:
    from ..tiers.cuda import Pinning

_STAGING_BLOCKS = 2


class Plan(NamedTuple):
    """The share of a block that one lane moves."""

    ranges: list[Range]
    prepared: Sequence[Any]
    size: int


class Lane:
    """The arrays of one call that are on one device and one stream."""

    def __init__(self, arena: VramArena, stream: int) -> None:
        self.arena, self.stream = arena, stream
        self.views: dict[int, View] = {}
        self._plans: dict[Pattern, Plan] = {}

    def plan(self, pattern: Pattern) -> Plan:
        if pattern not in self._plans:
            own = Pattern(piece for piece in pattern.pieces if piece.view in self.views)
            ranges = merged((piece.offset, piece.offset + piece.size) for piece in own.pieces)
            self._plans[pattern] = Plan(ranges, self.arena.device.prepare(own, self.views), own.size)
        return self._plans[pattern]


class Arrays(NamedTuple):
    host: Views
    lanes: Sequence[Lane]


class VramTier:
    def __init__(self, ram: RamArena, size: int | str, *, on_host: bool) -> None:
        """Each arena gets `size` bytes. None is made, and cupy is not imported, until a device is seen."""
        self._ram, self._size, self._on_host = ram, size, on_host
        self.arenas: dict[int, VramArena] = {}
        self.refusals: Counter[str] = Counter()
        self._pinning: Pinning | None = None
        self._lock = threading.Lock()

    def sort(self, views: Views, stages: Mapping[int, int]) -> Arrays:
        host: dict[int, View] = {}
        lanes: dict[tuple[int, int], Lane] = {}
        for index, view in views.items():
            device = stages.get(index, 0) if self._on_host else view.device
            if device is None:
                host[index] = view
                continue
            if (device, view.stream) not in lanes:
                lanes[device, view.stream] = Lane(self.arena(device), view.stream)
            lanes[device, view.stream].views[index] = view
        return Arrays(host, list(lanes.values()))

    def arena(self, index: int) -> VramArena:
        with self._lock:
            if index not in self.arenas:
                device, size = self._open(index)
                blocks = size // self._ram.block_bytes
                self.arenas[index] = VramArena(
                    device, max(blocks, _STAGING_BLOCKS), self._ram.block_bytes, caching=blocks >= _STAGING_BLOCKS
                )
            return self.arenas[index]

    def _open(self, index: int) -> tuple[Device, int]:
        if self._on_host:
            return HostDevice(), 0 if isinstance(self._size, str) else self._size
        try:
            from ..tiers import cuda
        except ImportError as error:
            raise ConfigError(
                f"CUDA arrays need cupy: install the cu12 or cu13 extra of strata-tiers ({error})"
            ) from error
        self._pinning = self._pinning or cuda.Pinning(self._ram)
        device = cuda.CudaDevice(index, self._pinning)
        self.refusals["pinning"] = int(self._pinning.refused)
        return device, capacity.auto_vram_bytes(cuda.free_bytes(index)) if isinstance(self._size, str) else self._size

    def close(self) -> None:
        for arena in self.arenas.values():
            arena.close()
        if self._pinning:
            self._pinning.close()
