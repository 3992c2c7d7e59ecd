"""What a cache directory holds, read without changing it."""

from __future__ import annotations

import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any

from .blocks.catalog_sync import plant
from .blocks.descriptions import unpack_facts, unpack_title
from .blocks.entry import PARTIAL, Entry
from .blocks.keys import STATE, model_of
from .blocks.policy import Lru
from .blocks.scrubbing import read_through
from .blocks.tree import PrefixTree
from .branches import attachments_of, group, is_link, links_of, shared_tokens, title_of
from .config import Config
from .conversations.prompt import equal_tokens
from .errors import ConfigError, StorageError, UsageError
from .tiers import history
from .tiers.catalog import read_snapshot
from .tiers.directory import CATALOG, check_usable, slab_files
from .tiers.disk import Disk
from .tiers.slabs import Slabs
from .transfer.machine import best_copier

ID_DIGITS, _IDENTITY_DIGITS = 12, 8
_SHORTEST_ID = 4


def id_of(end: Entry) -> str:
    return end.key.hex()[:ID_DIGITS]


def identity_of(root: Entry) -> str:
    return root.media_hashes.hex()[:_IDENTITY_DIGITS]


@dataclass(frozen=True)
class Conversation:
    """A path from a root to an end, with its dead branches. Its bytes include what it shares with others."""

    id: str
    model: str
    tokens: int
    states: int
    bytes: int
    used_at: float
    title: str
    identity: str
    branches: int
    ends: Sequence[Entry] = field(repr=False)  # The latest first.

    def report(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "ends"}


def _links_to(ends: Iterable[Entry]) -> set[Entry]:
    links: set[Entry] = set()
    for end in ends:
        links.update(list(takewhile(lambda link: link not in links, end.lineage())))
    return links


def entries_of(ends: Iterable[Entry]) -> set[Entry]:
    """All that some ends need, and all that hangs on that."""
    return {each for link in _links_to(ends) for each in (link, *attachments_of(link))}


def is_state(entry: Entry) -> bool:
    return entry.kind == STATE and not entry.flags & PARTIAL


def states_of(end: Entry) -> list[Entry]:
    """Those from which a conversation can resume. One at a shared prefix's end may hang on another branch's chunk."""
    states = []
    for link in filter(is_link, end.lineage()):
        assert link.parent
        for other in links_of(link.parent):
            reach = link.parent.position + equal_tokens(link.token_ids, 0, other.token_ids)
            states += [each for each in attachments_of(other) if is_state(each) and each.position <= reach]
    return states


def conversations(tree: PrefixTree) -> list[Conversation]:
    """The most recently used first."""
    found = []
    for root in tree.roots:
        weights = {link: _weight(link) for link in filter(is_link, root.subtree())} | {root: (0, 0)}
        for end, dead in group(root).items():
            if end.position:  # An adapter's note has no tokens.
                size, states = map(sum, zip(*map(weights.__getitem__, _links_to([end, *dead])), strict=True))
                used_at = max(each.used_at for one in (end, *dead) for each in (one, *attachments_of(one))) / 1e9
                title = unpack_title(next(filter(None, map(title_of, (end, *dead))), b""))
                facts = id_of(end), model_of(root), end.position, states, size, used_at, title, identity_of(root)
                found.append(Conversation(*facts, len(dead), [end, *dead]))
    return sorted(found, key=lambda each: -each.used_at)


def _weight(link: Entry) -> tuple[int, int]:
    """Its bytes and its states."""
    hanging = attachments_of(link)
    return link.size + sum(each.size for each in hanging), sum(map(is_state, hanging))


def find(listed: Sequence[Conversation], wanted: str) -> Conversation:
    """By the beginning of its id, or of a dead branch's."""
    if len(wanted) < _SHORTEST_ID:
        raise UsageError(f"give at least {_SHORTEST_ID} digits of an id, and not only {wanted!r}")
    found = [each for each in listed if any(id_of(end).startswith(wanted.lower()) for end in each.ends)]
    if len(found) != 1:
        raise UsageError(f"{len(found) or 'no'} conversations have an id that begins with {wanted!r}: see `ls`")
    return found[0]


@dataclass(frozen=True)
class Sharing:
    """How much of a conversation's beginning others have too."""

    id: str
    tokens: int
    others: list[str]  # The ids of those that have all those tokens.


def sharing(conversation: Conversation, listed: Iterable[Conversation]) -> Sharing:
    others = (each for each in listed if each.identity == conversation.identity and each.id != conversation.id)
    shared = {each.id: shared_tokens(conversation.ends[0], each.ends[0]) for each in others}
    most = max(shared.values(), default=0)
    return Sharing(conversation.id, most, [key for key, tokens in shared.items() if tokens == most > 0])


def differences(tree: PrefixTree, listed: Sequence[Conversation]) -> dict[str, dict[str, str]]:
    """For each identity, the facts that tell it from the others of its model's name."""
    in_use, by_model = {each.identity for each in listed}, defaultdict[str, dict[str, dict[str, str]]](dict)
    for root in sorted(tree.roots, key=lambda root: bool(root.description)):
        if identity_of(root) in in_use:
            by_model[model_of(root)][identity_of(root)] = unpack_facts(root.description)
    found: dict[str, dict[str, str]] = {}
    for identities in by_model.values():
        known = [facts for facts in identities.values() if facts]
        names = [name for name in sorted(set().union(*known)) if len({facts.get(name) for facts in known}) > 1]
        found |= {key: {name: facts.get(name, "unset") for name in names if facts} for key, facts in identities.items()}
    return found


def require_cache(path: Path) -> None:
    check_usable(path)
    if not (path / CATALOG).exists() and not slab_files(path):
        raise ConfigError(
            f"{path} is not a cache directory: " + ("it is empty" if path.exists() else "it does not exist")
        )


class Snapshot:
    def __init__(self, path: Path) -> None:
        require_cache(path)
        self.path, self.tree = path, PrefixTree(Lru())
        try:
            self.header, records, broken, self.version, counters = read_snapshot(path / CATALOG)
        except sqlite3.Error as error:
            raise StorageError(
                f"the catalog in {path} is damaged or missing ({error}): `verify --repair` starts a new one"
            ) from error
        plant(self.tree, records, self.header.block_bytes)
        self.counters, self.broken_rows = history.unpack(counters), broken + len(self.tree.removed)

    def damaged(self, progress: Callable[[int], object]) -> list[bytes]:
        """Read every block, and return the keys of the entries that fail."""
        slabs = Slabs(self.path, self.header.block_bytes, "direct", read_only=True)
        records = [entry.record for entry in self.tree.entries.values() if entry.record and entry.size]
        copier, failed = best_copier(Disk()), []
        try:
            for batch in read_through(slabs, copier, records, Config().io_timeout_s):
                failed += [record for record, payload in batch if not payload]
                progress(sum(record.size for record, _ in batch))
        finally:
            copier.close()
            slabs.close()
        # No lease was held, so a running engine may have evicted or moved some meanwhile.
        now = Snapshot(self.path).tree.entries if failed else {}
        return [
            each.key
            for each in failed
            if each.key in now and (kept := now[each.key].record) and kept.places == each.places
        ]
