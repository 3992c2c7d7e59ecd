"""Applies a removal to a bucket: the pages forget what the tree has lost, and then its objects are deleted."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile

from ...blocks.entry import CACHED, KEPT, Entry
from ...blocks.keys import STATE
from ...blocks.walking import root_of
from ...conversations.index import path_to, state_chain
from ...conversations.prompt import TOKEN_BYTES
from ...remote.index.access import PageChain, change_page, joined_media, joined_tokens
from ...remote.index.encoding import pack_page
from ...remote.index.pages import Branch, ListedState, Page, chunks_per_page
from ..branches import links_of
from ..erasing import Erased
from ..inventory import is_state
from ..place import Removal, Removed, StoredTree
from .snapshot import BucketSnapshot, PagePart
from .unnamed import leftovers


def apply(snapshot: BucketSnapshot, removal: Removal, erased: Erased | None, *, dry_run: bool) -> Removed:
    """The index forgets first, so that no reader is led to an object that has gone.

    What is damaged goes too, and so do some unnamed objects: `leftovers` says which, and what `erased` is.
    """
    listing = snapshot.listing
    gone, edit = _remove_from_tree(snapshot, removal)

    changes = {name: partial(edit.of_page, name) for name in snapshot.pages}
    new_pages = {name: changes[name](page) for name, page in snapshot.pages.items()}
    new_pages = {name: page for name, page in new_pages.items() if page != snapshot.pages[name]}

    retired = {id for page in new_pages.values() for id in page.retired}
    named = [name for entry in reversed(gone) for name in snapshot.names[entry]]  # Children before their parents.
    names = list(dict.fromkeys([*named, *leftovers(snapshot, gone, retired, erased), *snapshot.broken]))

    new_pages_bytes = sum(len(pack_page(name, page)) for name, page in new_pages.items() if page.branches)
    freed = listing.size_of(names) + listing.size_of(new_pages) - new_pages_bytes
    left = snapshot.stored_bytes
    if not dry_run:
        for name in new_pages:
            change_page(snapshot.requests, name, changes[name])
        snapshot.requests.delete(names)
        left -= freed
    return Removed(sum(name in listing.objects for name in names), freed, in_use=0, directory_bytes=left)


@dataclass(frozen=True)
class _IndexEdit:
    """What a removal means for the pages. It also fits a page that an engine has changed since the snapshot."""

    gone_ids: Collection[bytes]
    gone_titles: Collection[bytes]
    moved_states: Mapping[bytes, Sequence[ListedState]]  # By the id of the chunk that has taken them over.
    false_parts: Mapping[str, Collection[PagePart]]  # By page.
    forgotten: Mapping[str, Branch]  # By page: a conversation that stays and runs through it, but is not listed there.

    def of_page(self, name: str, page: Page) -> Page:
        """Not by `with_branches`, with which a crowded page could forget a conversation that is meant to stay."""
        false_parts = self.false_parts.get(name, ())
        rests = [self._rest_of(page, branch, false_parts) for branch in page.branches if branch not in false_parts]
        branches = [rest for rest in dict.fromkeys(rests) if rest.token_ids]
        if not branches and name in self.forgotten:  # An empty page is deleted, and a search would stop at the gap.
            branches = [self.forgotten[name]]
        return replace(page, branches=tuple(branches))

    def _rest_of(self, page: Page, branch: Branch, false_parts: Collection[PagePart]) -> Branch:
        chunks = list(takewhile(lambda id: id not in self.gone_ids, branch.chunks))
        branch = page.cut(branch, len(chunks), len(chunks) * page.chunk_tokens)
        states = {state.position: state for id in chunks for state in self.moved_states.get(id, ())}
        for state in branch.states:
            if state not in false_parts and not any(id in self.gone_ids for id in state.pieces):
                states[state.position] = state
        sides = takewhile(lambda side: side.id not in self.gone_ids and side not in false_parts, branch.sides)
        title = b"" if branch.title in self.gone_titles else branch.title
        return replace(branch, states=tuple(sorted(states.values())), sides=tuple(sides), title=title)


def _remove_from_tree(snapshot: BucketSnapshot, removal: Removal) -> tuple[list[Entry], _IndexEdit]:
    """Returns the entries whose objects are to go, parents first."""
    tree = snapshot.tree
    parents_before = {entry: entry.parent for entry in snapshot.names if entry.kind == STATE}
    removal.remove_from(StoredTree(tree, lambda most_bytes: tree.blocks <= most_bytes, snapshot.read_chunk_or_state))

    shared = _shared_states(snapshot)
    gone = [entry for entry in snapshot.names if entry.state not in CACHED and entry not in shared]
    titles_before = {branch.title for page in snapshot.pages.values() for branch in page.branches}
    titles_now = {entry.description for entry in tree.entries.values()}
    return gone, _IndexEdit(
        gone_ids={entry.key for entry in gone},
        gone_titles=titles_before - titles_now,
        moved_states=_moved_states(parents_before),
        false_parts=snapshot.false_parts,
        forgotten=_forgotten_branches(snapshot),
    )


def _forgotten_branches(snapshot: BucketSnapshot) -> dict[str, Branch]:
    """For each page that has forgotten conversations which stay and go on past it, a branch for one of them."""
    branches = {}
    for chunk in snapshot.forgotten_chunks:
        if chunk.state not in CACHED or not links_of(chunk):
            continue
        path = path_to(chunk)
        chunk_tokens = path[0].position
        page_chunks = chunks_per_page(chunk_tokens)
        in_page = path[-page_chunks:]
        token_ids = joined_tokens(in_page)
        if len(path) % page_chunks == 0 and len(token_ids) == page_chunks * chunk_tokens * TOKEN_BYTES:
            name = PageChain.of_path(root_of(chunk).key, chunk_tokens, path).names[-1]
            ids = tuple(each.key for each in path)
            branches[name] = Branch(ids, token_ids, joined_media(in_page), parked_at=chunk.parked_at)
    return branches


def _shared_states(snapshot: BucketSnapshot) -> set[Entry]:
    """The pieces of states that went only with the chunk on which the tree hung them, and fit a chunk that stays.

    Such is a system prompt's state, which the branches of several chats list.
    """
    pieces: set[Entry] = set()
    for last, carriers in snapshot.carriers.items():
        chain = state_chain(last)
        host = chain[0].parent
        if host and host.state not in CACHED and any(chunk.state in CACHED for chunk in carriers):
            pieces.update(chain)
    return pieces


def _moved_states(parents_before: Mapping[Entry, Entry | None]) -> dict[bytes, list[ListedState]]:
    """The states that `hand_over` has moved, by the id of their new chunk."""
    moved = defaultdict[bytes, list[ListedState]](list)
    for first, parent_before in parents_before.items():
        if first.state in CACHED and first.parent and first.parent is not parent_before:
            for last in filter(is_state, first.subtree()):
                pieces = tuple(piece.key for piece in state_chain(last))
                moved[first.parent.key].append(ListedState(last.position, pieces, is_kept=bool(last.flags & KEPT)))
    return moved
