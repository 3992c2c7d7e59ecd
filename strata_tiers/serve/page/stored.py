"""The stored conversations, for the status page: a list that is read again only when the directory has changed.

Reading a large catalog takes seconds of Python, which would hold up every request in this process. So another process
does it, and meanwhile the page gets the list that there is. Pinning and removing run as the commands that they are.
"""

from __future__ import annotations

import asyncio
import gc
import json
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...errors import StorageError, StrataError
from ...upkeep import overview
from ...upkeep.overview import OverviewRow
from ..tasks import describe

_SMALL_CATALOG_BYTES = 256 << 10  # One of this size is read here in less time than another process takes to start.
_RESTS_PER_READ = 4  # After reading a large catalog, rest for this many times as long.

SORT_KEYS: dict[str, Callable[[OverviewRow], Any]] = {
    "used": lambda row: -row.used_at,
    "tokens": lambda row: -row.tokens,
    "size": lambda row: -row.bytes,
    "title": lambda row: (not row.title, row.title.casefold()),
    "pinned": lambda row: not row.pinned,
}


@dataclass(frozen=True)
class _Version:
    """Of the catalog's file."""

    inode: int
    size_bytes: int
    modified_ns: int


class StoredConversations:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self.rows: Sequence[OverviewRow] | None = None  # None until they have been read.
        self.identities: set[str] = set()  # Those of the rows.
        self.fault = ""  # Why the latest read failed.
        self._version: _Version | None = None
        self._reading: asyncio.Task[None] | None = None
        self._rests_until = 0.0

    def _current_version(self) -> _Version | None:
        try:
            status = overview.catalog_status(self._directory)
        except OSError as error:
            self.fault = f"cannot read {self._directory}: {error.strerror}"
            self._version = None  # So that it is read again, which clears the fault.
            return None
        return _Version(status.st_ino, status.st_size, status.st_mtime_ns)

    async def refresh(self, *, must_be_current: bool = False) -> None:
        """It waits for a large catalog only the first time, or if the rows `must_be_current`."""
        if must_be_current and self._reading:
            await asyncio.shield(self._reading)  # It may have begun before the change.
        version = self._current_version()
        if not version or version == self._version:
            return
        is_small = version.size_bytes <= _SMALL_CATALOG_BYTES
        must_wait = must_be_current or is_small or self.rows is None
        if not self._reading and (must_wait or time.monotonic() >= self._rests_until):
            self._reading = asyncio.create_task(self._read(version, is_small))
        if must_wait and self._reading:
            await asyncio.shield(self._reading)

    async def _read(self, version: _Version, is_small: bool) -> None:
        started = time.monotonic()
        try:
            self.rows = await (
                asyncio.to_thread(overview.overview, self._directory) if is_small else self._read_apart()
            )
            self.identities = {row.identity for row in self.rows}
            self._version = version
            self.fault = ""
        except (StrataError, OSError) as error:
            self.fault = describe(error)
            self.rows = self.rows or []
        finally:
            self._reading = None
            self._rests_until = time.monotonic() + _RESTS_PER_READ * (time.monotonic() - started)

    async def _read_apart(self) -> list[OverviewRow]:
        if self.rows is None:
            # Making the rows sets off full garbage collections, each of which would walk this process's whole copy of
            # the catalog while requests wait. This exempts what is here by now.
            gc.freeze()
        process = await _start(overview.__name__, str(self._directory))
        assert process.stdout and process.stderr
        try:
            # A line at a time, so that requests are served in between.
            rows = [OverviewRow(**json.loads(line)) async for line in process.stdout if line.endswith(b"\n")]
            complaint = await process.stderr.read()
            if await process.wait():
                raise StorageError(complaint.decode(errors="replace").strip() or "cannot list the conversations")
        finally:
            if process.returncode is None:
                process.kill()
        return rows

    async def run_command(self, command: str, id: str) -> str:
        """Run `pin`, `unpin` or `rm` on a conversation. Returns why that failed, or nothing."""
        process = await _start("strata_tiers", command, str(self._directory), id, "--json")
        report, messages = await process.communicate()
        await self.refresh(must_be_current=True)
        if not process.returncode:
            return ""
        error = json.loads(report).get("error") if report else None
        return error or " ".join(messages.decode(errors="replace").strip().splitlines()[-2:])


async def _start(module: str, *arguments: str) -> asyncio.subprocess.Process:
    # With -P, a folder of the same name in the working directory cannot take the package's place.
    return await asyncio.create_subprocess_exec(
        sys.executable, "-P", "-m", module, *arguments,
        stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE,
    )  # fmt: skip


def under_salts(rows: Sequence[OverviewRow], salts: Sequence[bytes]) -> list[OverviewRow]:
    roots = {overview.root_for(space, salt) for space in {row.space for row in rows} for salt in salts}
    return [row for row in rows if row.root in roots]


def matching(rows: Sequence[OverviewRow], query: str) -> list[OverviewRow]:
    """Those whose title has the text in any case, or whose id begins with it."""
    text = " ".join(query.split()).casefold()
    return [row for row in rows if text in row.title.casefold() or row.id.startswith(text)]
