"""A conversation whose KV lives in the tiers while the engine works on it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import numpy as np

from .. import limits
from ..blocks.mover import Move, Tally
from ..blocks.streamer import Streamer, ahead_blocks
from ..errors import UsageError
from ..identity import Media
from ..layout import is_count
from ..results import Parked, Restored, Usage
from ..tiers.jobs import Views
from ..tiers.vram import VramArena
from .arguments import Named, row_arrays, state_views, views_of
from .context import Chain, Context
from .geometry import Column
from .index import Match
from .keys import STATE
from .parking import Parking
from .prompt import Prompt, integer_bytes
from .residence import Residence
from .restoring import Resumption
from .track import Selection, Track


class LiveSequence:
    """Made by `TieredCache.open`. It starts at the prompt's longest match, which `restored` describes."""

    restored: Restored

    def __init__(
        self, context: Context, prompt: Prompt, state: Views, call: Callable[[], AbstractContextManager[None]]
    ):
        self._context, self._manager, self._geometry = context, context.manager, context.geometry
        self._call, self._closed = call, False
        self._tally: Tally = Counter()
        self._streamer = Streamer(self._manager.mover, self._manager.copier, self._manager.block_bytes, self._tally)
        self._main = Track(self._geometry.chunk)
        self._side = Track(self._geometry.side(self._geometry.optional)) if self._geometry.optional else None
        self._tracks = [track for track in (self._main, self._side) if track]
        self._residence = Residence(self._manager, self._streamer, self._tracks, context.residences)
        self._lock = self._residence.lock
        self._lease = self._manager.lease()
        # The tokens that the first `_known` rows are known to stand for.
        self._prompt, self._known = prompt, 0
        self._usage = Usage()
        with self._lock, ExitStack() as on_failure:
            on_failure.callback(self._release)
            self._resume(state)
            on_failure.pop_all()
        context.sequences.add(self)

    def _resume(self, state: Views) -> None:
        def hold(moves: list[Move]) -> None:
            for move in moves:
                if move.entry.kind != STATE:
                    self._residence.try_hold(move.entry)

        resumption = Resumption(self._context, self._prompt, None, state)
        match = resumption.run(self._lease, hold)
        if self._side and list(match.side_columns) != self._geometry.optional:
            match.sides, match.side_columns = [], ()
        self._known = match.tokens
        self._adopt(match)
        self.restored = resumption.result(match, resumption.missing(match))
        self._usage = self.restored.usage

    def _adopt(self, match: Match) -> None:
        for track, entries in zip(self._tracks, (match.chunks, match.sides), strict=False):
            covered = min(match.tokens, entries[-1].position) if entries else 0
            track.entries, track.sealed = list(entries), len(entries)
            if rest := covered % track.rows.tokens:
                self._residence.reopen(track, len(entries) - 1, rest, zeroed=covered < match.tokens)
            while len(track.entries) * track.rows.tokens < match.tokens:  # Optional rows that were not parked.
                track.entries.append(self._residence.new_entry(track.rows))
                track.entries[-1].clear()
            track.filled = {column: match.tokens // column.part.every for column in track.filled}
        self._keep_sealed()

    def _keep_sealed(self) -> None:
        self._residence.let_go_of_unused()
        side = self._side.entries[: self._side.sealed] if self._side else []
        with self._manager.ledger.lookup():
            self._lease.move_to([*self._main.entries[: self._main.sealed][-1:], *side])
            self._manager.ledger.run_replacements()

    @contextmanager
    def _using(self) -> Iterator[None]:
        with self._call(), self._lock:
            if self._closed:
                raise UsageError("this live sequence is closed")
            try:
                yield
            finally:
                if self._tally:
                    self._usage += self._context.account(self._tally)
                    self._tally.clear()

    def _track_of(self, column: Column) -> Track:
        return self._side if self._side and column.part.optional else self._main

    @property
    def tokens(self) -> int:
        """The tokens for which every required part has its rows."""
        return self._main.tokens

    @property
    def usage(self) -> Usage:
        """What the sequence has cost so far, with its opening and its parks."""
        return self._usage

    def append(self, kv: Named) -> None:
        """Add all rows of each given array to the end of its part. Parts may come one at a time."""
        with self._using():
            described = row_arrays(self._geometry, kv, writing=False, complete=False)
            counts = {column: found.shape[0] for column, found in described.items() if found.shape[0]}
            arrays = self._context.arrays(views_of(described))
            for column, count in counts.items():
                track = self._track_of(column)
                if (track.filled[column] + count) * column.part.every > limits.MAX_TOKENS:
                    raise UsageError(f"kv[{column.name!r}] would pass the limit of {limits.MAX_TOKENS} tokens")
                while len(track.entries) < track.entries_for(column, track.filled[column] + count):
                    track.entries.append(self._residence.new_entry(track.rows))
            for track in self._tracks:
                if own := {column: count for column, count in counts.items() if column in track.filled}:
                    self._streamer.write(track.append_moves(own), arrays)
                    for column, count in own.items():
                        track.filled[column] += count

    def read(self, kv: Named, rows: Any = None) -> None:
        """Fill each given array with rows of its part: all of them, a slice, or a list or array of row numbers.

        After a slice, the parts that follow in the layout are fetched ahead.
        """
        with self._using():
            described = row_arrays(self._geometry, kv, writing=True, complete=False)
            selections = {column: self._select(column, rows) for column in described}
            for column, selection in selections.items():
                if (room := described[column].shape[0]) < len(selection):
                    raise UsageError(f"kv[{column.name!r}] has {room} rows, and {len(selection)} were asked for")
            arena = None
            for column, selection in selections.items():
                track, arrays = self._track_of(column), self._context.arrays({column.view: described[column].view})
                arena = arrays.lanes[0].arena if arrays.lanes else None
                self._streamer.read(track.runs(column, selection), arrays, self._hot_from(track, arena))
            if arena and isinstance(selection, range):
                self._fetch_ahead(list(selections), rows, arena)

    def _select(self, column: Column, rows: Any) -> Selection:
        filled = self._track_of(column).filled[column]
        if rows is None:
            return range(filled)
        if isinstance(rows, slice):
            if (
                any(bound is not None and not is_count(bound, -filled) for bound in (rows.start, rows.stop))
                or (rows.stop or 0) > filled
            ):
                raise UsageError(f"{rows} is outside the {filled} rows of {column.name!r}")
            if rows.step is not None and not is_count(rows.step, 1):
                raise UsageError(f"{rows} must have a positive step")
            selected = range(filled)[rows]
            return selected if selected.step == 1 else np.array(selected, np.int64)
        numbers = np.frombuffer(integer_bytes(rows, "rows"), "<u4").astype(np.int64)
        if len(numbers) and numbers.max() >= filled:
            raise UsageError(f"row {numbers.max()} is outside the {filled} rows of {column.name!r}")
        return numbers

    def _hot_from(self, track: Track, arena: VramArena | None) -> int:
        """The first entry of the window that VRAM keeps."""
        if not arena:
            return len(track.entries)
        blocks_per_token = sum(each.rows.blocks / each.rows.tokens for each in self._tracks)
        tokens = (arena.blocks - ahead_blocks(arena) - 2) / blocks_per_token
        if (resident := self._context.config.resident_tokens) is not None:
            tokens = min(tokens, resident)
        return len(track.entries) - int(tokens / track.rows.tokens + 1e-9)

    def _fetch_ahead(self, just_read: list[Column], rows: slice | None, arena: VramArena) -> None:
        order = [self._geometry.per_token[name] for name in self._geometry.layout.per_token]
        order = [column for column in order if not column.part.optional]
        if not arena.caching or just_read[-1] not in order:
            return
        after = order.index(just_read[-1]) + 1
        stage, main = just_read[-1].part.stage, self._main
        following = [column for column in order[after:] + order[:after] if column.part.stage == stage][: len(just_read)]
        wanted = [main.runs(column, range(main.filled[column])[rows or slice(None)]) for column in following]
        self._streamer.fetch_ahead(wanted, arena, self._hot_from(main, arena))

    def truncate(self, tokens: int) -> None:
        """Forget the rows past `tokens`, such as those of rejected draft tokens. What was parked stays parked."""
        with self._using():
            longest = max(
                rows * column.part.every + column.part.every - 1 for column, rows in self._main.filled.items()
            )
            if not is_count(tokens) or tokens > longest:
                raise UsageError(f"cannot truncate a sequence of {self.tokens} tokens to {tokens!r}")
            self._streamer.settle()
            unsealed = False
            for track in self._tracks:
                whole, rest = divmod(tokens, track.rows.tokens)
                unsealed |= whole < track.sealed
                if rest and whole < track.sealed:
                    self._residence.reopen(track, whole, rest)
                if rest and whole < len(track.entries):
                    self._streamer.forget(track.entries[whole], list(self._manager.vram.arenas.values()))
                self._residence.let_go(track.entries[whole + bool(rest) :])
                del track.entries[whole + bool(rest) :]
                track.sealed = min(track.sealed, whole)
                track.cut(tokens)
            self._known = min(self._known, tokens)
            if unsealed:
                self._keep_sealed()

    def park(
        self, tokens: Any, state: Named | None = None, *, media: Iterable[Media] | None = None, keep: bool = False
    ) -> Parked:
        """Seal and publish the rows of `tokens`, which count from the conversation's start. The sequence stays open."""
        with self._using():
            prompt = Prompt(tokens, media, self._prompt.salt)
            views = state_views(self._geometry, state, writing=False)
            if not self._main.has(prompt.length):
                raise UsageError(f"cannot park {prompt.length} tokens: the sequence has rows for {self.tokens}")
            if (shared := prompt.shared_with(self._prompt)) < min(self._known, prompt.length):
                raise UsageError(f"token or media {shared} is not what its row was computed from: truncate first")
            self._streamer.settle()
            main, side = self._main, self._side
            optional = self._geometry.optional if side and side.has(prompt.length) else []
            base = Chain(
                self._prompt, self._known, self._context.space.digest,
                main.entries[main.sealed - 1] if main.sealed else None, side.entries[: side.sealed] if side else (),
            )  # fmt: skip
            if prompt.length >= self._known:
                self._prompt, self._known = prompt, prompt.length
            parked = Parking(self._context, prompt, views, optional, keep).run(self._residence, base, self._keep_sealed)
            self._usage += parked.usage
            return parked

    def close(self) -> None:
        """Give back the sequence's blocks. Rows that were not parked are gone."""
        if self._manager.is_forked:
            return
        with self._lock:
            if not self._closed:
                self._closed = True
                self._release()
                self._context.sequences.discard(self)

    def _release(self) -> None:
        for track in self._tracks:
            track.entries, track.sealed = [], 0
        self._residence.leave()
        self._lease.release()

    def __enter__(self) -> LiveSequence:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
