"""Where to take states, and which to give up."""

from __future__ import annotations

import math
import threading
from collections.abc import Container, Iterable, Sequence

from ..blocks.entry import KEPT, SPARE, Entry
from ..blocks.forest import Forest
from ..identity import Media
from .index import start_of, state_chain, states_along
from .keys import CHUNK
from .prompt import TOKEN_BYTES, Prompt

_PROBE_TOKENS = 16
_PROBE_SLACK_TOKENS = 64
_LEAST_FORK_TOKENS = 64  # Fewer are read again sooner than a state is restored.
_MOST_FORKS = 64


class Forks:
    """Where prompts that are being read agree with a stored one for longer than it has a state.

    Two conversations share that prefix, such as a system prompt, so a third will want a state at its end. An engine
    names a prefill only by its position, so the latest restore to each position speaks for it.
    """

    def __init__(self) -> None:
        self._ahead: dict[int, tuple[int, int]] = {}  # By position: the fork, and its prompt's length.
        self._lock = threading.Lock()

    def note(self, restored: int, matched: int, length: int) -> None:
        with self._lock:
            self._ahead.pop(restored, None)
            if matched - restored >= _LEAST_FORK_TOKENS:
                self._remember(restored, (matched, length))

    def ahead_of(self, position: int, end: int) -> list[int]:
        fork, length = self._ahead.get(position, (0, 0))
        return [fork] if position < fork < end <= length else []

    def advance(self, position: int, stop: int) -> None:
        with self._lock:
            if stop < (ahead := self._ahead.get(position, (0, 0)))[0]:
                self._remember(stop, ahead)

    def _remember(self, position: int, ahead: tuple[int, int]) -> None:
        self._ahead[position] = ahead
        if len(self._ahead) > _MOST_FORKS:
            del self._ahead[next(iter(self._ahead))]


def next_checkpoint(position: int, end: int, every: int, boundaries: Iterable[int], media: Sequence[Media]) -> int:
    periodic = [(position // every + 1) * every] if every else []
    stop = min(stop for stop in (*boundaries, *periodic, end) if stop > position or stop == end)
    return next((item.start + item.length for item in media if item.start < stop < item.start + item.length), stop)


def least_missed(positions: Sequence[int], candidates: Iterable[int]) -> int:
    """The checkpoint whose loss opens the smallest gap for its age, so that older ones lie further apart.

    By the age itself and not its root, a handful of states would all crowd at the end.
    """

    def gap_for_age(position: int) -> float:
        index = positions.index(position)
        before = positions[index - 1] if index else 0
        return (positions[index + 1] - before) / math.sqrt(positions[-1] - position)

    return min(candidates, key=gap_for_age)


def _forks(path: Sequence[Entry], prompt: Prompt) -> list[int]:
    """The positions at which other branches leave this conversation."""
    forks = []
    for chunk in path:
        if chunk.parent and len(chunk.parent.children) > 1:
            for other in chunk.parent.children:
                if other.kind == CHUNK and other is not chunk and not other.flags & SPARE:
                    reach = prompt.agreement(start_of(other), other.label, other.note)
                    if reach < other.position or any(child.kind == CHUNK for child in other.children):
                        forks.append(reach)
    return forks


def thin(
    forest: Forest, path: Sequence[Entry], prompt: Prompt, newest: Entry, most: int, in_use: Container[Entry]
) -> None:
    """Bring the states on a conversation's path down to `most`, sparing those that a branch stands on."""
    states = states_along(path, newest.position)
    by_position: dict[int, Entry] = {}
    for state in sorted(states, key=lambda state: (state is newest, state.parked_at)):
        if older := by_position.get(state.position):  # It can never win a match again.
            forest.set_flags(state, state.flags | older.flags & KEPT)
            if older not in in_use:
                _remove(forest, older)
        by_position[state.position] = state
    if len(by_position) <= most:
        return
    positions = sorted(by_position)
    stood_on = {
        max((position for position in positions if position <= fork), default=0) for fork in _forks(path, prompt)
    }
    candidates = {
        position
        for position in positions[: -2 if most > 2 else -1]  # The next prompt often parts from the last reply.
        if position not in stood_on and not by_position[position].flags & KEPT and by_position[position] not in in_use
    }
    while candidates and len(positions) > most:
        position = least_missed(positions, sorted(candidates))
        candidates.remove(position)
        positions.remove(position)
        _remove(forest, by_position[position])


def _remove(forest: Forest, state: Entry) -> None:
    for link in reversed(state_chain(state)):
        if link.children:
            return
        forest.remove(link)


def mark_dead_copy(forest: Forest, branch: Entry, prompt: Prompt) -> None:
    """A client that changes one early token on each request, say a timestamp, leaves a copy that nothing will match.

    When a third such copy arrives and the first was never restored, the first becomes the next to be evicted.
    """
    assert branch.parent
    start = start_of(branch)
    rivals = [other for other in branch.parent.children if other.kind == CHUNK and other is not branch]
    rivals = sorted((other for other in rivals if not other.flags & SPARE), key=lambda other: -other.parked_at)
    copies = [other for other in rivals[:8] if _is_near_copy(other, start, prompt)]
    for copy in copies[1:]:
        entries = copy.subtree()
        if all(entry.used_at <= entry.parked_at for entry in entries[1:]):
            for entry in entries:
                forest.set_flags(entry, entry.flags | SPARE)


def _is_near_copy(top: Entry, start: int, prompt: Prompt) -> bool:
    """Whether a branch shares a beginning with the prompt, and far past their difference says the same again."""
    reach = prompt.agreement(start, top.label, top.note)
    if (
        not 0 < reach < top.position
        or prompt.label(reach, reach + 1) == top.label[(reach - start) * TOKEN_BYTES :][:TOKEN_BYTES]
    ):
        return False
    ids = b"".join(entry.label for entry in top.subtree())
    length = len(ids) // TOKEN_BYTES
    if length - (reach - start) < 4 * _PROBE_TOKENS:
        return False
    for probe in ((reach - start + length) // 2, (reach - start + 3 * length) // 4):
        nearby = prompt.label(max(0, start + probe - _PROBE_SLACK_TOKENS), start + probe + _PROBE_SLACK_TOKENS)
        if ids[probe * TOKEN_BYTES : (probe + _PROBE_TOKENS) * TOKEN_BYTES] not in nearby:
            return False
    return True
