"""Keyed values in a bucket. A value's name derives from its key, so they need no index.

A chunk is one object. Any other value is an object for each piece, and then one that lists them. A piece's name covers
the value's key and all bytes up to its own, so two writers of one key never mix.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import xxhash

from ..blocks.entry import PARTIAL, Entry
from ..blocks.keys import OPAQUE, derive
from ..blocks.manager import BlockManager
from ..blocks.moves import Tally
from ..tiers.catalog import Record
from .client.requests import Requests
from .objects import DATA, PIECE, ROOT, VALUES, Object, id_of, name_of
from .sending import Outgoing, Sender
from .tier import Remote

_AT_ONCE = 256


def pieces_in(value: Object) -> list[tuple[bytes, int]]:
    """Their ids and sizes."""
    return list(PIECE.iter_unpack(value.payload)) if value.record.flags & PARTIAL else []


def _copy_checked(source: Object, target: memoryview) -> bool:
    if len(target) != len(source.payload):
        return False
    np.frombuffer(target, np.uint8)[:] = np.frombuffer(source.payload, np.uint8)
    return xxhash.xxh3_128_digest(target) == source.record.digest


class RemoteValues:
    """It takes the keys that entries have. Reading never raises for the bucket's sake."""

    def __init__(
        self, manager: BlockManager, remote: Remote, root_key: bytes, pieces_of: Callable[[Entry], list[Entry]]
    ) -> None:
        self._manager, self.remote, self._root_key, self._pieces_of = manager, remote, root_key, pieces_of
        self._dropping: list[bytes] = []

    def _name(self, key: bytes) -> str:
        return name_of(self._root_key, VALUES, key)

    # Writing, in the background.

    def publish(self, end: Entry, sender: Sender, is_retry: bool) -> None:
        """Send a value, and those before it in its chain. Of two machines' values for one key, the first stays."""
        with self._manager.transaction():
            *path, root = end.lineage()
            values = self.remote.unsure(entry for entry in reversed(path) if not entry.flags & PARTIAL)
            pieces = {value: self._pieces_of(value) for value in values}
        if values and self.remote.unsure([root]):
            sender.send([Outgoing(name_of(root.key, ROOT), root)], ask=True)
            self.remote.mark_sent([root])
        for at in range(0, len(values), _AT_ONCE):
            some = values[at : at + _AT_ONCE]
            present = sender.requests.have(self._name(value.key) for value in some)
            lacking = [value for value, is_there in zip(some, present, strict=True) if not is_there]
            parts = {value: [self._piece(value, piece) for piece in pieces[value]] for value in lacking}
            sender.send([part for own in parts.values() for part in own], ask=is_retry)
            lists = {
                value: b"".join(PIECE.pack(id_of(part.key), part.entry.size) for part in parts[value])
                for value in lacking
            }
            sender.send([Outgoing(self._name(value.key), value, payload=lists[value]) for value in lacking], ask=False)
            self.remote.mark_sent(some)

    def _piece(self, value: Entry, piece: Entry) -> Outgoing:
        key = derive(OPAQUE, value.key, piece.key)
        return Outgoing(name_of(self._root_key, DATA, key), piece, key)

    def drop(self, keys: Sequence[bytes], *, after_uploads: bool) -> None:
        def run(requests: Requests) -> None:
            # One that has been stored again since is wanted, unless the bucket's must make way for it.
            names = [self._name(key) for key in keys if not (after_uploads and self._manager.get(key))]
            values = [value for name in names if (value := self._read(requests, name))]
            pieces = [name_of(self._root_key, DATA, id) for value in values for id, _ in pieces_in(value)]
            requests.delete([*names, *pieces])
            for key in refused:
                self._dropping.remove(key)

        refused = [] if after_uploads else keys
        self._dropping += refused
        self.remote.later(run, is_vital=not after_uploads, after_uploads=after_uploads)

    # Reading.

    def has(self, keys: Sequence[bytes]) -> list[bool]:
        with self.remote.call().asking() as requests:
            present = requests.have(map(self._name, keys))
            return [is_there and key not in self._dropping for key, is_there in zip(keys, present, strict=True)]
        return [False] * len(keys)

    def reach(self, keys: Sequence[bytes]) -> int:
        """How many of a chain's first keys it has, by a binary search. A gap among them shows when they are loaded."""
        found, beyond, probe = 0, len(keys) + 1, 1
        with self.remote.call().asking() as requests:
            while beyond - found > 1:
                found, beyond = (probe, beyond) if requests.have([self._name(keys[probe - 1])])[0] else (found, probe)
                probe = (found + beyond) // 2
            return found
        return 0

    def _read(self, requests: Requests, name: str) -> Object | None:
        """For a list of pieces. One that is damaged is deleted."""
        found: list[Object] = []

        def take(objects: list[Object]) -> int:
            found.extend(each for each in objects if each.is_intact)
            return len(found)

        self.remote.receive(requests, [name], 0, take, None)
        return found[0] if found else None

    def size(self, key: bytes) -> int | None:
        with self.remote.call().asking() as requests:
            if key not in self._dropping and (value := self._read(requests, self._name(key))):
                return sum(size for _, size in pieces_in(value)) or value.record.size
        return None

    def load(self, buffers: Mapping[bytes, memoryview], chunk_bytes: int, tally: Tally) -> dict[bytes, Record]:
        """Fill buffers straight from the network. Returns the records of those that arrived intact."""
        records: dict[bytes, Record] = {}
        buffers = {key: buffer for key, buffer in buffers.items() if key not in self._dropping}
        chunks = {key: buffer for key, buffer in buffers.items() if len(buffer) == chunk_bytes > 0}
        with self.remote.call().asking(for_data=True) as requests:
            arrived: list[Record] = []
            try:
                take = partial(self._take, list(chunks.values()), arrived)
                self.remote.receive(requests, list(map(self._name, chunks)), chunk_bytes, take, tally)
            finally:
                records |= zip(chunks, arrived, strict=False)
            for key in buffers.keys() - chunks.keys():
                if (value := self._read(requests, self._name(key))) and self._load_pieces(
                    requests, value, buffers[key], tally
                ):
                    records[key] = value.record
        return records

    @staticmethod
    def _take(targets: Sequence[memoryview], arrived: list[Record], objects: list[Object]) -> int:
        for count, each in enumerate(objects):
            if not _copy_checked(each, targets[len(arrived)]):
                return count
            arrived.append(each.record)
        return len(objects)

    def _load_pieces(self, requests: Requests, value: Object, buffer: memoryview, tally: Tally) -> bool:
        pieces, targets, at = pieces_in(value), [], 0
        for _, size in pieces:
            targets.append(buffer[at : (at := at + size)])
        if at != len(buffer):  # Another machine has replaced it since its size was asked for.
            return False
        names, size = [name_of(self._root_key, DATA, id) for id, _ in pieces], self._manager.block_bytes
        if self.remote.receive(requests, names, size, partial(self._take, targets, []), tally).intact == len(names):
            return True
        self.drop([value.record.key], after_uploads=False)  # Or the next store would find it there, and send nothing.
        return False
