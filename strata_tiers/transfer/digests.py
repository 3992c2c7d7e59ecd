"""Entries' digests, taken on the cards from the engine's arrays, so that what is stored need not cross the bus."""

from __future__ import annotations

import logging
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import xxhash

from ..errors import ConfigError
from ..tiers.ram import memory_at
from .device import HANDOVER_BYTES, Device, DigestShare, Event, Placed, wait_for
from .jobs import DIGEST_BYTES, SHORT_INPUT_BYTES, Pattern, Piece
from .views import View, Views

log = logging.getLogger("strata_tiers")

MOST_SCRATCH_BYTES = 16 << 20
_SCRATCH_PER_KIB = 64  # The kernel `sum_kibs` reduces each KiB of an entry to eight 64-bit sums.
_MOST_ENTRIES = 1024  # Between two waits of the host.
# The shortest input that the kernels take, a whole KiB, a byte more, and many KiBs with a rest.
_TRIAL_SIZES = (SHORT_INPUT_BYTES + 1, 1024, 1025, 40_000)
_TRIAL_MISALIGNMENT = 3


class Hasher:
    """The memory that one card needs for digests. `trusted` says whether its digests equal the host's."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.lock = threading.RLock()
        self._scratch = 0
        self._scratch_bytes = 0
        with device:  # Pinned now, because CUDA may refuse once the RAM arena has taken all that it may pin.
            self.results = device.allocate(_MOST_ENTRIES * DIGEST_BYTES, pinned=True)
            self.handovers = device.allocate(2 * _MOST_ENTRIES * HANDOVER_BYTES, pinned=True)
        self.trusted = self._passes_trial()

    def scratch(self, size: int) -> int:
        """The address of at least `size` bytes on the card. The memory grows on demand, and loses its contents then."""
        if size > self._scratch_bytes:
            outgrown = self._scratch
            capacity = 1 << (size - 1).bit_length()  # The next power of two.
            with self.device:
                self._scratch = self.device.allocate(capacity)
                self._scratch_bytes = capacity
                if outgrown:
                    self.device.free(outgrown)
        return self._scratch

    def _passes_trial(self) -> bool:
        """A wrong digest could make different rows look stored already, so the kernels must first equal the host.

        Each entry of the trial has two pieces, and the second is misaligned. The trial runs once as it is, and once
        as if the two pieces were on different cards.
        """
        rows = 400
        width = 104  # Less than the stride, so the array has gaps.
        stride = 128
        with self.device:
            address = self.device.allocate(rows * stride, pinned=True)
        memory = memory_at(address, rows * stride)
        memory[:] = np.random.default_rng(0).integers(0, 256, len(memory), np.uint8)
        flat = memory.reshape(rows, stride)[:, :width].tobytes()
        entries = []
        expected = []
        for size in _TRIAL_SIZES:
            half = size // 2
            first = Piece(view=0, offset=0, size=half, start=0)
            second = Piece(view=1, offset=half, size=size - half, start=_TRIAL_MISALIGNMENT)
            entries.append((0, Pattern([first, second]), 0))
            expected.append(xxhash.xxh3_128_digest(flat[:half] + flat[second.start : second.start + second.size]))
        view = View(address, run_bytes=width, extents=(rows,), strides=(stride,))
        stream = self.device.upload_stream
        alone = [CardArrays(self, Views({0: view, 1: view}), stream)]
        in_turns = [CardArrays(self, Views({number: view}), stream) for number in (0, 1)]
        if _hash_batch(alone, entries) == expected and _hash_batch(in_turns, entries) == expected:
            return True
        log.warning("the GPU's digests differ from the host's, so parks are hashed on the host, which is slower")
        return False


class CardArrays(NamedTuple):
    """Those of a park's arrays that are on one card."""

    hasher: Hasher
    views: Views
    stream: int


def digests_of(cards: Sequence[CardArrays], entries: Sequence[Placed]) -> list[bytes]:
    """Each entry's digest, or b"" for one that is left to the host. A pattern must cover all of its entry, in order.

    The cards must be in the order of their numbers, which is the order in which their locks are taken.
    """
    digests = [b""] * len(entries)
    if not all(card.hasher.trusted for card in cards):
        return digests
    most_entry_bytes = MOST_SCRATCH_BYTES // _SCRATCH_PER_KIB * 1024
    views_on_cards = frozenset([view for card in cards for view in card.views])
    suitable = set()
    for pattern in {pattern for _, pattern, _ in entries}:
        if SHORT_INPUT_BYTES < pattern.size <= most_entry_bytes and pattern.share(views_on_cards).size == pattern.size:
            suitable.add(pattern)
    places = [place for place, (_, pattern, _) in enumerate(entries) if pattern in suitable]
    for first in range(0, len(places), _MOST_ENTRIES):
        batch = places[first : first + _MOST_ENTRIES]
        found = _hash_batch(cards, [entries[place] for place in batch])
        for place, digest in zip(batch, found, strict=True):
            digests[place] = digest
    return digests


def _hash_batch(cards: Sequence[CardArrays], entries: Sequence[Placed]) -> list[bytes]:
    """Queue the kernels for up to `_MOST_ENTRIES` entries, as many at a time as the scratch holds, and wait once."""
    longest_bytes = max([pattern.size for _, pattern, _ in entries])
    scratch_each = -(-longest_bytes // 1024) * _SCRATCH_PER_KIB
    step = min(MOST_SCRATCH_BYTES // scratch_each, len(entries))
    leader = cards[0].hasher  # Its pinned memory takes the handovers and the results of all the cards.
    with ExitStack() as locks:
        for card in cards:
            locks.enter_context(card.hasher.lock)
        try:
            shares = [
                DigestShare(hasher.device, views, stream, hasher.scratch(step * scratch_each))
                for hasher, views, stream in cards
            ]
        except ConfigError as error:  # The engine has taken the rest of the card's memory.
            log.info("this park is hashed on the host: %s", error)
            return [b""] * len(entries)
        try:
            for first in range(0, len(entries), step):
                handovers = leader.handovers + 2 * first * HANDOVER_BYTES
                results = leader.results + first * DIGEST_BYTES
                leader.device.digest(shares, entries[first : first + step], handovers, results)
        finally:
            wait_for([_end_of(share) for share in shares])
        found = memory_at(leader.results, len(entries) * DIGEST_BYTES).tobytes()
    return [found[at : at + DIGEST_BYTES] for at in range(0, len(found), DIGEST_BYTES)]


def _end_of(share: DigestShare) -> Event:
    with share.device:
        return share.device.record(share.stream)
