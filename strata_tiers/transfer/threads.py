"""Starting a thread, on a machine that may have none to spare."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from ..errors import ConfigError

T = TypeVar("T")

NO_THREADS = "cannot start a thread: raise this process's limit on threads or on memory"


def start_thread(run: Callable[[], None], name: str) -> threading.Thread:
    """Start a daemon thread, so that a read that hangs cannot hold up the exit. Raises ConfigError if none starts."""
    thread = threading.Thread(target=run, name=name, daemon=True)
    try:
        thread.start()
    except RuntimeError as error:
        raise ConfigError(NO_THREADS) from error
    return thread


def on_another_thread(function: Callable[[], T], name: str) -> T:
    """Call the function on a new thread, and return its result or raise its exception.

    An executor would refuse this once the main thread has returned, though the engine's other threads go on.
    """
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:  # noqa: BLE001 - the caller's thread raises it.
            outcome.set_exception(error)

    start_thread(run, name).join()
    return outcome.result()
