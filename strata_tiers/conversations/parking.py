"""Parking: seal a conversation's chunks, then its state, then its optional parts; stamp it; thin its states."""

from __future__ import annotations

import functools
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import xxhash

from ..blocks.entry import KEPT, Entry
from ..blocks.ledger import Lease
from ..blocks.moves import Tally
from ..results import Parked
from ..tiers.directory import KEY_BYTES
from ..transfer.views import View
from . import checkpoints
from .context import Chain, Context
from .fitting import fitting
from .geometry import Column
from .index import path_to, states_along
from .keys import CHUNK
from .prompt import Prompt
from .sealing import Sealer
from .sources import ArraySource, Source


class Parking:
    """One park, of the engine's arrays or of a live sequence."""

    def __init__(
        self, context: Context, prompt: Prompt, state: Mapping[int, View], optional: Sequence[Column], keep: bool
    ) -> None:
        self._context, self._manager, self._geometry = context, context.manager, context.geometry
        self._forest, self._rows = context.manager.forest, context.geometry.chunk
        self._prompt, self._keep = prompt, keep
        self._started = time.perf_counter()
        self.tally: Tally = Counter()
        self._state = ArraySource(self._manager, context.arrays(state), self.tally) if state else None
        self._side_rows = self._geometry.side(optional) if optional else None
        self._stamp = 0

    def run(self, source: Source, base: Chain | None, while_leased: Callable[[], None] = lambda: None) -> Parked:
        context, prompt = self._context, self._prompt
        if prompt.length < max(1, context.config.min_tokens):
            return self._result(0, [], [], [])
        with context.parking, self._manager.lease(writing=True) as lease:
            sealer = self._begin(base, lease)
            sealer.seal_chunks(source)
            if self._state and sealer.tokens == prompt.length:
                sealer.seal_state(self._state)
            if self._side_rows and sealer.tokens:
                sealer.seal_sides(source, self._side_rows)
            restorable, ends = self._finish(sealer)
            while_leased()
        with self._manager.lock:
            if sealer.state:
                path, in_use = path_to(sealer.pieces[0].parent), self._manager.ledger.being_read()
                checkpoints.thin(self._forest, path, prompt, sealer.state, context.config.checkpoints, in_use)
        return self._result(restorable, ends, sealer.path, sealer.sides)

    def _result(self, tokens: int, ends: list[Entry], path: list[Entry], sides: list[Entry]) -> Parked:
        return Parked(
            tokens=tokens,
            usage=self._context.account(self.tally, commit_s=time.perf_counter() - self._started),
            _chain=Chain(self._prompt, tokens, self._context.space.digest, path[-1] if path else None, sides),
            _wait=functools.partial(self._manager.wait, ends),
        )

    def _begin(self, base: Chain | None, lease: Lease) -> Sealer:
        context, prompt = self._context, self._prompt
        reusable = min(base.tokens, prompt.shared_with(base.prompt)) if base else 0
        with self._manager.ledger.lookup():
            tokens, self._side_rows = fitting(context, prompt, bool(self._state), self._side_rows)
            self._stamp = self._manager.ledger.now()
            if not (root := context.root(prompt)):
                root = context.space.new_root(prompt.salt)
                root.parked_at = root.used_at = self._stamp
                if tokens:
                    self._forest.add(root, None)
            sealer = Sealer(context, prompt, root, tokens, self._stamp, lease, self.tally)
            if base:
                sealer.path = self._reused_chunks(base, min(reusable, tokens))
                sealer.sides = self._reused_sides(base, len(sealer.path) * self._rows.tokens)
            if not sealer.path:
                sealer.likely = context.index.match(root, prompt, prompt.length, need_state=False).ends
            sealer.hold()
        return sealer

    def _reused_chunks(self, base: Chain, tokens: int) -> list[Entry]:
        """The base's whole chunks, up to `tokens`, that are still listed."""
        for chunk in base.last_chunk.lineage() if base.last_chunk else ():
            whole = chunk.kind == CHUNK and chunk.position % self._rows.tokens == 0
            if whole and chunk.position <= tokens and chunk.key in self._forest.entries:
                return path_to(self._forest.entries[chunk.key])
        return []

    def _reused_sides(self, base: Chain, tokens: int) -> list[Entry]:
        sides = []
        if rows := self._side_rows:
            for side in base.sides[: tokens // rows.tokens]:
                current = self._forest.entries.get(side.key)
                if not current or current.position % rows.tokens or current.note[KEY_BYTES:] != rows.signatures:
                    break
                sides.append(current)
        return sides

    def _finish(self, sealer: Sealer) -> tuple[int, list[Entry]]:
        """Stamp the conversation. Returns how much of it can be restored, and the entries that `wait` needs."""
        context, manager, forest, prompt = self._context, self._manager, self._forest, self._prompt
        with manager.lock:
            path = sealer.path
            while path and not path[-1].listed:  # It was dropped meanwhile.
                path.pop()
            tokens = min(sealer.tokens, path[-1].position) if path else 0
            ends = [entry for entry in (*path[-1:], *sealer.sides) if entry.listed]
            earlier = states_along(path, tokens)
            whole_chunks = path[: tokens // self._rows.tokens]
            if not self._geometry.per_state:
                tokens = prompt.outside_images(tokens, self._geometry.step)
            elif state := sealer.state:
                ends.append(state)
                forest.set_flags(state, state.flags | KEPT * self._keep)
            else:
                match = context.index.match(context.root(prompt), prompt, prompt.length, need_state=True)
                tokens = match.tokens
                ends += match.state[-1:]
            cohort = forest.policy.visit(lambda: self._trail(whole_chunks), self._stamp)
            for entry in (*ends, *earlier):
                forest.touch(entry, self._stamp, cohort)
            for entry in ends:
                forest.mark_parked(entry, self._stamp)
            if sealer.branch and sealer.branch.listed:
                checkpoints.mark_dead_copy(forest, sealer.branch, prompt)
            if manager.writer:
                manager.writer.agenda.newest = ends
        return tokens, ends

    def _trail(self, chunks: Sequence[Entry]) -> list[int]:
        """A hash of each prefix. It is of tokens alone, so a conversation is known after its eviction too."""
        trail = [xxhash.xxh3_64_intdigest(self._context.space.root_key(self._prompt.salt))]
        for chunk in chunks:
            trail.append(xxhash.xxh3_64_intdigest(chunk.label + chunk.note, trail[-1]))
        return trail[1:]
