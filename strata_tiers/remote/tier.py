"""What a backend holds of the remote tier: one that does nothing, or one with a bucket."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ..blocks.manager import BlockManager
from ..config import Config
from ..conversations.context import Context
from ..conversations.elsewhere import Elsewhere
from ..results import Closed, Stats, TierStats
from ..values.elsewhere import ValuesElsewhere
from ..values.space import ValueSpace
from .client.bucket import Bucket
from .context import RemoteContext
from .conversations import ConversationsInBucket
from .directory_note import note_bucket
from .values import ValuesInBucket

log = logging.getLogger("strata_tiers")


class Remote:
    """The remote tier of a cache that has no bucket."""

    def start(self, manager: BlockManager) -> None:
        """Call it once, before anything below."""

    def abandon(self) -> None:
        """The backend could not be opened, and `start` has not succeeded."""

    def for_conversations(self, context: Context) -> Elsewhere:
        return Elsewhere()

    def for_values(self, space: ValueSpace) -> ValuesElsewhere:
        return ValuesElsewhere()

    @property
    def is_reachable(self) -> bool:
        return False

    def add_to_stats(self, stats: Stats) -> Stats:
        return stats

    def come_to_rest(self) -> None:
        """Return once nothing is left to send or to delete."""

    def close(self, is_over: Callable[[], bool]) -> None:
        """Go on uploading until all is sent, a request fails, or `is_over`."""

    def add_to_report(self, report: Closed) -> Closed:
        """Say what `close` has left unsent."""
        return report


class BucketRemote(Remote):
    _context: RemoteContext

    def __init__(self, config: Config, url: str) -> None:
        """This checks the URL and the credentials, and makes no request."""
        self._config = config
        self._bucket = Bucket(url, config.remote_timeout_s)

    def start(self, manager: BlockManager) -> None:
        if manager.has_disk and self._config.directory is not None:
            note_bucket(Path(self._config.directory).absolute(), self._bucket.url)
        self._context = RemoteContext(manager, self._config, self._bucket)

    def abandon(self) -> None:
        self._bucket.close()

    def for_conversations(self, context: Context) -> Elsewhere:
        return ConversationsInBucket(context, self._context)

    def for_values(self, space: ValueSpace) -> ValuesElsewhere:
        return ValuesInBucket(space, self._context)

    @property
    def is_reachable(self) -> bool:
        return not self._context.health.is_away

    def add_to_stats(self, stats: Stats) -> Stats:
        context = self._context
        return replace(
            stats,
            remote=TierStats(hits=context.reader.hit_blocks, refusals=context.health.refusals.by_reason()),
            unsent_parks=context.uploader.queued_uploads,
            remote_written_bytes=context.uploader.written_bytes,
            remote_requests=self._bucket.requests,
        )

    def come_to_rest(self) -> None:
        self._context.uploader.finish(lambda: False)

    def close(self, is_over: Callable[[], bool]) -> None:
        self._context.uploader.close(is_over)
        self._bucket.close()

    def add_to_report(self, report: Closed) -> Closed:
        unsent = self._context.uploader.unsent()
        if unsent.conversations:
            has_disk = self._context.manager.has_disk
            fate = "they go after the next start" if has_disk else "with no directory, they are lost"
            log.warning("closed with %d conversations not uploaded: %s", unsent.conversations, fate)
        return replace(report, unsent_conversations=unsent.conversations, unsent_bytes=unsent.bytes)


def open_remote(config: Config) -> Remote:
    return BucketRemote(config, config.remote) if config.remote else Remote()
