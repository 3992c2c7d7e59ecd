"""Where to take states, and which to give up.

A model with a state can resume only at a position where its state was stored, which is called a *checkpoint*. States
are large, so a conversation keeps only a few. `next_checkpoint` and `Forks` say where a prefill should stop to take
one. `thin` then chooses which of the states on the conversation's path to remove, so that those left lie close together
near its end and further apart towards its start.

The file ends with `mark_dead_copy`, which gives up rows that no prompt will match again.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from ..blocks.entry import KEPT, SPARE, Entry
from ..blocks.keys import CHUNK
from ..blocks.manager import Transaction
from ..identity import Media
from .children import has_next_chunk, near, newest
from .index import start_of, state_chain, states_along
from .prompt import TOKEN_BYTES, Prompt

_LEAST_FORK_TOKENS = 64  # Fewer are read again sooner than a state is restored.
_MOST_FORKS = 64

# To tell a near copy of the prompt, runs of this many of its tokens are looked for near the same place in the prompt.
_PROBE_TOKENS = 16
_PROBE_SLACK_TOKENS = 64
_LEAST_COPY_TOKENS = 4 * _PROBE_TOKENS
_MOST_RIVALS = 8  # How many of a new branch's siblings are examined.


class _ForkAhead(NamedTuple):
    position: int
    prompt_length: int


class Forks:
    """Remembers where a prompt that is being prefilled parts from a stored one, so that a state is taken there.

    Say a prompt shares a system prompt of 3,000 tokens with a stored conversation, whose only state is at 5,000. The
    restore gives nothing. But two conversations now fork at 3,000, so a third will probably want a state there.

    An engine names a prefill only by the position that it has reached. So forks are filed under that position, and
    the latest restore to a position speaks for it.
    """

    def __init__(self) -> None:
        self._ahead: dict[int, _ForkAhead] = {}  # By the prefill's position, the oldest first.
        self._lock = threading.Lock()

    def note(self, restored: int, matched: int, length: int) -> None:
        """A prompt of `length` tokens agreed with a stored one for `matched`, of which `restored` could be restored."""
        with self._lock:
            self._ahead.pop(restored, None)
            if matched - restored >= _LEAST_FORK_TOKENS:
                self._remember(restored, _ForkAhead(matched, length))

    def ahead_of(self, position: int, end: int) -> list[int]:
        """The fork that a prefill from `position` to `end` would pass, if there is one."""
        fork = self._ahead.get(position)
        if fork and position < fork.position < end <= fork.prompt_length:
            return [fork.position]
        return []

    def advance(self, position: int, stop: int) -> None:
        """The prefill goes from `position` to `stop`. If its fork is still ahead, file that under `stop` too."""
        with self._lock:
            fork = self._ahead.get(position)
            if fork and stop < fork.position:
                self._remember(stop, fork)

    def _remember(self, position: int, fork: _ForkAhead) -> None:
        self._ahead[position] = fork
        if len(self._ahead) > _MOST_FORKS:
            oldest = next(iter(self._ahead))
            del self._ahead[oldest]


def next_checkpoint(position: int, end: int, every: int, boundaries: Iterable[int], media: Sequence[Media]) -> int:
    """The first boundary or multiple of `every` past `position`, or `end`. A stop inside an image moves to its end."""
    stops = [boundary for boundary in boundaries if boundary > position]
    if every:
        stops.append((position // every + 1) * every)
    stop = min([*stops, end])
    for image in media:
        if image.start < stop < image.start + image.length:
            return image.start + image.length
    return stop


def least_missed(positions: Sequence[int], candidates: Iterable[int]) -> int:
    """The candidate whose loss opens the smallest gap for its age. `positions` are those of all states, in order.

    Its age is its distance from the last state. With states at 100, 200, 300 and 400, the loss of any of the first
    three opens a gap of 200. The one at 100 is the oldest, so it goes.

    The gap is divided by the square root of the age. By the age itself, a handful of states would all crowd at the end.
    """

    def gap_for_age(position: int) -> float:
        index = positions.index(position)
        before = positions[index - 1] if index else 0
        gap = positions[index + 1] - before
        age = positions[-1] - position
        return gap / math.sqrt(age)

    return min(candidates, key=gap_for_age)


def thin(tree: Transaction, path: Sequence[Entry], prompt: Prompt, latest: Entry, most: int) -> None:
    """Bring the states on a conversation's path down to `most`. `latest` is the state that was just parked.

    More stay if they are kept, are being read, or are needed where another branch leaves the path.
    """
    states = states_along(path, latest.position)
    being_read = tree.being_read()
    state_at = _one_for_each_position(tree, states, latest, being_read)
    if len(state_at) <= most:
        return
    positions = sorted(state_at)
    spared = _spared_positions(positions, _fork_positions(path, prompt), most)
    candidates = []
    for position in positions:
        state = state_at[position]
        if position not in spared and not state.flags & KEPT and state not in being_read:
            candidates.append(position)
    while candidates and len(positions) > most:
        position = least_missed(positions, candidates)
        candidates.remove(position)
        positions.remove(position)
        _remove(tree, state_at[position])


def _one_for_each_position(
    tree: Transaction, states: Sequence[Entry], latest: Entry, being_read: Container[Entry]
) -> dict[int, Entry]:
    """Of two states at one position, the older can never win a match again. It goes, and passes on being kept."""
    state_at: dict[int, Entry] = {}
    for state in sorted(states, key=lambda state: (state is latest, state.parked_at)):
        older = state_at.get(state.position)
        if older:
            tree.set_flags(state, state.flags | (older.flags & KEPT))
            if older not in being_read:
                _remove(tree, older)
        state_at[state.position] = state
    return state_at


def _fork_positions(path: Sequence[Entry], prompt: Prompt) -> list[int]:
    """The positions at which other branches leave this conversation."""
    forks = []
    for chunk in path:
        if not chunk.parent or len(chunk.parent.children) <= 1:
            continue
        for other in near(chunk.parent, chunk.token_ids, chunk.media_hashes):
            if other.kind != CHUNK or other is chunk or other.flags & SPARE:
                continue
            reach = prompt.agreement(start_of(other), other.token_ids, other.media_hashes)
            if reach < other.position or has_next_chunk(other):  # Otherwise it is only an earlier end of this one.
                forks.append(reach)
    return forks


def _spared_positions(positions: Sequence[int], forks: Sequence[int], most: int) -> set[int]:
    spared = {positions[-1]}
    for fork in forks:  # The other branch resumes from the last state that it shares.
        spared.add(max((position for position in positions if position <= fork), default=0))
    if most > 2:
        spared.add(positions[-2])  # The next prompt often parts from the last reply, and so needs the state before it.
        if forks:
            # Where a template drops thinking, the first state after the latest fork is the one before the tool loop
            # that is under way. The next question will fork there.
            latest_fork = max(forks)
            spared.add(min((position for position in positions if position > latest_fork), default=0))
    return spared


def unkeep(tree: Transaction, path: Sequence[Entry], after: int, end: int) -> None:
    """Leave to thinning the kept states that lie between the positions `after` and `end`.

    The path's first kept state stays kept wherever it is, since that is the one which other conversations share.
    """
    kept = [state for state in states_along(path, end - 1) if state.flags & KEPT]
    kept.sort(key=lambda state: state.position)
    for state in kept[1:]:
        if state.position > after:
            unkeep_one(tree, state)


def unkeep_one(tree: Transaction, state: Entry) -> None:
    tree.set_flags(state, state.flags & ~KEPT)


def drop(tree: Transaction, state: Entry) -> bool:
    """Remove a state, unless it is being read. Returns whether it is gone."""
    if state not in tree.being_read():
        _remove(tree, state)
    return tree.get(state.key) is None


def _remove(tree: Transaction, state: Entry) -> None:
    for piece in reversed(state_chain(state)):
        if piece.children:  # Another state begins with the same pieces.
            return
        tree.remove(piece)


def mark_dead_copy(tree: Transaction, branch: Entry, prompt: Prompt) -> None:
    """A client that changes one early token on each request, say a timestamp, leaves a copy that nothing will match.

    When a third such copy arrives and the first was never restored, the first becomes the next to be evicted.
    `branch` is the chunk in which the prompt that was just parked leaves the others.
    """
    assert branch.parent
    start = start_of(branch)
    siblings = newest(branch.parent, 2 * _MOST_RIVALS)  # Twice as many, since some are marked already.
    rivals = [other for other in siblings if other is not branch and not other.flags & SPARE]
    copies = [other for other in rivals[:_MOST_RIVALS] if _is_near_copy(other, start, prompt)]
    for older_copy in copies[1:]:
        entries = older_copy.subtree()
        # Its first chunk does not count: each later request restores the tokens before the one that changes.
        was_restored = any(entry.used_at > entry.parked_at for entry in entries[1:])
        if not was_restored:
            for entry in entries:
                tree.set_flags(entry, entry.flags | SPARE)


def _is_near_copy(top: Entry, start: int, prompt: Prompt) -> bool:
    """Whether a branch shares a beginning with the prompt, and far past their difference says the same again.

    `top` is the branch's first chunk, which begins at the position `start`.
    """
    reach = prompt.agreement(start, top.token_ids, top.media_hashes)
    if not 0 < reach < top.position:
        return False
    shared = reach - start  # Like `length` and `probe` below, it counts tokens from the start of `top`.
    their_token = top.token_ids[shared * TOKEN_BYTES : (shared + 1) * TOKEN_BYTES]
    if prompt.token_ids(reach, reach + 1) == their_token:  # It is an image that differs.
        return False

    chunks = [top]
    for chunk in chunks:  # The list grows as it is read.
        chunks += newest(chunk, 1)
    their_ids = b"".join(chunk.token_ids for chunk in chunks)
    length = len(their_ids) // TOKEN_BYTES
    if length - shared < _LEAST_COPY_TOKENS:
        return False

    halfway = (shared + length) // 2
    three_quarters = (shared + 3 * length) // 4
    for probe in (halfway, three_quarters):
        theirs = their_ids[probe * TOKEN_BYTES : (probe + _PROBE_TOKENS) * TOKEN_BYTES]
        position = start + probe
        nearby = prompt.token_ids(max(0, position - _PROBE_SLACK_TOKENS), position + _PROBE_SLACK_TOKENS)
        if theirs not in nearby:
            return False
    return True
