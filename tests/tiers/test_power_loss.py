"""Power cuts at every step, and every system call failing in turn."""

import contextlib
import os
import random
import shutil

import pytest

from strata_tiers import StorageError
from strata_tiers.tiers.directory import bytes_used
from strata_tiers.transfer.machine import Machine
from strata_tiers.upkeep.directory import DirectoryPlace, DirectorySnapshot
from strata_tiers.upkeep.erasing import Erasing

from ..support.disks import FailingDisk, PowerCutDisk
from ..support.engine import BLOCK, CHUNK, HYBRID, Engine, stepped, tokens

CUTS = int(os.environ.get("STRATA_TEST_CUTS", "1"))
QUOTA = 80 * BLOCK  # Two slabs, and room for five of the conversations below.


def workload(directory, disk, promised, seed=0):
    """Parks in two turns, grows the slabs, evicts, closes, and shrinks. `promised` is what must survive by then."""

    def reopen(quota):
        return Engine(directory, HYBRID, machine=stepped(disk), disk=quota, ram=24 * BLOCK)

    with reopen(QUOTA) as engine:
        for number in range(7):
            ids = tokens(6 * CHUNK + 5, seed * 100 + number)
            del promised[:-6]  # The next park may evict older ones.
            for length in (3 * CHUNK + 9, len(ids)):
                with contextlib.suppress(StorageError):
                    parked = engine.park(ids[:length])
                    parked.wait()
                    promised.append(ids[: parked.tokens])
            engine.reach(promised[-1] if promised else ids)
        del promised[:-4]
        ids = tokens(50, seed * 100 + 99)
        parked = engine.park(ids)
        if not engine.close().unsaved_bytes and not engine.shared.refusals["disk"]:
            promised.append(ids)
    del promised[:-1]
    reopen(QUOTA // 2).close()


def assert_recovers(directory, promised):
    with Engine(directory, HYBRID, machine=stepped(), disk="auto") as engine:
        assert DirectorySnapshot(directory).damaged() == [], "the catalog names blocks that were not synced"
        assert [engine.reach(ids) for ids in promised] == [len(ids) for ids in promised]
        engine.come_to_rest()
        engine.check()


def cut_at_every_step(tmp_path, seed, disk_class=PowerCutDisk):
    """Runs the workload, and at each step checks a copy of what a power cut would leave. Returns the steps' names."""
    promised = []
    steps = []
    rng = random.Random(seed)

    def on_step(name):
        if steps and steps[-1] is None:  # After a failure, let the workload close.
            return
        steps.append(None)  # It stays None if the check fails.
        disk.cut(tmp_path / "after", rng)
        assert_recovers(tmp_path / "after", promised)
        steps[-1] = name

    shutil.rmtree(tmp_path / "kv", ignore_errors=True)
    disk = disk_class(tmp_path / "kv", on_step)
    workload(tmp_path / "kv", disk, promised, seed)
    return steps


@pytest.mark.timeout(0)
def test_a_power_cut_at_any_step_loses_nothing_acknowledged(tmp_path):
    steps = []
    while len(steps) < CUTS:
        steps += cut_at_every_step(tmp_path, len(steps))
    assert set(steps) == {"write", "sync", "create", "sync_directory", "shrink", "commit", "committed"}
    print(f"{len(steps)} power cuts")


@pytest.mark.parametrize("call", ["sync", "sync_directory"])
def test_without_the_sync_a_power_cut_is_caught(tmp_path, call):
    careless_disk = type("Careless", (PowerCutDisk,), {call: lambda *arguments: None})
    with pytest.raises(AssertionError, match="not synced"):
        cut_at_every_step(tmp_path, 0, careless_disk)


def short_workload(directory, disk, native):
    """Parks and restores three conversations, and returns those that must survive."""
    promised = []
    machine = Machine(disk, threads=False) if native else stepped(disk)
    with Engine(directory, HYBRID, machine=machine, disk=QUOTA, ram=6 * BLOCK) as engine:
        for ids in (tokens(20), tokens(70), tokens(40, 1)):
            with contextlib.suppress(StorageError):  # The only call that may raise.
                parked = engine.park(ids)
                parked.wait()
                promised.append(ids[: parked.tokens])
        for ids in promised:
            engine.reach(ids)
        # A read that fails drops its entry, which ends the promise.
        return [] if "damaged" in engine.stats().disk.refusals else promised


@pytest.mark.parametrize("native", [True, False], ids=["native", "portable"])
@pytest.mark.parametrize("lasting", [False, True], ids=["once", "lasting"])
@pytest.mark.parametrize("fault", ["ENOSPC", "EIO", "short"])
def test_every_call_fails_in_turn(tmp_path, fault, lasting, native):
    counter = FailingDisk()
    short_workload(tmp_path / "count", counter, native)
    assert {"read", "write", "sync", "create", "commit"} <= set(counter.calls)
    for number in range(len(counter.calls)):
        disk = FailingDisk(number, fault, lasting)
        promised = short_workload(tmp_path / str(number), disk, native)
        assert disk.fired
        assert_recovers(tmp_path / str(number), promised)
        if fault == "short" and not lasting:
            assert len(promised) == 3


def test_a_failing_disk_costs_one_line_and_works_again_afterwards(start, caplog):
    disk = FailingDisk()
    engine = start(machine=stepped(disk))
    engine.park(tokens(5)).wait()
    disk.at = len(disk.calls)
    disk.lasting = True
    parks = [engine.park(tokens(50, seed)) for seed in range(1, 4)]
    for seed, parked in enumerate(parks, 1):
        assert engine.reach(tokens(50, seed)) == 50
        with pytest.raises(StorageError, match="Input/output error"):
            parked.wait()
    assert len(caplog.records) == 1
    disk.at = None
    parks[0].wait()
    assert start().reach(tokens(50, 1)) == 50


def test_a_really_full_file_system(small_file_system):
    directory = small_file_system / "kv"
    filler = small_file_system / "filler"
    with Engine(directory, disk="16MiB") as engine:
        for seed in range(30):  # Several times what the file system holds: the slabs that fit turn over.
            engine.park(tokens(400, seed)).wait()
        assert engine.stats().disk.refusals.keys() == {"full"}
        with pytest.raises(OSError, match="No space"):
            filler.write_bytes(bytes(1 << 20))
        parked = engine.park(tokens(400, 100))
        with pytest.raises(StorageError, match=r"full|No space"):
            parked.wait()
        assert engine.reach(tokens(400, 100)) == 400
        with Engine(directory, disk="16MiB") as newcomer:
            assert newcomer.reach(tokens(400, 29)) == 400
        filler.unlink()
        parked.wait()
    with Engine(directory, disk="16MiB") as engine:
        assert engine.reach(tokens(400, 100)) == 400
    DirectoryPlace(directory).apply(Erasing(everything=True))
    assert bytes_used(directory) < 32 << 10
