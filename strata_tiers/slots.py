"""Batch slots: decides when an engine's rows are parked, so that none is lost and none is parked half made.

              admit              finish               parked by the next admit, move, before_step or close
      free ---------> running ----------> finished ------------------------------------------------------> free
                         |
                         +---> free, by cancel

A finished slot is not parked at once, because a step of its group may still be in flight. It is parked before anything
could spoil it.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np

from .cache import Salt, TieredCache
from .conversations.arguments import Named
from .conversations.prompt import Prompt
from .errors import UsageError
from .identity import Media
from .layout import is_count
from .results import Parked, Restored, Usage

log = logging.getLogger("strata_tiers")


@dataclass(frozen=True)
class Slot:
    """One row of the engine's batch. Slots of a `group` step together, so one's step pads the others."""

    kv: Named
    state: Named | None = None
    _: KW_ONLY
    group: int = 0


@dataclass(eq=False)
class Request:
    """A prompt on its way through the engine. `usage` is summed over its `segments`, one for each stay in a slot."""

    prompt: Any
    _: KW_ONLY
    media: Sequence[Media] = ()
    salt: Salt = None
    title: str | None = None
    usage: Usage = field(default_factory=Usage, init=False)
    segments: int = field(default=0, init=False)


@dataclass
class _Occupant:
    request: Request
    base: Restored | Parked  # The latest result for the slot's arrays, so that a park copies only what is new.
    final_tokens: Any = None  # None while the request is running.


class Slots:
    """The engine reports what happens to each slot, from one thread. See docs/embedding.md.

    `drain(group)` must return once the group has no step in flight, without running a new one.
    """

    def __init__(self, cache: TieredCache, slots: Iterable[Slot], drain: Callable[[int], None] | None = None) -> None:
        self._cache = cache
        self._slots = list(slots)
        self._drain = drain or (lambda group: None)
        self._occupants: dict[int, _Occupant] = {}  # By the slot's index. A free slot has none.

    def admit(self, index: int, request: Request) -> Restored:
        """Restore a new or yielded request into a slot. The engine prefills from `tokens` of the result."""
        slot = self._require_not_running(index)
        finished = self._finished_slots()
        self._drain_groups([index, *finished])
        with ExitStack() as reservation:
            # Finished slots are parked first, because this may be the next turn of one of them. Those parks must not
            # evict what this request is about to restore.
            if finished:
                reservation.enter_context(self._cache._reserving(request.prompt, request.media, request.salt))
                self._park_and_free(finished)
            restored = self._cache.restore(request.prompt, slot.kv, slot.state, media=request.media, salt=request.salt)
        self._occupants[index] = _Occupant(request, restored)
        request.usage += restored.usage
        request.segments += 1
        return restored

    def checkpoint(self, index: int, position: int, *, keep: bool = False) -> Parked:
        """The prefill has been run up to `position` of the prompt, and no further."""
        prompt = self._require_running(index).request.prompt
        if not is_count(position) or position > len(prompt):
            raise UsageError(f"a checkpoint lies within the prompt's {len(prompt)} tokens, not at {position!r}")
        self._drain(self._slots[index].group)
        return self._park(index, prompt[:position], keep)

    def finish(self, index: int, tokens: Any) -> None:
        """Generation ended well. `tokens` are those that the slot's rows and state stand for, prompt included."""
        occupant = self._require_running(index)
        prompt = Prompt(occupant.request.prompt)
        whole = Prompt(tokens)
        if whole.shared_with(prompt) < prompt.length:
            raise UsageError(f"the tokens that slot {index} finished with do not begin with its prompt")
        self._cache._require_rows(self._slots[index].kv, whole.length)
        occupant.final_tokens = np.frombuffer(whole.ids, "<u4")  # A copy, so the engine may reuse its own.

    def cancel(self, index: int) -> None:
        """Free a slot whose request was cancelled or yields. Its checkpoints stay; its generation does not."""
        self._require_running(index)
        del self._occupants[index]

    def before_step(self, group: int) -> None:
        """Call before each step of a group: padding would spoil the state of its finished slots."""
        finished = self._finished_slots(group)
        self._drain_groups(finished)
        self._park_and_free(finished)

    def move(self, source: int, target: int, copy: Callable[[], None]) -> None:
        """Move a running request, as to or from the solo path. `copy` copies its rows and state once that is safe."""
        occupant = self._require_running(source)
        self._drain(self._require_not_running(target).group)
        if target in self._occupants:
            self._park_and_free([target])
        self._drain(self._slots[source].group)
        copy()
        self._occupants[target] = self._occupants.pop(source)
        occupant.request.segments += 1

    def close(self) -> None:
        """Park every finished slot. Call it before the cache is closed."""
        finished = self._finished_slots()
        self._drain_groups(finished)
        self._park_and_free(finished)
        self._occupants.clear()

    def __enter__(self) -> Slots:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _require_slot(self, index: int) -> Slot:
        if not is_count(index) or index >= len(self._slots):
            raise UsageError(f"there is no slot {index!r}: they are numbered 0 to {len(self._slots) - 1}")
        return self._slots[index]

    def _require_running(self, index: int) -> _Occupant:
        self._require_slot(index)
        occupant = self._occupants.get(index)
        if not occupant or occupant.final_tokens is not None:
            raise UsageError(f"slot {index} has no running request")
        return occupant

    def _require_not_running(self, index: int) -> Slot:
        slot = self._require_slot(index)
        occupant = self._occupants.get(index)
        if occupant and occupant.final_tokens is None:
            raise UsageError(f"slot {index} still runs a request: finish or cancel it first")
        return slot

    def _finished_slots(self, group: int | None = None) -> list[int]:
        """Of one group, or of all."""
        finished = []
        for index, occupant in self._occupants.items():
            if occupant.final_tokens is not None and group in (None, self._slots[index].group):
                finished.append(index)
        return finished

    def _drain_groups(self, indices: Iterable[int]) -> None:
        """Drain the groups of these slots, each one once."""
        for group in dict.fromkeys(self._slots[index].group for index in indices):
            self._drain(group)

    def _park(self, index: int, tokens: Any, keep: bool = False) -> Parked:
        slot = self._slots[index]
        occupant = self._occupants[index]
        request = occupant.request
        parked = self._cache.park(
            tokens,
            slot.kv,
            slot.state,
            media=[item for item in request.media if item.start < len(tokens)],
            salt=request.salt,
            base=occupant.base,
            keep=keep,
            title=request.title,
        )
        if parked.tokens:
            occupant.base = parked
        request.usage += parked.usage
        return parked

    def _park_and_free(self, finished: Iterable[int]) -> None:
        """The groups of these slots must have been drained."""
        for index in finished:
            try:
                self._park(index, self._occupants[index].final_tokens)
            except UsageError as error:  # The call under way is another request's, which must go on.
                log.warning("the request that finished in slot %d is not parked: %s", index, error)
            del self._occupants[index]
