"""Finds a prompt's longest stored prefix, by comparing its tokens with those of the chunks in the prefix tree.

Take chunks of 4 tokens, and the prompt `abcdefghijXY`:

    root --- abcd -+- efgh -+- ijkl         level 0 is [root], level 1 is [abcd], and level 2 is [efgh]
                   |        +- iZ           below the last level, ijkl has a reach of 10, and iZ of 9
                   +- efZZ

The search first goes down through the whole chunks that equal the prompt's, a *level* at a time. Then it compares
the children of the last level token by token. So 10 tokens are `matched`, and the path is abcd, efgh, ijkl. A model
with a state can resume only where one was stored, so its match is cut back to the last state at or before 10.

A level is a list, because the same tokens may be stored twice with different KV bytes.

Everything here reads the tree, so call it inside one of the manager's lookups or transactions.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..blocks.entry import PARTIAL, Entry
from ..blocks.keys import CHUNK, SIDE, STATE, chunk_key
from ..blocks.manager import Get
from ..results import Reason
from ..tiers.directory import KEY_BYTES
from ..tiers.record import Record
from .children import FEW, attachments, chunks_onwards, has_next_chunk, near
from .geometry import SIGNATURE_BYTES, Column, Geometry
from .prompt import TOKEN_BYTES, Prompt, media_before

NO_KEY = bytes(KEY_BYTES)  # What a conversation's first side has for the key of the side before it.


@dataclass
class Match:
    """A stored prefix of a prompt, with the entries that hold it."""

    tokens: int = 0  # How many can be restored.
    matched: int = 0  # How many agree with a stored conversation, whether or not they can be restored.
    reason: Reason = "miss"
    chunks: list[Entry] = field(default_factory=list)  # The last one may go on past `tokens`.
    state: list[Entry] = field(default_factory=list)  # The pieces of the state at `tokens`.
    sides: list[Entry] = field(default_factory=list)  # They may end before `tokens`, or go on past it.
    side_columns: Sequence[Column] = ()  # The optional parts that the sides hold.

    @property
    def ends(self) -> list[Entry]:
        """The entries to lease. A lease also keeps an entry's ancestors, so these keep the whole match."""
        ends = []
        if self.chunks:
            ends.append(self.chunks[-1])
        if self.state:
            ends.append(self.state[-1])
        return ends + self.sides

    def missing(self, wanted: Iterable[Column]) -> dict[Column, int]:
        """The optional parts that stop short of the match, each with the first token that it lacks."""
        covered = self.sides[-1].position if self.sides else 0
        return short_parts(wanted, self.tokens, self.side_columns, covered)


class Agreement(NamedTuple):
    """A stored chunk has the prompt's tokens and images up to the position `reach`."""

    chunk: Entry
    reach: int


def short_parts(wanted: Iterable[Column], tokens: int, stored: Sequence[Column], covered: int) -> dict[Column, int]:
    """The `wanted` parts that lack rows for `tokens`, if the `stored` parts have rows for `covered` tokens.

    Each comes with the first token that it lacks.
    """
    short = {}
    for column in wanted:
        first_missing = min(covered, tokens) if column in stored else 0
        if column.size(first_missing) < column.size(tokens):
            short[column] = first_missing
    return short


def start_of(chunk: Entry | Record) -> int:
    return chunk.position - len(chunk.token_ids) // TOKEN_BYTES


def key_up_to(chunk: Entry, position: int, digest: bytes) -> bytes:
    """The key of a tail that has a chunk's rows up to a position, given the digest of those rows."""
    assert chunk.parent
    token_ids = chunk.token_ids[: (position - start_of(chunk)) * TOKEN_BYTES]
    return chunk_key(chunk.parent.key, token_ids, media_before(chunk.media_hashes, position), digest)


def path_to(chunk: Entry | None) -> list[Entry]:
    """A conversation's chunks, from its first one to this one."""
    path = []
    while chunk and chunk.kind == CHUNK:
        path.append(chunk)
        chunk = chunk.parent
    path.reverse()
    return path


def states_on(chunk: Entry, up_to: int) -> Iterator[Entry]:
    """The complete states that hang on a chunk, up to a position. A state's last piece stands for the state."""
    for child in attachments(chunk):
        if child.kind == STATE and child.position <= up_to:
            for piece in child.subtree():
                if not piece.flags & PARTIAL:
                    yield piece


def carriers(path: Sequence[Entry]) -> list[Entry]:
    """The chunks on which a path's states and sides may hang.

    Those are its last chunk, and each earlier one that has a child besides the next chunk. That is few of them.
    A longer chunk replaces a tail only once it is on disk. Until then it is the tail's `successor`, and the tail still
    has its states, so such tails are included too.
    """
    if not path:
        return []
    found = [path[-1]]
    for chunk in path:
        parent = chunk.parent
        if parent and len(parent.children) > 1:
            found.append(parent)
            for sibling in near(parent, chunk.token_ids, chunk.media_hashes):
                if sibling.successor and sibling.replacement() is chunk:
                    found.append(sibling)
    return found


