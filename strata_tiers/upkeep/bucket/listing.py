"""The objects that a bucket had when it was listed, and reading them whole or only as far as their headers go."""

from __future__ import annotations

from collections.abc import Iterable

from ...remote.client.bucket import Stored
from ...remote.client.requests import Requests
from ...remote.objects import HEADER_BYTES, ID_BYTES, NAME, TOP, Object
from ...tiers.record import Record

_HEADER_GROWTH = 16


def root_id_in(name: str) -> bytes:
    return bytes.fromhex(name.split("/")[1])


def folder_in(name: str) -> str:
    return name.split("/")[2]


class Listing:
    """Only objects that have a name of ours. No command touches any other."""

    def __init__(self, requests: Requests) -> None:
        self.requests = requests
        self.objects = {each.name: each for each in requests.listing(TOP) if NAME.fullmatch(each.name)}

    def size_of(self, names: Iterable[str]) -> int:
        """A missing object has no bytes."""
        return sum(self.objects[name].size for name in names if name in self.objects)

    def read(self, name: str, stored: Stored | None = None) -> Object | None:
        """None if it is missing, or wrong both times that it is read. `stored` serves as the first of those reads."""
        for _ in range(2):
            stored = stored or self.requests.read_one(name)
            if not stored:
                return None
            found = _parse(name, stored, whole=True)
            if found and found.is_intact:
                return found
            stored = None
        return None

    def headers(self, names: Iterable[str]) -> dict[str, Record | None]:
        """By name. A damaged header gives None, and a missing object is left out."""
        records: dict[str, Record | None] = {}
        unread = [name for name in names if name in self.objects]
        most_bytes = HEADER_BYTES
        while unread:
            sizes = [min(most_bytes, self.objects[name].size) for name in unread]
            replies = self.requests.each(map(self.requests.bucket.get, unread, sizes))
            longer = []  # A chunk's header has its tokens, and so has no bound.
            for name, stored in zip(unread, replies, strict=True):
                if not stored:
                    continue
                if found := _parse(name, stored, whole=False):
                    records[name] = found.record
                elif self.objects[name].size > most_bytes:
                    longer.append(name)
                else:
                    records[name] = None
            unread = longer
            most_bytes *= _HEADER_GROWTH
        return records


def _parse(name: str, stored: Stored, *, whole: bool) -> Object | None:
    found = Object.parse(name, stored.data, whole=whole)
    if found and len(found.record.key) < ID_BYTES:  # Any name ends with an empty id.
        return None
    return found
