"""The jobs that read and write an entry's blocks in the slabs."""

from __future__ import annotations

from collections.abc import Sequence

import google_crc32c

from ..tiers.catalog import PLACE, Record
from ..tiers.slabs import Slabs
from ..transfer.jobs import NO_PIECES, READ, WRITE, Job, Pattern


def _size_and_seed(key: bytes, size: int, index: int, block_bytes: int) -> tuple[int, int]:
    """A block's used bytes, and its checksum's seed, which ties it to its entry and its place there."""
    return min(block_bytes, size - index * block_bytes), google_crc32c.value(key + index.to_bytes(4, "little"))


def read_jobs(
    slabs: Slabs, record: Record, addresses: Sequence[int], patterns: Sequence[Pattern] = (), origin: int = 0
) -> list[Job]:
    jobs = []
    for index, (slot, checksum) in enumerate(PLACE.iter_unpack(record.places)):
        pattern = patterns[index] if patterns else NO_PIECES
        size, seed = _size_and_seed(record.key, record.size, index, slabs.block_bytes)
        jobs.append(Job(READ, addresses[index], size, pattern, origin, *slabs.locate(slot), seed, checksum))
    return jobs


def write_jobs(slabs: Slabs, key: bytes, size: int, addresses: Sequence[int], slots: Sequence[int]) -> list[Job]:
    jobs = []
    for index, (address, slot) in enumerate(zip(addresses, slots, strict=True)):
        used, seed = _size_and_seed(key, size, index, slabs.block_bytes)
        jobs.append(Job(WRITE, address, used, NO_PIECES, 0, *slabs.locate(slot), seed))
    return jobs
