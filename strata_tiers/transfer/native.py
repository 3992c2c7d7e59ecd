"""The fast copier: the C++ core in native/, called through ctypes.

A batch of jobs reaches the core as one flat table of 64-bit words, into which the core also writes the results.
"""

from __future__ import annotations

import ctypes
import errno
import functools
import os
from array import array
from collections.abc import Sequence
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import ConfigError
from ..tiers.disk import Disk
from ..tiers.ram import memory_at
from .jobs import NO_VIEWS, NOT_RUN, READ, RUN_WORDS, TOUCH, WRITE, Job, Piece, Results
from .threads import NO_THREADS
from .views import VIEW_WORDS, Views

_PACKAGE = Path(__file__).parent.parent
# A wheel has the folder inside the package, and a checkout has it beside.
NATIVE_DIRECTORY = _PACKAGE / "native" if (_PACKAGE / "native").is_dir() else _PACKAGE.parent / "native"

# The size of a `Job` in native/core.h, and the places of its results.
_JOB_WORDS = 17
_CHECKSUM_WORD = 9
_STATUS_WORD = 14
_DIGEST_WORD = 15
_NO_FILE = (-1, -1, 0, 0)  # The `fd`, `direct_fd`, `mapping` and `slot_bytes` of a job that stays in memory.

# Each thread waits for one block, so these are the depths of the disk's queue.
_THREADS = 32
_BACKGROUND_THREADS = 16
_INLINE_BYTES = 256 << 10  # The calling thread copies this much sooner than a worker wakes.

_HookFunction = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 5)

# Batches with a job that never returned from a system call. They are kept for good, because that job's thread may
# still use their tables and files.
_stuck: list[object] = []


class _Core:
    """The functions that native/pool.cpp exports."""

    def __init__(self, path: Path) -> None:
        pointer = ctypes.c_void_p
        count = ctypes.c_int64
        # A PyDLL's calls keep the GIL, and a CDLL's release it. Winning the GIL back from a busy thread takes 5 ms, so
        # calls that return at once keep it.
        quick = ctypes.PyDLL(str(path))
        blocking = ctypes.CDLL(str(path))
        expected_words = _JOB_WORDS + VIEW_WORDS + len(Piece._fields) + RUN_WORDS
        if not hasattr(quick, "table_words") or _declare(quick.table_words, [], count)() != expected_words:
            raise OSError(f"{path.name} was built from other source, so install the package again")
        self.open = _declare(quick.pool_open, [ctypes.c_int, ctypes.c_int], pointer)
        self.close = _declare(quick.pool_close, [pointer])
        self.submit = _declare(quick.batch_submit, [pointer, pointer, count, pointer, ctypes.c_int], pointer)
        self.copy_now = _declare(quick.copy_now, [pointer, count, pointer])
        self.copy_runs = _declare(blocking.pool_copy_runs, [pointer, pointer, count])
        self.finish = _declare(blocking.batch_finish, [pointer, pointer, ctypes.c_double], count)


def _declare(function: Any, arguments: list[Any], result: Any = None) -> Any:
    function.argtypes = arguments
    function.restype = result
    return function


def _built_library() -> Path | None:
    for suffix in EXTENSION_SUFFIXES:
        path = NATIVE_DIRECTORY / f"core{suffix}"
        if path.exists():
            return path
    return None


@functools.cache
def load_core() -> _Core | str:
    """The native core, or the reason why there is none. STRATA_TIERS_NATIVE may be 0, or the path of another build."""
    choice = os.environ.get("STRATA_TIERS_NATIVE", "")
    if choice == "0":
        return "STRATA_TIERS_NATIVE=0 turns it off"
    path = Path(choice) if os.sep in choice else _built_library()
    if path is None:
        return "it was not built: that needs Linux or macOS and a C++17 compiler at install time"
    try:
        return _Core(path)
    except OSError as error:
        return f"it does not load: {error}"


def _address(table: array[int]) -> int:
    return table.buffer_info()[0]


class _Pool:
    """The worker threads. They end with the last reference, which each batch holds."""

    def __init__(self, core: _Core) -> None:
        self.core = core
        self.handle = core.open(_THREADS, _BACKGROUND_THREADS)
        self._pid = os.getpid()
        if not self.handle:
            raise ConfigError(NO_THREADS)

    @property
    def is_ours(self) -> bool:
        return os.getpid() == self._pid  # A forked child has none of the threads.

    def __del__(self) -> None:
        if self.handle and self.is_ours:
            self.core.close(self.handle)


