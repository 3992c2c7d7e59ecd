"""StrataStorage: the third tier of SGLang's hierarchical cache, under its pools in VRAM and in host memory.

SGLang names each page of KV by a key that stands for its tokens and all before them. It has one thread that looks keys
up, one that loads pages and one that stores them, and each call may take its time. Methods that end in `v1` are for the
pool "kv", and those that end in `v2` for a model's other pools (pools.py). Each rank makes a StrataStorage of its own.
"""

from __future__ import annotations

import logging
from collections import OrderedDict, deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from sglang.srt.mem_cache.hicache_storage import HiCacheStorage, PoolTransferResult

from ...backend import Backend
from ...errors import StorageError, UsageError
from ...results import Stats
from ...values import Pages, PageStore
from . import hits, startup
from .pools import KV, HostPool, has_one_writer

log = logging.getLogger("strata_tiers")

_LEAST_RAM_BYTES = 64 << 20  # Pages pass through it on their way to and from the disk.
_LEAST_RAM_PAGES = 3
_DISK_PAGE_BYTES = 4096
_LEAST_BLOCK_BYTES = 64 << 10
_MOST_REMEMBERED_KEYS = 1 << 16
_MOST_REMEMBERED_REQUESTS = 256
_NO_REQUEST_ID = "__storage_hit_query__"  # A server that only decodes gives this for every request.


@dataclass(frozen=True)
class _Place:
    """Where a page is in its sequence."""

    previous: bytes | None = None
    number: int = 0


class _EncodedKeys(Sequence[bytes]):
    """SGLang's keys are text. A lookup reads only a few of them, so they are not all converted first."""

    def __init__(self, keys: Sequence[str]) -> None:
        self._keys = keys

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, index: Any) -> Any:
        return _EncodedKeys(self._keys[index]) if isinstance(index, slice) else self._keys[index].encode()


