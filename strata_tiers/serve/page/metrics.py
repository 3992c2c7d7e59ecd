"""The Prometheus metrics of `serve` itself. They count from this start, and over all keys."""

from __future__ import annotations

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ..models import Models
from .journal import Journal


class ServeCollector(Collector):
    def __init__(self, models: Models, journal: Journal) -> None:
        self._models = models
        self._journal = journal

    def collect(self) -> Iterator[Metric]:
        journal, unsaved = self._journal, sum(model.saver.unsaved for model in self._models.all)
        requests = CounterMetricFamily(
            "strata_requests", "Requests, by where their prompt came from", labels=["source"]
        )
        for source in ("slot", "ram", "disk", "remote", "miss", "uncached"):
            requests.add_metric([source], journal.requests[source])
        yield requests
        yield CounterMetricFamily(
            "strata_prompt_reused_tokens", "Prompt tokens that were reused", journal.reused_tokens
        )
        yield CounterMetricFamily("strata_prompt_read_tokens", "Prompt tokens that were read", journal.read_tokens)
        yield CounterMetricFamily("strata_saved_seconds", "Estimated time that restores saved", journal.saved_s)
        yield CounterMetricFamily(
            "strata_wasted_restores", "Restores that were not all reused", journal.wasted_restores
        )
        actions = [model.engine.actions for model in self._models.all]
        yield CounterMetricFamily(
            "strata_slot_saves", "Files that the engine wrote", sum(each.saves for each in actions)
        )
        yield CounterMetricFamily(
            "strata_slot_restores", "Files that the engine read", sum(each.restores for each in actions)
        )
        read_ahead = [model.read_ahead for model in self._models.all if model.read_ahead]
        yield CounterMetricFamily(
            "strata_read_ahead_tokens", "Tokens that were read ahead", sum(each.read_tokens for each in read_ahead)
        )
        is_pending = any(each.has_work for each in read_ahead)
        yield GaugeMetricFamily("strata_reading_ahead", "1 until the slots are ready for their next turns", is_pending)
        parks = sum(len(model.saver.pending.subjects) for model in self._models.all)
        yield GaugeMetricFamily("strata_parks_under_way", "Saves that have begun and are not in the cache yet", parks)
        yield GaugeMetricFamily("strata_unsaved_slots", "Slots that are in use, or not parked yet", unsaved)
