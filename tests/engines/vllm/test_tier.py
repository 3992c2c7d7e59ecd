"""The vLLM tier's behaviour, against a small imitation of vLLM's interface. The tests beside it use the real one."""

import errno
import sys
import threading
import time
from types import SimpleNamespace

import pytest

from strata_tiers import ConfigError
from strata_tiers.blocks import invariants
from strata_tiers.tiers.directory import bytes_used, slab_files
from strata_tiers.transfer.machine import Machine
from strata_tiers.upkeep.directory import DirectorySnapshot

from ...support.disks import FailingDisk, GatedDisk, WatchedDisk, flip
from ...support.engine import tokens
from .imitation import CHUNK_BYTES, Blank, LookupResult, backend, imitation, keys, serve  # noqa: F401 - fixtures.


def test_what_one_engine_stores_another_loads(serve, directory):
    one = serve()
    other = serve()
    assert other.hits(keys(0, 5)) == [False] * 5
    assert one.store(keys(0, 5))
    assert other.hits(keys(0, 6)) == [True] * 5 + [False]
    assert other.load(keys(0, 5)) == keys(0, 5)
    assert DirectorySnapshot(directory).header.block_bytes == CHUNK_BYTES


@pytest.mark.parametrize("block", [4096, 8192, 65536])
def test_it_shares_a_directory_with_other_engines(start, serve, block, caplog):
    start(block=block).park(tokens(50)).wait()
    assert serve().store(keys(0, 5))
    assert serve().load(keys(0, 5)) == keys(0, 5)
    assert start().reach(tokens(50)) == 50
    assert ("multiply blocks_per_chunk" in caplog.text) == (block == 65536)


def test_a_fine_tune_another_dtype_or_another_split_misses(serve, tmp_path):
    serve().store(keys(0, 1))
    assert serve(dtype="float16").hits(keys(0, 1)) == [False]
    assert serve(tp_size=2).hits(keys(0, 1)) == [False]
    (tmp_path / "model" / "model.safetensors").write_bytes(b"weightz")
    assert serve().hits(keys(0, 1)) == [False]


def test_settings_that_change_the_kv_miss_and_others_hit(serve):
    long_rope = {"hf_text_config": Blank(rope_parameters={"rope_type": "longrope"})}
    serve().store(keys(0, 1))
    serve(model=long_rope | {"max_model_len": 4096}).store(keys(1, 1))
    assert serve(model={"max_model_len": 8192}).hits(keys(0, 1)) == [True]
    assert serve(model=long_rope | {"max_model_len": 4096}).hits(keys(1, 1)) == [True]
    assert serve(model=long_rope | {"max_model_len": 8192}).hits(keys(1, 1)) == [False]
    assert serve(cache={"kv_cache_dtype_skip_layers": ["0"]}).hits(keys(0, 1)) == [False]
    assert serve(model={"multimodal_config": Blank(video_pruning_rate=0.5)}).hits(keys(0, 1)) == [False]


def test_whatever_lays_the_bytes_out_differently_misses(serve, monkeypatch):
    serve().store(keys(0, 1))
    defaults = {"backend_per_kind": {}, "indexer_kv_dtype": "auto", "use_non_causal": False}
    assert serve(attention=defaults).hits(keys(0, 1)) == [True]
    for paged_backend, hits in [("trtllm-gen", True), ("cake", False)]:
        assert serve(attention={"flashinfer_paged_backend": paged_backend}).hits(keys(0, 1)) == [hits]
    assert serve(cache={"sliding_window_cache_dtype": "fp8"}).hits(keys(0, 1)) == [False]
    for changed in ({"backend_per_kind": {"a": "B"}}, {"indexer_kv_dtype": "fp8"}, {"use_non_causal": True}):
        assert serve(attention=defaults | changed).hits(keys(0, 1)) == [False]
    for name, usual, other in [
        ("VLLM_SSM_CONV_STATE_LAYOUT", "SD", "DS"),
        ("VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT", "0", "1"),
    ]:
        for value in (other, usual):
            monkeypatch.setenv(name, value)
            assert serve().hits(keys(0, 1)) == [value == usual]
    utilities = sys.modules["vllm.distributed.kv_transfer.kv_connector.utils"]
    for chosen, hits in [(backend("FLASHINFER"), False), (backend("GDN_ATTN", ssm=True), True)]:
        monkeypatch.setattr(utilities, "get_current_attn_backends", lambda config, chosen=chosen: [chosen])
        assert serve().hits(keys(0, 1)) == [hits]
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(version=SimpleNamespace(hip="7.0")))
    assert serve().hits(keys(0, 1)) == [False]


