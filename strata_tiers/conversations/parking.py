"""Parking: seal a conversation's chunks, then its state, then its optional parts, and publish what is new."""

from __future__ import annotations

import functools
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing

import xxhash

from ..blocks.entry import KEPT, PARTIAL, Entry, blocks_for, row_bytes_for
from ..blocks.mover import Move, Tally
from ..results import Parked
from ..tiers.directory import KEY_BYTES
from ..tiers.jobs import Views
from . import checkpoints
from .context import Chain, Context
from .geometry import Column, Rows
from .index import NO_KEY, carriers, path_to, start_of, states_along
from .keys import CHUNK, LONGEST_NAME_BYTES, SIDE, STATE, derive
from .prompt import TOKEN_BYTES, Prompt
from .sources import ArraySource, Source, Wanted, Windows

_ROOT_ROW_BYTES = row_bytes_for(0, LONGEST_NAME_BYTES + KEY_BYTES)


def _number(value: int) -> bytes:
    return value.to_bytes(8, "little")


class Parking:
    """One park. `path` grows chunk by chunk, and a lease on its end keeps all of it while it streams to disk."""

    def __init__(self, context: Context, prompt: Prompt, state: Views, optional: Sequence[Column], keep: bool) -> None:
        self._context, self._manager, self._geometry = context, context.manager, context.geometry
        self._forest, self._rows = context.manager.forest, context.geometry.chunk
        self._prompt, self._keep = prompt, keep
        self._started = time.perf_counter()
        self.tally: Tally = Counter()
        self._state = ArraySource(self._manager, context.arrays(state), self.tally) if state else None
        self._side_rows = self._geometry.side(optional) if optional else None
        self._lease = self._manager.lease(writing=True)
        self.path: list[Entry] = []
        self.sides: list[Entry] = []
        self._pieces: list[Entry] = []
        self._likely: list[Entry] = []
        self._branch: Entry | None = None
        self._tokens = self._stamp = 0
        self._end_key = b""

    def run(self, source: Source, base: Chain | None, while_leased: Callable[[], None] = lambda: None) -> Parked:
        prompt = self._prompt
        ends: list[Entry] = []
        restorable = 0
        if prompt.length and prompt.length >= self._context.config.min_tokens:
            with self._context.parking, self._lease:
                self._begin(base)
                self._seal_chunks(source)
                if self._state and self._tokens == prompt.length:
                    self._seal_state(self._state)
                if self._side_rows and self._tokens:
                    self._seal_sides(source, self._side_rows)
                restorable, ends = self._finish()
                while_leased()
            with self._manager.lock:
                if self._pieces and self._pieces[-1].listed and not self._pieces[-1].flags & PARTIAL:
                    path = path_to(self._pieces[0].parent)
                    most, in_use = self._context.config.checkpoints, self._manager.ledger.being_read()
                    checkpoints.thin(self._forest, path, prompt, self._pieces[-1], most, in_use)
        context = self._context
        return Parked(
            tokens=restorable,
            usage=context.account(self.tally, commit_s=time.perf_counter() - self._started),
            _chain=Chain(prompt, restorable, context.space.digest, self.path[-1] if self.path else None, self.sides),
            _wait=functools.partial(self._manager.wait, ends),
        )

    # Before the first byte.

    def _fitting_tokens(self) -> int:
        """The longest prefix that the last tier could hold. Optional parts are given up before required ones."""
        length, rows, block_bytes = self._prompt.length, self._rows, self._geometry.block_bytes
        pieces = len(self._geometry.state_patterns) if self._state else 0
        notes = len(self._prompt.note(0, length))

        def fits(tokens: int, side: Rows | None) -> bool:
            blocks, row_bytes = pieces, _ROOT_ROW_BYTES + notes + tokens * TOKEN_BYTES + pieces * row_bytes_for(1, 0)
            for each, text_bytes in ((rows, 0), (side, KEY_BYTES + len(side.signatures) if side else 0)):
                if each:
                    whole, rest = divmod(tokens, each.tokens)
                    blocks += whole * each.blocks + blocks_for(each.size(rest), block_bytes)
                    row_bytes += (whole + bool(rest)) * row_bytes_for(each.blocks, text_bytes)
            return self._manager.could_fit(blocks, row_bytes)

        if fits(length, self._side_rows):
            return length
        self._side_rows = None
        last_tier = "disk" if self._manager.store else "ram"
        self._manager.ledger.refuse(
            last_tier, "too_large", f"a conversation of {length} tokens is too large for the {last_tier} tier"
        )
        if fits(length, None):
            return length
        low, high = 0, 0 if self._geometry.per_state else length // rows.tokens  # Rows without their state are useless.
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (middle, high) if fits(middle * rows.tokens, None) else (low, middle - 1)
        return low * rows.tokens

    def _begin(self, base: Chain | None) -> None:
        context, prompt = self._context, self._prompt
        reusable = min(base.tokens, prompt.shared_with(base.prompt)) if base else 0
        with self._manager.ledger.lookup():
            self._tokens, self._stamp = self._fitting_tokens(), self._manager.ledger.now()
            if not (root := context.root(prompt)):
                root = context.space.new_root(prompt.salt)
                root.parked_at = root.used_at = self._stamp
                if self._tokens:
                    self._forest.add(root, None)
            self._root = root
            if base:
                self._reuse(base, min(reusable, self._tokens))
            if not self.path:
                # These are probably about to be found equal, so making room must not evict them first.
                self._likely = context.index.match(root, prompt, prompt.length, need_state=False).ends
            self._hold()

    def _reuse(self, base: Chain, tokens: int) -> None:
        chunk = base.last_chunk
        while chunk and chunk.kind == CHUNK:
            whole = len(chunk.label) == self._rows.tokens * TOKEN_BYTES
            if whole and chunk.position <= tokens and chunk.key in self._forest.entries:
                self.path = path_to(self._forest.entries[chunk.key])
                break
            chunk = chunk.parent
        if rows := self._side_rows:
            for side in base.sides[: len(self.path) * self._rows.tokens // rows.tokens]:
                current = self._forest.entries.get(side.key)
                if not current or current.position % rows.tokens or current.note[KEY_BYTES:] != rows.signatures:
                    break
                self.sides.append(current)

    def _hold(self) -> None:
        last = self.path[-1] if self.path else self._root
        self._lease.move_to([last, *self._pieces[-1:], *self.sides, *self._likely])

    # Sealing.

    def _seal(self, windows: Windows, name: Callable[[Entry], None], place: Callable[[Entry], Entry | None]) -> bool:
        """Hash each entry, have it named, and have it placed in the forest. Returns False if one could not be."""
        manager = self._manager
        with closing(windows):
            for window in windows:
                try:
                    for entry in window:
                        entry.digest = entry.digest_of([(0, entry.size)])
                        name(entry)
                    with manager.lock:
                        twins = self._forest.find(entry.key for entry in window)
                    manager.drop_if_damaged(twins)
                    with manager.lock:
                        placed = all(place(entry) for entry in window)
                        self._hold()
                finally:
                    manager.unpin(window)
                if not placed:
                    return False
        return True

    def _publish(self, entry: Entry, parent: Entry) -> Entry | None:
        """List an entry, unless a twin is listed already. Returns the one that is."""
        manager = self._manager
        if not parent.listed:
            return None
        if twin := self._forest.entries.get(entry.key):
            twin.successor = None  # It is wanted in its own right again.
            if twin.ram is None:
                manager.pool.pin(entry)
                manager.pool.adopt(twin, entry)
                manager.pool.unpin([twin])
            return twin
        if self._likely:
            self._likely = []
            self._hold()
        if not manager.store:
            with self._forest.shielding([parent, *self.path[-1:], *self._pieces[-1:], *self.sides]):
                if not manager.trim_ram(0 if entry.holds else entry.blocks):
                    return None
        entry.used_at = self._stamp
        self._forest.add(entry, parent)
        self._forest.mark_parked(entry, self._stamp)
        self.tally["written_bytes"] += entry.size
        return entry

    def _seal_chunks(self, source: Source) -> None:
        rows, prompt = self._rows, self._prompt
        self._end_key = (self.path[-1] if self.path else self._root).key
        origins = iter(range(len(self.path) * rows.tokens, self._tokens, rows.tokens))
        longer = self._longer_chunks()

        def name(entry: Entry) -> None:
            start = next(origins)
            entry.kind, entry.position = CHUNK, min(start + rows.tokens, self._tokens)
            entry.label, entry.note = prompt.label(start, entry.position), prompt.note(start, entry.position)
            entry.flags = PARTIAL if self._geometry.per_state else 0
            entry.key = self._end_key = derive(CHUNK, self._end_key, entry.label, entry.note, entry.digest)

        def place(entry: Entry) -> Entry | None:
            parent = self.path[-1] if self.path else self._root
            cover = next(
                (chunk for chunk in longer.get(entry.digest, ()) if chunk.parent is parent and chunk.listed), None
            )
            is_tail = entry.position % rows.tokens
            if not (listed := cover if cover and is_tail else self._publish(entry, parent)):
                return None
            if listed is entry and len(parent.children) > 1:
                self._branch = self._branch or entry
                self._replace_shorter(entry, rows, start_of(entry), self._tails_of(entry, parent))
            if not is_tail:
                source.published(rows, len(self.path), listed)
            self.path.append(listed)
            return listed

        self._seal(source.produce(rows, len(self.path), self._tokens), name, place)
        self._tokens = min(self._tokens, self.path[-1].position if self.path else 0)

    def _tails_of(self, chunk: Entry, parent: Entry) -> list[Entry]:
        start = start_of(chunk)
        return [
            other
            for other in parent.children
            if other.kind == CHUNK and other.position < chunk.position and chunk.label.startswith(other.label)
            and self._prompt.agreement(start, other.label, other.note) == other.position
        ]  # fmt: skip

    def _replace_shorter(self, entry: Entry, rows: Rows, start: int, shorter: Sequence[Entry]) -> None:
        for other in shorter:
            if entry.digest_of(rows.ranges(entry.position - start, other.position - start)) == other.digest:
                self._manager.ledger.replace_later(other, entry)

    def _longer_chunks(self) -> dict[bytes, list[Entry]]:
        """Stored chunks that go on past this conversation's tail, by the digest of their rows up to its end."""
        rows, start = self._rows, self._tokens - self._tokens % self._rows.tokens
        if start == self._tokens:
            return {}
        with self._manager.lock:
            chunks = self._context.index.chunks_past(self._root, self.path, self._prompt, self._tokens)
        return self._by_prefix_digest(chunks, rows, start)

    def _by_prefix_digest(self, entries: Sequence[Entry], rows: Rows, start: int) -> dict[bytes, list[Entry]]:
        found: dict[bytes, list[Entry]] = {}

        def hash_prefixes(moves: list[Move]) -> None:
            for entry, _, _ in moves:
                digest = entry.digest_of(rows.ranges(entry.position - start, self._tokens - start))
                found.setdefault(digest, []).append(entry)

        if entries:
            self._manager.mover.promote(map(Move, entries), while_pinned=hash_prefixes)
        return found

    def _seal_state(self, source: ArraySource) -> None:
        patterns = self._geometry.state_patterns
        # Named after the tail that this position would have, so the key holds wherever the state later moves.
        keys = [self._end_key]

        def name(entry: Entry) -> None:
            entry.kind, entry.position = STATE, self._tokens
            entry.flags = PARTIAL if len(keys) < len(patterns) else 0
            entry.key = derive(STATE, keys[-1], entry.digest)
            keys.append(entry.key)

        def place(entry: Entry) -> Entry | None:
            if listed := self._publish(entry, self._pieces[-1] if self._pieces else self.path[-1]):
                self._pieces.append(listed)
            return listed

        self._seal(source.gather([Wanted(pattern.size, [pattern]) for pattern in patterns]), name, place)

    def _seal_sides(self, source: Source, rows: Rows) -> None:
        chunk_tokens, signatures = self._rows.tokens, rows.signatures
        del self.sides[self._tokens // rows.tokens :]
        keys = [self.sides[-1].key if self.sides else NO_KEY]
        origins = iter(range(len(self.sides) * rows.tokens, self._tokens, rows.tokens))
        last_start = self._tokens - self._tokens % rows.tokens
        with self._manager.lock:
            past = self._context.index.sides_past(self.path[-1], self._tokens, last_start + rows.tokens, signatures)
        longer = self._by_prefix_digest(past if last_start < self._tokens else [], rows, last_start)

        def name(entry: Entry) -> None:
            entry.kind, entry.position = SIDE, min(next(origins) + rows.tokens, self._tokens)
            entry.note = keys[-1] + signatures
            host = (
                self._end_key if entry.position == self._tokens else self.path[entry.position // chunk_tokens - 1].key
            )
            entry.key = derive(SIDE, host, _number(entry.position), entry.note, entry.digest)
            keys.append(entry.key)

        def place(entry: Entry) -> Entry | None:
            start, host = len(self.sides) * rows.tokens, (entry.position - 1) // chunk_tokens
            is_tail = entry.position % rows.tokens
            cover = next(
                (side for side in longer.get(entry.digest, ()) if side.note == entry.note and side.listed), None
            )
            if not (listed := cover if cover and is_tail else self._publish(entry, self.path[host])):
                return None
            if listed is entry:
                hosts = carriers(self.path[start // chunk_tokens : host + 1])
                shorter = [
                    other for chunk in hosts for other in chunk.children
                    if other.kind == SIDE and other.note == entry.note and start < other.position < entry.position
                ]  # fmt: skip
                self._replace_shorter(entry, rows, start, shorter)
            if not is_tail:
                source.published(rows, len(self.sides), listed)
            self.sides.append(listed)
            return listed

        self._seal(source.produce(rows, len(self.sides), self._tokens), name, place)

    # After the last byte.

    def _finish(self) -> tuple[int, list[Entry]]:
        """Stamp the conversation. Returns how much of it can be restored, and the entries that `wait` needs."""
        manager, forest, prompt = self._manager, self._forest, self._prompt
        with manager.lock:
            self.path = (
                [chunk for chunk in self.path if chunk.listed] if self.path and not self.path[-1].listed else self.path
            )
            tokens = min(self._tokens, self.path[-1].position) if self.path else 0
            ends = [entry for entry in (*self.path[-1:], *self.sides) if entry.listed]
            earlier = states_along(self.path, tokens)
            if not self._geometry.per_state:
                tokens = prompt.outside_images(tokens, self._geometry.step)
            elif self._pieces and self._pieces[-1].listed and not self._pieces[-1].flags & PARTIAL:
                ends.append(self._pieces[-1])
                forest.set_flags(ends[-1], ends[-1].flags | KEPT * self._keep)
            else:
                match = self._context.index.match(self._context.root(prompt), prompt, prompt.length, need_state=True)
                tokens = match.tokens
                ends += match.state[-1:]
            cohort = forest.policy.visit(self._trail, self._stamp) if ends else 0
            for entry in (*ends, *earlier):
                forest.touch(entry, self._stamp, cohort)
            for entry in ends:
                forest.mark_parked(entry, self._stamp)
            if self._branch and self._branch.listed:
                checkpoints.mark_dead_copy(forest, self._branch, prompt)
            if manager.writer:
                manager.writer.newest = ends
        return tokens, ends

    def _trail(self) -> list[int]:
        """A hash of each whole-chunk prefix. It is of tokens alone, so a conversation is known after eviction too."""
        trail = [xxhash.xxh3_64_intdigest(self._root.key)]
        for chunk in self.path[: self._tokens // self._rows.tokens]:
            trail.append(xxhash.xxh3_64_intdigest(chunk.label + chunk.note, trail[-1]))
        return trail[1:]
