"""Removing things from a bucket, which running engines may be using."""

from __future__ import annotations

import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile

from ...blocks.entry import CACHED, KEPT, Entry
from ...blocks.keys import STATE
from ...blocks.tree import PrefixTree
from ...conversations.index import state_chain
from ...remote.index.access import change_page
from ...remote.index.encoding import pack_page
from ...remote.index.pages import Branch, ListedState, Page
from ...remote.objects import Object, id_of
from ..branches import is_link, links_of, root_of
from ..erasing import Erased, remove_conversations
from ..inventory import Conversation, conversations, is_state
from ..place import Removal, Removed, StoredTree
from .snapshot import BucketSnapshot, PagePart

# An object that nothing names may be part of an upload that is under way, until it is this old.
_UPLOAD_S = 3600.0


def _without(
    ids: Collection[bytes],
    titles: Collection[bytes],
    moved: Mapping[bytes, Sequence[ListedState]],
    false: Collection[PagePart],
    page: Page,
) -> Page:
    """`moved` has the states that chunks have taken over from removed ones, by the id of the chunk."""

    def rest_of(branch: Branch) -> Branch:
        chunks = len(list(takewhile(lambda id: id not in ids, branch.chunks)))
        branch = page.cut(branch, chunks, chunks * page.chunk_tokens)
        states = {state.position: state for id in branch.chunks for state in moved.get(id, ())}
        states |= {
            state.position: state
            for state in branch.states
            if state not in false and not any(id in ids for id in state.pieces)
        }
        return replace(
            branch,
            states=tuple(sorted(states.values())),
            sides=tuple(takewhile(lambda side: side.id not in ids and side not in false, branch.sides)),
            title=b"" if branch.title in titles else branch.title,
        )

    return page.with_branches(rest_of(branch) for branch in page.branches if branch not in false)


def _litter(snapshot: BucketSnapshot, gone: set[bytes]) -> list[str]:
    """Unnamed objects that are old, or were built on what has gone."""
    unnamed, old_at = snapshot.unnamed(), time.time() - _UPLOAD_S
    litter = {
        name
        for name in unnamed
        if snapshot.listing.objects[name].written_at < old_at or bytes.fromhex(name.split("/")[1]) in gone
    }
    young, requests, children = [name for name in unnamed if gone and name not in litter], snapshot.requests, []
    for name, stored in zip(young, requests.each(map(requests.bucket.get, young)), strict=True):
        if stored and (found := Object.parse(name, stored.data)):
            children.append((id_of(found.record.parent), id_of(found.record.key), name))
    parents = gone
    while built_on := [(id, name) for parent, id, name in children if parent in parents and name not in litter]:
        litter.update(name for _, name in built_on)
        parents = {id for id, _ in built_on}
    return list(litter.union(snapshot.broken))


def _shared_states(snapshot: BucketSnapshot) -> set[Entry]:
    """States that went only with the chunk on which the tree hung them, and fit one that stays: a system prompt's."""
    pieces: set[Entry] = set()
    for last, carriers in snapshot.carriers.items():
        chain = state_chain(last)
        if (own := chain[0].parent) and own.state not in CACHED and any(each.state in CACHED for each in carriers):
            pieces.update(chain)
    return pieces


def _moved_states(parents_before: Mapping[Entry, Entry | None]) -> dict[bytes, list[ListedState]]:
    moved: dict[bytes, list[ListedState]] = {}
    for first, parent in parents_before.items():
        if first.state in CACHED and first.parent and first.parent is not parent:
            for last in filter(is_state, first.subtree()):
                pieces = tuple(piece.key for piece in state_chain(last))
                moved.setdefault(first.parent.key, []).append(
                    ListedState(last.position, pieces, bool(last.flags & KEPT))
                )
    return moved


def apply(snapshot: BucketSnapshot, removal: Removal, *, dry_run: bool = False) -> Removed:
    """The index forgets first, so that no reader is led to an object that has gone. Litter goes too."""
    tree, requests = snapshot.tree, snapshot.requests
    titles = {entry.description for entry in snapshot.names if entry.parent}
    parents = {entry: entry.parent for entry in snapshot.names if entry.kind == STATE}
    removal.remove_from(StoredTree(tree, lambda most_bytes: tree.blocks <= most_bytes, snapshot.read_chunk_or_state))
    titles -= {b"", *(entry.description for entry in tree.entries.values())}
    shared = _shared_states(snapshot)
    gone = [entry for entry in snapshot.names if entry.state not in CACHED and entry not in shared]
    ids = {entry.key for entry in gone}
    names = [name for entry in reversed(gone) for name in snapshot.names[entry]] + _litter(snapshot, ids)
    sizes = [snapshot.listing.objects[name].size for name in names if name in snapshot.listing.objects]
    moved = _moved_states(parents)
    freed = sum(sizes)
    for name, page in snapshot.pages.items():
        change = partial(_without, ids, titles, moved, snapshot.false_parts.get(name, ()))
        if (rest := change(page)) != page:
            freed += snapshot.listing.objects[name].size - (len(pack_page(name, rest)) if rest.branches else 0)
            if not dry_run:
                change_page(requests, name, change)
    if not dry_run:
        requests.delete(names)
    return Removed(len(sizes), freed, 0, snapshot.stored_bytes - freed * (not dry_run))


@dataclass(frozen=True)
class Copies:
    """Removes the bucket's copies of conversations that were removed from a directory, at whatever turn those are."""

    erased: Erased

    def remove_from(self, stored: StoredTree) -> None:
        erased = self.erased
        listed = conversations(stored.tree)
        gone = [(each.session, end) for each in erased.listed for end in each.ends if end in erased.ends]
        ids = _found_by_tokens(stored.tree, listed, [end for session, end in gone if not session])
        sessions = {each.session for each in erased.named if each.session}
        sessions_at_roots = {(session, id_of(root_of(end).key)) for session, end in gone if session}
        ends: set[Entry] = set()
        for each in listed:
            if each.session in sessions or (not each.session and each.id in ids):
                ends.update(each.ends)
            elif each.session:
                ends.update(end for end in each.ends if (each.session, root_of(end).key) in sessions_at_roots)
        remove_conversations(stored, listed, ends)


def _found_by_tokens(tree: PrefixTree, listed: Sequence[Conversation], ends: Sequence[Entry]) -> set[str]:
    """The ids of the bucket's conversations that are earlier or later turns of a directory's ends."""
    id_by_end = {end: each.id for each in listed for end in each.ends}
    ids: set[str] = set()
    for end in ends:
        for link in takewhile(lambda link: is_link(link) and link.state not in CACHED, end.lineage()):
            earlier = (each for each in _beside(tree, link) if _begins(link, each))
            ids.update(id_by_end[each] for each in earlier if each in id_by_end)
        later = (each for top in _beside(tree, end) if _begins(top, end) for each in top.subtree())
        if len(own := {id_by_end[each] for each in later if each in id_by_end}) == 1:  # Else it is a shared prefix.
            ids |= own
    return ids


def _beside(tree: PrefixTree, link: Entry) -> list[Entry]:
    """The bucket's entries in the place of one of a directory's."""
    if not link.token_ids:  # A keyed value may hang elsewhere there.
        return tree.find([id_of(link.key)])
    return [each for parent in tree.find([id_of(link.parent.key)] if link.parent else []) for each in links_of(parent)]


def _begins(longer: Entry, shorter: Entry) -> bool:
    same = id_of(longer.key) == id_of(shorter.key)
    return same or bool(shorter.token_ids and longer.token_ids.startswith(shorter.token_ids))
