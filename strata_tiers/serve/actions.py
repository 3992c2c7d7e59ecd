"""Saving, restoring and erasing the slots of one run of the engine."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from ..errors import StrataError
from .control import Control, EngineError
from .scheduler import Content, Slot
from .scratch import Scratch, ScratchFile


class EngineChanged(StrataError):
    def __init__(self) -> None:
        super().__init__("the engine has restarted, slept or changed its model")


class Actions:
    def __init__(self, instance: str, scratch: Scratch, *, can_erase: bool) -> None:
        self.instance, self.scratch, self._can_erase = instance, scratch, can_erase
        self.is_retired = False

    async def check(self, control: Control) -> None:
        """The engine accepts another model's file, and then gives wrong answers."""
        props = await control.call("/props")
        self.is_retired |= bool(props.get("is_sleeping")) or await control.instance(props) != self.instance
        if self.is_retired:
            raise EngineChanged

    async def erase(self, control: Control, slot: Slot) -> None:
        slot.content = Content()
        if self._can_erase:
            await control.act("erase", slot.id)
        slot.content = None

    async def save(self, control: Control, slot: Slot, expected_bytes: int) -> ScratchFile | None:
        """None if the slot is empty. The caller removes the file."""
        await self.check(control)
        file, is_kept = self.scratch.new(expected_bytes), False
        try:
            result = await control.act("save", slot.id, file.name)
            if not result.get("n_saved"):
                return None
            if not file.path.exists():
                raise EngineError(f"its file is not in {self.scratch.directory}: give its own folder as --slot-dir")
            # On a full disk, some builds report success for part of a file.
            if not 0 < result.get("n_written", 0) == file.path.stat().st_size:
                raise EngineError(f"the engine wrote only part of its file: is {file.path.parent} full?")
            with suppress(PermissionError):  # The engine is another user.
                file.path.chmod(0o600)
            await self.check(control)
            is_kept = True
            return file
        finally:
            if not is_kept:
                file.remove()

    @asynccontextmanager
    async def restoring(self, control: Control, slot: Slot) -> AsyncIterator[None]:
        """A restore that fails, or that reaches another run of the engine, leaves nothing in the slot."""
        slot.content = Content()
        try:
            yield
            await self.check(control)
        except (EngineError, EngineChanged):
            await self.erase(control, slot)
            raise
