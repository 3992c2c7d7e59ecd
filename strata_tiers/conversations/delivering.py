"""The second step of a restore: move a match's bytes into the caller's arrays."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from ..blocks.entry import Entry
from ..blocks.keys import CHUNK, SIDE
from ..blocks.manager import Lease
from ..blocks.moves import Move, Tally, moves_with_one_pattern
from ..blocks.promotion import Load, Loaded
from ..results import Restored
from ..transfer.arrival import Arrival
from ..transfer.jobs import Pattern, Piece
from ..transfer.views import Described, View
from .arguments import require_rows, views_of
from .by_layer import nothing_to_wait_for
from .context import Base, Context
from .geometry import Column, Rows
from .index import Match, states_along
from .prompt import Prompt

_HEAD_WINDOWS = 2  # These keep a fast PCIe bus busy for 2 ms, which is about what a long lookup takes.


def row_moves(entries: Sequence[Entry], rows: Rows, tokens: int, first: int = 0) -> list[Move]:
    """Moves for a chain of entries, from number `first` on. Only the last can be short, or be wanted only in part."""
    step = rows.tokens
    origins = range(first * step, (first + len(entries)) * step, step)
    moves = moves_with_one_pattern(entries, rows.patterns(step, step), origins)
    if moves:
        last, _, origin = moves[-1]
        stored_tokens = last.position - origin
        wanted_tokens = min(last.position, tokens) - origin
        moves[-1] = Move(last, rows.patterns(stored_tokens, wanted_tokens), origin)
    return moves


def _all_in_ram(moves: Sequence[Move]) -> bool:
    return None not in [move.entry.ram for move in moves]


class Delivery:
    """For one restore, or for the opening of one live sequence."""

    def __init__(
        self,
        context: Context,
        prompt: Prompt,
        kv: Mapping[Column, Described] | None,
        state: Mapping[int, View],
        *,
        arrival: Arrival | None = None,
        while_pinned: Callable[[list[Move]], None] | None = None,
    ) -> None:
        """A live sequence has no `kv`. Its rows are only brought into RAM, where `while_pinned` can pin them.

        With an `arrival`, whole chunks go to the arrays one part after another, if they are all in pinned RAM.
        """
        self._context = context
        self._manager = context.manager
        self._geometry = context.geometry
        self._prompt = prompt
        self._kv = kv
        self._has_state_arrays = bool(state)
        self._arrival = arrival
        self._while_pinned = while_pinned
        self._started = time.perf_counter()
        self.arrays = context.arrays({**views_of(kv or {}), **state})
        self.tally = Tally()
        self._filled: list[Move] = []  # What is in the arrays already, and nothing has overwritten.
        self._held_back: list[Move] = []  # The chunks that `load` has left for `send_by_layer`.
        self._has_written_state = False

    def send_head(self, lease: Lease) -> None:
        """Start copying a long prompt's first chunks, its head, to the card, while the host looks up the rest.

        The whole match nearly always begins with these chunks. If it does not, `load` overwrites them.
        """
        if not self._kv or not self.arrays.lanes or self._arrival:
            return
        rows = self._geometry.chunk
        tokens = _HEAD_WINDOWS * self._manager.window_blocks // rows.blocks * rows.tokens
        if not 0 < 2 * tokens < self._prompt.length:
            return
        room_tokens = min([found.shape[0] * column.part.every for column, found in self._kv.items()])
        if room_tokens < tokens:
            return
        match = self._manager.lookup(partial(self._context.find_rows, self._prompt.head(tokens)), lease)
        moves = row_moves(match.chunks[: match.tokens // rows.tokens], rows, match.tokens)
        if moves and _all_in_ram(moves):  # Reading the disk would make the host wait.
            self._filled += self._manager.load(moves, Load(self.arrays, self.tally)).done

    def load(self, match: Match) -> Loaded:
        """Load what the arrays lack of a match, except for the chunks that are to go by layer."""
        if self._kv is not None:
            require_rows(self._kv, match.tokens)
        moves = self._still_needed(self._moves(match))
        self._held_back = self._chunks_to_send_by_layer(moves, match.tokens) if self._arrival else []
        moves = moves[len(self._held_back) :]  # Chunks come first among the moves, and in their order.
        if match.state:
            self._has_written_state = True
        loaded = self._manager.load(moves, Load(self.arrays, self.tally, self._while_pinned))
        self._filled += loaded.done
        return loaded

    def send_by_layer(self) -> bool:
        """Send the chunks that `load` has held back. Returns False if one could not be loaded.

        This comes last, because once they are on their way, nothing can be taken back or overwritten.
        """
        chunks = self._held_back
        if not chunks:
            return True
        how = Load(self.arrays, self.tally)
        if self._arrival and self._manager.load_by_layer(chunks, how, self._arrival):
            return True
        self._arrival = None  # It cannot be done after all, so this round and any later one load as usual.
        loaded = self._manager.load(chunks, how)
        self._filled += loaded.done
        return not loaded.failed

    def take_chunks(self, path: Sequence[Entry], first_new: int, expected_tokens: int) -> None:
        """Fetched chunks go on to the arrays at once, while they are in RAM and the next ones are on their way."""
        if self._kv is None or first_new == len(path):
            return
        require_rows(self._kv, expected_tokens)
        rows = self._geometry.chunk
        wanted_chunks = -(-expected_tokens // rows.tokens)
        moves = row_moves(path[first_new:wanted_chunks], rows, expected_tokens, first_new)
        overwritten = {move.origin for move in moves}
        self._filled = [move for move in self._filled if move.entry.kind != CHUNK or move.origin not in overwritten]
        own_tally = Tally()  # The fetch has counted these bytes already. They are no hit in RAM as well.
        self._filled += self._manager.load(moves, Load(self.arrays, own_tally, is_hit=False)).done
        self.tally["pcie_bytes"] += own_tally["pcie_bytes"]

    def finish(self, match: Match) -> None:
        """This is the final match. Call it while the match is still leased."""
        if self._has_written_state and not match.state:  # An earlier round may have left a part of a state there.
            columns = self._geometry.per_state.values()
            self._write_zeros([piece for column in columns for piece in self._zeros(column, 0, column.row_bytes)])
        with self._manager.transaction() as tree:
            earlier_states = states_along(match.chunks, match.tokens) if self._has_state_arrays else []
            tree.touch([*match.ends, *earlier_states])
        if self._has_state_arrays:
            self._context.forks.note(match.tokens, match.matched, self._prompt.length)

    def result(self, match: Match) -> Restored:
        """Zero the optional rows that the match lacks, count the request, and report."""
        context = self._context
        if self._kv is None:
            missing = match.missing(self._geometry.optional)
        else:
            missing = match.missing([column for column in self._geometry.optional if column in self._kv])
            zeros: list[Piece] = []
            for column, first in missing.items():
                zeros += self._zeros(column, column.size(first), column.size(match.tokens))
            self._write_zeros(zeros)
        if context.counts_restores:
            self._manager.accounts.count_request(self._prompt.length, match.tokens, match.reason)
            context.trace(self._prompt)
        seconds = time.perf_counter() - self._started
        last_chunk = match.chunks[-1] if match.chunks else None
        return Restored(
            tokens=match.tokens,
            matched=match.matched,
            reason=match.reason,
            missing={column.name: first for column, first in missing.items()},
            usage=self._manager.accounts.add_usage(self.tally, tokens_restored=match.tokens, restore_s=seconds),
            _chain=Base(self._prompt, match.tokens, context.space.digest, last_chunk, match.sides),
            _wait_for=nothing_to_wait_for(self._geometry.layout),
        )

    def _moves(self, match: Match) -> list[Move]:
        """The chunks, then the sides, then the pieces of the state."""
        geometry = self._geometry
        moves = row_moves(match.chunks, geometry.chunk, match.tokens)
        if match.sides:
            moves += row_moves(match.sides, geometry.side(match.side_columns), match.tokens)
        if self._kv is None:  # A move with no patterns ends in RAM.
            moves = [Move(entry, (), origin) for entry, _, origin in moves]
        return moves + [Move(piece, [geometry.state_patterns[number]]) for number, piece in enumerate(match.state)]

    def _still_needed(self, moves: list[Move]) -> list[Move]:
        if not self._filled:
            return moves
        # The new match's sides may be cut differently, and overwrite rows of the old ones. So no side is kept.
        wanted = {move.entry: move for move in moves if move.entry.kind != SIDE}
        self._filled = [move for move in self._filled if wanted.get(move.entry) == move]
        there = {move.entry for move in self._filled}
        return [move for move in moves if move.entry not in there]

    def _chunks_to_send_by_layer(self, moves: list[Move], tokens: int) -> list[Move]:
        """The whole chunks with which the moves begin, unless one must come from disk."""
        step = self._geometry.chunk.tokens
        chunks = [move for move in moves if move.entry.kind == CHUNK and move.origin + step <= tokens]
        return chunks if _all_in_ram(chunks) else []

    def _zeros(self, column: Column, start: int, end: int) -> list[Piece]:
        """Pieces that cover a range of bytes in a part's array. Each is read from the start of one block."""
        step = self._geometry.block_bytes
        return [Piece(column.view, 0, min(step, end - at), at) for at in range(start, end, step)]

    def _write_zeros(self, pieces: Sequence[Piece]) -> None:
        """Scattering one block of zeros clears the arrays on whichever device they are."""
        if pieces:
            self._manager.load_zeros(Pattern(pieces), self.arrays)
