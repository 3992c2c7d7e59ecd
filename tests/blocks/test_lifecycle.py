"""Start-up, save policies, shutdown and metrics."""

import time
from contextlib import closing

import numpy as np
import psutil
import pytest

from strata_tiers import Config, Identity, Usage
from strata_tiers.backend import Backend
from strata_tiers.stress import synthetic
from strata_tiers.transfer.machine import Machine

from ..support.disks import GatedDisk, WatchedDisk
from ..support.engine import BLOCK, CHUNK, stepped, tokens
from ..support.waiting import eventually


def test_opening_reads_no_payload_and_a_lookup_lists_no_directory(start, monkeypatch):
    start().park(tokens(500)).wait()
    disk = WatchedDisk()
    engine = start(machine=stepped(disk))
    assert "read" not in disk.calls
    with monkeypatch.context() as patch:
        for name in ("listdir", "scandir"):
            patch.delattr(f"os.{name}")
        assert engine.reach(tokens(500)) == 500


def test_the_most_recent_conversations_are_warmed(start):
    with start() as engine:
        for seed in range(4):
            engine.park(tokens(10 * CHUNK, seed))
    start(model="another").park(tokens(10 * CHUNK)).wait()
    engine = start(warm=True, ram=24 * BLOCK)
    engine.manager._warming.thread.join()
    came_from_disk = [engine.restore(tokens(10 * CHUNK, seed)).usage.disk_bytes > 0 for seed in (3, 2, 0)]
    assert came_from_disk == [False, False, True]


def test_the_latest_conversation_is_warmed_before_the_identity_is_known(start, directory):
    with start() as engine:
        for seed in range(2):
            engine.park(tokens(10 * CHUNK, seed))
    config = Config(directory, block=BLOCK, ram=64 * BLOCK)
    with closing(Backend(config)) as backend:
        notes = backend.blobs(Identity("not known yet"))
        notes.put(b"a note", b"which is newer")
        notes.wait()
        before = backend.stats().ram.used_bytes
        backend.warm_latest()
        backend.come_to_rest()
        assert backend.stats().ram.used_bytes - before == 10 * BLOCK


def test_warming_yields_to_requests(start):
    start().park(tokens(100)).wait()
    disk = WatchedDisk()
    engine = start(warm=True, machine=Machine(disk))
    with engine.manager.gate:
        time.sleep(0.6)
        assert "read" not in disk.calls
    eventually(lambda: engine.stats().ram.used_bytes == 7 * BLOCK)


@pytest.mark.parametrize("save", ["park", "idle", "shutdown"])
def test_when_saving_happens(start, save, monkeypatch):
    monkeypatch.setattr("strata_tiers.blocks.flusher.IDLE_S", 0.2)
    engine = start(save=save)
    with engine.manager.gate:  # The engine is busy.
        engine.park(tokens(100))
        if save == "park":
            eventually(lambda: not engine.stats().unsaved_bytes)
        else:
            time.sleep(0.6)
            assert engine.stats().unsaved_bytes == 100 * 256  # A token has 256 bytes of rows.
    if save == "idle":
        eventually(lambda: not engine.stats().unsaved_bytes)
    if save == "shutdown":
        time.sleep(0.6)
        assert engine.stats().disk_written_bytes == 0
    engine.close()
    assert start().reach(tokens(100)) == 100


@pytest.mark.short_deadline
def test_close_saves_the_newest_first_and_reports_the_rest(start, monkeypatch, caplog):
    monkeypatch.setattr("strata_tiers.blocks.write_back._BATCH_BLOCKS", 10)
    disk = GatedDisk()
    disk.hold("sync", lambda file: disk.calls.count("sync") > 1)
    engine = start(save="shutdown", engine_close_s=3, machine=Machine(disk))
    for seed in range(3):
        engine.park(tokens(10 * CHUNK, seed))
    closed = engine.close()
    assert (closed.unsaved_conversations, closed.unsaved_bytes) == (2, 20 * BLOCK)
    assert "not saved" in caplog.text
    assert [start().reach(tokens(10 * CHUNK, seed)) for seed in range(3)] == [0, 0, 10 * CHUNK]
    disk.release()


