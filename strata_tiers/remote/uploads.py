"""The uploader's tasks: uploads, and chores, which are all other changes to the bucket.

1. An upload is known by its end: the last chunk of a park, or a value. That entry has a BOOKMARK in the catalog until
   the upload is done, so a later process can take it up.
2. Nothing is leased for an upload. If its end is replaced or evicted first, what stands for it then is sent.
3. The newest goes first. It contains the earlier turns of its conversation, which then cost nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from ..blocks.entry import CACHED, DIRTY, Entry
from .client.requests import Requests
from .health import Backoff
from .sending import Sender
from .trust import Trust

_TIDY_SLACK = 16


@dataclass(eq=False)
class Chore:
    """A deletion, or a report of damage. Chores go before uploads."""

    run: Callable[[Requests], None]
    backoff: Backoff
    is_vital: bool  # It is tried until it succeeds, and not just once.
    after_ends: Sequence[Entry]  # It waits while an upload with one of these ends is queued.
    is_done: bool = False


class Send(Protocol):
    def __call__(self, upload: Upload, end: Entry, sender: Sender) -> bool:
        """Send all that leads up to `end`, which is what stands for the upload's end now.

        Returns whether other machines can then restore all that was parked, and not only what eviction has left.
        """


@dataclass(eq=False)
class Upload:
    end: Entry
    send: Send
    attached: Sequence[Entry] = ()  # The last piece of the park's state, and its sides.
    tokens: int = 0  # How many the park has. It is 0 for a value, and for what an earlier process has left.
    after: Sequence[Chore] = ()  # Earlier deletions of the same things. Run later, they would undo the upload.
    is_retry: bool = False  # An earlier try may have sent some of it.
    is_done: bool = False
    is_whole: bool = False  # Once it is done: what `send` has returned.

    @property
    def is_blocked(self) -> bool:
        return not all(chore.is_done for chore in self.after)

    def is_on_disk(self) -> bool:
        survivors = (entry.survivor() for entry in (self.end, *self.attached))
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

    def same_as(self, upload: Upload) -> Upload | None:
        """The queued upload of an earlier park that was just like this one."""
        earlier = self._by_end.get(upload.end)
        if earlier and (earlier.tokens, earlier.attached, earlier.after) == (
            upload.tokens,
            upload.attached,
            upload.after,
        ):
            return earlier
        return None

    def add(self, upload: Upload) -> None:
        """It takes the place of an earlier upload with the same end, and is now the newest."""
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
                self._by_end[end] = replace(old, end=end, attached=(), is_retry=True)
        self._tidy_at = 2 * len(self._by_end) + _TIDY_SLACK

    def unsent(self, trust: Trust) -> Unsent:
        """This also needs a transaction. Earlier turns of a conversation do not count as conversations of their own."""
        ends: set[Entry] = set()
        entries: set[Entry] = set()
        for upload in self._by_end.values():
            end = upload.end.replacement() or upload.end.survivor()
            if not end or end.state not in CACHED or not end.parent:
                continue
            ends.add(end)
            for last in (end, *(each for each in upload.attached if each.state in CACHED)):
                for entry in last.lineage():
                    if entry in entries:
                        break
                    entries.add(entry)
        continued = {entry.parent for entry in entries if entry.parent and entry.parent.kind == entry.kind}
        return Unsent(len(ends - continued), sum(entry.size for entry in trust.unsure(entries)))
