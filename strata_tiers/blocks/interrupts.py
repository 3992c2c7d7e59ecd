"""Holds back Python's signal handlers while the main thread is inside the cache.

A handler runs between any two bytecodes, and Ctrl-C's raises. No `try` can guard every such gap between taking a pin
or a lock and recording it. So a call runs to its end, which its deadlines bound, and the handlers run right after.
"""

from __future__ import annotations

import importlib
import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType

# The wrappers in `signal` take thirty times as long, and a live sequence makes a call for each layer of each token.
_native = importlib.import_module("_signal")

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGALRM", "SIGUSR1", "SIGUSR2", "SIGBREAK")
_SIGNALS = [int(getattr(signal, name)) for name in _NAMES if hasattr(signal, name)]
_NOT_PYTHONS = (signal.SIG_DFL, signal.SIG_IGN, None)


class _Deferral:
    """A context that may be nested. On other threads it does nothing, because handlers run only on the main one."""

    def __init__(self) -> None:
        self._depth = 0
        self._handlers: dict[int, Callable[[int, FrameType | None], object]] = {}  # The program's own.
        self._replaced: list[int] = []  # The signals that have the stand-in for a handler now.
        self._pending: list[tuple[int, FrameType | None]] = []
        self._stand_in = self._receive  # Bound once, so that `is` can recognise it.

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if self._depth:
            self._pending.append((number, frame))
        else:  # Another signal's handler raised while they were being swapped, and left this one in place.
            self._handlers[number](number, frame)

    def __enter__(self) -> None:
        if threading.get_ident() != threading.main_thread().ident:
            return
        if not self._depth:
            self._replaced = []
            for number, handler in zip(_SIGNALS, map(_native.getsignal, _SIGNALS), strict=True):
                if handler not in _NOT_PYTHONS:
                    self._replaced += (number,)  # `append` would be one more call.
                    if handler is not self._stand_in:
                        self._handlers[number] = handler
                        _native.signal(number, self._stand_in)
        self._depth += 1

    def __exit__(self, *exception: object) -> None:
        if threading.get_ident() != threading.main_thread().ident:
            return
        self._depth -= 1
        if self._depth:
            return
        pending = self._pending
        self._pending = []
        try:
            for number in self._replaced:
                _native.signal(number, self._handlers[number])
        finally:
            if pending:
                with ExitStack() as handlers:  # All of them run, also after one has raised.
                    for number, frame in reversed(pending):
                        handlers.callback(self._handlers[number], number, frame)

    @property
    def waiting(self) -> list[int]:
        """The signals whose handlers would run if this thread left the cache now. A long wait ends early for them."""
        is_outermost = self._depth == 1 and threading.get_ident() == threading.main_thread().ident
        return [number for number, _ in self._pending] if is_outermost else []


deferred = _Deferral()
