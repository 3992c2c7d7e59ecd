"""Gives up the states on the branches that a conversation has left behind.

A branch dies when the next turn is rendered differently: the template drops the thinking, or the person edits or
retries. Here the second prompt has the first answer without its thinking, and each * is a state:

    system, question 1 * -+- thinking, answer 1 *             a dead branch: no later prompt will have these tokens
                          +- answer 1, question 2 *           the prompt that was just parked

Once a conversation has more than `checkpoints` states, those on its dead branches go, the oldest first. Rows stay, and
are the first to be evicted when no state follows them. These states are never given up here:

1. Any from which the conversation that is being parked could resume.
2. Any from which another conversation could resume. Another thread of the same session is another conversation.
3. One that is kept, or is being read.
4. The last two of a long branch to which the person may go back. That is (a) the newest long dead branch, (b) the
   longest that an edit or a retry abandoned, and (c) any that may be a separate chat with the same title.

A branch *departs* from the prompt in one chunk, after agreeing with it up to a position that is called its *reach*. Of
the branches that depart in one chunk, the newest is the *tip*. The others are looked into only if the tip is dead.
Otherwise each park would walk every conversation under another system prompt.
"""

from __future__ import annotations

import enum
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from ..blocks.descriptions import unpack_thread
from ..blocks.entry import KEPT, Entry
from ..blocks.keys import CHUNK
from ..blocks.manager import Transaction
from . import checkpoints
from .children import has_next_chunk, near, newest_end
from .index import Agreement, start_of, states_along, states_on
from .prompt import TOKEN_BYTES, Prompt, equal_tokens
from .survey import Survey

_LONG_BRANCH_TOKENS = 512  # Going back to a shorter branch costs too little reading to hold a state for it.
_SPARED_STATES = 2  # The very last is often at the end of a reply, from which the next prompt parts.
# Prompts that part very early and then say the same may be one document under two system prompts, both in use. So a
# branch with no session lives if its own tokens are this many times those that it shares.
_MOST_OWN_TO_SHARED = 8

# For `_is_said_again`, which compares runs of a few tokens, or n-grams.
_NGRAM_TOKENS = 4
_ENDING_TOKENS = 32  # A branch's last words.
_LEAST_ENDING_TOKENS = 8
_LEAST_ENDING_SHARE = 1 / 3  # The prompt must have this share of the n-grams of those last words.
_LEAST_KNOWN_SHARE = 3 / 4  # The branch must have this share of the prompt's n-grams up to there.
_SAMPLED_NGRAMS = 32  # The second share is estimated from about this many.
_SLACK_TOKENS = 256  # A template may also add some tokens when it renders a turn again.


class _Fate(enum.Enum):
    REWRITTEN = "the conversation says the same again in other tokens, as when thinking is dropped"
    ABANDONED = "the conversation went another way, as after an edit or a retry"
    UNSURE = "it has no session and the same title, so it is abandoned, or another chat that began alike"
    ALIVE = "it is another conversation"


@dataclass(frozen=True, eq=False)
class _Branch:
    """A stored branch, from the chunk in which it leaves the prompt to one of its ends."""

    fate: _Fate
    departure: Agreement
    chunks: Sequence[Entry]

    def own_states(self) -> list[Entry]:
        """Its states in order, without those that it shares with the prompt."""
        own = {state for state in _states_of(self.chunks) if state.position > self.departure.reach}
        return sorted(own, key=lambda state: (state.position, state.parked_at))


