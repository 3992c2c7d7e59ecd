"""What happens between requests: slots are saved as they fall due, and the next turn is read ahead."""

from __future__ import annotations

import asyncio
import math
import time
from contextlib import suppress

from ...engines.servers.connection import EngineError
from ...engines.servers.engine import Engine
from ..tasks import Background, reported
from .parking import Occasion
from .reading_ahead import ReadAhead
from .saver import QUIET_S, Saver
from .scheduler import Scheduler

_KEEP_AWAKE_S = 0.4  # An engine can be told to sleep after one second.


class Idler:
    def __init__(self, engine: Engine, scheduler: Scheduler, saver: Saver, read_ahead: ReadAhead | None) -> None:
        self._engine, self._scheduler, self._saver, self._read_ahead = engine, scheduler, saver, read_ahead
        self._work: Background[None] = Background()
        self._idle_since = 0.0

    def begin(self) -> None:
        """Call it at the end of each request. The work ends by itself when another request comes."""
        self._idle_since = time.monotonic()
        self._work.start("cannot save", self._while_idle(self._idle_since), None)

    def stop(self) -> None:
        """Start no more work, until the next request has ended."""
        self._idle_since = 0.0

    def _is_still_idle(self, since: float) -> bool:
        return self._idle_since == since and not self._scheduler.has_requests and not self._engine.actions.has_ended

    async def _while_idle(self, since: float) -> None:
        await self._saver.save_overdue_slots()  # Even if other slots are busy, as they may be all day.
        while self._is_still_idle(since) and self._scheduler.taken:  # Work from before the last request is ending.
            await self._scheduler.change()
        if self._read_ahead and self._read_ahead.has_work:
            await self._prepare_next_turns(self._read_ahead, since)
        await self._save_those_due_by(math.inf, since)

    async def _prepare_next_turns(self, read_ahead: ReadAhead, since: float) -> None:
        async def read_until(deadline: float) -> None:
            with reported("cannot read ahead"):
                await read_ahead.run(lambda: self._is_still_idle(since) and time.monotonic() < deadline)

        timing = self._saver.timing
        start = since + timing.wait_to_read_ahead_s
        await self._save_those_due_by(start, since)
        await asyncio.sleep(start - time.monotonic())
        # Saves wait for the reading, but not past the time by which every slot must be saved. There it pauses once.
        last_save = since + timing.longest_wait_s
        await read_until(last_save - read_ahead.batch_s)
        if read_ahead.has_work:
            await self._save_those_due_by(last_save, since)
            await read_until(math.inf)

    async def _save_those_due_by(self, deadline: float, since: float) -> None:
        """Each slot is saved when it falls due. Both times are those of `time.monotonic`."""
        due = {slot: since + self._saver.timing.wait_s(slot.content) for slot in self._saver.slots_to_save()}
        for slot in sorted(due, key=due.__getitem__):
            if due[slot] <= deadline:
                await self._stay_awake_until(due[slot], since)
                if self._is_still_idle(since):
                    await self._saver.save_free(slot, Occasion.IDLE)

    async def _stay_awake_until(self, deadline: float, since: float) -> None:
        """Sleep would empty the slots, and the flag for it may be one that we cannot see. Any call puts it off."""
        pause_s = _KEEP_AWAKE_S
        while (left_s := deadline - time.monotonic()) > 0:
            await asyncio.sleep(min(left_s, pause_s))
            if not self._is_still_idle(since) or not (slots := self._saver.slots_to_save()):
                return
            with suppress(EngineError):
                activity = await self._engine.activity(slots[0].turns[-1].connection) or ()
                pause_s = QUIET_S if any(each.is_busy for each in activity) else _KEEP_AWAKE_S
