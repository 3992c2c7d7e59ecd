"""A call's work follows its own size. These count Python's calls, and bench/scaling.py takes the times."""

import pytest

from ..support.calls import calls_in
from ..support.disks import FailingDisk
from ..support.engine import ATTENTION, BLOCK, CHUNK, HYBRID, WITH_DRAFT, stepped, tokens

SYSTEM = tokens(3 * CHUNK + 5)


def assert_flat(cost, small, large):
    """Asserts that `cost(size)` hardly grows from the small size to the large one."""
    assert cost(large) <= 1.5 * cost(small)


@pytest.mark.parametrize("layout", [ATTENTION, HYBRID, WITH_DRAFT], ids=["attention", "hybrid", "draft"])
def test_conversations_under_one_system_prompt(start, layout):
    def cost(count):
        engine = start(layout, directory=None, ram="32MiB")
        for seed in range(1, count):
            engine.park(SYSTEM + tokens(20, seed))
        engine.reach(SYSTEM + tokens(20, 1))
        new = [SYSTEM + tokens(20, count + seed) for seed in range(5)]

        def three_calls_for_each():
            for ids in new:
                engine.reach(ids)
                engine.park(ids)
                engine.reach(ids)

        return calls_in(three_calls_for_each)

    assert_flat(cost, 50, 500)


@pytest.mark.parametrize("call", ["lookup", "stats"])
def test_a_call_after_another_process_removed_something(start, tmp_path, monkeypatch, call):
    def cost(blocks):
        engine = start(directory=tmp_path / str(blocks), disk="64MiB", machine=stepped())
        other = start(directory=tmp_path / str(blocks), disk="64MiB", machine=stepped())
        for ids in (tokens(blocks * CHUNK), tokens(CHUNK, 1)):
            other.park(ids).wait()
        assert engine.reach(tokens(CHUNK, 1))
        other.cache.drop(tokens(CHUNK, 1))
        with monkeypatch.context() as patch:
            patch.delattr("strata_tiers.tiers.catalog.Catalog.sequences")  # One call, but it reads every row.
            if call == "stats":
                return calls_in(engine.stats)
            return calls_in(lambda: engine.reach(tokens(CHUNK, 1)))

    assert_flat(cost, 200, 2000)


@pytest.mark.parametrize("disk_works", [True, False], ids=["saving at shutdown", "failed disk"])
def test_dirty_blocks(start, tmp_path, disk_works):
    def cost(count):
        ram = count * 10 * BLOCK
        if disk_works:
            ram *= 2
        disk = FailingDisk(lasting=True)
        machine = stepped(disk)
        engine = start(directory=tmp_path / str(count), ram=ram, disk="64MiB", save="shutdown", machine=machine)
        disk.at = None if disk_works else 0
        for seed in range(count + 1):
            engine.park(tokens(10 * CHUNK, seed))
        assert engine.stats().unsaved_bytes > 8 * count * BLOCK

        def one_more_request():
            ids = tokens(10 * CHUNK, 10**6)
            engine.park(ids)
            engine.reach(ids)
            engine.stats()

        return calls_in(one_more_request)

    assert_flat(cost, 70, 700)
