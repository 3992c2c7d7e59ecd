"""Eviction that learns which conversations come back.

Conversations fall into cohorts by how often they have come back so far, and by how much their last turn added.
For each cohort the policy measures the rate at which they return at each age, also after eviction, and from that
the most hits per unit of time that keeping one can still bring. Of the cohorts' oldest leaves, the one with the
least to bring goes. Where cohorts do not differ and returns thin out with age, that is the oldest of all: LRU.

A ghost is what the policy remembers of a conversation's latest turn, by a hash of its end, whether or not it is still
cached. Ages are counted in classes that double. A hazard is the rate of return among those that are still away.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .entry import Entry
from .policy import Lru

_RETURN_CLASSES = 5  # 0, 1, 2 to 3, 4 to 7, and more returns.
_GROWTH_CLASSES = 5  # Under 4, 16, 64 and 256 new chunks, and more.
_COHORTS = _RETURN_CLASSES * _GROWTH_CLASSES
_AGE_EDGES = np.array([0.0, *(2.0**power for power in range(25))])  # Seconds, up to half a year.
_AGES = len(_AGE_EDGES) - 1
_MOST_REMEMBERED = 1 << 15
# A new estimate takes a pass over all that is remembered, so it is made when a share of that is new.
_ESTIMATE_SHARE = 32
_LEAST_VISITS_TO_ESTIMATE = 8
# A ghost in the stored state, which is the two tables as 32-bit floats and then these.
_GHOST = np.dtype([("mark", "<u8"), ("at", "<i8"), ("returns", "<u2"), ("cohort", "<u2")])
_TABLES_BYTES = 2 * 4 * _COHORTS * _AGES

Table = NDArray[np.float64]  # By cohort and age.


class _Ghost(NamedTuple):
    at: int  # The stamp of its latest turn.
    returns: int  # How often it had come back by then.
    cohort: int


def _cohort(returns: int, new_chunks: int) -> int:
    return_class = min(returns.bit_length(), _RETURN_CLASSES - 1)
    growth_class = min(max(0, new_chunks.bit_length() - 1) // 2, _GROWTH_CLASSES - 1)
    return return_class * _GROWTH_CLASSES + growth_class


def _time_in_each_age(ages_s: NDArray[np.float64]) -> Table:
    """For each of these ages, the seconds that it took to pass through each class of age."""
    return np.clip(ages_s[..., None] - _AGE_EDGES[:-1], 0, np.diff(_AGE_EDGES))


def _best_hit_rates(hazard: Table) -> Table:
    """From each age on, the best ratio of expected hits to expected time kept, over all times to give up."""
    widths = np.diff(_AGE_EDGES)
    # For a conversation that enters a class of age: the chance that it returns there, and its expected time there.
    returning = -np.expm1(-hazard * widths)
    kept_s = np.where(hazard > 0, returning / np.maximum(hazard, 1e-300), widths)
    rates = np.zeros((_COHORTS, _AGES + 1))
    for age in range(_AGES):
        waiting = np.cumprod(np.column_stack([np.ones(_COHORTS), 1 - returning[:, age:-1]]), 1)
        hits = np.cumsum(waiting * returning[:, age:], 1)
        seconds = np.cumsum(waiting * kept_s[:, age:], 1)
        rates[:, age] = (hits / seconds).max(1)
    return rates


class Adaptive(Lru):
    def __init__(self) -> None:
        super().__init__()
        self._ghosts: dict[int, _Ghost] = {}  # By the hash of a conversation's end, oldest first.
        # The evidence: how many returned at each age, and how long all spent at that age.
        self._returned = np.zeros((_COHORTS, _AGES))
        self._waited_s = np.zeros((_COHORTS, _AGES))
        self._rates: list[list[float]] = np.zeros((_COHORTS, _AGES + 1)).tolist()
        self._visits_to_estimate = 0

    def visit(self, trail: Callable[[], Sequence[int]], now: int) -> int:
        marks = trail()
        if not marks:
            return 0
        # If a prefix is the end of an earlier turn, this is a return of that conversation.
        new_chunks = 0
        returns = 0
        for mark in reversed(marks):
            if mark in self._ghosts:
                returns = self._close(mark, now, returned=True) + 1
                break
            new_chunks += 1
        cohort = _cohort(returns, new_chunks)
        self._ghosts[marks[-1]] = _Ghost(now, min(returns, 1 << _RETURN_CLASSES), cohort)
        if len(self._ghosts) > _MOST_REMEMBERED:
            self._close(next(iter(self._ghosts)), now, returned=False)
        self._visits_to_estimate -= 1
        if self._visits_to_estimate <= 0:
            self._estimate(now)
        return cohort

    def _close(self, mark: int, now: int, *, returned: bool) -> int:
        """Turn a ghost into evidence. Returns how often it had come back before."""
        at, returns, cohort = self._ghosts.pop(mark)
        age_s = max(0.0, (now - at) / 1e9)
        self._waited_s[cohort] += _time_in_each_age(np.array(age_s))
        if returned:
            age = min(int(age_s).bit_length(), _AGES - 1)
            self._returned[cohort, age] += 1
        if self._returned.sum() > _MOST_REMEMBERED:  # Old evidence fades, so that a change of workload shows.
            self._returned /= 2
            self._waited_s /= 2
        return returns

    def _estimate(self, now: int) -> None:
        self._visits_to_estimate = max(_LEAST_VISITS_TO_ESTIMATE, len(self._ghosts) // _ESTIMATE_SHARE)
        at, _, cohorts = np.array(list(self._ghosts.values()), np.int64).reshape(-1, 3).T
        waited_s = self._waited_s.copy()
        for cohort in range(_COHORTS):  # Those still away have waited too.
            waited_s[cohort] += _time_in_each_age((now - at[cohorts == cohort]) / 1e9).sum(0)
        # Where nothing has been seen, expect one return in the time that an age lasts: older is then less likely.
        pooled = (self._returned.sum(0) + 1) / (waited_s.sum(0) + np.diff(_AGE_EDGES) * (1 + len(self._ghosts)))
        # A cohort's kin are the cohorts that have returned as often. It starts from their rate, with the weight of one
        # return, and moves away from that as its own evidence grows.
        kin_returned = self._returned.reshape(_RETURN_CLASSES, -1, _AGES).sum(1)
        kin_waited_s = waited_s.reshape(_RETURN_CLASSES, -1, _AGES).sum(1)
        kin = ((kin_returned + 1) / (kin_waited_s + 1 / pooled)).repeat(_GROWTH_CLASSES, 0)
        self._rates = _best_hit_rates((self._returned + 1) / (waited_s + 1 / kin)).tolist()

    def _queue_of(self, entry: Entry) -> int:
        return min(entry.cohort, _COHORTS - 1)

    def _choose(self, oldest: list[Entry], now: int) -> Entry:
        def worth(entry: Entry) -> tuple[float, int]:
            """Its cohort's rate, interpolated between two classes of age. Recency breaks a tie."""
            age_s = max(0.5, (now - entry.used_at) / 1e9)
            place = min(math.log2(age_s) + 1, _AGES - 1)
            age = int(place)
            rates = self._rates[self._queue_of(entry)]
            return rates[age] + (rates[age + 1] - rates[age]) * (place - age), entry.used_at

        return min(oldest, key=worth)

    def dump(self, most_bytes: int) -> bytes | None:
        ghosts = [(mark, *ghost) for mark, ghost in self._ghosts.items()]
        waited_s = self._waited_s.copy()
        most_ghosts = max(0, most_bytes - _TABLES_BYTES) // _GHOST.itemsize
        surplus = max(0, len(ghosts) - most_ghosts)
        for _, at, _, cohort in ghosts[:surplus]:  # They are forgotten, but have waited all the same.
            _, latest_at, _, _ = ghosts[-1]
            waited_s[cohort] += _time_in_each_age(np.array((latest_at - at) / 1e9))
        tables = np.stack([self._returned, waited_s]).astype("<f4")
        policy_state = zlib.compress(tables.tobytes() + np.array(ghosts[surplus:], _GHOST).tobytes())
        return policy_state if len(policy_state) <= most_bytes else None

    def load(self, policy_state: bytes) -> None:
        data = zlib.decompress(policy_state)
        tables = np.frombuffer(data[:_TABLES_BYTES], "<f4").astype(float)
        self._returned, self._waited_s = tables.reshape(2, _COHORTS, _AGES)
        ghosts = np.frombuffer(data[_TABLES_BYTES:], _GHOST).tolist()
        self._ghosts = {mark: _Ghost(at, returns, cohort) for mark, at, returns, cohort in ghosts}
        self._estimate(max((ghost.at for ghost in self._ghosts.values()), default=0))
