"""Values in a bucket. A value's name derives from its key, so they need no index.

A chunk is one object. A blob is an object for each piece, and then one that lists the pieces. A piece's name covers the
blob's key and all bytes up to its own, so two writers of one key never mix. Of two machines' values for one key, the
first stays.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import partial

import numpy as np
import xxhash

from ..blocks.entry import PARTIAL, Entry
from ..blocks.keys import OPAQUE, derive
from ..blocks.moves import Tally
from ..tiers.record import Record
from ..values.blobs import pieces_of
from ..values.elsewhere import ValuesElsewhere
from ..values.space import ValueSpace
from .client.requests import Requests
from .context import RemoteContext
from .objects import DATA, ROOT, VALUES, ListedPiece, Object, id_of, name_of, pack_pieces
from .sending import Outgoing, Sender
from .uploads import Chore, Upload

_VALUES_AT_ONCE = 256


class _Filling:
    """Copies arriving objects into the caller's buffers, in order, and checks each copy."""

    def __init__(self, targets: Sequence[memoryview]) -> None:
        self._targets = targets
        self.records: list[Record] = []  # Of the objects that were right.

    def take(self, objects: list[Object]) -> int:
        for count, each in enumerate(objects):
            target = self._targets[len(self.records)]
            if len(target) != len(each.payload):
                return count
            np.frombuffer(target, np.uint8)[:] = np.frombuffer(each.payload, np.uint8)  # numpy lets go of the GIL.
            if xxhash.xxh3_128_digest(target) != each.record.digest:
                return count
            self.records.append(each.record)
        return len(objects)


