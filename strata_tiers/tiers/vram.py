"""One device's VRAM arena: a cache of hot blocks, and the staging for gather and scatter.

1. Copies over PCIe run on the arena's own streams. Kernels run on the caller's, so they are ordered with the
   engine's work, and with its allocator, without any event.
2. Each slot remembers the event of its last use, and every use first waits for it.
3. A slot holds only the byte ranges that this device asked for, at their offsets in the block.
"""

from __future__ import annotations

import threading
from bisect import bisect_left, bisect_right
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from .device import Device, Event, Spans
from .views import View

Range = tuple[int, int]
SPAN_BYTES = 24


def merged(ranges: Iterable[Range]) -> list[Range]:
    result: list[Range] = []
    for start, end in sorted(ranges):
        if result and start <= result[-1][1]:
            result[-1] = (result[-1][0], max(end, result[-1][1]))
        else:
            result.append((start, end))
    return result


class Slot:
    __slots__ = ("_edges", "address", "last_use", "tag")

    def __init__(self, address: int) -> None:
        self.address = address
        self.tag: Hashable = None
        self.last_use: Event | None = None
        self._edges: list[int] = []  # Valid ranges, as start, end, start, end...

    def retag(self, tag: Hashable) -> None:
        self.tag, self._edges = tag, []

    def has(self, start: int, end: int) -> bool:
        index = bisect_right(self._edges, start)
        return index % 2 == 1 and end <= self._edges[index]

    def gain(self, start: int, end: int) -> None:
        low, high = bisect_left(self._edges, start), bisect_right(self._edges, end)
        self._edges[low:high] = [start] * (low % 2 == 0) + [end] * (high % 2 == 0)


class VramArena:
    def __init__(self, device: Device, blocks: int, block_bytes: int, *, caching: bool) -> None:
        self.device, self.blocks, self.block_bytes, self.caching = device, blocks, block_bytes, caching
        with device.current():
            self.address = device.allocate(blocks * block_bytes)
        slots = [Slot(self.address + index * block_bytes) for index in range(blocks)]
        self._by_age: OrderedDict[Slot, None] = OrderedDict.fromkeys(slots)
        self._by_tag: dict[Hashable, Slot] = {}
        self._lock = threading.RLock()
        self.hits = self.evictions = 0

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Every method below needs this."""
        with self._lock, self.device.current():
            yield

    @property
    def used_blocks(self) -> int:
        return len(self._by_tag) if self.caching else 0

    def cached(self, tag: Hashable, ranges: Iterable[Range] = ()) -> Slot | None:
        slot = self._by_tag.get(tag)
        if not slot or not self.caching or not all(slot.has(start, end) for start, end in ranges):
            return None
        self._by_age.move_to_end(slot)
        return slot

    def claim(self, tag: Hashable) -> Slot:
        """The slot with this tag, or else the least recently used one."""
        if not (slot := self._by_tag.get(tag)):
            slot = next(iter(self._by_age))
            self.evictions += self._by_tag.pop(slot.tag, None) is not None and self.caching
            slot.retag(tag)
            self._by_tag[tag] = slot
        self._by_age.move_to_end(slot)
        return slot

    def forget(self, tag: Hashable) -> None:
        if slot := self._by_tag.pop(tag, None):
            slot.retag(None)
            self._by_age.move_to_end(slot, last=False)

    def _wait_for(self, slots: Iterable[Slot], stream: int) -> None:
        for event in {slot.last_use for slot in slots}:
            if event:
                self.device.wait(stream, event)

    def _mark(self, slots: Iterable[Slot], stream: int) -> Event:
        event = self.device.record(stream)
        for slot in slots:
            slot.last_use = event
        return event

    def upload(self, slot: Slot, block: int, ranges: Sequence[Range]) -> Event:
        stream = self.device.upload_stream
        self._wait_for([slot], stream)
        for start, end in ranges:
            self.device.upload(slot.address + start, block + start, end - start, stream)
            slot.gain(start, end)
        return self._mark([slot], stream)

    def download(self, slot: Slot, block: int, ranges: Sequence[Range]) -> Event:
        stream = self.device.download_stream
        self._wait_for([slot], stream)
        for start, end in ranges:
            self.device.download(block + start, slot.address + start, end - start, stream)
            slot.gain(start, end)
        return self._mark([slot], stream)

    def scatter(self, slot: Slot, prepared: Sequence[Any], origin: int, stream: int) -> None:
        self._wait_for([slot], stream)
        self.device.move(prepared, slot.address, origin, False, stream)
        self._mark([slot], stream)

    def gather(self, slot: Slot, prepared: Sequence[Any], origin: int, stream: int) -> None:
        self._wait_for([slot], stream)
        self.device.move(prepared, slot.address, origin, True, stream)
        self._mark([slot], stream)

    def collect(self, view: View, spans: Spans, slots: Sequence[Slot], stream: int) -> Event:
        """Copy spans of pinned RAM, and of `slots`, into a view. One other slot must be left for their table."""
        scratch = self.claim(("spans", stream))
        self._wait_for([*slots, scratch], stream)
        step = self.block_bytes // SPAN_BYTES
        for first in range(0, len(spans), step):
            self.device.collect(view, spans[first : first + step], scratch.address, stream)
        return self._mark([*slots, scratch], stream)

    def close(self) -> None:
        with self.locked():
            for event in {slot.last_use for slot in self._by_age}:
                if event:
                    self.device.synchronize(event)
            self._by_tag.clear()
            self.device.close()
