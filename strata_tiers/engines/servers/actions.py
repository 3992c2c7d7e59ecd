"""`POST /slots/N?action=...`, which every kind of engine has, with the checks that every kind needs."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from http import HTTPStatus

from ...errors import StrataError
from .connection import Connection, EngineError, Json
from .scratch import Scratch, ScratchFile

# A run is the time for which one process of an engine serves one model. This names the run from the engine's /props.
RunOf = Callable[[Connection, Json], Awaitable[str]]


class EngineChanged(StrataError):
    def __init__(self) -> None:
        super().__init__("the engine has restarted, slept or changed its model")


class SlotActions:
    """Slot actions that are bound to one run of the engine.

    A later run would accept a file of another model, and then give wrong answers.
    """

    companions: Sequence[str] = ()  # The suffixes of the further files that the engine keeps beside a slot's.

    def __init__(self, run: str, run_of: RunOf, scratch: Scratch) -> None:
        self.run = run
        self._run_of = run_of
        self.scratch = scratch
        self.has_ended = False  # Whether the engine is known to be in another run by now.
        self.saves = 0
        self.restores = 0

    async def check_run(self, connection: Connection) -> None:
        """Raises EngineChanged unless the engine is still in this run."""
        props = await connection.call("/props")
        if props.get("is_sleeping") or await self._run_of(connection, props) != self.run:
            self.has_ended = True
        self.refuse_if_ended()

    def refuse_if_ended(self) -> None:
        """A turn can outlive its run, say while it reads the disk. By then the slots belong to the next run."""
        if self.has_ended:
            raise EngineChanged

    def new_file(self, expected_bytes: int, *, spill: bool = False) -> ScratchFile:
        return self.scratch.new(expected_bytes, spill=spill, companions=self.companions)

    async def _act(self, connection: Connection, action: str, slot: int, file: ScratchFile | None = None) -> Json:
        return await act(connection, action, slot, file)

    def _counted_bytes(self, file: ScratchFile) -> int:
        """What the engine should report as written."""
        return file.path.stat().st_size

    async def erase(self, connection: Connection, slot: int) -> None:
        self.refuse_if_ended()
        await self._act(connection, "erase", slot)

    async def restore(self, connection: Connection, slot: int, file: ScratchFile) -> int:
        """Returns the number of tokens in the file."""
        await self.check_run(connection)
        self.restores += 1
        result = await self._act(connection, "restore", slot, file)
        try:
            await self.check_run(connection)
        except EngineChanged:  # The file may have reached the next run, which must not answer from it.
            with suppress(EngineError):
                await self._act(connection, "erase", slot)
            raise
        return int(result["n_restored"])

    async def save(self, connection: Connection, slot: int, expected_bytes: int) -> ScratchFile | None:
        """Returns None if the slot is empty. The caller removes the file."""
        await self.check_run(connection)
        file = self.new_file(expected_bytes)
        try:
            return await self._save_to(file, connection, slot)
        except EngineError as error:
            # For want of room, an engine either answers 500, or answers 200 and leaves part of a file.
            if error.status not in (HTTPStatus.OK, HTTPStatus.INTERNAL_SERVER_ERROR) or not file.could_spill:
                raise
        # The file may have been larger than expected, and than the room in RAM.
        return await self._save_to(self.new_file(expected_bytes, spill=True), connection, slot)

    async def _save_to(self, file: ScratchFile, connection: Connection, slot: int) -> ScratchFile | None:
        is_kept = False
        self.saves += 1
        try:
            result = await self._act(connection, "save", slot, file)
            if not result.get("n_saved"):
                return None
            if not file.path.exists():
                raise EngineError(f"its file is not in {self.scratch.directory}: give its own folder as --slot-dir")
            # On a full disk, some builds report success for part of a file, or for its companions alone.
            is_whole = file.path.stat().st_size > 0 and result.get("n_written") == self._counted_bytes(file)
            if not is_whole:
                message = f"the engine wrote only part of its file: is {file.path.parent} full?"
                raise EngineError(message, HTTPStatus.OK)
            with suppress(PermissionError):  # The engine runs as another user.
                file.path.chmod(0o600)
            await self.check_run(connection)
            is_kept = True
            return file
        finally:
            if not is_kept:
                file.remove()


async def act(connection: Connection, action: str, slot: int, file: ScratchFile | None = None) -> Json:
    return await connection.call(f"/slots/{slot}", {"filename": file.name if file else "none"}, action=action)


async def refusal_of_unknown_action(connection: Connection) -> EngineError | None:
    """A harmless way to see whether slot actions are on, and whether they are open to this key."""
    try:
        await act(connection, "probe", 0)
    except EngineError as error:
        return error
    return None
