"""A live sequence's block tables, kept in step with its pinned blocks. They are also the source of its parks."""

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
        self.tables = [table for table in (self.main, self.side) if table]
        self.parts = {column: part for table in self.tables for column, part in table.parts.items()}
        self.pinned = context.manager.open_sequence(
            [self.parts[geometry.per_token[name]] for name in geometry.layout.per_token],
            {table.addresses: table.entries for table in self.tables},
            self._left_ram,
        )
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
        for table, entries in zip(self.tables, (match.chunks, match.sides), strict=False):
            covered = min(match.tokens, entries[-1].position) if entries else 0
            table.replace_from(0, entries)
            table.cached = len(entries)
            if rest := covered % table.rows.tokens:
                self._copy_on_write(table, len(entries) - 1, rest, zeroed=covered < match.tokens)
            never_parked = self.grow({table: table.entries_for(match.tokens)})  # Only optional rows can be.
            for entry in never_parked:
                entry.clear()
            for part in table.parts.values():
                part.filled = match.tokens // part.every
        self.keep_only_what_is_used()

    def keep_only_what_is_used(self) -> None:
        used = {entry for table in self.tables for entry in table.entries}
        self.pinned.unpin([entry for entry in self.pinned.entries if entry not in used])
        sides = self.side.entries[: self.side.cached] if self.side else []
        self.pinned.lease_only([*self.main.entries[: self.main.cached][-1:], *sides])

    def grow(self, wanted: Mapping[BlockTable, int]) -> list[Entry]:
        """Bring tables to these numbers of entries, or change nothing. Returns the new ones."""
        takers = [table for table, count in wanted.items() for _ in range(count - len(table.entries))]
        entries = self.pinned.allocate([table.rows.whole_size for table in takers])
        for table, entry in zip(takers, entries, strict=True):
            table.replace_from(len(table.entries), [entry])
        return entries

    def _reserved_entries(self, table: BlockTable) -> int:
        return min(len(table.entries), table.entries_for(max(self._reservations.values(), default=0)))

    def reserve(self, plan: object, tokens: int) -> None:
        """Have entries for this many tokens until `release`, so that the plan's steps need allocate none."""
        self.grow({table: table.entries_for(tokens) for table in self.tables})
        self._reservations[plan] = tokens
        self.update_addresses()

    def release(self, plan: object) -> None:
        """Give back the entries that were reserved for a plan, and have no rows."""
        del self._reservations[plan]
        for table in self.tables:
            used = max([-(-part.filled // part.entry_rows) for part in table.parts.values()])
            kept = max(used, table.cached, self._reserved_entries(table))
            self.pinned.unpin(table.entries[kept:])
            table.replace_from(kept, ())

    def truncate(self, tokens: int) -> None:
        lost_cached = False
        for table in self.tables:
            whole, rest = divmod(tokens, table.rows.tokens)
            lost_cached |= whole < table.cached
            kept = table.entries_for(tokens)
            if kept >= table.cached:  # The later entries are private, so a plan can write to them again.
                kept = max(kept, self._reserved_entries(table))
            if rest and whole < table.cached:
                self._copy_on_write(table, whole, rest)
            self.pinned.unpin(table.entries[kept:])
            table.replace_from(kept, ())
            table.cached = min(table.cached, whole)
            table.cut(tokens)
            self.pinned.streamer.cut()
        if lost_cached:
            self.keep_only_what_is_used()

    def _copy_on_write(self, table: BlockTable, index: int, tokens: int, *, zeroed: bool = False) -> None:
        """Put a private copy of its first `tokens` in a cached entry's place, so that rows can be added."""
        rows, source = table.rows, table.entries[index]
        (copy,) = self.pinned.allocate([rows.whole_size])
        if zeroed:
            copy.clear()
        stored = source.position - index * rows.tokens
        if not self.pinned.copy(source, rows.ranges(stored, tokens), copy, rows.ranges(rows.tokens, tokens)):
            self.pinned.unpin([copy])
            raise StorageError("rows of a live sequence that is larger than the RAM tier were lost on disk")
        table.replace(index, copy)
        table.cached = min(table.cached, index)

    # As the source of a park.

    def _table(self, rows: Rows) -> BlockTable:
        return next(table for table in self.tables if table.rows is rows)

    def produce(self, insertion: Insertion, rows: Rows, first: int, tokens: int, skip: Skip) -> Windows:
        """Whole private entries go as they are. The sequence still needs the others, so the cache gets copies."""
        table, index = self._table(rows), first
        whole = min(tokens // rows.tokens, len(table.entries))
        while (count := min(rows.tokens, tokens - index * rows.tokens)) > 0:
            if table.cached <= index < whole:
                taking = self.pinned.window(table.entries[index:whole])
            else:
                source = table.entries[index] if index < len(table.entries) else None
                ranges, packed = rows.ranges(rows.tokens, count), rows.ranges(count, count)
                taking = self.pinned.copy_of(source, ranges, rows.size(count), packed)
            with taking as window:
                if not window:
                    return
                yield window
            index += len(window)

    def inserted(self, rows: Rows, index: int, entry: Entry) -> None:
        table = self._table(rows)
        own, table.cached = table.entries[index], max(table.cached, index + 1)
        if own is not entry:
            table.replace(index, entry)
            self.pinned.unpin([own])
            self.pinned.try_pin(entry)
