"""Values of any size, under a caller's keys.

A blob is a chain of pieces of one block each, so that it streams through a RAM tier of any size. After the last piece
comes an empty entry, its end, which has the blob's key. A piece's own key covers its bytes and all bytes before them.
So blobs that begin alike share their first pieces, and two writers' pieces can never be spliced.
"""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from ..blocks.descriptions import Label, pack_title
from ..blocks.entry import PARTIAL, Entry
from ..blocks.insertion import Insertion
from ..blocks.keys import OPAQUE, piece_key
from ..blocks.manager import Get
from ..blocks.moves import Move, Tally
from ..blocks.promotion import Load
from ..errors import StorageError
from ..results import Usage
from ..transfer.jobs import Pattern, Piece
from ..transfer.views import View
from .space import ValueSpace, checked_view, require_size


def pieces_of(end: Entry) -> list[Entry]:
    """A blob's pieces, in order. Needs a transaction or a lease."""
    pieces = []
    entry = end.parent
    while entry and entry.kind == OPAQUE and entry.flags & PARTIAL:
        pieces.append(entry)
        entry = entry.parent
    pieces.reverse()
    return pieces


def _first_unshared(end: Entry) -> Entry:
    """The first of a blob's entries that no other blob needs."""
    first = end
    for piece in reversed(pieces_of(end)):
        if len(piece.children) > 1:
            break
        first = piece
    return first


