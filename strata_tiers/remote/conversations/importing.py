"""Turns a branch's objects into cached entries, by the path that a park takes.

Each entry's key is derived here again, from its bytes in RAM and from the entry that it is to hang on. So whatever the
index says, and whoever wrote it, nothing is ever put after bytes from which it was not computed. A key does not cover
an entry's position or its size, so those are compared with what the layout demands.
"""

from __future__ import annotations

from collections.abc import Callable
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
from ...conversations.geometry import Rows, cut_at_blocks
from ...conversations.index import key_up_to, signatures_of, start_of
from ...conversations.inserting import replace_shorter_sides, replace_tails
from ...conversations.prompt import IMAGE_BYTES, TOKEN_BYTES, Prompt
from ...transfer.jobs import Pattern, Piece
from ...transfer.views import view_of_buffer
from ..context import RemoteContext
from ..objects import Object, id_of
from ..reading import NoRoom
from .search import Offer

# Checks an entry that has been filled from an object, and caches it. Returns None if it does not belong there.
_Accept = Callable[[Insertion, Entry], Entry | None]


def cached_chunks(context: Context, prompt: Prompt, offer: Offer) -> list[Entry]:
    """The first of an offer's chunks, as far as this machine has the same bytes. Needs a transaction."""
    path: list[Entry] = []
    parent = context.root(prompt, context.manager.get)
    if not parent:
        return path
    for id in offer.branch.chunks[: offer.chunks]:
        children = context.index.children(parent, prompt)
        same = [child for child in children if child.key.startswith(id) and child.kind == CHUNK]
        if not same:
            break
        parent = same[0]
        path.append(parent)
    return path


def _add(insertion: Insertion, entry: Entry, parent: Entry) -> Entry:
    cached = insertion.add(entry, parent)
    if not cached:
        raise NoRoom
    return cached


