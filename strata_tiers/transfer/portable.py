"""The copier that needs no compiler. It is also the reference that the native core is tested against."""

from __future__ import annotations

import ctypes
import errno
import functools
import itertools
import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import google_crc32c
import numpy as np
import xxhash
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from ..errors import ConfigError
from ..tiers.disk import Disk, SlabFile, padded
from ..tiers.ram import Bytes, memory_at
from .jobs import (
    DIGEST,
    DIGEST_BYTES,
    DIGEST_MORE,
    DONE,
    IN_FLIGHT,
    MISMATCH,
    NO_VIEWS,
    NOT_RUN,
    READ,
    SCATTER,
    SHORT,
    WRITE,
    Job,
    Pattern,
    Results,
)
from .threads import start_thread
from .views import Views

_THREADS = 8
_MOST_THREADS = 64  # With those that replace threads which are stuck in a system call.
_SHORT_RUN_BYTES = 8 << 10  # Up to this size, a call for each run would take longer than the copy.


def copy_range(strided: Bytes, start: int, flat: Bytes, *, gather: bool) -> None:
    """Copy between `flat` and the bytes of `strided`, in C order, from `start`."""
    row_bytes = strided.size // len(strided)
    while len(flat):
        index, skip = divmod(start, row_bytes)
        if skip or len(flat) < row_bytes:  # Only a part of this row, which is an array with one dimension less.
            count = min(len(flat), row_bytes - skip)
            copy_range(strided[index], skip, flat[:count], gather=gather)
        else:
            rows = strided[index : index + len(flat) // row_bytes]
            count = rows.size
            shaped = flat[:count].reshape(rows.shape)
            if gather:
                shaped[...] = rows
            else:
                rows[...] = shaped
        start += count
        flat = flat[count:]


def copy_pieces(arrays: Mapping[int, Bytes], address: int, pattern: Pattern, origin: int, *, gather: bool) -> None:
    """Gather or scatter the block at `address`. A piece whose array is not given is skipped."""
    for piece in pattern.pieces:
        if piece.view in arrays:
            flat = memory_at(address + piece.offset, piece.size)
            copy_range(arrays[piece.view], piece.start_at(origin), flat, gather=gather)


def _copy_equal_runs(to: NDArray[np.int64], source: NDArray[np.int64], size: int) -> None:
    """Copy runs of one size in one numpy operation: memory is seen as a row of `size` bytes at every address."""

    def rows_from_lowest(addresses: NDArray[np.int64]) -> Bytes:
        memory = memory_at(int(addresses.min()), int(np.ptp(addresses)) + size)
        return sliding_window_view(memory, size, writeable=True)

    rows_from_lowest(to)[to - to.min()] = rows_from_lowest(source)[source - source.min()]


def transfer(call: Callable[[SlabFile, int, Bytes], int], file: SlabFile, offset: int, buffer: Bytes) -> int:
    """Repeat a read or a write until the buffer is done, and return a job status."""
    done = 0
    while done < len(buffer):
        try:
            count = call(file, offset + done, buffer[done:])
        except OSError as error:
            return error.errno or errno.EIO
        if not count:
            return SHORT
        done += count
    return DONE


class _PortableBatch:
    """Once `finish` gives up on a batch, it is abandoned: none of its jobs may touch the engine's arrays again."""

    def __init__(self, disk: Disk, jobs: Sequence[Job], views: Views, workers: _Workers | None) -> None:
        self._disk = disk
        self._jobs = jobs
        self._workers = workers
        self._arrays = {index: view.as_numpy() for index, view in views.items()}
        self._statuses = [NOT_RUN] * len(jobs)
        self._checksums = [job.checksum for job in jobs]
        self._digests = [bytes(DIGEST_BYTES)] * len(jobs)
        self._changed = threading.Condition()
        self._finished = 0  # Jobs.
        self._copying = 0  # Threads that are using the engine's arrays.
        self._abandoned = False

    def run(self, index: int, end: int) -> None:
        """Run the jobs from `index` to `end`. That is one job, or all those of one entry's digest."""
        job = self._jobs[index]
        with self._changed:
            if self._abandoned:
                return
            self._statuses[index] = IN_FLIGHT
        status = self._use_disk(index, job) if job.op in (READ, WRITE) else DONE
        with self._changed:
            if self._abandoned:
                return
            self._copying += 1
        try:
            if status == DONE:
                self._use_memory(index, end)
            self._statuses[index:end] = [status] * (end - index)
        finally:
            with self._changed:
                self._copying -= 1
                self._finished += end - index
                self._changed.notify_all()

    def _use_disk(self, index: int, job: Job) -> int:
        assert job.file is not None
        buffer = memory_at(job.address, padded(job.size))
        if job.op == WRITE:
            buffer[job.size :] = 0  # The padding may hold bytes of another conversation.
            self._checksums[index] = google_crc32c.extend(job.seed, buffer[: job.size])
            return transfer(self._disk.write, job.file, job.offset, buffer)
        status = transfer(self._disk.read, job.file, job.offset, buffer)
        if status != DONE:
            return status
        return DONE if google_crc32c.extend(job.seed, buffer[: job.size]) == job.checksum else MISMATCH

    def _use_memory(self, index: int, end: int) -> None:
        jobs = self._jobs[index:end]
        for job in jobs:
            copy_pieces(self._arrays, job.address, job.pattern, job.origin, gather=job.op not in (SCATTER, READ))
        if jobs[0].op == DIGEST:
            digest = xxhash.xxh3_128()
            for job in jobs:
                digest.update(memory_at(job.address, job.size).data)
            self._digests[index] = digest.digest()

    def finish(self, timeout_s: float) -> Results:
        with self._changed:
            try:
                while self._finished < len(self._jobs):
                    has_progressed = self._changed.wait(timeout_s)
                    if not has_progressed:
                        break
            finally:
                self._abandoned = True
                self._changed.wait_for(lambda: not self._copying)
            if self._workers:
                self._workers.add(self._statuses.count(IN_FLIGHT))  # In place of the threads that are stuck.
            return Results(list(self._statuses), self._checksums, b"".join(self._digests))


class _Workers:
    """Daemon threads, which unlike an executor's cannot hold up the exit when a read hangs."""

    def __init__(self, count: int) -> None:
        self.tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self.count = 0
        self.add(count)

    def add(self, count: int) -> None:
        with suppress(ConfigError):  # If the system has no more threads, make do with those that started.
            for _ in range(min(count, _MOST_THREADS - self.count)):
                start_thread(self._serve, "strata-copier")
                self.count += 1

    def _serve(self) -> None:
        while task := self.tasks.get():
            task()
            del task  # It refers to slab files, which must close when the cache lets go of them.

    def close(self) -> None:
        for _ in range(self.count):
            self.tasks.put(None)


class PortableCopier:
    """Runs jobs on Python threads, or with `threads=0` inside `submit`, which makes a test repeatable."""

    def __init__(self, disk: Disk, threads: int = _THREADS) -> None:
        self._disk = disk
        # Background jobs have fewer threads, and their own, so that no read queues behind a write.
        self._foreground = _Workers(threads) if threads else None
        self._background = _Workers(threads // 2) if threads else None

    def submit(self, jobs: Sequence[Job], views: Views = NO_VIEWS, *, background: bool = False) -> _PortableBatch:
        workers = self._background if background else self._foreground
        batch = _PortableBatch(self._disk, jobs, views, workers)
        firsts = [index for index, job in enumerate(jobs) if job.op != DIGEST_MORE]
        for index, end in itertools.pairwise([*firsts, len(jobs)]):
            if workers and workers.count:
                workers.tasks.put(functools.partial(batch.run, index, end))
            else:
                batch.run(index, end)
        return batch

    def copy_runs(self, runs: NDArray[np.int64]) -> None:
        sizes = runs[:, 2]
        for to, source, size in runs[sizes > _SHORT_RUN_BYTES].tolist():
            ctypes.memmove(to, source, size)
        for size in np.unique(sizes[sizes <= _SHORT_RUN_BYTES]).tolist():
            equal = runs[sizes == size]
            _copy_equal_runs(equal[:, 0], equal[:, 1], size)

    def close(self) -> None:
        for workers in (self._foreground, self._background):
            if workers:
                workers.close()
