"""TieredCache: the public calls that park and restore conversations by their tokens.

Each call checks its arguments and hands over to conversations/, whose `__init__.py` has a map. A call runs inside the
manager's `gate`, which refuses it if the cache is closed, and holds signal handlers back until it is over.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from .backend import Backend
from .blocks.descriptions import Label as Label  # Adapters import nothing under the faces, so they take it from here.
from .blocks.entry import Entry
from .blocks.manager import Get
from .config import Config
from .conversations import checkpoints
from .conversations.arguments import Named, require_rows, row_arrays, state_views, views_of
from .conversations.context import Base, Reservation
from .conversations.index import path_to
from .conversations.live import LiveSequence
from .conversations.parking import Parking
from .conversations.prompt import Prompt, checked_media
from .conversations.resolving import Resolver
from .conversations.restoring import restore
from .conversations.sources import ArraySource
from .errors import UsageError
from .identity import Identity, Media
from .layout import Layout, is_count
from .results import Closed, Matched, Parked, Restored, Stats
from .transfer.machine import Machine

Salt = str | bytes | None


class TieredCache:
    """Keeps one model's conversations in VRAM, RAM and on disk. Any thread may call it. See docs/api.md."""

    def __init__(
        self,
        config: Config,
        identity: Identity,
        layout: Layout,
        *,
        _machine: Machine | None = None,
        _backend: Backend | None = None,
    ) -> None:
        """An adapter may give a `_backend` that it has made from the same config. Closing either then closes both."""
        for value, kind in ((config, Config), (identity, Identity), (layout, Layout)):
            if not isinstance(value, kind):
                raise UsageError(f"{kind.__name__.lower()} must be a strata_tiers.{kind.__name__}, not {value!r:.80}")
        self._backend = _backend or Backend(config, layout, machine=_machine)
        self._context = self._backend.conversations(identity, layout)
        self._manager = self._context.manager
        self._geometry = self._context.geometry
        self._gate = self._manager.gate

    def match(self, prompt: Any, *, media: Iterable[Media] | None = None, salt: Salt = None) -> Matched:
        """Say what `restore` would give now. It moves no KV, and does not count as a use."""
        with self._gate, self._manager.lease() as lease:
            return Resolver(self._context, Prompt(prompt, media, salt), lease).preview()

    def restore(
        self,
        prompt: Any,
        kv: Named,
        state: Named | None = None,
        *,
        media: Iterable[Media] | None = None,
        salt: Salt = None,
        by_layer: bool = False,
    ) -> Restored:
        """Fill the first rows of `kv`, and `state`, from the longest stored prefix that is shorter than the prompt.

        With `by_layer`, the parts may reach a card one after another, in the layout's order, while the engine works.
        It must then call the result's `wait_for` before it touches a part's array.
        """
        return restore(self._context, Prompt(prompt, media, salt), kv, state, by_layer=by_layer)

    def park(
        self,
        tokens: Any,
        kv: Named,
        state: Named | None = None,
        *,
        media: Iterable[Media] | None = None,
        salt: Salt = None,
        base: Restored | Parked | None = None,
        keep: bool = False,
        title: str | Label | None = None,
    ) -> Parked:
        """Keep the rows of `tokens`, and the state at their end. Returns when the arrays may be changed again.

        `base` is an earlier result for these same arrays, and promises that its rows are unchanged.
        `keep` exempts this state from thinning. `title` is what `strata-tiers ls` shows.
        """
        with self._gate:
            prompt = Prompt(tokens, media, salt)
            rows = row_arrays(self._geometry, kv, writing=False, complete=True)
            require_rows(rows, prompt.length)
            views = state_views(self._geometry, state, writing=False)
            checked_base = None if base is None else self._base_of(base, "base")
            optional = [column for column in self._geometry.optional if column in rows]
            parking = Parking(self._context, prompt, views, optional, keep, title)
            source = ArraySource(self._context.arrays(views_of(rows)))
            return parking.run(source, checked_base)

    def _base_of(self, result: Restored | Parked, argument: str) -> Base:
        base = getattr(result, "_chain", None)
        if not isinstance(base, Base):
            raise UsageError(f"{argument} must be a result of restore or park, not a {type(result).__name__}")
        if base.space != self._context.space.digest:
            raise UsageError(f"{argument} comes from a cache with another identity or layout")
        return base

    def open(
        self, prompt: Any, state: Named | None = None, *, media: Iterable[Media] | None = None, salt: Salt = None
    ) -> LiveSequence:
        """Start a live sequence at the prompt's longest match, and fill `state`. Its rows stay in the tiers."""
        with self._gate:
            checked = Prompt(prompt, media, salt)
            return LiveSequence(self._context, checked, state_views(self._geometry, state, writing=True))

    def next_checkpoint(
        self, position: int, end: int, *, boundaries: Iterable[int] = (), media: Iterable[Media] | None = None
    ) -> int:
        """Where a prefill from `position` to `end` should next stop and park.

        That is a boundary, a periodic point, `end`, or where the prompt just restored parts from a stored one.
        """
        stops = list(boundaries)
        if not all(map(is_count, (position, end, *stops))) or position > end:
            raise UsageError(f"positions must be token counts, in order, not {position!r}, {end!r} and {stops!r:.80}")
        images = checked_media(media, end)
        forks = self._context.forks
        stops += forks.ahead_of(position, end)
        stop = checkpoints.next_checkpoint(position, end, self._context.config.checkpoint_every, stops, images)
        forks.advance(position, stop)
        return stop

    def drop(self, tokens: Any, *, media: Iterable[Media] | None = None, salt: Salt = None) -> int:
        """Forget what is stored at the end of `tokens`, and all that was built on it. Returns the bytes dropped.

        It is then gone from the disk, for every process, and from the bucket. Raises StorageError if one of those
        cannot be told.
        """
        with self._gate:
            context = self._context
            prompt = Prompt(tokens, media, salt)
            forgetting = context.elsewhere.forget(prompt)

            def built_on(get: Get) -> list[Entry]:
                tops = context.index.built_on(context.root(prompt, get), prompt)
                forgetting.include(tops)
                return tops

            try:
                return self._manager.remove(built_on)
            finally:
                forgetting.finish()

    def stats(self) -> Stats:
        return self._backend.stats()

    def close(self) -> Closed:
        """Make everything parked durable, newest first and within `engine_close_s`, and report what was not."""
        return self._backend.close()

    def __enter__(self) -> TieredCache:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # The rest is for slots.py and the adapters in engines/.

    @contextmanager
    def _reserving(self, prompt: Any, media: Iterable[Media] | None, salt: Salt) -> Iterator[None]:
        """Keep a prompt's match from being evicted by the parks that come before its restore."""
        with self._gate, self._manager.lease() as lease:
            checked = Prompt(prompt, media, salt)
            reservation = Reservation(checked, Resolver(self._context, checked, lease).look_up())
            self._context.reserved.append(reservation)
            try:
                yield
            finally:
                self._context.reserved.remove(reservation)

    def _unkeep_earlier(self, parked: Parked, *, after: int) -> None:
        """Leave to thinning the kept states that lie past `after` tokens and before this park's."""
        with self._gate, self._manager.transaction() as tree:
            path = path_to(self._base_of(parked, "parked").last_chunk)
            checkpoints.unkeep(tree, path, after, parked.tokens)

    def _unkeep(self, tokens: Any, salt: Salt) -> None:
        """Undo `keep` for the state at the end of these tokens, if there is one, so that it may be removed."""
        prompt = Prompt(tokens, None, salt)
        with self._gate, self._manager.transaction() as tree:
            match = self._context.find(prompt, prompt.length, False, tree.get)
            if match.state and match.tokens == prompt.length:
                checkpoints.unkeep_one(tree, match.state[-1])

    def _stored_after_match(self, prompt: Any, media: Iterable[Media], salt: Salt, count: int) -> bytes:
        """The token ids with which the closest stored conversation goes on, from where the prompt leaves it."""
        checked = Prompt(prompt, media, salt)
        with self._gate, self._manager.transaction() as tree:
            root = self._context.root(checked, tree.get)
            return self._context.index.stored_after_match(root, checked, count) if root else b""

    def _trace(self, prompt: Any, media: Iterable[Media], salt: Salt) -> None:
        """Record a request in the config's `trace`, for an adapter that counts its own requests."""
        self._context.trace(Prompt(prompt, media, salt))

    def _require_rows(self, kv: Named, tokens: int) -> None:
        """Raise now if a later park of so many tokens would refuse these arrays."""
        require_rows(row_arrays(self._geometry, kv, writing=False, complete=True), tokens)
