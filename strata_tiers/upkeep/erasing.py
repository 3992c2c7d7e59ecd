"""The removal of `rm`: whole conversations with their titles, back to where they share entries with others."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from ..blocks.entry import CACHED, PARTIAL, Entry
from ..blocks.keys import OPAQUE
from ..blocks.walking import is_link, links_to, root_of
from .branches import links_of, title_of
from .inventory import ListedConversation, Sharers, Sharing, conversations, find_all, roots_of
from .place import StoredTree
from .shared_states import hand_over


@dataclass(frozen=True)
class Erased:
    """What `rm` took from a tree. Removed entries still know their parents and their tokens."""

    listed: Sequence[ListedConversation] = ()  # Every conversation that the tree had before.
    named: Sequence[ListedConversation] = ()  # Those whose ids were given.
    ends: Collection[Entry] = ()  # Of those, and of all that went with a whole model.
    titles: Mapping[Entry, bytes] = field(default_factory=dict)  # Of each listed end, as it was before.
    entries: Sequence[Entry] = ()  # All that went, with states and sides.

    @property
    def staying_ends(self) -> list[Entry]:
        return [end for each in self.listed for end in each.ends if end not in self.ends]

    @property
    def loose_chunks(self) -> list[Entry]:
        """Keyed chunks that an engine stored in no chain. They hold KV, but no conversation lists them."""
        values = (entry for entry in self.entries if entry.kind == OPAQUE and not entry.flags & PARTIAL)
        return [value for value in values if value.size and not value.position]


class Erasing:
    """Afterwards `erased` says what went, and `shared` what others still have of each conversation that was named."""

    def __init__(
        self,
        ids: Sequence[str] = (),
        *,
        model: str | None = None,
        identity: str | None = None,
        everything: bool = False,
    ) -> None:
        self._ids = ids
        self._model = model
        self._identity = identity
        self._everything = everything
        self.erased = Erased()
        self.shared: list[Sharing] = []

    def remove_from(self, stored: StoredTree) -> None:
        listed = conversations(stored.tree)
        named = find_all(listed, self._ids)
        roots = self._whole_roots(stored)
        ends = {end for each in named for end in each.ends}
        titles = _titles_of(listed)
        before = list(stored.tree.entries.values())
        remove_conversations(stored, listed, ends, roots=roots)
        if roots:
            ends.update(end for end in titles if root_of(end) in roots)
        self.erased = Erased(listed, named, ends, titles, [entry for entry in before if entry.state not in CACHED])
        if named:
            sharers = Sharers(listed, without=ends)
            self.shared = [sharers.of(each.id, each.ends) for each in named]

    def _whole_roots(self, stored: StoredTree) -> set[Entry]:
        chosen = roots_of(stored.tree, self._model, self._identity)  # This refuses an unknown name, also with --all.
        if self._everything:
            return set(stored.tree.roots)
        if self._model is None and self._identity is None:
            return set()
        return set(chosen)


def remove_conversations(
    stored: StoredTree,
    listed: Sequence[ListedConversation],
    ends: Collection[Entry],
    *,
    roots: Iterable[Entry] = (),
    spared: Iterable[Entry] = (),
) -> None:
    """Remove these ends of listed conversations, and these whole roots, with their titles. Spared links stay."""
    titles = _titles_of(listed)
    for root in roots:
        stored.tree.remove(root)
    staying_links = links_to(end for end in titles if end not in ends)
    # A thread's end stays even if all its tokens are a removed conversation's too.
    ends_of_threads = {end for each in listed if each.session for end in each.ends if end not in ends}
    cutter = _Cutter(stored, staying_links, spared=ends_of_threads.union(spared))
    for end in ends:
        cutter.remove_branch(end)
    kept_titles = {title for end, title in titles.items() if end.state in CACHED and end not in ends}
    _remove_titles(stored, kept_titles, removed=set(titles.values()) - kept_titles)


def _titles_of(listed: Sequence[ListedConversation]) -> dict[Entry, bytes]:
    return {end: title_of(end) for each in listed for end in each.ends}


def _remove_titles(stored: StoredTree, kept: set[bytes], removed: set[bytes]) -> None:
    """An earlier turn may have left its title on a chunk that is now shared, and so stays."""
    described = [entry for entry in stored.tree.entries.values() if entry.parent and entry.description]
    for entry in described:
        if entry.position:
            if entry.description not in kept:
                stored.tree.describe(entry, b"")
        elif entry.description in removed:  # An adapter's note on that conversation, such as `chat`'s messages.
            stored.tree.describe(entry, b"")
            _Cutter(stored).remove_branch(entry)


@dataclass(frozen=True)
class _Cutter:
    stored: StoredTree
    # The paths of the conversations that are not being removed. A shared state may be handed over to these links.
    staying_links: Collection[Entry] = ()
    # A cut stops by itself at a link from which another conversation goes on. It also stops at these, though nothing
    # goes on from them: the end of another thread, or in a bucket a prefix of a chat that stays in the directory.
    spared: Collection[Entry] = ()

    def remove_branch(self, end: Entry) -> None:
        """Remove a conversation back to where it shares its entries with another."""
        for link in list(end.lineage()):
            if link.state not in CACHED:
                continue
            if link in self.spared or any(map(is_link, link.children)):
                return
            for chunk in (link, *self._earlier_tails(link)):
                hand_over(self.stored, chunk, self.staying_links)
                self.stored.tree.remove(chunk)

    def _earlier_tails(self, chunk: Entry) -> list[Entry]:
        """The tails of a conversation's earlier turns, which a crash kept from being replaced by this chunk."""
        if not chunk.parent or not chunk.token_ids:
            return []
        siblings = links_of(chunk.parent)
        tails = []
        for tail in siblings:
            if _goes_on_from(chunk, tail) and not links_of(tail) and tail not in self.spared:
                is_shared = any(other in self.staying_links and _goes_on_from(other, tail) for other in siblings)
                if not is_shared:
                    tails.append(tail)
        return tails


def _goes_on_from(chunk: Entry, tail: Entry) -> bool:
    return bool(tail.token_ids) and tail.position < chunk.position and chunk.token_ids.startswith(tail.token_ids)
