"""Finds what a bucket has of a prompt, in a number of requests that grows with the logarithm of its length."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from ...conversations.context import Context
from ...conversations.prompt import Prompt, equal_tokens
from ...results import Reason
from ..client.bucket import Stored
from ..client.requests import Requests
from ..context import RemoteContext
from ..index.access import PageChain
from ..index.pages import Branch, ListedSide, ListedState, Page
from ..index.reporting import report_missing, report_to_page
from ..objects import DATA, name_of

# Most prompts add one turn to what is stored. So the search first tries the pages this far from the end, all at once.
_FROM_THE_END = (0, 1, 3)


@dataclass(frozen=True)
class Offer:
    """What one branch of the index could give a prompt."""

    page_name: str
    branch: Branch
    tokens: int  # How many could be restored.
    matched: int  # How many agree with the prompt.
    reason: Reason
    chunks: int  # How many of the branch's chunks have to be here for that.
    state: ListedState | None
    sides: Sequence[ListedSide]


class Search:
    """For one call. It remembers the pages that it has read, and the objects that turned out to be missing."""

    def __init__(self, context: Context, remote: RemoteContext, prompt: Prompt, most_tokens: int) -> None:
        self._context = context
        self._remote = remote
        self._prompt = prompt
        self._most_tokens = most_tokens
        root_key = context.space.root_key(prompt.salt)
        self._chain = PageChain.of_prompt(root_key, context.geometry.chunk.tokens, prompt, most_tokens)
        self._pages: dict[str, Page] = {}
        self._missing: set[bytes] = set()
        self._asked_ahead: dict[int, Future[Stored | None]] = {}

    def data_name(self, id: bytes) -> str:
        return name_of(self._chain.root_key, DATA, id)

    def note_missing(self, offer: Offer, id: bytes) -> None:
        """Later offers do without this object. The index is told too, so that the next park which has it sends it."""
        self._missing.add(id)
        self._remote.uploader.add_chore(partial(report_missing, offer.page_name, id))

    def has_state(self, requests: Requests, offer: Offer) -> bool:
        """An offer's state may have been thinned. That is better known before its rows are fetched."""
        if not offer.state or requests.has(self.data_name(offer.state.pieces[0])):
            return True
        self._missing.add(offer.state.pieces[0])
        # Thinning is no damage, so it is not worth a search for the conversation's last page.
        self._remote.uploader.add_chore(partial(report_to_page, offer.page_name, offer.state.pieces[0]))
        return False

    # Reading the index.

    def ask_ahead(self, requests: Requests, have: int, least: int) -> None:
        """Start the requests with which `read_index` will see a plain miss, and do not wait for them."""
        first = self._chain.number_of(least)
        numbers = [first]
        # A page that the local match reaches into probably exists. Only the next one can then show a miss.
        if have > first * self._chain.page_tokens and first + 1 < len(self._chain.names):
            numbers.append(first + 1)
        for number in numbers:
            self._asked_ahead[number] = requests.bucket.get(self._chain.names[number])

    def read_index(self, requests: Requests, least: int) -> None:
        """Read on to the prompt's last page, if the bucket has `least` tokens. A plain miss takes 1 or 2 requests."""
        chain = self._chain
        found = chain.number_of(least)  # The last page that is known to exist.
        beyond = len(chain.names)  # The first that is known not to.
        if not self._existing(requests, [found]):
            return
        if all(offer.matched < (found + 1) * chain.page_tokens for offer in self.offers()):
            # No branch leads on to the next page. But a crowded page may have forgotten one that does.
            found += 1
            if found == beyond or not self._existing(requests, [found]):
                return
        probes = [beyond - 1 - back for back in _FROM_THE_END if beyond - 1 - back > found]
        while probes:
            found = max([found, *self._existing(requests, probes)])
            beyond = min([beyond, *(number for number in probes if number > found)])
            probes = [(found + beyond) // 2] if beyond - found > 1 else []

    def _ask(self, requests: Requests, number: int) -> Future[Stored | None]:
        if number in self._asked_ahead:
            return self._asked_ahead.pop(number)
        return requests.bucket.get(self._chain.names[number])

    def _existing(self, requests: Requests, numbers: Sequence[int]) -> list[int]:
        """Read some pages. Returns the numbers of those that have a branch whose earlier chunks are not missing."""
        names = self._chain.names
        asked = (self._ask(requests, number) for number in numbers)
        existing = []
        for number, stored in zip(numbers, list(requests.each(asked)), strict=True):
            read = self._chain.parse(requests, number, stored)
            if read.page:
                self._pages[names[number]] = read.page
                chunks_before = number * self._chain.page_chunks
                if any(self._missing.isdisjoint(branch.chunks[:chunks_before]) for branch in read.page.branches):
                    existing.append(number)
            elif read.stored:
                self._remote.reader.note_damage(names[number])
        return existing

    # What the pages offer.

    def offers(self) -> Iterator[Offer]:
        """One for each branch of each page that was read."""
        for name, page in self._pages.items():
            for branch in page.branches:
                yield self._offer(name, page, branch)

    def _offer(self, name: str, page: Page, branch: Branch) -> Offer:
        geometry = self._context.geometry
        matched = self._prompt.agreement(page.start, branch.token_ids, branch.media_hashes)
        intact = self._intact_tokens(page, branch)
        usable = min(matched, self._most_tokens, intact)
        reason = self._reason(page, branch, matched)
        state = None
        if geometry.per_state:
            state = self._last_state(branch, usable)
            tokens = state.position if state else 0
            if tokens < usable:
                reason = "no_state"
        else:
            tokens = self._prompt.outside_images(usable, geometry.step)
        sides = self._sides(branch, tokens, intact)
        end = max([tokens, *(side.position for side in sides)])  # A side hangs on the chunk in which it ends.
        return Offer(name, branch, tokens, matched, reason, -(-end // geometry.chunk.tokens), state, sides)

    def _intact_tokens(self, page: Page, branch: Branch) -> int:
        """How many of a branch's tokens come before its first missing chunk."""
        if self._missing:
            for depth, id in enumerate(branch.chunks):
                if id in self._missing:
                    return depth * page.chunk_tokens
        return page.end_of(branch)

    def _last_state(self, branch: Branch, usable: int) -> ListedState | None:
        pieces = len(self._context.geometry.state_patterns)
        for state in reversed(branch.states):
            if state.position <= usable and len(state.pieces) == pieces and self._missing.isdisjoint(state.pieces):
                return state
        return None

    def _sides(self, branch: Branch, tokens: int, intact: int) -> list[ListedSide]:
        """Those that cover the first `tokens`, as far as they can be had."""
        sides: list[ListedSide] = []
        if not self._context.index.columns_of(branch.signatures):  # They are of parts that this layout lacks.
            return sides
        covered = 0
        for side in branch.sides:
            if covered >= tokens or side.id in self._missing or side.position > intact:
                break
            sides.append(side)
            covered = side.position
        return sides

    def _reason(self, page: Page, branch: Branch, matched: int) -> Reason:
        prompt = self._prompt
        if matched >= prompt.length - 1:
            return "complete"
        if matched == page.end_of(branch):
            return "end"
        next_token_agrees = page.start + equal_tokens(prompt.ids, page.start, branch.token_ids) > matched
        return "media" if next_token_agrees or prompt.media_hashes(matched, matched + 1) else "diverged"
