"""Tries a save, a rebuild and a restore on a running engine, for `strata-tiers doctor --upstream`.

All its prompts are made up here, and its report has only names, sizes and counts. So a user can send the report to us.
"""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..config.sizes import format_size
from ..engines.llama.probing import TEXT
from ..engines.servers import mapping
from ..engines.servers.actions import SlotActions
from ..engines.servers.connection import Connection, EngineError, Json
from ..engines.servers.engine import Api, Engine, Memory, SessionEngine, TokenEngine
from ..engines.servers.file_bytes import WHOLE_FILES, UnknownLayout, require
from ..engines.servers.kind import Surroundings
from ..engines.servers.scratch import Scratch, ScratchFile
from ..engines.strata import session_file
from ..errors import StrataError
from .clients.answers import answer_of
from .clients.reply import Reply
from .http.upstream import new_session
from .kinds import kind_of, props_while_down, why_unknown
from .process import command_of_listener, key_from_environment
from .tasks import describe

_QUESTION = {"role": "user", "content": TEXT * 4}
_OTHER_QUESTION = {"role": "user", "content": "Say yes."}
_REPLY_TOKENS = 8


@dataclass(frozen=True)
class Finding:
    step: str
    works: bool
    detail: str


class _Failed(Exception):
    """A step has failed, and is in the findings. The later ones cannot be tried."""


