"""What "auto" means on this machine."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

DEFAULT_QUOTA_BYTES = 30 << 30
_MOST_AUTO_VRAM_BYTES = 1 << 30
_LEAST_DISK_MARGIN_BYTES = 1 << 30


class _CgroupFiles(NamedTuple):
    mount: str
    limit: str
    used: str
    reclaimable: str  # The line of memory.stat that counts page cache which the kernel can take back.


# By the controller's name in /proc/self/cgroup: version 2 gives none, and version 1 "memory".
_CGROUP_FILES = {
    "": _CgroupFiles("", "memory.max", "memory.current", "inactive_file"),
    "memory": _CgroupFiles("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def _cgroup_room(root: Path, membership: Path) -> Iterator[int]:
    """The bytes that are left under each limit: that of this process's cgroup, and those of its ancestors."""
    if not membership.exists():
        return
    for line in membership.read_text().splitlines():
        _, controller, group = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        files = _CGROUP_FILES[controller]
        relative = Path(group.lstrip("/"))
        for level in (relative, *relative.parents):
            folder = root / files.mount / level
            with suppress(OSError, ValueError):  # This level is not mounted, or its limit is "max".
                room = int((folder / files.limit).read_text()) - int((folder / files.used).read_text())
                stat = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
                yield room + int(stat.get(files.reclaimable, 0))


def _host_free_bytes() -> int:
    try:
        return int(psutil.virtual_memory().available)
    except (OSError, KeyError):  # Some sandboxes hide /proc/meminfo, or leave it empty.
        return os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def free_ram_bytes(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """Free RAM, within the container's limit: psutil sees only the host's."""
    return max(0, min([_host_free_bytes(), *_cgroup_room(root, membership)]))


def auto_ram_bytes(leave_free_bytes: int) -> int:
    """Half of what is spare, because the engine has yet to grow too."""
    return max(0, free_ram_bytes() - leave_free_bytes) // 2


def auto_vram_bytes(free_bytes: int) -> int:
    return min(free_bytes // 16, _MOST_AUTO_VRAM_BYTES)


def spare_disk_bytes(directory: Path) -> int:
    """The free space where the directory is or will be, less a margin for everything else on that file system."""
    nearest = next(path for path in (directory, *directory.parents) if path.exists())
    free = shutil.disk_usage(nearest).free
    margin = max(free // 10, min(_LEAST_DISK_MARGIN_BYTES, free // 2))
    return free - margin


def auto_quota_bytes(directory: Path) -> int:
    return min(DEFAULT_QUOTA_BYTES, spare_disk_bytes(directory))
