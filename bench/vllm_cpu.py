"""Lets vLLM's offloading run on a CPU build, whose own copier needs a GPU. For tests and benchmarks only."""

from __future__ import annotations

from typing import Any

import torch
from vllm.v1.kv_offload.base import OffloadingWorker, TransferResult
from vllm.v1.kv_offload.cpu.shared_offload_region import SharedOffloadRegion
from vllm.v1.kv_offload.tiering.spec import TieringOffloadingSpec


class MemcpyWorker(OffloadingWorker):
    """Copies between the model's paged cache and vLLM's RAM tier, at once, for one block to a chunk."""

    def __init__(self, caches: Any, region: Any) -> None:
        self._region = region
        self._groups = caches.group_data_refs
        self._finished = []
        self._paged = [each.tensor.view(torch.int8).view(-1, each.page_size_bytes) for each in caches.tensors]
        self._tier = [region.create_next_worker_view(each.page_size_bytes) for each in caches.tensors]

    def _copy(self, job_id: int, paged: Any, tier: Any, storing: bool) -> bool:
        groups = [group for group, count in zip(self._groups, paged.group_sizes, strict=True) for _ in range(count)]
        for group, block, chunk in zip(groups, paged.block_ids.tolist(), tier.block_ids.tolist(), strict=True):
            for reference in group:
                index = reference.tensor_idx
                size = reference.page_size_bytes
                in_tier = self._tier[index][chunk, :size]
                in_model = self._paged[index][block, :size]
                if storing:
                    in_tier.copy_(in_model)
                else:
                    in_model.copy_(in_tier)
        self._finished.append(TransferResult(job_id, True))
        return True

    def submit_store(self, job_id: int, source: Any, target: Any) -> bool:
        return self._copy(job_id, source, target, storing=True)

    def submit_load(self, job_id: int, source: Any, target: Any, *arguments: Any, **keywords: Any) -> bool:
        return self._copy(job_id, target, source, storing=False)

    def get_finished(self) -> list[Any]:
        finished = self._finished
        self._finished = []
        return finished

    def wait(self, job_ids: Any) -> None:
        pass

    def shutdown(self) -> None:
        self._tier = []
        self._region.cleanup()


class CpuSpec(TieringOffloadingSpec):
    def get_worker(self, caches: Any) -> MemcpyWorker:
        region = SharedOffloadRegion(
            engine_id=self._engine_id,
            num_chunks=self.num_chunks,
            rank=0,
            kv_bytes_per_chunk=self.kv_bytes_per_chunk,
            cpu_page_size=self.cpu_page_size_per_worker,
        )
        return MemcpyWorker(caches, region)
