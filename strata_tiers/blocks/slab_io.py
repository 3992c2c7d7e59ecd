"""Whole entries to and from the slabs, with no part for the RAM tier or the tree.

`write_out` makes all writes of blocks. `read_through` reads entries to check, copy or move them. `wipe_unused` clears
what lies between them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import NamedTuple

from ..errors import StorageError
from ..tiers.disk import padded
from ..tiers.ram import RamArena, memory_at
from ..tiers.record import PLACE, Record
from ..tiers.slabs import Slabs
from ..tiers.store import Store
from ..transfer.jobs import IN_FLIGHT, Copier, Job, explain
from ..transfer.portable import transfer
from .disk_jobs import Outcome, outcome_of, read_jobs, status_of, write_jobs
from .entry import blocks_for

_SCRATCH_BYTES = 16 << 20


class Payload(NamedTuple):
    """An entry's bytes in memory, with the address of each block."""

    key: bytes
    size: int
    addresses: Sequence[int]


def write_out(
    store: Store,
    copier: Copier,
    payloads: Sequence[Payload],
    slots: Iterator[int],
    timeout_s: float,
    before_sync: Callable[[], None] = lambda: None,
) -> list[bytes]:
    """Write and sync, and return each payload's places. After any failure none of them may be trusted."""
    slots_of_payloads = [list(islice(slots, len(payload.addresses))) for payload in payloads]
    jobs: list[Job] = []
    for payload, own_slots in zip(payloads, slots_of_payloads, strict=True):
        jobs += write_jobs(store.slabs, payload.key, payload.size, payload.addresses, own_slots)
    statuses, checksums, _ = copier.submit(jobs, background=True).finish(timeout_s)
    if failures := [status for status in statuses if status]:
        for slot, status in zip(chain(*slots_of_payloads), statuses, strict=True):
            if status == IN_FLIGHT:
                store.slabs.retired.add(slot)
        raise StorageError(f"a write failed: {explain(failures[0])}")
    before_sync()
    for file in dict.fromkeys(job.file for job in jobs if job.file):
        store.disk.sync(file)
    remaining = iter(checksums)
    return [b"".join(PLACE.pack(slot, next(remaining)) for slot in own_slots) for own_slots in slots_of_payloads]


def read_through(
    slabs: Slabs, copier: Copier, records: Sequence[Record], timeout_s: float
) -> Iterator[list[tuple[Record, Payload | None]]]:
    """Read and check a few records at a time, into memory of its own. Raises if the disk does not answer.

    A damaged record comes with no payload. The other payloads are valid until the next group is asked for.
    """
    block_bytes = slabs.block_bytes
    sizes = [blocks_for(record.size, block_bytes) for record in records]
    scratch = RamArena(max(1, *sizes, min(sum(sizes), _SCRATCH_BYTES // block_bytes)), block_bytes)
    index = 0
    while index < len(records):
        free = list(scratch.addresses())
        group: dict[Record, Payload] = {}
        while index < len(records) and sizes[index] <= len(free):
            record = records[index]
            group[record] = Payload(record.key, record.size, [free.pop() for _ in range(sizes[index])])
            index += 1
        damaged = _read_group(slabs, copier, group, scratch, timeout_s)
        yield [(record, None if record in damaged else payload) for record, payload in group.items()]


def _read_group(
    slabs: Slabs, copier: Copier, group: Mapping[Record, Payload], scratch: RamArena, timeout_s: float
) -> set[Record]:
    """Returns the records that are damaged."""
    jobs: list[Job] = []
    unopened: dict[Record, int] = {}  # The status of each record whose slab could not be opened.
    for record, payload in group.items():
        try:
            jobs += read_jobs(slabs, record, payload.addresses)
        except OSError as error:
            unopened[record] = status_of(error)
    statuses = copier.submit(jobs).finish(timeout_s).statuses
    if IN_FLIGHT in statuses:
        scratch.never_free()
    remaining = iter(statuses)
    damaged = set()
    for record, payload in group.items():
        own = [unopened[record]] if record in unopened else list(islice(remaining, len(payload.addresses)))
        outcome, status = outcome_of(own)
        if outcome is Outcome.UNAVAILABLE:
            raise StorageError(f"a read failed: {explain(status)}")
        if outcome is Outcome.DAMAGED:
            damaged.add(record)
    return damaged


def wipe_unused(store: Store) -> None:
    """Zero the free slots, and the unused end of each last block. Both still hold what was there before."""
    block_bytes = store.header.block_bytes
    unused_from = dict.fromkeys(store.slabs.free_slots(), 0)  # By slot, the offset at which its unused part begins.
    for record in store.records.values():
        if last_block_bytes := record.size % block_bytes:
            unused_from[record.slots[-1]] = padded(last_block_bytes)
    scratch = RamArena(1, block_bytes)
    touched = set()
    for slot, start in unused_from.items():
        file, offset = store.slabs.locate(slot)
        buffer = memory_at(scratch.address, block_bytes)[start:]
        read_has_failed = transfer(store.disk.read, file, offset + start, buffer)
        if read_has_failed or buffer.any():  # What is zero already is not written, which spares the drive.
            buffer[:] = 0
            if status := transfer(store.disk.write, file, offset + start, buffer):
                raise StorageError(f"cannot wipe {file.path}: {explain(status)}")
            touched.add(file)
    for file in touched:
        store.disk.sync(file)
