"""A restore's `by_layer`, and its result's `wait_for`.

By layer, the parts reach the card one after another, so the engine can run its first layers while the later ones are
still on the bus. It calls `wait_for` before it touches a part. transfer/arrival.py moves the bytes.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from ..errors import UsageError
from ..layout import Layout
from ..transfer.arrival import Arrival
from ..transfer.devices import Arrays
from ..transfer.views import Described, is_on_device
from .arguments import Named
from .block_table import BlockTable
from .context import Context
from .geometry import Column, Geometry

Waiter = Callable[[Sequence[str]], None]  # What a result's `wait_for` calls, with the names of some parts.


def arrival_for(geometry: Geometry, kv: Named, described: Mapping[Column, Described]) -> Arrival | None:
    """What sends the required parts in the layout's order, or None if some of their arrays are not on a card."""
    if any(described[column].view.device is None for column in geometry.chunk.columns):
        return None
    parts = {part.name: part for part in BlockTable(geometry.chunk).parts.values()}
    return Arrival([parts[name] for name in geometry.layout.per_token if name in parts], kv)


def nothing_to_wait_for(layout: Layout) -> Waiter:
    """For a plain restore, whose result need not keep the cache alive."""
    return partial(_check_names, layout)


def waiter_for(context: Context, by_layer: Arrival | None, arrays: Arrays, kv: Named, state: Named) -> Waiter:
    """Call it once a restore by layer has queued all of its work.

    What did not go by layer was queued on the restore's stream. The engine may call `wait_for` on another stream, and
    must see the same bytes whichever way they took. So that work, the `rest`, gets an event too.
    """
    geometry = context.geometry
    rest = Arrival([], {})
    for lane in arrays.lanes:
        for given, columns in ((kv, geometry.per_token), (state, geometry.per_state)):
            on_lane = {}
            for name, array in given.items():
                if columns[name].view in lane.views and is_on_device(array):
                    on_lane[name] = array
            rest.note_queued(lane, on_lane)
    if rest.is_under_way:
        context.manager.wait_at_close(rest)

    def wait_for(names: Sequence[str]) -> None:
        _check_names(geometry.layout, names)
        for arrival in (rest, by_layer):
            if arrival and arrival.is_under_way:  # False once the cache is closed, when the gate would refuse.
                with context.manager.gate:
                    arrival.hand_over(names or [*geometry.per_token, *geometry.per_state])

    return wait_for


def _check_names(layout: Layout, names: Sequence[str]) -> None:
    for name in names:
        if not isinstance(name, str) or (name not in layout.per_token and name not in layout.per_state):
            raise UsageError(f"wait_for takes the names of parts, and the layout has no {name!r:.80}")
