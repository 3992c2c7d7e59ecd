"""Turns a config into the disk's store, the RAM pool and the sizes of the VRAM arenas."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from ..config import Config
from ..config.sizes import format_size
from ..errors import ConfigError
from ..tiers import capacity
from ..tiers.catalog import read_header
from ..tiers.directory import CATALOG, check_usable, check_writable, make_private
from ..tiers.disk import PAGE_BYTES, Disk
from ..tiers.quota import Quota
from ..tiers.ram import RamArena
from ..tiers.store import Store
from .ram_pool import RamPool

log = logging.getLogger("strata_tiers")

# The ring is the part of the RAM tier that is always left for transfers. It is the smaller of these two sizes.
_RING_BYTES = 32 << 20
_RING_BLOCKS = 64


@dataclass(frozen=True)
class OpenedDisk:
    """A store whose block size is settled, and whose rows are yet to be read."""

    store: Store
    failure: OSError | None = None  # Why its catalog cannot be read for now.
    is_new: bool = False  # Its catalog has never had a row.
    changes_quota: bool = False  # The config gives it another quota than it has.


def fixed_quota_bytes(config: Config) -> int | None:
    """None for "auto", which leaves a shared directory's quota as it is."""
    return config.disk if isinstance(config.disk, int) else None


def check_config(config: Config) -> int:
    """Refuse what opening would, and change nothing. Returns the block size."""
    if config.directory is None or config.disk == 0:
        return int(config.block)
    path = Path(config.directory).absolute()
    check_usable(path)
    check_writable(path)
    header = read_header(path / CATALOG)
    block_bytes = header.block_bytes if header else int(config.block)
    if isinstance(config.disk, int):
        quota = Quota(config.disk, block_bytes)
        if not quota.most_blocks():
            least = format_size(quota.catalog_bytes(0) + 2 * block_bytes + PAGE_BYTES)
            raise ConfigError(
                f"disk={config.disk} bytes cannot hold a block and its catalog: give at least {least}, or 0"
            )
    return block_bytes


def open_disk(config: Config, disk: Disk, on_failure: ExitStack) -> OpenedDisk | None:
    """Refuses a directory that can never serve. It takes the same time for a catalog of any size."""
    if config.directory is None or config.disk == 0:
        return None
    path = Path(config.directory).absolute()
    block_bytes = check_config(config)
    with suppress(OSError):  # Such as a full disk. The store meets it again, and goes on trying.
        make_private(path)
    fixed_quota = fixed_quota_bytes(config)
    store = Store(
        path,
        disk,
        block_bytes=block_bytes,
        quota_bytes=capacity.auto_quota_bytes(path) if fixed_quota is None else fixed_quota,
        disk_io=config.disk_io,
        timeout_s=config.io_timeout_s,
    )
    on_failure.callback(store.close)
    try:
        header = store.open()
    except OSError as error:
        return OpenedDisk(store, failure=error)
    finally:
        store.is_in_use = True
    return OpenedDisk(store, is_new=header.sequence == 0, changes_quota=fixed_quota not in (None, header.quota_bytes))


def new_pool(config: Config, block_bytes: int, entry_blocks: int) -> RamPool:
    """`entry_blocks` are those of the largest entry."""
    ram_bytes = config.ram if isinstance(config.ram, int) else capacity.auto_ram_bytes(int(config.ram_min_free))
    blocks = ram_bytes // block_bytes
    usual_ring = max(1, min(_RING_BYTES // block_bytes, _RING_BLOCKS))
    if blocks >= 2 * entry_blocks:
        ring_blocks = max(entry_blocks, min(usual_ring, blocks // 8))
        return RamPool(RamArena(blocks, block_bytes), ring_blocks=ring_blocks, retains=True)
    if config.ram != 0:
        log.warning("ram=%s is too small to keep anything: it serves only as a staging ring", format_size(ram_bytes))
    ring_blocks = max(2 * entry_blocks, blocks if ram_bytes else usual_ring)
    return RamPool(RamArena(ring_blocks, block_bytes), ring_blocks=ring_blocks, retains=False)


def arena_bytes(
    config: Config, auto_bytes: Callable[[int, int], int] | None, block_bytes: int, device: int
) -> int | None:
    """The size of a device's VRAM arena. None leaves it to the memory that is free there."""
    if config.vram != "auto":
        return int(config.vram)
    return auto_bytes(block_bytes, device) if auto_bytes else None
