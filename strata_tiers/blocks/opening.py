"""Turns a config into the arenas of the disk and of RAM."""

from __future__ import annotations

import logging
from contextlib import suppress
from pathlib import Path

from ..config import Config
from ..config.sizes import format_size
from ..errors import ConfigError
from ..tiers import capacity
from ..tiers.catalog import read_header
from ..tiers.directory import CATALOG, check_usable, check_writable, make_private
from ..tiers.disk import Disk
from ..tiers.quota import Quota
from ..tiers.ram import RamArena
from ..tiers.store import Store
from .ram_pool import RamPool

log = logging.getLogger("strata_tiers")

_RING_BYTES = 32 << 20
_RING_BLOCKS = 64


def check_config(config: Config) -> int:
    """Refuse what opening would, and change nothing. Returns the block size."""
    if config.directory is None or config.disk == 0:
        return int(config.block)
    check_usable(path := Path(config.directory).absolute())
    check_writable(path)
    header = read_header(path / CATALOG)
    block_bytes = header.block_bytes if header else int(config.block)
    if isinstance(config.disk, int) and not (quota := Quota(config.disk, block_bytes)).most_blocks():
        least = format_size(quota.catalog_bytes(0) + 2 * block_bytes + 4096)
        raise ConfigError(f"disk={config.disk} bytes cannot hold a block and its catalog: give at least {least}, or 0")
    return block_bytes


def new_store(config: Config, disk: Disk) -> Store | None:
    if config.directory is None or config.disk == 0:
        return None
    path, block_bytes = Path(config.directory).absolute(), check_config(config)
    with suppress(OSError):  # Such as a full disk. The store meets it again, and goes on trying.
        make_private(path)
    quota_bytes = config.disk if isinstance(config.disk, int) else capacity.auto_quota_bytes(path)
    return Store(
        path, disk, block_bytes=block_bytes, quota_bytes=quota_bytes, disk_io=config.disk_io,
        timeout_s=config.io_timeout_s,
    )  # fmt: skip


def new_pool(config: Config, block_bytes: int, entry_blocks: int) -> RamPool:
    ram = config.ram if isinstance(config.ram, int) else capacity.auto_ram_bytes(int(config.ram_min_free))
    blocks, ring = ram // block_bytes, max(1, min(_RING_BYTES // block_bytes, _RING_BLOCKS))
    if retains := blocks >= 2 * entry_blocks:
        ring = max(entry_blocks, min(ring, blocks // 8))
    else:
        if config.ram != 0:
            log.warning("ram=%s is too small to keep anything: it serves only as a staging ring", format_size(ram))
        blocks = ring = max(2 * entry_blocks, blocks if ram else ring)
    return RamPool(RamArena(blocks, block_bytes), ring_blocks=ring, retains=retains)
