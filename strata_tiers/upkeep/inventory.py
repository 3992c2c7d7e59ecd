"""What a cache directory holds, read without changing it."""

from __future__ import annotations

import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Any

from ..blocks.catalog_sync import plant
from ..blocks.descriptions import unpack_facts
from ..blocks.entry import PARTIAL, Entry
from ..blocks.keys import STATE, model_of
from ..blocks.policy import Lru
from ..blocks.scrubbing import read_through
from ..blocks.tree import PrefixTree
from ..config import Config
from ..conversations.prompt import equal_tokens
from ..errors import ConfigError, StorageError, UsageError
from ..remote.objects import Object
from ..tiers import history
from ..tiers.catalog import read_snapshot
from ..tiers.directory import CATALOG, check_usable, slab_files
from ..tiers.disk import Disk
from ..tiers.ram import memory_at
from ..tiers.slabs import Slabs
from ..transfer.machine import best_copier
from .branches import attachments_of, is_link, links_of, shared_tokens
from .sessions import Line, sessions, title_of_lines

ID_DIGITS, _IDENTITY_DIGITS = 12, 8
_SHORTEST_ID = 4


def id_of(end: Entry) -> str:
    return end.key.hex()[:ID_DIGITS]


def identity_of(root: Entry) -> str:
    return root.media_hashes.hex()[:_IDENTITY_DIGITS]


@dataclass(frozen=True)
class Thread:
    """A subagent or a side request of a session, or an earlier main thread. It is removed only with its session."""

    kind: str
    model: str
    tokens: int
    states: int
    bytes: int
    used_at: float
    title: str
    identity: str
    branches: int


@dataclass(frozen=True)
class Conversation:
    """A path from a root to an end, with its dead branches. Its bytes include what it shares with others.

    For a client's session, that path is the main thread. The states, the bytes, the time and the dead branches then
    cover its other threads too.
    """

    id: str
    model: str
    tokens: int
    states: int
    bytes: int
    used_at: float
    title: str
    identity: str
    branches: int
    ends: Sequence[Entry] = field(repr=False)  # The latest of the main thread first.
    session: str = ""  # A digest of the client's id, if it has one.
    threads: Sequence[Thread] = ()  # All but the main one.

    def report(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if name != "ends"}
        return fields | {"threads": [asdict(thread) for thread in self.threads]}


def links_to(ends: Iterable[Entry]) -> set[Entry]:
    links: set[Entry] = set()
    for end in ends:
        links.update(list(takewhile(lambda link: link not in links, end.lineage())))
    return links


def entries_of(ends: Iterable[Entry]) -> set[Entry]:
    """All that some ends need, and all that hangs on that."""
    return {each for link in links_to(ends) for each in (link, *attachments_of(link))}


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
    weigh = cache(_weight)  # Many conversations share the links of a system prompt.
    found = [_conversation(lines, weigh) for lines in sessions(tree.roots)]
    return sorted(found, key=lambda each: -each.used_at)


@dataclass(frozen=True)
class _Weight:
    bytes: int
    states: int


def _weight(link: Entry) -> _Weight:
    if not is_link(link):  # A root, whose own bytes are no conversation's.
        return _Weight(0, 0)
    hanging = attachments_of(link)
    return _Weight(link.size + sum(each.size for each in hanging), sum(map(is_state, hanging)))


def _summary(lines: Sequence[Line], weigh: Callable[[Entry], _Weight]) -> Thread:
    """The first line's name and length, with the totals of them all."""
    first, ends = lines[0], [end for line in lines for end in line.ends]
    weights = [weigh(link) for link in links_to(ends)]
    return Thread(
        kind=first.kind,
        model=model_of(first.root),
        tokens=first.ends[0].position,
        states=sum(weight.states for weight in weights),
        bytes=sum(weight.bytes for weight in weights),
        used_at=max(each.used_at for end in ends for each in (end, *attachments_of(end))) / 1e9,
        title=title_of_lines(lines),
        identity=identity_of(first.root),
        branches=len(ends) - len(lines),
    )


def _conversation(lines: Sequence[Line], weigh: Callable[[Entry], _Weight]) -> Conversation:
    main, whole = lines[0], _summary(lines, weigh)
    return Conversation(
        id=id_of(main.ends[0]),
        model=whole.model,
        tokens=whole.tokens,
        states=whole.states,
        bytes=whole.bytes,
        used_at=whole.used_at,
        title=whole.title,
        identity=whole.identity,
        branches=whole.branches,
        ends=[end for line in lines for end in line.ends],
        session=main.thread.session.hex() if main.thread else "",
        threads=[_summary([line], weigh) for line in lines[1:]],
    )


def find(listed: Sequence[Conversation], wanted: str) -> Conversation:
    """By the beginning of its id, or of the id that one of its dead branches or threads once had."""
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
    in_use = {each.identity for each in listed} | {thread.identity for each in listed for thread in each.threads}
    by_model = defaultdict[str, dict[str, dict[str, str]]](dict)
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


def read_entry(path: Path, entry: Entry) -> Object | None:
    """None if it is damaged, or cannot be read now."""
    if not entry.record:
        return None
    slabs, copier = Slabs(path, entry.block_bytes, "direct", read_only=True), best_copier(Disk())
    try:
        for ((record, payload),) in read_through(slabs, copier, [entry.record], Config().io_timeout_s):
            if payload:
                blocks = b"".join(memory_at(address, entry.block_bytes).tobytes() for address in payload.addresses)
                return Object(record, memoryview(blocks)[: record.size])
        return None
    except StorageError:
        return None
    finally:
        copier.close()
        slabs.close()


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
