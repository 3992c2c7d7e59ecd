"""Small questions about entries in a prefix tree, which pins and upkeep both ask.

A *link* is a step of a conversation: a chunk, or a keyed value. States and sides are *attachments*, which hang on
one.
"""

from __future__ import annotations

from collections.abc import Iterable

from .entry import Entry
from .keys import CHUNK, OPAQUE


def is_link(entry: Entry) -> bool:
    return entry.kind in (CHUNK, OPAQUE)


def is_note(entry: Entry) -> bool:
    """Whether it is a value with no tokens, which an adapter keeps beside a conversation, under the same title."""
    return entry.kind == OPAQUE and not entry.position


def attachments_of(link: Entry) -> list[Entry]:
    return [each for child in link.children if not is_link(child) for each in child.subtree()]


def root_of(entry: Entry) -> Entry:
    while entry.parent:
        entry = entry.parent
    return entry


def links_to(ends: Iterable[Entry]) -> set[Entry]:
    """The ends themselves, and all that leads to them, with the roots."""
    links: set[Entry] = set()
    for end in ends:
        for link in end.lineage():
            if link in links:
                break
            links.add(link)
    return links


def deepest_of(entries: set[Entry]) -> set[Entry]:
    """The entries that have no child in the set. A lease keeps an entry's ancestors, so leasing these keeps all."""
    return entries - {entry.parent for entry in entries}