class _Trial:
    def __init__(self, connection: Connection, scratch: Scratch, files: ExitStack) -> None:
        self._connection = connection
        self._scratch = scratch
        self._files = files  # It removes the scratch files at the end.
        self._read_by_us = 0  # Of the latest chat's prompt. Its reply counts those tokens as reused.
        self.findings: list[Finding] = []

    @contextmanager
    def _step(self, name: str) -> Iterator[list[str]]:
        """The step adds what it has found to the list that this yields."""
        details: list[str] = []
        try:
            yield details
        except (StrataError, UnknownLayout, OSError) as error:
            self.findings.append(Finding(name, False, "; ".join([*details, describe(error)])))
            raise _Failed from error
        self.findings.append(Finding(name, True, "; ".join(details)))

    async def run(self) -> None:
        with self._step("engine") as details:
            engine = await self._identify(details)
        with self._step("save") as details:
            first = await self._chat(engine, [_QUESTION])
            saved = await self._save(engine, details)
        with self._step("rebuild") as details:
            rebuilt = await asyncio.to_thread(self._rebuild, engine, saved, details)
        with self._step("restore") as details:
            await self._chat(engine, [_OTHER_QUESTION])
            started = time.monotonic()
            await engine.restore(self._connection, 0, rebuilt, [])
            details.append(f"the engine took the file in {time.monotonic() - started:.2f} s")
        with self._step("next turn") as details:
            await self._go_on(engine, first, details)
        if isinstance(engine, SessionEngine) and rebuilt is not saved:
            with self._step("next save") as details:
                _compare_rows(saved.path, (await self._save(engine, details)).path, details)

    async def _identify(self, details: list[str]) -> Engine:
        connection = self._connection
        try:
            props = await connection.call("/props")
        except EngineError as error:
            if error.is_unauthorized:
                raise StrataError("it refuses the key: set LLAMA_API_KEY or STRATA_API_KEY") from error
            props = await props_while_down(connection) if error.is_unavailable else {}
            if props is None:
                raise
        kind = kind_of(props) if isinstance(props, dict) else None
        if not kind:
            raise StrataError(await why_unknown(connection))
        if props.get("role") == "router":
            raise StrataError("it is a router: try one of its models on its own")
        if kind.must_be_loaded(props):
            await kind.load(connection)
            props = await connection.call("/props")
        details.append(f"{kind.name}, build {props.get('build_info') or 'unknown'}")
        actions = SlotActions(await kind.run_of(connection, props), kind.run_of, self._scratch)
        command = await asyncio.to_thread(command_of_listener, connection.url)
        # Nothing is stored, so it does not matter if the model's files cannot be read from here.
        engine = await kind.identify(connection, props, actions, Surroundings(command, has_identity_text=True))
        details += [engine.description.name, *engine.description.warnings]
        if isinstance(engine, SessionEngine):
            details.append(f"its template {'drops' if engine.drops_thinking else 'keeps'} earlier thinking")
            details.append(f"its own parking is {'on' if await engine.own_parking(connection) else 'off'}")
        return engine

    async def _chat(self, engine: Engine, messages: list[Json]) -> Reply:
        connection, reply = self._connection, Reply()
        body: Json = {"messages": messages, "max_tokens": _REPLY_TOKENS, "temperature": 0}
        if isinstance(engine, TokenEngine) and engine.must_prepare_every_request:
            (prompt,) = await engine.tokenize_chat(connection, body)
            reply.assume_all_but_one_reused(len(prompt))
            self._read_by_us = len(prompt) - await engine.prepare_rewind(connection, 0, prompt, [])
        pinned = engine.pin(Api.CHAT, body, 0, may_reuse=True, adapters=[])
        reply.note_headers(200, "application/json")
        reply.note_chunk(await connection.fetch("POST", "/v1/chat/completions", pinned))
        await engine.after_request(connection, has_begun=True, is_complete=True)
        return reply

    async def _save(self, engine: Engine, details: list[str]) -> ScratchFile:
        started = time.monotonic()
        file = await engine.save(self._connection, 0, 0)
        if not file:
            raise StrataError("the engine saved nothing of a prompt that it had just read")
        self._files.callback(file.remove)
        details.append(f"{format_size(file.path.stat().st_size)} in {time.monotonic() - started:.2f} s")
        return file

    def _rebuild(self, engine: Engine, saved: ScratchFile, details: list[str]) -> ScratchFile:
        """Returns the file to restore, which is the saved one if that has to be kept whole."""
        rebuilt = engine.actions.new_file(saved.path.stat().st_size)
        self._files.callback(rebuilt.remove)
        try:
            if isinstance(engine, SessionEngine):
                data = mapping.mapped(saved.path)
                outline = session_file.outline_of(data)
                session_file.check_rebuilding(outline, data, rebuilt.path)
                layout = outline.layout
            elif rows := engine.description.rows:
                file = rows.codec.read(saved.path)
                snapshot = rows.codec.snapshot(file, len(file.tokens))
                require(snapshot, "it has no rows")
                assert snapshot
                rows.codec.rebuild(rebuilt.path, snapshot.tokens, False, snapshot.copy_into)
                layout = rows.codec.layout
            else:
                details.append("whole files are kept")
                return saved
        except UnknownLayout as error:
            details.append(WHOLE_FILES.format(error))
            return saved
        token_bytes = sum(part.row_bytes // part.every for part in layout.per_token.values())
        state_bytes = sum(part.row_bytes for part in layout.per_state.values())
        details.append(f"kept as rows, of {token_bytes:,} bytes a token and {state_bytes:,} bytes a state")
        return rebuilt

    async def _go_on(self, engine: Engine, first: Reply, details: list[str]) -> None:
        said = {"role": "assistant", "content": answer_of(Api.CHAT, first.content or b"", is_stream=False)}
        reply = await self._chat(engine, [_QUESTION, said, _OTHER_QUESTION])
        reused = max(0, reply.reused_tokens - self._read_by_us)
        details.append(f"{reused:,} of {reply.prompt_tokens or 0:,} tokens were reused")
        if reused > (first.prompt_tokens or 0) // 2:
            return
        if not isinstance(engine, TokenEngine) or engine.memory is Memory.ROWS:
            raise StrataError("that should have been most of them")
        details.append("this model needs a state from before the reply, which `serve` stores and this trial does not")


def _compare_rows(earlier: Path, later: Path, details: list[str]) -> None:
    """A turn writes only what is new if the engine leaves the rows of the tokens that two files share as they were."""
    files = [mapping.mapped(path) for path in (earlier, later)]
    old, new = (session_file.outline_of(data) for data in files)
    require(old.layout == new.layout, "its layout differs from that of the first file")
    shared = len(os.path.commonprefix([old.tokens.tolist(), new.tokens.tolist()])) - 1
    old_rows, new_rows = old.rows_of(files[0]), new.rows_of(files[1])
    for name, part in old.layout.per_token.items():
        rows = shared // part.every
        require(np.array_equal(old_rows[name][:rows], new_rows[name][:rows]), f"the old rows of {name!r} have changed")
    details.append(f"the rows of its first {shared:,} tokens are unchanged")


async def try_engine(url: str, slot_directory: Path) -> list[Finding]:
    """It overwrites what the engine's slots hold."""
    key = key_from_environment()
    with ExitStack() as files:
        scratch = Scratch(slot_directory, slot_directory, lambda: 0)
        files.callback(scratch.close)
        async with new_session() as session:
            trial = _Trial(Connection(session, url, {"Authorization": f"Bearer {key}"} if key else {}), scratch, files)
            with suppress(_Failed):
                await trial.run()
    return trial.findings
