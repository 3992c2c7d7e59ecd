"""Which leaves of a prefix tree are one conversation.

A client that drops the model's thinking, or writes a tool call its own way, leaves a dead branch at every turn. Another
chat under the same system prompt has the same shape, so only their content tells them apart.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from ..blocks.entry import Entry
from ..blocks.keys import CHUNK, OPAQUE
from ..conversations.prompt import TOKEN_BYTES, equal_tokens

_ENDING_TOKENS, _LEAST_ENDING_TOKENS, _RUN_TOKENS, _SLACK_TOKENS = 32, 8, 4, 256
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


def shared_tokens(one: Entry, other: Entry) -> int:
    """Of two ends."""
    paths = [list(end.lineage())[::-1] for end in (one, other)]
    if not (depth := sum(ours is theirs for ours, theirs in zip(*paths, strict=False))):
        return 0
    ours, theirs = (b"".join(link.token_ids for link in path[depth : depth + 1]) for path in paths)
    return paths[0][depth - 1].position + equal_tokens(ours, 0, theirs)


def _tokens_after(fork: Entry, end: Entry) -> bytes:
    links = []
    while end is not fork and end.parent:
        links.append(end.token_ids)
        end = end.parent
    return b"".join(reversed(links))


def _runs(ids: bytes) -> Iterator[bytes]:
    size = _RUN_TOKENS * TOKEN_BYTES
    return (ids[at : at + size] for at in range(0, len(ids) - size + 1, TOKEN_BYTES))


def _is_dead(fork: Entry, older: Entry, newer: Entry) -> bool:
    """Whether `newer` is a later turn, or another try, of the conversation that `older` ended."""
    titles = title_of(older), title_of(newer)
    if all(titles) and titles[0] != titles[1]:
        return False
    ours, theirs = _tokens_after(fork, older), _tokens_after(fork, newer)
    shared = equal_tokens(ours, 0, theirs)
    own = len(ours) // TOKEN_BYTES - shared
    if not own or (all(titles) and own < fork.position + shared):
        return True
    # A client sends the reply's last words back, soon after the place where the two part.
    ending = list(_runs(ours[-min(own, _ENDING_TOKENS) * TOKEN_BYTES :]))
    nearby = theirs[shared * TOKEN_BYTES : (shared + own + _SLACK_TOKENS) * TOKEN_BYTES]
    found = sum(run in nearby for run in ending)
    is_later_turn = newer.position > older.position - own and own < 8 * (fork.position + shared)
    return own >= _LEAST_ENDING_TOKENS and is_later_turn and 3 * found >= len(ending)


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
            if (rival := _closest(child, rivals)) and _is_dead(link, newest[child][1], newest[rival][1]):
                successor[newest[child][1]] = newest[rival][1]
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
