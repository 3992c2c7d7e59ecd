"""Quotas, recency and write volume."""

import threading

import pytest

from strata_tiers import Layout
from strata_tiers.tiers.directory import bytes_used
from strata_tiers.tiers.lease_file import Leased
from strata_tiers.transfer.machine import Machine
from strata_tiers.transfer.portable import PortableCopier

from ..support.disks import GatedDisk
from ..support.engine import ATTENTION, AWKWARD, BLOCK, CHUNK, HYBRID, WITH_DRAFT, tokens

SMALL = 70 * BLOCK  # Room for 47 blocks.


def real_bytes(directory):
    """The directory's size as the file system tells it: each file's length or its allocation, whichever is larger."""
    files = [path.stat() for path in directory.iterdir() if path.suffix != ".lock"]  # On Windows those come and go.
    sizes = [(file.st_size, getattr(file, "st_blocks", 0) * 512) for file in files]
    return sum(map(max, sizes))


def conversation(seed, chunks=10):
    return tokens(chunks * CHUNK, seed)


@pytest.mark.parametrize("where", [{"disk": SMALL}, {"directory": None, "ram": 52 * BLOCK}], ids=["disk", "memory"])
def test_the_least_recently_used_goes_first_and_from_its_end(start, where):
    engine = start(**where)
    for seed in range(4):
        engine.park(conversation(seed)).wait()
    engine.reach(conversation(0))
    if "disk" in where:
        engine.close()
        engine = start(**where)
    engine.park(conversation(4)).wait()
    reaches = [engine.reach(conversation(seed)) for seed in range(5)]
    least_recent = reaches.pop(1)
    assert 0 < least_recent < 10 * CHUNK
    assert reaches == [10 * CHUNK] * 4


def test_ten_quotas_by_three_models_over_five_restarts(start, directory):
    quota = 200 * BLOCK
    seed = 0
    for _ in range(5):
        engines = [
            start(layout, name, disk=quota) for name, layout in zip("abc", (ATTENTION, HYBRID, AWKWARD), strict=True)
        ]
        for _ in range(10):
            for engine in engines:
                seed += 1
                engine.park(conversation(seed)).wait()
                assert real_bytes(directory) <= quota
        latest = [engine.reach(conversation(seed - 2 + index)) for index, engine in enumerate(engines)]
        assert latest == [10 * CHUNK] * 3
        assert engines[0].reach(conversation(seed - 29)) == 0  # The first of the 30 parks since the restart.
        for engine in engines:
            engine.check()
            engine.close()
    assert real_bytes(directory) > 0.6 * quota


def test_the_quota_covers_a_catalog_that_is_as_large_as_the_rows(start, directory):
    start(disk=300 * BLOCK).park(conversation(0, 200)).wait()
    engine = start(Layout({"k": ((4,), "uint8")}), disk=300 * BLOCK)
    for seed in range(30):
        ids = tokens(10_000, seed)
        parked = engine.park(ids)
        parked.wait()
        assert parked.tokens == 10_000
        assert real_bytes(directory) <= 300 * BLOCK
    assert engine.reach(ids) == 10_000


@pytest.mark.parametrize("eviction", ["lru", "adaptive"])
def test_new_parks_survive_in_a_store_of_old_favourites(start, eviction):
    engine = start(disk=SMALL, eviction=eviction)
    for seed in [*range(5)] * 5:
        engine.park(conversation(seed)).wait()
        engine.reach(conversation(seed))
    for seed in range(10, 14):
        engine.park(conversation(seed, 8)).wait()
    assert [engine.reach(conversation(seed, 8)) for seed in range(10, 14)] == [8 * CHUNK] * 4


def test_what_does_not_fit_is_cut_to_the_longest_prefix_that_does(start):
    ids = conversation(0, 100)
    with start(disk=SMALL, ram=8 * BLOCK) as engine:
        kept = engine.park(ids).tokens
        assert engine.stats().disk.refusals == {"too_large": 1}
    assert 40 * CHUNK < kept == start(disk=SMALL).reach(ids)


def test_a_hybrid_that_does_not_fit_keeps_its_earlier_checkpoint(start):
    engine = start(HYBRID, disk=SMALL)
    ids = conversation(0, 100)
    engine.park(ids[:200])
    parked = engine.park(ids)
    assert parked.tokens == 200
    assert parked.usage.written_bytes == 0
    assert engine.reach(ids) == 200


