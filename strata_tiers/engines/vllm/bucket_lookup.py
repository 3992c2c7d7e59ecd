"""Answers vLLM's questions about keys from the bucket, with few requests and without making its scheduler wait.

In one step vLLM asks about all of a group's keys. It scans full attention forwards, and needs every key up to a hit.
It scans a window or a state backwards from the end of that hit, and only some of those keys were ever stored.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import Executor, Future

from ...config import Config
from ...values import Chain, ChunkStore

GROUP_BYTES = 4  # A key ends with the number of its group of layers.
# A backward scan asks about so many keys at a time, and gives up after so many misses.
_PROBES = 15
_MOST_MISSES = 30


class BucketLookup:
    """For one request. The scheduler calls it, and one thread at a time adds to what is known."""

    def __init__(self, chunks: ChunkStore, config: Config, positions: Chain) -> None:
        self._chunks = chunks
        self._config = config
        self.positions = positions
        self._known: dict[bytes, bool] = {}
        self._asked: list[bytes] = []
        # In backward scans, for each group.
        self._hits = Counter[bytes]()
        self._misses = Counter[bytes]()
        self._running: Future[None] | None = None
        self._deadline = time.monotonic() + config.remote_timeout_s

    def answer(self, key: bytes) -> bool | None:
        """Whether the bucket has a chunk. None means that the question is noted, and `start` will have it asked."""
        if key in self._known:
            return self._known[key]
        if time.monotonic() > self._deadline:
            return False
        self._asked.append(key)
        return None

    def has_found(self, key: bytes) -> bool:
        return self._known.get(key, False)

    def note_missing(self, keys: Iterable[bytes]) -> None:
        """These could not be loaded after all. Without this, vLLM would be promised them again."""
        self._known.update(dict.fromkeys(keys, False))

    def start(self, executor: Executor) -> None:
        """Only the first group is looked for: which keys matter in the others depends on its answer."""
        asked = self._asked
        self._asked = []
        if self._running:
            if not self._running.done():
                return  # vLLM will ask again in its next step.
            self._running.result()
            self._running = None
        unknown = [key for key in dict.fromkeys(asked) if key not in self._known]
        if unknown:
            group = unknown[0][-GROUP_BYTES:]
            self._running = executor.submit(self._look, [key for key in unknown if key.endswith(group)], group)

    def _look(self, keys: list[bytes], group: bytes) -> None:
        first = self.positions.get(keys[0], 0)
        last = self.positions.get(keys[-1], 0)
        if first > last:
            self._look_backwards(keys, group)
            return
        chunk_tokens = min(self.positions.values(), default=0)
        completes_a_hit = any(self._known.values())  # An earlier group's hit has paid for the round trips already.
        gains_little = first > 0 and last - first + chunk_tokens < self._config.remote_min_tokens
        reach = 0 if gains_little and not completes_a_hit else self._chunks.reach_elsewhere(keys)
        self._known |= {key: index < reach for index, key in enumerate(keys)}

    def _look_backwards(self, keys: list[bytes], group: bytes) -> None:
        if self._misses[group] >= _MOST_MISSES:
            self.note_missing(keys)
            return
        some = keys[: _PROBES + self._hits[group]]  # Each hit widens the next step, so a long window takes few.
        present = self._chunks.has_elsewhere(some)
        self._hits[group] += present.count(True)
        self._misses[group] += present.count(False)
        self._known |= dict(zip(some, present, strict=True))