def states_along(path: Sequence[Entry], up_to: int) -> list[Entry]:
    return [state for chunk in carriers(path) for state in states_on(chunk, up_to)]


def state_chain(last: Entry) -> list[Entry]:
    """All pieces of a state in their order, given the last one."""
    pieces = []
    piece: Entry | None = last
    while piece and piece.kind == STATE:
        pieces.append(piece)
        piece = piece.parent
    pieces.reverse()
    return pieces


def signatures_of(side: Entry) -> bytes:
    """A side has no media. In place of their hashes it has the previous side's key, and then its parts' signatures."""
    return side.media_hashes[KEY_BYTES:]


def _side_chain(last: Entry, get: Get) -> list[Entry]:
    """All sides up to this one, or none if one is gone. Each names the one before, so all are of one conversation."""
    sides = [last]
    while True:
        previous_key = sides[-1].media_hashes[:KEY_BYTES]
        if previous_key == NO_KEY:
            return sides[::-1]
        previous = get(previous_key)
        if not previous:
            return []
        sides.append(previous)


def _reason(level: list[Entry], agreements: list[Agreement], matched: int, prompt: Prompt) -> Reason:
    """Why no more than `matched` tokens agree. `level` is the last one, and `agreements` are those below it.

    complete    all of the prompt agrees, or all but the last token, which the engine must read anyway
    miss        no token agrees
    end         a stored conversation ends there, and none goes on
    media       one goes on, and there either side has an image that the other lacks
    diverged    one goes on with another token
    """
    if matched and matched >= prompt.length - 1:
        return "complete"
    begins_image = bool(prompt.media_hashes(matched, matched + 1))
    best = [chunk for chunk, reach in agreements if reach == matched]
    if any(chunk.position > matched for chunk in best):  # The prompt parts from a chunk in its middle.
        next_token = prompt.token_ids(matched, matched + 1)
        for chunk in best:
            if chunk.token_ids.startswith(next_token, (matched - start_of(chunk)) * TOKEN_BYTES):
                return "media"  # The tokens are equal, so it is an image that differs.
        return "media" if begins_image else "diverged"
    if not matched:
        return "miss"
    if best or not any(map(has_next_chunk, level)):  # Nothing is stored past this point.
        return "end"
    return "media" if begins_image else "diverged"


