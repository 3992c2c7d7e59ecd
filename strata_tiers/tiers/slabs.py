"""The NVMe arena: slab files, and which of their slots are taken. A slot is a slab's number and a block's index."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from .directory import slab_path
from .disk import SlabFile

_INDEX_BITS = 32


def split(slot: int) -> tuple[int, int]:
    return divmod(slot, 1 << _INDEX_BITS)


class Slabs:
    def __init__(self, directory: Path, block_bytes: int, disk_io: str, *, read_only: bool = False) -> None:
        self._read_only = read_only
        self._directory, self.block_bytes, self._disk_io = directory, block_bytes, disk_io
        self._taken: dict[int, bytearray] = {}
        self._files: dict[int, SlabFile] = {}
        # Slots of writes that were given up on. They may still land, so nothing else goes there.
        self.retired: set[int] = set()
        self.in_limbo: set[int] = set()  # No entry has these any more, but a reader still uses them.

    @property
    def blocks(self) -> int:
        return sum(map(len, list(self._taken.values())))

    @property
    def free_blocks(self) -> int:
        return sum(taken.count(0) for taken in list(self._taken.values())) - len(self.retired | self.in_limbo)

    def resize(self, sizes: Mapping[int, int]) -> None:
        for slab in self._taken.keys() | sizes.keys():
            if len(taken := self._taken.get(slab, bytearray())) != (size := sizes.get(slab, 0)):
                self._taken[slab] = taken[:size].ljust(size, b"\0")
                self._files.pop(slab, None)
        self._taken = {slab: self._taken[slab] for slab in sorted(sizes)}

    def take(self, slots: Sequence[int]) -> bool:
        """Take all of them, or none if one is taken or does not exist."""
        for count, slot in enumerate(slots):
            slab, index = split(slot)
            if (taken := self._taken.get(slab)) is None or index >= len(taken) or taken[index]:
                self.free(slots[:count])
                return False
            taken[index] = True
        return True

    def free(self, slots: Sequence[int]) -> None:
        for slab, index in map(split, slots):
            if index < len(self._taken.get(slab, b"")):
                self._taken[slab][index] = False

    def spare(self, leased: Iterable[int]) -> None:
        """Keep these slots from being filled or cut, until the next call."""
        self.in_limbo = {
            slot
            for slot in leased
            for slab, index in [split(slot)]
            if self._taken.get(slab, b"")[index : index + 1] == b"\0"
        }

    def free_slots(self) -> Iterator[int]:
        """Lowest first, which keeps a conversation's blocks together and the last slabs empty."""
        for slab, taken in list(self._taken.items()):
            index = -1
            while (index := taken.find(0, index + 1)) >= 0:
                if (slot := slab << _INDEX_BITS | index) not in self.retired and slot not in self.in_limbo:
                    yield slot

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
        sizes, surplus = {}, self.blocks - at_least
        for slab, taken in reversed(self._taken.items()):
            read = [index + 1 for own, index in map(split, self.in_limbo) if own == slab]
            size = max(taken.rfind(1) + 1, len(taken) - max(surplus, 0), *read)
            surplus -= len(taken) - size
            if size:
                sizes[slab] = size
        return sizes

    def locate(self, slot: int) -> tuple[SlabFile, int]:
        slab, index = split(slot)
        if (file := self._files.get(slab)) is None:
            path = slab_path(self._directory, slab)
            file = self._files[slab] = SlabFile(path, self._disk_io, self.block_bytes, self._read_only)
        offset = index * self.block_bytes
        if offset + self.block_bytes > file.size:
            raise FileNotFoundError(f"{file.path.name} is truncated")
        return file, offset

    def real_sizes(self) -> dict[int, int]:
        """The blocks that each file really has. A write to a deleted or replaced file would be lost unnoticed."""
        sizes = {}
        for slab in self._taken:
            try:
                status = slab_path(self._directory, slab).stat()
                sizes[slab], found = status.st_size // self.block_bytes, (status.st_ino, status.st_size)
            except FileNotFoundError:
                sizes[slab], found = 0, None
            if (file := self._files.get(slab)) and (file.inode, file.size) != found:
                self._files.pop(slab, None)
        return sizes

    def close(self) -> None:
        self._files.clear()
