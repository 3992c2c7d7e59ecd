"""Decides what an upload has to send, and which pages it has to write.

A turn of a long conversation should cost a few requests, so what this process has sent or fetched in the last hour is
trusted to be there. But another machine may have dropped it, or a reader may have missed it. The page in which the turn
begins has to be read anyway, and shows that.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from ...blocks.entry import Entry
from ...blocks.keys import CHUNK
from ..client.requests import Requests
from ..index.access import ReadPage
from ..index.pages import Page
from ..objects import id_of
from .outline import Outline

_TURN_PAGES = 3  # An upload that touches no more pages than these is taken for an ordinary turn.


@dataclass(frozen=True)
class UploadPlan:
    entries: set[Entry]  # Those that may not be in the bucket.
    pages: list[int]
    asks_first: bool  # Whether to ask about each entry, or to send them all.
    checks_everything: bool = False


class KnownPages:
    """The pages of a conversation that one upload has read, so that none is read twice."""

    def __init__(self, outline: Outline, requests: Requests) -> None:
        self._chain = outline.chain
        self._requests = requests
        self._read: dict[int, ReadPage] = {}

    def read(self, numbers: Iterable[int]) -> None:
        unread = [number for number in numbers if number not in self._read]
        replies = self._requests.read([self._chain.names[number] for number in unread])
        for number, stored in zip(unread, replies, strict=True):
            self._read[number] = self._chain.parse(self._requests, number, stored)

    def page(self, number: int) -> Page:
        """An empty one if it is missing or damaged."""
        self.read([number])
        return self._read[number].page or self._chain.empty_page(number)

    def take(self, number: int) -> ReadPage:
        """For the write that changes it. A page that was never read is taken to be missing."""
        return self._read.pop(number, ReadPage(None, None))


def plan_upload(
    outline: Outline, known: KnownPages, unsure: set[Entry], positions: Iterable[int], is_retry: bool
) -> UploadPlan:
    """`unsure` are the entries that are not trusted. The pages of `positions` are brought up to date in any case."""
    chain = outline.chain
    numbers = {chain.number_of(entry.position) for entry in unsure}
    numbers.add(outline.last_page)
    first = min(numbers)
    if first and outline.chunk_ids[first * chain.page_chunks - 1] not in known.page(first).named_ids():
        first -= 1  # The last turn ended there, and has the branch that this one takes over.
        numbers.add(first)
    numbers.update(min(chain.number_of(position), outline.last_page) for position in positions)

    doubted: set[Entry] = set()
    for number in numbers:
        trusted = [entry for entry in outline.by_home_page[number] if entry not in unsure]
        if trusted:
            named = known.page(number).named_ids()
            doubted.update(entry for entry in trusted if id_of(entry.key) not in named)
    missed = set(known.page(first).missing)
    has_been_missed = bool(missed) and any(id_of(entry.key) in missed for entry in outline.entries)
    if has_been_missed or any(entry.kind == CHUNK for entry in doubted):
        all_pages = list(range(outline.last_page + 1))
        return UploadPlan(set(outline.entries), all_pages, asks_first=True, checks_everything=True)

    # An ordinary turn's objects are new. Asking about each would double its requests.
    is_turn = len(numbers) <= _TURN_PAGES and outline.path[0] not in unsure and not is_retry and not doubted
    listed = known.page(first).named_ids()
    asks_first = not is_turn or any(id_of(entry.key) in listed for entry in unsure)
    return UploadPlan(unsure | doubted, sorted(numbers), asks_first)