def test_rows_without_a_state_go_before_anything_older(start):
    engine = start(HYBRID, disk=SMALL)
    engine.park(conversation(0)).wait()
    engine.park(conversation(1, 25), state=False).wait()
    engine.park(conversation(2, 20)).wait()
    assert engine.reach(conversation(0)) == 10 * CHUNK


@pytest.mark.parametrize("layout", [ATTENTION, HYBRID], ids=["attention", "hybrid"])
def test_dead_copies_do_not_flush_useful_entries(start, layout):
    engine = start(layout, disk=100 * BLOCK)
    useful = conversation(1)
    ids = conversation(2)
    engine.park(useful).wait()
    for request in range(30):
        ids[40] = 60_000 + request
        restored = engine.restore(ids)
        if request > 0:
            assert restored.matched == 40
            assert restored.reason == ("no_state" if layout.per_state else "diverged")
        engine.park(ids).wait()
    assert engine.reach(useful) == engine.reach(ids) == 10 * CHUNK


@pytest.mark.parametrize("processes", [1, 2])
def test_parking_never_evicts_what_is_being_restored(start, processes):
    old = conversation(0, 20)
    disk = GatedDisk()
    with start(disk=SMALL) as engine:
        engine.park(old)
        engine.park(conversation(1, 20))
    reader = start(disk=SMALL, machine=Machine(disk, lambda disk: PortableCopier(disk, 30)))
    writer = reader if processes == 1 else start(disk=SMALL)
    disk.hold("read")
    reaches = []
    thread = threading.Thread(target=lambda: reaches.append(reader.reach(old)))
    thread.start()
    assert disk.reached.wait(30)
    for seed in (2, 3):
        writer.park(conversation(seed, 20)).wait()
    disk.release()
    thread.join()
    assert reaches == [20 * CHUNK] == [writer.reach(conversation(3, 20))]


def test_a_park_waits_for_room_that_a_live_sequence_holds(start):
    holder = start(disk=SMALL)
    other = start(disk=SMALL)
    holder.park(conversation(0, 35)).wait()
    sequence = holder.cache.open([*conversation(0, 35), 0])
    parked = other.park(conversation(1, 35))
    waiter = threading.Thread(target=parked.wait)
    waiter.start()
    waiter.join(0.3)
    assert waiter.is_alive()
    assert holder.reach(conversation(0, 35)) == 35 * CHUNK
    sequence.close()
    waiter.join()
    assert start(disk=SMALL).reach(conversation(1, 35)) == 35 * CHUNK


def test_abandoned_lookups_leave_no_lease(start):
    engine = start()
    ids = tokens(20)
    engine.park(ids).wait()
    for _ in range(1000):
        engine.restore(ids)
    engine.check()
    assert engine.shared.leased() == Leased()


@pytest.mark.parametrize("layout", [ATTENTION, WITH_DRAFT, HYBRID], ids=["attention", "draft", "hybrid"])
def test_a_hundred_growing_turns_write_about_the_final_size(start, layout):
    engine = start(layout, disk="16MiB")
    ids = tokens(100 * 75)
    parked = None
    for end in range(75, len(ids) + 1, 75):
        parked = engine.park(ids[:end], base=parked)
        parked.wait()
    rows = len(ids) * sum(part.row_bytes for part in layout.per_token.values())
    states = sum(part.row_bytes for part in layout.per_state.values())
    assert rows <= engine.stats().disk_written_bytes - 100 * states <= 1.2 * rows
    engine.close()
    spare_blocks = 2
    if states:
        spare_blocks += 12  # Six checkpoints stay, of two blocks each.
    assert start(layout, disk="16MiB").stats().disk.used_bytes <= rows + spare_blocks * BLOCK


def test_a_lower_quota_shrinks_the_directory_and_keeps_the_newest(start, directory):
    with start() as engine:
        for seed in range(20):
            engine.park(conversation(seed)).wait()
    start(disk=SMALL).close()
    assert bytes_used(directory) <= SMALL
    engine = start(disk="auto")
    assert engine.stats().disk.capacity_bytes == SMALL
    assert [engine.reach(conversation(seed)) for seed in (0, 16, 17, 18, 19)] == [0, *[10 * CHUNK] * 4]


def test_the_block_size_is_the_creators(start):
    start(block=2 * BLOCK).park(tokens(100)).wait()
    engine = start()
    assert engine.manager.block_bytes == 2 * BLOCK
    assert engine.reach(tokens(100)) == 100