def _block_bytes_for(page_bytes: Sequence[int]) -> int:
    """Every page takes whole blocks, so the smallest page is the block that wastes least. Tiny blocks are slow."""
    size = max(min(page_bytes), min(max(page_bytes), _LEAST_BLOCK_BYTES))
    return -(-size // _DISK_PAGE_BYTES) * _DISK_PAGE_BYTES


class StrataStorage(HiCacheStorage):
    rank_keyed_mha_drafts = True  # It has every rank store its own share of a draft model's KV.

    def __new__(cls, *arguments: Any) -> StrataStorage:
        startup.INTERFACE.check_methods(StrataStorage)  # Here, before Python itself refuses a new abstract method.
        return super().__new__(cls)

    def __init__(self, storage_config: Any, options: Any = None) -> None:
        """SGLang registers its pools next. The directory is opened once their sizes are known."""
        self._storage = storage_config
        self._config = startup.storage_config(storage_config.extra_config)
        with startup.INTERFACE.reading_config():
            self._model = startup.model_identity(storage_config, self._config)
        # SGLang reads these two next. With the first, it gives us addresses in its pools, and not copies of the pages.
        storage_config.extra_config["interface_v1"] = 1
        self.requires_rank_local_backup = not has_one_writer(storage_config)
        self._page_tokens = 0
        self._pools: dict[str, HostPool] = {}
        self._stores: dict[str, PageStore] = {}  # For the pools that have bytes. With DeepSeek V4, "kv" has none.
        self._backend: Backend | None = None
        self._has_new_weights = False
        startup.call_before_weight_updates(self._note_new_weights)

        # All ranks see the same requests, so one counts them.
        self._counts_requests = not (storage_config.tp_rank or storage_config.pp_rank or storage_config.attn_cp_rank)
        self._counted_requests: deque[str] = deque(maxlen=_MOST_REMEMBERED_REQUESTS)
        # The keys of recent lookups that missed, by their last key. See `_place_of`.
        self._missed = OrderedDict[str, Sequence[str]]()
        self._has_warned_of_prefixes = False

    # Starting and stopping.

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        self._page_tokens = mem_pool_host.page_size
        self._pools[KV] = HostPool(KV, mem_pool_host)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        name = str(host_pool_name)
        if name == "swa":
            startup.require_sound_window_attention(self._config)
        if name != KV:
            self._pools[name] = HostPool(name, host_pool)
            if self._backend:  # Some pools come only after the start.
                self._open_store(self._backend, self._pools[name])

    def on_host_pools_registered(self) -> None:
        page_bytes = [sum(pool.span_bytes) for pool in self._pools.values() if pool.span_bytes]
        config = self._config
        if "block" not in self._storage.extra_config:
            config = replace(config, block=_block_bytes_for(page_bytes))
        ram_bytes = max(_LEAST_RAM_BYTES, _LEAST_RAM_PAGES * max(int(config.block), *page_bytes))
        self._backend = Backend(replace(config, ram=ram_bytes, warm=False))
        for pool in self._pools.values():
            self._open_store(self._backend, pool)

    def _open_store(self, backend: Backend, pool: HostPool) -> None:
        if pool.span_bytes:
            identity = pool.identity(self._model, self._storage, self._page_tokens)
            self._stores[pool.name] = backend.pages(identity, pool.span_bytes, self._page_tokens)

    def _note_new_weights(self) -> None:
        if not self._has_new_weights:
            log.warning("the weights are being updated, so nothing is stored or restored until SGLang starts again")
        self._has_new_weights = True

    def stats(self) -> Stats:
        assert self._backend
        return self._backend.stats()

    def clear(self) -> None:
        for store in self._stores.values():
            store.clear()

    def close(self) -> None:
        if self._backend:
            self._backend.close()

    # Looking up.

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def batch_exists(self, keys: Sequence[str], extra_info: Any = None) -> int:
        return self.batch_exists_v2(keys, [], extra_info).kv_hit_pages

    def batch_exists_v2(self, keys: Sequence[str], pool_transfers: Any = None, extra_info: Any = None) -> Any:
        """`keys` are those of a prompt's pages from where SGLang's own memory ends."""
        if self._has_new_weights or not keys:
            return PoolTransferResult(0, {}, [])
        # With MLA, another rank's process has stored the pages. All stores have one catalog, so this serves them all.
        next(iter(self._stores.values())).refresh()
        encoded = _EncodedKeys(keys)
        least_gain_pages = self._config.remote_min_tokens // self._page_tokens
        if KV in self._stores:
            kv_pages = hits.leading_pages(self._stores[KV], encoded, least_gain_pages)
        else:
            kv_pages = len(keys) if pool_transfers else 0
        pool_hits = {KV: kv_pages}
        lengths = list(range(1, kv_pages + 1))
        for transfer in pool_transfers or ():
            store = self._stores.get(transfer.name)
            if transfer.hit_policy == "block_groups":  # Such a pool is optional, and SGLang computes it again.
                pool_hits[transfer.name] = 0
                continue
            possible: set[int] = set()
            if store and transfer.hit_policy == "all_pages":
                possible = set(range(1, hits.leading_pages(store, encoded[:kv_pages], 1) + 1))
            elif store and transfer.hit_policy == "trailing_pages":
                possible = hits.ends_of_windows(store, encoded[:kv_pages], max(1, len(transfer.keys or ())))
            pool_hits[transfer.name] = max(possible, default=0)
            lengths = [length for length in lengths if length in possible]
        hit_pages = lengths[-1] if lengths else 0
        self._note_lookup(keys, hit_pages, kv_pages, extra_info)
        return PoolTransferResult(hit_pages, pool_hits, lengths)

    def _note_lookup(self, keys: Sequence[str], hit_pages: int, kv_pages: int, extra_info: Any) -> None:
        """The pages that hit are counted only when they are loaded, since SGLang leaves a short hit alone."""
        if hit_pages < len(keys):
            self._missed[keys[-1]] = keys
            while len(self._missed) > 1 and sum(map(len, self._missed.values())) > _MOST_REMEMBERED_KEYS:
                self._missed.popitem(last=False)
        request = ((extra_info and extra_info.extra_info) or {}).get("request_id")
        if self._backend and self._counts_requests and request not in self._counted_requests:
            if request and request != _NO_REQUEST_ID:  # SGLang may ask again for the same request.
                self._counted_requests.append(request)
            reason = "no_state" if hit_pages < kv_pages else "end" if hit_pages else "miss"
            self._backend.count_request((len(keys) - hit_pages) * self._page_tokens, 0, reason)

    # Storing and loading.

    def _place_of(self, first_key: str, extra_info: Any) -> _Place:
        """Pages are chained so that eviction takes the end of a prefix first, and so that `ls` shows it as one row.

        SGLang gives the earlier keys only if it is told to. Otherwise a recent lookup may have had them.
        """
        earlier = extra_info.prefix_keys if extra_info else None
        if earlier is None:
            for keys in reversed(list(self._missed.values())):
                if first_key in keys:
                    earlier = keys[: keys.index(first_key)]
                    break
        return _Place(earlier[-1].encode(), len(earlier)) if earlier else _Place()

    def _pages(self, pool: str, keys: Sequence[str], host_indices: Any, place: _Place) -> Pages:
        addresses = self._pools[pool].addresses(host_indices, len(keys))
        return Pages([key.encode() for key in keys], addresses, place.previous, place.number)

    def _pages_of(self, transfer: Any, extra_info: Any) -> Pages:
        place = self._place_of(transfer.keys[0], extra_info)
        if transfer.hit_policy == "trailing_pages":
            # A window does not hang on the one before it, so that the older one can be evicted first.
            place = _Place(None, place.number)
        return self._pages(transfer.name, transfer.keys, transfer.host_indices, place)

    def _store(self, pool: str, pages: Pages) -> list[bool]:
        kept = 0
        if not self._has_new_weights:
            with suppress(StorageError):  # The cache has logged it.
                kept = self._stores[pool].store(pages)
        return [index < kept for index in range(len(pages.keys))]

    def _load(self, pool: str, pages: Pages) -> list[bool]:
        loaded = 0 if self._has_new_weights else self._stores[pool].load(pages)
        if self._backend and self._counts_requests and pool == next(iter(self._stores)):
            self._backend.count_tokens(len(pages.keys) * self._page_tokens, loaded * self._page_tokens)
        return [index < loaded for index in range(len(pages.keys))]

    def batch_set_v1(self, keys: Sequence[str], host_indices: Any, extra_info: Any = None) -> list[bool]:
        if not (extra_info and extra_info.prefix_keys is not None) and not self._has_warned_of_prefixes:
            self._has_warned_of_prefixes = True
            log.warning('set "hicache_storage_pass_prefix_keys": true, or eviction may take a prefix before its end')
        if KV not in self._stores or not keys:
            return [True] * len(keys)
        return self._store(KV, self._pages(KV, keys, host_indices, self._place_of(keys[0], extra_info)))

    def batch_get_v1(self, keys: Sequence[str], host_indices: Any, extra_info: Any = None) -> list[bool]:
        if KV not in self._stores or not keys:
            return [not self._has_new_weights] * len(keys)
        return self._load(KV, self._pages(KV, keys, host_indices, self._place_of(keys[0], extra_info)))

    def batch_set_v2(self, transfers: Sequence[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        results: dict[str, list[bool]] = {transfer.name: [] for transfer in transfers}
        for transfer in transfers:
            if transfer.keys:
                results[transfer.name] += self._store(transfer.name, self._pages_of(transfer, extra_info))
        return results

    def batch_get_v2(self, transfers: Sequence[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        results: dict[str, list[bool]] = {transfer.name: [] for transfer in transfers}
        for transfer in transfers:
            if transfer.keys:
                results[transfer.name] += self._load(transfer.name, self._pages_of(transfer, extra_info))
        return results

    def _copying_call(self, *arguments: Any, **options: Any) -> Any:
        raise UsageError("StrataStorage takes only SGLang's zero-copy calls, and this SGLang has made another")

    get = set = batch_get = batch_set = _copying_call  # They are abstract, but unused with `interface_v1`.
