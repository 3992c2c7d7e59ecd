"""A bucket as a place for upkeep.

snapshot.py     its objects and its index as a prefix tree, with listing.py and sense.py
deleting.py     makes a change to that tree real, with unnamed.py
copies.py       the removal that follows `rm` on a directory
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager

from ...config import Config
from ...remote.client.bucket import Bucket
from ...remote.client.requests import Requests
from ..erasing import Erased
from ..place import OnBytes, Removal, Removed, no_progress
from .copies import ErasingCopies
from .deleting import apply
from .snapshot import BucketSnapshot


@contextmanager
def connected(url: str, *, may_create: bool = False) -> Iterator[Requests]:
    with closing(Bucket(url, Config().remote_timeout_s, may_create=may_create)) as bucket:
        yield Requests(bucket)


class BucketPlace:
    def __init__(self, requests: Requests) -> None:
        self.url: str | None = requests.bucket.url
        self._requests = requests
        self._snapshot: BucketSnapshot | None = None

    def snapshot(self) -> BucketSnapshot:
        """It takes long to read, so one serves until a removal has changed its tree."""
        if self._snapshot is None:
            self._snapshot = BucketSnapshot(self._requests)
        return self._snapshot

    def apply(
        self, removal: Removal, *, wipe: bool = False, dry_run: bool = False, progress: OnBytes = no_progress
    ) -> Removed:
        return self._apply(removal, Erased() if wipe else None, dry_run)

    def erase_copies(self, copies: ErasingCopies, *, dry_run: bool = False) -> Removed:
        """As `apply` with `wipe`. It also finds unnamed objects of which only the directory knew."""
        return self._apply(copies, copies.erased, dry_run)

    def _apply(self, removal: Removal, erased: Erased | None, dry_run: bool) -> Removed:
        snapshot = self.snapshot()
        self._snapshot = None
        return apply(snapshot, removal, erased, dry_run=dry_run)