def test_settings_under_which_a_key_does_not_identify_its_bytes_are_refused(serve):
    no_processor_cache = {"multimodal_config": Blank(mm_processor_cache_gb=0)}
    with pytest.raises(ConfigError, match="know an image only by a counter"):
        serve(model=no_processor_cache, cache={"enable_prefix_caching": False})
    with pytest.raises(ConfigError, match="several nodes"):
        serve(parallel={"world_size": 2, "local_world_size": 1})
    with pytest.raises(ConfigError, match="load_format=ipc_cache uses none"):
        serve(load={"load_format": "ipc_cache"})
    with pytest.raises(ConfigError, match="finds none in use for s3://bucket/model"):
        serve(model={"model_weights": "s3://bucket/model"}, load={"load_format": "runai_streamer"})
    assert serve(model=no_processor_cache, cache={"enable_prefix_caching": True}).store(keys(0, 1))


@pytest.mark.parametrize("way", ["model_weights", "pt", "tensorizer", "subfolder"])
def test_the_identity_has_the_files_that_are_really_loaded(serve, tmp_path, way):
    serve().store(keys(0, 1))
    (tmp_path / "other").mkdir()
    tensorizer = {
        "load_format": "tensorizer",
        "model_loader_extra_config": {"tensorizer_uri": str(tmp_path / "other/rank-%03d.tensors")},
    }
    file_and_settings = {
        "model_weights": ("other/a.safetensors", {"model": {"model_weights": str(tmp_path / "other")}}),
        "pt": ("model/tuned.pt", {"load": {"load_format": "pt"}}),
        "tensorizer": ("other/rank-000.tensors", {"load": tensorizer}),
        "subfolder": ("other/shard.safetensors", {}),
    }
    name, settings = file_and_settings[way]
    if way == "subfolder":
        (tmp_path / "model/model.safetensors.index.json").write_text(f'{{"weight_map": {{"w": "../{name}"}}}}')
    for content, hits in [(b"one", False), (b"one", True), (b"two", False)]:
        (tmp_path / name).write_bytes(content)
        scheduler = serve(**settings)
        assert scheduler.hits(keys(0, 1)) == [hits]
        scheduler.store(keys(0, 1))


def test_weights_are_found_under_the_download_directory(serve, tmp_path, monkeypatch):
    snapshot = "models--team--model/snapshots/1234"
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *a, **k: f"{tmp_path}/{snapshot}/config.json")
    folder = tmp_path / "downloads" / snapshot
    folder.mkdir(parents=True)
    (folder / "model.safetensors").write_bytes(b"weights")
    serve().store(keys(0, 1))
    by_name = {"model": "team/model"}
    assert serve(model=by_name, load={"download_dir": tmp_path / "downloads"}).hits(keys(0, 1)) == [True]
    with pytest.raises(ConfigError, match="finds none in use for team/model"):
        serve(model=by_name)


def test_the_tier_counts_its_work(serve):
    scheduler = serve()
    scheduler.store(keys(0, 5))
    scheduler.load(keys(0, 3))
    stats = scheduler.tier.stats()
    assert (stats.disk.hits, stats.usage.disk_bytes) == (3, 3 * CHUNK_BYTES)
    assert stats.disk.used_bytes == stats.disk_written_bytes == 5 * CHUNK_BYTES


def test_a_slab_that_cannot_be_opened_loses_no_chunk(serve, monkeypatch):
    def too_many(*arguments):
        raise OSError(errno.EMFILE, "Too many open files")

    serve().store(keys(0, 3))
    scheduler = serve()
    with monkeypatch.context() as patch:
        patch.setattr("strata_tiers.tiers.slabs.SlabFile", too_many)
        assert not scheduler.load(keys(0, 3))
    assert scheduler.load(keys(0, 3)) == keys(0, 3)


def test_a_damaged_chunk_is_recomputed(serve, directory):
    scheduler = serve()
    scheduler.store(keys(0, 5))
    flip(slab_files(directory)[1], 2 * CHUNK_BYTES + 5)
    assert keys(0, 5)[2] not in scheduler.load(keys(0, 5))
    assert scheduler.hits(keys(0, 5)) == [True, True, False, False, False]
    assert scheduler.load(keys(0, 5)) == keys(0, 2)
    assert scheduler.store(keys(0, 5))
    assert scheduler.load(keys(0, 5)) == keys(0, 5)


