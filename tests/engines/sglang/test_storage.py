"""SGLang's backend, against a small imitation of SGLang's interface. The tests beside it use the real server."""

import random
import tarfile
from itertools import takewhile
from pathlib import Path
from types import SimpleNamespace

import pytest

from strata_tiers import ConfigError
from strata_tiers.tiers.directory import bytes_used, slab_files
from strata_tiers.upkeep.directory import DirectorySnapshot

from ...support.disks import flip
from .imitation import (  # noqa: F401 - two are fixtures.
    PAGE,
    HiCacheStorage,
    HostPool,
    MHATokenToKVPoolHost,
    PoolTransfer,
    imitation,
    keys,
    serve,
)

WINDOW = {"pool": "swa", "policy": "trailing_pages"}


@pytest.mark.parametrize("seed", range(12))
def test_pages_of_any_spans_come_back_with_any_block(serve, seed):
    rng = random.Random(seed)
    spans = [rng.choice([1, 100, 4096, 5000, 20_000]) for _ in range(rng.choice([1, 2, 12]))]
    settings = {"block": rng.choice([4096, 65536])} if seed % 3 else {}
    one, other = (serve(settings, pools={"kv": HostPool(spans, is_nested=seed % 2)}) for _ in range(2))
    assert one.config.extra_config["interface_v1"] and other.hits(keys(0, 5)) == 0
    assert one.store(keys(0, 5)) == 5
    assert other.hits(keys(0, 7)) == other.load(keys(0, 7)) == one.load(keys(0, 5)) == 5


@pytest.mark.parametrize("seed", range(8))
def test_a_lookup_counts_the_leading_pages_whatever_the_gaps(serve, seed):
    rng, sequence, stored = random.Random(seed), keys(0, 40), set()
    rank = serve()
    for _ in range(25):
        start = rng.randrange(40)
        some = sequence[start : start + rng.randrange(1, 6)]
        assert rank.store(some, rng.choice([sequence[:start], None])) == len(some)
        stored.update(some)
        for first in range(40):
            assert rank.hits(sequence[first:]) == len(list(takewhile(stored.__contains__, sequence[first:])))


def test_whatever_changes_the_bytes_misses_and_the_rest_hits(serve, imitation, tmp_path):
    serve().store(keys(0, 1))
    assert serve(arguments={"port": 1}).hits(keys(0, 1)) == 1
    for changed in [
        {"dtype": "float16"},
        {"model_name": "tiny-dtype_float8_e4m3fn"},
        {"pools": {"kv": HostPool(layout="layer_first")}},
        {"pools": {"kv": HostPool((2000, 4000))}},
        {"pools": {"kv": HostPool(page_size=8)}},
        {"arguments": {"attention_backend": "triton"}},
        {"arguments": {"a_new_kv_cache_dtype": "fp4"}},
        {"arguments": {"enable_deterministic_inference": True}},
        {"tp_size": 2},
        {"pp_size": 2},
        {"attn_cp_size": 2},
        {"settings": {"identity_text": "other"}},
    ]:
        assert serve(**changed).hits(keys(0, 1)) == 0, changed
    (tmp_path / "model" / "model.safetensors").write_bytes(b"weightz")
    assert serve().hits(keys(0, 1)) == 0


@pytest.mark.parametrize("argument", ["lora_paths", "speculative_draft_model_path", "quantization_param_path"])
@pytest.mark.parametrize("file", ["adapter_model.safetensors", "config.json"])
def test_a_retrained_adapter_or_draft_misses(serve, tmp_path, argument, file):
    (folder := tmp_path / "more").mkdir()
    for name in ("adapter_model.safetensors", "config.json"):
        (folder / name).write_bytes(b"{}")
    value = [{"lora_name": "a", "lora_path": str(folder)}] if argument == "lora_paths" else str(folder)
    for content, hits in [(b"first", 0), (b"first", 1), (b"other", 0)]:
        (folder / file).write_bytes(content)
        rank = serve(arguments={argument: value})
        assert rank.hits(keys(0, 1)) == hits and rank.store(keys(0, 1))


def test_the_order_of_a_set_does_not_matter(serve):
    one, other = {0, 8}, {8, 0}
    assert list(one) != list(other)
    serve(arguments={"lora_target_modules": one}).store(keys(0, 1))
    assert serve(arguments={"lora_target_modules": other}).hits(keys(0, 1)) == 1


def test_with_context_parallelism_every_rank_is_told_to_store_its_own(serve):
    first, second = (serve(is_rank_replicated=True, attn_cp_size=2, tp_rank=rank) for rank in (0, 1))
    first.store(keys(0, 1))
    assert second.storage.requires_rank_local_backup and second.hits(keys(0, 1)) == 0
    assert not serve(is_rank_replicated=True).storage.requires_rank_local_backup


