"""Which leaves of a prefix tree are one conversation.

A client that drops the model's thinking, or writes a tool call its own way, leaves a dead branch at every turn. Another
chat under the same system prompt has the same shape, so only their content tells them apart.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import islice

from ..blocks.entry import Entry
from ..blocks.keys import CHUNK, OPAQUE
from ..conversations.prompt import TOKEN_BYTES, equal_tokens

# A branch's ending is its last own tokens. It counts as repeated if a third of its runs of a few tokens come back.
_ENDING_TOKENS = 32
_LEAST_ENDING_TOKENS = 8  # Fewer could be what every reply ends with.
_RUN_TOKENS = 4
_RUNS_PER_REPEATED = 3
_SLACK_TOKENS = 256  # How much later the ending may come back than it first came.
_MOST_OWN_PER_SHARED = 8  # A branch with so many own tokens for each shared one is another conversation.
_NEIGHBOURS = 8


def is_link(entry: Entry) -> bool:
    """Whether an entry is a step of a conversation, and not something that hangs on one."""
    return entry.kind in (CHUNK, OPAQUE)


def links_of(entry: Entry) -> list[Entry]:
    return [child for child in entry.children if is_link(child)]


def links_to(ends: Iterable[Entry]) -> set[Entry]:
    """The ends themselves, and all that leads to them, with the roots."""
    links: set[Entry] = set()
    for end in ends:
        for link in end.lineage():
            if link in links:
                break
            links.add(link)
    return links


def root_of(entry: Entry) -> Entry:
    while entry.parent:
        entry = entry.parent
    return entry


def attachments_of(link: Entry) -> list[Entry]:
    return [each for child in link.children if not is_link(child) for each in child.subtree()]


def _forks(link: Entry) -> bool:
    return len(list(islice(filter(is_link, link.children), 2))) > 1


def title_of(end: Entry) -> bytes:
    """The latest on the part of its path that no other shares."""
    link = end
    while not link.description and (parent := link.parent) and parent.parent and not _forks(parent):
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
    if not own or (have_titles and own < shared):
        return True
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


def group(root: Entry) -> dict[Entry, list[Entry]]:
    """The latest end of each conversation under a root, with the ends of its dead branches."""
    newest: dict[Entry, tuple[int, Entry]] = {}  # The end that was parked last under each link.
    successor: dict[Entry, Entry] = {}
    ends = []
    for link in filter(lambda entry: entry is root or is_link(entry), reversed(root.subtree())):
        if not (children := sorted(links_of(link), key=lambda child: child.token_ids)):
            newest[link] = parked_at(link), link
            ends += [link] * (link is not root)
            continue
        newest[link] = max((newest[child] for child in children), key=lambda pair: pair[0])
        for index, child in enumerate(children):
            # In this order, the siblings that share most with a child are beside it.
            near = children[max(0, index - _NEIGHBOURS) : index + _NEIGHBOURS + 1]
            rivals = [
                other for other in near if child.kind == other.kind == CHUNK and newest[other][0] > newest[child][0]
            ]
            if rival := _closest(child, rivals):
                older, newer = newest[child][1], newest[rival][1]
                if is_dead_branch(older, newer, link.position, title_of(older), title_of(newer)):
                    successor[older] = newer
    groups: dict[Entry, list[Entry]] = {}
    head_of: dict[Entry, Entry] = {}
    for end in sorted(ends, key=lambda end: -newest[end][0]):
        head = head_of[end] = head_of[successor[end]] if end in successor else end
        groups.setdefault(head, []).extend([end] * (end is not head))
    return groups


def _closest(child: Entry, rivals: Sequence[Entry]) -> Entry | None:
    return max(
        rivals, key=lambda other: (equal_tokens(child.token_ids, 0, other.token_ids), other.parked_at), default=None
    )
