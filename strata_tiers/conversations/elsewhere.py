"""How conversations reach other machines: four verbs, which are ask, fetch, publish and forget.

The classes here are for a cache that shares nothing, and so do nothing. A cache with a bucket gets the subclasses in
remote/conversations/ from its backend. The code in this package is the same either way.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Protocol

from ..blocks.entry import Entry
from ..blocks.manager import Lease
from ..blocks.moves import Tally
from ..errors import UsageError
from ..results import Matched
from .index import Match
from .prompt import Prompt


class Recipient(Protocol):
    """The restore for which something is fetched."""

    @property
    def tally(self) -> Tally: ...

    def take_chunks(self, path: Sequence[Entry], first_new: int, expected_tokens: int) -> None:
        """The chunks of `path` from number `first_new` on have just arrived, and are still in RAM."""


class Inquiry:
    """One call's question about one prompt. In each method, `have` is how many tokens the local tiers have."""

    def begin(self, have: int) -> None:
        """Send the question now, and do not wait. Its round trip then overlaps the loading of what is local."""

    def better_match(self, have: int) -> Matched | None:
        """What a restore would give after a fetch, if a fetch is worth its time."""
        return None

    def fetch(self, have: int, lease: Lease, recipient: Recipient) -> bool:
        """Bring a better match into the local tiers, and move the lease to it. Returns whether to look it up again."""
        return False

    def explain(self, match: Match) -> None:
        """Correct a local match's `matched` and `reason` by what the answer has shown."""


class Receipt:
    """Stands for one published park."""

    def wait(self) -> None:
        """Return once other machines can restore the park."""
        raise UsageError("there is no bucket to wait for: the config has no remote")


class Forgetting:
    """One `drop`, as far as it concerns other machines."""

    def include(self, tops: Iterable[Entry]) -> None:
        """These entries are about to be removed here, with their descendants. Call it in a transaction."""

    def finish(self) -> None:
        """Return once other machines can no longer fetch what was dropped."""


class Elsewhere:
    """What other machines have, and are told, of one identity's conversations."""

    def ask(self, prompt: Prompt, *, with_sides: bool) -> Inquiry:
        return Inquiry()

    def publish(self, tokens: int, ends: Sequence[Entry]) -> Receipt:
        """Offer a park to other machines, in the background.

        Its `ends` are its last chunk, its sides, and the last piece of the state from which it resumes.
        Call it in the transaction that ends the park, so that one commit saves the park and the intention to send it.
        """
        return Receipt()

    def forget(self, prompt: Prompt) -> Forgetting:
        return Forgetting()