def _hook(disk: Disk, jobs: Sequence[Job]) -> Any:
    """A `Hook` for native/core.h, by which the core reads and writes through `disk` and makes no system call itself."""
    files = {job.file.fd: job.file for job in jobs if job.file}

    def call(op: int, fd: int, address: int, size: int, offset: int) -> int:
        read_or_write = disk.read if op == READ else disk.write
        try:
            return read_or_write(files[fd], offset, memory_at(address, size))
        except OSError as error:
            return -(error.errno or errno.EIO)

    return _HookFunction(call)


class _NativeBatch:
    """Starts its jobs as it is made, and keeps alive all that their table points to."""

    def __init__(self, pool: _Pool, jobs: Sequence[Job], views: Views, background: bool, disk: Disk | None) -> None:
        self._pool = pool
        self._jobs = jobs
        self._hook = None
        hook_address = 0
        if disk:
            self._hook = _hook(disk, jobs)
            hook_address = ctypes.cast(self._hook, ctypes.c_void_p).value or 0

        # This loop runs for each block, so it calls no function.
        words: list[int] = []
        view_count = 0
        copied_bytes = 0
        makes_system_calls = False
        for op, address, size, pattern, origin, file, offset, seed, checksum in jobs:
            descriptors = (file.fd, file.direct_fd, file.mapping, file.block_bytes) if file else _NO_FILE
            piece_count = pattern.count if views else 0
            words += (op, address, size, *descriptors, offset, seed, checksum)
            words += (pattern.address, piece_count, origin, hook_address)
            words += (NOT_RUN, 0, 0)  # The status, and room for the digest.
            if op in (TOUCH, READ, WRITE):
                makes_system_calls = True
            else:
                copied_bytes += size or pattern.size
            if pattern.view_count > view_count:
                view_count = pattern.view_count
        self._table = array("q", words)
        # A pattern may name views past the last one that is given. The core skips a view that is all zeros.
        missing_words = VIEW_WORDS * view_count - len(views.table)
        self._views = views.table + array("q", [0]) * missing_words

        self._handle = None
        if copied_bytes <= _INLINE_BYTES and not makes_system_calls:
            pool.core.copy_now(_address(self._table), len(jobs), _address(self._views))
        else:
            self._handle = pool.core.submit(
                pool.handle, _address(self._table), len(jobs), _address(self._views), background
            )

    def finish(self, timeout_s: float) -> Results:
        handle, self._handle = self._handle, None  # The core may free the handle, so it is used only once.
        if handle:
            stuck_jobs = self._pool.core.finish(self._pool.handle, handle, timeout_s)
            if stuck_jobs:
                _stuck.append(self)
        statuses = self._table[_STATUS_WORD::_JOB_WORDS]
        checksums = self._table[_CHECKSUM_WORD::_JOB_WORDS]
        digests = np.asarray(self._table).reshape(-1, _JOB_WORDS)[:, _DIGEST_WORD:].tobytes()
        return Results(statuses, checksums, digests)

    def __del__(self) -> None:
        # An interrupt can drop a batch unfinished. The workers must let go of its tables before they are freed.
        if getattr(self, "_handle", None) and self._pool.is_ours:
            self.finish(0.0)


class NativeCopier:
    """A `Copier` whose jobs run on the core's threads, without the GIL."""

    def __init__(self, core: _Core, disk: Disk | None = None) -> None:
        """The core makes its own system calls, unless `disk` is a subclass or has patched methods, as in tests."""
        self._pool: _Pool | None = _Pool(core)
        is_plain_disk = type(disk) is Disk and not vars(disk)
        self._disk = None if is_plain_disk else disk

    def submit(self, jobs: Sequence[Job], views: Views = NO_VIEWS, *, background: bool = False) -> _NativeBatch:
        return _NativeBatch(self._open_pool(), jobs, views, background, self._disk)

    def copy_runs(self, runs: NDArray[np.int64]) -> None:
        pool = self._open_pool()
        pool.core.copy_runs(pool.handle, runs.ctypes.data, len(runs))

    def _open_pool(self) -> _Pool:
        pool = self._pool  # Read once, because another thread may close the copier.
        if pool is None:
            raise OSError("the cache is closed")
        return pool

    def close(self) -> None:
        self._pool = None
