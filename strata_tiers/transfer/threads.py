"""Starting a thread, on a machine that may have none to spare."""

from __future__ import annotations

import threading
from collections.abc import Callable

from ..errors import ConfigError

NO_THREADS = "cannot start a thread: raise this process's limit on threads or on memory"


def start_thread(run: Callable[[], None], name: str) -> threading.Thread:
    """It is a daemon, so a read that hangs cannot hold up the exit."""
    thread = threading.Thread(target=run, name=name, daemon=True)
    try:
        thread.start()
    except RuntimeError as error:
        raise ConfigError(NO_THREADS) from error
    return thread
