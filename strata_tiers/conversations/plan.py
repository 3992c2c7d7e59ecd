"""StepPlan: a live sequence's decoding step, planned once so that the engine can capture it in a CUDA graph.

This file checks what the engine asks for. transfer/planned.py explains how one graph can serve every step.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ..errors import UsageError
from ..layout import is_count
from ..transfer.link import Link
from ..transfer.planned import CardPlan, PlannedPart
from ..transfer.rows import DeviceNumbers
from ..transfer.views import Stream, stream_finder
from . import selection
from .arguments import Named, row_arrays, views_of
from .context import Context
from .live_blocks import LiveBlocks


class _Launch:
    """What `StepPlan.append` and `StepPlan.read` return. Calling it queues one kernel on the current stream."""

    def __init__(
        self,
        plan: StepPlan,
        uses: Sequence[PlannedPart],
        queue: Callable[[int], None],
        current_stream: Callable[[], Stream],
        earlier: Sequence[_Launch],
    ) -> None:
        self._plan = plan
        self._queue = queue
        self._current_stream = current_stream
        self._names = {use.part.name for use in uses}
        self._is_append = uses[0].is_append
        self._calls = 0
        # A read's table says whether the step's new rows exist yet. So a read and an append of the same part must be
        # called in the order in which they were planned.
        self._must_follow = [
            other for other in earlier if other._names & self._names and (other._is_append or self._is_append)
        ]

    def __call__(self) -> None:
        self._plan._require_open()
        for other in self._must_follow:
            if other._calls <= self._calls:  # It has not been called yet in this step.
                name = min(other._names & self._names)
                raise UsageError(f"the append and the reads of {name!r} must be called in the order of the plan")
        self._queue(self._current_stream().handle)
        self._calls += 1


class StepPlan:
    """Made by `LiveSequence.plan`. Plan a step's appends and reads, capture them, and `advance` before each replay."""

    def __init__(self, sequence: object, context: Context, blocks: LiveBlocks, max_tokens: int) -> None:
        self._context = context
        self._gate = context.manager.gate
        self._blocks = blocks
        self._pinned = blocks.pinned
        self._streamer = blocks.pinned.streamer
        self._max_tokens = max_tokens
        # A graph has the addresses of the sequence's blocks and of the planned arrays, so none may be collected.
        self._kept_alive: list[object] = [sequence]
        self._cards: list[CardPlan] = []
        self._card_of_link: dict[Link, CardPlan] = {}
        self._launches: list[_Launch] = []
        self._next_position = 0  # Where the latest step ended.
        self._is_open = True
        self._reservation = object()  # Stands for this plan in `blocks`, which must not keep the plan alive.
        blocks.reserve(self._reservation, max_tokens)

    def _require_open(self) -> None:
        if not self._pinned.is_open:
            raise UsageError("this plan's live sequence is closed")
        if not self._is_open:
            raise UsageError("this plan is closed")

    def append(self, kv: Named) -> Callable[[], None]:
        """Plan to append to these parts. Each step takes the rows that it needs from the start of each array.

        Returns the function to call inside the capture, where the sequence's own `append` would be.
        """
        return self._add(kv, None, is_append=True)

    def read(self, kv: Named, rows: Any = None) -> Callable[[], None]:
        """Plan to fill these arrays: with all rows, or with those whose numbers are in `rows` when the step runs.

        `rows` is an array on the same card, and a number that names no row gives zeros. Returns the function to call
        inside the capture.
        """
        return self._add(kv, rows, is_append=False)

    def _add(self, kv: Named, rows: Any, *, is_append: bool) -> _Launch:
        with self._gate, self._pinned.lock:
            self._require_open()
            self._streamer.end_steps()
            described = row_arrays(self._context.geometry, kv, writing=not is_append, complete=False)
            devices = {found.view.device for found in described.values()}
            if len(devices) != 1 or None in devices:
                raise UsageError("a planned append or read needs at least one array, and all on the same CUDA device")
            numbers = None if rows is None else _numbers_on(rows, *devices)
            uses = [
                PlannedPart(self._blocks.parts[column], found.view, found.shape[0], is_append, numbers)
                for column, found in described.items()
            ]
            link = self._context.arrays(views_of(described)).lanes[0].link
            for use in uses:
                self._check(use, link)

            current_stream = stream_finder(next(iter(kv.values())))
            if link not in self._card_of_link:
                card = self._streamer.new_plan(link, current_stream)
                self._card_of_link[link] = card
                self._cards.append(card)
            queue = self._card_of_link[link].add(uses)
            launch = _Launch(self, uses, queue, current_stream, earlier=self._launches)
            self._launches.append(launch)
            self._kept_alive += [*kv.values(), rows]
            return launch

    def _check(self, use: PlannedPart, link: Link) -> None:
        """A part is planned on one device only, and with at most one append."""
        name = use.part.name
        least_rows = use.numbers.length if use.numbers else 1
        if use.array_rows < least_rows:
            raise UsageError(f"kv[{name!r}] has {use.array_rows} rows, and the plan needs at least {least_rows}")
        for other_link, card in self._card_of_link.items():
            earlier = [other for other in card.uses if other.part is use.part]
            if earlier and other_link is not link:
                raise UsageError(f"the plan has {name!r} on device {other_link.index} already")
            if use.is_append and any(other.is_append for other in earlier):
                raise UsageError(f"the plan appends to {name!r} already")

    def advance(self, position: int, tokens: int = 1) -> None:
        """Prepare the step that adds `tokens` to a sequence of `position` tokens. Then replay, on the current stream.

        If the plan does not hold for that step, this raises UsageError, and a replay would move nothing.
        """
        streamer = self._streamer
        cards = self._cards
        with self._gate, self._pinned.lock:
            self._require_open()
            try:
                self._check_step(position, tokens)
                # Whether this plan ran the step before, and nothing else has used the sequence since.
                goes_on = streamer.stepping is cards and position == self._next_position
                if not goes_on or not all(card.is_on_its_stream for card in cards):
                    self._begin_steps()
                for card in cards:
                    card.compute(position, tokens)
                for card in cards:
                    card.send()
            except BaseException:
                streamer.end_steps()
                raise
            self._next_position = position + tokens

    def _check_step(self, position: int, tokens: int) -> None:
        if not is_count(position) or not is_count(tokens):
            raise UsageError(f"position and tokens must be whole numbers, not {position!r} and {tokens!r}")
        if position + tokens > self._max_tokens:
            raise UsageError(f"this plan is for up to {self._max_tokens} tokens, not for {position + tokens}")
        if not self._cards:
            raise UsageError("this plan has no append and no read")

    def _begin_steps(self) -> None:
        self._streamer.end_steps()
        # Reserve again, because a truncation into parked rows gives the reserved entries back.
        self._blocks.reserve(self._reservation, self._max_tokens)
        self._streamer.begin_steps(self._cards)

    def close(self) -> None:
        """Give back what the plan holds. Its graphs must not be replayed afterwards."""
        if self._is_open and self._pinned.is_open and not self._gate.is_forked:
            with self._gate, self._pinned.lock:
                self._streamer.end_steps()
                self._is_open = False
                self._streamer.close_plans(self._cards)
                self._blocks.release(self._reservation)
        self._kept_alive = []

    def __enter__(self) -> StepPlan:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _numbers_on(rows: Any, device: int | None) -> DeviceNumbers:
    numbers = selection.left_on_device(rows)
    if not numbers or numbers.device != device:
        raise UsageError(
            f"a planned read's rows must be a one-dimensional array of 32-bit or 64-bit integers on device {device}"
        )
    return numbers
