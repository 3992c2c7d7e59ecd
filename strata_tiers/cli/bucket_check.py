"""`doctor`'s test of a bucket: each kind of request that an engine or the upkeep commands make."""

from __future__ import annotations

import secrets
import time

from ..errors import StrataError
from ..remote.client.faults import RemoteError
from ..remote.client.requests import Requests
from ..remote.objects import TOP
from ..upkeep.bucket import connected
from .common import Report

_TIMEOUT_S = 15.0  # For all of it. A store that takes one write a second to an object needs about five.


def check_bucket(url: str) -> Report:
    name = f"{TOP}/doctor/{secrets.token_hex(8)}"
    step = "open it"
    try:
        with connected(url, may_create=True) as unhurried:
            requests = unhurried.within(_TIMEOUT_S)
            step = "read a missing object"
            round_trip_s = _time_a_read(requests, name)
            step = "write"
            has_conditional_writes = _refuses_a_stale_write(requests, name)
            step = "list"
            list(requests.listing(f"{TOP}/doctor"))
            step = "delete"
            requests.delete([name])
    except StrataError as error:
        is_read_only = step == "write" and isinstance(error, RemoteError) and error.reason == "denied"
        return {"mode": "read-only" if is_read_only else "failing", "why": f"{error}, in trying to {step}"}
    why = f"{url} can be read, written, listed and deleted from; a round trip takes {round_trip_s * 1000:.0f} ms"
    if not has_conditional_writes:
        why += "; it has no conditional writes, so one of two parks at the same moment can give a shorter hit"
    return {"mode": "ok", "why": why, "conditional_writes": has_conditional_writes}


def _time_a_read(requests: Requests, name: str) -> float:
    requests.read_one(name)  # The first request also pays for the connection.
    started = time.perf_counter()
    requests.read_one(name)
    return time.perf_counter() - started


def _refuses_a_stale_write(requests: Requests, name: str) -> bool:
    """Whether the store refuses to replace a version of an object that has been replaced already."""
    requests.update(name, None, lambda _: b"first")
    first = requests.read_one(name)
    requests.update(name, first, lambda _: b"second")
    return not requests.result(requests.bucket.swap(name, b"third", first))
