"""Turns a branch's objects into cached entries, by the path that a park takes.

Each entry's key is derived here again, from its bytes in RAM and from the entry that it is to hang on. So whatever the
index says, and whoever wrote it, nothing is ever put after bytes from which it was not computed.
"""

from __future__ import annotations

from collections.abc import Collection
from functools import partial

from ...blocks.descriptions import unpack_thread
from ...blocks.entry import KEPT, PARTIAL, Entry
from ...blocks.insertion import Insertion
from ...blocks.keys import CHUNK, SIDE, STATE, chunk_key, side_key, state_key
from ...blocks.manager import Lease
from ...blocks.moves import Move, Tally
from ...blocks.promotion import Load
from ...conversations.children import attachments
from ...conversations.context import Context
from ...conversations.geometry import cut_at_blocks
from ...conversations.index import key_up_to, start_of
from ...conversations.inserting import replace_shorter_sides, replace_tails
from ...conversations.prompt import Prompt
from ...tiers.catalog import Record
from ...transfer.jobs import Pattern, Piece
from ...transfer.views import view_of_buffer
from ..index.search import Offer
from ..objects import Object, id_of
from ..receiving import NoRoom
from ..tier import Remote


class Import:
    """`path`, `pieces` and `sides` begin with what is cached already, and grow batch by batch under the lease."""

    def __init__(self, context: Context, remote: Remote, prompt: Prompt, offer: Offer, lease: Lease) -> None:
        self._context, self._manager, self._remote = context, context.manager, remote
        self._prompt, self._offer, self._lease, self._rows = prompt, offer, lease, context.geometry.chunk
        self.pieces: list[Entry] = []
        self._patterns: dict[tuple[int, int], list[Pattern]] = {}
        self._keys_up_to: dict[int, bytes] = {}
        with self._manager.transaction():
            self.path = cached_chunks(context, prompt, offer)
            self.sides = self._cached_sides()
            self._renew_lease()

    def _host_of(self, position: int) -> Entry:
        return self.path[(position - 1) // self._rows.tokens]

    def _cached_sides(self) -> list[Entry]:
        sides = []
        for position, id in self._offer.sides:
            hanging = attachments(self._host_of(position)) if position <= len(self.path) * self._rows.tokens else ()
            if not (side := next((each for each in hanging if id_of(each.key) == id), None)):
                break
            sides.append(side)
        return sides

    def _renew_lease(self) -> None:
        self._lease.move_to([*self.path[-1:], *self.pieces[-1:], *self.sides])

    def take(self, objects: list[Object]) -> int:
        """The next objects: chunks, then a state's pieces, then sides. Returns how many of the first were right."""
        for record, _ in objects:
            if record.kind != CHUNK and record.position not in self._keys_up_to:
                self._keys_up_to[record.position] = self._key_up_to(record.position)
        records, placed, wrong = iter([each.record for each in objects]), list[Entry](), list[Entry]()

        def place(entry: Entry) -> Entry | None:
            record = next(records)
            if entry.digest != record.digest or record.key != self._key_of(record):
                wrong.append(entry)
            elif cached := self._place(insertion, entry, record, root):
                placed.append(cached)
                return cached
            return None

        def name(entry: Entry) -> None:
            entry.key = keys[entry]

        block_bytes = self._manager.block_bytes
        moves = [
            Move(entry := Entry(record.size, block_bytes), self._patterns_of(view, entry))
            for view, (record, _) in enumerate(objects)
        ]
        keys = {move.entry: each.record.key for move, each in zip(moves, objects, strict=True)}
        arrays = self._manager.host_arrays({view: view_of_buffer(each.payload) for view, each in enumerate(objects)})
        with self._manager.insert(Tally()) as insertion:
            root = insertion.begin(self._context.space.new_root(self._prompt.salt), self._lease.entries)
            insertion.run(partial(insertion.gather, moves, arrays), name, place)
            self._renew_lease()
        self._remote.mark_sent(placed)
        if len(placed) < len(objects) and not wrong:
            raise NoRoom
        return len(placed)

    def _patterns_of(self, view: int, entry: Entry) -> list[Pattern]:
        if (view, entry.size) not in self._patterns:
            whole = [Piece(view, 0, entry.size, 0)]
            self._patterns[view, entry.size] = cut_at_blocks(whole, entry.blocks, entry.block_bytes)
        return self._patterns[view, entry.size]

    def _key_up_to(self, position: int) -> bytes:
        """What a state's or a side's key derives from."""
        if not 0 < position <= self.path[-1].position:
            return b""
        if (host := self._host_of(position)).position == position:
            return host.key
        ranges, digests = self._rows.ranges(host.position - start_of(host), position - start_of(host)), list[bytes]()
        if self._manager.load([Move(host)], Load(while_pinned=lambda _: digests.append(host.digest_of(ranges)))).failed:
            raise NoRoom
        return key_up_to(host, position, digests[0])

    def _key_of(self, record: Record) -> bytes:
        if record.kind == CHUNK:
            parent = self.path[-1].key if self.path else self._context.space.root_key(self._prompt.salt)
            return chunk_key(parent, record.token_ids, record.media_hashes, record.digest)
        host = self._keys_up_to[record.position]
        if record.kind == STATE:
            return state_key(self.pieces[-1].key if self.pieces else host, record.digest)
        return side_key(host, record.position, record.media_hashes, record.digest)

    def _place(self, insertion: Insertion, entry: Entry, record: Record, root: Entry) -> Entry | None:
        entry.kind, entry.position, entry.flags = record.kind, record.position, record.flags & PARTIAL
        entry.token_ids, entry.media_hashes = record.token_ids, record.media_hashes
        chain = {CHUNK: self.path, STATE: self.pieces, SIDE: self.sides}[entry.kind]
        if chain and entry.kind != SIDE:
            parent = chain[-1]
        else:
            parent = root if entry.kind == CHUNK else self._host_of(entry.position)
        if entry.kind == STATE and not entry.flags and self._offer.state:
            entry.flags = KEPT * self._offer.state.is_kept
        if not (cached := insertion.add(entry, parent)):
            return None
        if cached is entry and entry.kind == CHUNK:
            replace_tails(insertion, entry, self._rows, unpack_thread(self._offer.branch.title))
        elif cached is entry and entry.kind == SIDE:
            rows = self._context.geometry.side(self._context.index.columns_of(self._offer.branch.signatures))
            replace_shorter_sides(insertion, entry, rows, self.path, self._rows.tokens)
        chain.append(cached)
        return cached


def cached_chunks(context: Context, prompt: Prompt, offer: Offer) -> list[Entry]:
    """The first of an offer's chunks, as far as this machine has the same bytes. Needs a transaction."""
    path: list[Entry] = []
    parent = context.manager.get(context.space.root_key(prompt.salt))
    for id in offer.branch.chunks[: offer.chunks]:
        children: Collection[Entry] = context.index.children(parent, prompt) if parent else ()
        if not (parent := next((child for child in children if child.key.startswith(id)), None)):
            break
        path.append(parent)
    return path
