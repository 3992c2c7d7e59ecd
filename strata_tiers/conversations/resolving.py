"""The first step of a restore: what is a prompt's longest match, and where is it?

`match`, `restore` and `open` all begin here. delivering.py has the second step, which moves the bytes.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from ..blocks.entry import Entry
from ..blocks.keys import CHUNK, SIDE, STATE
from ..blocks.manager import Lease
from ..results import Matched, Reason
from .context import Context
from .elsewhere import Recipient
from .index import Match
from .prompt import Prompt

_MOST_TIMEOUTS = 2  # Each costs the caller `io_timeout_s`. After more than these, the match is empty.


class Resolver:
    """For one call. Whatever it has found last stays under the caller's `lease`."""

    def __init__(self, context: Context, prompt: Prompt, lease: Lease, *, with_sides: bool = True) -> None:
        self.lease = lease
        self._context = context
        self._prompt = prompt
        self._with_sides = with_sides
        self._inquiry = context.elsewhere.ask(prompt, with_sides=with_sides)
        self._most_tokens = prompt.length - 1  # The engine has to read at least one token, to get logits.
        self._longest_found = 0
        self._timeouts = 0
        self._fault: Reason | None = None

    def look_up(self) -> Match:
        """The longest usable match in the local tiers."""
        find = partial(self._context.find, self._prompt, self._most_tokens, self._with_sides)
        match = self._context.manager.lookup(find, self.lease)
        self._longest_found = max(self._longest_found, match.tokens)
        return match

    def preview(self) -> Matched:
        """What a restore would give, from here or from elsewhere. No KV moves."""
        match = self.look_up()
        if better := self._inquiry.better_match(match.tokens):
            return better
        self.explain(match)
        missing = match.missing(self._context.geometry.optional)
        return Matched(
            tokens=match.tokens,
            matched=match.matched,
            reason=match.reason,
            missing={column.name: first for column, first in missing.items()},
        )

    def ask_ahead(self, match: Match) -> None:
        """Begin to ask whether more than this local match can be fetched, and do not wait for the answer."""
        self._inquiry.begin(match.tokens)

    def fetch_more(self, match: Match, recipient: Recipient) -> bool:
        """Fetch a longer match, if there is one elsewhere. Returns whether `look_up` may now find more."""
        if self._timeouts:  # What is fetched goes to the disk, which is not answering.
            return False
        return self._inquiry.fetch(match.tokens, self.lease, recipient)

    def note_failure(self, unanswered: Sequence[Entry]) -> None:
        """Some of the last match could not be loaded.

        The manager has dropped whatever was damaged, so the next lookup will not find it. The entries for which the
        disk gave no answer are still cached, so the next lookup is told to stop short of them.
        """
        if not unanswered:
            self._fault = "damaged"
            return
        self._fault = "timeout"
        self._timeouts += 1
        chunk_tokens = self._context.geometry.chunk.tokens
        for entry in unanswered:
            if entry.kind == CHUNK:
                self._most_tokens = min(self._most_tokens, (entry.position - 1) // chunk_tokens * chunk_tokens)
            elif entry.kind == STATE:
                self._most_tokens = min(self._most_tokens, entry.position - 1)
            elif entry.kind == SIDE:
                self._with_sides = False
        if self._timeouts > _MOST_TIMEOUTS:
            self._most_tokens = 0

    def explain(self, match: Match) -> None:
        """Give the final match its reason, which may be something that happened on the way to it."""
        self._inquiry.explain(match)
        if self._fault and match.tokens < self._longest_found:
            match.reason = self._fault
