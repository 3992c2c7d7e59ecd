"""Decides whether the bucket is worth asking and fetching from, and brings what it has into the local tiers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial

from ...blocks.manager import Lease
from ...conversations.admission import admit
from ...conversations.context import Context
from ...conversations.elsewhere import Inquiry, Recipient
from ...conversations.index import Match, short_parts
from ...conversations.prompt import Prompt
from ...results import Matched, Reason
from ..client.requests import Requests
from ..context import RemoteContext
from ..objects import Object
from ..reading import Take
from .importing import Import, cached_chunks
from .search import Offer, Search

_MOST_FETCHES = 3  # After a missing or damaged object, the next best offer is tried.
_MOST_THINNED_STATES = 8
# Two machines can compute slightly different KV for the same tokens. We never mix them, so in that case the whole
# conversation is fetched, and not only its end. That pays if fetching a token is this much quicker than reading it.
_SPEEDUP = 8
_NO_ANSWER: Reason = "timeout"  # The one public reason for whatever keeps a fetch from ending, a refusal too.


class Fetch(Inquiry):
    """For one match or one restore. All of it has one deadline."""

    def __init__(
        self, context: Context, remote: RemoteContext, prompt: Prompt, most_tokens: int, with_sides: bool
    ) -> None:
        self._context = context
        self._remote = remote
        self._prompt = prompt
        self._most_tokens = most_tokens
        self._with_sides = with_sides
        self._least_gain = max(1, context.config.remote_min_tokens)
        self._call = remote.reader.call()
        self._furthest: Offer | None = None  # The offer that agrees with the prompt for longest.
        self._tried_tokens = 0  # The longest offer that a fetch was begun for.
        self._fault: Reason | None = None

    @cached_property
    def _search(self) -> Search:
        """Naming the pages hashes the whole prompt, so it is done only if the bucket is asked."""
        return Search(self._context, self._remote, self._prompt, self._most_tokens)

    # Ask.

    def _is_worth_asking(self, have: int) -> bool:
        could_gain = have + self._least_gain <= self._most_tokens
        return could_gain and not self._call.has_failed and not self._remote.health.is_away

    def begin(self, have: int) -> None:
        if self._is_worth_asking(have):
            self._call.attempt(lambda requests: self._search.ask_ahead(requests, have, have + self._least_gain))

    def better_match(self, have: int) -> Matched | None:
        offer = self._best_offer(have)
        if not offer:
            return None
        stored_columns = self._context.index.columns_of(offer.branch.signatures)
        covered = offer.sides[-1].position if offer.sides else 0
        short = short_parts(self._context.geometry.optional, offer.tokens, stored_columns, covered)
        missing = {column.name: first for column, first in short.items()}
        return Matched(tokens=offer.tokens, matched=offer.matched, reason=offer.reason, missing=missing)

    def explain(self, match: Match) -> None:
        furthest = self._furthest
        if furthest and match.tokens >= furthest.tokens:
            agrees_for_longer = furthest.matched > match.matched
            # A fetch brings only what agrees. The local copy then just ends, where the bucket's goes another way.
            knows_what_follows = furthest.matched == match.matched and match.reason == "end"
            if agrees_for_longer or knows_what_follows:
                match.matched = furthest.matched
                match.reason = furthest.reason
        has_all_that_was_offered = 0 < self._tried_tokens <= match.tokens
        if self._fault and not has_all_that_was_offered:
            match.reason = self._fault

    def _best_offer(self, have: int) -> Offer | None:
        """None if no offer is worth more than the `have` tokens that are here."""
        if not self._is_worth_asking(have):
            return None
        offer = self._call.attempt(partial(self._find_best_offer, have))
        if self._call.has_failed:
            self._fault = _NO_ANSWER
        return offer

    def _find_best_offer(self, have: int, requests: Requests) -> Offer | None:
        search = self._search
        least = have + self._least_gain
        search.read_index(requests, least)
        for _ in range(_MOST_THINNED_STATES):
            offers = [each if self._with_sides else self._without_sides(each) for each in search.offers()]
            self._furthest = max(offers, key=lambda each: each.matched, default=None)
            best = self._choose([each for each in offers if each.tokens >= least], have)
            if not best or search.has_state(requests, best):
                return best
        return None

    def _choose(self, offers: Sequence[Offer], have: int) -> Offer | None:
        """The longest that gains enough for what must be fetched. Of equally long ones, the newest."""
        context = self._context
        in_order = sorted(offers, key=lambda each: (each.tokens, len(each.sides), each.branch.parked_at))
        for whole_offer in reversed(in_order):
            offer = self._as_much_as_fits(whole_offer)
            with context.manager.transaction():
                same_bytes_here = len(cached_chunks(context, self._prompt, offer)) * context.geometry.chunk.tokens
            to_fetch = offer.tokens - same_bytes_here
            if offer.tokens - have >= max(self._least_gain, to_fetch // _SPEEDUP):
                return offer
        return None

    def _as_much_as_fits(self, offer: Offer) -> Offer:
        """Whatever is fetched is cached here, so a restore takes only what the local tiers can hold."""
        context = self._context
        geometry = context.geometry
        side_rows = geometry.side(context.index.columns_of(offer.branch.signatures)) if offer.sides else None
        length = offer.chunks * geometry.chunk.tokens
        fitting, side_rows = admit(context, self._prompt, offer.state is not None, side_rows, b"", length)
        if fitting < offer.tokens:
            tokens = 0 if offer.state else self._prompt.outside_images(fitting, geometry.step)
            return self._without_sides(replace(offer, tokens=tokens))
        return offer if side_rows else self._without_sides(offer)

    def _without_sides(self, offer: Offer) -> Offer:
        return replace(offer, sides=(), chunks=-(-offer.tokens // self._context.geometry.chunk.tokens))

    # Fetch.

    def fetch(self, have: int, lease: Lease, recipient: Recipient) -> bool:
        if self._tried_tokens:  # A call fetches once, and then makes do with what is here.
            return False
        for _ in range(_MOST_FETCHES):
            offer = self._best_offer(have)
            if not offer:
                break
            self._tried_tokens = max(self._tried_tokens, offer.tokens)
            imported = Import(self._context, self._remote, self._prompt, offer, lease)
            if self._call.attempt(partial(self._receive, offer, imported, recipient), for_data=True):
                break
            self._fault = _NO_ANSWER if self._call.has_failed else "damaged"
            if imported.path and not offer.state and imported.path[-1].position < offer.tokens:
                have = max(have, imported.path[-1].position)  # The next offer has to beat what did come.
        return self._tried_tokens > 0

    def _receive(self, offer: Offer, imported: Import, recipient: Recipient, requests: Requests) -> bool:
        """Returns whether the chunks and the state have come. Sides are optional."""
        geometry = self._context.geometry

        def take_chunks(objects: list[Object]) -> int:
            first_new = len(imported.path)
            count = imported.take_chunks(objects)
            recipient.take_chunks(imported.path, first_new, offer.tokens)
            return count

        def receive_all(ids: Sequence[bytes], object_bytes: int, take: Take) -> bool:
            names = [self._search.data_name(id) for id in ids]
            count = self._remote.reader.receive(requests, names, object_bytes, take, recipient.tally)
            if count < len(ids):
                self._search.note_missing(offer, ids[count])
            return count == len(ids)

        chunks = offer.branch.chunks[len(imported.path) : offer.chunks]
        if not receive_all(chunks, geometry.chunk.whole_size, take_chunks):
            return False
        if offer.state and not receive_all(offer.state.pieces, geometry.block_bytes, imported.take_pieces):
            return False
        sides = [side.id for side in offer.sides[len(imported.sides) :]]
        receive_all(sides, geometry.block_bytes, imported.take_sides)
        return True
