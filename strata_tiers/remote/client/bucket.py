"""Single requests to a bucket. Each returns a future at once, has a deadline, and can be cancelled."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit
from urllib.request import url2pathname

from ...errors import ConfigError
from .faults import RemoteError, check_environment, fault_of

T = TypeVar("T")

# By itself the client would retry ten times, for three minutes. These ride out a dropped connection or a burst of 503s.
_RETRIES = 3
_LISTED_AT_ONCE = 1000


class Stored(NamedTuple):
    data: memoryview
    version: dict[str, str]  # For `swap`.


class Listed(NamedTuple):
    name: str
    size: int
    written_at: float


class Bucket:
    """Opening makes no request. A future raises only RemoteError."""

    def __init__(self, url: str, timeout_s: float, *, may_create: bool = True) -> None:
        try:
            import obstore.store
        except ModuleNotFoundError as error:
            raise ConfigError('remote needs obstore: install the extra, with pip install ".[remote]"') from error
        check_environment(url)
        self.url, self._timeout_s, self._errors, self.requests = url, timeout_s, obstore.exceptions, 0
        # Plain HTTP is used only where the endpoint says http://.
        options: Any = {"allow_http": True, "timeout": timedelta(seconds=timeout_s)}
        try:
            if url.startswith("file:"):
                folder = Path(url2pathname(urlsplit(url).path))
                if may_create:
                    folder.mkdir(0o700, parents=True, exist_ok=True)
                folder.stat()  # For a plainer error than the client's.
                self._store: Any = obstore.store.LocalStore(folder)
            else:
                self._store = obstore.store.from_url(
                    url, client_options=options, retry_config={"max_retries": _RETRIES}
                )
        except OSError as error:
            raise ConfigError(f"cannot use {url}: {error.strerror}") from None
        except (self._errors.BaseError, ValueError) as error:
            fault = fault_of(error, url)
        else:
            self._loop = asyncio.new_event_loop()
            self._thread = threading.Thread(target=self._loop.run_forever, name="strata-bucket", daemon=True)
            self._thread.start()
            return
        raise ConfigError(str(fault))  # Outside of the handler, so that it has no context that quotes a key.

    def _submit(self, request: Callable[[], Awaitable[T]]) -> Future[T]:
        async def run() -> T:
            self.requests += 1
            try:
                async with asyncio.timeout(self._timeout_s):
                    return await request()
            except Exception as error:  # noqa: BLE001 - the client's panics have no class that can be imported.
                fault = fault_of(error, self.url)
            raise fault

        if self._loop.is_closed():
            raise RemoteError("failed", "the cache is closed")
        return asyncio.run_coroutine_threadsafe(run(), self._loop)

    def get(self, name: str, first_bytes: int = 0) -> Future[Stored | None]:
        async def request() -> Stored | None:
            try:
                reply = await self._store.get_async(name, options={"range": (0, first_bytes)} if first_bytes else None)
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
        return self._submit(lambda: self._store.put_async(name, data, use_multipart=False))

    def swap(self, name: str, data: bytes, previous: Stored | None) -> Future[bool]:
        """Write, unless the object has changed since it was read. A store that cannot tell just writes."""

        async def request() -> bool:
            try:
                await self._store.put_async(name, data, mode=previous.version if previous else "create")
            except (self._errors.AlreadyExistsError, self._errors.PreconditionError):
                return False
            except NotImplementedError:
                await self._store.put_async(name, data, use_multipart=False)
            return True

        return self._submit(request)

    @property
    def deleted_at_once(self) -> int:
        """S3 takes a thousand names in a request. The others stop at the first that is missing."""
        return 1000 if self.url.startswith("s3:") else 1

    def delete(self, names: Sequence[str]) -> Future[None]:
        async def request() -> None:
            with suppress(FileNotFoundError):
                await self._store.delete_async(list(names))

        return self._submit(request)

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
            for task in (tasks := asyncio.all_tasks() - {asyncio.current_task()}):
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        asyncio.run_coroutine_threadsafe(cancel_all(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
