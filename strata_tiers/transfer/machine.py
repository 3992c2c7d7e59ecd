"""What the block manager takes from the outside world, so that tests can step, delay and break it."""

from __future__ import annotations

import functools
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from ..tiers.disk import Disk
from .jobs import Copier
from .native import NativeCopier, load_core
from .portable import PortableCopier

log = logging.getLogger("strata_tiers")


@functools.cache
def _announce_portable(reason: str) -> None:
    log.warning("using the portable path, which is slower than the native core; %s", reason)


def best_copier(disk: Disk) -> Copier:
    """The native core if it is built and loads, and otherwise the portable copier."""
    core = load_core()
    if isinstance(core, str):
        _announce_portable(core)
        return PortableCopier(disk)
    return NativeCopier(core, disk)


@dataclass(frozen=True)
class Machine:
    """The defaults are the real machine."""

    disk: Disk = field(default_factory=Disk)
    copier: Callable[[Disk], Copier] = best_copier
    clock_ns: Callable[[], int] = time.time_ns
    threads: bool = True  # Without threads, background work runs inside the calls that wait for it.
    host_vram: bool = False  # Whether host arrays pass through a VRAM arena that is emulated in host memory.
