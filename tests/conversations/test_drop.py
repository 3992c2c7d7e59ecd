"""`drop` is durable and seen by every process, and takes nothing from those who are reading."""

import pytest

from strata_tiers import StorageError
from strata_tiers.upkeep.directory import DirectorySnapshot

from ..support.disks import FailingDisk
from ..support.engine import BLOCK, CHUNK, stepped, tokens

IDS = tokens(40 * CHUNK)


@pytest.mark.parametrize("save", ["park", "shutdown"])
def test_it_is_gone_everywhere_when_drop_returns(start, directory, save):
    engine = start(save=save)
    other = start()
    engine.park(IDS).wait()
    assert other.reach(IDS) == len(IDS)  # The other cache now has the blocks in its RAM.
    assert engine.cache.drop(IDS[: 10 * CHUNK + 1]) == 30 * BLOCK
    assert DirectorySnapshot(directory).tree.blocks == 10
    assert engine.reach(IDS) == other.reach(IDS) == 10 * CHUNK


@pytest.mark.parametrize("saved", [True, False], ids=["saved", "dirty"])
@pytest.mark.parametrize("ram", [8, 256])
@pytest.mark.parametrize("elsewhere", [False, True], ids=["same cache", "another cache"])
def test_a_reader_keeps_its_rows_while_the_space_is_wanted(start, elsewhere, ram, saved):
    engine = start(ram=ram * BLOCK, disk=120 * BLOCK, save="shutdown")
    parked = engine.park(IDS)
    if saved or elsewhere:
        parked.wait()
    dropper = start(disk=120 * BLOCK) if elsewhere else engine
    with engine.cache.open([*IDS, 0]) as sequence:
        dropper.cache.drop(IDS[:1])
        assert start(disk=120 * BLOCK).reach(IDS) == engine.reach(IDS) == 0
        for seed in range(1, 9):
            dropper.park(tokens(20 * CHUNK, seed)).wait()
        rows = engine.rows(tokens(len(IDS), 99))  # Other bytes, for the read to overwrite.
        sequence.read(rows)
        assert all(rows[name].tobytes() == expected.tobytes() for name, expected in engine.rows(IDS).items())
    engine.close()
    assert start(disk=120 * BLOCK).reach(IDS) == 0


def test_a_reader_can_park_what_was_dropped_under_it(start):
    engine = start(ram=16 * BLOCK)
    engine.park(IDS).wait()
    with engine.cache.open([*IDS, 0]) as sequence:
        engine.cache.drop(IDS[:1])
        assert sequence.park(IDS).tokens == engine.reach(IDS) == len(IDS)


def test_a_drop_that_the_disk_refuses_says_so_and_is_made_up_later(start):
    disk = FailingDisk()
    engine = start(machine=stepped(disk))
    engine.park(IDS).wait()
    disk.at = len(disk.calls)
    with pytest.raises(StorageError, match="not yet from the directory"):
        engine.cache.drop(IDS[:1])
    assert engine.reach(IDS) == 0
    engine.close()
    assert start().reach(IDS) == 0
