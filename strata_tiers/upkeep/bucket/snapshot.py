"""What a bucket holds, as a prefix tree like a directory's. It lists every object, and reads all of the index."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

from ...blocks.entry import KEPT, PARTIAL, Entry
from ...blocks.keys import CHUNK, OPAQUE, ROOT, SIDE, STATE
from ...blocks.policy import Lru
from ...blocks.tree import PrefixTree
from ...conversations.prompt import TOKEN_BYTES
from ...remote import objects
from ...remote.client.requests import Requests
from ...remote.index.access import read_pages
from ...remote.index.pages import Branch, ListedSide, ListedState, Page
from ...remote.objects import DATA, INDEX, VALUES, data_beside, id_of, name_of
from ...tiers.record import Record
from ..place import EntryContent, OnBytes, no_progress
from .listing import Listing, folder_in, root_id_in
from .sense import BranchInPage, false_branches, images_between, is_sound_chunk, is_sound_root

_PAGES_AT_ONCE = 256
_UNKNOWN_MODEL = b"?"

PagePart = Branch | ListedState | ListedSide


class BucketSnapshot:
    """An entry's key is its id. Its blocks are single bytes: those of its objects, and its share of the index."""

    format_version = objects.FORMAT_VERSION
    counters: Counter[str] | None = None

    def __init__(self, requests: Requests) -> None:
        self.requests = requests
        self.listing = Listing(requests)
        self.tree = PrefixTree(Lru())
        self.pages: dict[str, Page] = {}
        self.names: dict[Entry, list[str]] = {}  # Of each entry's objects. Only a blob has several.
        self.carriers = defaultdict[Entry, set[Entry]](set)  # For a state's last piece, each chunk that it fits.
        self.broken: list[str] = []  # Pages, values and roots that cannot be read.
        self.false_parts = defaultdict[str, set[PagePart]](set)  # By page: what the rest of the bucket contradicts.

        for root_id in dict.fromkeys(map(root_id_in, self.listing.objects)):
            self._plant_root(root_id)
        self._read_pages()
        self._plant_pages()
        # Later pages name these, but their own page was crowded, and has forgotten their tokens.
        self.forgotten_chunks = [entry for entry in self.names if entry.kind == CHUNK and not entry.token_ids]
        self._read_forgotten_tokens()
        self._plant_values()
        self.broken_rows = len(self.broken) + len(self.false_parts)

    @property
    def stored_bytes(self) -> int:
        return self.listing.size_of(self.listing.objects)

    def totals(self) -> dict[str, int]:
        return {
            "objects": len(self.listing.objects),
            "stored_bytes": self.stored_bytes,
            "unnamed_bytes": self.listing.size_of(self.unnamed()),
        }

    def unnamed(self) -> list[str]:
        """Objects that nothing leads to. An upload that is under way has such too."""
        named = {name for names in self.names.values() for name in names}
        return [name for name in self.listing.objects if name not in named and name not in self.pages]

    def read_chunk_or_state(self, entry: Entry) -> EntryContent | None:
        found = self.listing.read(self.names[entry][0])
        if not found or not entry.parent:
            return None
        if entry.kind == CHUNK and not is_sound_chunk(found.record, entry.parent.position):
            return None
        return EntryContent(found.record, found.payload)

    def damaged(self, progress: OnBytes = no_progress) -> list[bytes]:
        owners = {name: entry for entry, names in self.names.items() for name in names}
        failed: dict[bytes, None] = {}
        replies = self.requests.each(map(self.requests.bucket.get, owners))
        for name, stored in zip(owners, replies, strict=True):
            if not self.listing.read(name, stored):
                failed[owners[name].key] = None
            progress(len(stored.data) if stored else 0)
        if not failed:
            return []
        # A running engine may have replaced or thinned some meanwhile.
        now = BucketSnapshot(self.requests).tree.entries
        return [key for key in failed if key in now]

    # Building the tree.

    def _names_in(self, folder: str) -> list[str]:
        return [name for name in self.listing.objects if folder_in(name) == folder]

    def _add(
        self, id: bytes, kind: int, parent: Entry | None, position: int, names: list[str], index_bytes: int = 0
    ) -> Entry:
        entry = Entry(self.listing.size_of(names) + index_bytes, block_bytes=1)
        entry.key = id
        entry.kind = kind
        entry.position = position
        self.names[entry] = names
        self.tree.add(entry, parent)
        return entry

    def _stamp(self, entry: Entry, parked_at: int) -> None:
        """Readers write nothing, so a bucket knows only when a conversation was last parked."""
        self.tree.touch(entry, parked_at)
        self.tree.mark_parked(entry, parked_at)

    def _plant_root(self, id: bytes) -> None:
        name = name_of(id, objects.ROOT)
        found = self.listing.read(name)
        if found and is_sound_root(found.record):
            root = self._add(id, ROOT, None, 0, [name])
            root.token_ids = found.record.token_ids
            root.media_hashes = found.record.media_hashes
            self.tree.describe(root, found.record.description)
        else:  # What lies under it is still of use to engines, which never read a root.
            if name in self.listing.objects:
                self.broken.append(name)
            root = self._add(id, ROOT, None, 0, [])
            root.token_ids = _UNKNOWN_MODEL
            root.media_hashes = id
        self.tree.set_flags(root, PARTIAL)

    def _read_pages(self) -> None:
        names = self._names_in(INDEX)
        for first in range(0, len(names), _PAGES_AT_ONCE):
            some = names[first : first + _PAGES_AT_ONCE]
            for name, read in zip(some, read_pages(self.requests, some), strict=True):
                if read.page:
                    self.pages[name] = read.page
                elif read.stored:
                    self.broken.append(name)

    def _plant_pages(self) -> None:
        """All chunks come before any state or side, so that a false one of those cannot take a chunk's id."""
        branches = [BranchInPage(name, page, branch) for name, page in self.pages.items() for branch in page.branches]
        false = false_branches(self.listing, branches)
        for each in false:
            self.false_parts[each.page_name].add(each.branch)
        branches = [each for each in branches if each not in false]
        branches.sort(key=lambda each: (each.page.start, -each.branch.parked_at))

        index_bytes = self._share_out_index(branches)
        hybrid_roots = {root_id_in(each.page_name) for each in branches if each.branch.states}
        for each in branches:
            # A model that has states can use no chunk unless a state follows it.
            flags = PARTIAL if root_id_in(each.page_name) in hybrid_roots else 0
            self._plant_chunks(each, index_bytes, flags)
        for each in branches:
            for state in each.branch.states:
                self._plant_state(each, state)
            for side in each.branch.sides:
                self._plant_side(each, side)

    def _share_out_index(self, branches: Sequence[BranchInPage]) -> Counter[bytes]:
        """A page's bytes are charged to the first chunk that each of its branches has in it."""
        index_bytes = Counter[bytes]()
        for each in branches:
            page = each.page
            first_id = each.branch.chunks[page.start // page.chunk_tokens]
            index_bytes[first_id] += math.ceil(self.listing.size_of([each.page_name]) / len(page.branches))
        return index_bytes

    def _plant_chunks(self, each: BranchInPage, index_bytes: Counter[bytes], flags: int) -> None:
        page = each.page
        branch = each.branch
        branch_end = page.end_of(branch)
        parent = self.tree.entries[root_id_in(each.page_name)]
        for depth, id in enumerate(branch.chunks):
            start = depth * page.chunk_tokens
            chunk = self.tree.entries.get(id)
            if not chunk:
                position = min(branch_end, start + page.chunk_tokens)
                chunk = self._add(id, CHUNK, parent, position, [data_beside(each.page_name, id)], index_bytes[id])
                self.tree.set_flags(chunk, flags)
                self._stamp(chunk, branch.parked_at)
            if start >= page.start:  # Of its path's earlier chunks a page has only the ids.
                offset = (start - page.start) * TOKEN_BYTES
                chunk.token_ids = branch.token_ids[offset : offset + page.chunk_tokens * TOKEN_BYTES]
                chunk.media_hashes = images_between(branch.media_hashes, start, chunk.position)
                self._stamp(chunk, branch.parked_at)
            parent = chunk
        if branch.title:
            self.tree.describe(parent, branch.title)

    def _chunk_at(self, each: BranchInPage, position: int) -> Entry:
        """The branch's chunk in which a state or a side lies."""
        return self.tree.entries[each.branch.chunks[(position - 1) // each.page.chunk_tokens]]

    def _is_taken(self, each: BranchInPage, id: bytes, kind: int, position: int) -> bool:
        """Whether the tree has this id for something else."""
        entry = self.tree.entries.get(id)
        if not entry:
            return False
        return (entry.kind, entry.position, self.names[entry]) != (kind, position, [data_beside(each.page_name, id)])

    def _plant_state(self, each: BranchInPage, state: ListedState) -> None:
        entries = self.tree.entries
        has_repeats = len(set(state.pieces)) < len(state.pieces)
        if has_repeats or any(self._is_taken(each, id, STATE, state.position) for id in state.pieces):
            self.false_parts[each.page_name].add(state)
            return
        carrier = self._chunk_at(each, state.position)
        last_id = state.pieces[-1]
        if last_id not in entries:
            names = [data_beside(each.page_name, id) for id in state.pieces]
            if self.listing.objects.keys().isdisjoint(names):  # It was thinned.
                return
            piece = carrier
            for id, name in zip(state.pieces, names, strict=True):
                piece = entries.get(id) or self._add(id, STATE, piece, state.position, [name])
                self.tree.set_flags(piece, PARTIAL)
            self.tree.set_flags(piece, KEPT if state.is_kept else 0)
        self._stamp(entries[last_id], each.branch.parked_at)
        self.carriers[entries[last_id]].add(carrier)

    def _plant_side(self, each: BranchInPage, side: ListedSide) -> None:
        if self._is_taken(each, side.id, SIDE, side.position):
            self.false_parts[each.page_name].add(side)
            return
        if side.id not in self.tree.entries:
            name = data_beside(each.page_name, side.id)
            self._add(side.id, SIDE, self._chunk_at(each, side.position), side.position, [name])
        self._stamp(self.tree.entries[side.id], each.branch.parked_at)

    def _read_forgotten_tokens(self) -> None:
        chunks = {self.names[chunk][0]: chunk for chunk in self.forgotten_chunks}
        for name, record in self.listing.headers(chunks).items():
            chunk = chunks[name]
            assert chunk.parent
            if record and record.position == chunk.position and is_sound_chunk(record, chunk.parent.position):
                chunk.token_ids = record.token_ids
                chunk.media_hashes = images_between(record.media_hashes, chunk.parent.position, chunk.position)

    def _plant_values(self) -> None:
        records: dict[str, Record] = {}
        piece_ids: dict[str, list[bytes]] = {}
        for name, record in self.listing.headers(self._names_in(VALUES)).items():
            if record and not record.flags & PARTIAL:
                records[name] = record
            elif value := self.listing.read(name):  # A blob's list of pieces, or a header that the network garbled.
                records[name] = value.record
                piece_ids[name] = [piece.id for piece in value.pieces()]
            else:
                self.broken.append(name)
        for name in sorted(records, key=lambda name: records[name].position):  # So parents come first.
            self._plant_value(name, records[name], piece_ids.get(name, []))

    def _plant_value(self, name: str, record: Record, piece_ids: Sequence[bytes]) -> None:
        entries = self.tree.entries
        root_id = root_id_in(name)
        id = id_of(record.key)
        if id in entries or any(piece_id in entries for piece_id in piece_ids):
            self.broken.append(name)
            return
        parent = entries.get(id_of(record.parent))
        if not parent or parent.kind != OPAQUE or root_id_in(self.names[parent][0]) != root_id:
            parent = entries[root_id]
        piece_names = [name_of(root_id, DATA, piece_id) for piece_id in piece_ids]
        value = self._add(id, OPAQUE, parent, record.position, [name, *piece_names])
        self._stamp(value, record.parked_at)
        self.tree.describe(value, record.description)
