"""Uploads a conversation: a few pages' objects, then those pages, and so on to its end. It runs in the background."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import xxhash

from ...blocks.descriptions import may_replace
from ...blocks.entry import CACHED, KEPT, Entry
from ...conversations.context import Context
from ...conversations.index import Match, key_up_to, path_to, signatures_of, start_of, state_chain, states_along
from ...conversations.prompt import TOKEN_BYTES
from ..client.bucket import Stored
from ..client.faults import RemoteError
from ..client.requests import Stopped
from ..index.merging import Merged, merge
from ..index.pages import Branch, Page, Read, Side, State, checked, chunks_per_page, page_names, read_pages
from ..objects import DATA, ROOT, id_of, name_of
from ..sending import Outgoing, Sender
from ..tier import Remote

_PAGES_AT_ONCE = 8  # Other machines can use a long upload as it goes on, and one that is cut off loses little.
_TURN_PAGES = 3


def pages_of(path: Sequence[Entry], chunks: int) -> list[str]:
    """The names of the pages that a path lies in, when each has so many chunks."""
    assert path[0].parent
    groups = (path[at - chunks : at] for at in range(chunks, len(path), chunks))
    return page_names(path[0].parent.key, map(_content_of, groups))


def _content_of(chunks: Sequence[Entry]) -> tuple[bytes, bytes]:
    return b"".join([chunk.token_ids for chunk in chunks]), b"".join([chunk.media_hashes for chunk in chunks])


class _Publication:
    def __init__(self, context: Context, remote: Remote, end: Entry, sender: Sender) -> None:
        self._context, self._remote, self._sender, self._requests = context, remote, sender, sender.requests
        self._rows = context.geometry.chunk
        self._chunks = chunks_per_page(self._rows.tokens)
        self._tokens = self._chunks * self._rows.tokens
        with context.manager.transaction() as tree:
            if end.state not in CACHED:
                raise Stopped
            self._path = path = path_to(end)
            oldest_first = sorted(states_along(path, end.position), key=lambda state: state.parked_at)
            states = {state.position: state for state in oldest_first}
            self._states = [state_chain(states[position]) for position in sorted(states)]
            context.index.add_sides(match := Match(tokens=end.position, chunks=path), tree.get)
            self._sides = [side for side in match.sides if side.position <= end.position]
        assert path[0].parent
        self._root, self._names = path[0].parent, pages_of(path, self._chunks)
        self._ids = tuple([id_of(chunk.key) for chunk in path])
        self._entries = [*path, *(piece for state in self._states for piece in state), *self._sides]
        self._known: dict[int, Read] = {}
        self._sent: set[bytes] = set()

    def _page_of(self, position: int) -> int:
        return max(0, position - 1) // self._tokens

    def _branch(self, number: int) -> Branch:
        chunks = self._path[number * self._chunks : (number + 1) * self._chunks]
        last = chunks[-1]
        return Branch(
            self._ids[: number * self._chunks + len(chunks)],
            *_content_of(chunks),
            states=tuple(
                State(state[0].position, tuple(id_of(piece.key) for piece in state), bool(state[-1].flags & KEPT))
                for state in self._states
                if state[0].position <= last.position
            ),
            sides=tuple(Side(side.position, id_of(side.key)) for side in self._sides if side.position <= last.position),
            signatures=b"".join(signatures_of(side) for side in self._sides[:1] if side.position <= last.position),
            title=last.description * (last is self._path[-1]),
            parked_at=last.parked_at,
        )

    def _read(self, numbers: Sequence[int]) -> list[Page]:
        unread = [number for number in numbers if number not in self._known]
        self._known |= zip(unread, read_pages(self._requests, [self._names[each] for each in unread]), strict=True)
        return [page for number in numbers if (page := self._known[number].page)]

    def _is_as_expected(self, number: int, unsure: set[Entry]) -> bool:
        """Whether a page shows what this process sent or fetched before, and no reader has missed any of that."""
        pages, own = self._read([number]), self._path[number * self._chunks : (number + 1) * self._chunks]
        if any(id_of(entry.key) in page.missing for page in pages if page.missing for entry in self._entries):
            return False
        return own[0] in unsure or any(id_of(own[0].key) in each.chunks for page in pages for each in page.branches)

    def run(self, is_retry: bool) -> None:
        unsure = self._remote.unsure(self._entries)
        numbers = {self._page_of(entry.position) for entry in unsure} | {len(self._names) - 1}
        if (first := min(numbers)) and self._path[first * self._chunks] in unsure and not self._read([first]):
            numbers.add(first - 1)  # The last turn ended there, and has the branch that this one takes over.
        if not self._is_as_expected(min(numbers), set(unsure)):
            unsure, numbers = self._entries, set(range(len(self._names)))
        listed = {id for page in self._read([min(numbers)]) for branch in page.branches for id in branch.ids}
        # An ordinary turn's objects are new. Asking for each would double its requests.
        is_turn = len(numbers) <= _TURN_PAGES and self._path[0] not in unsure and not is_retry
        ask = not is_turn or any(id_of(entry.key) in listed for entry in unsure)
        if self._remote.unsure([self._root]) or unsure is self._entries:
            self._sender.send([Outgoing(name_of(self._root.key, ROOT), self._root)], ask=True)
            self._remote.mark_sent([self._root])
        self._send(unsure, sorted(numbers), ask)

    def _send(self, unsure: Sequence[Entry], numbers: Sequence[int], ask: bool) -> None:
        by_page = defaultdict[int, list[Entry]](list)
        for entry in unsure:
            by_page[self._page_of(entry.position)].append(entry)
        before: dict[int, Branch] = {}
        for at in range(0, len(numbers), _PAGES_AT_ONCE):
            some = numbers[at : at + _PAGES_AT_ONCE]
            entries = [entry for number in some for entry in by_page[number]]
            self._remote.keep(names := [name_of(self._root.key, DATA, entry.key) for entry in entries])
            self._sender.send(list(map(Outgoing, names, entries)), ask=ask)
            self._sent.update(id_of(entry.key) for entry in entries)
            self._read(some if ask else [])
            for number in some:
                before = {number + 1: self._write(number, before.get(number))}
            self._remote.mark_sent(entries)

    def _write(self, number: int, before: Branch | None) -> Branch:
        """A page that was not read is taken to be new. If it is not, the write fails and it is read then."""
        name, mine, results = self._names[number], self._branch(number), list[Merged]()

        def change(stored: Stored | None) -> bytes | None:
            old = checked(self._requests, name, stored).page or Page(number * self._tokens, self._rows.tokens)
            healed = replace(old, missing=tuple(id for id in old.missing if id not in self._sent))
            most = self._context.config.checkpoints
            results.append(merged := merge(healed, mine, before, lambda other: self._covers(old, other), most))
            if set(merged.page.branches) == set(old.branches) and healed == old:
                return None
            self._sender.pace(len(data := merged.page.pack(name)))
            return data

        try:
            self._requests.update(name, self._known.pop(number, Read(None, None)).stored, change)
        except RemoteError as error:
            if error.reason != "contended" or number == len(self._names) - 1:
                raise
            return mine  # The page exists, and that is all which the later ones need of it.
        self._remote.discard([name_of(self._root.key, DATA, id) for id in results[-1].garbage])
        return results[-1].branch

    def _covers(self, page: Page, other: Branch) -> bool:
        if not may_replace(self._path[-1].description, other.title):
            return False
        depth, end = len(other.chunks) - 1, page.end_of(other)
        if depth >= len(self._path) or other.chunks[:depth][-1:] != self._ids[:depth][-1:]:
            return False
        chunk, tail = self._path[depth], other.token_ids[(start_of(self._path[depth]) - page.start) * TOKEN_BYTES :]
        if end >= chunk.position or not chunk.token_ids.startswith(tail):
            return False
        data, digest = self._sender.bytes_of(chunk), xxhash.xxh3_128()
        for start, size in self._rows.ranges(chunk.position - start_of(chunk), end - start_of(chunk)):
            digest.update(data[start : start + size].data)
        return id_of(key_up_to(chunk, end, digest.digest())) == other.chunks[-1]


def publish(context: Context, remote: Remote, end: Entry, sender: Sender, is_retry: bool) -> None:
    _Publication(context, remote, end, sender).run(is_retry)
