"""vLLM's side of the tier. Every method runs on its scheduler, so each only queues work or collects results."""

from __future__ import annotations

import logging
import time
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from vllm.v1.kv_offload.base import LookupResult, Medium, RequestOffloadingContext
from vllm.v1.kv_offload.tiering import base

from ...backend import Backend
from ...errors import StorageError
from ...results import Stats
from ...values import Buffers, Chain, Presence
from ...values.chunks import require_whole_pages
from . import startup
from .bucket_lookup import GROUP_BYTES, BucketLookup

log = logging.getLogger("strata_tiers")

_VLLMS_OWN_SETTINGS = ("backpressure_detector", "access_mode")
_LOADERS, _ASKERS = 4, 8
_MOST_PADDING = 0.25


def _positions(request: Any) -> dict[bytes, int]:
    """The token at which each of a request's keys ends. The public getter knows only keys that a tier was shown."""
    return dict(getattr(request, "_offload_key_positions", {}))


def _chains(positions: Chain) -> list[Chain]:
    """One for each group of layers."""
    chains: dict[bytes, dict[bytes, int]] = {}
    for key in sorted(positions, key=positions.__getitem__):
        chains.setdefault(key[-GROUP_BYTES:], {})[key] = positions[key]
    return list(chains.values())


def _warn_of_padding(chunk_bytes: int, block_bytes: int) -> None:
    if (used := chunk_bytes / (-(-chunk_bytes // block_bytes) * block_bytes)) < 1 - _MOST_PADDING:
        log.warning(
            "vLLM's chunks of %d bytes fill %.0f%% of this directory's blocks of %d: multiply blocks_per_chunk "
            "in kv_connector_extra_config by %d, or use a new directory",
            chunk_bytes, 100 * used, block_bytes, max(2, block_bytes // chunk_bytes),
        )  # fmt: skip


@dataclass
class _Request:
    refresh: Future[None]  # Whether another process has a chunk is known only once the catalog has been read again.
    waiting_since: float | None = None
    bucket: BucketLookup | None = None


class StrataTier(base.SecondaryTierManager):
    medium = Medium.STORAGE

    def __init__(self, offloading_spec: Any, primary_kv_view: memoryview, tier_type: str, **settings: Any) -> None:
        vllms = {name: settings.pop(name) for name in _VLLMS_OWN_SETTINGS if name in settings}
        super().__init__(offloading_spec, primary_kv_view, tier_type, **vllms)
        machine, chunk_bytes = settings.pop("_machine", None), self.block_size_bytes
        config, engine = startup.tier_config(settings, chunk_bytes), startup.engine_config()
        identity = startup.model_identity(engine, offloading_spec.config, chunk_bytes, config)
        startup.warn_of_unstable_keys(engine)
        self._memory = np.asarray(primary_kv_view)  # A row for each chunk.
        require_whole_pages(chunk_bytes)  # Before the directory is touched.
        self._backend = Backend(config, machine=machine)
        self._chunks = self._backend.chunks(identity, chunk_bytes)
        _warn_of_padding(chunk_bytes, self._backend.block_bytes)
        self._loader = ThreadPoolExecutor(_LOADERS, "strata-load")
        self._storer, self._clerk = ThreadPoolExecutor(1, "strata-store"), ThreadPoolExecutor(1, "strata-clerk")
        # The bucket has threads of its own, so that a slow network holds up no load from the disk.
        self._fetcher, self._asker = (
            ThreadPoolExecutor(_LOADERS, "strata-fetch"),
            ThreadPoolExecutor(_ASKERS, "strata-ask"),
        )
        self._asking: set[BucketLookup] = set()  # Those with new questions in this step.
        self._new_stores: list[Any] = []
        self._to_store: deque[tuple[list[Any], Chain]] = deque()  # One request's jobs, and all its keys.
        self._running: list[Future[list[Any]]] = []
        self._requests: dict[str, _Request] = {}
        self._config = config

    def on_new_request(self, req_context: Any) -> Any:
        self._requests[req_context.req_id] = _Request(self._clerk.submit(self._chunks.refresh))
        return getattr(base, "SecondaryTierRequestContext", RequestOffloadingContext)()

    def on_request_finished(self, req_context: Any) -> None:
        if request := self._requests.pop(req_context.req_id, None):
            request.refresh.cancel()
        positions = _positions(req_context)
        self._clerk.submit(lambda: self._chunks.touch(_chains(positions)))

    def lookup(self, key: bytes, req_context: Any) -> Any:
        request = self._requests.get(req_context.req_id)
        refreshing = request and not request.refresh.done()
        if (presence := self._chunks.presence(key)) is Presence.HIT:
            return LookupResult.HIT
        if not request:
            return LookupResult.MISS
        if presence is Presence.MISS:
            in_bucket = self._look_in_bucket(key, request, req_context)  # Also while refreshing, to see a whole scan.
            if not refreshing:
                return in_bucket
        # vLLM retries without end, so a disk that hangs would stall the request.
        request.waiting_since, timeout_s = request.waiting_since or time.monotonic(), self._config.io_timeout_s
        return LookupResult.RETRY if time.monotonic() < request.waiting_since + timeout_s else LookupResult.MISS

    def _look_in_bucket(self, key: bytes, request: _Request, req_context: Any) -> Any:
        if not self._chunks.can_ask_elsewhere:
            return LookupResult.MISS
        request.bucket = request.bucket or BucketLookup(self._chunks, self._config, _positions(req_context))
        if (is_there := request.bucket.answer(key)) is None:
            self._asking.add(request.bucket)
            return LookupResult.RETRY
        return LookupResult.HIT if is_there else LookupResult.MISS

    def _buffers(self, jobs: list[Any]) -> Buffers:
        return {key: self._memory[chunk] for job in jobs for key, chunk in zip(job.keys, job.chunk_ids, strict=True)}

    def submit_store(self, job_metadata: Any) -> None:
        self._new_stores.append(job_metadata)

    def on_schedule_end(self, context: Any) -> None:
        self._start_stores()
        while self._asking:
            self._asking.pop().start(self._asker)

    def _start_stores(self) -> None:
        """A step's stores start together. Otherwise the others would wait for the first one's sync."""
        by_request: dict[str, list[Any]] = {}
        for job in self._new_stores:
            by_request.setdefault(job.req_context.req_id, []).append(job)
        if by_request:
            self._new_stores = []
            self._to_store.extend([(jobs, _positions(jobs[0].req_context)) for jobs in by_request.values()])
            self._running.append(self._storer.submit(self._store))

    def submit_load(self, job_metadata: Any) -> None:
        request = self._requests.get(job_metadata.req_context.req_id)
        bucket, buffers = request.bucket if request else None, self._buffers([job_metadata])
        pool = self._fetcher if bucket and any(map(bucket.has_found, buffers)) else self._loader
        self._running.append(pool.submit(self._load, job_metadata.job_id, buffers, bucket))

    def _result(self, job_id: int, success: bool, chunks: int, started: float, **more: Any) -> Any:
        seconds = time.monotonic() - started
        return base.JobResult(
            job_id, success, transfer_time=seconds, transfer_bytes=chunks * self.block_size_bytes, **more
        )

    def _store(self) -> list[Any]:
        """Takes every job that is waiting, so that they share their syncs and commits."""
        started, requests = time.monotonic(), [self._to_store.popleft() for _ in range(len(self._to_store))]
        jobs, chains, stored = [job for own, _ in requests for job in own], list[Chain](), False
        for own, positions in requests:  # A key whose position is unknown keeps its place in its job.
            chains += _chains({key: index for index, key in enumerate(self._buffers(own))} | dict(positions))
        if jobs:
            with suppress(StorageError):  # The cache has logged it.
                self._chunks.store(self._buffers(jobs), chains)
                stored = True
        return [self._result(job.job_id, stored, len(job.keys) * stored, started) for job in jobs]

    def _load(self, job_id: int, buffers: Buffers, bucket: BucketLookup | None) -> list[Any]:
        started, intact = time.monotonic(), self._chunks.load(buffers, _chains(bucket.positions) if bucket else ())
        if bucket:
            bucket.note_missing(buffers.keys() - set(intact))
        whole = len(intact) == len(buffers)
        return [self._result(job_id, whole, len(intact), started, successful_keys=None if whole else intact or None)]

    def get_finished_jobs(self) -> Iterable[Any]:
        self._start_stores()
        finished = {job for job in self._running if job.done()}
        self._running = [job for job in self._running if job not in finished]
        return [result for job in finished for result in job.result()]

    def has_pending_work(self) -> bool:
        return bool(self._new_stores or self._running)

    def drain_jobs(self) -> None:
        self._start_stores()
        wait(self._running)
        with suppress(StorageError):  # The cache has logged it.
            self._chunks.wait()

    def stats(self) -> Stats:
        return self._backend.stats()

    def shutdown(self) -> None:
        self._start_stores()
        for pool in (self._asker, self._fetcher, self._loader, self._storer, self._clerk):
            pool.shutdown()
        self._backend.close()
