"""Waiting for other threads, with no figure of speed in it."""

import threading
import time
from concurrent.futures import Future

LONG_S = 60


def eventually(condition, patience_s=LONG_S):
    """Polls until `condition` returns something true, and returns that."""
    deadline = time.monotonic() + patience_s
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


def in_background(function):
    future = Future()

    def run():
        try:
            future.set_result(function())
        except Exception as error:  # noqa: BLE001 - `result` raises it.
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def returns(function):
    """The result of a call that would never end if it waited for what the test is holding back."""
    return in_background(function).result(LONG_S)
