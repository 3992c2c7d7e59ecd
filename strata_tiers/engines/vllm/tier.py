"""StrataTier: a secondary tier for vLLM's KV offloading, under its primary tier in CPU memory.

vLLM names each chunk of KV by a key, and asks the tier to look it up, store it or load it. It calls every public method
on its scheduler's thread, so each only queues work for the tier's own threads, or collects their results.
"""

from __future__ import annotations

import logging
import time
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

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
from .counting import RequestTokens

log = logging.getLogger("strata_tiers")

_VLLMS_OWN_SETTINGS = ("backpressure_detector", "access_mode")
_LOADERS = 4
_ASKERS = 8
_MOST_PADDING = 0.25  # The share of a chunk's blocks that may stay unused without a warning.


def _positions(req_context: Any) -> dict[bytes, int]:
    """The token at which each of a request's keys ends. The public getter knows only keys that a tier was shown."""
    return dict(getattr(req_context, "_offload_key_positions", {}))


def _chains(positions: Chain) -> list[Chain]:
    """Split a request's keys into a chain for each group of layers, each in the order of its tokens."""
    chain_of_group: dict[bytes, dict[bytes, int]] = {}
    for key in sorted(positions, key=positions.__getitem__):
        chain = chain_of_group.setdefault(key[-GROUP_BYTES:], {})
        chain[key] = positions[key]
    return list(chain_of_group.values())


