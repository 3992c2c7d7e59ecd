"""Restoring: match, lease, promote. If an entry fails, or the bucket adds some, match again and load what differs."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from ..blocks.disk_jobs import Outcome
from ..blocks.entry import Entry
from ..blocks.keys import CHUNK, SIDE, STATE
from ..blocks.manager import Lease
from ..blocks.moves import Move, Tally, moves_with_one_pattern
from ..blocks.promotion import Load
from ..remote.conversations.fetching import Fetch
from ..results import Reason, Restored
from ..transfer.arrival import Arrival
from ..transfer.jobs import Pattern, Piece
from ..transfer.views import Described, View
from .arguments import Named, require_rows, row_arrays, state_views, views_of
from .by_layer import arrival_for, nothing_to_wait_for, waiter_for
from .context import Chain, Context
from .geometry import Column, Rows
from .index import Match, states_along
from .prompt import Prompt

_MOST_TIMEOUTS = 2
_HEAD_WINDOWS = 2  # These keep a fast bus busy for 2 ms, which is about what a long lookup takes.


def row_moves(entries: Sequence[Entry], rows: Rows, tokens: int, first: int = 0) -> list[Move]:
    """Moves for a chain of entries, from number `first` on. Only the last can be short, or be wanted only in part."""
    step = rows.tokens
    origins = range(first * step, (first + len(entries)) * step, step)
    moves = moves_with_one_pattern(entries, rows.patterns(step, step), origins)
    if moves:
        last, _, origin = moves[-1]
        moves[-1] = Move(last, rows.patterns(last.position - origin, min(last.position, tokens) - origin), origin)
    return moves


class Resumption:
    """One restore, or the opening of one live sequence, which has no `kv` and keeps the entries in RAM instead."""

    def __init__(
        self, context: Context, prompt: Prompt, kv: Mapping[Column, Described] | None, state: Mapping[int, View],
        arrival: Arrival | None = None,
    ) -> None:  # fmt: skip
        """With an `arrival`, whole chunks go to the arrays one part after another, if they are all in pinned RAM."""
        self._context, self._manager, self._geometry = context, context.manager, context.geometry
        self._prompt, self._kv, self._state, self._arrival = prompt, kv, state, arrival
        self._started = time.perf_counter()
        self.arrays = context.arrays({**views_of(kv or {}), **state})
        self.tally: Tally = Counter()
        self._filled: list[Move] = []  # What is in the arrays already, and nothing has overwritten.

    def run(self, lease: Lease, while_pinned: Callable[[list[Move]], None] | None = None) -> Match:
        """Look up and load, nearly always once.

        It goes round again if an entry was damaged, if the disk did not answer for one, or if the bucket brought more.
        Each round loads only what the arrays do not have yet.
        """
        limit, timeouts, state_touched = self._prompt.length - 1, 0, False
        with_sides = self._kv is None or any(column.part.optional for column in self._kv)
        fault: Reason | None = None
        longest = -1
        remote = self._manager.remote
        fetch = remote and Fetch(self._context, remote, self._prompt, with_sides)
        if self._kv and self.arrays.lanes and not self._arrival:
            self._send_head(self._kv, lease)
        while True:
            match = self._manager.lookup(partial(self._context.find, self._prompt, limit, with_sides), lease)
            if fetch and longest < 0:
                fetch.begin(match.tokens)
            longest = max(longest, match.tokens)
            if self._kv is not None:
                require_rows(self._kv, match.tokens)
            moves = self._still_needed(self._moves(match))
            deferred_chunks = self._chunks_to_send_by_layer(moves, match.tokens) if self._arrival else []
            moves = moves[len(deferred_chunks) :]  # Chunks come first among the moves, and in their order.
            state_touched |= bool(match.state)
            loaded = self._manager.load(moves, Load(self.arrays, self.tally, while_pinned))
            self._filled += loaded.done
            if not loaded.failed:  # What is here is in place. The bucket may have more, or what was damaged here.
                if fetch and not timeouts and fetch.bring(match.tokens, lease, self.tally, self._arrived):
                    continue
                # These go last, because nothing can be taken back or overwritten once they are on their way.
                if self._load_deferred(deferred_chunks):
                    break
                continue
            late = [move for move, outcome in loaded.failed if outcome is Outcome.UNAVAILABLE]
            fault, timeouts = "timeout" if late else "damaged", timeouts + bool(late)
            for entry, _, origin in late:
                with_sides &= entry.kind != SIDE
                limit = min(limit, {CHUNK: origin, STATE: entry.position - 1, SIDE: limit}[entry.kind])
            limit = 0 if timeouts > _MOST_TIMEOUTS else limit
        if fetch:
            fetch.explain(match)
        if fault and match.tokens < longest:
            match.reason = fault
        if state_touched and not match.state:
            self._clear([(column, 0, column.row_bytes) for column in self._geometry.per_state.values()])
        with self._manager.transaction() as tree:
            earlier_states = states_along(match.chunks, match.tokens) if self._state else []
            tree.touch([*match.ends, *earlier_states])
        if self._state:
            self._context.forks.note(match.tokens, match.matched, self._prompt.length)
        return match

    def _send_head(self, kv: Mapping[Column, Described], lease: Lease) -> None:
        """Start the bus on the first chunks of a long prompt, while the host looks up the rest.

        The whole match nearly always begins with these chunks. If it does not, `run` loads the right ones.
        """
        rows = self._geometry.chunk
        tokens = _HEAD_WINDOWS * self._manager.window_blocks // rows.blocks * rows.tokens
        is_long = 0 < 2 * tokens < self._prompt.length
        if not is_long or min([found.shape[0] * column.part.every for column, found in kv.items()]) < tokens:
            return
        match = self._manager.lookup(partial(self._context.find_rows, self._prompt.head(tokens)), lease)
        moves = row_moves(match.chunks[: match.tokens // rows.tokens], rows, match.tokens)
        if moves and None not in [move.entry.ram for move in moves]:  # Reading the disk would make the host wait.
            self._filled += self._manager.load(moves, Load(self.arrays, self.tally)).done

    def _chunks_to_send_by_layer(self, moves: list[Move], tokens: int) -> list[Move]:
        """The whole chunks with which the moves begin, unless one must come from disk."""
        step = self._geometry.chunk.tokens
        chunks = [move for move in moves if move.entry.kind == CHUNK and move.origin + step <= tokens]
        return [] if None in [move.entry.ram for move in chunks] else chunks

    def _load_deferred(self, chunks: list[Move]) -> bool:
        """Send the chunks by layer, or as usual if that cannot be done after all. Returns whether all were loaded."""
        how = Load(self.arrays, self.tally)
        if chunks and self._arrival and self._manager.load_by_layer(chunks, how, self._arrival):
            return True
        self._arrival = None  # A later round then loads everything as usual.
        if not chunks:
            return True
        loaded = self._manager.load(chunks, how)
        self._filled += loaded.done
        return not loaded.failed

    def _still_needed(self, moves: list[Move]) -> list[Move]:
        if not self._filled:
            return moves
        # The new match's sides may be cut differently, and overwrite rows of the old ones. So none is kept.
        wanted = {move.entry: move for move in moves if move.entry.kind != SIDE}
        self._filled = [move for move in self._filled if wanted.get(move.entry) == move]
        there = {move.entry for move in self._filled}
        return [move for move in moves if move.entry not in there]

    def _arrived(self, path: Sequence[Entry], first: int, tokens: int) -> None:
        """Chunks from the bucket go on to the arrays at once, while they are in RAM and the next are on their way."""
        if self._kv is None or first == len(path):
            return
        require_rows(self._kv, tokens)
        rows, tally = self._geometry.chunk, Tally()
        moves = row_moves(path[first : -(-tokens // rows.tokens)], rows, tokens, first)
        origins = {move.origin for move in moves}
        self._filled = [move for move in self._filled if move.entry.kind != CHUNK or move.origin not in origins]
        self._filled += self._manager.load(moves, Load(self.arrays, tally, is_hit=False)).done
        self.tally["pcie_bytes"] += tally["pcie_bytes"]

    def _moves(self, match: Match) -> list[Move]:
        geometry, moves = self._geometry, row_moves(match.chunks, self._geometry.chunk, match.tokens)
        if match.sides:
            moves += row_moves(match.sides, geometry.side(match.side_columns), match.tokens)
        if self._kv is None:
            moves = [Move(entry, (), origin) for entry, _, origin in moves]
        return moves + [Move(entry, geometry.state_patterns[at : at + 1]) for at, entry in enumerate(match.state)]

    def missing(self, match: Match) -> dict[Column, int]:
        return match.missing([column for column in self._geometry.optional if self._kv is None or column in self._kv])

    def result(self, match: Match, missing: Mapping[Column, int]) -> Restored:
        if self._kv is not None:
            self._clear([(column, column.size(first), column.size(match.tokens)) for column, first in missing.items()])
        context = self._context
        if context.counts_restores:
            self._manager.count_request(self._prompt.length, match.tokens, match.reason)
            context.trace(self._prompt)
        last = match.chunks[-1] if match.chunks else None
        return Restored(
            tokens=match.tokens,
            matched=match.matched,
            reason=match.reason,
            missing={column.name: first for column, first in missing.items()},
            usage=self._manager.account(
                self.tally, tokens_restored=match.tokens, restore_s=time.perf_counter() - self._started
            ),
            _chain=Chain(self._prompt, match.tokens, context.space.digest, last, match.sides),
            _wait_for=nothing_to_wait_for(self._geometry.layout),
        )

    def _clear(self, ranges: Sequence[tuple[Column, int, int]]) -> None:
        """Zero byte ranges of the arrays, on whichever device, by scattering one block of zeros over them."""
        step = self._geometry.block_bytes
        pieces = [
            Piece(column.view, 0, min(step, end - at), at)
            for column, start, end in ranges
            for at in range(start, end, step)
        ]
        if pieces:
            self._manager.load_zeros(Pattern(pieces), self.arrays)


def restore(context: Context, prompt: Prompt, kv: Named, state: Named | None, *, by_layer: bool) -> Restored:
    arrival = None
    try:
        with context.manager.gate:
            rows = row_arrays(context.geometry, kv, writing=True, complete=True)
            views = state_views(context.geometry, state, writing=True)
            arrival = arrival_for(context.geometry, kv, rows) if by_layer else None
            resumption = Resumption(context, prompt, rows, views, arrival)
            with context.manager.lease() as lease:
                match = resumption.run(lease)
            restored = resumption.result(match, resumption.missing(match))
            if not by_layer:
                return restored
            return replace(restored, _wait_for=waiter_for(context, arrival, resumption.arrays, kv, state or {}))
    except BaseException:  # Ctrl-C too, which the gate raises last. The caller gets no result that it could wait for.
        if arrival:
            arrival.synchronize()
        raise