def test_a_tail_is_evicted_before_its_head_in_each_group(serve, directory):
    scheduler = serve({"disk": 30 * CHUNK_BYTES})
    chains = keys(0, 8), keys(0, 8, group=1)
    for part in (slice(4), slice(4, 8)):  # The head was stored by an earlier request.
        scheduler.store(chains[0][part] + chains[1][part], scheduler.request(*chains))
    scheduler.store(keys(1, 14))
    for chain in chains:
        hits = scheduler.hits(chain)
        assert True in hits
        assert hits == sorted(hits, reverse=True)  # No hit comes after a miss.
        assert hits != [True] * 8
    assert scheduler.store(keys(2, 60))
    assert scheduler.hits(keys(2, 60))[:21] == [True] * 21
    assert bytes_used(directory) <= 30 * CHUNK_BYTES


def test_a_request_that_vllm_served_itself_counts_as_a_use(serve):
    scheduler = serve({"disk": 30 * CHUNK_BYTES})
    for conversation in (0, 1):
        scheduler.store(keys(conversation, 10))
    scheduler.tier.on_request_finished(scheduler.request(keys(0, 10)))
    scheduler.hits(keys(9, 1))
    scheduler.store(keys(2, 10))
    assert all(scheduler.hits(keys(0, 10)))
    assert not all(scheduler.hits(keys(1, 10)))


@pytest.mark.parametrize("call", ["write", "commit"])
def test_the_scheduler_never_waits_for_the_disk(serve, call):
    disk = GatedDisk()
    scheduler = serve({"_machine": Machine(disk)})
    disk.hold(call)
    request = scheduler.request(keys(0, 3))
    scheduler.submit(scheduler.tier.submit_store, keys(0, 3), request)
    assert scheduler.tier.has_pending_work()
    scheduler.tier.on_schedule_end(None)
    assert disk.reached.wait(30)
    assert scheduler.tier.lookup(keys(0, 3)[0], scheduler.request()) is LookupResult.RETRY
    scheduler.tier.on_request_finished(request)
    assert scheduler.tier.get_finished_jobs() == []
    assert scheduler.tier.has_pending_work()
    disk.release()
    assert scheduler.finish().success


def test_vllm_has_its_memory_back_before_the_sync_and_a_hit_only_after(serve):
    disk = GatedDisk()
    scheduler = serve({"_machine": Machine(disk)})
    disk.hold("sync")
    scheduler.begin_store(keys(0, 3))
    assert scheduler.poll().success
    assert disk.reached.wait(30)
    scheduler.ram[:] = 0
    assert scheduler.tier.lookup(keys(0, 3)[0], scheduler.request()) is LookupResult.RETRY
    assert serve().hits(keys(0, 3)) == [False] * 3
    disk.release()
    scheduler.tier.drain_jobs()
    assert serve().load(keys(0, 3)) == keys(0, 3)


@pytest.mark.short_deadline
@pytest.mark.timeout(60)
def test_a_request_recomputes_when_a_sync_never_returns(serve, request):
    disk = GatedDisk()
    scheduler = serve({"_machine": Machine(disk), "io_timeout_s": 1})
    request.addfinalizer(disk.release)
    disk.hold("sync")
    scheduler.begin_store(keys(0, 3))
    assert scheduler.poll().success
    assert scheduler.hits(keys(0, 3)) == [False] * 3
    disk.release()
    scheduler.tier.drain_jobs()
    assert scheduler.hits(keys(0, 3)) == [True] * 3


@pytest.mark.short_deadline
@pytest.mark.timeout(60)
def test_a_request_recomputes_when_the_catalog_never_answers(serve, monkeypatch, request):
    scheduler = serve({"io_timeout_s": 1})
    answer = threading.Event()
    request.addfinalizer(answer.set)
    scheduler.store(keys(0, 1))
    monkeypatch.setattr(scheduler.tier._chunks, "refresh", answer.wait)
    assert scheduler.hits(keys(0, 2)) == [True, False]


