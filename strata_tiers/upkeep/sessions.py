"""Which conversations are the threads of one client's session.

An adapter says so when it parks, with a `Label`. Tokens cannot: two sessions may share their opening and their first
question, and a subagent may share nothing with its session, not even the model.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..blocks.descriptions import KINDS, MAIN, ThreadId, unpack_thread, unpack_title
from ..blocks.entry import Entry
from .branches import group, is_link, parked_at, title_of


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
            elif line.ends[0].position:  # An adapter's note has no tokens.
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
        in_order = sorted((KINDS.index(line.kind), parked_at(end), end.key, end) for line in lines for end in line.ends)
        ends = [end for *_, end in in_order]
    titles = (unpack_title(title_of(end)) for end in ends)
    return next(filter(None, titles), "")


def _lines(root: Entry) -> list[Line]:
    lines: list[Line] = []
    by_thread = defaultdict[ThreadId, list[Entry]](list)
    for latest, dead in group(root).items():
        # An end that names no thread goes with the conversation that its tokens were found to belong to.
        thread_of_group, unnamed = unpack_thread(title_of(latest)), []
        for end in (latest, *dead):
            if thread := unpack_thread(title_of(end)) or thread_of_group:
                by_thread[thread].append(end)
            else:
                unnamed.append(end)
        if unnamed:
            lines.append(Line(root, unnamed, None))
    _add_inner_ends(root, by_thread)
    for thread, ends in by_thread.items():
        lines.append(Line(root, sorted(ends, key=parked_at, reverse=True), thread))
    return lines


def _add_inner_ends(root: Entry, by_thread: defaultdict[ThreadId, list[Entry]]) -> None:
    """A thread need not end at a leaf: another, such as a request for its summary, may go on from its last chunk."""
    paths = defaultdict[ThreadId, set[Entry]](set)

    def walk_up(thread: ThreadId, end: Entry) -> None:
        for link in end.lineage():
            if link in paths[thread]:
                return
            paths[thread].add(link)

    for thread, ends in by_thread.items():
        for end in ends:
            walk_up(thread, end)
    for link in filter(is_link, reversed(root.subtree())):  # The deepest first.
        named = unpack_thread(link.description)
        if named and link not in paths[named]:
            by_thread[named].append(link)
            walk_up(named, link)
