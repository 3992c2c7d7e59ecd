"""Chooses which of the objects that no page names go with a removal.

Such an object is of an upload that is under way, and must then stay. Or it is left over: from a short chat that a
crowded page has forgotten, from a replaced tail that nobody has swept yet, or from an upload that was cut off.
A chunk's header has its tokens, so `rm` has to find those too.
"""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

from ...blocks.entry import CACHED, PARTIAL, Entry
from ...blocks.keys import CHUNK, OPAQUE, derive
from ...remote.objects import id_of
from ...tiers.record import Record
from ...values.blobs import pieces_of
from ..erasing import Erased
from ..paths import Paths
from .listing import root_id_in
from .sense import images_between, is_sound_chunk
from .snapshot import BucketSnapshot

_UPLOAD_S = 3600.0  # No upload takes longer than this from an object to the page that names it.


def leftovers(
    snapshot: BucketSnapshot, gone: Sequence[Entry], retired: Collection[bytes], erased: Erased | None
) -> list[str]:
    """The names of the unnamed objects that are old, or were built on the entries that have `gone` from the tree.

    For `rm`, all else of the removed conversations goes too. `erased` is then what it took from a directory, which may
    be nothing, and `retired` has the ids that the pages of those conversations list as retired.
    """
    gone_ids = {entry.key for entry in gone}
    old_at = time.time() - _UPLOAD_S
    names = snapshot.unnamed()
    doomed = {
        name for name in names if snapshot.listing.objects[name].written_at < old_at or root_id_in(name) in gone_ids
    }
    if erased:
        gone_ids |= {id for id in _object_ids(erased.entries) if id not in snapshot.tree.entries}
    if not gone_ids or len(doomed) == len(names):
        return list(doomed)

    unnamed = _Unnamed(snapshot, names)
    if erased:
        gone_ids.update(unnamed.with_removed_tokens(gone, erased))
        gone_ids.update(unnamed.orphans_among(retired))
    digits = {id.hex() for id in unnamed.with_descendants(gone_ids)}
    return [name for name in names if name in doomed or name.rpartition("/")[2] in digits]


def _object_ids(entries: Iterable[Entry]) -> Iterator[bytes]:
    """The ids that a directory's entries have in a bucket, where each blob has pieces of its own."""
    for entry in entries:
        yield id_of(entry.key)
        if entry.kind == OPAQUE and not entry.flags & PARTIAL:
            for piece in pieces_of(entry):
                yield id_of(derive(OPAQUE, entry.key, piece.key))


class _Unnamed:
    """The headers of the unnamed objects."""

    def __init__(self, snapshot: BucketSnapshot, names: Sequence[str]) -> None:
        self._named = {entry.key: entry for entry in snapshot.names}  # Including those that have just been removed.
        self._records = {id_of(record.key): record for record in snapshot.listing.headers(names).values() if record}
        self._children = defaultdict[bytes, list[Record]](list)
        for record in self._records.values():
            self._children[id_of(record.parent)].append(record)

    def with_descendants(self, ids: Collection[bytes]) -> set[bytes]:
        found = set(ids)
        unvisited = list(ids)
        while unvisited:
            children = {id_of(record.key) for record in self._children.get(unvisited.pop(), ())}
            unvisited += children - found
            found |= children
        return found

    def orphans_among(self, ids: Iterable[bytes]) -> Iterator[bytes]:
        """A thinned state's header names the tail on which it first hung, and that may be long gone."""
        for id in ids:
            if record := self._records.get(id):
                parent_id = id_of(record.parent)
                if parent_id not in self._named and parent_id not in self._records:
                    yield id

    def with_removed_tokens(self, gone: Sequence[Entry], erased: Erased) -> Iterator[bytes]:
        """Chunks that have more of a removed conversation's tokens than any conversation that stays.

        So are its earlier tails, its later turns, its dead branches, and another machine's bytes for any of them.
        """
        removed = Paths([*(entry for entry in gone if entry.kind == CHUNK), *erased.ends])
        in_bucket = [entry for entry in self._named.values() if entry.kind == CHUNK and entry.state in CACHED]
        staying = Paths(in_bucket)
        staying_in_directory = Paths(erased.staying_ends)
        for chunk in self._chunks():
            tokens = removed.overlap(chunk).tokens
            if tokens and all(paths.overlap(chunk).tokens < tokens for paths in (staying, staying_in_directory)):
                yield chunk.key

    def _chunks(self) -> Iterator[Entry]:
        """Those that have a way to a root, as entries. Each knows its parent, but is in no tree."""
        parents = list(self._named.values())
        for parent in parents:  # The list grows as it is walked. It ends, because a chunk lies past its parent.
            for record in self._children.get(parent.key, ()):
                if is_sound_chunk(record, parent.position):
                    chunk = Entry.from_record(record, block_bytes=1)
                    chunk.key = id_of(record.key)
                    chunk.media_hashes = images_between(record.media_hashes, parent.position, record.position)
                    chunk.parent = parent
                    parents.append(chunk)
                    yield chunk
