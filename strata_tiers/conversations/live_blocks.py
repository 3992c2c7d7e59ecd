"""A live sequence's block tables, kept in step with the blocks that the manager has pinned for it.

They are also the `Source` of the sequence's parks. A whole private entry simply becomes a cached one, with no copy.
"""

from __future__ import annotations

from collections.abc import Mapping

from ..blocks.entry import Entry
from ..blocks.insertion import Insertion, Skip, Windows
from ..errors import StorageError
from .block_table import BlockTable
from .context import Context
from .geometry import Rows
from .index import Match


class LiveBlocks:
    """`main` has the required parts, and `side` the optional ones. Every method needs `pinned.lock`."""

    def __init__(self, context: Context) -> None:
        geometry = context.geometry
        self.main = BlockTable(geometry.chunk)
        self.side = BlockTable(geometry.side(geometry.optional)) if geometry.optional else None
        self.tables = [self.main, self.side] if self.side else [self.main]
        self.parts = {column: part for table in self.tables for column, part in table.parts.items()}
        in_layout_order = [self.parts[geometry.per_token[name]] for name in geometry.layout.per_token]
        entries_of_table = {table.addresses: table.entries for table in self.tables}
        self.pinned = context.manager.open_sequence(in_layout_order, entries_of_table, self._left_ram)
        self._reservations: dict[object, int] = {}  # For each open plan, the tokens that it needs entries for.

    def _left_ram(self, entry: Entry) -> None:
        for table in self.tables:
            if entry in table.entries:
                table.changed(table.entries.index(entry))

    def update_addresses(self) -> None:
        for table in self.tables:
            table.update_addresses(self.pinned.entries)

    def adopt(self, match: Match) -> None:
        """Begin with a match's entries."""
        self._adopt(self.main, match.chunks, match.tokens)
        if self.side:
            self._adopt(self.side, match.sides, match.tokens)
        self.keep_only_what_is_used()

    def _adopt(self, table: BlockTable, entries: list[Entry], tokens: int) -> None:
        """Sides may cover fewer than `tokens`. The rows that they lack become zeros."""
        covered = min(tokens, entries[-1].position) if entries else 0
        table.replace_from(0, entries)
        table.cached = len(entries)
        last_entry_tokens = covered % table.rows.tokens
        if last_entry_tokens:
            self._copy_on_write(table, len(entries) - 1, last_entry_tokens, zeroed=covered < tokens)
        for never_parked in self.grow({table: table.entries_for(tokens)}):
            never_parked.clear()
        for part in table.parts.values():
            part.filled = tokens // part.every

    def keep_only_what_is_used(self) -> None:
        """Give up the pins and leases of entries that are in no table."""
        used = {entry for table in self.tables for entry in table.entries}
        self.pinned.unpin([entry for entry in self.pinned.entries if entry not in used])
        leased = []
        if self.main.cached:  # A lease on the last chunk keeps those before it.
            leased.append(self.main.entries[self.main.cached - 1])
        if self.side:
            leased += self.side.entries[: self.side.cached]
        self.pinned.lease_only(leased)

    def grow(self, wanted: Mapping[BlockTable, int]) -> list[Entry]:
        """Bring tables up to these numbers of entries, and return the new entries. If that fails, nothing changes."""
        table_of_each = []
        for table, count in wanted.items():
            missing = max(0, count - len(table.entries))
            table_of_each += [table] * missing
        entries = self.pinned.allocate([table.rows.whole_size for table in table_of_each])
        for table, entry in zip(table_of_each, entries, strict=True):
            table.replace_from(len(table.entries), [entry])
        return entries

    def _shrink(self, table: BlockTable, count: int) -> None:
        self.pinned.unpin(table.entries[count:])
        table.replace_from(count, ())

    def _reserved_entries(self, table: BlockTable) -> int:
        """How many of a table's entries the open plans need."""
        tokens = max(self._reservations.values(), default=0)
        return min(len(table.entries), table.entries_for(tokens))

    def reserve(self, plan: object, tokens: int) -> None:
        """Have entries for this many tokens until `release`, so that the plan's steps need allocate none."""
        self.grow({table: table.entries_for(tokens) for table in self.tables})
        self._reservations[plan] = tokens
        self.update_addresses()

    def release(self, plan: object) -> None:
        """Give back the entries that were reserved for a plan, and have no rows."""
        del self._reservations[plan]
        for table in self.tables:
            with_rows = max([-(-part.filled // part.entry_rows) for part in table.parts.values()])
            self._shrink(table, max(with_rows, table.cached, self._reserved_entries(table)))

    def truncate(self, tokens: int) -> None:
        lost_cached = False
        for table in self.tables:
            whole_entries, rest_tokens = divmod(tokens, table.rows.tokens)
            kept = table.entries_for(tokens)
            if kept >= table.cached:  # The later entries are private, so a plan can write to them again.
                kept = max(kept, self._reserved_entries(table))
            if whole_entries < table.cached:
                lost_cached = True
                if rest_tokens:
                    self._copy_on_write(table, whole_entries, rest_tokens)
            self._shrink(table, kept)
            table.cached = min(table.cached, whole_entries)
            table.cut(tokens)
            self.pinned.streamer.cut()
        if lost_cached:
            self.keep_only_what_is_used()

    def _copy_on_write(self, table: BlockTable, index: int, tokens: int, *, zeroed: bool = False) -> None:
        """Replace a cached entry by a private copy of its first `tokens`, so that rows can be added to it."""
        rows = table.rows
        source = table.entries[index]
        (copy,) = self.pinned.allocate([rows.whole_size])
        if zeroed:
            copy.clear()
        stored = source.position - index * rows.tokens
        if not self.pinned.copy(source, rows.ranges(stored, tokens), copy, rows.ranges(rows.tokens, tokens)):
            self.pinned.unpin([copy])
            raise StorageError("rows of a live sequence that is larger than the RAM tier were lost on disk")
        table.replace(index, copy)
        table.cached = min(table.cached, index)

    # The methods of a `Source`, for a park.

    def _table(self, rows: Rows) -> BlockTable:
        if self.side and rows is self.side.rows:
            return self.side
        return self.main

    def produce(self, insertion: Insertion, rows: Rows, first: int, tokens: int, skip: Skip) -> Windows:
        """Whole private entries go as they are. The sequence still needs the others, so the cache gets copies."""
        table = self._table(rows)
        whole_entries = min(tokens // rows.tokens, len(table.entries))
        index = first
        while index * rows.tokens < tokens:
            if table.cached <= index < whole_entries:
                taking = self.pinned.window(table.entries[index:whole_entries])
            else:
                # There is no entry yet if the last tokens are too few for any part to have a row.
                source = table.entries[index] if index < len(table.entries) else None
                count = min(rows.tokens, tokens - index * rows.tokens)
                source_ranges = rows.ranges(rows.tokens, count)
                packed_ranges = rows.ranges(count, count)
                taking = self.pinned.copy_of(source, source_ranges, rows.size(count), packed_ranges)
            with taking as window:
                if not window:
                    return
                yield window
            index += len(window)

    def inserted(self, rows: Rows, index: int, entry: Entry) -> None:
        table = self._table(rows)
        table.cached = max(table.cached, index + 1)
        own = table.entries[index]
        if own is not entry:  # The cache has these bytes in another entry, so share that one.
            table.replace(index, entry)
            self.pinned.unpin([own])
            self.pinned.try_pin(entry)
