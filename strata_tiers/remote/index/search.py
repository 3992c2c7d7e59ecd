"""Finds what a bucket has of a prompt, in a number of requests that grows with the logarithm of its length."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from ...conversations.context import Context
from ...conversations.prompt import Prompt, equal_tokens
from ...results import Reason
from ..client.bucket import Stored
from ..client.requests import Requests
from ..objects import DATA, name_of
from ..tier import Remote
from .pages import Branch, Page, Side, State, change_page, checked, chunks_per_page, pages_of_prompt

_FROM_THE_END = (0, 1, 3)  # Most prompts add a turn to what is stored, so these pages are tried together.


class Offer(NamedTuple):
    """The first `tokens` tokens are in `chunks` of a branch's chunks. It agrees with the prompt up to `reach`."""

    name: str
    branch: Branch
    tokens: int
    reach: int
    reason: Reason
    chunks: int
    state: State | None
    sides: Sequence[Side]


class Search:
    def __init__(self, context: Context, remote: Remote, prompt: Prompt, limit: int) -> None:
        self._context, self._remote, self._prompt, self._limit = context, remote, prompt, limit
        self._chunk_tokens, self.root_key = context.geometry.chunk.tokens, context.space.root_key(prompt.salt)
        self._tokens = chunks_per_page(self._chunk_tokens) * self._chunk_tokens
        self._names = pages_of_prompt(self.root_key, prompt, limit, self._tokens)
        self._seen: list[tuple[str, Page]] = []
        self._missing: set[bytes] = set()
        self._early: dict[str, Future[Stored | None]] = {}

    def note_missing(self, offer: Offer, id: bytes) -> None:
        """Later offers do without it, and the next park that has it sends it again."""

        def report(requests: Requests) -> None:
            (stored,) = requests.read([offer.name])
            change_page(requests, offer.name, stored, lambda page: page.with_missing([id]))

        self._missing.add(id)
        self._remote.later(report)

    def _deepest(self, requests: Requests, numbers: Sequence[int]) -> int:
        """Of those that have a branch which is whole up to them, or -1."""
        names, deepest = [self._names[number] for number in numbers], -1
        asked = (self._early.pop(name) if name in self._early else requests.bucket.get(name) for name in names)
        replies = list(requests.each(asked))
        for number, name, reply in zip(numbers, names, replies, strict=True):
            stored, page = checked(requests, name, reply)
            if page:
                self._seen.append((name, page))
                before = page.start // self._chunk_tokens
                if any(self._missing.isdisjoint(branch.chunks[:before]) for branch in page.branches):
                    deepest = max(deepest, number)
            elif stored:
                self._remote.note_damage(name)
        return deepest

    def begin(self, requests: Requests, have: int, least: int) -> None:
        """Ask now for what `read_index` needs to see a plain miss. The page that has token `have` probably exists."""
        first = (least - 1) // self._tokens
        for name in self._names[first : first + 1 + (have > first * self._tokens)]:
            self._early[name] = requests.bucket.get(name)

    def read_index(self, requests: Requests, least: int) -> None:
        """Find the last page, if it is that of token `least` or a later one. A plain miss takes one or two requests."""
        found, beyond = (least - 1) // self._tokens, len(self._names)
        if self._deepest(requests, [found]) < 0:
            return
        if all(offer.reach < (found + 1) * self._tokens for offer in self.offers()):
            found += 1  # No branch leads there, but a crowded page may have forgotten one.
            if found == beyond or self._deepest(requests, [found]) < 0:
                return
        probes = [beyond - 1 - back for back in _FROM_THE_END if beyond - 1 - back > found]
        while probes:
            found = max(found, self._deepest(requests, probes))
            beyond = min([beyond, *(number for number in probes if number > found)])
            probes = [(found + beyond) // 2] * (beyond - found > 1)

    def offers(self) -> Iterator[Offer]:
        """From the pages that were read."""
        return (self._offer(name, page, branch) for name, page in self._seen for branch in page.branches)

    def has_state(self, requests: Requests, offer: Offer) -> bool:
        """It may have been thinned. That is better known before its rows are fetched."""
        if offer.state and not requests.have([name_of(self.root_key, DATA, offer.state.pieces[0])])[0]:
            self.note_missing(offer, offer.state.pieces[0])
            return False
        return True

    def _offer(self, name: str, page: Page, branch: Branch) -> Offer:
        prompt, geometry, missing, step = self._prompt, self._context.geometry, self._missing, self._chunk_tokens
        reach = prompt.agreement(page.start, branch.token_ids, branch.media_hashes)
        whole = next((depth for depth, id in enumerate(branch.chunks if missing else ()) if id in missing), None)
        intact = page.end_of(branch) if whole is None else whole * step
        usable, state = min(reach, self._limit, intact), None
        if geometry.per_state:
            states = [each for each in branch.states if each.position <= usable and missing.isdisjoint(each.pieces)]
            tokens = (state := states[-1]).position if states else 0
        else:
            tokens = prompt.outside_images(usable, geometry.step)
        sides: list[Side] = []
        for side in branch.sides if self._context.index.columns_of(branch.signatures) else ():
            if side.id in missing or side.position > intact or (sides[-1].position if sides else 0) >= tokens:
                break
            sides.append(side)
        end = max([tokens, *(side.position for side in sides)])  # A side hangs on the chunk in which it ends.
        reason = "no_state" if geometry.per_state and tokens < usable else self._reason(page, branch, reach)
        return Offer(name, branch, tokens, reach, reason, -(-end // step), state, sides)

    def _reason(self, page: Page, branch: Branch, reach: int) -> Reason:
        prompt = self._prompt
        if reach >= prompt.length - 1:
            return "complete"
        if reach == page.end_of(branch):
            return "end"
        same_token = page.start + equal_tokens(prompt.ids, page.start, branch.token_ids) > reach
        return "media" if same_token or prompt.media_hashes(reach, reach + 1) else "diverged"
