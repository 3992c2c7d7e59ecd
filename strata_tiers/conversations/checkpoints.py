"""Where to take states, and which to give up."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterable, Sequence

from ..blocks.entry import KEPT, SPARE, Entry
from ..blocks.keys import CHUNK
from ..blocks.manager import Transaction
from ..identity import Media
from .children import near, newest
from .index import start_of, state_chain, states_along
from .prompt import TOKEN_BYTES, Prompt

_PROBE_TOKENS = 16
_PROBE_SLACK_TOKENS = 64
_LEAST_FORK_TOKENS = 64  # Fewer are read again sooner than a state is restored.
_MOST_FORKS = 64
_MOST_RIVALS = 8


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
            for other in near(chunk.parent, chunk.token_ids, chunk.media_hashes):
                if other.kind == CHUNK and other is not chunk and not other.flags & SPARE:
                    reach = prompt.agreement(start_of(other), other.token_ids, other.media_hashes)
                    if reach < other.position or any(child.kind == CHUNK for child in other.children):
                        forks.append(reach)
    return forks


def thin(tree: Transaction, path: Sequence[Entry], prompt: Prompt, latest: Entry, most: int) -> None:
    """Bring the states on a conversation's path down to `most`, sparing those that a branch stands on."""
    states, in_use = states_along(path, latest.position), tree.being_read()
    by_position: dict[int, Entry] = {}
    for state in sorted(states, key=lambda state: (state is latest, state.parked_at)):
        if older := by_position.get(state.position):  # It can never win a match again.
            tree.set_flags(state, state.flags | older.flags & KEPT)
            if older not in in_use:
                _remove(tree, older)
        by_position[state.position] = state
    if len(by_position) <= most:
        return
    positions = sorted(by_position)
    forks = _forks(path, prompt)
    spared = {max((position for position in positions if position <= fork), default=0) for fork in forks}
    if forks and most > 2:
        # Where a template drops thinking, the first state after the latest fork is the one before the tool loop that
        # is under way. The next question will fork there.
        latest_fork = max(forks)
        spared.add(min((position for position in positions if position > latest_fork), default=0))
    candidates = {
        position
        for position in positions[: -2 if most > 2 else -1]  # The next prompt often parts from the last reply.
        if position not in spared and not by_position[position].flags & KEPT and by_position[position] not in in_use
    }
    while candidates and len(positions) > most:
        position = least_missed(positions, sorted(candidates))
        candidates.remove(position)
        positions.remove(position)
        _remove(tree, by_position[position])


def unkeep(tree: Transaction, path: Sequence[Entry], after: int, end: int) -> None:
    """The first kept state stays so wherever it is, since that is the one which other conversations share."""
    kept = [state for state in states_along(path, end - 1) if state.flags & KEPT]
    for state in sorted(kept, key=lambda state: state.position)[1:]:
        if state.position > after:
            tree.set_flags(state, state.flags & ~KEPT)


def drop(tree: Transaction, state: Entry) -> bool:
    """Remove a state, unless it is being read. Returns whether it is gone."""
    if state not in tree.being_read():
        _remove(tree, state)
    return tree.get(state.key) is None


def _remove(tree: Transaction, state: Entry) -> None:
    for link in reversed(state_chain(state)):
        if link.children:
            return
        tree.remove(link)


def mark_dead_copy(tree: Transaction, branch: Entry, prompt: Prompt) -> None:
    """A client that changes one early token on each request, say a timestamp, leaves a copy that nothing will match.

    When a third such copy arrives and the first was never restored, the first becomes the next to be evicted.
    """
    assert branch.parent
    start = start_of(branch)
    rivals = [
        other for other in newest(branch.parent, 2 * _MOST_RIVALS) if other is not branch and not other.flags & SPARE
    ]
    copies = [other for other in rivals[:_MOST_RIVALS] if _is_near_copy(other, start, prompt)]
    for copy in copies[1:]:
        entries = copy.subtree()
        if all(entry.used_at <= entry.parked_at for entry in entries[1:]):
            for entry in entries:
                tree.set_flags(entry, entry.flags | SPARE)


def _is_near_copy(top: Entry, start: int, prompt: Prompt) -> bool:
    """Whether a branch shares a beginning with the prompt, and far past their difference says the same again."""
    reach = prompt.agreement(start, top.token_ids, top.media_hashes)
    if (
        not 0 < reach < top.position
        or prompt.token_ids(reach, reach + 1) == top.token_ids[(reach - start) * TOKEN_BYTES :][:TOKEN_BYTES]
    ):
        return False
    path = [top]
    for chunk in path:
        path += newest(chunk, 1)
    ids = b"".join(chunk.token_ids for chunk in path)
    length = len(ids) // TOKEN_BYTES
    if length - (reach - start) < 4 * _PROBE_TOKENS:
        return False
    for probe in ((reach - start + length) // 2, (reach - start + 3 * length) // 4):
        nearby = prompt.token_ids(max(0, start + probe - _PROBE_SLACK_TOKENS), start + probe + _PROBE_SLACK_TOKENS)
        if ids[probe * TOKEN_BYTES : (probe + _PROBE_TOKENS) * TOKEN_BYTES] not in nearby:
            return False
    return True
