"""The jobs that read and write an entry's blocks in the slabs, and what a read's result means."""

from __future__ import annotations

import enum
import errno
from collections.abc import Sequence

import google_crc32c

from ..tiers.record import PLACE, Record
from ..tiers.slabs import Slabs
from ..transfer.jobs import MISMATCH, NO_PIECES, READ, SHORT, WRITE, Job, Pattern

# The statuses that show a block itself to be bad or lost. Any other says nothing of it, and must not destroy it.
_EVIDENCE = (MISMATCH, SHORT, errno.EIO, errno.EBADMSG)


class Outcome(enum.Enum):
    BYTES = "they arrived intact"
    MISS = "the entry was removed or moved meanwhile"
    DAMAGED = "its copy on disk is bad"
    UNAVAILABLE = "it may be fine, but could not be read now"


def outcome_of(statuses: Sequence[int]) -> tuple[Outcome, int]:
    """What the reads of one entry's blocks show, and the status that shows it."""
    for status in statuses:
        if status in _EVIDENCE:
            return Outcome.DAMAGED, status
    if faults := [status for status in statuses if status]:
        return Outcome.UNAVAILABLE, max(faults)  # An errno says more than the copier's own negative codes.
    return Outcome.BYTES, 0


def status_of(error: OSError) -> int:
    """The status for a slab that could not be opened. Only one that is missing or too short counts as damaged."""
    if isinstance(error, FileNotFoundError):
        return SHORT
    if not error.errno or error.errno in _EVIDENCE:
        return errno.EAGAIN
    return error.errno


def _size_and_seed(key: bytes, size: int, index: int, block_bytes: int) -> tuple[int, int]:
    """A block's used bytes, and its checksum's seed, which ties it to its entry and its place there."""
    return min(block_bytes, size - index * block_bytes), google_crc32c.value(key + index.to_bytes(4, "little"))


def read_jobs(
    slabs: Slabs, record: Record, addresses: Sequence[int], patterns: Sequence[Pattern] = (), origin: int = 0
) -> list[Job]:
    """A job for each block: read it to its address, check it, and with a pattern copy it on into the host's arrays."""
    jobs = []
    for index, (slot, checksum) in enumerate(PLACE.iter_unpack(record.places)):
        pattern = patterns[index] if patterns else NO_PIECES
        size, seed = _size_and_seed(record.key, record.size, index, slabs.block_bytes)
        file, offset = slabs.locate(slot)
        jobs.append(Job(READ, addresses[index], size, pattern, origin, file, offset, seed, checksum))
    return jobs


def write_jobs(slabs: Slabs, key: bytes, size: int, addresses: Sequence[int], slots: Sequence[int]) -> list[Job]:
    jobs = []
    for index, (address, slot) in enumerate(zip(addresses, slots, strict=True)):
        used, seed = _size_and_seed(key, size, index, slabs.block_bytes)
        file, offset = slabs.locate(slot)
        jobs.append(Job(WRITE, address, used, NO_PIECES, 0, file, offset, seed))
    return jobs