def _warn_of_padding(chunk_bytes: int, block_bytes: int) -> None:
    blocks = -(-chunk_bytes // block_bytes)
    used_share = chunk_bytes / (blocks * block_bytes)
    if used_share < 1 - _MOST_PADDING:
        log.warning(
            "vLLM's chunks of %d bytes fill %.0f%% of this directory's blocks of %d: multiply blocks_per_chunk "
            "in kv_connector_extra_config by %d, or use a new directory",
            chunk_bytes,
            100 * used_share,
            block_bytes,
            max(2, block_bytes // chunk_bytes),
        )


@dataclass
class _Request:
    refresh: Future[None]  # Whether another process has a chunk is known only once the catalog has been read again.
    waiting_since: float | None = None  # When a lookup first had to wait for this machine's tiers.
    bucket: BucketLookup | None = None
    tokens: RequestTokens = field(default_factory=RequestTokens)


class _Stores(NamedTuple):
    """One request's store jobs of one step."""

    jobs: list[Any]
    positions: Chain  # Of all of the request's keys, not only those in the jobs.


class StrataTier(base.SecondaryTierManager):
    medium = Medium.STORAGE

    def __new__(cls, *arguments: Any, **settings: Any) -> StrataTier:
        startup.INTERFACE.check_methods(StrataTier)  # Here, before Python itself refuses a new abstract method.
        return super().__new__(cls)

    def __init__(self, offloading_spec: Any, primary_kv_view: Any = None, tier_type: str = "", **settings: Any) -> None:
        parent = settings.pop("parent_ctx", None)  # From 0.36 on, vLLM gives this in place of the view, which it has.
        vllms_settings = {name: settings.pop(name) for name in _VLLMS_OWN_SETTINGS if name in settings}
        super().__init__(offloading_spec, parent or primary_kv_view, tier_type, **vllms_settings)
        machine = settings.pop("_machine", None)
        chunk_bytes = self.block_size_bytes
        self._config = startup.tier_config(settings, chunk_bytes)
        engine_config = startup.engine_config()
        with startup.INTERFACE.reading_config():
            identity = startup.model_identity(engine_config, offloading_spec.config, chunk_bytes, self._config)
            startup.warn_of_unstable_keys(engine_config)
        # vLLM's primary tier, with a row for each chunk.
        self._memory = np.asarray(parent.kv_view if parent else primary_kv_view)
        require_whole_pages(chunk_bytes)  # Before the directory is touched.
        self._backend = Backend(self._config, machine=machine)
        self._chunks = self._backend.chunks(identity, chunk_bytes)
        _warn_of_padding(chunk_bytes, self._backend.block_bytes)

        self._loader = ThreadPoolExecutor(_LOADERS, "strata-load")
        self._storer = ThreadPoolExecutor(1, "strata-store")
        self._clerk = ThreadPoolExecutor(1, "strata-clerk")  # It reads the catalog again, and notes what was used.
        # The bucket has threads of its own, so that a slow network holds up no load from the disk.
        self._fetcher = ThreadPoolExecutor(_LOADERS, "strata-fetch")
        self._asker = ThreadPoolExecutor(_ASKERS, "strata-ask")

        self._requests: dict[str, _Request] = {}
        self._asking: set[BucketLookup] = set()  # The lookups that have new questions in this step.
        self._new_stores: list[Any] = []  # The store jobs of this step.
        self._to_store: deque[_Stores] = deque()  # What waits for the storer.
        self._running: list[Future[list[Any]]] = []  # Each gives the JobResults of a load, or of some stores.

    def on_new_request(self, req_context: Any) -> Any:
        self._requests[req_context.req_id] = _Request(refresh=self._clerk.submit(self._chunks.refresh))
        # Releases of vLLM differ in the type that they expect here.
        context_type = getattr(base, "SecondaryTierRequestContext", RequestOffloadingContext)
        return context_type()

    def on_request_finished(self, req_context: Any) -> None:
        request = self._requests.pop(req_context.req_id, None)
        if request:
            request.refresh.cancel()
            self._clerk.submit(request.tokens.count_in, self._backend)
        positions = _positions(req_context)
        self._clerk.submit(lambda: self._chunks.touch(_chains(positions)))

    def lookup(self, key: bytes, req_context: Any) -> Any:
        """HIT or MISS, or RETRY to have vLLM ask again in its next step."""
        request = self._requests.get(req_context.req_id)
        if request and not request.tokens.positions:
            request.tokens.begin(_positions(req_context), key)
        # Read before `presence`. Otherwise a refresh that ends in between would have its chunks taken for misses.
        is_refreshing = request and not request.refresh.done()
        presence = self._chunks.presence(key)
        if presence is Presence.HIT:
            return LookupResult.HIT
        if not request:
            return LookupResult.MISS
        if presence is Presence.MISS:
            # The bucket's lookup is told of the key during a refresh too, since it has to see all of vLLM's scan.
            in_bucket = self._look_in_bucket(key, request, req_context)
            if not is_refreshing:
                return in_bucket
        # vLLM retries without end, so a disk that hangs would stall the request.
        if not request.waiting_since:
            request.waiting_since = time.monotonic()
        if time.monotonic() < request.waiting_since + self._config.io_timeout_s:
            return LookupResult.RETRY
        return LookupResult.MISS

    def _look_in_bucket(self, key: bytes, request: _Request, req_context: Any) -> Any:
        if not self._chunks.can_ask_elsewhere:
            return LookupResult.MISS
        if not request.bucket:
            request.bucket = BucketLookup(self._chunks, self._config, _positions(req_context))
        is_there = request.bucket.answer(key)
        if is_there is None:
            self._asking.add(request.bucket)
            return LookupResult.RETRY
        return LookupResult.HIT if is_there else LookupResult.MISS

    def submit_store(self, job_metadata: Any) -> None:
        self._new_stores.append(job_metadata)

    def submit_load(self, job_metadata: Any) -> None:
        # From 0.36 on, a load gets its memory only now. If there is none, vLLM wants to hear of a success.
        if hasattr(job_metadata, "materialize") and not job_metadata.materialize():
            result = self._result(job_metadata.job_id, time.monotonic(), success=True, chunks=0)
            self._running.append(self._loader.submit(lambda: [result]))
            return
        request = self._requests.get(job_metadata.req_context.req_id)
        bucket = request.bucket if request else None
        buffers = self._buffers([job_metadata])
        needs_bucket = bucket and any(map(bucket.has_found, buffers))
        pool = self._fetcher if needs_bucket else self._loader
        self._running.append(pool.submit(self._load, job_metadata.job_id, buffers, request))

    def on_schedule_end(self, context: Any) -> None:
        self._start_stores()
        while self._asking:
            self._asking.pop().start(self._asker)

    def _start_stores(self) -> None:
        """A step's stores start together. Otherwise the others would wait for the first one's sync."""
        if not self._new_stores:
            return
        jobs_of_request: dict[str, list[Any]] = {}
        for job in self._new_stores:
            jobs_of_request.setdefault(job.req_context.req_id, []).append(job)
        self._new_stores = []
        stores = [_Stores(jobs, _positions(jobs[0].req_context)) for jobs in jobs_of_request.values()]
        self._to_store.extend(stores)  # In one call, so that the storer finds all of them or none.
        self._running.append(self._storer.submit(self._store))

    def get_finished_jobs(self) -> Iterable[Any]:
        self._start_stores()
        finished = {future for future in self._running if future.done()}
        self._running = [future for future in self._running if future not in finished]
        return [result for future in finished for result in future.result()]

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
        while self._requests:
            _, request = self._requests.popitem()
            request.tokens.count_in(self._backend)
        self._backend.close()

    def _buffers(self, jobs: list[Any]) -> Buffers:
        """For each key of these jobs, its chunk in vLLM's memory."""
        buffers = {}
        for job in jobs:
            for key, chunk_id in zip(job.keys, job.chunk_ids, strict=True):
                buffers[key] = self._memory[chunk_id]
        return buffers

    # The rest runs on the tier's own threads.

    def _store(self) -> list[Any]:
        """Takes every job that is waiting, so that they share their syncs and commits."""
        started = time.monotonic()
        waiting = [self._to_store.popleft() for _ in range(len(self._to_store))]
        if not waiting:  # An earlier call has taken them.
            return []
        jobs = []
        chains = []
        for stores in waiting:
            jobs += stores.jobs
            # A key whose position is unknown keeps its place in its job.
            places = {key: index for index, key in enumerate(self._buffers(stores.jobs))}
            chains += _chains({**places, **stores.positions})
        try:
            self._chunks.store(self._buffers(jobs), chains)
        except StorageError:  # The cache has logged it.
            return [self._result(job.job_id, started, success=False, chunks=0) for job in jobs]
        return [self._result(job.job_id, started, success=True, chunks=len(job.keys)) for job in jobs]

    def _load(self, job_id: int, buffers: Buffers, request: _Request | None) -> list[Any]:
        started = time.monotonic()
        bucket = request.bucket if request else None
        chains = _chains(bucket.positions) if bucket else []
        loaded_keys = self._chunks.load(buffers, chains)
        if bucket:
            bucket.note_missing(buffers.keys() - set(loaded_keys))
        if request:
            request.tokens.loaded_keys.update(loaded_keys)
        success = len(loaded_keys) == len(buffers)
        # vLLM is given the keys only if some were loaded and some were not.
        some_keys = loaded_keys if loaded_keys and not success else None
        return [self._result(job_id, started, success=success, chunks=len(loaded_keys), successful_keys=some_keys)]

    def _result(self, job_id: int, started: float, *, success: bool, chunks: int, **more: Any) -> Any:
        seconds = time.monotonic() - started
        size = chunks * self.block_size_bytes
        return base.JobResult(job_id, success, transfer_time=seconds, transfer_bytes=size, **more)