class ValuesInBucket(ValuesElsewhere):
    def __init__(self, space: ValueSpace, remote: RemoteContext) -> None:
        self._root_key = space.root_key
        self._remote = remote
        self._reader = remote.reader
        self._deletions: dict[bytes, Chore] = {}  # For each key that is to be deleted for good, the latest chore.
        remote.uploader.resume(space.space.owns, self._send)

    def _name(self, key: bytes) -> str:
        return name_of(self._root_key, VALUES, key)

    def _piece_names(self, pieces: Iterable[ListedPiece]) -> list[str]:
        return [name_of(self._root_key, DATA, piece.id) for piece in pieces]

    @property
    def is_reachable(self) -> bool:
        return not self._remote.health.is_away

    # Ask.

    def has(self, keys: Sequence[bytes]) -> list[bool]:
        present = self._reader.call().attempt(lambda requests: requests.have(map(self._name, keys)))
        if present is None:
            return [False] * len(keys)
        return [is_there and not self._pending_deletion(key) for key, is_there in zip(keys, present, strict=True)]

    def reach(self, chain: Sequence[bytes]) -> int:
        """By a binary search, which begins with the first key because most chains miss altogether.

        A gap among the keys shows only when they are loaded.
        """

        def search(requests: Requests) -> int:
            known_present = 0
            known_missing = len(chain) + 1
            count = 1
            while known_missing - known_present > 1:
                if requests.has(self._name(chain[count - 1])):
                    known_present = count
                else:
                    known_missing = count
                count = (known_present + known_missing) // 2
            return known_present

        return self._reader.call().attempt(search) or 0

    def size_of_blob(self, key: bytes) -> int | None:
        listing = self._reader.call().attempt(partial(self._read_list, key))
        return sum(piece.size for piece in listing.pieces()) if listing else None

    def _read_list(self, key: bytes, requests: Requests) -> Object | None:
        return None if self._pending_deletion(key) else self._reader.read_one(requests, self._name(key))

    # Fetch.

    def fetch_chunks(self, buffers: Mapping[bytes, memoryview], tally: Tally) -> dict[bytes, Record]:
        names = [self._name(key) for key in buffers]
        targets = list(buffers.values())
        filling = _Filling(targets)

        def receive(requests: Requests) -> None:
            self._reader.receive(requests, names, len(targets[0]), filling.take, tally)

        self._reader.call().attempt(receive, for_data=True)
        return dict(zip(buffers, filling.records, strict=False))  # Those that came before any fault.

    def fetch_blob(self, key: bytes, buffer: memoryview, tally: Tally) -> Record | None:
        return self._reader.call().attempt(partial(self._receive_blob, key, buffer, tally), for_data=True)

    def _receive_blob(self, key: bytes, buffer: memoryview, tally: Tally, requests: Requests) -> Record | None:
        listing = self._read_list(key, requests)
        if not listing:
            return None
        pieces = listing.pieces()
        targets = []
        offset = 0
        for piece in pieces:
            targets.append(buffer[offset : offset + piece.size])
            offset += piece.size
        if offset != len(buffer):  # Another machine has replaced the blob since its size was asked for.
            return None
        names = self._piece_names(pieces)
        count = self._reader.receive(requests, names, self._remote.manager.block_bytes, _Filling(targets).take, tally)
        return listing.record if count == len(names) else None

    # Publish.

    def publish(self, ends: Iterable[Entry]) -> None:
        with self._remote.manager.transaction():
            entries = list(ends)
            continued = {entry.parent for entry in entries}  # These go with the upload of a later value in their chain.
            for end in entries:
                if end not in continued:
                    deletion = self._pending_deletion(end.key)
                    self._remote.uploader.add(Upload(end, self._send, after=[deletion] if deletion else []))

    def note_fetched(self, ends: Iterable[Entry]) -> None:
        self._remote.trust.add(ends)

    def _send(self, upload: Upload, end: Entry, sender: Sender) -> bool:
        """Send a value, and those before it in its chain. This runs on the uploader's thread."""
        trust = self._remote.trust
        with self._remote.manager.transaction():
            *path, root = end.lineage()
            values = trust.unsure(entry for entry in reversed(path) if not entry.flags & PARTIAL)
            pieces = {value: pieces_of(value) for value in values}
        if values and trust.unsure([root]):
            sender.send_missing([Outgoing(name_of(root.key, ROOT), root)])
            trust.add([root])
        for first in range(0, len(values), _VALUES_AT_ONCE):
            some = values[first : first + _VALUES_AT_ONCE]
            present = sender.requests.have(self._name(value.key) for value in some)
            lacking = {}
            for value, is_there in zip(some, present, strict=True):
                if not is_there or (pieces[value] and not self._has_all_pieces(sender.requests, value.key)):
                    lacking[value] = pieces[value]
            self._send_values(lacking, sender, upload.is_retry)
            trust.add(some)
        return True

    def _has_all_pieces(self, requests: Requests, key: bytes) -> bool:
        """A blob that has lost a piece is of no use to anyone, so ours takes its place."""
        listing = self._reader.read_one(requests, self._name(key))
        return listing is not None and all(requests.have(self._piece_names(listing.pieces())))

    def _send_values(self, pieces: Mapping[Entry, Sequence[Entry]], sender: Sender, is_retry: bool) -> None:
        """All pieces go first, so that no reader finds a list whose pieces have not arrived."""
        outgoing_pieces = []
        outgoing_values = []
        for value, own in pieces.items():
            listed = []
            for piece in own:
                key = derive(OPAQUE, value.key, piece.key)
                outgoing_pieces.append(Outgoing(name_of(self._root_key, DATA, key), piece, key))
                listed.append(ListedPiece(id_of(key), piece.size))
            outgoing_values.append(Outgoing(self._name(value.key), value, payload=pack_pieces(listed)))
        if is_retry:
            sender.send_missing(outgoing_pieces)
        else:
            sender.send(outgoing_pieces)
        sender.send(outgoing_values)

    # Forget.

    def forget(self, keys: Sequence[bytes], *, superseded: bool) -> None:
        def delete_superseded(requests: Requests) -> None:
            # A blob that has been stored again meanwhile is wanted after all.
            self._delete(requests, [key for key in keys if not self._remote.manager.get(key)])

        uploader = self._remote.uploader
        if superseded:
            uploader.add_chore(delete_superseded, after_uploads=True)
            return
        chore = uploader.add_chore(lambda requests: self._delete(requests, keys), is_vital=True)
        with self._remote.manager.transaction():  # It serves as the lock of `_deletions`.
            pending = {key: earlier for key, earlier in self._deletions.items() if not earlier.is_done}
            self._deletions = pending | dict.fromkeys(keys, chore)

    def _pending_deletion(self, key: bytes) -> Chore | None:
        """Until that is done, the key counts as missing, and a new value for it has to wait."""
        chore = self._deletions.get(key)
        return chore if chore and not chore.is_done else None

    def _delete(self, requests: Requests, keys: Sequence[bytes]) -> None:
        names = [self._name(key) for key in keys]
        piece_names = []
        for name in names:
            if listing := self._reader.read_one(requests, name):
                piece_names += self._piece_names(listing.pieces())
        requests.delete([*names, *piece_names])
