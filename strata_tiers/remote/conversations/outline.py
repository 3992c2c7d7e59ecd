"""One conversation as it is cached at some moment, in the terms of the bucket's index. An upload works from this."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from ...blocks.entry import CACHED, KEPT, Entry
from ...conversations.context import Context
from ...conversations.index import Match, path_to, signatures_of, state_chain, states_along
from ..client.requests import Stopped
from ..index.access import PageChain, joined_media, joined_tokens
from ..index.pages import Branch, ListedSide, ListedState
from ..objects import id_of


def _listed(pieces: Sequence[Entry]) -> ListedState:
    ids = tuple(id_of(piece.key) for piece in pieces)
    return ListedState(pieces[0].position, ids, is_kept=bool(pieces[-1].flags & KEPT))


class Outline:
    """Nothing is leased, so its entries can leave the cache at any time."""

    def __init__(self, context: Context, end: Entry) -> None:
        with context.manager.transaction() as tree:
            if end.state not in CACHED:
                raise Stopped
            self.path = path_to(end)
            # Of two states at one position, the one that was parked last counts.
            oldest_first = sorted(states_along(self.path, end.position), key=lambda state: state.parked_at)
            by_position = {state.position: state for state in oldest_first}
            state_pieces = [state_chain(by_position[position]) for position in sorted(by_position)]
            match = Match(tokens=end.position, chunks=self.path)
            context.index.add_sides(match, tree.get)
            self.sides = [side for side in match.sides if side.position <= end.position]
        assert self.path[0].parent
        self.root = self.path[0].parent
        self.states = {pieces[-1]: _listed(pieces) for pieces in state_pieces}  # In order, by their last pieces.
        self.chunk_ids = tuple([id_of(chunk.key) for chunk in self.path])
        self.chain = PageChain.of_path(self.root.key, context.geometry.chunk.tokens, self.path)
        self.last_page = len(self.chain.names) - 1
        self.entries = [*self.path, *(piece for pieces in state_pieces for piece in pieces), *self.sides]
        self.by_home_page = defaultdict[int, list[Entry]](list)
        for entry in self.entries:
            self.by_home_page[self.chain.number_of(entry.position)].append(entry)

    def branch(self, number: int) -> Branch:
        """The conversation as far as the end of a page."""
        first = number * self.chain.page_chunks
        chunks = self.path[first : first + self.chain.page_chunks]
        last = chunks[-1]
        sides = [side for side in self.sides if side.position <= last.position]
        return Branch(
            chunks=self.chunk_ids[: first + len(chunks)],
            token_ids=joined_tokens(chunks),
            media_hashes=joined_media(chunks),
            states=tuple(state for state in self.states.values() if state.position <= last.position),
            sides=tuple(ListedSide(side.position, id_of(side.key)) for side in sides),
            signatures=signatures_of(sides[0]) if sides else b"",
            title=last.description if number == self.last_page else b"",
            parked_at=last.parked_at,
        )
