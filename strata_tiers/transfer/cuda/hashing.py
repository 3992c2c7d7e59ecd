"""Queues the kernels of native/digest.cu, on one card or in turns on several."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, cast

import numpy as np

from ..device import HANDOVER_BYTES, DigestShare, Event, Placed
from ..jobs import Pattern

if TYPE_CHECKING:
    from .device import CudaDevice

_SUM_THREADS, _THREADS_A_KIB, _LANES = 256, 4, 8


def _turns_needed(shares: Sequence[DigestShare], patterns: set[Pattern]) -> int:
    """The cards take turns in a circle, and in its turn a card goes on until it meets another card's piece."""
    if len(shares) == 1:
        return 1
    card_of_view = np.zeros(max([pattern.view_count for pattern in patterns]), np.int64)
    for number, share in enumerate(shares):
        card_of_view[[view for view in share.views if view < len(card_of_view)]] = number
    most_changes = 0
    for pattern in patterns:
        cards = card_of_view[pattern.table[:, 0]]
        changes = cards[0] + ((cards[1:] - cards[:-1]) % len(shares)).sum()
        most_changes = max(most_changes, int(changes))
    return most_changes + 1


def queue_digests(shares: Sequence[DigestShare], entries: Sequence[Placed], handovers: int, digests: int) -> None:
    """See `Device.digest`."""
    devices = [cast("CudaDevice", share.device) for share in shares]
    patterns, count = {pattern for _, pattern, _ in entries}, len(entries)
    kibs = -(-max([pattern.size for pattern in patterns]) // 1024)
    with ExitStack() as entered:
        # Every turn reads its card's table again. So each card stays entered, and no other thread overwrites that.
        tables = []
        for device, share in zip(devices, shares, strict=True):
            entered.enter_context(device)
            tables.append(device.prepare(share.views, entries, share.stream).table)
            grid = (-(-_THREADS_A_KIB * kibs // _SUM_THREADS), count)
            device.launch("sum_kibs", grid, _SUM_THREADS, (tables[-1], share.sums, kibs), share.stream)

        # `handovers` has two buffers. Each turn reads the one that the turn before it wrote, and writes the other.
        turns, before = _turns_needed(shares, patterns), 0
        previous_turn: Event | None = None
        for turn in range(turns):
            number, after = turn % len(shares), handovers + turn % 2 * count * HANDOVER_BYTES
            device, share = devices[number], shares[number]
            with device:
                device.wait(share.stream, [previous_turn])
                device.launch(
                    "take_turn", (count,), _LANES, (tables[number], share.sums, kibs, before, after), share.stream
                )
                if turn == turns - 1:
                    device.launch("merge_lanes", (count,), 1, (after, digests), share.stream)
                previous_turn, before = device.record(share.stream), after
        # These cards had no turn. An event tells their ring of tables when `sum_kibs` has read its table.
        for device, share in zip(devices[turns:], shares[turns:], strict=True):
            with device:
                device.record(share.stream)
