"""Work that ends when a client leaves, and work whose failure must not reach a client."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

from ..config.text import printable
from ..errors import StrataError

log = logging.getLogger("strata_tiers")

T = TypeVar("T")

_LONGEST_MESSAGE = 400


class Gone(BaseException):
    """The client has left, or the proxy is stopping. Like a cancellation, it passes through `except Exception`."""


async def unless(gone: asyncio.Event, work: Awaitable[T]) -> T:
    """Await the work, but cancel it and raise Gone once the event is set."""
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
    return printable(text[:_LONGEST_MESSAGE])


@contextmanager
def reported(what: str, report: Callable[[str], None] = log.warning) -> Iterator[None]:
    """A fault of ours costs a hit and one line, and never a request. Its traceback is logged at the debug level."""
    try:
        yield
    except Exception as error:
        report(f"{what}: {describe(error)}")
        log.debug("%s", what, exc_info=True)


class Background(Generic[T]):
    """Tasks that nobody awaits one by one. Each has a subject, by which it can be found."""

    def __init__(self) -> None:
        self.subjects: dict[asyncio.Task[None], T] = {}

    def start(self, what: str, work: Coroutine[Any, Any, None], subject: T) -> asyncio.Task[None]:
        """`what` begins the line that is logged if the work fails."""

        async def run() -> None:
            with reported(what):
                await work

        task = asyncio.create_task(run())
        self.subjects[task] = subject
        task.add_done_callback(self.subjects.pop)
        return task

    async def finish(self, most_left: int = 0) -> None:
        while len(self.subjects) > most_left:
            await asyncio.wait(self.subjects, return_when=asyncio.FIRST_COMPLETED)
