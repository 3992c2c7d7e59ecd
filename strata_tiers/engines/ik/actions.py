"""ik_llama.cpp's slot actions, whose answers can get lost, and whose runs look alike in /props."""

from __future__ import annotations

import asyncio

from ..servers.actions import SlotActions, act
from ..servers.connection import Connection, EngineError, Json
from ..servers.engine import Activity
from ..servers.scratch import ScratchFile, with_suffix
from .slot_file import CHECKPOINTS_SUFFIX, TOKENS_SUFFIX

_PATIENCE_S = 0.5
_ATTEMPTS = 10


async def activity_of(connection: Connection) -> Activity:
    """What the one slot is doing. The question waits in the engine's queue behind any slot action."""
    slot = (await connection.call("/slots"))[0]
    return Activity(slot["id_task"], is_busy=slot["state"] != 0)


class IkActions(SlotActions):
    companions = (TOKENS_SUFFIX, CHECKPOINTS_SUFFIX)
    _latest_task = -1

    async def check_run(self, connection: Connection) -> None:
        """Only the number of the slot's latest request shows a restart, since it begins again."""
        task = (await activity_of(connection)).task
        assert task is not None
        self.has_ended |= task < self._latest_task
        self._latest_task = max(task, self._latest_task)
        await super().check_run(connection)

    def _counted_bytes(self, file: ScratchFile) -> int:
        checkpoints = with_suffix(file.path, CHECKPOINTS_SUFFIX)
        return file.path.stat().st_size + (checkpoints.stat().st_size if checkpoints.exists() else 0)

    async def _act(self, connection: Connection, action: str, slot: int, filename: str = "none") -> Json:
        """The engine starts an action before it listens for the result. So it never answers one that is very quick."""
        for _ in range(_ATTEMPTS):
            answer = asyncio.create_task(act(connection, action, slot, filename))
            try:
                if await _arrives(answer, connection):
                    return answer.result()
            finally:
                answer.cancel()
        raise EngineError(f"the engine has lost the answer to {_ATTEMPTS} tries to {action} its slot")


async def _arrives(answer: asyncio.Task[Json], connection: Connection) -> bool:
    """False if the answer is still missing a while after the engine has been seen idle."""
    has_been_idle = False
    while True:
        await asyncio.wait([answer], timeout=_PATIENCE_S)
        if answer.done() or has_been_idle:
            return answer.done()
        has_been_idle = not (await activity_of(connection)).is_busy
