"""Queues the kernels of native/digest.cu, on one card or in turns on several."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, cast

import numpy as np

from ..device import HANDOVER_BYTES, DigestShare, Event, Placed
from ..jobs import VIEW_COLUMN, Pattern

if TYPE_CHECKING:
    from .device import CudaDevice

_SUM_THREADS = 256  # In a thread block of `sum_kibs`.
_LANES = 8  # XXH3's. `take_turn` has a thread for each.
_THREADS_A_KIB = _LANES // 2  # A thread of `sum_kibs` sums one pair of lanes.


def _turns_needed(shares: Sequence[DigestShare], patterns: set[Pattern]) -> int:
    """How many turns it takes to get through the entry that changes cards the most.

    The cards take turns in a circle, and in its turn a card goes on until it meets another card's piece.
    """
    if len(shares) == 1:
        return 1
    card_of_view = np.zeros(max([pattern.view_count for pattern in patterns]), np.int64)
    for number, share in enumerate(shares):
        card_of_view[[view for view in share.views if view < len(card_of_view)]] = number
    most_changes = 0
    for pattern in patterns:
        card_of_piece = card_of_view[pattern.table[:, VIEW_COLUMN]]
        # The turn passes from card 0 to the first piece's card, and then round the circle to each next piece's card.
        steps = (card_of_piece[1:] - card_of_piece[:-1]) % len(shares)
        most_changes = max(most_changes, int(card_of_piece[0] + steps.sum()))
    return most_changes + 1


def queue_digests(shares: Sequence[DigestShare], entries: Sequence[Placed], handovers: int, digests: int) -> None:
    """See `Device.digest`."""
    devices = [cast("CudaDevice", share.device) for share in shares]
    patterns = {pattern for _, pattern, _ in entries}
    count = len(entries)
    most_kibs = -(-max([pattern.size for pattern in patterns]) // 1024)
    with ExitStack() as entered:
        # Every turn reads its card's table again. So each card stays entered, and no other thread overwrites the table.
        tables = []
        for device, share in zip(devices, shares, strict=True):
            entered.enter_context(device)
            table = device.prepare(share.views, entries, share.stream).table
            tables.append(table)
            grid = (-(-_THREADS_A_KIB * most_kibs // _SUM_THREADS), count)
            device.launch("sum_kibs", grid, _SUM_THREADS, (table, share.sums, most_kibs), share.stream)

        # `handovers` has two buffers. Each turn reads the one that the turn before it wrote, and writes the other.
        buffers = (handovers, handovers + count * HANDOVER_BYTES)
        turns = _turns_needed(shares, patterns)
        before = 0  # The first turn has no buffer to read.
        previous_turn: Event | None = None
        for turn in range(turns):
            card = turn % len(shares)
            device, share = devices[card], shares[card]
            after = buffers[turn % 2]
            with device:  # It is entered already, but another card's context may be current.
                device.wait(share.stream, [previous_turn])
                arguments = (tables[card], share.sums, most_kibs, before, after)
                device.launch("take_turn", (count,), _LANES, arguments, share.stream)
                if turn == turns - 1:
                    device.launch("merge_lanes", (count,), 1, (after, digests), share.stream)
                previous_turn = device.record(share.stream)
            before = after
        # These cards had no turn. An event tells their ring of tables when `sum_kibs` has read its table.
        for device, share in zip(devices[turns:], shares[turns:], strict=True):
            with device:
                device.record(share.stream)
