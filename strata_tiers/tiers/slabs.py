"""The NVMe arena: slab files, and which of their slots are taken. A slot is a slab's number and a block's index."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from .directory import slab_path
from .disk import SlabFile

_INDEX_BITS = 32
_FREE = 0
_TAKEN = 1


def split(slot: int) -> tuple[int, int]:
    """The slab's number, and the block's index in it."""
    return divmod(slot, 1 << _INDEX_BITS)


class Slabs:
    """Only the holder of the catalog lock changes it. Any thread may call `locate`."""

    def __init__(self, directory: Path, block_bytes: int, disk_io: str, *, read_only: bool = False) -> None:
        self._read_only = read_only
        self._directory = directory
        self.block_bytes = block_bytes
        self._disk_io = disk_io
        self._taken: dict[int, bytearray] = {}  # For each slab, in the order of their numbers: a byte for each slot.
        self._files: dict[int, SlabFile] = {}  # Opened at their first use.
        # Slots of writes that were given up on. They may still land, so nothing else goes there.
        self.retired: set[int] = set()
        self.in_limbo: set[int] = set()  # No entry has these any more, but a reader still uses them.

    @property
    def blocks(self) -> int:
        return sum(map(len, list(self._taken.values())))

    @property
    def free_blocks(self) -> int:
        return sum(taken.count(_FREE) for taken in list(self._taken.values())) - len(self.retired | self.in_limbo)

    def resize(self, sizes: Mapping[int, int]) -> None:
        """Follow the catalog's header, which gives the blocks of each slab."""
        for slab in self._taken.keys() | sizes.keys():
            taken = self._taken.get(slab, bytearray())
            size = sizes.get(slab, 0)
            if len(taken) != size:
                self._taken[slab] = taken[:size].ljust(size, bytes([_FREE]))
                self._files.pop(slab, None)  # Its mapping has the old size.
        self._taken = {slab: self._taken[slab] for slab in sorted(sizes)}

    def take(self, slots: Sequence[int]) -> bool:
        """Take all of them, or none if one is taken or does not exist."""
        for count, slot in enumerate(slots):
            slab, index = split(slot)
            taken = self._taken.get(slab)
            if taken is None or index >= len(taken) or taken[index]:
                self.free(slots[:count])
                return False
            taken[index] = _TAKEN
        return True

    def free(self, slots: Sequence[int]) -> None:
        for slab, index in map(split, slots):
            if index < len(self._taken.get(slab, b"")):
                self._taken[slab][index] = _FREE

    def spare(self, leased: Iterable[int]) -> None:
        """Keep those of these slots that are free from being filled or cut, until the next call."""
        in_limbo = set()
        for slot in leased:
            slab, index = split(slot)
            taken = self._taken.get(slab, b"")
            if index < len(taken) and taken[index] == _FREE:
                in_limbo.add(slot)
        self.in_limbo = in_limbo

    def free_slots(self) -> Iterator[int]:
        """Lowest first, which keeps a conversation's blocks together and the last slabs empty."""
        for slab, taken in list(self._taken.items()):
            index = taken.find(_FREE)
            while index >= 0:
                slot = slab << _INDEX_BITS | index
                if slot not in self.retired and slot not in self.in_limbo:
                    yield slot
                index = taken.find(_FREE, index + 1)

    def slot_at(self, rank: int) -> int:
        """The slot with `rank` slots before it."""
        slab = 0
        for slab, taken in self._taken.items():
            if rank < len(taken):
                return slab << _INDEX_BITS | rank
            rank -= len(taken)
        return (slab + 1) << _INDEX_BITS

    def used_sizes(self, at_least: int) -> dict[int, int]:
        """The slabs' sizes once the free slots at the end are cut, down to `at_least` blocks in all."""
        sizes = {}
        surplus = self.blocks - at_least
        for slab, taken in reversed(self._taken.items()):
            end_of_taken = taken.rfind(_TAKEN) + 1
            ends_of_read = [index + 1 for its_slab, index in map(split, self.in_limbo) if its_slab == slab]
            size = max(end_of_taken, len(taken) - max(surplus, 0), *ends_of_read)
            surplus -= len(taken) - size
            if size:
                sizes[slab] = size
        return sizes

    def locate(self, slot: int) -> tuple[SlabFile, int]:
        """A slot's file, and its offset there."""
        slab, index = split(slot)
        file = self._files.get(slab)
        if file is None:
            path = slab_path(self._directory, slab)
            file = self._files[slab] = SlabFile(path, self._disk_io, self.block_bytes, self._read_only)
        offset = index * self.block_bytes
        if offset + self.block_bytes > file.size:
            raise FileNotFoundError(f"{file.path.name} is truncated")
        return file, offset

    def real_sizes(self) -> dict[int, int]:
        """The blocks that each file really has.

        An open file that was deleted, replaced or cut is closed here. A write to it would be lost unnoticed.
        """
        sizes = {}
        for slab in self._taken:
            try:
                status = slab_path(self._directory, slab).stat()
            except FileNotFoundError:
                sizes[slab] = 0
                self._files.pop(slab, None)
                continue
            sizes[slab] = status.st_size // self.block_bytes
            file = self._files.get(slab)
            if file and (file.inode != status.st_ino or file.size != status.st_size):
                self._files.pop(slab, None)
        return sizes

    def close(self) -> None:
        self._files.clear()
