"""Uploads a conversation: the objects of a few pages, then those pages, and so on to its end.

So the index never names an object before it has arrived. All of this runs on the uploader's thread.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial

import xxhash

from ...blocks.descriptions import may_replace
from ...blocks.entry import CACHED, Entry
from ...blocks.keys import STATE
from ...conversations.context import Context
from ...conversations.index import key_up_to, start_of, state_chain
from ...conversations.prompt import TOKEN_BYTES
from ..client.bucket import Stored
from ..client.faults import RemoteError
from ..context import RemoteContext
from ..index.access import change_page
from ..index.encoding import pack_page
from ..index.merging import Merger, Outgrown, retire
from ..index.pages import Branch, Page
from ..objects import DATA, ROOT, id_of, name_of
from ..sending import Outgoing, Sender
from ..sweeping import Retired, outwait_sweepers
from .outline import Outline
from .planning import KnownPages, UploadPlan, plan_upload

_PAGES_AT_ONCE = 8  # Other machines can use a long upload as it goes on, and one that is cut off loses little.


def publish(
    context: Context,
    remote: RemoteContext,
    tokens: int,
    ends: Sequence[Entry],
    end: Entry,
    sender: Sender,
    *,
    is_retry: bool,
) -> bool:
    """A `Publish`, once it has been given its first four arguments. `tokens` and `ends` are those of the park."""
    outline = Outline(context, end)
    _Publication(context, remote, outline, sender).run(tokens, is_retry)
    if not context.geometry.per_state:
        return end.position >= tokens
    if any(state.position == tokens for state in outline.states.values()):
        return True
    # A park that was given no state resumes from an earlier one, which may hang on another conversation's chunk.
    for state in ends:
        host = state_chain(state)[0].parent if state.kind == STATE and state.state in CACHED else None
        if host and host not in outline.path:
            return publish(context, remote, tokens, (), host, sender, is_retry=True)
    return False


class _Publication:
    def __init__(self, context: Context, remote: RemoteContext, outline: Outline, sender: Sender) -> None:
        self._rows = context.geometry.chunk
        self._trust = remote.trust
        self._garbage = remote.garbage
        self._outline = outline
        self._chain = outline.chain
        self._sender = sender
        self._requests = sender.requests
        self._known = KnownPages(outline, sender.requests)
        sides_end = outline.sides[-1].position if outline.sides else 0
        self._no_longer_kept = [
            state for last, state in outline.states.items() if not state.is_kept and last in self._trust.marked_as_kept
        ]
        self._merger = Merger(context.config.checkpoints, sides_end, self._no_longer_kept, self._covers_tail)
        self._own_chunks = set(outline.chunk_ids)
        self._sent_ids: set[bytes] = set()
        # These two are by home page, and are dealt with after the last page has been written.
        self._outgrown = defaultdict[int, list[Outgrown]](list)
        self._revived = defaultdict[int, set[bytes]](set)

    def run(self, tokens: int, is_retry: bool) -> None:
        outline = self._outline
        # A state that its home page calls kept is never retired. So that page has to hear when it is no longer kept.
        positions = [state.position for state in self._no_longer_kept]
        if tokens:
            positions.append(tokens)
        plan = plan_upload(outline, self._known, set(self._trust.unsure(outline.entries)), positions, is_retry)
        if plan.checks_everything or self._trust.unsure([outline.root]):
            self._sender.send_missing([Outgoing(name_of(outline.root.key, ROOT), outline.root)])
            self._trust.add([outline.root])
        self._send_and_write(plan)
        self._make_sure_of_revived()
        self._retire_outgrown()
        for last_piece, state in outline.states.items():
            if state.is_kept:
                self._trust.marked_as_kept.add(last_piece)
            else:
                self._trust.marked_as_kept.discard(last_piece)

    def _outgoing(self, entries: Iterable[Entry]) -> list[Outgoing]:
        return [Outgoing(name_of(self._chain.root_key, DATA, entry.key), entry) for entry in entries]

    def _send_and_write(self, plan: UploadPlan) -> None:
        written: dict[int, Branch] = {}
        for first in range(0, len(plan.pages), _PAGES_AT_ONCE):
            numbers = plan.pages[first : first + _PAGES_AT_ONCE]
            at_home = (entry for number in numbers for entry in self._outline.by_home_page[number])
            entries = [entry for entry in at_home if entry in plan.entries]
            if plan.asks_first:
                self._sender.send_missing(self._outgoing(entries))
                self._known.read(numbers)
            else:
                self._sender.send(self._outgoing(entries))
            self._sent_ids.update(id_of(entry.key) for entry in entries)
            for number in numbers:
                written[number] = self._write_page(number, before=written.pop(number - 1, None))
            self._trust.add(entries)

    def _write_page(self, number: int, before: Branch | None) -> Branch:
        """Returns our branch, with what it has taken over.

        A page that was not read is taken to be new. If it is not, the conditional write fails, and it is read then.
        """
        name = self._chain.names[number]
        mine = self._outline.branch(number)
        own_ids = {id_of(entry.key) for entry in self._outline.by_home_page[number]}
        result = mine

        def change(stored: Stored | None) -> bytes | None:
            nonlocal result
            old = self._chain.parse(self._requests, number, stored).page or self._chain.empty_page(number)
            merged = self._merger.merge(old.without_missing(self._sent_ids), mine, before)
            result = merged.branch
            new = self._retire_or_defer(merged.page, number, merged.outgrown)
            if revived := own_ids.intersection(old.retired):
                self._revived[number] |= revived & new.named_ids()
            if set(new.branches) == set(old.branches) and (new.missing, new.retired) == (old.missing, old.retired):
                return None
            data = pack_page(name, new)
            self._sender.pace(len(data))
            return data

        try:
            self._requests.update(name, self._known.take(number).stored, change)
        except RemoteError as error:
            if error.reason != "contended" or number == self._outline.last_page:
                raise
            return mine  # Others keep writing the page, so it exists. That is all which our later pages need of it.
        return result

    # Retiring and reviving. sweeping.py has the rules.

    def _retire_or_defer(self, page: Page, number: int, outgrown: Sequence[Outgrown]) -> Page:
        """What is at home in this page is retired in the same write. The rest waits for `_retire_outgrown`."""
        at_home = []
        for each in outgrown:
            home = self._chain.number_of(each.position)
            if home == number:
                at_home.append(each)
            else:
                self._outgrown[home].append(each)
        return self._retire(number, at_home, page) if at_home else page

    def _retire(self, number: int, outgrown: Sequence[Outgrown], page: Page) -> Page:
        """The write may yet fail. That does no harm, because a sweep deletes only what the page lists as retired."""
        self._garbage.add([Retired(self._chain.names[number], each.ids) for each in outgrown])
        return retire(page, outgrown, self._own_chunks)

    def _retire_outgrown(self) -> None:
        for number, outgrown in self._outgrown.items():
            try:
                change_page(self._requests, self._chain.names[number], partial(self._retire, number, outgrown))
            except RemoteError as error:
                if error.reason != "contended":  # In a busy page they just stay, which costs only their space.
                    raise

    def _make_sure_of_revived(self) -> None:
        """These pages now name objects that they had retired, and a sweep may be deleting those at this moment."""
        revived = {number: ids for number, ids in self._revived.items() if ids}
        if not revived:
            return
        outwait_sweepers(self._requests)
        for number, ids in revived.items():
            self._sender.send_missing(self._outgoing(self._outline.by_home_page[number]))
            change_page(self._requests, self._chain.names[number], partial(_without_revived, ids))

    def _covers_tail(self, page: Page, other: Branch) -> bool:
        """Whether another branch ends in a tail that one of our chunks begins with, in its tokens and in its bytes."""
        outline = self._outline
        if not may_replace(outline.path[-1].description, other.title):  # It is the end of another thread.
            return False
        depth = len(other.chunks) - 1
        if depth >= len(outline.path) or (depth and other.chunks[depth - 1] != outline.chunk_ids[depth - 1]):
            return False
        chunk = outline.path[depth]
        start = start_of(chunk)
        tail_end = page.end_of(other)
        tail_tokens = other.token_ids[(start - page.start) * TOKEN_BYTES :]
        if tail_end >= chunk.position or not chunk.token_ids.startswith(tail_tokens):
            return False
        data = self._sender.bytes_of(chunk)
        digest = xxhash.xxh3_128()
        for offset, size in self._rows.ranges(chunk.position - start, tail_end - start):
            digest.update(data[offset : offset + size].data)
        return id_of(key_up_to(chunk, tail_end, digest.digest())) == other.chunks[-1]


def _without_revived(ids: set[bytes], page: Page) -> Page:
    """One that has been retired again meanwhile stays on the list."""
    return page.without_retired(ids & page.named_ids())
