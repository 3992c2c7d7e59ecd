"""A restore has two steps: resolve the prompt to a match (resolving.py), and deliver that match (delivering.py)."""

from __future__ import annotations

from dataclasses import replace

from ..blocks.disk_jobs import Outcome
from ..results import Restored
from .arguments import Named, row_arrays, state_views
from .by_layer import arrival_for, waiter_for
from .context import Context
from .delivering import Delivery
from .index import Match
from .prompt import Prompt
from .resolving import Resolver


def resume(resolver: Resolver, delivery: Delivery) -> Match:
    """Resolve and deliver, which nearly always takes one round.

    There is another round if an entry could not be loaded, or if more was fetched from elsewhere. Each round loads
    only what the arrays do not have yet.
    """
    delivery.send_head(resolver.lease)
    match = resolver.look_up()
    resolver.ask_ahead(match)
    while not _deliver(match, resolver, delivery):
        match = resolver.look_up()
    resolver.explain(match)
    delivery.finish(match)
    return match


def _deliver(match: Match, resolver: Resolver, delivery: Delivery) -> bool:
    """Returns whether this match is the final one, and all of it is in the arrays or on its way there."""
    loaded = delivery.load(match)
    if loaded.failed:
        resolver.note_failure([move.entry for move, outcome in loaded.failed if outcome is Outcome.UNAVAILABLE])
        return False
    if resolver.fetch_more(match, delivery):
        return False
    return delivery.send_by_layer()


def restore(context: Context, prompt: Prompt, kv: Named, state: Named | None, *, by_layer: bool) -> Restored:
    arrival = None
    try:
        with context.manager.gate:
            rows = row_arrays(context.geometry, kv, writing=True, complete=True)
            views = state_views(context.geometry, state, writing=True)
            if by_layer:
                arrival = arrival_for(context.geometry, kv, rows)
            delivery = Delivery(context, prompt, rows, views, arrival=arrival)
            with_sides = any(column.part.optional for column in rows)
            with context.manager.lease() as lease:
                match = resume(Resolver(context, prompt, lease, with_sides=with_sides), delivery)
            restored = delivery.result(match)
            if not by_layer:
                return restored
            return replace(restored, _wait_for=waiter_for(context, arrival, delivery.arrays, kv, state or {}))
    except BaseException:  # Ctrl-C too, which the gate raises last. The caller gets no result that it could wait for.
        if arrival:
            arrival.synchronize()
        raise
