"""`export`: chooses the entries of some conversations, and streams them from a directory into one file."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import IO

from ..blocks.descriptions import unpack_row_sizes, unpack_thread
from ..blocks.entry import KEPT, PARTIAL, Entry
from ..blocks.tree import PrefixTree
from ..blocks.walking import deepest_of, is_link, is_note, root_of
from ..conversations.index import start_of, state_chain
from ..errors import StorageError
from ..tiers.ram import memory_at
from ..tiers.record import Record
from .branches import title_of
from .directory import DirectoryPlace, read_batches
from .export_file import ExportWriter
from .inventory import ListedConversation, conversations, entries_of, find_all, states_of
from .place import OnBytes
from .shared_states import follows_from


@dataclass(frozen=True)
class _Selection:
    conversations: Sequence[ListedConversation]
    titles: Mapping[Entry, bytes]  # Of their ends, and of adapters' notes on them.
    own: set[Entry]  # The paths to those, with their states and sides.
    borrowed_states: set[Entry]  # States that they can resume from, but which hang on another conversation's chunk.

    @property
    def ends(self) -> list[Entry]:
        """What the manager's lookup leases."""
        return [*deepest_of(self.own), *self.borrowed_states]


def _select(tree: PrefixTree, ids: Sequence[str]) -> _Selection:
    named = find_all(conversations(tree), ids)
    titles = {end: title_of(end) for each in named for end in each.ends}
    wanted = set(titles.values()) - {b""}
    sessions = {thread.session for thread in map(unpack_thread, wanted) if thread}
    for entry in tree.entries.values():
        if entry.description and is_note(entry):
            thread = unpack_thread(entry.description)
            if entry.description in wanted or (thread and thread.session in sessions):
                titles[entry] = entry.description
    own = entries_of(titles)
    borrowed = {state for each in named for state in states_of(each.ends[0]) if state not in own}
    return _Selection(named, titles, own, borrowed)


@contextmanager
def open_export(place: DirectoryPlace, ids: Sequence[str]) -> Iterator[Export]:
    """Running engines go on meanwhile, but cannot evict or overwrite what is being exported."""
    with closing(place.open_manager()) as manager, manager.lease() as lease:
        selection = manager.lookup(lambda get: manager.upkeep.survey(lambda tree: _select(tree, ids)), lease)
        yield Export(place, manager.block_bytes, selection)


class Export:
    def __init__(self, place: DirectoryPlace, block_bytes: int, selection: _Selection) -> None:
        self._place = place
        self._block_bytes = block_bytes
        self._titles = selection.titles
        self.conversations = selection.conversations
        self._parents = {entry: entry.parent for entry in selection.own}
        for state in selection.borrowed_states:
            self._take_along(state_chain(state), selection.own)
        self._entries = _in_file_order(self._parents)
        self.payload_bytes = sum(entry.size for entry in self._entries)

    def _take_along(self, pieces: Sequence[Entry], own: set[Entry]) -> None:
        """Hang a borrowed state on an exported chunk. The chunk that has it now holds another conversation's words."""
        first = pieces[0]
        assert first.parent and first.parent.parent and first.record
        row_sizes = unpack_row_sizes(root_of(first).description)
        for chunk in first.parent.parent.children if row_sizes else ():
            if chunk in own and is_link(chunk) and start_of(chunk) < first.position <= chunk.position:
                rows = self._place.read(chunk)
                if rows and follows_from(first.record, rows, row_sizes):
                    self._parents.update((piece, piece.parent) for piece in pieces)
                    self._parents[first] = chunk
                    return

    def _record_of(self, entry: Entry) -> Record:
        """Without what concerns only this directory, and without the titles that other conversations have left."""
        parent = self._parents[entry]
        return entry.to_record(places=b"")._replace(
            parent=parent.key if parent else b"",
            flags=entry.flags & (PARTIAL | KEPT),
            cohort=0,
            description=self._titles.get(entry, b"") if parent else entry.description,
        )

    def write_to(self, file: IO[bytes], progress: OnBytes) -> None:
        block_bytes = self._block_bytes
        writer = ExportWriter(file, block_bytes, [self._record_of(entry) for entry in self._entries])
        stored = [entry.record for entry in self._entries if entry.record and entry.size]
        with closing(read_batches(self._place.path, block_bytes, stored)) as batches:
            for batch in batches:
                for record, payload in batch:
                    if not payload:
                        raise StorageError(f"a block in {self._place.path} is damaged: run `verify --repair` first")
                    sizes = [min(block_bytes, record.size - start) for start in range(0, record.size, block_bytes)]
                    blocks = [
                        memory_at(address, size).data for address, size in zip(payload.addresses, sizes, strict=True)
                    ]
                    writer.write(record.key, blocks)
                    progress(record.size)


def _in_file_order(parents: Mapping[Entry, Entry | None]) -> list[Entry]:
    """Depth first, the smallest branch of a fork first, and the states and sides after all links.

    Cutting chunks to another size holds some rows at each fork that has branches left (recutting.py). In this order,
    few such forks are open at once. And a state comes only after the chunk on which it will hang.
    """
    children = defaultdict[Entry | None, list[Entry]](list)
    for entry in sorted(parents, key=lambda entry: entry.key):
        children[parents[entry]].append(entry)
    parents_first = list(children[None])
    for entry in parents_first:  # The list grows as it is walked.
        parents_first += children[entry]
    sizes: dict[Entry, int] = {}
    for entry in reversed(parents_first):
        sizes[entry] = 1 + sum(sizes[child] for child in children[entry])

    depth_first = []
    stack = list(children[None])
    while stack:
        entry = stack.pop()
        depth_first.append(entry)
        stack += sorted(children[entry], key=lambda child: -sizes[child])
    return sorted(depth_first, key=lambda entry: entry.parent is not None and not is_link(entry))
