"""Reading entries from disk outside the RAM tier: to check them, to move them, and to wipe what lies between them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ..errors import StorageError
from ..tiers.catalog import PLACE, Record
from ..tiers.disk import padded
from ..tiers.ram import RamArena, memory_at
from ..tiers.slabs import Slabs
from ..tiers.store import Store
from ..transfer.jobs import IN_FLIGHT, Copier, Job, explain
from ..transfer.portable import transfer
from .disk_jobs import Outcome, outcome_of, read_jobs, status_of, write_jobs
from .entry import blocks_for

_SCRATCH_BYTES = 16 << 20


class Payload(NamedTuple):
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
    chosen = [[next(slots) for _ in payload.addresses] for payload in payloads]
    jobs = [job for each, own in zip(payloads, chosen, strict=True) for job in write_jobs(store.slabs, *each, own)]
    statuses, checksums, _ = copier.submit(jobs, background=True).finish(timeout_s)
    if any(statuses):
        flat = (slot for own in chosen for slot in own)
        store.slabs.retired.update(slot for slot, status in zip(flat, statuses, strict=True) if status == IN_FLIGHT)
        raise StorageError(f"a write failed: {explain(next(filter(None, statuses)))}")
    before_sync()
    for file in dict.fromkeys(job.file for job in jobs if job.file):
        store.disk.sync(file)
    remaining = iter(checksums)
    return [b"".join(PLACE.pack(slot, next(remaining)) for slot in own) for own in chosen]


def read_through(
    slabs: Slabs, copier: Copier, records: Sequence[Record], timeout_s: float
) -> Iterator[list[tuple[Record, Payload | None]]]:
    """Read a few records at a time. A damaged one has no payload; the others' last until the next step."""
    block_bytes = slabs.block_bytes
    sizes = [blocks_for(record.size, block_bytes) for record in records]
    scratch = RamArena(max(1, *sizes, min(sum(sizes), _SCRATCH_BYTES // block_bytes)), block_bytes)
    index = 0
    while index < len(records):
        free = list(scratch.addresses())
        jobs: list[Job] = []
        group: list[tuple[Record, Payload, slice | int]] = []  # With its jobs, or the status of a failed open.
        while index < len(records) and sizes[index] <= len(free):
            record, addresses = records[index], [free.pop() for _ in range(sizes[index])]
            own: slice | int = slice(len(jobs), len(jobs) + len(addresses))
            try:
                jobs += read_jobs(slabs, record, addresses)
            except OSError as error:
                own = status_of(error)
            group.append((record, Payload(record.key, record.size, addresses), own))
            index += 1
        statuses = copier.submit(jobs).finish(timeout_s).statuses
        if IN_FLIGHT in statuses:
            scratch.never_free()
        results = [outcome_of(statuses[own] if isinstance(own, slice) else [own]) for _, _, own in group]
        if faults := [status for outcome, status in results if outcome is Outcome.UNAVAILABLE]:
            raise StorageError(f"a read failed: {explain(faults[0])}")
        yield [
            (record, payload if outcome is Outcome.BYTES else None)
            for (record, payload, _), (outcome, _) in zip(group, results, strict=True)
        ]


def wipe_unused(store: Store) -> None:
    """Zero the free slots, and the unused end of each last block. Both still hold what was there before."""
    block_bytes = store.header.block_bytes
    unused = [(slot, 0) for slot in store.slabs.free_slots()]
    unused += [
        (record.slots[-1], padded(rest)) for record in store.records.values() if (rest := record.size % block_bytes)
    ]
    scratch, touched = RamArena(1, block_bytes), set()
    for slot, start in unused:
        file, offset = store.slabs.locate(slot)
        buffer = memory_at(scratch.address, block_bytes)[start:]
        if transfer(store.disk.read, file, offset + start, buffer) or buffer.any():
            buffer[:] = 0
            if status := transfer(store.disk.write, file, offset + start, buffer):
                raise StorageError(f"cannot wipe {file.path}: {explain(status)}")
            touched.add(file)
    for file in touched:
        store.disk.sync(file)