class Import:
    """One offer. `path` and `sides` begin with what is cached already, and grow batch by batch under the lease.

    The chunks come first, then the pieces of the state, and then the sides. Each `take_` method is a `Take`.
    """

    _root: Entry  # Known during an insertion.

    def __init__(self, context: Context, remote: RemoteContext, prompt: Prompt, offer: Offer, lease: Lease) -> None:
        self._context = context
        self._manager = context.manager
        self._rows = context.geometry.chunk
        self._trust = remote.trust
        self._salt = prompt.salt
        self._offer = offer
        self._lease = lease
        self._pieces: list[Entry] = []
        self._patterns: dict[tuple[int, int], list[Pattern]] = {}  # By the number of a view and its size.
        self._keys_up_to: dict[int, bytes] = {}  # By position.
        with self._manager.transaction():
            self.path = cached_chunks(context, prompt, offer)
            self.sides = self._cached_sides()
            self._renew_lease()

    def _host_of(self, position: int) -> Entry | None:
        """The chunk on which a state or a side with this position hangs, if that is here."""
        if not self.path or position > self.path[-1].position:
            return None
        return self.path[(position - 1) // self._rows.tokens]

    def _cached_sides(self) -> list[Entry]:
        sides: list[Entry] = []
        for listed in self._offer.sides:
            host = self._host_of(listed.position)
            same = [each for each in attachments(host) if id_of(each.key) == listed.id] if host else []
            if not same:
                break
            sides.append(same[0])
        return sides

    def _renew_lease(self) -> None:
        last_ones = [chain[-1] for chain in (self.path, self._pieces) if chain]
        self._lease.move_to([*last_ones, *self.sides])

    # Chunks.

    def take_chunks(self, objects: list[Object]) -> int:
        return self._take(objects, self._accept_chunk)

    def _accept_chunk(self, insertion: Insertion, entry: Entry) -> Entry | None:
        rows = self._rows
        parent = self.path[-1] if self.path else self._root
        tokens, odd_bytes = divmod(len(entry.token_ids), TOKEN_BYTES)
        is_well_formed = (
            entry.kind == CHUNK
            and 0 < tokens <= rows.tokens
            and not odd_bytes
            and len(entry.media_hashes) % IMAGE_BYTES == 0
            and parent.position == len(self.path) * rows.tokens
            and entry.position == parent.position + tokens
            and entry.size == rows.size(tokens)
        )
        if not is_well_formed or entry.key != chunk_key(parent.key, entry.token_ids, entry.media_hashes, entry.digest):
            return None
        entry.flags = PARTIAL if self._context.geometry.per_state else 0
        cached = _add(insertion, entry, parent)
        if cached is entry:
            replace_tails(insertion, entry, rows, unpack_thread(self._offer.branch.title))
        self.path.append(cached)
        return cached

    # The state.

    def take_pieces(self, objects: list[Object]) -> int:
        assert self._offer.state
        self._find_key_up_to(self._offer.state.position)
        return self._take(objects, self._accept_piece)

    def _accept_piece(self, insertion: Insertion, entry: Entry) -> Entry | None:
        state = self._offer.state
        assert state
        patterns = self._context.geometry.state_patterns
        number = len(self._pieces)
        if entry.kind != STATE or entry.position != state.position or entry.size != patterns[number].size:
            return None
        if self._pieces:
            parent: Entry | None = self._pieces[-1]
            previous_key = self._pieces[-1].key
        else:
            parent = self._host_of(state.position)
            previous_key = self._keys_up_to[state.position]
        if not parent or entry.key != state_key(previous_key, entry.digest):
            return None
        if number < len(patterns) - 1:
            entry.flags = PARTIAL
        elif state.is_kept:
            entry.flags = KEPT
        cached = _add(insertion, entry, parent)
        if entry.flags == KEPT:
            self._trust.marked_as_kept.add(cached)
        self._pieces.append(cached)
        return cached

    # Sides.

    def take_sides(self, objects: list[Object]) -> int:
        for listed in self._offer.sides[len(self.sides) : len(self.sides) + len(objects)]:
            self._find_key_up_to(listed.position)
        return self._take(objects, self._accept_side)

    def _side_rows(self) -> Rows:
        return self._context.geometry.side(self._context.index.columns_of(self._offer.branch.signatures))

    def _accept_side(self, insertion: Insertion, entry: Entry) -> Entry | None:
        rows = self._side_rows()
        position = self._offer.sides[len(self.sides)].position
        tokens = position - len(self.sides) * rows.tokens
        host = self._host_of(position)
        is_well_formed = (
            entry.kind == SIDE
            and entry.position == position
            and 0 < tokens <= rows.tokens
            and entry.size == rows.size(tokens)
            and signatures_of(entry) == rows.signatures
        )
        if not host or not is_well_formed:
            return None
        if entry.key != side_key(self._keys_up_to[position], position, entry.media_hashes, entry.digest):
            return None
        cached = _add(insertion, entry, host)
        if cached is entry:
            replace_shorter_sides(insertion, entry, rows, self.path, self._rows.tokens)
        self.sides.append(cached)
        return cached

    def _find_key_up_to(self, position: int) -> None:
        """The key of a state or a side derives from that of a chunk which ends at its position.

        If our chunk goes on past that position, this reads its bytes. So it cannot be done during an insertion.
        """
        if position in self._keys_up_to:
            return
        host = self._host_of(position)
        if not host or host.position == position:
            self._keys_up_to[position] = host.key if host else b""
            return
        ranges = self._rows.ranges(host.position - start_of(host), position - start_of(host))

        def derive_key(moves: list[Move]) -> None:
            self._keys_up_to[position] = key_up_to(host, position, host.digest_of(ranges))

        if self._manager.load([Move(host)], Load(while_pinned=derive_key)).failed:
            raise NoRoom

    # What is the same for all three.

    def _take(self, objects: list[Object], accept: _Accept) -> int:
        """Copy and hash the objects as a park does the engine's arrays. Returns how many of the first were right."""
        moves = [self._move_for(view, each) for view, each in enumerate(objects)]
        sent_digests = {move.entry: each.record.digest for move, each in zip(moves, objects, strict=True)}
        arrays = self._manager.host_arrays({view: view_of_buffer(each.payload) for view, each in enumerate(objects)})
        placed: list[Entry] = []
        has_met_a_wrong_one = False

        def place(entry: Entry) -> Entry | None:
            nonlocal has_met_a_wrong_one
            cached = accept(insertion, entry) if entry.digest == sent_digests[entry] else None
            if cached:
                placed.append(cached)
            else:
                has_met_a_wrong_one = True
            return cached

        with self._manager.insert(Tally()) as insertion:
            self._root = insertion.begin(self._context.space.new_root(self._salt), self._lease.entries)
            try:
                # The entries have their keys already, so there is nothing to name.
                insertion.run(partial(insertion.gather, moves, arrays), lambda entry: None, place)
            finally:
                self._renew_lease()
                self._trust.add(placed)
        if len(placed) < len(objects) and not has_met_a_wrong_one:
            raise NoRoom
        return len(placed)

    def _move_for(self, view: int, source: Object) -> Move:
        """A private entry with all that the object's record claims, except for its digest, which the copy gives."""
        record = source.record
        entry = Entry(record.size, self._manager.block_bytes)
        entry.key = record.key
        entry.kind = record.kind
        entry.position = record.position
        entry.token_ids = record.token_ids
        entry.media_hashes = record.media_hashes
        if (view, entry.size) not in self._patterns:
            whole = [Piece(view, 0, entry.size, 0)]
            self._patterns[view, entry.size] = cut_at_blocks(whole, entry.blocks, entry.block_bytes)
        return Move(entry, self._patterns[view, entry.size])
