"""The JSON under /strata/api/, as one viewer may see it. docs/status-page.md describes the fields."""

from __future__ import annotations

import asyncio
import os
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from ...backend import Backend
from ...config import Config
from ...config.sizes import format_size
from ...engines.servers.connection import Json
from ...results import Stats
from ...upkeep.overview import OverviewRow
from ..clients.keys import client_name
from ..models import Models
from ..slots.stages import Stage
from ..slots.turn import Turn
from .access import Viewer
from .explaining import about_other_identity
from .journal import Journal, RequestRecord, api_name, title_of
from .stored import SORT_KEYS, StoredConversations, matching, under_salts

_READING_OR_ANSWERING = "reading the prompt or writing the answer"


@dataclass(frozen=True)
class Search:
    text: str
    sort: str
    offset: int
    limit: int


class Reports:
    def __init__(self, models: Models, journal: Journal, backend: Backend, config: Config) -> None:
        self._models = models
        self._journal = journal
        self._backend = backend
        self._config = config
        self._directory = Path(config.directory or "").absolute()
        self.stored = StoredConversations(self._directory)

    async def status(self, viewer: Viewer) -> Json:
        client = "" if viewer.sees_all else client_name(viewer.owner)
        savings = await asyncio.to_thread(self._backend.savings, client)  # After a start, it waits for the catalog.
        stats = await asyncio.to_thread(self._backend.stats)
        return {
            "now": time.time(),
            "directory": str(self._directory),
            "sees_all_keys": viewer.sees_all,
            "models": [
                {"name": each.description.name, "slots": each.description.slots, "keeps_rows": each.keeps_rows}
                for each in self._models.all
            ],
            "warnings": self._warnings(),
            "totals": asdict(savings.totals),
            "days": [{"day": day, **asdict(totals)} for day, totals in savings.by_day.items()],
            "tiers": [
                {"name": name, "used_bytes": tier.used_bytes, "capacity_bytes": tier.capacity_bytes}
                for name, tier in (("RAM", stats.ram), ("Disk", stats.disk))
            ],
            "remote": self._about_bucket(stats),
            **self.requests(viewer),
        }

    def _warnings(self) -> list[str]:
        warnings = []
        if self._config.disk != 0 and not os.access(self._directory, os.W_OK | os.X_OK):
            warnings.append(f"{self._directory} cannot be written to, so new conversations are lost at the next stop.")
        warnings += self._backend.recent_refusals()
        if self._config.remote and not self._backend.is_remote_reachable:
            warnings.append("The bucket does not answer. It is tried again in the background.")
        warnings += [f"Not cached: {refusal}" for refusal in self._models.refusals]
        for model in self._models.all:
            name = model.description.name
            warnings += [f"{name}: {warning}" for warning in model.description.warnings]
            for other in model.other_identities:
                if self.stored.rows is None or other.id in self.stored.identities:  # Otherwise it has been pruned.
                    warnings.append(about_other_identity(name, other, self._directory))
        return list(dict.fromkeys(warnings))

    def _about_bucket(self, stats: Stats) -> str:
        if not self._config.remote:
            return ""
        return (
            f"Shared through {self._config.remote}: {format_size(stats.usage.remote_bytes)} fetched, "
            f"{format_size(stats.remote_written_bytes)} uploaded, {stats.unsent_parks:,} waiting."
        )

    def requests(self, viewer: Viewer) -> Json:
        """The newest first."""
        running = [(number, turn) for turn, number in self._journal.running.items() if viewer.may_see(turn.owner)]
        return {
            "running": [self._running(number, turn) for number, turn in reversed(running)],
            "requests": [self._ended(each) for each in reversed(self._journal.recent) if viewer.may_see(each.owner)],
        }

    def _running(self, number: int, turn: Turn) -> Json:
        reply, timeline = turn.client.reply, turn.outcome.timeline
        stage: str = timeline.stage.value
        if reply.deltas:
            stage = Stage.ANSWERING.value
        elif reply.is_sent and turn.request.field("stream") is not True:  # Nothing shows when the engine moves on.
            stage = _READING_OR_ANSWERING
        return {
            "number": number,
            "at": timeline.started_at,
            "api": api_name(turn),
            "title": title_of(turn) if self._config.titles else "",
            "stage": stage,
            "prompt_tokens": len(turn.prompt.tokens) if turn.prompt else None,
        }

    def _ended(self, record: RequestRecord) -> Json:
        return {
            "number": record.number,
            "at": record.at,
            "api": record.api,
            "title": record.title if self._config.titles else "",
            "prompt_tokens": record.prompt,
            "reused_tokens": record.reused,
            "source": record.source,
            "seconds": sum(record.seconds.values()),
            "stages": [{"stage": stage.value, "seconds": seconds} for stage, seconds in record.seconds.items()],
            "notes": record.notes,
            **asdict(record.explanation),
        }

    async def rows_of(self, viewer: Viewer) -> list[OverviewRow]:
        await self.stored.refresh()
        rows = self.stored.rows or []
        return list(rows) if viewer.sees_all else under_salts(rows, self._journal.salts_of(viewer.owner))

    async def conversations(self, viewer: Viewer, search: Search) -> Json:
        rows = await self.rows_of(viewer)
        found = sorted(matching(rows, search.text), key=SORT_KEYS[search.sort])
        shown = found[search.offset : search.offset + search.limit]
        return {
            "stored": len(rows),
            "total": len(found),
            "offset": search.offset,
            "conversations": [_public_fields(row) for row in shown],
            "fault": self.stored.fault,
        }


def _public_fields(row: OverviewRow) -> Json:
    """Someone who had a root's key could test guesses at the API key from which it is derived."""
    return {name: value for name, value in vars(row).items() if name not in ("space", "root")}
