"""A conversation whose KV lives in the tiers while the engine works on it."""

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
from ..transfer.devices import Arrays
from ..transfer.rows import DeviceNumbers
from ..transfer.views import Described, View
from . import selection
from .arguments import Named, row_arrays, state_views, views_of
from .block_table import BlockTable
from .context import Chain, Context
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
        self._context, self._geometry, self._gate = context, context.geometry, context.manager.gate
        self._blocks = blocks = LiveBlocks(context)
        self._main, self._side, self._parts, self._pinned = blocks.main, blocks.side, blocks.parts, blocks.pinned
        self._streamer, self._lock = blocks.pinned.streamer, blocks.pinned.lock
        # The tokens that the first `_known` rows are known to stand for.
        self._prompt, self._known = prompt, 0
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
            match.sides, match.side_columns = [], ()
        self._known = match.tokens
        with self._lock:
            self._blocks.adopt(match)
        self.restored = delivery.result(match)
        self._usage = self.restored.usage

    def _begin_call(self) -> None:
        if not self._pinned.is_open:
            raise UsageError("this live sequence is closed")
        if self._streamer.stepping:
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
            arrays, counts = self._context.arrays(views_of(described)), {}
            longer: dict[BlockTable, int] = {}
            for column, found in described.items():
                if count := found.shape[0]:
                    part = self._parts[column]
                    table = self._side if self._side and part.optional else self._main
                    if (part.filled + count) * part.every > limits.MAX_TOKENS:
                        raise UsageError(f"kv[{column.name!r}] would pass the limit of {limits.MAX_TOKENS} tokens")
                    if (entries := -(-(part.filled + count) // part.entry_rows)) > len(table.entries):
                        longer[table] = max(entries, longer.get(table, 0))
                    counts[part] = count
            if longer:
                self._blocks.grow(longer)
            self._blocks.update_addresses()
            self._streamer.append(counts, arrays)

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
            self._known = min(self._known, tokens)

    def park(
        self, tokens: Any, state: Named | None = None, *, media: Iterable[Media] | None = None, keep: bool = False,
        title: str | Label | None = None,
    ) -> Parked:  # fmt: skip
        """Cache the rows of `tokens`, which count from the conversation's start. The sequence stays open."""
        with self._gate, self._lock:
            self._begin_call()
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
                main.entries[main.cached - 1] if main.cached else None, side.entries[: side.cached] if side else (),
            )  # fmt: skip
            if prompt.length >= self._known:
                self._prompt, self._known = prompt, prompt.length
            parking = Parking(self._context, prompt, views, optional, keep, title)
            parked = parking.run(self._blocks, base, self._blocks.keep_only_what_is_used)
            self._usage += parked.usage
            return parked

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
