"""A directory's counters, across restarts and processes. Each commit adds its process's share, so they cost no sync."""

from __future__ import annotations

import json
from collections import Counter
from datetime import date

# The counters' names are part of the on-disk format.
REQUESTS = "requests"
REUSED = "reused tokens"
READ = "read tokens"
EVICTED = "evicted blocks"
OVER_BUDGET = "over budget"
MISS = "miss "  # A family of counters: the reason follows.
WRITTEN = "written "  # A family of counters: the day follows.
_DAYS = 30  # Written bytes are kept for this many days.


def day_of(clock_ns: int) -> str:
    """The name of the counter of that day's written bytes."""
    return WRITTEN + date.fromtimestamp(clock_ns / 1e9).isoformat()


def unpack(data: bytes | None) -> Counter[str]:
    return Counter(json.loads(data or "{}"))


def pack(counters: Counter[str]) -> bytes:
    old_days = sorted(name for name in counters if name.startswith(WRITTEN))[:-_DAYS]
    return json.dumps({name: count for name, count in counters.items() if name not in old_days}).encode()


def family(counters: Counter[str], prefix: str) -> dict[str, int]:
    """The counters whose names begin with a prefix, by the rest of their names."""
    return {name.removeprefix(prefix): count for name, count in sorted(counters.items()) if name.startswith(prefix)}
