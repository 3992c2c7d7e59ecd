"""Gives up the states on the branches that a conversation has left behind.

A branch dies when the next turn is rendered differently: the template drops the thinking, or the person edits or
retries. Once a conversation has more than `checkpoints` states, those on its dead branches go, the oldest first. Rows
stay, and are the first to be evicted when no state follows them. These states are never given up here:

1. Any from which the conversation that is being parked could resume.
2. Any from which another conversation could resume. Another thread of the same session is another conversation.
3. One that is kept, or is being read.
4. The last two of a long branch to which the person may go back. That is (a) the newest long dead branch, (b) the
   longest that an edit or a retry abandoned, and (c) any that may be a separate chat with the same title.

The prefix tree holds tokens in chunks, and a state is a child of the chunk in which its token lies. A branch *departs*
from the prompt in one chunk, after agreeing with it up to a position that is called its *reach*. Of the branches that
depart in one chunk, the newest is the *tip*. The others are looked into only if the tip is dead. Otherwise each park
would walk every conversation under another system prompt.
"""

from __future__ import annotations

import enum
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ..blocks.descriptions import unpack_thread
from ..blocks.entry import KEPT, Entry
from ..blocks.keys import CHUNK
from ..blocks.manager import Transaction
from . import checkpoints
from .children import near, newest_end
from .index import Departure, Route, start_of, states_along, states_on
from .prompt import TOKEN_BYTES, Prompt, equal_tokens

_LONG_BRANCH_TOKENS = 512  # Going back to a shorter branch costs too little reading to hold a state for it.
_SPARED_STATES = 2  # The very last is often at the end of a reply, from which the next prompt parts.
_NGRAM_TOKENS, _ENDING_TOKENS, _LEAST_ENDING_TOKENS = 4, 32, 8
# A branch is said again if the prompt has this share of the n-grams of its ending, and if this share of the prompt's
# n-grams up to there are the branch's.
_LEAST_ENDING_SHARE, _LEAST_KNOWN_SHARE = 1 / 3, 3 / 4
_SLACK_TOKENS = 256  # A template may also add some tokens when it renders a turn again.
_SAMPLED_NGRAMS = 32
# Prompts that part very early and then say the same may be one document under two system prompts, both in use.
_MOST_OWN_TO_SHARED = 8


class _Fate(enum.Enum):
    REWRITTEN = "the conversation says the same again in other tokens, as when thinking is dropped"
    ABANDONED = "the conversation went another way, as after an edit or a retry"
    UNSURE = "it has no session and the same title, so it is abandoned, or another chat that began alike"
    ALIVE = "it is another conversation"


@dataclass(frozen=True, eq=False)
class _Branch:
    """From where it leaves the conversation to one of its ends."""

    fate: _Fate
    departure: Departure
    chunks: Sequence[Entry]

    def states(self) -> list[Entry]:
        """In order, without those that the conversation shares."""
        own = {state for state in _states_on(self.chunks) if state.position > self.departure.reach}
        return sorted(own, key=lambda state: (state.position, state.parked_at))


def thin(tree: Transaction, route: Route, prompt: Prompt, description: bytes, most: int) -> None:
    """`route` is that of the prompt just parked, and `description` its title and thread."""
    dead_chunks: dict[Entry, int] = {}  # Each with the position up to which its branch agrees with the prompt.
    tips: list[_Branch] = []
    for departure, chunks in _worth_judging(route.departures).items():
        tip = _Branch(_fate(chunks, departure, prompt, description), departure, chunks)
        if tip.fate is not _Fate.ALIVE:
            branches = [tip, *_other_branches(tip, prompt, description)]
            dead_chunks |= dict.fromkeys(_dead_chunks(departure, branches), departure.reach)
            tips += [each for each in branches if each is tip or each.fate is _Fate.UNSURE]
    states = [
        state for chunk, reach in dead_chunks.items() for state in states_on(chunk, chunk.position)
        if state.position > reach and not _is_shared(state.position, chunk, dead_chunks)
    ]  # fmt: skip
    excess = len({state.position for state in route.states}) + len(states) - most
    spared = _spared(tips, route)
    for state in sorted(states, key=lambda state: (state.parked_at, state.position)):
        if excess > 0 and state not in spared and not state.flags & KEPT and checkpoints.drop(tree, state):
            excess -= 1


def _worth_judging(departures: Sequence[Departure]) -> dict[Departure, list[Entry]]:
    """Each with the chunks to its latest end. A long conversation has many dead branches that have no state left.

    Those are skipped, unless a sibling has states. A state is spared while a living sibling can resume from it, so
    there we must know of every sibling whether it is dead.
    """
    latest = {departure: _chunks_to(newest_end(departure.chunk), departure) for departure in departures}
    parents_with_states = {
        departure.chunk.parent
        for departure, chunks in latest.items()
        if any(state.position > departure.reach for state in _states_on(chunks))
    }
    return {departure: chunks for departure, chunks in latest.items() if departure.chunk.parent in parents_with_states}


def _states_on(chunks: Sequence[Entry]) -> list[Entry]:
    return states_along(chunks, chunks[-1].position)


