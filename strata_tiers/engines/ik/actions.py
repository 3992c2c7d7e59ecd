"""ik_llama.cpp's slot actions. Their answers can get lost, and /props does not show that the engine has restarted.

The engine's thread that takes a request queues the action, and only then begins to listen for its result. On a busy
machine, the main thread can take over its core in between, and finish an action of a millisecond or so. The request is
then never answered, and its thread waits for good. This can happen many times in a row, so we do not simply ask again.
We first look at what the action has done.
"""

from __future__ import annotations

import asyncio
import filecmp
import logging

from ..servers.actions import SlotActions, act
from ..servers.connection import Connection, EngineError, Json
from ..servers.engine import Activity
from ..servers.scratch import ScratchFile, with_suffix
from . import slot_file
from .slot_file import CHECKPOINTS_SUFFIX, TOKENS_SUFFIX

log = logging.getLogger("strata_tiers")

_PATIENCE_S = 0.5
_ATTEMPTS = 3
_LOST_A_THREAD = (
    "ik_llama.cpp did not answer a slot action, and has lost one of its threads by that. "
    "With none left it stops answering: give it --threads-http 64, or more"
)


async def activity_of(connection: Connection) -> Activity:
    """What the one slot is doing. The question waits in the engine's queue behind any slot action."""
    slot = (await connection.call("/slots"))[0]
    return Activity(slot["id_task"], is_busy=slot["state"] != 0)


class IkActions(SlotActions):
    companions = (TOKENS_SUFFIX, CHECKPOINTS_SUFFIX)
    _latest_task = -1
    _has_warned = False

    async def check_run(self, connection: Connection) -> None:
        """The engine numbers its tasks from 0. So if the slot's latest has a lower number than before, it restarted."""
        task = (await activity_of(connection)).task
        assert task is not None
        self.has_ended |= task < self._latest_task
        self._latest_task = max(task, self._latest_task)
        await super().check_run(connection)

    def _counted_bytes(self, file: ScratchFile) -> int:
        checkpoints = with_suffix(file.path, CHECKPOINTS_SUFFIX)
        return file.path.stat().st_size + (checkpoints.stat().st_size if checkpoints.exists() else 0)

    async def _act(self, connection: Connection, action: str, slot: int, file: ScratchFile | None = None) -> Json:
        """An action is sent again only if its answer is lost, and nothing shows that it has succeeded."""
        for _ in range(_ATTEMPTS):
            answer = await _answer_unless_lost(connection, action, slot, file)
            if answer is None:
                if not self._has_warned:
                    log.warning(_LOST_A_THREAD)
                    self._has_warned = True
                answer = await self._answer_from_effect(connection, action, slot, file)
            if answer is not None:
                return answer
        raise EngineError(f"the engine has lost the answer to {_ATTEMPTS} tries to {action} its slot")

    async def _answer_from_effect(
        self, connection: Connection, action: str, slot: int, file: ScratchFile | None
    ) -> Json | None:
        """What the engine would have answered, or None if we cannot see that the action has succeeded."""
        if action == "erase":  # It cannot fail.
            return {}
        assert file
        if action == "save":
            if not await asyncio.to_thread(_is_complete, file):
                return None
            return {"n_saved": _listed_tokens(file), "n_written": self._counted_bytes(file)}
        return {"n_restored": _listed_tokens(file)} if await self._slot_holds(connection, slot, file) else None

    async def _slot_holds(self, connection: Connection, slot: int, file: ScratchFile) -> bool:
        """Saves the slot, and compares. That costs little, since only a small file's answer gets lost."""
        saved = self.new_file(self._counted_bytes(file))
        try:
            await self._act(connection, "save", slot, saved)
            return await asyncio.to_thread(_has_all_of, saved, file)
        finally:
            saved.remove()


async def _answer_unless_lost(connection: Connection, action: str, slot: int, file: ScratchFile | None) -> Json | None:
    """Sends the action, and returns its answer or None.

    A large file takes long, so no timeout can tell that an answer is lost. But /slots is answered only after the
    actions that were queued before it. If it shows an idle slot, and the answer still does not follow, that is lost.
    """
    answer = asyncio.create_task(act(connection, action, slot, file))
    has_been_idle = False
    try:
        while True:
            await asyncio.wait([answer], timeout=_PATIENCE_S)
            if answer.done():
                return answer.result()
            if has_been_idle:
                return None
            has_been_idle = not (await activity_of(connection)).is_busy
    finally:
        answer.cancel()


def _is_complete(file: ScratchFile) -> bool:
    """The engine writes the main file last. For a layout that we cannot parse, we cannot tell, and say no."""
    try:
        slot_file.read(file.path)
    except (FileNotFoundError, ValueError):  # An empty file and an UnknownLayout both give a ValueError.
        return False
    return True


def _listed_tokens(file: ScratchFile) -> int:
    return len(slot_file.listed_in(file.path).tokens)


def _has_all_of(saved: ScratchFile, restored: ScratchFile) -> bool:
    """Whether the slot that was just saved has the restored file's bytes, and its checkpoints if it had any."""
    suffixes = ["", CHECKPOINTS_SUFFIX] if with_suffix(restored.path, CHECKPOINTS_SUFFIX).exists() else [""]
    for suffix in suffixes:
        expected = with_suffix(restored.path, suffix)
        found = with_suffix(saved.path, suffix)
        if not (found.exists() and filecmp.cmp(expected, found, shallow=False)):
            return False
    return True