def thin(tree: Transaction, survey: Survey, prompt: Prompt, description: bytes, most: int) -> None:
    """`survey` is that of the prompt just parked, and `description` is its packed title and thread."""
    dead_chunks: dict[Entry, int] = {}  # Each with the reach of its branch.
    may_return_to: list[_Branch] = []
    for departure, chunks in _worth_judging(survey.departures).items():
        tip = _Branch(_fate(chunks, departure, prompt, description), departure, chunks)
        if tip.fate is _Fate.ALIVE:
            continue
        others = _other_branches(tip, prompt, description)
        for chunk in _dead_chunks(departure, others):
            dead_chunks[chunk] = departure.reach
        may_return_to.append(tip)
        may_return_to += [branch for branch in others if branch.fate is _Fate.UNSURE]

    dead_states = _dead_states(dead_chunks)
    living_positions = {state.position for state in survey.states}
    excess = len(living_positions) + len(dead_states) - most
    spared = _spared(may_return_to, survey)
    for state in sorted(dead_states, key=lambda state: (state.parked_at, state.position)):
        if excess <= 0:
            break
        if state in spared or state.flags & KEPT:
            continue
        if checkpoints.drop(tree, state):
            excess -= 1


def _worth_judging(departures: Sequence[Agreement]) -> dict[Agreement, list[Entry]]:
    """The departures near which there are states to gain, each with the chunks of its tip.

    A long conversation has many dead branches that have no state left. Those are skipped, unless a sibling has states.
    A state is spared while a living sibling can resume from it, so there we must know of every sibling if it is dead.
    """
    tips = {}
    parents_with_states = set()
    for departure in departures:
        chunks = _chunks_to(newest_end(departure.chunk), departure)
        tips[departure] = chunks
        if any(state.position > departure.reach for state in _states_of(chunks)):
            parents_with_states.add(departure.chunk.parent)
    return {departure: chunks for departure, chunks in tips.items() if departure.chunk.parent in parents_with_states}


def _states_of(chunks: Sequence[Entry]) -> list[Entry]:
    return states_along(chunks, chunks[-1].position)


def _chunks_to(end: Entry, departure: Agreement) -> list[Entry]:
    """A branch's chunks, from the one in which it departs to `end`."""
    chunks = [end]
    while chunks[-1] is not departure.chunk:
        parent = chunks[-1].parent
        assert parent
        chunks.append(parent)
    chunks.reverse()
    return chunks


def _other_branches(tip: _Branch, prompt: Prompt, description: bytes) -> list[_Branch]:
    """The older branches that depart in the same chunk as a tip."""
    our_thread = unpack_thread(description)
    branches = []
    for entry in tip.departure.chunk.subtree():
        if entry.kind != CHUNK or entry is tip.chunks[-1] or entry.replacement():
            continue
        # A branch ends where no chunk follows. Another thread may also end at a chunk from which others go on.
        if not has_next_chunk(entry) or unpack_thread(entry.description) not in (None, our_thread):
            chunks = _chunks_to(entry, tip.departure)
            branches.append(_Branch(_fate(chunks, tip.departure, prompt, description), tip.departure, chunks))
    return branches


def _dead_chunks(departure: Agreement, other_branches: Sequence[_Branch]) -> list[Entry]:
    """The chunks from the departure of a dead tip on, except for those that a living branch runs through."""
    top = departure.chunk
    assert top.parent
    alive: set[Entry] = set()
    for branch in other_branches:
        if branch.fate is _Fate.ALIVE:
            alive.update(branch.chunks)
    # A tail keeps its states for a while after a longer chunk has been chosen to replace it.
    tails = [other for other in near(top.parent, top.token_ids, top.media_hashes) if other.replacement() is top]
    return [entry for entry in tails + top.subtree() if entry.kind == CHUNK and entry not in alive]


def _dead_states(dead_chunks: Mapping[Entry, int]) -> list[Entry]:
    """The states on dead chunks from which neither the prompt nor a living branch can resume."""
    states = []
    for chunk, reach in dead_chunks.items():
        for state in states_on(chunk, chunk.position):
            if state.position > reach and not _is_shared(state.position, chunk, dead_chunks):
                states.append(state)
    return states


def _is_shared(position: int, chunk: Entry, dead_chunks: Collection[Entry]) -> bool:
    """Whether a sibling that is not dead has the same tokens up to a state on this chunk, and so resumes from it."""
    assert chunk.parent
    for other in near(chunk.parent, chunk.token_ids, chunk.media_hashes):
        is_alive = other.kind == CHUNK and other not in dead_chunks
        if is_alive and start_of(chunk) + equal_tokens(chunk.token_ids, 0, other.token_ids) >= position:
            return True
    return False


