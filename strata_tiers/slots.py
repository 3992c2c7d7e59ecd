"""Batch slots: decides when an engine's rows are parked, so that none is lost and none is parked half made."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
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
    """A prompt on its way through the engine. `usage` is summed over all its segments."""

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
    base: Restored | Parked
    finished: Any = None  # Its tokens, once generation has ended.


class Slots:
    """The engine reports what happens to each slot, from one thread. See docs/embedding.md.

    `drain(group)` must return once the group has no step in flight, without running a new one.
    """

    def __init__(self, cache: TieredCache, slots: Iterable[Slot], drain: Callable[[int], None] | None = None) -> None:
        self._cache, self._slots, self._drain = cache, list(slots), drain or (lambda group: None)
        self._occupants: dict[int, _Occupant] = {}

    def _check(self, index: int) -> Slot:
        if not is_count(index) or index >= len(self._slots):
            raise UsageError(f"there is no slot {index!r}: they are numbered 0 to {len(self._slots) - 1}")
        return self._slots[index]

    def _running(self, index: int) -> _Occupant:
        self._check(index)
        if not (occupant := self._occupants.get(index)) or occupant.finished is not None:
            raise UsageError(f"slot {index} has no running request")
        return occupant

    def _require_free(self, index: int) -> Slot:
        slot = self._check(index)
        if (occupant := self._occupants.get(index)) and occupant.finished is None:
            raise UsageError(f"slot {index} still runs a request: finish or cancel it first")
        return slot

    def _vacate(self, index: int) -> None:
        """Make a slot safe to overwrite."""
        self._drain(self._require_free(index).group)
        self._commit([index] if index in self._occupants else [])

    def _park(self, index: int, tokens: Any, keep: bool = False) -> Parked:
        slot, occupant = self._slots[index], self._occupants[index]
        request = occupant.request
        media = [item for item in request.media if item.start < len(tokens)]
        parked = self._cache.park(
            tokens, slot.kv, slot.state, media=media, salt=request.salt, base=occupant.base, keep=keep,
            title=request.title,
        )  # fmt: skip
        occupant.base = parked if parked.tokens else occupant.base
        request.usage += parked.usage
        return parked

    def _commit(self, indices: Iterable[int]) -> None:
        for index in indices:
            try:
                self._park(index, self._occupants[index].finished)
            except UsageError as error:  # The call under way is another request's, which must go on.
                log.warning("the request that finished in slot %d is not parked: %s", index, error)
            del self._occupants[index]

    def _finished(self, group: int | None) -> list[int]:
        done = [index for index, occupant in self._occupants.items() if occupant.finished is not None]
        return [index for index in done if group in (None, self._slots[index].group)]

    def _drain_groups(self, indices: Iterable[int]) -> None:
        for group in dict.fromkeys(self._slots[index].group for index in indices):
            self._drain(group)

    def _commit_finished(self, group: int | None) -> None:
        self._drain_groups(finished := self._finished(group))
        self._commit(finished)

    def admit(self, index: int, request: Request) -> Restored:
        """Restore a new or yielded request into a slot. The engine prefills from `tokens` of the result."""
        slot, finished = self._require_free(index), self._finished(None)
        self._drain_groups([index, *finished])
        # Finished slots are parked first, because this may be the next turn of one of them.
        with self._cache._reserving(request.prompt, request.media, request.salt) if finished else nullcontext():
            self._commit(finished)
            restored = self._cache.restore(request.prompt, slot.kv, slot.state, media=request.media, salt=request.salt)
        self._occupants[index] = _Occupant(request, restored)
        request.usage += restored.usage
        request.segments += 1
        return restored

    def checkpoint(self, index: int, position: int, *, keep: bool = False) -> Parked:
        """The prefill has been run up to `position` of the prompt, and no further."""
        prompt = self._running(index).request.prompt
        if not is_count(position) or position > len(prompt):
            raise UsageError(f"a checkpoint lies within the prompt's {len(prompt)} tokens, not at {position!r}")
        self._drain(self._slots[index].group)
        return self._park(index, prompt[:position], keep)

    def finish(self, index: int, tokens: Any) -> None:
        """Generation ended well. `tokens` are those that the slot's rows and state stand for, prompt included."""
        occupant = self._running(index)
        prompt = Prompt(occupant.request.prompt)
        if (whole := Prompt(tokens)).shared_with(prompt) < prompt.length:
            raise UsageError(f"the tokens that slot {index} finished with do not begin with its prompt")
        self._cache._require_rows(self._slots[index].kv, whole.length)
        occupant.finished = np.frombuffer(whole.ids, "<u4")

    def cancel(self, index: int) -> None:
        """Free a slot whose request was cancelled or yields. Its checkpoints stay; its generation does not."""
        self._running(index)
        del self._occupants[index]

    def before_step(self, group: int) -> None:
        """Call before each step of a group: padding would spoil the state of its finished slots."""
        self._commit_finished(group)

    def move(self, source: int, target: int, copy: Callable[[], None]) -> None:
        """Move a running request, as to or from the solo path. `copy` copies its rows and state once that is safe."""
        occupant = self._running(source)
        self._vacate(target)
        self._drain(self._slots[source].group)
        copy()
        self._occupants[target] = self._occupants.pop(source)
        occupant.request.segments += 1

    def close(self) -> None:
        """Commit every finished slot. Call it before the cache is closed."""
        self._commit_finished(None)
        self._occupants.clear()

    def __enter__(self) -> Slots:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
