"""Every system call that slab files need. Tests replace `Disk` to delay, break and cut them, under either copier."""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import shutil
import sqlite3
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from .ram import Bytes

PAGE_BYTES = 4096
_HUGE_PAGE_BYTES = 2 << 20
OPEN_FLAGS = os.O_RDWR | getattr(os, "O_BINARY", 0)


def padded(size: int) -> int:
    """Rounded up to whole pages, which direct I/O needs."""
    return (size + PAGE_BYTES - 1) // PAGE_BYTES * PAGE_BYTES


def _open_direct(path: Path, flags: int) -> int:
    """A descriptor that bypasses the page cache, or -1 where the system or the file system has none."""
    try:
        return os.open(path, flags | os.O_DIRECT) if sys.platform == "linux" else -1
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return -1


class SlabFile:
    """An open slab. It closes with its last reference, so a job in flight never meets a reused descriptor."""

    # `__del__` also runs if opening fails, and then finds these.
    fd = -1
    direct_fd = -1

    def __init__(self, path: Path, disk_io: str, block_bytes: int, read_only: bool = False) -> None:
        self.path = path
        self.block_bytes = block_bytes
        flags = OPEN_FLAGS & ~os.O_RDWR if read_only else OPEN_FLAGS
        self.fd = os.open(path, flags)
        status = os.fstat(self.fd)
        self.inode = status.st_ino
        self.size = status.st_size
        self.position_lock = threading.Lock()  # Windows has no `pread`, so a seek and a read must stay together.
        if disk_io != "mapped":
            self.direct_fd = _open_direct(path, flags)
        self.mapping = 0  # Its address, if it is mapped.
        if self.size and disk_io != "direct":
            self._map()

    def _map(self) -> None:
        try:
            mapped = mmap.mmap(self.fd, self.size, access=mmap.ACCESS_READ)
        except (OSError, ValueError):
            return  # The file just shrank, or cannot be mapped. Plain reads serve it.
        if sys.platform == "linux":
            mapped.madvise(mmap.MADV_RANDOM)
            if self.block_bytes % _HUGE_PAGE_BYTES == 0:
                with suppress(OSError):  # Only a hint: kernels without huge pages refuse it.
                    mapped.madvise(mmap.MADV_HUGEPAGE)
        self._mapped = np.frombuffer(mapped, np.uint8)
        self.mapping = self._mapped.ctypes.data

    def __del__(self) -> None:
        for fd in (self.fd, self.direct_fd):
            if fd >= 0:
                os.close(fd)


# `_copy_guarded` has the kernel copy out of a mapping, and returns whether it did. A bad page then gives no SIGBUS.
if sys.platform == "linux":
    _libc = ctypes.CDLL(None)

    def _copy_guarded(to: int, source: int, size: int) -> bool:
        iovec = ctypes.c_size_t * 2
        count = ctypes.c_ulong(1)
        flags = ctypes.c_ulong(0)
        return _libc.process_vm_readv(os.getpid(), iovec(to, size), count, iovec(source, size), count, flags) == size

elif sys.platform == "win32":

    def _copy_guarded(to: int, source: int, size: int) -> bool:
        pointer = ctypes.c_void_p
        read = ctypes.windll.kernel32.ReadProcessMemory
        this_process = pointer(-1)
        return bool(read(this_process, pointer(source), pointer(to), ctypes.c_size_t(size), None))

else:

    def _copy_guarded(to: int, source: int, size: int) -> bool:
        return False


class Disk:
    def read(self, file: SlabFile, offset: int, buffer: Bytes) -> int:
        """Read some bytes. The kernel copies from the mapping, so a bad page is an error and not a signal."""
        is_mapped = file.direct_fd < 0 and file.mapping
        if is_mapped and _copy_guarded(buffer.ctypes.data, file.mapping + offset, len(buffer)):
            if sys.platform == "linux":  # The RAM tier has the block now, so its pages can leave the mapping.
                start = ctypes.c_void_p(file.mapping + offset)
                size = ctypes.c_size_t(len(buffer))
                _libc.madvise(start, size, mmap.MADV_DONTNEED)
            return len(buffer)
        if sys.platform == "win32":
            with file.position_lock, open(file.fd, "rb", buffering=0, closefd=False) as raw:
                raw.seek(offset)
                return raw.readinto(buffer.data)
        return self._fastest(lambda fd: os.preadv(fd, [buffer.data], offset), file)

    def write(self, file: SlabFile, offset: int, buffer: Bytes) -> int:
        if sys.platform == "win32":
            with file.position_lock:
                os.lseek(file.fd, offset, os.SEEK_SET)
                return os.write(file.fd, buffer.data)
        return self._fastest(lambda fd: os.pwrite(fd, buffer.data, offset), file)

    @staticmethod
    def _fastest(call: Callable[[int], int], file: SlabFile) -> int:
        """Direct I/O answers EINVAL to an alignment that it dislikes, and on some file systems to everything."""
        try:
            if file.direct_fd >= 0:
                return call(file.direct_fd)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
        return call(file.fd)

    def sync(self, file: SlabFile) -> None:
        _sync(file.fd)
        if sys.platform == "linux" and file.direct_fd < 0:
            os.posix_fadvise(file.fd, 0, 0, os.POSIX_FADV_DONTNEED)  # The RAM tier is the cache, not the kernel's.

    def create(self, path: Path, size: int) -> None:
        """Make a file with all its space reserved, so that later writes cannot find the disk full."""
        fd = os.open(path, OPEN_FLAGS | os.O_CREAT | os.O_TRUNC, 0o600)
        try:
            if sys.platform == "linux":
                os.posix_fallocate(fd, 0, size)
            else:
                os.ftruncate(fd, size)
            _sync(fd)
        finally:
            os.close(fd)

    def sync_directory(self, path: Path) -> None:
        if sys.platform != "win32":  # Windows cannot open a directory this way; NTFS logs names itself.
            fd = os.open(path, os.O_RDONLY)
            try:
                os.fsync(fd)
            finally:
                os.close(fd)

    def shrink(self, path: Path, size: int) -> None:
        if size:
            os.truncate(path, size)
        else:
            path.unlink(missing_ok=True)

    def commit(self, catalog: sqlite3.Connection) -> None:
        catalog.execute("COMMIT")

    def free_bytes(self, path: Path) -> int:
        return shutil.disk_usage(path).free


def _sync(fd: int) -> None:
    if sys.platform == "darwin":
        import fcntl

        fcntl.fcntl(fd, fcntl.F_FULLFSYNC)  # fsync stops at the drive's own cache there.
    elif sys.platform == "linux":
        os.fdatasync(fd)
    else:
        os.fsync(fd)  # FlushFileBuffers on Windows.
