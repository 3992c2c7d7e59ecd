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
)
from .entry import Entry
from .moves import Move, Tally, blocks_of, lane_bytes


def digest_on_device(moves: Sequence[Move], arrays: Arrays) -> bool:
    """Have the cards hash entries where they lie, before any byte moves. Returns whether they were asked.

    An entry whose bytes are not all on the cards is left with no digest.
    """
    lanes = sorted(arrays.lanes, key=lambda lane: lane.link.index)
    has_one_stream_on_each_card = len({lane.link for lane in lanes}) == len(lanes)
    if not lanes or not has_one_stream_on_each_card or not moves:
        return False
    block_bytes = moves[0].entry.block_bytes
    moves = [move for move in moves if move.patterns]  # A tail that is too short for any row has no block.
    whole: dict[Pattern, Pattern] = {}  # One pattern for all of an entry's blocks, by that of its first.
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
        self._to_hash = [move.entry for move in moves] if digest else []
        jobs: list[Job] = []
        for entry, patterns, origin in moves:
            # The copier hashes only long inputs. `finish` hashes the short ones.
            is_hashed = digest and entry.size > SHORT_INPUT_BYTES
            for index, address in enumerate(entry.ram or ()):
                if not is_hashed:
                    operation = GATHER
                elif index == 0:
                    operation = DIGEST
                else:
                    operation = DIGEST_MORE
                is_last = index == entry.blocks - 1
                size = entry.size - index * entry.block_bytes if is_last else entry.block_bytes
                pattern = patterns[index] if patterns else NO_PIECES
                jobs += [Job(operation, address, size, pattern, origin)]  # `append` would be a call for each block.
        self._batch: Batch = copier.submit(jobs, arrays.host)

    def finish(self) -> None:
        digests = finished(self._batch).digests  # There is a place for each job. An entry's is at its first.
        at = 0
        for entry in self._to_hash:
            if entry.size <= SHORT_INPUT_BYTES:
                entry.digest = entry.digest_of([(0, entry.size)])
            else:
                entry.digest = digests[at : at + DIGEST_BYTES]
            at += entry.blocks * DIGEST_BYTES


class Demotion:
    """Starts to fill the entries. Those that have no digest yet get one, and what passes through VRAM stays there."""

    def __init__(self, copier: Copier, moves: Sequence[Move], arrays: Arrays, tally: Tally) -> None:
        self._copier = copier
        self._fences: list[Event] = []
        self._host: _HostWork | None = None
        # If any array is on a device, hashing must wait for its copy. Otherwise it happens in the pass that gathers.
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
