"""How a slot gets into the cache. This file does it as a whole file, and row_parking.py and sessions.py as rows.

It takes two steps. The save needs the slot, and stops the engine. The park then reads the saved file in the background.
"""

from __future__ import annotations

import abc
import asyncio
import enum
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ...engines.servers.engine import Engine
from ...engines.servers.scratch import ScratchFile
from ..clients import chats
from ..stores.files import FileStore
from .slot import Content, Slot
from .turn import Turn

Park = Callable[[], Awaitable[None]]


class Occasion(enum.Enum):
    IDLE = "nobody is waiting, and the save is cut short if somebody comes"
    STAYING = "the conversation will go on in this slot"
    LEAVING = "the slot is about to be overwritten, or the engine to end"
    LEAVING_IDLY = "the slot is about to be overwritten by reading ahead, which a request would cancel"
    STOP = "the slot holds just the tokens up to a stop"
    KEPT_STOP = "the same, for a stop whose state is exempt from thinning"


@dataclass(frozen=True)
class Saving:
    """One save. Whoever asks for it removes its `files` after the park."""

    slot: Slot
    occasion: Occasion
    is_anyone_waiting: Callable[[], bool]
    files: list[ScratchFile]


class Parker(abc.ABC):
    @abc.abstractmethod
    async def save(self, saving: Saving) -> Park | None:
        """The caller has the slot to itself, and it is one that needs saving. Returns the second step, if any."""

    async def must_save_before(self, content: Content, turn: Turn) -> bool:
        """Whether the conversation's next turn destroys something that only a save before it would keep."""
        return False

    async def may_leave_unsaved(self, content: Content, turn: Turn) -> bool:
        """Whether another conversation's turn may take the slot without a save."""
        return False


class FileParker(Parker):
    def __init__(self, engine: Engine, store: FileStore) -> None:
        self._engine, self._store = engine, store

    async def save(self, saving: Saving) -> Park | None:
        slot, description = saving.slot, self._engine.description
        turn = slot.turns[0]
        # A whole file does not show whose it is. It is safe to store only if all the suspects are one conversation.
        if not slot.content and (len(slot.turns) < 2 or not slot.turns[-1].continues(turn)):
            slot.forget()
            return None
        if not slot.content:
            turn = await self._turn_in_doubt(turn, slot.turns[-1])
        content, conversation = slot.content or Content(turn, 0), turn.conversation
        has_images = bool(conversation.chat and chats.media_of(conversation.chat))
        is_too_short = not conversation.digests or 0 < content.length < self._store.min_tokens
        if is_too_short or (has_images and not description.caches_images):
            slot.mark_saved(content)
            return None
        file = await self._engine.save(turn.connection, slot.number, content.length * description.token_bytes)
        if not file:
            slot.mark_empty()
            return None
        saving.files.append(file)
        slot.mark_saved(content)
        return partial(asyncio.to_thread, self._park, content, file.path)

    async def _turn_in_doubt(self, first: Turn, last: Turn) -> Turn:
        """The turn under whose messages to store a slot in which the last has ended in an error or a cancel."""
        return first

    def _park(self, content: Content, path: Path) -> None:
        turn = content.turn
        self._store.store(turn.conversation, turn.salt, path, content.length, turn.label)
