"""Single requests to a bucket. Each returns a future at once, has a deadline, and can be cancelled."""

from __future__ import annotations

import asyncio
import random
import threading
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from .faults import RemoteError, fault_of
from .opening import open_store

T = TypeVar("T")

# GCS and R2 take one write a second to an object, and answer 429 to more. The client's own retries come too soon.
_WRITE_GAP_S = 1.0
_THROTTLED_WRITE_TRIES = 5
_S3_DELETED_AT_ONCE = 1000
_LISTED_AT_ONCE = 1000


class Stored(NamedTuple):
    data: memoryview
    version: dict[str, str]  # What `swap` compares.


class Listed(NamedTuple):
    name: str
    size: int
    written_at: float


class Bucket:
    """Opening makes no request. A future raises only RemoteError."""

    def __init__(self, url: str, timeout_s: float, *, may_create: bool = True) -> None:
        self._store = open_store(url, timeout_s, may_create=may_create)
        self.url = url
        self.requests = 0  # How many were made.
        self._timeout_s = timeout_s
        # The client's blocking calls cannot be cancelled. So its coroutines run on an event loop of our own.
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="strata-bucket", daemon=True)
        self._thread.start()

    def _submit(self, request: Callable[[], Awaitable[T]], *, is_write: bool = False) -> Future[T]:
        if self._loop.is_closed():
            raise RemoteError("failed", "the cache is closed")
        tries = _THROTTLED_WRITE_TRIES if is_write else 1
        return asyncio.run_coroutine_threadsafe(self._run(request, tries), self._loop)

    async def _run(self, request: Callable[[], Awaitable[T]], tries: int) -> T:
        while True:
            self.requests += 1
            tries -= 1
            try:
                async with asyncio.timeout(self._timeout_s):
                    return await request()
            except Exception as error:  # noqa: BLE001 - the client's panics have no class that can be imported.
                fault = fault_of(error, self.url)
            if fault.reason != "throttled" or not tries:
                raise fault  # Outside of the handler, so that it has no context that quotes a key.
            await asyncio.sleep(_WRITE_GAP_S * random.uniform(1, 1.5))

    def get(self, name: str, first_bytes: int = 0) -> Future[Stored | None]:
        """The whole object, or only its first bytes. None if it is missing."""
        options = {"range": (0, first_bytes)} if first_bytes else None

        async def request() -> Stored | None:
            try:
                reply = await self._store.get_async(name, options=options)
            except FileNotFoundError as error:
                if fault_of(error, self.url).reason == "no_bucket":
                    raise
                return None
            version = {key: reply.meta[key] for key in ("e_tag", "version") if reply.meta[key]}
            return Stored(memoryview(await reply.bytes_async()), version)

        return self._submit(request)

    def has(self, name: str) -> Future[bool]:
        async def request() -> bool:
            with suppress(FileNotFoundError):
                return bool(await self._store.head_async(name))
            return False

        return self._submit(request)

    def put(self, name: str, data: Any) -> Future[object]:
        """In one request, so that a kill leaves no parts that nothing lists."""
        return self._submit(lambda: self._store.put_async(name, data, use_multipart=False), is_write=True)

    def swap(self, name: str, data: bytes, previous: Stored | None) -> Future[bool]:
        """Write, unless the object has changed since it was read. Gives whether it has written.

        A store that has no conditional writes just writes.
        """
        from obstore.exceptions import AlreadyExistsError, PreconditionError

        async def request() -> bool:
            try:
                await self._store.put_async(name, data, mode=previous.version if previous else "create")
            except (AlreadyExistsError, PreconditionError):
                return False
            except NotImplementedError:
                await self._store.put_async(name, data, use_multipart=False)
            return True

        return self._submit(request, is_write=True)

    @property
    def deleted_at_once(self) -> int:
        """S3 takes a thousand names in a request. The others stop at the first that is missing."""
        return _S3_DELETED_AT_ONCE if self.url.startswith("s3:") else 1

    def delete(self, names: Sequence[str]) -> Future[None]:
        async def request() -> None:
            with suppress(FileNotFoundError):
                await self._store.delete_async(list(names))

        return self._submit(request, is_write=True)

    def listing(self, folder: str) -> Callable[[], Future[list[Listed]]]:
        """Each call gives some more objects, and at the end none. The client follows the store's pages."""
        stream = self._store.list(folder, chunk_size=_LISTED_AT_ONCE)

        async def request() -> list[Listed]:
            async for found in stream:
                return [Listed(each["path"], each["size"], each["last_modified"].timestamp()) for each in found]
            return []

        return lambda: self._submit(request)

    def close(self) -> None:
        async def cancel_all() -> None:
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        asyncio.run_coroutine_threadsafe(cancel_all(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
