"""Removing things from a cache directory, which running engines may be using."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from ..blocks.entry import CACHED, Entry
from ..blocks.keys import model_of
from ..blocks.manager import BlockManager
from ..blocks.tree import PrefixTree
from ..config import Config
from ..config.text import printable
from ..errors import UsageError
from ..tiers.directory import bytes_used
from ..tiers.quota import Quota
from ..transfer.machine import Machine
from .branches import is_link, links_of, root_of, title_of
from .inventory import (
    Conversation,
    Sharing,
    Snapshot,
    conversations,
    find,
    identity_of,
    links_to,
    read_entry,
    require_cache,
    sharing,
)
from .shared_states import Read, hand_over

Fits = Callable[[int], bool]  # Whether the tree, as it is now, can be stored in so many bytes.
Removal = Callable[[PrefixTree, Fits, Read], object]  # Changes a tree.


@dataclass(frozen=True)
class Removed:
    entries: int
    bytes: int
    in_use: int  # Entries that stay, because an engine is using them.
    directory_bytes: int


def drop_keys(keys: Iterable[bytes]) -> Removal:
    return lambda tree, fits, read: [tree.remove(entry) for entry in tree.find(keys)]


def _roots_of(tree: PrefixTree, model: str | None, identity: str | None) -> list[Entry]:
    roots = [root for root in tree.roots if model in (None, model_of(root))]
    if model is not None and not roots:
        names = ", ".join(sorted({printable(model_of(root)) for root in tree.roots})) or "none"
        raise UsageError(f"no model is called {model!r}; there are: {names}")
    chosen = [root for root in roots if identity is None or identity.lower() == identity_of(root)]
    if identity is not None and not chosen:
        raise UsageError(f"no identity is called {identity!r}: see `stats`")
    return chosen


def pruning(
    most_bytes: int | None, used_before_ns: int | None, model: str | None, identity: str | None = None
) -> Removal:
    """Least recently used first. With a model or an identity only its entries may go, and with no bound all of them."""

    def prune(tree: PrefixTree, fits: Fits, read: Read) -> None:
        def done() -> bool:
            if most_bytes is not None and not fits(most_bytes):
                return False
            if used_before_ns is not None:
                return not (victim := tree.policy.victim(0)) or victim.used_at >= used_before_ns
            return most_bytes is not None

        chosen = set(_roots_of(tree, model, identity))
        spared = [entry for root in tree.roots if root not in chosen for entry in root.subtree() if not entry.children]
        with tree.shielding(spared):
            while True:
                tree.evict_until(done, 0)
                # A useless leaf comes first whatever its age, and may hide older ones behind it.
                victim = tree.policy.victim(0)
                if not victim or not victim.rank or victim.rank[0] >= 0:
                    break
                tree.remove(victim)

    return prune


@dataclass
class Gone:
    """What `rm` took from a directory, by which the copies in its bucket are found."""

    ends: list[Entry] = field(default_factory=list)  # Of conversations that have no session.
    sessions: set[str] = field(default_factory=set)  # Those that were named, and so go under every model.
    sessions_by_root: dict[Entry, set[str]] = field(default_factory=dict)  # Those that went with a whole root.

    def __bool__(self) -> bool:
        return bool(self.ends or self.sessions or self.sessions_by_root)


class Removing:
    """`rm`'s removal. Afterwards, `shared` says what others still share of each conversation that was named."""

    def __init__(self, ids: Sequence[str], model: str | None, everything: bool, identity: str | None = None) -> None:
        self._ids, self._model, self._identity = ids, model, identity
        self._everything = everything
        self.shared: list[Sharing] = []
        self.gone = Gone()

    def __call__(self, tree: PrefixTree, fits: Fits, read: Read) -> None:
        listed = conversations(tree)
        named = list({each.id: each for each in (find(listed, wanted) for wanted in self._ids)}.values())
        roots = [] if self._model is None and self._identity is None else _roots_of(tree, self._model, self._identity)
        if self._everything:
            roots = list(tree.roots)
        ends = {end for each in named for end in each.ends}
        remove_conversations(tree, listed, ends, read, roots)
        left = [each for each in listed if each.ends[0].state in CACHED and each.ends[0] not in ends]
        self.shared = [sharing(each, left) for each in named]
        self.gone = Gone(sessions={each.session for each in named if each.session})
        for each in listed:
            if each.session:
                for root in {root_of(end) for end in each.ends}.intersection(roots):
                    self.gone.sessions_by_root.setdefault(root, set()).add(each.session)
            elif each.ends[0].state not in CACHED:
                self.gone.ends += each.ends


