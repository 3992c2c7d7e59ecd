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

_SECONDS = 15.0


def check_bucket(url: str) -> Report:
    step, name = "open it", f"{TOP}/doctor/{secrets.token_hex(8)}"
    try:
        with connected(url, may_create=True) as unhurried:
            requests = unhurried.within(_SECONDS)
            step = "read a missing object"
            requests.read([name])
            started = time.perf_counter()
            requests.read([name])
            milliseconds, step = (time.perf_counter() - started) * 1e3, "write"
            is_guarded = _compares_before_writing(requests, name)
            step = "list"
            list(requests.listing(f"{TOP}/doctor"))
            step = "delete"
            requests.delete([name])
    except StrataError as error:
        is_read_only = step == "write" and isinstance(error, RemoteError) and error.reason == "denied"
        return {"mode": "read-only" if is_read_only else "failing", "why": f"{error}, in trying to {step}"}
    why = f"{url} can be read, written, listed and deleted from; a round trip takes {milliseconds:.0f} ms"
    caveat = "; it has no conditional writes, so one of two parks at the same moment can give a shorter hit"
    return {"mode": "ok", "why": why + caveat * (not is_guarded), "conditional_writes": is_guarded}


def _compares_before_writing(requests: Requests, name: str) -> bool:
    requests.update(name, None, lambda _: b"first")
    (first,) = requests.read([name])
    requests.update(name, first, lambda _: b"second")
    return not next(requests.each([requests.bucket.swap(name, b"third", first)]))
