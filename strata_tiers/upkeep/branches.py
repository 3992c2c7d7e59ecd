"""Which leaves of a prefix tree are one conversation.

A *link* is a step of a conversation: a chunk, or a keyed value. States and sides are *attachments*, which hang on a
link. An *end* is the last link of a path, and a *fork* is a link from which several go on.

A client that drops the model's thinking, or writes a tool call its own way, does not send back the tokens that were
parked. So each turn leaves a *dead branch*, which no request will use again:

    root -- system -+- question 1 -+- thinking, answer 1                           a dead branch of A
                    |              +- answer 1, question 2, thinking, answer 2     the latest end of A
                    +- another question, thinking, answer                          the latest end of B

The two forks have the same shape, so only their content tells a dead branch from another chat: the titles, and
whether the newer branch says the older one's last words again, as A's does with answer 1.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from ..blocks.entry import Entry
from ..blocks.keys import CHUNK
from ..blocks.walking import attachments_of, is_link
from ..conversations.prompt import TOKEN_BYTES, equal_tokens

# A branch's ending is its last own tokens. It counts as repeated if a third of its runs of a few tokens come back.
_ENDING_TOKENS = 32
_LEAST_ENDING_TOKENS = 8  # Fewer could be what every reply ends with.
_RUN_TOKENS = 4
_RUNS_PER_REPEATED = 3
_SLACK_TOKENS = 256  # How much later the ending may come back than it first came.
_MOST_OWN_PER_SHARED = 8  # A branch with so many own tokens for each shared one is another conversation.
_NEIGHBOURS = 8  # At a fork, a branch is compared with so many on either side. That bounds the work.


def links_of(entry: Entry) -> list[Entry]:
    return [child for child in entry.children if is_link(child)]


def _is_a_fork(link: Entry) -> bool:
    """It stops at the second link, because a system prompt can have thousands."""
    return len(list(islice(filter(is_link, link.children), 2))) == 2


def title_of(end: Entry) -> bytes:
    """The latest title on the part of an end's path that no other path shares, as `pack_title` has packed it."""
    link = end
    while not link.description:
        parent = link.parent
        if not parent or not parent.parent or _is_a_fork(parent):
            break
        link = parent
    return link.description


def _tokens_from(start: int, end: Entry) -> bytes:
    """Those of the path to `end`, from token number `start` on."""
    pieces = []
    link = end
    while link.parent and link.position > start:
        skipped = max(0, start - link.parent.position)
        pieces.append(link.token_ids[skipped * TOKEN_BYTES :])
        link = link.parent
    return b"".join(reversed(pieces))


def is_dead_branch(older: Entry, newer: Entry, known_shared: int, older_title: bytes, newer_title: bytes) -> bool:
    """Whether `newer` is a later turn, or another try, of the conversation that `older` ended.

    The two ends may be in different trees. Their paths agree in at least the first `known_shared` tokens.
    """
    have_titles = bool(older_title and newer_title)
    if have_titles and older_title != newer_title:
        return False
    older_ids = _tokens_from(known_shared, older)
    newer_ids = _tokens_from(known_shared, newer)
    more_shared = equal_tokens(older_ids, 0, newer_ids)
    shared = known_shared + more_shared
    own = len(older_ids) // TOKEN_BYTES - more_shared
    if not own:  # The newer one begins with all of the older.
        return True
    if have_titles and own < shared:  # The same first question, and mostly the same history: an edit or a retry.
        return True
    # Too few tokens could be repeated by chance. Far more than are shared make a chat of its own under a system prompt.
    if own < _LEAST_ENDING_TOKENS or own >= _MOST_OWN_PER_SHARED * shared:
        return False
    return _repeats_ending(older_ids[more_shared * TOKEN_BYTES :], newer_ids[more_shared * TOKEN_BYTES :])


def _repeats_ending(older_own: bytes, newer_own: bytes) -> bool:
    """A client sends a reply's last words back, soon after the place where the two branches part."""
    ending = older_own[-_ENDING_TOKENS * TOKEN_BYTES :]
    nearby = newer_own[: len(older_own) + _SLACK_TOKENS * TOKEN_BYTES]
    run_bytes = _RUN_TOKENS * TOKEN_BYTES
    runs = [ending[at : at + run_bytes] for at in range(0, len(ending) - run_bytes + 1, TOKEN_BYTES)]
    return _RUNS_PER_REPEATED * sum(run in nearby for run in runs) >= len(runs)


def parked_at(end: Entry) -> int:
    return max(each.parked_at for each in (end, *attachments_of(end)))


class _End(NamedTuple):
    entry: Entry
    parked_at: int


def group(root: Entry) -> dict[Entry, list[Entry]]:
    """The latest end of each conversation under a root, with the ends of its dead branches. The newest come first."""
    ends: list[_End] = []
    newest: dict[Entry, _End] = {}  # The end that was parked last under each link.
    superseded_by: dict[Entry, Entry] = {}  # For a dead branch's end, a newer end of its conversation.
    for link in reversed(root.subtree()):  # Children come before their parents.
        if link is not root and not is_link(link):
            continue
        children = sorted(links_of(link), key=lambda child: child.token_ids)
        if len(children) == 1:
            newest[link] = newest[children[0]]
        elif children:
            newest[link] = max((newest[child] for child in children), key=lambda end: end.parked_at)
            superseded_by |= _dead_at_fork(link, children, newest)
        elif link is not root:
            newest[link] = _End(link, parked_at(link))
            ends.append(newest[link])

    groups: dict[Entry, list[Entry]] = {}
    latest_of: dict[Entry, Entry] = {}
    for end, _ in sorted(ends, key=lambda end: -end.parked_at):
        if end in superseded_by:
            latest_of[end] = latest_of[superseded_by[end]]
            groups[latest_of[end]].append(end)
        else:
            latest_of[end] = end
            groups[end] = []
    return groups


def _dead_at_fork(fork: Entry, children: Sequence[Entry], newest: Mapping[Entry, _End]) -> dict[Entry, Entry]:
    """The ends that prove dead here, each with the newer end that shows it. A child stands for its newest end.

    `children` are sorted by their tokens, so the siblings that share most with a child are beside it.
    """
    superseded_by = {}
    for index, child in enumerate(children):
        if child.kind != CHUNK:
            continue
        near = children[max(0, index - _NEIGHBOURS) : index + _NEIGHBOURS + 1]
        rivals = [other for other in near if other.kind == CHUNK and newest[other].parked_at > newest[child].parked_at]
        if rivals:
            older = newest[child].entry
            newer = newest[_closest(child, rivals)].entry
            if is_dead_branch(older, newer, fork.position, title_of(older), title_of(newer)):
                superseded_by[older] = newer
    return superseded_by


def _closest(child: Entry, rivals: Sequence[Entry]) -> Entry:
    """The rival that shares most tokens with the child, and of several such the one that was parked last."""
    return max(rivals, key=lambda other: (equal_tokens(child.token_ids, 0, other.token_ids), other.parked_at))
