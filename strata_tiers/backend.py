"""The backend owns one set of tiers: a block manager, and a remote tier if the config names a bucket.

A `TieredCache` normally makes a backend of its own. An adapter that keeps several identities, or values beside its
conversations, makes one backend and asks it for a face for each: a `TieredCache`, or a store of values/. All
then share one RAM tier and one quota. Nothing here is public.
"""

from __future__ import annotations

import atexit
import math
import signal
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from .blocks.interrupts import deferred
from .blocks.manager import BlockManager
from .config import Config
from .conversations.context import Context
from .conversations.geometry import Geometry
from .identity import Identity
from .layout import Layout
from .remote import open_remote
from .results import Closed, Stats
from .tiers import history
from .transfer.machine import Machine
from .transfer.window import AHEAD_SHARE, window_bytes
from .upkeep.identities import OtherIdentity, other_identities
from .values import BlobStore, ChunkStore, PageStore
from .values.chunks import require_whole_pages
from .values.space import ValueSpace

_SPARE_WINDOW_BLOCKS = 2  # So that rounding never leaves a window short.


@dataclass(frozen=True)
class Savings:
    totals: history.Totals  # Since the directory was made.
    by_day: dict[str, history.Totals]


def _largest_entry_blocks(layout: Layout | None, block_bytes: int) -> int:
    return Geometry(layout, block_bytes).largest_entry_blocks if layout else 1


def _vram_for_window(layout: Layout, tokens: int, block_bytes: int, device: int) -> int:
    """The VRAM for a live sequence's window of this many tokens on one device, and for fetching ahead."""
    sizes = [(part.row_bytes, part.every) for part in layout.per_token.values() if part.stage in (None, device)]
    blocks = math.ceil(window_bytes(sizes, tokens) / block_bytes)
    # A sequence uses one part in AHEAD_SHARE of the arena for fetching ahead, and the rest for its window.
    return math.ceil((blocks + _SPARE_WINDOW_BLOCKS) * AHEAD_SHARE / (AHEAD_SHARE - 1)) * block_bytes


class Backend:
    """Any thread may call it. Closing it closes every face on it."""

    def __init__(
        self,
        config: Config,
        layout: Layout | None = None,
        *,
        machine: Machine | None = None,
        counts_restores: bool = True,
    ) -> None:
        """With a `layout`, the RAM and VRAM tiers are sized so that its entries and its live window fit.

        It refuses a bad directory, but does not wait for the catalog to load. The first call on a face does.

        An adapter that reports its own requests with `count_request` turns `counts_restores` off.
        """
        self._config = config
        self._counts_restores = counts_restores
        self._closing = threading.Lock()
        self._closed: Closed | None = None
        vram_bytes: Callable[[int, int], int] | None = None
        if layout and config.resident_tokens is not None:
            vram_bytes = partial(_vram_for_window, layout, config.resident_tokens)
        with deferred, ExitStack() as on_failure:
            # The remote comes first, so that wrong credentials are refused before the directory is touched.
            self._remote = open_remote(config)
            on_failure.callback(self._remote.abandon)
            entry_blocks = partial(_largest_entry_blocks, layout)
            self._manager = BlockManager(config, machine or Machine(), entry_blocks, vram_bytes)
            on_failure.callback(self._manager.close)
            self._remote.start(self._manager)
            on_failure.pop_all()
            atexit.register(self.close)

    # The faces.

    def conversations(self, identity: Identity, layout: Layout) -> Context:
        """What a `TieredCache` works on."""
        context = Context(self._manager, self._config, identity, layout)
        context.counts_restores = self._counts_restores
        context.elsewhere = self._remote.for_conversations(context)
        self._manager.warm(context.space.owns)
        return context

    def chunks(self, identity: Identity, chunk_bytes: int) -> ChunkStore:
        require_whole_pages(chunk_bytes)
        space = ValueSpace(self._manager, self._config, identity, chunk_bytes)
        space.elsewhere = self._remote.for_values(space)
        return ChunkStore(space)

    def pages(self, identity: Identity, span_bytes: Sequence[int], page_tokens: int) -> PageStore:
        space = ValueSpace(self._manager, self._config, identity, sum(span_bytes))
        space.elsewhere = self._remote.for_values(space)
        return PageStore(space, span_bytes, page_tokens)

    def blobs(self, identity: Identity, *, is_shared: bool = True) -> BlobStore:
        """Without `is_shared`, the blobs concern only this machine, and never go to the bucket or come from it."""
        space = ValueSpace(self._manager, self._config, identity, chunk_bytes=0)
        if is_shared:
            space.elsewhere = self._remote.for_values(space)
        return BlobStore(space)

    # What concerns all faces.

    @property
    def block_bytes(self) -> int:
        return self._manager.block_bytes

    @property
    def is_remote_reachable(self) -> bool:
        """Whether there is a bucket, and it answers."""
        return self._remote.is_reachable

    def warm_latest(self) -> None:
        """Read the latest conversation of any identity into RAM, for a caller that does not know its own yet."""
        self._manager.warm(None)

    def count_request(self, tokens: int, reused: int, reason: str, saved_s: float = 0.0, client: str = "") -> None:
        """For `strata-tiers stats`. With a `client`, which is a short name, it also counts in that client's totals."""
        self._manager.accounts.count_request(tokens, reused, reason, saved_s, client)

    def count_tokens(self, tokens: int, reused: int) -> None:
        """More tokens of a request that has been counted already."""
        self._manager.accounts.count_tokens(tokens, reused)

    def savings(self, client: str = "") -> Savings:
        """What `count_request` has counted in this directory, for one client or for all."""
        counters = self._manager.accounts.counters()
        return Savings(history.totals_of(counters, client), history.totals_by_day(counters, client))

    def recent_refusals(self) -> list[str]:
        return self._manager.accounts.recent_refusals()

    def other_identities(self, of_blobs: Identity, of_rows: Identity, layout: Layout | None) -> list[OtherIdentity]:
        """What a model has stored under other identities than these two. `layout` is None if it is not known."""
        blobs = ValueSpace(self._manager, self._config, of_blobs, chunk_bytes=0).space
        current = Context(self._manager, self._config, of_rows, layout).space if layout else blobs
        in_use = {current.digest, blobs.digest}
        return self._manager.upkeep.survey(
            partial(other_identities, current=current, in_use=in_use, has_layout=bool(layout))
        )

    def stats(self) -> Stats:
        return self._remote.add_to_stats(self._manager.stats())

    def come_to_rest(self) -> None:
        """For tests and benchmarks: return once the background threads have done all that is due."""
        self._manager.come_to_rest()
        self._remote.come_to_rest()

    def close(self, seconds: float | None = None) -> Closed:
        """Save everything, newest first, and then upload it.

        It gives up after `seconds`, or else after `engine_close_s`, or when Ctrl-C is pressed twice.
        """
        gate = self._manager.gate
        if gate.is_forked:
            return Closed()  # It is the parent's to close.
        if seconds is None:
            seconds = self._config.engine_close_s
        deadline = math.inf if seconds is None else time.monotonic() + seconds

        def is_over() -> bool:
            return time.monotonic() >= deadline or deferred.waiting.count(signal.SIGINT) > 1

        with deferred, self._closing:
            if self._closed is None:
                gate.refuse_capture()
                self._manager.drain(is_over)
                self._remote.close(is_over)
                self._closed = self._remote.add_to_report(self._manager.close(is_over))
                atexit.unregister(self.close)
            return self._closed
