"""A collector for prometheus_client. Needs the `prometheus` extra."""

from __future__ import annotations

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from .cache import TieredCache
from .errors import UsageError
from .results import Stats

__all__ = ["CacheCollector"]


class CacheCollector(Collector):
    """Register it with `REGISTRY.register(CacheCollector(cache))`. A closed cache reports nothing."""

    def __init__(self, cache: TieredCache) -> None:
        self._cache = cache

    def collect(self) -> Iterator[Metric]:
        try:
            stats = self._cache.stats()
        except UsageError:
            return
        yield from _by_tier(stats)
        yield from _totals(stats)


def _by_tier(stats: Stats) -> list[Metric]:
    capacity = GaugeMetricFamily("strata_tier_capacity_bytes", "Size of a tier", labels=["tier"])
    used = GaugeMetricFamily("strata_tier_used_bytes", "Bytes in use in a tier", labels=["tier"])
    hits = CounterMetricFamily("strata_tier_hit_blocks", "Blocks served by a tier", labels=["tier"])
    evictions = CounterMetricFamily("strata_tier_evicted_blocks", "Blocks evicted from a tier", labels=["tier"])
    served = CounterMetricFamily("strata_tier_read_bytes", "Bytes served by a tier", labels=["tier"])
    refusals = CounterMetricFamily("strata_tier_refusals", "Refusals by a tier", labels=["tier", "reason"])
    for name, tier, served_bytes in (
        ("vram", stats.vram, stats.usage.vram_bytes),
        ("ram", stats.ram, stats.usage.ram_bytes),
        ("disk", stats.disk, stats.usage.disk_bytes),
        ("remote", stats.remote, stats.usage.remote_bytes),
    ):
        capacity.add_metric([name], tier.capacity_bytes)
        used.add_metric([name], tier.used_bytes)
        hits.add_metric([name], tier.hits)
        evictions.add_metric([name], tier.evictions)
        served.add_metric([name], served_bytes)
        for reason, count in tier.refusals.items():
            refusals.add_metric([name, reason], count)
    return [capacity, used, hits, evictions, served, refusals]


def _totals(stats: Stats) -> list[Metric]:
    usage = stats.usage
    return [
        GaugeMetricFamily("strata_unsaved_bytes", "Parked bytes that are not on disk yet", stats.unsaved_bytes),
        CounterMetricFamily("strata_disk_written_bytes", "Payload written to disk", stats.disk_written_bytes),
        GaugeMetricFamily("strata_unsent_parks", "Parks that are not in the bucket yet", stats.unsent_parks),
        CounterMetricFamily("strata_remote_written_bytes", "Bytes uploaded", stats.remote_written_bytes),
        CounterMetricFamily("strata_remote_requests", "Requests to the bucket", stats.remote_requests),
        CounterMetricFamily("strata_restored_tokens", "Tokens that were not read again", usage.tokens_restored),
        CounterMetricFamily("strata_pcie_bytes", "Bytes moved between RAM and VRAM", usage.pcie_bytes),
        CounterMetricFamily("strata_restore_seconds", "Time in restore and open", usage.restore_s),
        CounterMetricFamily("strata_commit_seconds", "Time in park", usage.commit_s),
    ]
