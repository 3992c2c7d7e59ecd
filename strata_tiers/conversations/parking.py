"""A park: from a prompt and its rows to a stored conversation. `Parking.run` has the steps.

1. See how much of the conversation can fit at all (admission.py).
2. Look up the entries that need not be copied again.
3. Insert the chunks, then the state, then the sides (inserting.py).
4. Mark the conversation as the latest, give it its title, and offer it to other machines.
5. Give up the states that it no longer needs (checkpoints.py and dead_branches.py).

A park returns when its bytes are in RAM. The manager writes them to disk behind it.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import xxhash

from ..blocks.descriptions import Label, unpack_thread
from ..blocks.entry import CACHED, KEPT, Entry
from ..blocks.insertion import Insertion
from ..blocks.keys import CHUNK
from ..blocks.manager import Get, Transaction
from ..blocks.moves import Tally
from ..results import Parked
from ..transfer.views import View
from . import checkpoints, dead_branches
from .admission import admit
from .context import Base, Context
from .elsewhere import Receipt
from .geometry import Column
from .index import path_to, signatures_of, states_along
from .inserting import Inserter
from .prompt import Prompt
from .sources import Source
from .survey import survey


class _Start(NamedTuple):
    """What is cached already of the conversation that is being parked."""

    path: list[Entry]  # Whole chunks that the caller's `base` vouches for. Their rows are not looked at again.
    sides: list[Entry]  # Whole sides, likewise.
    likely: list[Entry]  # Without a base: the ends of the match. It has the same tokens, and probably the same bytes.

    @property
    def ends(self) -> list[Entry]:
        """What the manager's lookup leases."""
        return self.known_ends + self.likely

    @property
    def known_ends(self) -> list[Entry]:
        if not self.path:
            return []
        return [self.path[-1], *self.sides]


class _Finished(NamedTuple):
    tokens: int  # How many can be restored.
    ends: list[Entry]  # The last chunk, the sides, and the last piece of the state. A flush of these saves the park.
    receipt: Receipt


