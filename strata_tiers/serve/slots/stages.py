"""What a request is waiting for, and how long it has spent on each thing. The status page shows both."""

from __future__ import annotations

import enum
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager


class Stage(enum.Enum):
    LOADING = "waiting for the model"
    QUEUED = "waiting for a free slot"
    SAVING = "saving what the slot held"
    RESTORING = "restoring from the cache"
    READING = "reading the prompt"
    ANSWERING = "writing the answer"


class Timeline:
    def __init__(self) -> None:
        self.stage = Stage.LOADING
        self.started_at = time.time()
        self._stage_since = time.monotonic()
        self._seconds = defaultdict[Stage, float](float)
        self._has_stopped = False

    def enter(self, stage: Stage) -> None:
        if self._has_stopped:
            return
        now = time.monotonic()
        self._seconds[self.stage] += now - self._stage_since
        self.stage = stage
        self._stage_since = now

    def stop(self) -> None:
        """The client has its answer. What is done for the request after that keeps nobody waiting."""
        self.enter(self.stage)
        self._has_stopped = True

    @contextmanager
    def during(self, stage: Stage) -> Iterator[None]:
        before = self.stage
        self.enter(stage)
        try:
            yield
        finally:
            self.enter(before)

    def seconds(self) -> dict[Stage, float]:
        """So far, in the order of the stages."""
        self.enter(self.stage)
        return {stage: self._seconds[stage] for stage in Stage if stage in self._seconds}
