"""Parking: insert a conversation's chunks, then its state, then its optional parts; stamp it; thin its states."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import xxhash

from ..blocks.descriptions import Label, unpack_thread
from ..blocks.entry import CACHED, KEPT, Entry
from ..blocks.keys import CHUNK
from ..blocks.manager import Get
from ..blocks.moves import Tally
from ..results import Parked
from ..transfer.views import View
from . import checkpoints, dead_branches
from .admission import admit
from .context import Chain, Context
from .elsewhere import Receipt
from .geometry import Column
from .index import path_to, signatures_of, states_along
from .inserting import Inserter
from .prompt import Prompt
from .sources import Source


class _Start(NamedTuple):
    """What a base vouches for, or else the entries that have the same tokens, and so probably the same bytes."""

    path: list[Entry]
    sides: list[Entry]
    likely: list[Entry]

    @property
    def ends(self) -> list[Entry]:
        return [*self.path[-1:], *self.sides, *self.likely]


class _Finished(NamedTuple):
    tokens: int  # How many can be restored.
    ends: list[Entry]  # The last chunk, the sides, and the last piece of the state. Once these are durable, all is.
    receipt: Receipt


class Parking:
    """One park, of the engine's arrays or of a live sequence."""

    def __init__(
        self, context: Context, prompt: Prompt, state: Mapping[int, View], optional: Sequence[Column], keep: bool,
        title: str | Label | None,
    ) -> None:  # fmt: skip
        self._context, self._manager, self._geometry = context, context.manager, context.geometry
        self._prompt, self._keep, self._rows = prompt, keep, context.geometry.chunk
        self._title = context.title(title)
        self._thread = unpack_thread(self._title)
        self._started, self._tally = time.perf_counter(), Tally()
        self._state = context.arrays(state) if state else None
        self._side_rows = self._geometry.side(optional) if optional else None

    def run(self, source: Source, base: Chain | None, while_leased: Callable[[], None] = lambda: None) -> Parked:
        context, manager, prompt = self._context, self._manager, self._prompt
        if prompt.length < max(1, context.config.min_tokens):
            return self._result(_Finished(0, [], context.elsewhere.publish(0, [])), [], [])
        with manager.insert(self._tally) as insertion:
            tokens, self._side_rows = admit(
                context, prompt, bool(self._state), self._side_rows, self._title, prompt.length
            )
            path, sides, likely = manager.lookup(partial(self._find_start, base, tokens), insertion.lease)
            root = context.space.new_root(prompt.salt)
            root = insertion.begin(root, [*path[-1:], *sides], likely) if tokens else root
            inserter = Inserter(context, insertion, prompt, tokens, root, path, sides, self._thread)
            inserter.insert_chunks(source)
            if self._state and inserter.tokens == prompt.length:
                inserter.insert_state(self._state)
            if self._side_rows and inserter.tokens:
                inserter.insert_sides(source, self._side_rows)
            finished = self._finish(inserter, insertion.stamp)
            while_leased()
        with manager.transaction() as tree:
            if state := inserter.state:
                most = context.config.checkpoints
                checkpoints.thin(tree, path_to(inserter.pieces[0].parent), prompt, state, most)
                route = context.index.route(context.root(prompt, tree.get), prompt)
                dead_branches.thin(tree, route, prompt, self._title, most)
        return self._result(finished, inserter.path, inserter.sides)

    def _result(self, finished: _Finished, path: list[Entry], sides: list[Entry]) -> Parked:
        manager = self._manager

        def wait(also_elsewhere: bool) -> None:
            manager.flush(finished.ends)
            if also_elsewhere:
                finished.receipt.wait()

        return Parked(
            tokens=finished.tokens,
            usage=manager.account(self._tally, commit_s=time.perf_counter() - self._started),
            _chain=Chain(self._prompt, finished.tokens, self._context.space.digest, path[-1] if path else None, sides),
            _wait=wait,
        )

    def _find_start(self, base: Chain | None, tokens: int, get: Get) -> _Start:
        context, prompt = self._context, self._prompt
        if base and (path := self._reused_chunks(base, min(base.tokens, prompt.shared_with(base.prompt), tokens), get)):
            return _Start(path, self._reused_sides(base, len(path) * self._rows.tokens, get), [])
        return _Start([], [], context.index.match(context.root(prompt, get), prompt, tokens, need_state=False).ends)

    def _reused_chunks(self, base: Chain, tokens: int, get: Get) -> list[Entry]:
        """The base's whole chunks, up to `tokens`, that are still cached."""
        for chunk in base.last_chunk.lineage() if base.last_chunk else ():
            whole = chunk.kind == CHUNK and chunk.position % self._rows.tokens == 0
            if whole and chunk.position <= tokens and (cached := get(chunk.key)):
                return path_to(cached)
        return []

    def _reused_sides(self, base: Chain, tokens: int, get: Get) -> list[Entry]:
        sides = []
        if rows := self._side_rows:
            for side in base.sides[: tokens // rows.tokens]:
                cached = get(side.key)
                if not cached or cached.position % rows.tokens or signatures_of(cached) != rows.signatures:
                    break
                sides.append(cached)
        return sides

    def _finish(self, inserter: Inserter, stamp: int) -> _Finished:
        """Stamp the conversation as the latest, give it its title, and publish it."""
        prompt, path = self._prompt, inserter.path
        with self._manager.transaction() as tree:
            while path and path[-1].state not in CACHED:  # It was dropped meanwhile.
                path.pop()
            tokens = min(inserter.tokens, path[-1].position) if path else 0
            ends = [entry for entry in (*path[-1:], *inserter.sides) if entry.state in CACHED]
            earlier = states_along(path, tokens)
            whole_chunks = path[: tokens // self._rows.tokens]
            if not self._geometry.per_state:
                tokens = prompt.outside_images(tokens, self._geometry.step)
            elif state := inserter.state:
                ends.append(state)
                tree.set_flags(state, state.flags | KEPT * self._keep)
            else:
                match = self._context.find(prompt, prompt.length, False, tree.get)
                tokens = match.tokens
                ends += match.state[-1:]
            tree.touch((*ends, *earlier), partial(self._trail, whole_chunks), stamp)
            tree.mark_parked(ends, stamp)
            # A park that names no thread does not take an end from one that has a name.
            if path and self._title and (self._thread or not unpack_thread(path[-1].description)):
                tree.describe(path[-1], self._title)
            receipt = self._context.elsewhere.publish(tokens, ends)
            if inserter.branch and inserter.branch.state in CACHED:
                checkpoints.mark_dead_copy(tree, inserter.branch, prompt)
        return _Finished(tokens, ends, receipt)

    def _trail(self, chunks: Sequence[Entry]) -> list[int]:
        """A hash of each prefix. It is of tokens alone, so a conversation is known after its eviction too."""
        trail = [xxhash.xxh3_64_intdigest(self._context.space.root_key(self._prompt.salt))]
        for chunk in chunks:
            trail.append(xxhash.xxh3_64_intdigest(chunk.token_ids + chunk.media_hashes, trail[-1]))
        return trail[1:]