class Index:
    """The searches for one layout. It stores nothing: the manager's prefix tree is the index's data."""

    def __init__(self, geometry: Geometry) -> None:
        self._geometry = geometry
        self._chunk_tokens = geometry.chunk.tokens
        self._optional_by_signature = {column.signature(): column for column in geometry.optional}

    def match(self, root: Entry | None, prompt: Prompt, limit: int, *, need_state: bool) -> Match:
        """The longest usable prefix of at most `limit` tokens."""
        if not root:
            return Match()
        levels = self.levels(root, prompt)
        last_depth = len(levels) - 1
        agreements = self.agreements(levels[last_depth], last_depth, prompt)
        matched = max([reach for _, reach in agreements], default=last_depth * self._chunk_tokens)
        match = Match(matched=matched, reason=_reason(levels[last_depth], agreements, matched, prompt))
        limit = max(0, min(limit, matched))

        if need_state:
            self._end_at_last_state(match, levels, prompt, limit)
            if match.tokens < limit:
                match.reason = "no_state"
            return match

        match.tokens = prompt.outside_images(limit, self._geometry.step)
        if match.tokens:
            depth = (match.tokens - 1) // self._chunk_tokens
            if depth != last_depth:
                agreements = self.agreements(levels[depth], depth, prompt)
            long_enough = [chunk for chunk, reach in agreements if reach >= match.tokens]
            match.chunks = path_to(max(long_enough, key=lambda chunk: chunk.parked_at))
        return match

    def levels(self, top: Entry, prompt: Prompt) -> list[list[Entry]]:
        """Level 0 is `[top]`. Level n has the stored copies of the prompt's n-th whole chunk past `top`.

        The loop runs for each chunk of a long prompt. For speed, it calls as little as it can.
        """
        ids = prompt.ids
        chunk_tokens = self._chunk_tokens
        has_media = bool(prompt.media)
        media_hashes = b""
        start = top.position
        levels = []
        level = [top]
        while level:
            levels.append(level)
            end = start + chunk_tokens
            if has_media:
                media_hashes = prompt.media_hashes(start, end)
            next_level = []
            for parent in level:
                children = parent.children if len(parent.children) <= FEW else self.children(parent, prompt)
                for child in children:
                    if (
                        child.kind == CHUNK
                        and child.position == end
                        and ids.startswith(child.token_ids, start * TOKEN_BYTES)
                        and child.media_hashes == media_hashes
                    ):
                        next_level.append(child)
            level = next_level
            start = end
        return levels

    def agreements(self, level: list[Entry], depth: int, prompt: Prompt, all_longer: bool = False) -> list[Agreement]:
        """The chunks just below level number `depth` that begin with the prompt's next token, with their reaches."""
        start = depth * self._chunk_tokens
        first_token = prompt.token_ids(start, start + 1)
        found = []
        for parent in level:
            for child in self.children(parent, prompt, all_longer=all_longer):
                if first_token and child.token_ids.startswith(first_token):
                    found.append(Agreement(child, prompt.agreement(start, child.token_ids, child.media_hashes)))
        return found

    def children(self, parent: Entry, prompt: Prompt, *, all_longer: bool = False) -> Collection[Entry]:
        """The children that may matter to the prompt. `children.near` says which those are where there are many."""
        if len(parent.children) <= FEW:
            return parent.children
        start = parent.position
        end = start + self._chunk_tokens
        return near(parent, prompt.token_ids(start, end), prompt.media_hashes(start, end), all_longer=all_longer)

    def _end_at_last_state(self, match: Match, levels: list[list[Entry]], prompt: Prompt, limit: int) -> None:
        """Fill in a match from the last state at or before `limit`, if there is one. Of two there, the newer wins."""
        for depth in range((limit - 1) // self._chunk_tokens, -1, -1):
            if not self._has_state_below(levels[depth], prompt):  # This costs less than comparing tokens.
                continue
            chunk_of_state = {}
            for chunk, reach in self.agreements(levels[depth], depth, prompt):
                for state in states_on(chunk, min(reach, limit)):
                    chunk_of_state[state] = chunk
            if chunk_of_state:
                best = max(chunk_of_state, key=lambda state: (state.position, state.parked_at))
                match.tokens = best.position
                match.chunks = path_to(chunk_of_state[best])
                match.state = state_chain(best)
                return

    def _has_state_below(self, level: list[Entry], prompt: Prompt) -> bool:
        for parent in level:
            for chunk in self.children(parent, prompt):
                for child in attachments(chunk):
                    if child.kind == STATE:
                        return True
        return False

    def stored_after_match(self, root: Entry, prompt: Prompt, count: int) -> bytes:
        """Up to `count` token ids of the latest conversation that shares most with the prompt, from where they part."""
        levels = self.levels(root, prompt)
        agreements = self.agreements(levels[-1], len(levels) - 1, prompt)
        chunk, reach = max(
            agreements,
            key=lambda each: (each.reach, each.chunk.parked_at),
            default=Agreement(levels[-1][0], levels[-1][0].position),
        )
        token_ids = chunk.token_ids[(reach - start_of(chunk)) * TOKEN_BYTES :]
        while len(token_ids) < count * TOKEN_BYTES and has_next_chunk(chunk):
            chunk = max((child for child in chunk.children if child.kind == CHUNK), key=lambda child: child.parked_at)
            token_ids += chunk.token_ids
        return token_ids[: count * TOKEN_BYTES]

    def built_on(self, root: Entry | None, prompt: Prompt) -> list[Entry]:
        """For `drop`: the entries whose removal takes all that is stored from the prompt's last token on.

        Those are the chunks that hold that token. Where such a chunk carries an earlier state, it stays for that
        state's sake, and its later children go instead: without a state, its later rows are never offered.
        """
        if not root or not prompt.length:
            return []
        levels = self.levels(root, prompt)
        depth = (prompt.length - 1) // self._chunk_tokens
        if depth >= len(levels):
            return []
        doomed = []
        for chunk, reach in self.agreements(levels[depth], depth, prompt, all_longer=True):
            if reach < prompt.length:
                continue
            if any(states_on(chunk, prompt.length - 1)):
                doomed += [child for child in chunk.children if child.position >= prompt.length]
            else:
                doomed.append(chunk)
        return doomed

    def add_sides(self, match: Match, get: Get) -> None:
        """Give a match the sides that reach furthest into it. Of two chains that reach equally far, the newer wins."""
        geometry = self._geometry
        if not geometry.optional or not match.chunks:
            return
        # A side hangs on the chunk in which it ends, so the one that covers the match's end may be some chunks on.
        longest_side_tokens = max(geometry.side([column]).tokens for column in geometry.optional)
        chunks = carriers(match.chunks) + chunks_onwards(match.chunks[-1], match.tokens + longest_side_tokens)
        sides = [child for chunk in chunks for child in attachments(chunk) if child.kind == SIDE]
        sides.sort(key=lambda side: (min(side.position, match.tokens), side.parked_at), reverse=True)
        for last_side in sides:
            columns = self.columns_of(signatures_of(last_side))
            if not columns:
                continue
            chain = _side_chain(last_side, get)
            if chain:
                needed = -(-match.tokens // geometry.side(columns).tokens)
                match.sides = chain[:needed]
                match.side_columns = columns
                return

    def columns_of(self, joined: bytes) -> list[Column]:
        """The parts that a side's joined signatures stand for, or none if this layout lacks one of them."""
        columns = []
        for offset in range(0, len(joined), SIGNATURE_BYTES):
            column = self._optional_by_signature.get(joined[offset : offset + SIGNATURE_BYTES])
            if not column:
                return []
            columns.append(column)
        return columns