class Parking:
    """One park, of the engine's arrays or of a live sequence."""

    def __init__(
        self,
        context: Context,
        prompt: Prompt,
        state: Mapping[int, View],
        optional: Sequence[Column],
        keep: bool,
        title: str | Label | None,
    ) -> None:
        """`optional` has the optional parts for which there are rows to park."""
        self._context = context
        self._manager = context.manager
        self._geometry = context.geometry
        self._prompt = prompt
        self._keep = keep
        self._title = context.title(title)
        self._thread = unpack_thread(self._title)
        self._started = time.perf_counter()
        self._tally = Tally()
        self._state_arrays = context.arrays(state) if state else None
        self._side_rows = self._geometry.side(optional) if optional else None

    def run(self, source: Source, base: Base | None, while_leased: Callable[[], None] | None = None) -> Parked:
        """`while_leased` is called before the park gives up its lease, so a live sequence can take its own in time."""
        context = self._context
        if self._prompt.length < max(1, context.config.min_tokens):
            nothing = _Finished(tokens=0, ends=[], receipt=context.elsewhere.publish(0, []))
            return self._result(nothing, path=[], sides=[])
        with self._manager.insert(self._tally) as insertion:
            inserter = self._insert(insertion, source, base)
            finished = self._finish(inserter, insertion.stamp)
            if while_leased:
                while_leased()
        self._thin_states(inserter)
        return self._result(finished, inserter.path, inserter.sides)

    def _insert(self, insertion: Insertion, source: Source, base: Base | None) -> Inserter:
        context = self._context
        prompt = self._prompt
        with_state = bool(self._state_arrays)
        tokens, self._side_rows = admit(context, prompt, with_state, self._side_rows, self._title, prompt.length)
        start = self._manager.lookup(partial(self._find_start, base, tokens), insertion.lease)
        root = context.space.new_root(prompt.salt)
        if tokens:
            root = insertion.begin(root, start.known_ends, start.likely)

        inserter = Inserter(
            context,
            insertion,
            prompt,
            tokens=tokens,
            root=root,
            path=start.path,
            sides=start.sides,
            thread=self._thread,
        )
        inserter.insert_chunks(source)
        if self._state_arrays and inserter.tokens == prompt.length:  # The state is that after the very last token.
            inserter.insert_state(self._state_arrays)
        if self._side_rows and inserter.tokens:
            inserter.insert_sides(source, self._side_rows)
        return inserter

    def _find_start(self, base: Base | None, tokens: int, get: Get) -> _Start:
        context = self._context
        prompt = self._prompt
        if base:
            unchanged_tokens = min(base.tokens, prompt.shared_with(base.prompt), tokens)
            path = self._reused_chunks(base, unchanged_tokens, get)
            if path:
                return _Start(path, self._reused_sides(base, path[-1].position, get), likely=[])
        match = context.index.match(context.root(prompt, get), prompt, tokens, need_state=False)
        return _Start(path=[], sides=[], likely=match.ends)

    def _reused_chunks(self, base: Base, tokens: int, get: Get) -> list[Entry]:
        """The base's whole chunks, up to `tokens`, that are still cached."""
        if not base.last_chunk:
            return []
        for entry in base.last_chunk.lineage():
            is_whole_chunk = entry.kind == CHUNK and entry.position % self._geometry.chunk.tokens == 0
            if is_whole_chunk and entry.position <= tokens:
                cached = get(entry.key)
                if cached:
                    return path_to(cached)
        return []

    def _reused_sides(self, base: Base, tokens: int, get: Get) -> list[Entry]:
        """The base's whole sides, up to `tokens`, that are still cached and have the parts that this park has."""
        rows = self._side_rows
        if not rows:
            return []
        sides = []
        for side in base.sides[: tokens // rows.tokens]:
            cached = get(side.key)
            if not cached or cached.position % rows.tokens != 0 or signatures_of(cached) != rows.signatures:
                break
            sides.append(cached)
        return sides

    def _finish(self, inserter: Inserter, stamp: int) -> _Finished:
        """Mark the conversation as the latest, give it its title, and publish it.

        Rows were stored for `row_tokens`. The result's `tokens` may be fewer: a restore cannot end inside an image,
        and a hybrid model's can end only at a state.
        """
        prompt = self._prompt
        path = inserter.path
        with self._manager.transaction() as tree:
            while path and path[-1].state not in CACHED:  # Another call has dropped it meanwhile.
                path.pop()
            row_tokens = 0
            ends = []
            if path:
                row_tokens = min(inserter.tokens, path[-1].position)
                ends.append(path[-1])
            ends += [side for side in inserter.sides if side.state in CACHED]
            earlier_states = states_along(path, row_tokens)
            whole_chunks = path[: row_tokens // self._geometry.chunk.tokens]

            new_state = inserter.state  # Its last piece.
            if not self._geometry.per_state:
                tokens = prompt.outside_images(row_tokens, self._geometry.step)
            elif new_state:
                tokens = row_tokens
                ends.append(new_state)
                kept = KEPT if self._keep else 0
                tree.set_flags(new_state, new_state.flags | kept)
            else:  # No state was stored now, so a restore would resume from an earlier one.
                match = self._context.find(prompt, prompt.length, False, tree.get)
                tokens = match.tokens
                if match.state:
                    ends.append(match.state[-1])

            tree.touch(ends + earlier_states, partial(self._prefix_hashes, whole_chunks), stamp)
            tree.mark_parked(ends, stamp)
            if path:
                self._give_title(tree, path[-1])
            receipt = self._context.elsewhere.publish(tokens, ends)
            if inserter.branch and inserter.branch.state in CACHED:
                # A client that changes an early token in each request leaves copies that will never match again.
                checkpoints.mark_dead_copy(tree, inserter.branch, prompt)
        return _Finished(tokens, ends, receipt)

    def _give_title(self, tree: Transaction, last_chunk: Entry) -> None:
        if not self._title:
            return
        if not self._thread and unpack_thread(last_chunk.description):
            return  # A park that names no thread does not take the end of a conversation that does.
        tree.describe(last_chunk, self._title)

    def _prefix_hashes(self, chunks: Sequence[Entry]) -> list[int]:
        """For the eviction policy. They are of tokens alone, so it knows a conversation after its eviction too."""
        latest = xxhash.xxh3_64_intdigest(self._context.space.root_key(self._prompt.salt))
        hashes = []
        for chunk in chunks:
            latest = xxhash.xxh3_64_intdigest(chunk.token_ids + chunk.media_hashes, latest)
            hashes.append(latest)
        return hashes

    def _thin_states(self, inserter: Inserter) -> None:
        """If this park stored a state, bring the conversation's states down towards the config's `checkpoints`."""
        context = self._context
        prompt = self._prompt
        with self._manager.transaction() as tree:
            state = inserter.state
            if not state:
                return
            most = context.config.checkpoints
            checkpoints.thin(tree, path_to(inserter.pieces[0].parent), prompt, state, most)
            along = survey(context.index, context.root(prompt, tree.get), prompt)
            dead_branches.thin(tree, along, prompt, self._title, most)

    def _result(self, finished: _Finished, path: list[Entry], sides: list[Entry]) -> Parked:
        manager = self._manager

        def wait(also_elsewhere: bool) -> None:
            manager.flush(finished.ends)
            if also_elsewhere:
                finished.receipt.wait()

        last_chunk = path[-1] if path else None
        return Parked(
            tokens=finished.tokens,
            usage=manager.accounts.add_usage(self._tally, commit_s=time.perf_counter() - self._started),
            _chain=Base(self._prompt, finished.tokens, self._context.space.digest, last_chunk, sides),
            _wait=wait,
        )
