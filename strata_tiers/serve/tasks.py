"""Work that a client's leaving ends, and work whose failure must not reach a client."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from ..errors import StrataError
from ..text import printable

log = logging.getLogger("strata_tiers")

T = TypeVar("T")


class Gone(BaseException):
    """The client has left, or the proxy is stopping."""


async def unless(gone: asyncio.Event, work: Awaitable[T]) -> T:
    task, leaving = asyncio.ensure_future(work), asyncio.ensure_future(gone.wait())
    try:
        await asyncio.wait([task, leaving], return_when=asyncio.FIRST_COMPLETED)
    finally:
        leaving.cancel()
        task.cancel()
    await asyncio.wait([task])
    if task.cancelled():
        raise Gone
    return task.result()


def describe(error: Exception) -> str:
    """One line, with no control character. An error can quote a user's text."""
    text = str(error) if isinstance(error, StrataError | OSError) else f"{type(error).__name__}: {error}"
    return printable(text[:400])


@contextmanager
def logged(what: str) -> Iterator[None]:
    """Whatever goes wrong costs a hit and this one line. The traceback is logged at the debug level."""
    try:
        yield
    except Exception as error:
        log.warning("%s: %s", what, describe(error))
        log.debug("%s", what, exc_info=True)


class Background:
    """Tasks that nobody awaits one by one. Each has a subject by which it can be found."""

    def __init__(self) -> None:
        self.subjects: dict[asyncio.Task[None], Any] = {}

    def start(self, what: str, work: Coroutine[Any, Any, None], subject: Any = None) -> asyncio.Task[None]:
        async def run() -> None:
            with logged(what):
                await work

        self.subjects[task := asyncio.create_task(run())] = subject
        task.add_done_callback(self.subjects.pop)
        return task

    async def finish(self, most_left: int = 0) -> None:
        while len(self.subjects) > most_left:
            await asyncio.wait(self.subjects, return_when=asyncio.FIRST_COMPLETED)
