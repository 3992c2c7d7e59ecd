"""The entries that hold a live sequence's rows, in order. It has one table of chunks, and perhaps one of sides.

    entries:  | cached | cached | private | private |
                                ^ `cached` is 2

The cached entries are shared with stored conversations, and never change. Rows are appended to the private ones.
"""

from __future__ import annotations

from collections.abc import Container, Iterable

from ..blocks.entry import Entry
from ..transfer.address_table import AddressTable, LivePart
from .geometry import Rows


class BlockTable:
    """Every entry is laid out as a whole one, also the last, so that adding rows moves none."""

    def __init__(self, rows: Rows) -> None:
        self.rows = rows
        self.entries: list[Entry] = []
        self.cached = 0  # How many of the first entries are cached.
        self.addresses = AddressTable(rows.blocks, rows.block_bytes)
        self.stale_from: int | None = None  # The first entry for which `addresses` is out of date.
        self.parts = {
            column: LivePart(
                name=column.name,
                view=column.view,
                table=self.addresses,
                offset=offset,
                row_bytes=column.row_bytes,
                entry_rows=rows.tokens // column.part.every,
                every=column.part.every,
                stage=column.part.stage,
                optional=column.part.optional,
            )
            for column, offset in rows.offsets(rows.tokens)
        }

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
        if self.stale_from is None:
            return
        not_in_ram = [0] * self.rows.blocks
        addresses = []
        for entry in self.entries[self.stale_from :]:
            if entry in pinned and entry.ram:
                addresses += entry.ram
            else:
                addresses += not_in_ram
        self.addresses.set_from(self.stale_from, addresses)
        self.stale_from = None

    @property
    def tokens(self) -> int:
        """The tokens for which every part has its rows."""
        furthest_row_end = max([part.filled * part.every for part in self.parts.values()])
        return min(*self.reaches(), furthest_row_end)

    def reaches(self) -> list[int]:
        """For each part, the most tokens for which its rows are enough. With a row every 4 tokens, 2 do for 11."""
        return [part.filled * part.every + part.every - 1 for part in self.parts.values()]

    def entries_for(self, tokens: int) -> int:
        return -(-tokens // self.rows.tokens)

    def has(self, tokens: int) -> bool:
        return tokens <= min(self.reaches())

    def cut(self, tokens: int) -> None:
        """Forget the rows past `tokens`. The entries stay."""
        for part in self.parts.values():
            part.filled = min(part.filled, tokens // part.every)
