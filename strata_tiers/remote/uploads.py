"""The parks that are waiting to be uploaded.

1. An upload is known by its end: the last chunk of a park, or a value. That entry has a BOOKMARK in the catalog until
   the upload is done, so a later process can take it up.
2. Nothing is leased for an upload. If its end is replaced or evicted first, what stands for it then is sent.
3. The newest goes first. It contains the earlier turns of its conversation, which then cost nothing.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from ..blocks.entry import CACHED, DIRTY, Entry
from .sending import Sender
from .trust import Trust

_TIDY_SLACK = 16


class Publish(Protocol):
    def __call__(self, end: Entry, sender: Sender, *, is_retry: bool) -> bool:
        """Send all that leads up to `end`. With `is_retry`, an earlier try may have sent some of it.

        Returns whether other machines can now restore all that was parked, or only what eviction has left of it.
        """


@dataclass(eq=False)
class Upload:
    end: Entry
    ends: Sequence[Entry]  # With the ends of its state and its optional parts.
    publish: Publish
    is_retry: bool = False
    is_done: bool = False
    is_whole: bool = False  # Once it is done: what `publish` has said.

    def present_end(self) -> Entry | None:
        """The end, or the longer chunk that takes its place, or what eviction has left of its path."""
        return self.end.replacement() or self.end.survivor()

    def is_on_disk(self) -> bool:
        survivors = (entry.survivor() for entry in self.ends)
        return not any(entry and entry.state is DIRTY for entry in survivors)


@dataclass(frozen=True)
class Unsent:
    conversations: int
    bytes: int


class UploadQueue:
    """It has one upload for each end, the one that is running included. Every method needs the uploader's lock."""

    def __init__(self) -> None:
        self._by_end: dict[Entry, Upload] = {}  # The oldest first.
        self._tidy_at = 0

    def __len__(self) -> int:
        return len(self._by_end)

    def __contains__(self, upload: Upload) -> bool:
        return self._by_end.get(upload.end) is upload

    def has_one_for(self, end: Entry) -> bool:
        return end in self._by_end

    def newest_first(self) -> Iterator[Upload]:
        return reversed(self._by_end.values())

    def add(self, upload: Upload) -> None:
        """It takes the place of an earlier upload with the same end."""
        if earlier := self._by_end.pop(upload.end, None):
            upload.is_retry |= earlier.is_retry
        self._by_end[upload.end] = upload
        if len(self._by_end) > self._tidy_at:
            self._tidy()

    def discard(self, upload: Upload) -> None:
        if upload in self:
            del self._by_end[upload.end]

    def put_last(self, upload: Upload) -> None:
        """After a failure, in case the fault is this upload's own."""
        if upload in self:
            del self._by_end[upload.end]
            self._by_end = {upload.end: upload} | self._by_end

    def _tidy(self) -> None:
        """Keep only ends that are still cached. While the bucket is away, the others would pile up without bound."""
        before = self._by_end
        self._by_end = {}
        for old in before.values():
            if old.end.state in CACHED:
                self._by_end[old.end] = old
                continue
            end = old.end.survivor()
            if end and end.state in CACHED and end not in before:
                self._by_end[end] = Upload(end, [end], old.publish, is_retry=True)
        self._tidy_at = 2 * len(self._by_end) + _TIDY_SLACK

    def unsent(self, trust: Trust) -> Unsent:
        """This also needs a transaction. Earlier turns of a conversation do not count as conversations of their own."""
        ends: set[Entry] = set()
        entries: set[Entry] = set()
        for upload in self._by_end.values():
            end = upload.present_end()
            if not end or end.state not in CACHED or not end.parent:
                continue
            ends.add(end)
            for last in (end, *(each for each in upload.ends if each.state in CACHED)):
                for entry in last.lineage():
                    if entry in entries:
                        break
                    entries.add(entry)
        continued = {entry.parent for entry in entries if entry.parent and entry.parent.kind == entry.kind}
        return Unsent(len(ends - continued), sum(entry.size for entry in trust.unsure(entries)))