def test_the_stores_of_one_step_share_a_sync(serve):
    disk = WatchedDisk()
    scheduler = serve({"_machine": Machine(disk)})
    for conversation in range(4):
        scheduler.begin_store(keys(conversation, 2))
        time.sleep(0.02)
    scheduler.tier.drain_jobs()
    assert len(scheduler.tier.get_finished_jobs()) == 4
    assert disk.calls.count("sync") == 1


@pytest.mark.parametrize("call", range(5))
def test_a_store_that_fails_at_any_call_leaves_a_miss_and_can_be_repeated(serve, call):
    disk = FailingDisk()
    scheduler = serve({"_machine": Machine(disk)})
    scheduler.store(keys(0, 1))
    disk.at = len(disk.calls) + call  # Three writes, the sync and the commit.
    scheduler.store(keys(0, 4)[1:], scheduler.request(keys(0, 4)))
    assert disk.fired
    assert scheduler.hits(keys(0, 4)) == [True, False, False, False]
    assert scheduler.store(keys(0, 4))
    assert scheduler.load(keys(0, 4)) == keys(0, 4)
    scheduler.hits(keys(9, 1))  # A miss waits for the refreshes before it.
    invariants.check(scheduler.tier._chunks._manager)


def test_a_failed_store_never_reads_vllms_memory_later(serve):
    disk = FailingDisk()
    scheduler = serve({"_machine": Machine(disk)})
    scheduler.store(keys(0, 1))
    disk.at = len(disk.calls)
    disk.lasting = True
    assert not scheduler.store(keys(1, 3))
    disk.at = None
    assert scheduler.store(keys(2, 3))
    assert scheduler.hits(keys(1, 3)) == [False] * 3


def test_start_up_says_what_to_set(serve, imitation, monkeypatch, caplog):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    serve(cache={"prefix_caching_hash_algo": "xxhash"})
    assert "set PYTHONHASHSEED=0" in caplog.text
    with pytest.raises(ConfigError, match="did you mean 'directory'"):
        serve({"directroy": "x"})
    with pytest.raises(ConfigError, match="identity_text"):
        serve(lora=object())
    imitation.__version__ = "0.31.2"
    with pytest.raises(ConfigError, match=r"supports vLLM 0\.32, .* this is 0\.31"):
        serve()


def test_a_newer_vllm_runs_with_one_warning_or_is_told_what_is_missing(serve, imitation, monkeypatch, caplog):
    serve().store(keys(0, 1))
    imitation.__version__ = "0.100.0rc1"
    newer = serve()
    assert caplog.text.count("This is 0.100.0rc1") == 1
    assert newer.hits(keys(0, 1)) == [False] and newer.store(keys(0, 1)) and newer.load(keys(0, 1))
    with pytest.raises(ConfigError, match="has no attribute 'to_dict'"):
        serve(model={"hf_config": object()})
    tier = type(newer.tier)
    with monkeypatch.context() as patch:
        patch.setattr(tier.__base__, "lookup", lambda self, keys, req_context, group: None)
        with pytest.raises(ConfigError, match=r"lookup now takes \(self, keys, req_context, group\)"):
            serve()
    monkeypatch.setattr(
        sys.modules["vllm.v1.kv_offload.tiering.base"], "TransferJob", lambda job_id, keys, req_context: None
    )
    with pytest.raises(ConfigError, match=r"vLLM 0\.100\.0rc1 has changed .*: TransferJob\.chunk_ids is missing\."):
        serve()


def test_stats_counts_the_tokens_that_the_tier_was_asked_for(serve, run, directory):
    scheduler = serve()
    first = scheduler.request(keys(0, 4))
    scheduler.hits(keys(0, 4), first)
    scheduler.store(keys(0, 4), first)
    scheduler.tier.on_request_finished(first)
    second = scheduler.request(keys(0, 6))
    scheduler.hits(keys(0, 6)[1:], second)  # vLLM has the first chunk itself.
    scheduler.load(keys(0, 4)[1:], second)
    scheduler.tier.shutdown()
    report = run("stats", directory)
    assert (report["requests"], report["reused_tokens"], report["read_tokens"]) == (2, 3 * 16, 6 * 16)


def test_a_load_for_which_vllm_has_no_memory_moves_nothing_and_succeeds(serve):
    scheduler = serve()
    scheduler.tier.submit_load(SimpleNamespace(job_id=3, materialize=lambda: False))
    result = scheduler.finish()
    assert (result.job_id, result.success, result.transfer_bytes) == (3, True, 0)
