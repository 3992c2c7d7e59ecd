"""How values reach other machines: four verbs, which are ask, fetch, publish and forget.

The class here is for a store that shares nothing, and so does nothing. A store with a bucket gets the subclass in
remote/values.py from its backend. All keys here are entries' keys, and not the engine's.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from ..blocks.entry import Entry
from ..blocks.moves import Tally
from ..tiers.record import Record


class ValuesElsewhere:
    """What other machines have, and are told, of one identity's values. No method raises for the network's sake."""

    @property
    def is_reachable(self) -> bool:
        """Whether there is anyone to ask, just now."""
        return False

    # Ask.

    def has(self, keys: Sequence[bytes]) -> list[bool]:
        return [False] * len(keys)

    def reach(self, chain: Sequence[bytes]) -> int:
        """How many of a chain's first keys are there, if none was skipped in storing."""
        return 0

    def size_of_blob(self, key: bytes) -> int | None:
        return None

    # Fetch. Both fill the caller's buffers, and give the record of each value that has arrived intact.

    def fetch_chunks(self, buffers: Mapping[bytes, memoryview], tally: Tally) -> dict[bytes, Record]:
        return {}

    def fetch_blob(self, key: bytes, buffer: memoryview, tally: Tally) -> Record | None:
        return None

    # Publish.

    def publish(self, ends: Iterable[Entry]) -> None:
        """Offer these values to other machines, in the background, each with those before it in its chain."""

    def note_fetched(self, ends: Iterable[Entry]) -> None:
        """These values were fetched and then stored here, so they need not be published."""

    # Forget.

    def forget(self, keys: Sequence[bytes], *, superseded: bool) -> None:
        """Have these values deleted, in the background. If `superseded`, what was published last is sent first."""
