"""The copier that needs no compiler. It is also the reference that the native core is tested against."""

from __future__ import annotations

import errno
import functools
import queue
import threading
from collections.abc import Callable, Sequence

import google_crc32c

from .disk import Disk, SlabFile, padded
from .jobs import DONE, GATHER, IN_FLIGHT, MISMATCH, NOT_RUN, READ, SHORT, WRITE, Job, Outcome, Views
from .views import Bytes, memory_at

_THREADS, _MOST_THREADS = 8, 64


def copy_range(strided: Bytes, start: int, flat: Bytes, *, gather: bool) -> None:
    """Copy between `flat` and the bytes of `strided`, in C order, from `start`."""
    step = strided.size // len(strided)
    while len(flat):
        index, skip = divmod(start, step)
        if skip or len(flat) < step:
            count = min(len(flat), step - skip)
            copy_range(strided[index], skip, flat[:count], gather=gather)
        else:
            rows = strided[index : index + len(flat) // step]
            count = rows.size
            shaped = flat[:count].reshape(rows.shape)
            if gather:
                shaped[...] = rows
            else:
                rows[...] = shaped
        start, flat = start + count, flat[count:]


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


class _Batch:
    def __init__(self, disk: Disk, jobs: Sequence[Job], views: Views, workers: _Workers | None) -> None:
        self._disk, self._jobs, self._workers = disk, jobs, workers
        self._arrays = {index: view.as_numpy() for index, view in views.items()}
        self._statuses, self._checksums = [NOT_RUN] * len(jobs), [job.checksum for job in jobs]
        self._changed = threading.Condition()
        self._finished = self._copying = 0
        self._abandoned = False

    def run(self, index: int) -> None:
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
                self._copy(job)
            self._statuses[index] = status
        finally:
            with self._changed:
                self._copying -= 1
                self._finished += 1
                self._changed.notify_all()

    def _use_disk(self, index: int, job: Job) -> int:
        assert job.file is not None
        buffer = memory_at(job.address, padded(job.size))
        if job.op == WRITE:
            buffer[job.size :] = 0  # The padding held another conversation.
            self._checksums[index] = google_crc32c.extend(job.seed, buffer[: job.size])
            return transfer(self._disk.write, job.file, job.offset, buffer)
        if status := transfer(self._disk.read, job.file, job.offset, buffer):
            return status
        return DONE if google_crc32c.extend(job.seed, buffer[: job.size]) == job.checksum else MISMATCH

    def _copy(self, job: Job) -> None:
        for piece in job.pattern.pieces:
            if piece.view in self._arrays:
                flat = memory_at(job.address + piece.offset, piece.size)
                copy_range(self._arrays[piece.view], piece.start_at(job.origin), flat, gather=job.op == GATHER)

    def finish(self, timeout_s: float) -> Outcome:
        with self._changed:
            try:
                while self._finished < len(self._jobs) and self._changed.wait(timeout_s):
                    pass
            finally:
                self._abandoned = True
                self._changed.wait_for(lambda: not self._copying)
            if self._workers:
                self._workers.add(self._statuses.count(IN_FLIGHT))
            return Outcome(list(self._statuses), self._checksums)


class _Workers:
    """Daemon threads, which unlike an executor's cannot hold up the exit when a read hangs."""

    def __init__(self, count: int) -> None:
        self.tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._count = 0
        self.add(count)

    def add(self, count: int) -> None:
        for _ in range(min(count, _MOST_THREADS - self._count)):
            self._count += 1
            threading.Thread(target=self._serve, name="strata-copier", daemon=True).start()

    def _serve(self) -> None:
        while task := self.tasks.get():
            task()
            del task  # It refers to slab files, which must close when the cache lets go of them.

    def close(self) -> None:
        for _ in range(self._count):
            self.tasks.put(None)


class PortableCopier:
    """Runs jobs on Python threads, or with `threads=0` inside `submit`, which makes a test repeatable."""

    def __init__(self, disk: Disk, threads: int = _THREADS) -> None:
        self._disk = disk
        # Background jobs have fewer threads, and their own, so that no read queues behind a write.
        self._workers = {False: _Workers(threads), True: _Workers(threads // 2)} if threads else {}

    def submit(self, jobs: Sequence[Job], views: Views, *, background: bool = False) -> _Batch:
        workers = self._workers.get(background)
        batch = _Batch(self._disk, jobs, views, workers)
        for index in range(len(jobs)):
            if workers:
                workers.tasks.put(functools.partial(batch.run, index))
            else:
                batch.run(index)
        return batch

    def close(self) -> None:
        for workers in self._workers.values():
            workers.close()
