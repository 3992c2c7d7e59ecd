"""Compares conversations by their tokens and images, also across two trees.

Keys will not do for that. A key covers the KV, and two machines can compute slightly different KV for the same tokens.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile

from ..blocks.entry import Entry
from ..blocks.walking import links_to
from ..conversations.prompt import equal_tokens, first_other_image
from ..remote.objects import id_of


@dataclass(frozen=True)
class PathOverlap:
    """How far a path runs along the closest of some others."""

    tokens: int
    links: tuple[Entry, ...]  # Those of the other paths in which the last of these tokens lies.


class Paths:
    """The paths to some ends. It follows only parents, so the ends may have been removed from their tree.

    A keyed value has no tokens to compare. It is the same as another if their ids are, wherever the two hang.
    """

    def __init__(self, ends: Iterable[Entry]) -> None:
        self._ends = set(ends)
        self._by_id: dict[bytes, Entry] = {}
        self._children = defaultdict[Entry, list[Entry]](list)
        self._overlaps: dict[Entry, PathOverlap] = {}
        for link in links_to(self._ends):
            self._by_id[id_of(link.key)] = link
            if link.parent:
                self._children[link.parent].append(link)

    def overlap(self, end: Entry) -> PathOverlap:
        """Of the path to `end`, which may be in any tree."""
        unknown = list(takewhile(lambda link: link not in self._overlaps, end.lineage()))
        for link in reversed(unknown):
            self._overlaps[link] = self._overlap_of(link)
        return self._overlaps[end]

    def covers(self, end: Entry) -> bool:
        """Whether one of these paths begins with all of the path to `end`."""
        overlap = self.overlap(end)
        return overlap.tokens == end.position and bool(overlap.links)

    def ends_beyond(self, overlap: PathOverlap) -> list[Entry]:
        """The ends whose paths have all of the overlap's tokens."""
        links = list(overlap.links)
        for link in links:  # The list grows as it is walked.
            links += self._children.get(link, ())
        return [link for link in links if link in self._ends]

    def _overlap_of(self, link: Entry) -> PathOverlap:
        """The overlap of the path to `link`, from that of its parent, which is known already.

        Say our paths are `abcd efgh` and `abcd efxy`, and the link is `efgz` after `abcd`. The parent's overlap has
        all 4 tokens, so the link is compared with both children of our `abcd`. They reach 7 and 6, so the result is 7
        tokens, in `efgh`. If the parent's overlap had stopped short, nothing later could add to it.
        """
        same_key = self._by_id.get(id_of(link.key))
        if not link.parent:
            return PathOverlap(0, (same_key,) if same_key else ())
        start = link.parent.position
        of_parent = self._overlaps[link.parent]
        reaches: dict[Entry, int] = {}
        if link.token_ids and of_parent.tokens == start:
            for parent in of_parent.links:
                if parent.position == start:
                    reaches |= {other: _agreement(start, link, other) for other in self._children.get(parent, ())}
        if same_key:
            reaches[same_key] = link.position
        most = max(reaches.values(), default=start)
        if most == start and not same_key:
            return of_parent
        return PathOverlap(most, tuple(other for other, reach in reaches.items() if reach == most))


def _agreement(start: int, one: Entry, other: Entry) -> int:
    """The position up to which two chunks that begin at `start` have the same tokens and images."""
    end = start + equal_tokens(one.token_ids, 0, other.token_ids)
    image = first_other_image(one.media_hashes, other.media_hashes)
    return end if image is None else min(end, image)