@pytest.mark.parametrize("method", ["update_weights_from_tensor", "check_weights"])
def test_after_a_weight_update_nothing_is_stored_or_restored(serve, imitation, method):
    rank, updater = serve(), imitation.weight_updater.SchedulerWeightUpdaterManager()
    updater.check_weights(SimpleNamespace(action="checksum"))
    assert rank.store(keys(0, 2))
    assert getattr(updater, method)(SimpleNamespace(action="reset_tensors")) == "updated"
    assert (rank.hits(keys(0, 2)), rank.load(keys(0, 2)), rank.store(keys(1, 2))) == (0, 0, 0)
    rank.weight_updater = None
    with pytest.raises(ConfigError, match="cannot be attached to a running server"):
        rank.attach()


@pytest.mark.parametrize("is_replicated", [False, True], ids=["heads", "MLA"])
def test_ranks_share_a_directory_and_only_what_is_the_same_on_all(serve, run, directory, is_replicated):
    def rank(number):
        pools = {"mamba": HostPool((9000,), page_size=1), "draft": MHATokenToKVPoolHost(), "indexer": HostPool((99,))}
        return serve(pools=pools, tp_rank=number, tp_size=2, is_rank_replicated=is_replicated)

    first, second = rank(0), rank(1)
    for pool in first.pools:
        first.store(keys(0, 3), pool=pool)
    assert second.hits(keys(0, 3)) == 3 * is_replicated
    assert {pool for pool in second.pools if second.load(keys(0, 3), pool=pool)} == (
        {"kv", "indexer"} if is_replicated else set()
    )
    second.store(keys(0, 3), pool="mamba", shard=1)
    assert first.load(keys(0, 3), pool="mamba") == second.load(keys(0, 3), pool="mamba", shard=1) == 3
    second.storage.close()
    assert run("stats", directory)["requests"] == 0  # Only the first rank counts.


def test_a_hit_needs_the_other_pools_too(serve):
    rank = serve(pools={"swa": HostPool((500,)), "indexer": HostPool((50,))})
    sequence = keys(0, 20)
    rank.store(sequence[:18])
    rank.store(sequence[:15], pool="indexer")
    for start, end in [(0, 2), (6, 10), (14, 17)]:
        rank.store(sequence[start:end], sequence[:start], **WINDOW)
    window, indexer = PoolTransfer("swa", [""] * 3, hit_policy="trailing_pages"), PoolTransfer("indexer", [])
    assert rank.storage.batch_exists_v2(sequence, [window]).restorable_prefix_pages == [1, 2, 9, 10, 17]
    result = rank.storage.batch_exists_v2(sequence, [window, indexer])
    assert (result.kv_hit_pages, result.extra_pool_hit_pages) == (10, {"kv": 18, "swa": 17, "indexer": 15})
    assert rank.load(sequence[7:10], sequence[:7], **WINDOW) == 3
    assert rank.storage.batch_exists_v2(sequence, [PoolTransfer("unknown", [])]).kv_hit_pages == 0


def test_a_model_whose_bytes_are_all_in_other_pools(serve):
    rank = serve(pools={"kv": HostPool(()), "compressed": HostPool()})
    assert rank.store(keys(0, 4)) == 4 and rank.store(keys(0, 3), pool="compressed") == 3
    assert rank.hits(keys(0, 4)) == 0
    assert rank.storage.batch_exists_v2(keys(0, 4), [PoolTransfer("compressed", [])]).kv_hit_pages == 3


def test_a_damaged_page_ends_the_hit_and_is_stored_again(serve, directory):
    serve().store(keys(0, 6))
    flip(slab_files(directory)[1], 4 * DirectorySnapshot(directory).header.block_bytes + 3500)
    rank = serve()
    assert (rank.hits(keys(0, 6)), rank.load(keys(0, 6)), rank.hits(keys(0, 6))) == (6, 4, 4)
    assert rank.store(keys(0, 6)) == serve().load(keys(0, 6)) == 6


@pytest.mark.parametrize("passes_prefixes", [True, False])
def test_the_quota_takes_the_end_of_the_oldest_prefix(serve, run, directory, caplog, passes_prefixes):
    rank = serve({"disk": "512KiB"})
    for conversation in range(3):
        sequence = keys(conversation, 20)
        rank.hits(sequence)
        for start in range(0, 20, 5):
            assert rank.store(sequence[start : start + 5], sequence[:start] if passes_prefixes else None) == 5
    oldest = rank.hits(keys(0, 20))
    assert 0 < oldest < 20 and bytes_used(directory) <= 512 << 10
    assert [row["tokens"] for row in run("ls", directory)["conversations"]] == [20 * PAGE, 20 * PAGE, oldest * PAGE]
    assert ("hicache_storage_pass_prefix_keys" in caplog.text) != passes_prefixes
    kept = rank.store(keys(9, 60))
    assert 40 < kept < 60 and serve({"disk": "512KiB"}).load(keys(9, 60)) == kept


