"""Eviction that learns which conversations come back.

Conversations fall into cohorts by how often they have come back so far, and by how much their last turn added.
For each cohort the policy measures the rate at which they return at each age, also after eviction, and from that
the most hits per unit of time that keeping one can still bring. Of the cohorts' oldest leaves, the one with the
least to bring goes. Where cohorts do not differ and returns thin out with age, that is the oldest of all: LRU.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Sequence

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
_GHOST = np.dtype([("mark", "<u8"), ("at", "<i8"), ("returns", "<u2"), ("cohort", "<u2")])

Table = NDArray[np.float64]  # By cohort and age.


def _cohort(returns: int, growth: int) -> int:
    return min(returns.bit_length(), _RETURN_CLASSES - 1) * _GROWTH_CLASSES + min(
        max(0, growth.bit_length() - 1) // 2, _GROWTH_CLASSES - 1
    )


def _time_in_each_age(ages_s: NDArray[np.float64]) -> Table:
    return np.clip(ages_s[..., None] - _AGE_EDGES[:-1], 0, np.diff(_AGE_EDGES))


def _best_hit_rates(hazard: Table) -> Table:
    """From each age on, the best ratio of expected hits to expected time kept, over all times to give up."""
    widths = np.diff(_AGE_EDGES)
    returning = -np.expm1(-hazard * widths)
    kept_s = np.where(hazard > 0, returning / np.maximum(hazard, 1e-300), widths)
    rates = np.zeros((_COHORTS, _AGES + 1))
    for age in range(_AGES):
        waiting = np.cumprod(np.column_stack([np.ones(_COHORTS), 1 - returning[:, age:-1]]), 1)
        rates[:, age] = (np.cumsum(waiting * returning[:, age:], 1) / np.cumsum(waiting * kept_s[:, age:], 1)).max(1)
    return rates


class Adaptive(Lru):
    def __init__(self) -> None:
        super().__init__()
        self._ghosts: dict[int, tuple[int, int, int]] = {}  # By a conversation's end: its time, returns and cohort.
        self._returned, self._waited_s = np.zeros((_COHORTS, _AGES)), np.zeros((_COHORTS, _AGES))
        self._rates: list[list[float]] = np.zeros((_COHORTS, _AGES + 1)).tolist()
        self._visits_to_estimate = 0

    def visit(self, trail: Callable[[], Sequence[int]], now: int) -> int:
        if not (marks := trail()):
            return 0
        growth = next((count for count, mark in enumerate(reversed(marks)) if mark in self._ghosts), len(marks))
        returns = self._close(marks[-1 - growth], now, returned=True) + 1 if growth < len(marks) else 0
        self._ghosts[marks[-1]] = (now, min(returns, 1 << _RETURN_CLASSES), cohort := _cohort(returns, growth))
        if len(self._ghosts) > _MOST_REMEMBERED:
            self._close(next(iter(self._ghosts)), now, returned=False)
        self._visits_to_estimate -= 1
        if self._visits_to_estimate <= 0:
            self._estimate(now)
        return cohort

    def _close(self, mark: int, now: int, *, returned: bool) -> int:
        at, returns, cohort = self._ghosts.pop(mark)
        age_s = max(0.0, (now - at) / 1e9)
        self._waited_s[cohort] += _time_in_each_age(np.array(age_s))
        self._returned[cohort, min(int(age_s).bit_length(), _AGES - 1)] += returned
        if self._returned.sum() > _MOST_REMEMBERED:  # Old evidence fades, so that a change of workload shows.
            self._returned /= 2
            self._waited_s /= 2
        return returns

    def _estimate(self, now: int) -> None:
        self._visits_to_estimate = max(8, len(self._ghosts) // _ESTIMATE_SHARE)
        at, _, cohorts = np.array(list(self._ghosts.values()), np.int64).reshape(-1, 3).T
        waited_s = self._waited_s.copy()
        for cohort in range(_COHORTS):  # Those still away have waited too.
            waited_s[cohort] += _time_in_each_age((now - at[cohorts == cohort]) / 1e9).sum(0)
        # Where nothing has been seen, expect one return in the time that an age lasts: older is then less likely.
        pooled = (self._returned.sum(0) + 1) / (waited_s.sum(0) + np.diff(_AGE_EDGES) * (1 + len(self._ghosts)))
        # A cohort starts from the rate of its kin, with the weight of one return, and moves as evidence grows.
        returned, kin_waited_s = (
            table.reshape(_RETURN_CLASSES, -1, _AGES).sum(1) for table in (self._returned, waited_s)
        )
        kin = ((returned + 1) / (kin_waited_s + 1 / pooled)).repeat(_GROWTH_CLASSES, 0)
        self._rates = _best_hit_rates((self._returned + 1) / (waited_s + 1 / kin)).tolist()

    def _queue_of(self, entry: Entry) -> int:
        return min(entry.cohort, _COHORTS - 1)

    def _choose(self, oldest: list[Entry], now: int) -> Entry:
        def worth(entry: Entry) -> tuple[float, int]:
            place = min(math.log2(max(0.5, (now - entry.used_at) / 1e9)) + 1, _AGES - 1)
            rates, age = self._rates[self._queue_of(entry)], int(place)
            return rates[age] + (rates[age + 1] - rates[age]) * (place - age), entry.used_at

        return min(oldest, key=worth)

    def dump(self, most_bytes: int) -> bytes | None:
        ghosts, waited_s = [(mark, *ghost) for mark, ghost in self._ghosts.items()], self._waited_s.copy()
        surplus = max(0, len(ghosts) - max(0, most_bytes - 8 * _COHORTS * _AGES) // _GHOST.itemsize)
        for _, at, _, cohort in ghosts[:surplus]:  # They are forgotten, but have waited all the same.
            waited_s[cohort] += _time_in_each_age(np.array((ghosts[-1][1] - at) / 1e9))
        tables = np.stack([self._returned, waited_s]).astype("<f4")
        policy_state = zlib.compress(tables.tobytes() + np.array(ghosts[surplus:], _GHOST).tobytes())
        return policy_state if len(policy_state) <= most_bytes else None

    def load(self, policy_state: bytes) -> None:
        data, count = zlib.decompress(policy_state), 2 * _COHORTS * _AGES
        self._returned, self._waited_s = np.frombuffer(data, "<f4", count).astype(float).reshape(2, _COHORTS, _AGES)
        self._ghosts = {mark: tuple(ghost) for mark, *ghost in np.frombuffer(data[4 * count :], _GHOST).tolist()}
        self._estimate(max((at for at, _, _ in self._ghosts.values()), default=0))
