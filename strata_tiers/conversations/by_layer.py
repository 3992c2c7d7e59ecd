"""A restore's `by_layer`, and its result's `wait_for`. transfer/arrival.py moves the bytes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from ..errors import UsageError
from ..layout import Layout
from ..transfer.arrival import Arrival
from ..transfer.views import Described
from .arguments import Named
from .block_table import BlockTable
from .context import Context
from .geometry import Column, Geometry


def arrival_for(geometry: Geometry, kv: Named, described: Mapping[Column, Described]) -> Arrival | None:
    """What sends the required parts in the layout's order, or None if some of their arrays are not on a card."""
    if any(described[column].view.device is None for column in geometry.chunk.columns):
        return None
    parts = {part.name: part for part in BlockTable(geometry.chunk).parts.values()}
    return Arrival([parts[name] for name in geometry.layout.per_token if name in parts], kv)


def waiter_for(context: Context, arrival: Arrival | None) -> Callable[[Sequence[str]], None]:
    """What a result's `wait_for` calls."""
    layout = context.geometry.layout
    if not arrival:  # Then the result need not keep the cache alive.
        return partial(_check_names, layout)

    def wait_for(names: Sequence[str]) -> None:
        _check_names(layout, names)
        if arrival.is_under_way:  # It is over once the cache has closed, and the gate would then refuse.
            with context.manager.gate:
                arrival.hand_over(names or layout.per_token)

    return wait_for


def _check_names(layout: Layout, names: Sequence[str]) -> None:
    for name in names:
        if not isinstance(name, str) or (name not in layout.per_token and name not in layout.per_state):
            raise UsageError(f"wait_for takes the names of parts, and the layout has no {name!r:.80}")
