"""Decides whether the bucket is worth asking and fetching from, and brings what it has into the local tiers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property

from ...blocks.entry import Entry
from ...blocks.manager import Lease
from ...blocks.moves import Tally
from ...conversations.admission import admit
from ...conversations.context import Context
from ...conversations.index import Match, short_parts
from ...conversations.prompt import Prompt
from ...results import Matched, Reason
from ..index.search import Offer, Search
from ..objects import DATA, Object, name_of
from ..tier import Remote
from .importing import Import, cached_chunks

# Hears of the chunks of a path from some number on, which have just arrived, and of the tokens that are expected.
Arrived = Callable[[Sequence[Entry], int, int], None]

_ROUNDS, _STATE_TRIES = 3, 8
# Where the local copy has other bytes, all of the bucket's must come. Fetching is taken to be this much quicker than
# reading again.
_SPEEDUP = 8


class Fetch:
    """For one match or one restore. All of it has one deadline."""

    def __init__(self, context: Context, remote: Remote, prompt: Prompt, with_sides: bool) -> None:
        self._context, self._remote, self._prompt, self._with_sides = context, remote, prompt, with_sides
        self._call, self._gain = remote.call(), max(1, context.config.remote_min_tokens)
        self._limit = prompt.length - 1
        for dropped in list(context.dropping):
            if prompt.shared_with(dropped) == dropped.length:
                step = context.geometry.chunk.tokens
                self._limit = min(self._limit, (dropped.length - 1) // step * step)
        self._furthest: Offer | None = None  # The one that agrees with the prompt for longest.
        self._promised = 0
        self._fault: Reason | None = None

    def explain(self, match: Match) -> None:
        """Add to a local match what the bucket has shown."""
        furthest = self._furthest
        knows_more = furthest and furthest.reach + (match.reason == "end") > match.matched
        if furthest and knows_more and match.tokens >= furthest.tokens:
            match.matched, match.reason = furthest.reach, furthest.reason
        if self._fault and (match.tokens < self._promised or not self._promised):
            match.reason = self._fault

    @cached_property
    def _search(self) -> Search:
        return Search(self._context, self._remote, self._prompt, self._limit)

    def _may_pay(self, have: int) -> bool:
        return have + self._gain <= self._limit and not self._call.has_failed and not self._remote.is_away

    def begin(self, have: int) -> None:
        """Start to ask, so that the round trip overlaps the load of the `have` tokens that are here."""
        if self._may_pay(have):
            with self._call.asking() as requests:
                self._search.begin(requests, have, have + self._gain)

    def offer(self, have: int) -> Offer | None:
        """The best, if it is worth more than the `have` tokens that are here."""
        if not self._may_pay(have):
            return None
        search = self._search
        with self._call.asking() as requests:
            search.read_index(requests, have + self._gain)
            for _ in range(_STATE_TRIES):
                offers = [each if self._with_sides else _without_sides(each, self._context) for each in search.offers()]
                self._furthest = max(offers, key=lambda each: each.reach, default=None)
                best = self._best([each for each in offers if each.tokens >= have + self._gain], have)
                if not best or search.has_state(requests, best):
                    return best
        self._fault = "timeout" if self._call.has_failed else self._fault
        return None

    def matched(self, have: int) -> Matched | None:
        if not (offer := self.offer(have)):
            return None
        context, covered = self._context, offer.sides[-1].position if offer.sides else 0
        stored = context.index.columns_of(offer.branch.signatures)
        short = short_parts(context.geometry.optional, offer.tokens, stored, covered)
        missing = {column.name: first for column, first in short.items()}
        return Matched(tokens=offer.tokens, matched=offer.reach, reason=offer.reason, missing=missing)

    def _best(self, offers: list[Offer], have: int) -> Offer | None:
        context, step = self._context, self._context.geometry.chunk.tokens
        for offer in sorted(offers, key=lambda each: (each.tokens, len(each.sides), each.branch.parked_at))[::-1]:
            columns = context.index.columns_of(offer.branch.signatures)
            side = context.geometry.side(columns) if offer.sides else None
            tokens, side = admit(context, self._prompt, bool(offer.state), side, b"", offer.chunks * step)
            if offer.sides and not side:
                offer = _without_sides(offer, context)
            if tokens < offer.tokens:
                fitting = 0 if offer.state else self._prompt.outside_images(tokens, context.geometry.step)
                offer = offer._replace(tokens=fitting, chunks=-(-fitting // step))
            with context.manager.transaction():
                here = len(cached_chunks(context, self._prompt, offer)) * step
            if offer.tokens - have >= max(self._gain, (offer.tokens - here) // _SPEEDUP):
                return offer
        return None

    def bring(self, have: int, lease: Lease, tally: Tally, arrived: Arrived) -> bool:
        """Returns whether a lookup may now find more. The lease moves to what has come. A second call does nothing."""
        if self._promised:
            return False
        for _ in range(_ROUNDS):
            if not (offer := self.offer(have)):
                break
            self._promised = max(self._promised, offer.tokens)
            taken = Import(self._context, self._remote, self._prompt, offer, lease)
            if self._receive(offer, taken, tally, arrived):
                break
            self._fault = "timeout" if self._call.has_failed else "damaged"
            if taken.path and not offer.state and taken.path[-1].position < offer.tokens:
                have = max(have, taken.path[-1].position)
        return bool(self._promised)

    def _receive(self, offer: Offer, taken: Import, tally: Tally, arrived: Arrived) -> bool:
        """Returns whether all has come that is required."""
        search, geometry = self._search, self._context.geometry

        def take(objects: list[Object]) -> int:
            first = len(taken.path)
            count = taken.take(objects)
            arrived(taken.path, first, offer.tokens)
            return count

        stages = [
            (offer.branch.chunks[len(taken.path) : offer.chunks], geometry.chunk.whole_size),
            (offer.state.pieces if offer.state else (), geometry.block_bytes),
            ([side.id for side in offer.sides[len(taken.sides) :]], geometry.block_bytes),
        ]
        with self._call.asking(for_data=True) as requests:
            for ids, size in stages:
                names = [name_of(search.root_key, DATA, id) for id in ids]
                if (count := self._remote.receive(requests, names, size, take, tally).intact) < len(ids):
                    search.note_missing(offer, ids[count])
                    return ids is stages[-1][0]
            return True
        return False


def _without_sides(offer: Offer, context: Context) -> Offer:
    return offer._replace(sides=(), chunks=-(-offer.tokens // context.geometry.chunk.tokens))
