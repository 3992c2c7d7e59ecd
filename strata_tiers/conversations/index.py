"""Finds a prompt's longest stored prefix, by comparing tokens along the tree. Needs a lookup or a transaction."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from ..blocks.entry import PARTIAL, Entry
from ..blocks.keys import CHUNK, SIDE, STATE, chunk_key
from ..blocks.manager import Get
from ..results import Reason
from ..tiers.directory import KEY_BYTES
from .children import FEW, NEWEST, attachments, near, newest
from .geometry import SIGNATURE_BYTES, Column, Geometry
from .prompt import TOKEN_BYTES, Prompt, media_before

NO_KEY = bytes(KEY_BYTES)


@dataclass
class Match:
    """`chunks` hold the first `tokens` tokens; the last may hold more. `sides` hold `side_columns` likewise."""

    tokens: int = 0
    matched: int = 0
    reason: Reason = "miss"
    chunks: list[Entry] = field(default_factory=list)
    state: list[Entry] = field(default_factory=list)
    sides: list[Entry] = field(default_factory=list)
    side_columns: Sequence[Column] = ()

    @property
    def ends(self) -> list[Entry]:
        """A lease on these keeps all of it."""
        return [*self.chunks[-1:], *self.state[-1:], *self.sides]

    def missing(self, wanted: Iterable[Column]) -> dict[Column, int]:
        """The optional parts that stop short of it, each with the first token that it lacks."""
        return short_parts(wanted, self.tokens, self.side_columns, self.sides[-1].position if self.sides else 0)


@dataclass(frozen=True)
class Departure:
    """A chunk with which a stored branch leaves a prompt, after agreeing with it up to the position `reach`."""

    chunk: Entry
    reach: int


@dataclass
class Route:
    """What lies along a prompt: the states from which it could resume, and the branches that leave it."""

    states: list[Entry] = field(default_factory=list)
    departures: list[Departure] = field(default_factory=list)


def short_parts(wanted: Iterable[Column], tokens: int, stored: Sequence[Column], covered: int) -> dict[Column, int]:
    reach = {column: min(covered, tokens) if column in stored else 0 for column in wanted}
    return {column: first for column, first in reach.items() if column.size(first) < column.size(tokens)}


def start_of(chunk: Entry) -> int:
    return chunk.position - len(chunk.token_ids) // TOKEN_BYTES


def key_up_to(chunk: Entry, position: int, digest: bytes) -> bytes:
    """The key of a tail that has a chunk's rows up to a position, given their digest."""
    assert chunk.parent
    token_ids = chunk.token_ids[: (position - start_of(chunk)) * TOKEN_BYTES]
    return chunk_key(chunk.parent.key, token_ids, media_before(chunk.media_hashes, position), digest)


def path_to(chunk: Entry | None) -> list[Entry]:
    path = []
    while chunk and chunk.kind == CHUNK:
        path.append(chunk)
        chunk = chunk.parent
    path.reverse()
    return path


def states_on(chunk: Entry, up_to: int) -> Iterator[Entry]:
    """The last entry of each complete state that a chunk carries, up to a position."""
    for child in attachments(chunk):
        if child.kind == STATE and child.position <= up_to:
            yield from (link for link in child.subtree() if not link.flags & PARTIAL)


def carriers(path: Sequence[Entry]) -> list[Entry]:
    """The chunks that may carry a path's states and sides, with the tails that it is about to replace."""
    found = list(path[-1:])
    # Nearly every chunk has the next one as its only child.
    for chunk in path:
        if (parent := chunk.parent) and len(parent.children) > 1:
            siblings = near(parent, chunk.token_ids, chunk.media_hashes)
            found += [parent, *(tail for tail in siblings if tail.successor and tail.replacement() is chunk)]
    return found


def states_along(path: Sequence[Entry], up_to: int) -> list[Entry]:
    return [state for chunk in carriers(path) for state in states_on(chunk, up_to)]


def state_chain(last: Entry) -> list[Entry]:
    chain = []
    link: Entry | None = last
    while link and link.kind == STATE:
        chain.append(link)
        link = link.parent
    return chain[::-1]


def signatures_of(side: Entry) -> bytes:
    """A side has no media. In place of their hashes it has the previous side's key, and then its parts' signatures."""
    return side.media_hashes[KEY_BYTES:]


def _side_chain(last: Entry, get: Get) -> list[Entry]:
    """Each side names the one before it, so the rows are all of one conversation."""
    chain = [last]
    while (key := chain[-1].media_hashes[:KEY_BYTES]) != NO_KEY:
        if not (previous := get(key)):
            return []
        chain.append(previous)
    return chain[::-1]


