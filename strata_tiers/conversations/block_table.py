"""The entries that hold one group of a live sequence's parts: first the cached ones, then its own."""

from __future__ import annotations

from collections.abc import Container, Iterable

from ..blocks.entry import Entry
from ..transfer.address_table import AddressTable, LivePart
from .geometry import Rows


class BlockTable:
    """Every entry has the geometry of a whole one. Those from number `cached` on are private and may change."""

    def __init__(self, rows: Rows) -> None:
        self.rows = rows
        self.entries: list[Entry] = []
        self.cached = 0
        self.addresses = AddressTable(rows.blocks, rows.block_bytes)
        self.stale_from: int | None = None  # The first entry in which `addresses` is out of date.
        self.parts = {
            column: LivePart(
                column.name, column.view, self.addresses, offset, column.row_bytes,
                rows.tokens // column.part.every, column.part.every, column.part.stage, column.part.optional,
            )
            for column, offset in rows.offsets(rows.tokens)
        }  # fmt: skip

    def changed(self, index: int) -> None:
        """An entry was added, replaced or removed, or it left RAM."""
        self.stale_from = index if self.stale_from is None else min(index, self.stale_from)

    def replace(self, index: int, entry: Entry) -> None:
        self.entries[index] = entry
        self.changed(index)

    def replace_from(self, index: int, entries: Iterable[Entry]) -> None:
        self.changed(min(index, len(self.entries)))
        self.entries[index:] = entries

    def update_addresses(self, pinned: Container[Entry]) -> None:
        """Only pinned entries count as in RAM: the others' blocks can go at any time."""
        if self.stale_from is not None:
            absent, entries = [0] * self.rows.blocks, self.entries[self.stale_from :]
            addresses = [address for entry in entries for address in (entry in pinned and entry.ram) or absent]
            self.addresses.set_from(self.stale_from, addresses)
            self.stale_from = None

    @property
    def tokens(self) -> int:
        """The tokens for which every part has its rows."""
        return min(*self.reaches(), max([part.filled * part.every for part in self.parts.values()]))

    def reaches(self) -> list[int]:
        """For each part, the most tokens for which its rows are enough."""
        return [part.filled * part.every + part.every - 1 for part in self.parts.values()]

    def entries_for(self, tokens: int) -> int:
        return -(-tokens // self.rows.tokens)

    def has(self, tokens: int) -> bool:
        return tokens <= min(self.reaches())

    def cut(self, tokens: int) -> None:
        for part in self.parts.values():
            part.filled = min(part.filled, tokens // part.every)
