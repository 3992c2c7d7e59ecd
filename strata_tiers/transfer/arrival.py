"""A restore that hands over one part after another, so that the engine can begin on its first layer at once.

Every block holds all of the parts, so the copy engine cannot bring one part alone. A small kernel for each part picks
its rows out of pinned RAM, on the cache's own stream and beside the engine's work.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from .address_table import Integers, LivePart
from .device import Device, Event, wait_for
from .link import Lane
from .rows import RowMove
from .views import Stream, stream_finder


class _OnItsWay(NamedTuple):
    """A part whose copy to a card is queued."""

    device: Device
    arrived: Event
    current_stream: Callable[[], Stream]  # Finds the stream on which the engine will use the part.


class Arrival:
    """The parts that a restore is still copying to the cards. The engine waits for each through `hand_over`.

    An arrival also serves as an `Event`, by which the allocator learns when the blocks in RAM are free again.
    """

    def __init__(self, parts: Sequence[LivePart], arrays: Mapping[str, Any]) -> None:
        """`send` takes `parts` in this order. `arrays` are the engine's, by the names of their parts."""
        self.parts = parts
        # If the engine freed an array that it has not waited for, its allocator would reuse memory that we still fill.
        self._arrays = {part.name: arrays[part.name] for part in parts}
        self._on_their_way: dict[str, _OnItsWay] = {}
        self._last_on_each_card: list[Event] = []

    @property
    def is_under_way(self) -> bool:
        return bool(self._on_their_way)

    def send(self, lane: Lane, blocks: Integers) -> bool:
        """Queue the copies of the lane's parts.

        `blocks` are the RAM addresses of whole entries' blocks, with 0 for a block that is to be skipped.

        Returns False, and queues nothing, if CUDA has not pinned all of those blocks.
        """
        device = lane.link.device
        parts = [part for part in self.parts if part.view in lane.views]
        launches = [_all_rows(part, lane, len(blocks)) for part in parts]
        with lane.link.queueing(lane):
            wanted = blocks != 0
            seen_at = blocks.copy()
            seen_at[wanted] = device.reach(blocks[wanted].tolist())
            if not seen_at[wanted].all():
                return False
            device.wait(device.ahead_stream, [device.record(lane.stream)])  # The engine may still use the arrays.
            events = device.send_parts(seen_at, launches)
            lane.link.note_arrival(events[-1], [rows.view for rows in launches])
        self._last_on_each_card.append(events[-1])
        for part, event in zip(parts, events, strict=True):
            self._on_their_way[part.name] = _OnItsWay(device, event, stream_finder(self._arrays[part.name]))
        return True

    def note_queued(self, lane: Lane, arrays: Mapping[str, Any]) -> None:
        """Note arrays that `send` does not fill, because their copies are already queued on the lane's own stream."""
        with lane.link.device:
            event = lane.link.device.record(lane.stream)
        self._last_on_each_card.append(event)
        for name, array in arrays.items():
            self._on_their_way[name] = _OnItsWay(lane.link.device, event, stream_finder(array))

    def hand_over(self, names: Iterable[str]) -> None:
        """Make the engine's current stream wait for these parts. The host does not wait."""
        for name in names:
            if part := self._on_their_way.get(name):
                stream = part.current_stream()
                with part.device:
                    part.device.wait(stream.handle, [part.arrived])
                self._arrays.pop(name, None)

    def is_done(self) -> bool:
        return all(event.is_done() for event in self._last_on_each_card)

    def synchronize(self) -> None:
        wait_for(self._last_on_each_card)
        self._on_their_way = {}
        self._arrays = {}


def _all_rows(part: LivePart, lane: Lane, blocks: int) -> RowMove:
    """A read of every row that this many blocks hold."""
    count = blocks // part.table.entry_blocks * part.entry_rows
    return RowMove(
        lane.views[part.view],
        first=0,
        length=count,
        filled=count,
        table=0,  # `send_parts` knows where it puts the block table.
        entry_blocks=part.table.entry_blocks,
        block_bytes=part.table.block_bytes,
        offset=part.offset,
        row_bytes=part.row_bytes,
        entry_rows=part.entry_rows,
    )