def test_stats_counts_each_request_once_and_clear_removes_the_models_pages(serve, run, directory):
    rank, another_model = serve(), serve(dtype="float16")
    another_model.store(keys(0, 1))
    rank.hits(keys(0, 4), "first")
    rank.store(keys(0, 4))
    assert rank.hits(keys(0, 6), "second") == rank.hits(keys(0, 6), "second") == rank.load(keys(0, 4)) == 4
    rank.storage.clear()
    rank.storage.close()
    report = run("stats", directory)
    assert (report["requests"], report["reused_tokens"], report["read_tokens"]) == (2, 4 * PAGE, 6 * PAGE)
    assert (serve().hits(keys(0, 4)), another_model.hits(keys(0, 4))) == (0, 1)


def test_another_machine_gets_the_pages_and_the_window_from_the_bucket(bucket, serve, tmp_path):
    def machine(name):
        return serve({"remote": bucket.url, "directory": str(tmp_path / name)}, pools={"swa": HostPool((500,))})

    sequence = keys(0, 24)
    sender = machine("sender")
    sender.store(sequence[:20])
    sender.store(sequence[15:18], sequence[:15], **WINDOW)
    sender.storage.close()
    rank = machine("receiver")
    assert (
        rank.storage.batch_exists_v2(sequence, [PoolTransfer("swa", [""] * 3, None, "trailing_pages")]).kv_hit_pages
        == 18
    )
    assert (rank.load(sequence), rank.load(sequence[15:18], **WINDOW)) == (20, 3)
    rank.storage.close()
    assert serve({"directory": str(tmp_path / "receiver")}).load(sequence) == 20


def test_stored_pages_and_a_stored_pin_are_still_understood(serve, run, directory):
    with tarfile.open(Path(__file__).parents[2] / "formats" / "2-sglang-pinned.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    run("prune", directory, "--max-size", "0")
    rank = serve(pools={"kv": HostPool((300, 300))})
    assert (rank.load(keys(0, 3)), rank.load(keys(1, 2))) == (3, 0)


class WithScalesLeftOut(HostPool):
    k_scale_host = SimpleNamespace(data_ptr=lambda: 1)


class WithSideStates(HostPool):
    def get_page_buffer_meta(self, indices):
        raise NotImplementedError("it has side states")


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"settings": {"directroy": "x"}}, "did you mean 'directory'"),
        ({"arguments": {"load_format": "dummy"}, "settings": {"identity_text": "x"}}, "dummy uses none"),
        ({"arguments": {"load_format": "remote_instance"}}, "identity_text"),
        ({"arguments": {"weight_cache_mode": "client"}}, "identity_text"),
        ({"arguments": {"model_path": "/nowhere"}}, "finds none for /nowhere"),
        ({"pools": {"kv": WithScalesLeftOut()}}, "leaves the KV's scales out"),
        ({"pools": {"swa": HostPool()}, "arguments": {"attention_backend": "torch_native"}}, "from the wrong slots"),
        ({"dcp_size": 2}, "spread over the ranks"),
        ({"pools": {"mamba": WithSideStates()}}, "pool 'mamba': it has side states"),
    ],
)
def test_what_it_cannot_keep_apart_is_refused_before_the_directory_is_made(serve, directory, given, said):
    with pytest.raises(ConfigError, match=said):
        serve(**given)
    assert not directory.exists()


def test_a_newer_release_runs_with_one_warning_or_is_told_what_is_missing(serve, imitation, monkeypatch, caplog):
    serve().store(keys(0, 1))
    imitation.sglang.__version__ = "1.2.0rc1"
    assert serve().hits(keys(0, 1)) == 0 and caplog.text.count("This is 1.2.0rc1") == 1
    monkeypatch.setattr(HiCacheStorage, "batch_exists", lambda self, keys, extra_info, priority: 0)
    with pytest.raises(ConfigError, match=r"batch_exists now takes .*priority"):
        serve()
    monkeypatch.delattr(HiCacheStorage, "batch_get_v2")
    del imitation.hicache_storage.l3_page_span
    with pytest.raises(ConfigError, match=r"HiCacheStorage.batch_get_v2 is missing; .*l3_page_span is missing"):
        serve()
    imitation.sglang.__version__ = "0.5.23"
    with pytest.raises(ConfigError, match=r"supports SGLang 1\.0\.1"):
        serve()
