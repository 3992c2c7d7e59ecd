"""Demotion: from the engine's arrays into private entries in RAM, and those entries' digests."""

from __future__ import annotations

from collections.abc import Sequence

from ..transfer.device import Event, wait_for
from ..transfer.devices import NO_ARRAYS, Arrays
from ..transfer.digests import CardArrays, digests_of
from ..transfer.jobs import (
    DIGEST,
    DIGEST_BYTES,
    DIGEST_MORE,
    GATHER,
    NO_PIECES,
    SHORT_INPUT_BYTES,
    Batch,
    Copier,
    Job,
    Pattern,
    finished,
    joined,
)  # fmt: skip
from .entry import Entry
from .moves import Move, Tally, blocks_of, lane_bytes


def digest_on_device(moves: Sequence[Move], arrays: Arrays) -> bool:
    """Give entries their digests before any byte moves, if the cards have all their bytes. Some may be left out."""
    lanes = sorted(arrays.lanes, key=lambda lane: lane.link.index)
    has_one_stream_on_each_card = len({lane.link for lane in lanes}) == len(lanes)
    if not lanes or not has_one_stream_on_each_card or not moves:
        return False
    block_bytes = moves[0].entry.block_bytes
    moves = [move for move in moves if move.patterns]  # A tail that is too short for any row has no block.
    whole: dict[Pattern, Pattern] = {}
    for _, patterns, _ in moves:
        if patterns[0] not in whole:
            whole[patterns[0]] = joined(patterns, block_bytes)
    entries = [(0, whole[patterns[0]], origin) for _, patterns, origin in moves]
    cards = [CardArrays(lane.link.hasher, lane.views, lane.stream) for lane in lanes]
    for move, digest in zip(moves, digests_of(cards, entries), strict=True):
        move.entry.digest = digest
    return True


def digest_in_ram(copier: Copier, entries: Sequence[Entry]) -> None:
    _HostWork(copier, [Move(entry) for entry in entries], NO_ARRAYS, digest=True).finish()


class _HostWork:
    """Jobs that gather from the arrays on the host, and may hash in the same pass."""

    def __init__(self, copier: Copier, moves: Sequence[Move], arrays: Arrays, *, digest: bool) -> None:
        self._entries = [move.entry for move in moves] if digest else []
        jobs = [
            Job(
                GATHER if not digest or entry.size <= SHORT_INPUT_BYTES else DIGEST_MORE if index else DIGEST,
                address,
                entry.block_bytes if index < entry.blocks - 1 else entry.size - index * entry.block_bytes,
                patterns[index] if patterns else NO_PIECES,
                origin,
            )
            for entry, patterns, origin in moves
            for index, address in enumerate(entry.ram or ())
        ]
        self._batch: Batch = copier.submit(jobs, arrays.host)

    def finish(self) -> None:
        digests, at = finished(self._batch).digests, 0
        for entry in self._entries:
            is_short = entry.size <= SHORT_INPUT_BYTES
            entry.digest = entry.digest_of([(0, entry.size)]) if is_short else digests[at : at + DIGEST_BYTES]
            at += entry.blocks * DIGEST_BYTES


class Demotion:
    """Starts to fill the entries. Those that have no digest yet get one, and what passes through VRAM stays there."""

    def __init__(self, copier: Copier, moves: Sequence[Move], arrays: Arrays, tally: Tally) -> None:
        self._copier, self._fences = copier, list[Event]()
        self._host: _HostWork | None = None
        self._unhashed = [move.entry for move in moves if not move.entry.digest] if arrays.lanes else []
        try:
            for lane in arrays.lanes:
                if blocks := blocks_of(moves, lane):
                    self._fences += lane.link.move(lane, blocks, gather=True)
                    tally["pcie_bytes"] += lane_bytes(blocks, lane)
            if arrays.host:
                self._host = _HostWork(copier, moves, arrays, digest=not arrays.lanes)
        except BaseException:
            wait_for(self._fences)  # The caller is about to free the blocks that these copies fill.
            raise

    def finish(self) -> None:
        """Wait until the entries are filled, and the arrays are the engine's again."""
        try:
            if self._host:
                self._host.finish()
        finally:
            wait_for(self._fences)
        if self._unhashed:
            digest_in_ram(self._copier, self._unhashed)
