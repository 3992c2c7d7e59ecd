"""A directory's counters, across restarts and processes. Each commit adds its process's share, so they cost no sync."""

from __future__ import annotations

import json
from collections import Counter
from datetime import date

REQUESTS, REUSED, READ, EVICTED, OVER_BUDGET = (
    "requests",
    "reused tokens",
    "read tokens",
    "evicted blocks",
    "over budget",
)
MISS, WRITTEN = "miss ", "written "  # A reason follows one, and a day the other.
_DAYS = 30


def day_of(clock_ns: int) -> str:
    return WRITTEN + date.fromtimestamp(clock_ns / 1e9).isoformat()


def unpack(data: bytes | None) -> Counter[str]:
    return Counter(json.loads(data or "{}"))


def pack(counters: Counter[str]) -> bytes:
    old_days = sorted(name for name in counters if name.startswith(WRITTEN))[:-_DAYS]
    return json.dumps({name: count for name, count in counters.items() if name not in old_days}).encode()


def family(counters: Counter[str], prefix: str) -> dict[str, int]:
    return {name.removeprefix(prefix): count for name, count in sorted(counters.items()) if name.startswith(prefix)}
