"""One of SGLang's host pools: the shape of its pages, whose they are, and where they lie.

Every model has the pool "kv". A hybrid or sliding-window model has more, such as "mamba" or "swa", and all use the same
keys. A page is some *spans* of a pool's memory, which SGLang lists: two with `page_first`, one for each layer with MLA
and `layer_first`, and so on.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sglang.srt.mem_cache.hicache_storage import l3_page_span

from ...errors import ConfigError, UsageError
from ...identity import Identity

KV = "kv"


def _flat(numbers: Sequence[Any]) -> list[int]:
    """A pool whose KV has scales beside it gives a list for each span and its scales."""
    return [number for item in numbers for number in (item if isinstance(item, list | tuple) else [item])]


def has_one_writer(storage: Any) -> bool:
    """With context parallelism SGLang would still have only one rank write, though the ranks' pages may differ."""
    return storage.is_rank_replicated and storage.attn_cp_size == 1


class HostPool:
    def __init__(self, name: str, pool: Any) -> None:
        self.name = name
        self._pool = pool
        try:
            first_page = pool.get_page_buffer_meta(torch.arange(l3_page_span(pool)))
        except (NotImplementedError, ValueError) as error:
            raise ConfigError(f"StrataStorage cannot reach the pages of SGLang's pool {name!r}: {error}") from error
        # With DeepSeek V4, the pool "kv" only counts tokens, and the other pools have all the bytes.
        self.span_bytes: list[int] = _flat(first_page[1]) if first_page else []
        scales = getattr(pool, "k_scale_host", None)
        if scales is not None and scales.data_ptr() not in _flat(first_page[0]):
            raise ConfigError(
                f"SGLang's {type(pool).__name__} leaves the KV's scales out of its pages: use another KV dtype"
            )

    def addresses(self, host_indices: Any, pages: int) -> NDArray[np.int64]:
        """Of each span, with a row for each page. `host_indices` has a slot of the pool for each token."""
        addresses, sizes = map(_flat, self._pool.get_page_buffer_meta(host_indices))
        if sizes != self.span_bytes * pages:
            raise UsageError(f"SGLang gave {pages} keys of the pool {self.name!r}, and memory of another size")
        return np.array(addresses, np.int64).reshape(pages, -1)

    def identity(self, model: Identity, storage: Any, page_tokens: int) -> Identity:
        """`storage` is SGLang's config for us, which has the ranks."""
        pool = self._pool
        tp_rank = 0 if self._is_same_on_all_ranks(storage) else storage.tp_rank
        ranks = {"tp": tp_rank, "pp": storage.pp_rank, "cp": storage.attn_cp_rank}
        shape = {
            "name": self.name,
            "class": type(pool).__name__,
            "layout": pool.layout,
            "format": getattr(pool, "storage_format_tag", None),
            "dtype": str(getattr(pool, "dtype", None)),
            # SGLang ends this name with the KV's own dtype, which may be fp8 where the pool's is uint8.
            "kv_dtype": (storage.model_name or "").rpartition("dtype_")[2],
            "page_tokens": page_tokens,
            "span_bytes": self.span_bytes,
            "layers": [getattr(pool, "start_layer", None), getattr(pool, "end_layer", None)],
        }
        labels = [self.name] if self.name != KV else []
        labels += [f"{kind} {rank}" for kind, rank in ranks.items() if rank]
        name = f"{model._name} [{', '.join(labels)}]" if labels else model._name
        return Identity(model.model, **model.settings, pool=shape, ranks=ranks)._named(name)

    def _is_same_on_all_ranks(self, storage: Any) -> bool:
        """With MLA, every rank has the whole KV, and only the first writes it. Some pools are split all the same.

        This must agree with SGLang's `HybridCacheController.should_backup`, which decides who writes.
        """
        has_heads = any(kind.__name__ == "MHATokenToKVPoolHost" for kind in type(self._pool).__mro__)
        is_split = self.name == "mamba" or (self.name in ("draft", "draft_swa") and has_heads)
        return has_one_writer(storage) and not is_split