def remove_conversations(
    tree: PrefixTree, listed: Sequence[Conversation], ends: Collection[Entry], read: Read, roots: Iterable[Entry] = ()
) -> None:
    """Remove these ends of listed conversations, and these whole roots, with their titles."""
    titles = {end: title_of(end) for each in listed for end in each.ends}
    for root in roots:
        tree.remove(root)
    staying = links_to(end for end in titles if end not in ends)
    ends_of_threads = {end for each in listed if each.session for end in each.ends if end not in ends}
    for end in ends:
        _remove_branch(
            tree, end, _Others(staying, ends_of_threads, partial(hand_over, tree, staying=staying, read=read))
        )
    kept = {title for end, title in titles.items() if end.state in CACHED and end not in ends}
    _remove_titles(tree, kept, set(titles.values()) - kept)


@dataclass(frozen=True)
class _Others:
    """The conversations that are not being removed."""

    links: Collection[Entry] = ()
    ends_of_threads: Collection[Entry] = ()  # These stay even if all their tokens are a removed conversation's too.
    take_states_of: Callable[[Entry], None] = lambda chunk: None


def _remove_titles(tree: PrefixTree, kept: set[bytes], removed: set[bytes]) -> None:
    """An earlier turn leaves its title on what is now shared. `chat` keeps its messages under one, with no tokens."""
    for entry in [entry for entry in tree.entries.values() if entry.parent and entry.description]:
        if entry.description in removed or (entry.position and entry.description not in kept):
            tree.describe(entry, b"")
            if not entry.position:
                _remove_branch(tree, entry, _Others())


def _remove_branch(tree: PrefixTree, end: Entry, others: _Others) -> None:
    """Remove a conversation back to where it shares its entries with another."""
    for entry in list(end.lineage()):
        if entry.state not in CACHED:
            continue
        if entry in others.ends_of_threads or any(map(is_link, entry.children)):
            return
        for link in (entry, *_earlier_tails(entry, others)):
            others.take_states_of(link)
            tree.remove(link)


def _earlier_tails(chunk: Entry, others: _Others) -> list[Entry]:
    """The tails of a conversation's earlier turns, which a crash kept from being replaced by this chunk."""
    siblings = links_of(chunk.parent) if chunk.parent and chunk.token_ids else []
    tails = []
    for tail in siblings:
        if _goes_on_from(chunk, tail) and not links_of(tail) and tail not in others.ends_of_threads:
            is_shared = any(other in others.links and _goes_on_from(other, tail) for other in siblings)
            if not is_shared:
                tails.append(tail)
    return tails


def _goes_on_from(chunk: Entry, tail: Entry) -> bool:
    return bool(tail.token_ids) and tail.position < chunk.position and chunk.token_ids.startswith(tail.token_ids)


def _fits(tree: PrefixTree, block_bytes: int) -> Fits:
    return lambda most_bytes: tree.blocks <= Quota(most_bytes, block_bytes).most_blocks(tree.row_bytes)


def preview(path: Path, removal: Removal) -> Removed:
    snapshot = Snapshot(path)
    before = list(snapshot.tree.entries.values())
    removal(snapshot.tree, _fits(snapshot.tree, snapshot.header.block_bytes), partial(read_entry, path))
    gone = [entry for entry in before if entry.state not in CACHED and entry.size]
    return Removed(len(gone), sum(entry.size for entry in gone), 0, bytes_used(path))


def apply(
    path: Path, removal: Removal, *, wipe: bool = False, progress: Callable[[int], object] = lambda size: None
) -> Removed:
    """Remove, and give the space back. With `wipe`, nothing that is no longer cached stays readable."""
    require_cache(path)
    manager = BlockManager(Config(path, ram=0, disk_io="direct", warm=False), Machine(threads=False))

    def remove(tree: PrefixTree) -> None:
        removal(tree, _fits(tree, manager.block_bytes), partial(read_entry, path))

    try:
        gone, in_use = manager.compact(remove, wipe, progress)
    finally:
        manager.close()
    sizes = [entry.size for entry in gone if entry.size]
    return Removed(len(sizes), sum(sizes), in_use, bytes_used(path))