def _onwards(first: Entry, horizon: int) -> list[Entry]:
    """A chunk, and those of its newest descendants that begin before a position."""
    chunks = [first]
    for chunk in chunks:
        if chunk.position < horizon:
            chunks += newest(chunk, FEW)
    return chunks


def _newest(entries: Iterable[Entry]) -> Entry:
    return max(entries, key=lambda entry: entry.parked_at)


class Index:
    def __init__(self, geometry: Geometry) -> None:
        self._geometry, self._tokens = geometry, geometry.chunk.tokens
        self._optional = {column.signature(): column for column in geometry.optional}

    def children(self, parent: Entry, prompt: Prompt, *, all_longer: bool = False) -> Collection[Entry]:
        """Those that may matter to the prompt."""
        if len(parent.children) <= FEW:
            return parent.children
        start, end = parent.position, parent.position + self._tokens
        return near(parent, prompt.token_ids(start, end), prompt.media_hashes(start, end), all_longer=all_longer)

    def _levels(self, top: Entry, prompt: Prompt) -> list[list[Entry]]:
        """Level n holds the prompt's n whole chunks past `top`. Equal tokens can have other bytes."""
        ids, whole_bytes, has_media = prompt.ids, self._tokens * TOKEN_BYTES, bool(prompt.media)
        levels, level, offset, media_hashes = [], [top], top.position * TOKEN_BYTES, b""
        while level:
            levels.append(level)
            if has_media:
                media_hashes = prompt.media_hashes(offset // TOKEN_BYTES, offset // TOKEN_BYTES + self._tokens)
            parents, level, end = level, [], (offset + whole_bytes) // TOKEN_BYTES
            for parent in parents:
                for child in parent.children if len(parent.children) <= FEW else self.children(parent, prompt):
                    if (
                        child.kind == CHUNK
                        and child.position == end
                        and ids.startswith(child.token_ids, offset)
                        and child.media_hashes == media_hashes
                    ):
                        level.append(child)
            offset += whole_bytes
        return levels

    def _reaches(
        self, level: list[Entry], depth: int, prompt: Prompt, all_longer: bool = False
    ) -> list[tuple[Entry, int]]:
        """The chunks below a level that share at least a token with the prompt, and where each stops agreeing."""
        start = depth * self._tokens
        first = prompt.token_ids(start, start + 1)
        return [
            (child, prompt.agreement(start, child.token_ids, child.media_hashes))
            for parent in level
            for child in self.children(parent, prompt, all_longer=all_longer)
            if first and child.token_ids.startswith(first)
        ]

    def match(self, root: Entry | None, prompt: Prompt, limit: int, *, need_state: bool) -> Match:
        """The longest usable prefix of at most `limit` tokens."""
        if not root:
            return Match()
        levels = self._levels(root, prompt)
        last = self._reaches(levels[-1], len(levels) - 1, prompt)
        matched = max((reach for _, reach in last), default=(len(levels) - 1) * self._tokens)
        match = Match(matched=matched, reason=self._reason(levels[-1], last, matched, prompt))
        limit = max(0, min(limit, matched))
        if need_state:
            self._deepest_state(levels, prompt, limit, match)
            if match.tokens < limit:
                match.reason = "no_state"
        elif tokens := prompt.outside_images(limit, self._geometry.step):
            depth = (tokens - 1) // self._tokens
            reaches = last if depth == len(levels) - 1 else self._reaches(levels[depth], depth, prompt)
            match.tokens, match.chunks = tokens, path_to(_newest(chunk for chunk, reach in reaches if reach >= tokens))
        return match

    def _reason(self, level: list[Entry], last: list[tuple[Entry, int]], matched: int, prompt: Prompt) -> Reason:
        if matched and matched >= prompt.length - 1:
            return "complete"
        best = [chunk for chunk, reach in last if reach == matched]
        if best and any(chunk.position > matched for chunk in best):
            ours = prompt.token_ids(matched, matched + 1)
            same_token = any(
                chunk.token_ids.startswith(ours, (matched - start_of(chunk)) * TOKEN_BYTES) for chunk in best
            )
            return "media" if same_token or prompt.media_hashes(matched, matched + 1) else "diverged"
        if not matched:
            return "miss"
        goes_on = not best and any(child.kind == CHUNK for parent in level for child in parent.children)
        return "end" if not goes_on else "media" if prompt.media_hashes(matched, matched + 1) else "diverged"

    def _deepest_state(self, levels: list[list[Entry]], prompt: Prompt, limit: int, match: Match) -> None:
        for depth in range((limit - 1) // self._tokens, -1, -1):
            # Comparing tokens costs more than seeing that a level has no state at all.
            chunks = (chunk for parent in levels[depth] for chunk in self.children(parent, prompt))
            if not any(child.kind == STATE for chunk in chunks for child in attachments(chunk)):
                continue
            found = [
                (state.position, state.parked_at, chunk, state)
                for chunk, reach in self._reaches(levels[depth], depth, prompt)
                for state in states_on(chunk, min(reach, limit))
            ]
            if found:
                match.tokens, _, chunk, state = max(found, key=lambda item: item[:2])
                match.chunks, match.state = path_to(chunk), state_chain(state)
                return

    def route(self, root: Entry | None, prompt: Prompt) -> Route:
        """It follows every copy of the prompt's tokens, whatever its bytes. A branch that shares none is left out."""
        route, levels = Route(), self._levels(root, prompt) if root else []
        whole = {chunk for level in levels for chunk in level}
        for parent in (chunk for level in levels for chunk in level):
            if len(parent.children) == 1 and next(iter(parent.children)) in whole:
                continue
            route.states += states_on(parent, parent.position)
            for child in self.children(parent, prompt):
                if child.kind == CHUNK and child not in whole:
                    reach = prompt.agreement(parent.position, child.token_ids, child.media_hashes)
                    route.states += states_on(child, reach)
                    if 0 < reach < min(child.position, prompt.length) and not child.replacement():
                        route.departures.append(Departure(child, reach))
        return route

    def built_on(self, root: Entry | None, prompt: Prompt) -> list[Entry]:
        """The entries whose removal takes all that is stored from the prompt's last token on.

        That is the chunks that hold that token. Where such a chunk carries an earlier state, it stays for that
        state's sake, and all else that hangs on it goes: without a state, its later rows are never offered.
        """
        depth = (prompt.length - 1) // self._tokens
        levels = self._levels(root, prompt)[depth : depth + 1] if root and prompt.length else []
        doomed = []
        for chunk, reach in self._reaches(levels[0], depth, prompt, all_longer=True) if levels else ():
            if reach >= prompt.length and any(states_on(chunk, prompt.length - 1)):
                doomed += [child for child in chunk.children if child.position >= prompt.length]
            elif reach >= prompt.length:
                doomed.append(chunk)
        return doomed

    def chunks_past(self, root: Entry, known: Sequence[Entry], prompt: Prompt, tokens: int) -> list[Entry]:
        """Chunks that hold the prompt's tail, which ends at `tokens`, and go on past it: they may stand in for it."""
        depth = tokens // self._tokens

        def past(reaches: list[tuple[Entry, int]]) -> list[Entry]:
            return [chunk for chunk, reach in reaches if reach >= tokens and chunk.position > tokens]

        if known:  # Nearly always there is none, and the end of the path that is known shows that quickly.
            below = self._levels(known[-1], prompt)[depth - len(known) :]
            if not below or not past(self._reaches(below[0], depth, prompt)):
                return []
        reaches = [
            each for level in self._levels(root, prompt)[depth:][:1] for each in self._reaches(level, depth, prompt)
        ]
        reaches.sort(key=lambda each: -each[0].parked_at)
        # Standing in makes a chunk the most recently parked for its whole length. Where states do not decide
        # between equally long matches, only the chunk that is already the most recent may do that.
        return past(reaches)[:NEWEST] if self._geometry.per_state else past(reaches[:1])

    @staticmethod
    def sides_past(chunk: Entry, tokens: int, horizon: int, signatures: bytes) -> list[Entry]:
        sides = [
            child
            for carrier in _onwards(chunk, horizon)
            for child in attachments(carrier)
            if child.kind == SIDE and tokens < child.position <= horizon and signatures_of(child) == signatures
        ]
        return sorted(sides, key=lambda side: -side.parked_at)[:NEWEST]

    def add_sides(self, match: Match, get: Get) -> None:
        """Find the optional rows that reach furthest into a match. A side hangs on the chunk in which it ends."""
        if not self._optional or not match.chunks:
            return
        # A side that covers the end of the match may hang some chunks further on.
        horizon = match.tokens + max(self._geometry.side([column]).tokens for column in self._geometry.optional)
        chunks = (*carriers(match.chunks), *_onwards(match.chunks[-1], horizon))
        sides = [child for chunk in chunks for child in attachments(chunk) if child.kind == SIDE]
        sides.sort(key=lambda side: (min(side.position, match.tokens), side.parked_at), reverse=True)
        for side in sides:
            if (columns := self.columns_of(signatures_of(side))) and (chain := _side_chain(side, get)):
                tokens = self._geometry.side(columns).tokens
                match.sides, match.side_columns = chain[: -(-match.tokens // tokens)], columns
                return

    def columns_of(self, joined: bytes) -> list[Column]:
        """The parts that a side's signatures stand for, if this layout has them all."""
        signatures = [joined[at : at + SIGNATURE_BYTES] for at in range(0, len(joined), SIGNATURE_BYTES)]
        return [self._optional[each] for each in signatures] if self._optional.keys() >= set(signatures) else []
