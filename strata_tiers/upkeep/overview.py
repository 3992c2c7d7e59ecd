"""The rows of the status page: what `show` says of one conversation, for all of them in one pass.

`show` compares a conversation with each of its siblings. Ten thousand chats under one system prompt would make that a
hundred million comparisons, so here the chunks at each fork are sorted once, and only neighbours are compared.

Run as a program with a directory's path, it prints one row to a line, as JSON.
"""

from __future__ import annotations

import json
import os
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ..blocks import keys
from ..blocks.entry import Entry
from ..blocks.walking import attachments_of, root_of
from ..conversations.prompt import TOKEN_BYTES, equal_tokens
from ..errors import StrataError
from ..tiers.directory import CATALOG
from .branches import links_of
from .directory import DirectorySnapshot
from .inventory import ListedConversation, conversations, is_state

_LOWEST_PRIORITY = 19


@dataclass(frozen=True)
class OverviewRow:
    id: str
    title: str
    model: str
    identity: str
    tokens: int
    bytes: int
    used_at: float
    pinned: bool
    threads: int  # Beside the main one.
    checkpoints: list[int]  # The tokens at which it has a state.
    shared_tokens: int  # How many of its first tokens another conversation has too.
    shared_with: str  # The title of one such conversation, or else its id.
    # Two digests in hex, by which `root_for` tells whose it is.
    space: str
    root: str


def root_for(space: str, salt: bytes) -> str:
    """The `root` of the rows that were parked with this salt."""
    return keys.root_key(bytes.fromhex(space), salt).hex()


def catalog_status(directory: Path) -> os.stat_result:
    """Every commit changes it."""
    return (directory / CATALOG).stat()


class _Forks:
    """Who goes on from where, in one tree."""

    def __init__(self, listed: Sequence[ListedConversation]) -> None:
        # For each link, up to two conversations that pass through it. That is enough to name one besides any given one.
        self._users = defaultdict[Entry, list[ListedConversation]](list)
        for each in listed:
            for end in each.ends:
                for link in end.lineage():
                    users = self._users[link]
                    if len(users) == 2 or any(user is each for user in users):
                        break
                    users.append(each)
        self._sorted_links = cache(self._sort_links)
        self._states_below = cache(self._find_states_below)
        self._places: dict[Entry, int] = {}  # Each link's index among its sorted siblings.

    def _sort_links(self, fork: Entry) -> list[Entry]:
        links = sorted(links_of(fork), key=lambda link: link.token_ids)
        self._places.update((link, index) for index, link in enumerate(links))
        return links

    def _other_user(self, link: Entry, own: ListedConversation) -> ListedConversation | None:
        return next((user for user in self._users[link] if user is not own), None)

    def sharing(self, own: ListedConversation) -> tuple[int, ListedConversation | None]:
        """The most tokens that it shares with another conversation, and that one."""
        end = own.ends[0]
        first_own = None
        for link in end.lineage():
            other = self._other_user(link, own)
            if other or not link.parent:
                break
            first_own = link
        tokens = link.position if link.token_ids else 0  # A value has no tokens to share.
        for neighbour, user in self._neighbours(link, first_own, own) if first_own else ():
            assert first_own
            reach = link.position + equal_tokens(first_own.token_ids, 0, neighbour.token_ids)
            if reach > tokens:
                tokens, other = reach, user
        return tokens, other if tokens else None

    def _neighbours(
        self, fork: Entry, link: Entry, own: ListedConversation
    ) -> Iterator[tuple[Entry, ListedConversation]]:
        """On either side of a link, the nearest sibling that another conversation uses."""
        siblings = self._sorted_links(fork)
        place = self._places[link]
        for indexes in (range(place - 1, -1, -1), range(place + 1, len(siblings))):
            for index in indexes:
                if user := self._other_user(siblings[index], own):
                    yield siblings[index], user
                    break

    @staticmethod
    def _find_states_below(fork: Entry) -> dict[int, set[bytes]]:
        """For each position at which a child of the fork has a state, the tokens from the fork up to those states."""
        found = defaultdict[int, set[bytes]](set)
        for link in links_of(fork):
            for state in filter(is_state, attachments_of(link)):
                found[state.position].add(link.token_ids[: (state.position - fork.position) * TOKEN_BYTES])
        return found

    def checkpoints(self, end: Entry) -> list[int]:
        positions = []
        for link in end.lineage():
            if fork := link.parent:
                for position, beginnings in self._states_below(fork).items():
                    if link.token_ids[: (position - fork.position) * TOKEN_BYTES] in beginnings:
                        positions.append(position)
        return sorted(positions)


def overview(directory: Path) -> list[OverviewRow]:
    """The most recently used first."""
    listed = conversations(DirectorySnapshot(directory).tree)
    forks = _Forks(listed)
    rows = []
    for each in listed:
        root = root_of(each.ends[0])
        shared_tokens, other = forks.sharing(each)
        row = OverviewRow(
            id=each.id,
            title=each.title,
            model=each.model,
            identity=each.identity,
            tokens=each.tokens,
            bytes=each.bytes,
            used_at=each.used_at,
            pinned=each.pinned,
            threads=len(each.threads),
            checkpoints=forks.checkpoints(each.ends[0]),
            shared_tokens=shared_tokens,
            shared_with=(other.title or other.id) if other else "",
            space=root.media_hashes.hex(),
            root=root.key.hex(),
        )
        rows.append(row)
    return rows


def _main() -> None:
    if hasattr(os, "nice"):  # The engine needs the processor more.
        os.nice(_LOWEST_PRIORITY)
    try:
        for row in overview(Path(sys.argv[1])):
            print(json.dumps(vars(row)))
    except (StrataError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _main()
