"""A directory's counters, across restarts and processes. Each commit adds its process's share, so they cost no sync."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from datetime import date

# The counters' names are part of the on-disk format.
REQUESTS = "requests"
REUSED = "reused tokens"
READ = "read tokens"
SAVED_MS = "saved ms"
EVICTED = "evicted blocks"
OVER_BUDGET = "over budget"
MISS = "miss "  # A family of counters: the reason follows.
WRITTEN = "written "  # A family of counters: the day follows.
# The first four are also counted for each day and for each client, as in "client 5be0f728|on 2026-12-31|requests".
_ON_DAY = "on "
_CLIENT = "client "
_SEPARATOR = "|"
_DAYS = 30  # What is counted by the day is kept for this many days.
_MOST_CLIENTS = 16  # Every commit rewrites all counters, so only the clients that were seen last are kept.


@dataclass(frozen=True)
class Totals:
    requests: int
    reused_tokens: int
    read_tokens: int
    saved_s: float


def _date_of(clock_ns: int) -> str:
    return date.fromtimestamp(clock_ns / 1e9).isoformat()


def _prefix_of(client: str) -> str:
    return _CLIENT + client + _SEPARATOR if client else ""


def counts_of_request(
    tokens: int, reused: int, reason: str, saved_s: float, client: str, clock_ns: int
) -> Counter[str]:
    """`reason` says why its match ended. `client` is a short name for its API key, or empty."""
    own = {REQUESTS: 1, REUSED: reused, READ: tokens - reused, SAVED_MS: round(saved_s * 1000)}
    counts = _under_each_name(own, client, clock_ns)
    if reason not in ("complete", "end"):
        counts[MISS + reason] = 1
    return counts


def counts_of_tokens(tokens: int, reused: int, clock_ns: int) -> Counter[str]:
    return _under_each_name({REUSED: reused, READ: tokens - reused}, "", clock_ns)


def _under_each_name(own: dict[str, int], client: str, clock_ns: int) -> Counter[str]:
    """A count goes into the total and into its day's, both of all clients and of its own."""
    counts = Counter[str]()
    for of_client in {"", _prefix_of(client)}:
        for of_day in ("", _ON_DAY + _date_of(clock_ns) + _SEPARATOR):
            counts.update({of_client + of_day + name: count for name, count in own.items()})
    return counts


def _totals_under(counters: Counter[str], prefix: str) -> Totals:
    saved_s = counters[prefix + SAVED_MS] / 1000
    return Totals(counters[prefix + REQUESTS], counters[prefix + REUSED], counters[prefix + READ], saved_s)


def totals_of(counters: Counter[str], client: str = "") -> Totals:
    """Of one client, or of all."""
    return _totals_under(counters, _prefix_of(client))


def totals_by_day(counters: Counter[str], client: str = "") -> dict[str, Totals]:
    prefix = _prefix_of(client) + _ON_DAY
    days = dict.fromkeys(name.partition(_SEPARATOR)[0] for name in family(counters, prefix))
    return {day: _totals_under(counters, prefix + day + _SEPARATOR) for day in days}


def day_of(clock_ns: int) -> str:
    """The name of the counter of that day's written bytes."""
    return WRITTEN + _date_of(clock_ns)


def unpack(data: bytes | None) -> Counter[str]:
    return Counter(json.loads(data or "{}"))


def pack(counters: Counter[str], latest: Collection[str] = ()) -> bytes:
    """It leaves out the oldest days, and the clients that have been away longest. `latest` were just counted."""
    days: set[str] = set()
    last_day_of_client: dict[str, str] = {}
    for name in counters:
        first, *rest = name.split(_SEPARATOR)
        if first.startswith(_ON_DAY):
            days.add(first)
        elif first.startswith(_CLIENT):
            day = rest[0] if rest[0].startswith(_ON_DAY) else ""
            last_day_of_client[first] = max(day, last_day_of_client.get(first, ""))
    clients = sorted(
        last_day_of_client, key=lambda each: (last_day_of_client[each], each + _SEPARATOR + REQUESTS in latest)
    )
    old = {*sorted(days)[:-_DAYS], *clients[:-_MOST_CLIENTS]}
    old.update(sorted(name for name in counters if name.startswith(WRITTEN))[:-_DAYS])
    kept = {name: count for name, count in counters.items() if old.isdisjoint(name.split(_SEPARATOR))}
    return json.dumps(kept, separators=(",", ":")).encode()


def family(counters: Counter[str], prefix: str) -> dict[str, int]:
    """The counters whose names begin with a prefix, by the rest of their names."""
    return {name.removeprefix(prefix): count for name, count in sorted(counters.items()) if name.startswith(prefix)}
