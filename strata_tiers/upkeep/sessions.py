"""Which conversations are the threads of one client's session.

A *session* is one run of a client, such as a coding agent. It has several *threads*: the main one, its subagents, and
side requests such as one for a title. A *line* is what one model's tree holds of one thread, with its dead branches
(see branches.py). `ls` shows a session as one row, with its other lines under it.

    large model -- opening -+- question, turns -- * -- "Sum it up"     session 1: main ends at *, and a side request
                            +- "Search the tree"                       session 1: a subagent
                            +- question, other turns                   session 2: main
    small model -- "Write a title"                                     session 1: a side request

Tokens cannot show which lines belong together: two sessions may share their opening and their first question, and a
thread may share nothing with its session, not even the model. So an adapter says it when it parks, with a `Label`, and
that is stored with the title of the thread's end. The * above is an *inner end*: another thread goes on from it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..blocks.descriptions import KINDS, MAIN, ThreadId, unpack_thread, unpack_title
from ..blocks.entry import Entry
from ..blocks.walking import is_link, links_to
from .branches import group, parked_at, title_of


@dataclass(frozen=True)
class Line:
    """What one model's tree, below its `root`, holds of one thread. Its ends are the last entries of its branches."""

    root: Entry
    ends: Sequence[Entry]  # The latest first, and then those of its dead branches.
    thread: ThreadId | None  # None if it was parked with no session.

    @property
    def kind(self) -> str:
        return self.thread.kind if self.thread else MAIN


def sessions(roots: Iterable[Entry]) -> list[list[Line]]:
    """The lines of each session, the main one first. A conversation that has no session is one by itself."""
    alone: list[list[Line]] = []
    by_session = defaultdict[bytes, list[Line]](list)
    for root in roots:
        for line in _lines(root):
            if line.thread:
                by_session[line.thread.session].append(line)
            else:
                alone.append([line])
    for lines in by_session.values():
        lines.sort(key=lambda line: (KINDS.index(line.kind), -parked_at(line.ends[0])))
    return [*alone, *by_session.values()]


def title_of_lines(lines: Sequence[Line]) -> str:
    """A session keeps its main thread's earliest title, because a compacted history begins with a summary.

    A conversation that has no session has its latest.
    """
    ends = lines[0].ends
    if lines[0].thread:
        kind_ranks = {end: KINDS.index(line.kind) for line in reversed(lines) for end in line.ends}
        ends = sorted(kind_ranks, key=lambda end: (kind_ranks[end], parked_at(end), end.key))
    for end in ends:
        if title := unpack_title(title_of(end)):
            return title
    return ""


def _lines(root: Entry) -> list[Line]:
    lines: list[Line] = []
    ends_by_thread = defaultdict[ThreadId, list[Entry]](list)
    for latest, dead in group(root).items():
        if not latest.position:  # A value with no tokens is an adapter's note, and no conversation.
            continue
        # An end that names no thread goes with the conversation that its tokens were found to belong to.
        thread_of_group = unpack_thread(title_of(latest))
        without_thread = []
        for end in (latest, *dead):
            thread = unpack_thread(title_of(end)) or thread_of_group
            if thread:
                ends_by_thread[thread].append(end)
            else:
                without_thread.append(end)
        if without_thread:
            lines.append(Line(root, without_thread, None))
    _add_inner_ends(root, ends_by_thread)
    for thread, ends in ends_by_thread.items():
        lines.append(Line(root, sorted(ends, key=parked_at, reverse=True), thread))
    return lines


def _add_inner_ends(root: Entry, ends_by_thread: defaultdict[ThreadId, list[Entry]]) -> None:
    """A link that has a thread's label is an end of that thread, unless the thread itself goes on from there."""
    links_by_thread = defaultdict[ThreadId, set[Entry]](set)
    for known, ends in ends_by_thread.items():
        links_by_thread[known] = links_to(ends)
    for link in filter(is_link, reversed(root.subtree())):  # The deepest first.
        thread = unpack_thread(link.description)
        if thread and link.position and link not in links_by_thread[thread]:
            ends_by_thread[thread].append(link)
            links_by_thread[thread].update(link.lineage())