def _chunks_to(end: Entry, departure: Departure) -> list[Entry]:
    chunks = [end]
    while chunks[-1] is not departure.chunk:
        assert chunks[-1].parent
        chunks.append(chunks[-1].parent)
    return chunks[::-1]


def _other_branches(tip: _Branch, prompt: Prompt, description: bytes) -> list[_Branch]:
    """Those that leave by the same chunk as the latest one. Another thread may end at a chunk that is not a leaf."""
    branches, thread = [], unpack_thread(description)
    for entry in tip.departure.chunk.subtree():
        if entry.kind != CHUNK or entry is tip.chunks[-1] or entry.replacement():
            continue
        is_leaf = not any(child.kind == CHUNK for child in entry.children)
        if is_leaf or unpack_thread(entry.description) not in (None, thread):
            chunks = _chunks_to(entry, tip.departure)
            branches.append(_Branch(_fate(chunks, tip.departure, prompt, description), tip.departure, chunks))
    return branches


def _dead_chunks(departure: Departure, branches: Sequence[_Branch]) -> list[Entry]:
    top = departure.chunk
    assert top.parent
    # A tail keeps its states for a while after a longer chunk has been chosen to replace it.
    tails = [other for other in near(top.parent, top.token_ids, top.media_hashes) if other.replacement() is top]
    alive = {chunk for branch in branches if branch.fate is _Fate.ALIVE for chunk in branch.chunks}
    return [entry for entry in (*tails, *top.subtree()) if entry.kind == CHUNK and entry not in alive]


def _is_shared(position: int, chunk: Entry, dead_chunks: Collection[Entry]) -> bool:
    """Whether a sibling that is not dead has the same tokens up to a state on this chunk, and so resumes from it."""
    assert chunk.parent
    for other in near(chunk.parent, chunk.token_ids, chunk.media_hashes):
        is_alive = other.kind == CHUNK and other not in dead_chunks
        if is_alive and start_of(chunk) + equal_tokens(chunk.token_ids, 0, other.token_ids) >= position:
            return True
    return False


def _spared(tips: Sequence[_Branch], route: Route) -> set[Entry]:
    """The states that make going back to a branch cheap."""

    def tokens_saved(branch: _Branch) -> int:
        shared = [state.position for state in route.states if state.position <= branch.departure.reach]
        return max([0, *(state.position for state in branch.states())]) - max(shared, default=0)

    long = [branch for branch in tips if tokens_saved(branch) >= _LONG_BRANCH_TOKENS]
    chosen = [branch for branch in long if branch.fate is _Fate.UNSURE]
    if long:
        chosen.append(max(long, key=lambda branch: branch.chunks[-1].parked_at))
    if abandoned := [branch for branch in long if branch.fate is _Fate.ABANDONED]:
        chosen.append(max(abandoned, key=tokens_saved))
    return {state for branch in chosen for state in branch.states()[-_SPARED_STATES:]}


def _fate(chunks: Sequence[Entry], departure: Departure, prompt: Prompt, description: bytes) -> _Fate:
    theirs, thread = chunks[-1].description, unpack_thread(description)
    if unpack_thread(theirs) != thread or (not thread and description and theirs and theirs != description):
        return _Fate.ALIVE
    shared_bytes = (departure.reach - start_of(departure.chunk)) * TOKEN_BYTES
    own = b"".join(chunk.token_ids for chunk in chunks)[shared_bytes:]
    own_tokens = len(own) // TOKEN_BYTES
    if not thread and own_tokens >= _MOST_OWN_TO_SHARED * departure.reach:
        return _Fate.ALIVE
    if _is_said_again(own, prompt, departure.reach):
        return _Fate.REWRITTEN
    if thread:
        return _Fate.ABANDONED
    if description and theirs and own_tokens < departure.reach:  # `ls` takes these for one chat too.
        return _Fate.UNSURE
    return _Fate.ALIVE


def _ngrams(ids: bytes, step_tokens: int = 1) -> list[bytes]:
    size = _NGRAM_TOKENS * TOKEN_BYTES
    return [ids[at : at + size] for at in range(0, len(ids) - size + 1, step_tokens * TOKEN_BYTES)]


def _is_said_again(own: bytes, prompt: Prompt, fork: int) -> bool:
    """Whether the prompt goes on from a fork to a branch's last words, and says little on the way that is new.

    The last words alone prove nothing: two chats may end with the same instruction, after different documents.
    `own` is the branch's tokens after the fork. Token ids are handled as bytes here, for the sake of `find`.
    """
    own_tokens = len(own) // TOKEN_BYTES
    if own_tokens < _LEAST_ENDING_TOKENS:
        return False
    nearby = prompt.token_ids(fork, fork + own_tokens + _SLACK_TOKENS)
    ending = _ngrams(own[-_ENDING_TOKENS * TOKEN_BYTES :])
    offsets = [offset for offset in map(nearby.find, ending) if offset >= 0]
    if len(offsets) / len(ending) < _LEAST_ENDING_SHARE:
        return False
    way = nearby[: max(offsets) + _NGRAM_TOKENS * TOKEN_BYTES]
    sample = _ngrams(way, 1 + len(way) // TOKEN_BYTES // _SAMPLED_NGRAMS)
    return sum(ngram in own for ngram in sample) / len(sample) >= _LEAST_KNOWN_SHARE
