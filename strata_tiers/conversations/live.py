"""A conversation whose KV lives in the tiers while the engine works on it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np

from .. import limits
from ..blocks.moves import Move
from ..blocks.streamer import Streamer
from ..errors import UsageError
from ..identity import Media
from ..layout import is_count
from ..results import Parked, Restored, Usage
from ..transfer.devices import Arrays
from ..transfer.rows import DeviceNumbers
from ..transfer.views import Described, View
from . import selection
from .arguments import Named, row_arrays, state_views, views_of
from .context import Chain, Context
from .gate import Gate
from .geometry import Column
from .index import Match
from .keys import STATE
from .parking import Parking
from .prompt import Prompt
from .residence import Residence
from .restoring import Resumption
from .track import Track


def _no_room(column: Column, found: Described, rows: int) -> UsageError:
    return UsageError(f"kv[{column.name!r}] has {found.shape[0]} rows, and {rows} were asked for")


class LiveSequence:
    """Made by `TieredCache.open`. It starts at the prompt's longest match, which `restored` describes."""

    restored: Restored

    def __init__(self, context: Context, prompt: Prompt, state: Mapping[int, View], gate: Gate) -> None:
        self._context, self._manager, self._geometry = context, context.manager, context.geometry
        self._gate, self._closed = gate, False
        self._main = Track(self._geometry.chunk)
        self._side = Track(self._geometry.side(self._geometry.optional)) if self._geometry.optional else None
        self._tracks = [track for track in (self._main, self._side) if track]
        self._parts = {column: part for track in self._tracks for column, part in track.parts.items()}
        self._streamer = Streamer(
            self._manager.mover,
            self._manager.copier,
            [self._parts[self._geometry.per_token[name]] for name in self._geometry.layout.per_token],
            {track.table: track.entries for track in self._tracks},
            context.config.resident_tokens,
        )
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
        with self._manager.lock:
            context.sequences[self] = self._streamer.tally

    def _resume(self, state: Mapping[int, View]) -> None:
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
            track.replace_from(0, entries)
            track.sealed = len(entries)
            if rest := covered % track.rows.tokens:
                self._residence.reopen(track, len(entries) - 1, rest, zeroed=covered < match.tokens)
            while len(track.entries) * track.rows.tokens < match.tokens:  # Optional rows that were not parked.
                track.append(self._residence.new_entry(track.rows))
                track.entries[-1].clear()
            for part in track.parts.values():
                part.filled = match.tokens // part.every
        self._keep_sealed()

    def _keep_sealed(self) -> None:
        self._residence.let_go_of_unused()
        side = self._side.entries[: self._side.sealed] if self._side else []
        with self._manager.ledger.lookup():
            self._lease.move_to([*self._main.entries[: self._main.sealed][-1:], *side])
            self._manager.ledger.run_replacements()

    def _require_open(self) -> None:
        if self._closed:
            raise UsageError("this live sequence is closed")

    def _track_of(self, column: Column) -> Track:
        return self._side if self._side and column.part.optional else self._main

    @property
    def tokens(self) -> int:
        """The tokens for which every required part has its rows."""
        return self._main.tokens

    @property
    def usage(self) -> Usage:
        """What the sequence has cost so far, with its opening and its parks."""
        return self._usage + Usage(**self._streamer.tally)

    def append(self, kv: Named) -> None:
        """Add all rows of each given array to the end of its part. Parts may come one at a time."""
        with self._gate, self._lock:
            self._require_open()
            described = row_arrays(self._geometry, kv, writing=False, complete=False)
            arrays, counts = self._context.arrays(views_of(described)), {}
            longer: dict[Track, int] = {}
            for column, found in described.items():
                if count := found.shape[0]:
                    part, track = self._parts[column], self._track_of(column)
                    if (part.filled + count) * part.every > limits.MAX_TOKENS:
                        raise UsageError(f"kv[{column.name!r}] would pass the limit of {limits.MAX_TOKENS} tokens")
                    if (entries := -(-(part.filled + count) // part.entry_rows)) > len(track.entries):
                        longer[track] = max(entries, longer.get(track, 0))
                    counts[part] = count
            if longer:
                self._residence.grow(longer)
            self._residence.update_tables()
            self._streamer.append(counts, arrays)

    def read(self, kv: Named, rows: Any = None, *, check: bool = True) -> None:
        """Fill each given array with rows of its part: all of them, a slice, or a list or array of row numbers.

        After a slice, the parts that will be read next are fetched ahead. Without `check`, a number that names no row
        gives zeros, and numbers on the device stay there, so the host does not wait.
        """
        with self._gate, self._lock:
            self._require_open()
            described = row_arrays(self._geometry, kv, writing=True, complete=False)
            arrays = self._context.arrays(views_of(described))
            self._residence.update_tables()
            if rows is None or isinstance(rows, slice):
                self._read_slice(described, selection.checked_slice(rows), arrays)
            else:
                self._read_numbered(described, rows, check, arrays)

    def _read_slice(self, described: Mapping[Column, Described], rows: slice, arrays: Arrays) -> None:
        wanted = {}
        for column, found in described.items():
            part = self._parts[column]
            if not -part.filled <= (rows.start or 0) or not -part.filled <= (rows.stop or 0) <= part.filled:
                raise UsageError(f"{rows} is outside the {part.filled} rows of {column.name!r}")
            if own := range(part.filled)[rows]:
                if found.shape[0] < len(own):
                    raise _no_room(column, found, len(own))
                wanted[part] = own
        if rows.step in (None, 1):
            self._streamer.read_ranges(wanted, arrays, rows)
        else:
            for part, own in wanted.items():  # Each part may have other numbers.
                self._streamer.read_numbers([part], np.array(own, np.int64), arrays)

    def _read_numbered(self, described: Mapping[Column, Described], rows: Any, check: bool, arrays: Arrays) -> None:
        numbers = (None if check else selection.left_on_device(rows)) or selection.on_host(rows, check=check)
        count = numbers.length if isinstance(numbers, DeviceNumbers) else len(numbers)
        highest = numbers.max() if check and count and isinstance(numbers, np.ndarray) else -1
        for column, found in described.items():
            if highest >= (filled := self._parts[column].filled):
                raise UsageError(f"row {highest} is outside the {filled} rows of {column.name!r}")
            if found.shape[0] < count:
                raise _no_room(column, found, count)
        parts = [self._parts[column] for column in described] if count else []
        if isinstance(numbers, np.ndarray):
            self._streamer.read_numbers(parts, numbers, arrays)
        elif not self._streamer.read_unseen(parts, numbers, arrays):
            self._streamer.read_numbers(parts, selection.on_host(rows, check=False), arrays)

    def truncate(self, tokens: int) -> None:
        """Forget the rows past `tokens`, such as those of rejected draft tokens. What was parked stays parked."""
        with self._gate, self._lock:
            self._require_open()
            if not is_count(tokens) or tokens > max(self._main.reaches()):
                raise UsageError(f"cannot truncate a sequence of {self.tokens} tokens to {tokens!r}")
            unsealed = False
            for track in self._tracks:
                whole, rest = divmod(tokens, track.rows.tokens)
                unsealed |= whole < track.sealed
                if rest and whole < track.sealed:
                    self._residence.reopen(track, whole, rest)
                self._residence.let_go(track.entries[whole + bool(rest) :])
                track.replace_from(whole + bool(rest), ())
                track.sealed = min(track.sealed, whole)
                track.cut(tokens)
                self._streamer.cut()
            self._known = min(self._known, tokens)
            if unsealed:
                self._keep_sealed()

    def park(
        self, tokens: Any, state: Named | None = None, *, media: Iterable[Media] | None = None, keep: bool = False
    ) -> Parked:
        """Seal and publish the rows of `tokens`, which count from the conversation's start. The sequence stays open."""
        with self._gate, self._lock:
            self._require_open()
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
                self._manager.devices.refuse_capture()
                self._closed = True
                self._release()
                with self._manager.lock:
                    self._context.account(self._context.sequences.pop(self))

    def _release(self) -> None:
        for track in self._tracks:
            track.replace_from(0, ())
            track.sealed = 0
        self._residence.leave()
        self._lease.release()

    def __enter__(self) -> LiveSequence:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