def _spared(branches: Sequence[_Branch], survey: Survey) -> set[Entry]:
    """The states that make going back to a long branch cheap. They are number 4 in the list at the top."""

    def tokens_saved(branch: _Branch) -> int:
        """How many more tokens it would take to read the branch again, if its own states were gone."""
        own = [state.position for state in branch.own_states()]
        shared = [state.position for state in survey.states if state.position <= branch.departure.reach]
        return max(own, default=0) - max(shared, default=0)

    long = [branch for branch in branches if tokens_saved(branch) >= _LONG_BRANCH_TOKENS]
    abandoned = [branch for branch in long if branch.fate is _Fate.ABANDONED]
    chosen = [branch for branch in long if branch.fate is _Fate.UNSURE]
    if long:
        chosen.append(max(long, key=lambda branch: branch.chunks[-1].parked_at))
    if abandoned:
        chosen.append(max(abandoned, key=tokens_saved))
    spared = set()
    for branch in chosen:
        spared.update(branch.own_states()[-_SPARED_STATES:])
    return spared


def _fate(chunks: Sequence[Entry], departure: Agreement, prompt: Prompt, description: bytes) -> _Fate:
    """Whose a branch is. "Thinning" in docs/architecture.md has these rules as a table."""
    their_description = chunks[-1].description
    thread = unpack_thread(description)
    both_have_titles = bool(description and their_description)
    if unpack_thread(their_description) != thread:
        return _Fate.ALIVE
    if not thread and both_have_titles and their_description != description:
        return _Fate.ALIVE

    shared_bytes = (departure.reach - start_of(departure.chunk)) * TOKEN_BYTES
    own_ids = b"".join(chunk.token_ids for chunk in chunks)[shared_bytes:]
    own_tokens = len(own_ids) // TOKEN_BYTES
    if not thread and own_tokens >= _MOST_OWN_TO_SHARED * departure.reach:
        return _Fate.ALIVE
    if _is_said_again(own_ids, prompt, departure.reach):
        return _Fate.REWRITTEN
    if thread:
        return _Fate.ABANDONED
    if both_have_titles and own_tokens < departure.reach:  # `strata-tiers ls` takes these for one chat too.
        return _Fate.UNSURE
    return _Fate.ALIVE


def _is_said_again(own_ids: bytes, prompt: Prompt, fork: int) -> bool:
    """Whether the prompt goes on from a fork to a branch's last words, and says little on the way that is new.

    `own_ids` are the branch's tokens after the fork. If they are "thinking, answer", then a prompt that goes on with
    "answer, question" says them again. One that goes on with "another document, answer" does not: two chats may well
    end with the same words.

    Token ids are handled as bytes here, for the sake of `find`.
    """
    own_tokens = len(own_ids) // TOKEN_BYTES
    if own_tokens < _LEAST_ENDING_TOKENS:
        return False
    after_fork = prompt.token_ids(fork, fork + own_tokens + _SLACK_TOKENS)
    last_words = _ngrams(own_ids[-_ENDING_TOKENS * TOKEN_BYTES :])
    found_at = [offset for offset in map(after_fork.find, last_words) if offset >= 0]
    if len(found_at) / len(last_words) < _LEAST_ENDING_SHARE:
        return False

    up_to_last_words = after_fork[: max(found_at) + _NGRAM_TOKENS * TOKEN_BYTES]
    step_tokens = 1 + len(up_to_last_words) // TOKEN_BYTES // _SAMPLED_NGRAMS
    sample = _ngrams(up_to_last_words, step_tokens)
    known = [ngram for ngram in sample if ngram in own_ids]
    return len(known) / len(sample) >= _LEAST_KNOWN_SHARE


def _ngrams(ids: bytes, step_tokens: int = 1) -> list[bytes]:
    size = _NGRAM_TOKENS * TOKEN_BYTES
    return [ids[offset : offset + size] for offset in range(0, len(ids) - size + 1, step_tokens * TOKEN_BYTES)]
