"""Bytes written to disk over a coding-agent trace under each save policy, simulated with the reference sizes.

Each request parks its prompt and one state. The model has the product's rules: unsaved entries wait in RAM, a tail
or a state that is replaced or thinned before its turn is never written, and a full RAM tier writes its oldest. The
disk is taken as large enough to evict nothing, and each conversation has an engine to itself.
"""

from __future__ import annotations

import argparse
from collections import defaultdict
from pathlib import Path

from strata_tiers import Config
from strata_tiers.blocks.flusher import IDLE_S
from strata_tiers.config.sizes import parse_size
from strata_tiers.conversations.checkpoints import least_missed
from strata_tiers.replay.traces import TraceRequest, read_trace

from .common import STATE_BYTES, TOKEN_BYTES


def simulate(
    requests: list[TraceRequest], block_bytes: int, save: str, ram_bytes: int, busy_s: float
) -> tuple[int, int]:
    """The bytes of rows and of states that one conversation writes."""
    unsaved: dict[tuple[str, int], int] = {}  # Sizes, by kind ("rows" or "state") and block. The oldest is first.
    rows: set[int] = set()
    states: set[int] = set()
    written = {"rows": 0, "state": 0}

    def write_until(most_bytes: int) -> None:
        waiting = sum(unsaved.values())
        while waiting > most_bytes:
            kind, block = next(iter(unsaved))
            size = unsaved.pop((kind, block))
            written[kind] += size
            waiting -= size

    for (at_s, blocks), following in zip(requests, [*requests[1:], None], strict=True):
        unsaved |= {("rows", block): block_bytes for block in blocks if block not in rows}
        rows.update(blocks)
        if blocks and blocks[-1] not in states:
            states.add(blocks[-1])
            unsaved["state", blocks[-1]] = STATE_BYTES
        positions = [index + 1 for index, block in enumerate(blocks) if block in states]
        while len(positions) > Config().checkpoints:
            position = least_missed(positions, positions[:-2])
            positions.remove(position)
            states.remove(blocks[position - 1])
            unsaved.pop(("state", blocks[position - 1]), None)
        if following is None or save == "park":
            saves_all = True
        else:
            saves_all = save == "idle" and following.at_s - at_s > busy_s + IDLE_S
        write_until(0 if saves_all else ram_bytes)
    return written["rows"], written["state"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--busy-s", type=float, default=10.0, help="how long the engine works on a request")
    options = parser.parse_args()
    block_tokens, requests = read_trace(options.trace)
    by_conversation = defaultdict(list)
    for request in requests:
        if request.blocks:
            by_conversation[request.blocks[0]].append(request)
    print(f"{len(requests)} requests in {len(by_conversation)} conversations, counting subagents")
    for save, ram in [("park", "2GiB"), ("idle", "2GiB"), ("idle", "8GiB"), ("shutdown", "2GiB"), ("shutdown", "8GiB")]:
        ram_bytes = parse_size(ram, "ram")
        rows = states = 0
        for own in by_conversation.values():
            own_rows, own_states = simulate(own, block_tokens * TOKEN_BYTES, save, ram_bytes, options.busy_s)
            rows += own_rows
            states += own_states
        each = (rows + states) / len(requests) / 1e6
        print(
            f"save={save:<9} ram={ram}: rows {rows / 1e9:.0f} GB, states {states / 1e9:.0f} GB, {each:.0f} MB a request"
        )


if __name__ == "__main__":
    main()
