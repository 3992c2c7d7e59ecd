"""LiveSequence: a conversation whose KV lives in the tiers while the engine works on it.

The engine has no arrays for the whole conversation. It appends each step's new rows, and reads what a layer needs.
This file checks those calls. live_blocks.py keeps the entries that hold the rows, and blocks/streamer.py moves them.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np

from ..blocks.descriptions import Label
from ..blocks.interrupts import deferred
from ..blocks.keys import STATE
from ..blocks.moves import Move
from ..config import limits
from ..errors import UsageError
from ..identity import Media
from ..layout import is_count
from ..results import Parked, Restored, Usage
from ..transfer.address_table import LivePart
from ..transfer.devices import Arrays
from ..transfer.views import Described, View
from . import selection
from .arguments import Named, row_arrays, state_views, views_of
from .block_table import BlockTable
from .context import Base, Context
from .delivering import Delivery
from .geometry import Column
from .live_blocks import LiveBlocks
from .parking import Parking
from .plan import StepPlan
from .prompt import Prompt
from .resolving import Resolver
from .restoring import resume


def _no_room(column: Column, found: Described, rows: int) -> UsageError:
    return UsageError(f"kv[{column.name!r}] has {found.shape[0]} rows, and {rows} were asked for")


class LiveSequence:
    """Made by `TieredCache.open`. It starts at the prompt's longest match, which `restored` describes."""

    restored: Restored

    def __init__(self, context: Context, prompt: Prompt, state: Mapping[int, View]) -> None:
        self._context = context
        self._geometry = context.geometry
        self._gate = context.manager.gate
        self._blocks = LiveBlocks(context)
        self._main = self._blocks.main
        self._side = self._blocks.side
        self._parts = self._blocks.parts
        self._pinned = self._blocks.pinned
        self._streamer = self._pinned.streamer
        self._lock = self._pinned.lock
        # An append does not say which tokens its rows are of. Only an opening or a park does. So the sequence knows
        # this much: its first `_known_tokens` are those of `_prompt`.
        self._prompt = prompt
        self._known_tokens = 0
        with ExitStack() as on_failure:
            on_failure.callback(self._pinned.close)
            self._resume(state)
            on_failure.pop_all()
        # Ctrl-C can take a sequence from its caller before there is a `with` to close it.
        self._if_abandoned = weakref.finalize(self, self._gate.abandoned.append, self._pinned)

    def _resume(self, state: Mapping[int, View]) -> None:
        """Finding and loading the match may wait for the disk or the network, so the sequence's lock is not held.

        Meanwhile another sequence can take room from this one, as it can between two calls.
        """

        def pin(moves: list[Move]) -> None:
            for move in moves:
                if move.entry.kind != STATE:
                    self._pinned.try_pin(move.entry)

        delivery = Delivery(self._context, self._prompt, None, state, while_pinned=pin)
        match = resume(Resolver(self._context, self._prompt, self._pinned.lease), delivery)
        if self._side and list(match.side_columns) != self._geometry.optional:
            # Sides that lack a part are laid out otherwise than the sequence's own, so they cannot be used in place.
            match.sides = []
            match.side_columns = ()
        self._known_tokens = match.tokens
        with self._lock:
            self._blocks.adopt(match)
        self.restored = delivery.result(match)
        self._usage = self.restored.usage

    def _begin_call(self) -> None:
        if not self._pinned.is_open:
            raise UsageError("this live sequence is closed")
        if self._streamer.stepping:  # A plan has been running, and any other call interrupts it.
            self._streamer.end_steps()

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
            self._begin_call()
            described = row_arrays(self._geometry, kv, writing=False, complete=False)
            arrays = self._context.arrays(views_of(described))
            new_rows = {}
            must_grow_to: dict[BlockTable, int] = {}
            for column, found in described.items():
                count = found.shape[0]
                if not count:
                    continue
                part = self._parts[column]
                total_rows = part.filled + count
                if total_rows * part.every > limits.MAX_TOKENS:
                    raise UsageError(f"kv[{column.name!r}] would pass the limit of {limits.MAX_TOKENS} tokens")
                new_rows[part] = count
                table = self._side if self._side and part.optional else self._main
                entries = -(-total_rows // part.entry_rows)
                if entries > len(table.entries):
                    must_grow_to[table] = max(entries, must_grow_to.get(table, 0))
            if must_grow_to:
                self._blocks.grow(must_grow_to)
            self._blocks.update_addresses()
            self._streamer.append(new_rows, arrays)

    def read(self, kv: Named, rows: Any = None, *, check: bool = True) -> None:
        """Fill each given array with rows of its part: all of them, a slice, or a list or array of row numbers.

        After a slice, the parts that will be read next are fetched ahead. Without `check`, a number that names no row
        gives zeros, and numbers on the device stay there, so the host does not wait.
        """
        with self._gate, self._lock:
            self._begin_call()
            described = row_arrays(self._geometry, kv, writing=True, complete=False)
            arrays = self._context.arrays(views_of(described))
            self._blocks.update_addresses()
            if rows is None or isinstance(rows, slice):
                self._read_slice(described, selection.checked_slice(rows), arrays)
            else:
                self._read_numbered(described, rows, check, arrays)

    def _read_slice(self, described: Mapping[Column, Described], rows: slice, arrays: Arrays) -> None:
        start = rows.start or 0
        stop = rows.stop or 0
        wanted = {}
        for column, found in described.items():
            part = self._parts[column]
            if start < -part.filled or not -part.filled <= stop <= part.filled:
                raise UsageError(f"{rows} is outside the {part.filled} rows of {column.name!r}")
            numbers = range(part.filled)[rows]
            if numbers:
                if found.shape[0] < len(numbers):
                    raise _no_room(column, found, len(numbers))
                wanted[part] = numbers
        if rows.step in (None, 1):
            self._streamer.read_ranges(wanted, arrays, rows)
        else:
            for part, numbers in wanted.items():  # Parts can differ in length, so each has numbers of its own.
                self._streamer.read_numbers([part], np.array(numbers, np.int64), arrays)

    def _read_numbered(self, described: Mapping[Column, Described], rows: Any, check: bool, arrays: Arrays) -> None:
        on_device = None if check else selection.left_on_device(rows)
        if on_device:
            parts = self._parts_to_read(described, on_device.length)
            if not self._streamer.read_unseen(parts, on_device, arrays):  # The host has to see the numbers after all.
                self._streamer.read_numbers(parts, selection.on_host(rows, check=False), arrays)
        else:
            numbers = selection.on_host(rows, check=check)
            count = len(numbers)
            highest = numbers.max() if check and count else None
            self._streamer.read_numbers(self._parts_to_read(described, count, highest), numbers, arrays)

    def _parts_to_read(
        self, described: Mapping[Column, Described], count: int, highest: int | None = None
    ) -> list[LivePart]:
        """Check that each array has room for `count` rows, and that each part has a row with the `highest` number."""
        for column, found in described.items():
            filled = self._parts[column].filled
            if highest is not None and highest >= filled:
                raise UsageError(f"row {highest} is outside the {filled} rows of {column.name!r}")
            if found.shape[0] < count:
                raise _no_room(column, found, count)
        if not count:
            return []
        return [self._parts[column] for column in described]

    def plan(self, max_tokens: int) -> StepPlan:
        """Begin to plan the appends and reads of a decoding step, for a CUDA graph.

        RAM is set aside at once for a sequence of `max_tokens`, so that no step has to find any.
        """
        with self._gate, self._lock:
            self._begin_call()
            if not is_count(max_tokens) or not self.tokens <= max_tokens <= limits.MAX_TOKENS:
                raise UsageError(f"max_tokens must be from {self.tokens} to {limits.MAX_TOKENS}, not {max_tokens!r}")
            return StepPlan(self, self._context, self._blocks, int(max_tokens))

    def truncate(self, tokens: int) -> None:
        """Forget the rows past `tokens`, such as those of rejected draft tokens. What was parked stays parked."""
        with self._gate, self._lock:
            self._begin_call()
            if not is_count(tokens) or tokens > max(self._main.reaches()):
                raise UsageError(f"cannot truncate a sequence of {self.tokens} tokens to {tokens!r}")
            self._blocks.truncate(tokens)
            self._known_tokens = min(self._known_tokens, tokens)

    def park(
        self,
        tokens: Any,
        state: Named | None = None,
        *,
        media: Iterable[Media] | None = None,
        keep: bool = False,
        title: str | Label | None = None,
    ) -> Parked:
        """Cache the rows of `tokens`, which count from the conversation's start. The sequence stays open."""
        with self._gate, self._lock:
            self._begin_call()
            prompt = Prompt(tokens, media, self._prompt.salt)
            views = state_views(self._geometry, state, writing=False)
            if not self._main.has(prompt.length):
                raise UsageError(f"cannot park {prompt.length} tokens: the sequence has rows for {self.tokens}")
            shared = prompt.shared_with(self._prompt)
            if shared < min(self._known_tokens, prompt.length):
                raise UsageError(f"token or media {shared} is not what its row was computed from: truncate first")
            self._streamer.settle()
            has_optional_rows = self._side and self._side.has(prompt.length)
            optional = self._geometry.optional if has_optional_rows else []
            base = self._base()
            if prompt.length >= self._known_tokens:
                self._prompt = prompt
                self._known_tokens = prompt.length
            parking = Parking(self._context, prompt, views, optional, keep, title)
            parked = parking.run(self._blocks, base, while_leased=self._blocks.keep_only_what_is_used)
            self._usage += parked.usage
            return parked

    def _base(self) -> Base:
        """The sequence's entries that are cached already, and so need not be parked again."""
        main = self._main
        last_chunk = main.entries[main.cached - 1] if main.cached else None
        sides = self._side.entries[: self._side.cached] if self._side else []
        return Base(self._prompt, self._known_tokens, self._context.space.digest, last_chunk, sides)

    def close(self) -> None:
        """Give back the sequence's blocks. Rows that were not parked are gone."""
        if self._pinned.is_open and not self._gate.is_forked:
            self._gate.refuse_capture()
            with deferred:
                self._if_abandoned.detach()
                self._pinned.close()

    def __enter__(self) -> LiveSequence:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