class BlobStore:
    """Made by `Backend.blobs`. Any thread may call it. A buffer is anything that has the buffer protocol."""

    def __init__(self, space: ValueSpace) -> None:
        self._space = space
        self._manager = space.manager
        self._elsewhere = space.elsewhere
        self._rejected: set[bytes] = set()

    # Asking.

    def stored_here(self, keys: Sequence[bytes]) -> list[bool]:
        """For each key, whether the local tiers have its blob."""
        self._space.refresh()
        return [self._space.get(key) is not None for key in keys]

    @property
    def can_ask_elsewhere(self) -> bool:
        return self._elsewhere.is_reachable

    def has_elsewhere(self, keys: Sequence[bytes]) -> list[bool]:
        """This makes a request for each key, all at once."""
        present = self._elsewhere.has([self._space.entry_key(key) for key in keys])
        return [is_there and key not in self._rejected for key, is_there in zip(keys, present, strict=True)]

    def size(self, key: bytes) -> int | None:
        """None if there is no such blob, here or elsewhere."""
        with self._manager.gate, self._manager.lease() as lease:
            (end,) = self._space.look_up([[key]], lease).entries
            if end:
                return sum(piece.size for piece in pieces_of(end))
            if key in self._rejected:
                return None
            return self._elsewhere.size_of_blob(self._space.entry_key(key))

    # Storing.

    def put(self, key: bytes, buffer: Any, *, tokens: int = 0, title: str | Label | None = None) -> bool:
        """Returns whether the blob is kept, once the memory may be changed again.

        A blob that stands for some `tokens` of a conversation is shown by `strata-tiers ls`, with its title. One that
        has a title and no tokens is a note on the conversation of that title: `rm`, `pin` and `export` cover both.
        """
        end = self._put_here(key, buffer, tokens, pack_title(title, with_text=self._space.keeps_titles))
        if end and key not in self._rejected:
            self._elsewhere.publish([end])
        return end is not None

    def put_all(self, buffers: Mapping[bytes, Any], *, title: str | Label | None = None) -> None:
        with self._manager.gate:  # One call, so that few commits save them all.
            for key, buffer in buffers.items():
                self.put(key, buffer, title=title)

    def _put_here(self, key: bytes, buffer: Any, tokens: int, description: bytes) -> Entry | None:
        manager = self._manager
        started = time.perf_counter()
        view = checked_view(buffer, writing=False)
        tally = Tally()
        with manager.gate:
            with manager.insert(tally) as insertion:
                found = self._space.look_up([[key]], insertion.lease)
                root = self._space.begin(insertion, found.ends)
                end = found.entries[0] or self._insert(insertion, root, key, tokens, view)
                if end:
                    with manager.transaction() as tree:
                        tree.mark_parked([end], insertion.stamp)
                        if description:
                            tree.describe(end, description)
            manager.accounts.add_usage(tally, commit_s=time.perf_counter() - started)
        return end

    def _new_entry(self, size: int, tokens: int, flags: int) -> Entry:
        entry = Entry(size, self._manager.block_bytes)
        entry.kind = OPAQUE
        entry.position = tokens
        entry.flags = flags
        return entry

    def _insert(self, insertion: Insertion, root: Entry, key: bytes, tokens: int, view: View) -> Entry | None:
        """Returns the blob's end, or None if there was no room for all of it."""
        size, step = view.run_bytes, self._manager.block_bytes
        pieces = [self._new_entry(min(step, size - at), tokens, PARTIAL) for at in range(0, size, step)]
        end = self._new_entry(0, tokens, 0)
        end.key = self._space.entry_key(key)
        end.ram = []
        if not self._manager.could_fit(len(pieces), sum(entry.row_bytes for entry in (root, *pieces, end))):
            self._manager.refuse_too_large(f"{len(pieces)} blocks of one prefix")
            return None
        # Pieces are named a window before they are placed, so the two steps each keep their own last one.
        last_key = root.key
        path = [root]

        def name(piece: Entry) -> None:
            nonlocal last_key
            last_key = piece_key(last_key, piece.digest)
            piece.key = last_key

        def place(entry: Entry) -> Entry | None:
            cached = insertion.add(entry, path[-1])
            if cached:
                path.append(cached)
            return cached

        if pieces:
            arrays = self._manager.arrays({0: view}, {})
            insertion.run(partial(insertion.gather, self._moves(pieces), arrays), name, place)
        has_all_pieces = len(path) == 1 + len(pieces)
        if has_all_pieces and insertion.place([end], place):
            return path[-1]
        return None

    def _moves(self, pieces: Sequence[Entry]) -> list[Move]:
        """To the transfer layer, a blob is array number 0, with a row for each block."""
        sizes = {piece.size for piece in pieces}
        patterns = {size: [Pattern([Piece(0, 0, size, 0, self._manager.block_bytes)])] for size in sizes}
        return [Move(piece, patterns[piece.size], number) for number, piece in enumerate(pieces)]

    # Loading.

    def get(self, key: bytes) -> bytes | None:
        """For small blobs."""
        size = self.size(key)
        if size is None:
            return None
        buffer = bytearray(size)
        return bytes(buffer) if self.load(key, buffer) else None

    def load(self, key: bytes, buffer: Any) -> Usage | None:
        """Fill a buffer of the blob's size, and return what that cost.

        Returns None if the blob is missing or damaged, and the buffer then holds anything. A blob that has to be
        fetched from elsewhere is then stored here too.
        """
        started = time.perf_counter()
        view = checked_view(buffer, writing=True)
        tally = Tally()
        fetched = None
        with self._manager.gate:
            is_here = self._load_here(key, view, tally)
            if not is_here and key not in self._rejected:
                target = memoryview(buffer).cast("B")
                fetched = self._elsewhere.fetch_blob(self._space.entry_key(key), target, tally)
            usage = self._manager.accounts.add_usage(tally, restore_s=time.perf_counter() - started)
        if fetched:
            with suppress(StorageError):  # The cache has logged it, and the caller has its bytes.
                if end := self._put_here(key, buffer, fetched.position, self._space.title_to_keep(fetched.description)):
                    self._elsewhere.note_fetched([end])
        return usage if is_here or fetched else None

    def _load_here(self, key: bytes, view: View, tally: Tally) -> bool:
        manager = self._manager
        with manager.lease() as lease:
            (end,) = self._space.look_up([[key]], lease).entries
            if not end:
                return False
            pieces = pieces_of(end)
            require_size(key, sum(piece.size for piece in pieces), view)
            if manager.load(self._moves(pieces), Load(manager.arrays({0: view}, {}), tally)).failed:
                return False
            with manager.transaction() as tree:
                tree.touch([end])
        return True

    # Removing.

    def drop(self, keys: Iterable[bytes], *, superseded: bool = False) -> int:
        """Forget blobs, here and in the background elsewhere. Returns the bytes dropped here.

        If they are `superseded` by what was stored last, other machines keep them until they can have that.
        """
        keys = list(keys)
        with self._manager.gate:
            size = self._drop_here(keys)
            shared = [self._space.entry_key(key) for key in keys if key not in self._rejected]
            self._elsewhere.forget(shared, superseded=superseded)
        return size

    def reject(self, key: bytes) -> None:
        """This machine's engine cannot use a blob. Drop it here, and do not fetch it again.

        That is no evidence against the blob: another machine's engine may take it. So its shared copy is left alone,
        and from now on this key concerns only this machine.
        """
        self._rejected.add(key)
        with self._manager.gate:
            self._drop_here([key])

    def _drop_here(self, keys: Sequence[bytes]) -> int:
        def tops(get: Get) -> list[Entry]:
            found = self._space.last_cached([[key] for key in keys], get)
            return [_first_unshared(end) for end in found.ends]

        return self._manager.remove(tops)

    def wait(self) -> None:
        """Return once all that was stored is durable. Raises StorageError if the disk cannot take it."""
        self._manager.flush()

    @property
    def is_over_budget(self) -> bool:
        """Whether today's `daily_writes` are used up."""
        return self._manager.accounts.is_over_budget
