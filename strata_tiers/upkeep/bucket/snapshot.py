"""What a bucket holds, as a prefix tree like a directory's. It lists every object, and reads all of the index."""

from __future__ import annotations

from collections import Counter, defaultdict

from ...blocks.entry import KEPT, PARTIAL, Entry
from ...blocks.keys import CHUNK, OPAQUE, ROOT, SIDE, STATE
from ...blocks.policy import Lru
from ...blocks.tree import PrefixTree
from ...conversations.prompt import TOKEN_BYTES
from ...remote import objects
from ...remote.client.bucket import Stored
from ...remote.client.requests import Requests
from ...remote.index.access import read_pages
from ...remote.index.pages import Branch, Page
from ...remote.objects import DATA, HEADER_BYTES, INDEX, NAME, VALUES, Object, id_of, name_of
from ...tiers.catalog import Record
from ..place import EntryContent, OnBytes, no_progress

_AT_ONCE = 256


class BucketSnapshot:
    """An entry's key is its id. Its blocks are single bytes: those of its objects, and its share of the index."""

    format_version = objects.FORMAT_VERSION
    counters: Counter[str] | None = None

    def __init__(self, requests: Requests) -> None:
        self.requests, self.tree = requests, PrefixTree(Lru())
        self.listed = {each.name: each for each in requests.listing(objects.TOP) if NAME.fullmatch(each.name)}
        self.pages: dict[str, Page] = {}
        self.names: dict[Entry, list[str]] = {}
        self.carriers = defaultdict[Entry, set[Entry]](set)  # For a state's last piece, each chunk that it fits.
        self.broken: list[str] = []  # Pages, values and roots that cannot be read.
        by_root = defaultdict[bytes, defaultdict[str, list[str]]](lambda: defaultdict(list))
        for name in self.listed:
            _, digits, folder = name.split("/")[:3]
            by_root[bytes.fromhex(digits)][folder].append(name)
        for root_id, folders in by_root.items():
            root = self._plant_root(root_id)
            self._plant_pages(root, folders[INDEX])
            self._plant_values(root, folders[VALUES])
        self.broken_rows = len(self.broken)

    @property
    def stored_bytes(self) -> int:
        return sum(each.size for each in self.listed.values())

    def totals(self) -> dict[str, int]:
        unnamed_bytes = sum(self.listed[name].size for name in self.unnamed())
        return {"objects": len(self.listed), "stored_bytes": self.stored_bytes, "unnamed_bytes": unnamed_bytes}

    def unnamed(self) -> list[str]:
        """Objects that nothing leads to. An upload that is under way has such too."""
        named = {name for names in self.names.values() for name in names}
        return [name for name in self.listed if name not in named and name not in self.pages]

    def _add(
        self, key: bytes, kind: int, parent: Entry | None, position: int, names: list[str], more: int = 0
    ) -> Entry:
        entry = Entry(more + sum(self.listed[name].size for name in names if name in self.listed), 1)
        entry.key, entry.kind, entry.position, self.names[entry] = key, kind, position, names
        self.tree.add(entry, parent)
        return entry

    def read(self, name: str, stored: Stored | None = None) -> Object | None:
        """None if it is missing, or wrong both times that it is read."""
        for _ in range(2):
            if not (stored := stored or self.requests.read([name])[0]):
                break
            if (found := Object.parse(name, stored.data)) and found.is_intact:
                return found
            stored = None
        return None

    def read_entry(self, entry: Entry) -> EntryContent | None:
        found = self.read(self.names[entry][0])
        return EntryContent(found.record, found.payload) if found else None

    def _plant_root(self, id: bytes) -> Entry:
        name = name_of(id, objects.ROOT)
        found = self.read(name)
        self.broken += [name] * (name in self.listed and not found)
        root = self._add(id, ROOT, None, 0, [name] * bool(found))
        root.token_ids, root.media_hashes = (found.record.token_ids, found.record.media_hashes) if found else (b"?", id)
        self.tree.describe(root, found.record.description if found else b"")
        self.tree.set_flags(root, PARTIAL)
        return root

    def _plant_pages(self, root: Entry, names: list[str]) -> None:
        branches: list[tuple[Page, Branch, int]] = []
        for at in range(0, len(names), _AT_ONCE):
            some = names[at : at + _AT_ONCE]
            for name, read in zip(some, read_pages(self.requests, some), strict=True):
                stored, page = read.stored, read.page
                self.broken += [name] * bool(stored and not page)
                if page:
                    self.pages[name] = page
                    branches += [
                        (page, each, -(-self.listed[name].size // len(page.branches))) for each in page.branches
                    ]
        shares = defaultdict[bytes, int](int)
        for page, branch, share in branches:
            shares[branch.chunks[page.start // page.chunk_tokens]] += share
        has_states = any(branch.states for _, branch, _ in branches)
        for page, branch, _ in sorted(branches, key=lambda each: (each[0].start, -each[1].parked_at)):
            self._plant_chunks(root, page, branch, shares, PARTIAL * has_states)
            self._plant_attachments(root, page, branch)

    def _plant_chunks(self, root: Entry, page: Page, branch: Branch, shares: dict[bytes, int], flags: int) -> None:
        """A chunk whose own page has forgotten it has no tokens."""
        entries, step, end = self.tree.entries, page.chunk_tokens, page.end_of(branch)
        known = next((at for at in range(len(branch.chunks), 0, -1) if branch.chunks[at - 1] in entries), 0)
        for depth in range(min(known, page.start // step), len(branch.chunks)):
            id, parent = branch.chunks[depth], entries[branch.chunks[depth - 1]] if depth else root
            if id not in entries:
                self._add(id, CHUNK, parent, min(end, (depth + 1) * step), [name_of(root.key, DATA, id)], shares[id])
                self.tree.set_flags(entries[id], flags)
            if (at := (depth * step - page.start) * TOKEN_BYTES) >= 0:
                entries[id].token_ids = branch.token_ids[at : at + step * TOKEN_BYTES]
            self._stamp(entries[id], branch.parked_at)
        if branch.title:
            self.tree.describe(entries[branch.chunks[-1]], branch.title)

    def _plant_attachments(self, root: Entry, page: Page, branch: Branch) -> None:
        entries = self.tree.entries
        chains = [(STATE, each.position, each.pieces, KEPT * each.is_kept) for each in branch.states]
        for kind, position, ids, flags in [*chains, *((SIDE, each.position, (each.id,), 0) for each in branch.sides)]:
            link = carrier = entries[branch.chunks[(position - 1) // page.chunk_tokens]]
            if ids[-1] not in entries:
                names = [name_of(root.key, DATA, id) for id in ids]
                if kind == STATE and self.listed.keys().isdisjoint(names):  # It was thinned.
                    continue
                for id, name in zip(ids, names, strict=True):
                    link = entries.get(id) or self._add(id, kind, link, position, [name])
                    self.tree.set_flags(link, flags if id == ids[-1] else PARTIAL)
            self._stamp(entries[ids[-1]], branch.parked_at)
            if kind == STATE:
                self.carriers[entries[ids[-1]]].add(carrier)

    def _stamp(self, entry: Entry, parked_at: int) -> None:
        """Readers write nothing, so a bucket knows only when a conversation was last parked."""
        self.tree.touch(entry, parked_at)
        self.tree.mark_parked(entry, parked_at)

    def _plant_values(self, root: Entry, names: list[str]) -> None:
        found: list[tuple[Record, list[str]]] = []
        sizes = [min(HEADER_BYTES, self.listed[name].size) for name in names]
        for name, stored in zip(names, self.requests.each(map(self.requests.bucket.get, names, sizes)), strict=True):
            value = stored and Object.parse(name, stored.data, whole=False)
            if stored and (not value or value.record.flags & PARTIAL):
                value = self.read(name)
                self.broken += [name] * (not value)
            if value:
                found.append((value.record, [name, *(name_of(root.key, DATA, piece.id) for piece in value.pieces())]))
        for record, own in sorted(found, key=lambda each: each[0].position):
            parent = self.tree.entries.get(id_of(record.parent), root)
            self._stamp(entry := self._add(id_of(record.key), OPAQUE, parent, record.position, own), record.parked_at)
            self.tree.describe(entry, record.description)

    def damaged(self, progress: OnBytes = no_progress) -> list[bytes]:
        """Read every object that is named, and return the keys of the entries that have a wrong or a missing one."""
        owners = {name: entry for entry, names in self.names.items() for name in names}
        failed: dict[bytes, None] = {}
        for name, stored in zip(owners, self.requests.each(map(self.requests.bucket.get, owners)), strict=True):
            if not self.read(name, stored):
                failed[owners[name].key] = None
            progress(len(stored.data) if stored else 0)
        # A running engine may have replaced or thinned some meanwhile.
        now = BucketSnapshot(self.requests).tree.entries if failed else {}
        return [key for key in failed if key in now]
