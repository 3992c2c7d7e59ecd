"""The copier in native/, through ctypes."""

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
from .jobs import NO_VIEWS, NOT_RUN, READ, RUN_WORDS, TOUCH, Job, Piece, Results
from .threads import NO_THREADS
from .views import VIEW_WORDS, Views

_PACKAGE = Path(__file__).parent.parent
# A wheel has the folder inside the package, and a checkout has it beside.
NATIVE_DIRECTORY = _PACKAGE / "native" if (_PACKAGE / "native").is_dir() else _PACKAGE.parent / "native"

_JOB_WORDS, _CHECKSUM_WORD, _STATUS_WORD, _DIGEST_WORD = 17, 9, 14, 15
_THREADS, _BACKGROUND_THREADS = 32, 16  # Each waits for one block, so these are the depths of the disk's queue.
_INLINE_BYTES = 256 << 10

# Tables and files of jobs that the kernel never gave back.
_stuck: list[object] = []


class _Core:
    def __init__(self, path: Path) -> None:
        pointer, count = ctypes.c_void_p, ctypes.c_int64
        # Winning the GIL back from a busy thread takes 5 ms, so calls that return at once keep it.
        quick, blocking = ctypes.PyDLL(str(path)), ctypes.CDLL(str(path))
        words = _declare(quick.table_words, count)() if hasattr(quick, "table_words") else None
        if words != _JOB_WORDS + VIEW_WORDS + len(Piece._fields) + RUN_WORDS:
            raise OSError(f"{path.name} was built from other source, so install the package again")
        self.open = _declare(quick.pool_open, pointer, ctypes.c_int, ctypes.c_int)
        self.close = _declare(quick.pool_close, None, pointer)
        self.submit = _declare(quick.batch_submit, pointer, pointer, pointer, count, pointer, ctypes.c_int)
        self.copy_now = _declare(quick.copy_now, None, pointer, count, pointer)
        self.copy_runs = _declare(blocking.pool_copy_runs, None, pointer, pointer, count)
        self.finish = _declare(blocking.batch_finish, count, pointer, pointer, ctypes.c_double)


def _declare(function: Any, result: Any, *arguments: Any) -> Any:
    function.restype, function.argtypes = result, arguments
    return function


@functools.cache
def load_core() -> _Core | str:
    """The native core, or the reason why there is none."""
    choice = os.environ.get("STRATA_TIERS_NATIVE", "")
    if choice == "0":
        return "STRATA_TIERS_NATIVE=0 turns it off"
    built = (NATIVE_DIRECTORY / f"core{suffix}" for suffix in EXTENSION_SUFFIXES)
    path = Path(choice) if os.sep in choice else next((path for path in built if path.exists()), None)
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
        self.core, self.handle, self._pid = core, core.open(_THREADS, _BACKGROUND_THREADS), os.getpid()
        if not self.handle:
            raise ConfigError(NO_THREADS)

    @property
    def is_ours(self) -> bool:
        return os.getpid() == self._pid  # A forked child has none of the threads.

    def __del__(self) -> None:
        if self.handle and self.is_ours:
            self.core.close(self.handle)


def _hook(disk: Disk, jobs: Sequence[Job]) -> Any:
    """The `Hook` of native/core.h, which has the core's reads and writes made by a `Disk`."""
    files = {job.file.fd: job.file for job in jobs if job.file}

    def call(op: int, fd: int, address: int, size: int, offset: int) -> int:
        try:
            return (disk.read if op == READ else disk.write)(files[fd], offset, memory_at(address, size))
        except OSError as error:
            return -(error.errno or errno.EIO)

    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * 6)(call)


class _Batch:
    def __init__(self, pool: _Pool, jobs: Sequence[Job], views: Views, background: bool, disk: Disk | None) -> None:
        self._pool, self._jobs, self._hook = pool, jobs, disk and _hook(disk, jobs)
        hook = ctypes.cast(self._hook, ctypes.c_void_p).value or 0 if self._hook else 0
        words: list[int] = []
        view_count = in_memory_bytes = 0
        for op, address, size, pattern, origin, file, offset, seed, checksum in jobs:
            descriptors = (file.fd, file.direct_fd, file.mapping, file.block_bytes) if file else (-1, -1, 0, 0)
            words += (op, address, size, *descriptors, offset, seed, checksum)
            words += (pattern.address, pattern.count if views else 0, origin, hook, NOT_RUN, 0, 0)
            in_memory_bytes += (size or pattern.size) if op < TOUCH else _INLINE_BYTES + 1
            if pattern.view_count > view_count:
                view_count = pattern.view_count
        self._table = array("q", words)
        self._views = views.table + array("q", [0]) * (VIEW_WORDS * view_count - len(views.table))

        self._handle = None
        if in_memory_bytes <= _INLINE_BYTES:
            pool.core.copy_now(_address(self._table), len(jobs), _address(self._views))
        else:
            self._handle = pool.core.submit(
                pool.handle, _address(self._table), len(jobs), _address(self._views), background
            )

    def finish(self, timeout_s: float) -> Results:
        handle, self._handle = self._handle, None
        if handle and self._pool.core.finish(self._pool.handle, handle, timeout_s):
            _stuck.append(self)
        digests = np.asarray(self._table).reshape(-1, _JOB_WORDS)[:, _DIGEST_WORD:].tobytes()
        return Results(self._table[_STATUS_WORD::_JOB_WORDS], self._table[_CHECKSUM_WORD::_JOB_WORDS], digests)

    def __del__(self) -> None:
        # An interrupt can drop a batch unfinished. The workers must let go of its tables before they are freed.
        if getattr(self, "_handle", None) and self._pool.is_ours:
            self.finish(0.0)


class NativeCopier:
    def __init__(self, core: _Core, disk: Disk | None = None) -> None:
        """The core makes its own system calls, unless a `disk` is given that does more than those."""
        self._pool: _Pool | None = _Pool(core)
        self._disk = None if type(disk) is Disk and not vars(disk) else disk

    def submit(self, jobs: Sequence[Job], views: Views = NO_VIEWS, *, background: bool = False) -> _Batch:
        return _Batch(self._open_pool(), jobs, views, background, self._disk)

    def copy_runs(self, runs: NDArray[np.int64]) -> None:
        pool = self._open_pool()
        pool.core.copy_runs(pool.handle, runs.ctypes.data, len(runs))

    def _open_pool(self) -> _Pool:
        if (pool := self._pool) is None:
            raise OSError("the cache is closed")
        return pool

    def close(self) -> None:
        self._pool = None