def test_a_burst_onto_a_slow_disk_is_all_there_after_close(start):
    disk = WatchedDisk()
    disk.before = lambda name, *arguments: time.sleep(0.003)
    with start(ram=16 * BLOCK, machine=Machine(disk)) as engine:
        assert [engine.park(tokens(100, seed)).tokens for seed in range(20)] == [100] * 20
    engine = start()
    assert [engine.reach(tokens(100, seed)) for seed in range(20)] == [100] * 20


def test_close_gives_back_threads_files_and_memory(start):
    process = psutil.Process()
    threads_before = process.num_threads()
    files_before = len(process.open_files())
    with start(ram="65MiB", block="1MiB", disk="1GiB") as engine:
        assert engine.shared.pool.arena.size == 65 << 20  # Not rounded up to a power of two.
        parked = engine.park(tokens(5000))
    eventually(lambda: process.num_threads() <= threads_before and len(process.open_files()) <= files_before)
    parked.wait()


def test_usage_and_tier_statistics(start):
    from prometheus_client import CollectorRegistry

    from strata_tiers.prometheus import CacheCollector

    engine = start(ram=16 * BLOCK)
    ids = tokens(10 * CHUNK)
    results = [engine.park(ids), engine.restore([*ids, 0]), engine.park(tokens(16 * CHUNK, 1))]
    results[-1].wait()
    results.append(engine.restore([*ids, 0]))
    stats = engine.stats()
    total = sum((result.usage for result in results), Usage())
    assert stats.usage == total
    assert (total.tokens_restored, total.ram_bytes, total.disk_bytes) == (320, 10 * BLOCK, 10 * BLOCK)
    assert total.written_bytes == stats.disk_written_bytes == stats.disk.used_bytes == 26 * BLOCK
    assert stats.ram.hits == 10
    assert stats.disk.hits == 10
    assert stats.ram.evictions == 20
    assert stats.ram.capacity_bytes == 16 * BLOCK
    assert total.restore_s > 0
    assert total.commit_s > 0

    engine.park(tokens(2000 * CHUNK, 2))
    registry = CollectorRegistry()
    registry.register(CacheCollector(engine.cache))
    assert registry.get_sample_value("strata_restored_tokens_total") == 320
    assert registry.get_sample_value("strata_tier_refusals_total", {"tier": "disk", "reason": "too_large"}) == 1
    engine.close()
    assert registry.get_sample_value("strata_restored_tokens_total") is None


def test_the_reference_model_at_its_real_sizes(start):
    layout = synthetic.reference_layout()
    ids = tokens(4600)
    token_bytes = 15_264
    state_bytes = 117_669_888 + 393_264
    assert sum(part.row_bytes // part.every for part in layout.per_token.values()) == token_bytes
    assert sum(part.row_bytes for part in layout.per_state.values()) == state_bytes
    settings = {"block": "2MiB", "ram": "64MiB", "disk": "1GiB", "vram": "16MiB"}
    with start(layout, **settings) as engine:
        parked = engine.park(ids[:2501], keep=True)
        engine.park(ids, base=parked)
    engine = start(synthetic.reference_layout(stages=2), machine=Machine(host_vram=True), **settings)
    assert engine.stats().disk.used_bytes <= 1.07 * (4600 * token_bytes + 2 * state_bytes)  # Padding is under 7%.
    assert engine.reach(ids) == 4600
    assert engine.restore([*ids[:3000], 1, 2]).tokens == 2501
    with engine.cache.open([*ids, 0], synthetic.blank_state(layout)) as sequence:
        expected = synthetic.part_rows(layout, "indexer1", engine.hashes(ids))
        out = np.zeros_like(expected)
        sequence.read({"indexer1": out})
    assert synthetic.same_bytes(out, expected)
