"""Damage gives a shorter exact hit, and parking again heals it."""

import contextlib
import os
import random
import shutil
import sqlite3
import sys
import time

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from strata_tiers import ConfigError, StorageError
from strata_tiers.blocks.disk_jobs import Outcome
from strata_tiers.blocks.keys import CHUNK as CHUNK_KIND
from strata_tiers.blocks.keys import STATE
from strata_tiers.blocks.moves import Move
from strata_tiers.blocks.promotion import Load
from strata_tiers.tiers.catalog import Catalog, is_damage
from strata_tiers.tiers.directory import CATALOG, SET_ASIDE, slab_path
from strata_tiers.tiers.slabs import split
from strata_tiers.transfer import portable
from strata_tiers.transfer.machine import Machine
from strata_tiers.upkeep.directory import DirectoryPlace
from strata_tiers.upkeep.pruning import DropKeys

from ..support.disks import GatedDisk, flip, overwrite
from ..support.engine import BLOCK, CHUNK, EVERYTHING, HYBRID, Engine, stepped, tokens

CORRUPTIONS = int(os.environ.get("STRATA_TEST_CORRUPTIONS", "150"))
IDS = tokens(10 * CHUNK)
MODES = ["mapped", "direct", "auto"]
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="Windows does not let an open file be removed or cut")


def place(engine, position, kind=CHUNK_KIND):
    """The file and offset of the last entry of a kind that ends at a position."""
    records = engine.shared.store.records.values()
    matching = [record for record in records if record.kind == kind and record.position == position]
    slab, index = split(matching[-1].slots[0])
    return slab_path(engine.config.directory, slab), index * BLOCK


def read(path, offset):
    return path.read_bytes()[offset : offset + BLOCK]


def swap(path, offset):
    """Exchanges the block at the offset with the next block."""
    overwrite(path, offset, read(path, offset + BLOCK) + read(path, offset))


def replace(path, offset):
    """Puts another file of the same size in the slab's place, with garbage from the offset on."""
    path.with_name("new").write_bytes(path.read_bytes()[:offset].ljust(path.stat().st_size, b"x"))
    path.with_name("new").replace(path)


DAMAGE = {
    "flipped bit": flip,
    "zeroed page": lambda path, offset: overwrite(path, offset, bytes(BLOCK)),
    "swapped blocks": swap,
    "truncated slab": lambda path, offset: os.truncate(path, offset + 100),
    "replaced slab": replace,
    "deleted slab": lambda path, offset: path.unlink(),
}


@pytest.mark.parametrize("live", [False, pytest.param(True, marks=posix_only)], ids=["closed", "live"])
@pytest.mark.parametrize("disk_io", MODES)
@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_shortens_the_hit_and_parking_heals_it(start, damage, disk_io, live, caplog):
    engine = start(disk_io=disk_io, ram=0)
    engine.park(IDS).wait()
    assert engine.reach(IDS) == len(IDS)
    where = place(engine, 5 * CHUNK)
    if not live:
        engine.close()
    DAMAGE[damage](*where)
    if not live:
        engine = start(disk_io=disk_io, ram=0)
    reach = engine.reach(IDS)
    if live and damage in ("replaced slab", "deleted slab"):
        assert reach == len(IDS)  # The open file is still whole. The next write notices that it has lost its name.
        engine.park(tokens(5, 1)).wait()
        reach = engine.reach(IDS)
    assert reach == (0 if damage == "deleted slab" else 4 * CHUNK)
    assert 1 <= len(caplog.records) <= 2
    engine.park(IDS).wait()
    engine.close()
    assert start(disk_io=disk_io).reach(IDS) == len(IDS)


def test_parking_heals_damage_that_no_restore_has_met(start):
    with start() as engine:
        engine.park(IDS).wait()
        flip(*place(engine, 3 * CHUNK))
    with start() as engine:
        assert engine.park(IDS).usage.written_bytes == 8 * BLOCK
    assert start().reach(IDS) == len(IDS)


def test_without_the_checksum_a_flipped_bit_is_caught_by_the_tests(start, monkeypatch):
    monkeypatch.setattr(portable, "MISMATCH", portable.DONE)
    engine = start(machine=stepped(), ram=0)
    engine.park(IDS).wait()
    flip(*place(engine, CHUNK))
    with pytest.raises(AssertionError):
        engine.reach(IDS)


def test_the_state_is_the_shorter_matchs_own(start):
    engine = start(HYBRID, ram=0)
    for length in (40, 100, 150):
        engine.park(IDS[:length]).wait()
    for position, kind, expected in [(150, STATE, 100), (5 * CHUNK, CHUNK_KIND, 40), (40, STATE, 0)]:
        flip(*place(engine, position, kind))
        restored = engine.restore(IDS)
        assert (restored.tokens, restored.reason) == (expected, "damaged")


def test_after_damage_another_branch_is_restored_whole(start):
    engine = start(ram=0)
    engine.park(IDS[:100], variant=1).wait()
    engine.park(IDS, variant=2).wait()
    flip(*place(engine, 3 * CHUNK))
    assert engine.reach(IDS, variant=1) == 100


@pytest.mark.timeout(0)
@pytest.mark.parametrize("seed", [0, 1])
def test_random_corruption_never_gives_a_wrong_byte(tmp_path, seed):
    conversations = [tokens(40, 1) + tokens(30, number) for number in range(3)]
    with Engine(tmp_path / "clean", EVERYTHING, disk=150 * BLOCK) as engine:
        for ids in conversations:
            engine.park(ids[:45])
            engine.park(ids)
    rng = random.Random(seed)
    directory = tmp_path / "kv"
    shortened = 0

    def scribble(path, offset):
        overwrite(path, offset, rng.randbytes(rng.choice([8, 1024])))

    for _ in range(CORRUPTIONS // 2):
        shutil.rmtree(directory, ignore_errors=True)
        shutil.copytree(tmp_path / "clean", directory)
        files = [directory / CATALOG, *directory.glob("*.slab")]
        candidates = files[: rng.choice([1, 9])]  # Half of the time, the catalog is the only candidate.
        path = rng.choice(candidates)
        offset = rng.randrange(path.stat().st_size)
        corrupt = rng.choice([flip, flip, os.truncate, scribble])
        corrupt(path, offset)
        with Engine(directory, EVERYTHING, disk=150 * BLOCK, disk_io=rng.choice(MODES)) as engine:
            if sum(engine.reach(ids) for ids in conversations) < 3 * 70:
                shortened += 1
            ids = rng.choice(conversations)
            engine.park(ids)
        with Engine(directory, EVERYTHING, disk=150 * BLOCK) as engine:
            assert engine.reach(ids) == 70
            engine.check()
    assert shortened > CORRUPTIONS // 8
    print(f"{CORRUPTIONS // 2} corruptions, {shortened} of which shortened a hit")


@pytest.mark.parametrize("live", [False, pytest.param(True, marks=posix_only)], ids=["closed", "live"])
@pytest.mark.parametrize("damage", ["garbage", "missing", "empty"])
def test_a_bad_catalog_is_set_aside_with_one_message(start, directory, damage, live, caplog):
    engine = start()
    engine.park(IDS).wait()
    if not live:
        engine.close()
    if damage == "missing":
        (directory / CATALOG).unlink()
    elif damage == "garbage":
        (directory / CATALOG).write_bytes(b"not a database" * 300)
    else:
        (directory / CATALOG).write_bytes(b"")
    if not live:
        engine = start()
    assert engine.reach(IDS) == 0
    assert [("catalog" in record.message) for record in caplog.records] == [True]
    if damage == "garbage":
        assert (directory / SET_ASIDE).exists()
    engine.park(IDS).wait()
    assert start().reach(IDS) == len(IDS)


@pytest.mark.parametrize(
    ("offset", "data"), [(18, b"\5"), (19, b"\5"), (18, b"\2\2"), (28, b"\x7f"), (52, bytes(4)), (56, b"\0\0\0\2")]
)
def test_no_damage_to_sqlites_own_header_is_for_good(start, directory, offset, data):
    """The header has the file format's versions at 18 and 19, the count of pages at 28, the largest root page at 52
    and the text encoding at 56."""
    with start() as engine:
        engine.park(IDS[:20])
    overwrite(directory / CATALOG, offset, data)
    with start() as engine:
        engine.park(IDS).wait()
    assert start().reach(IDS) == len(IDS)


def test_only_a_bad_disk_or_a_lock_is_not_taken_for_damage():
    def error(code):
        made = sqlite3.OperationalError()
        made.sqlite_errorcode = code
        return made

    for code in (sqlite3.SQLITE_TOOBIG, sqlite3.SQLITE_MISMATCH, sqlite3.SQLITE_SCHEMA):
        assert is_damage(error(code))
    for code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_FSYNC, sqlite3.SQLITE_BUSY):
        assert not is_damage(error(code))


@posix_only
def test_the_whole_directory_may_vanish(start, directory):
    engine = start()
    engine.park(IDS).wait()
    shutil.rmtree(directory)
    engine.park(IDS).wait()
    assert start().reach(IDS) == len(IDS)
    assert directory.stat().st_mode & 0o077 == 0


CHANGES = ["sequence = ?", "record = ?", "record = record || ?", "record = substr(record, 1, length(?))"]
SQL_VALUES = st.none() | st.integers(-(2**63), 2**63 - 1) | st.floats() | st.text(max_size=9) | st.binary(max_size=40)


@settings(max_examples=60, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(row=st.integers(0, 30), change=st.sampled_from(CHANGES), value=SQL_VALUES)
def test_garbage_in_a_catalog_row(tmp_path_factory, row, change, value):
    directory = tmp_path_factory.mktemp("garbage")
    with Engine(directory, HYBRID) as engine:
        engine.park(IDS[:40])
        engine.park(IDS)
    with (
        contextlib.closing(sqlite3.connect(directory / CATALOG)) as catalog,
        catalog,
        contextlib.suppress(sqlite3.IntegrityError),
    ):
        rows = [sequence for (sequence,) in catalog.execute("SELECT sequence FROM entries")]
        catalog.execute(f"UPDATE entries SET {change} WHERE sequence = ?", (value, rows[row % len(rows)]))
    with Engine(directory, HYBRID) as engine:
        assert engine.reach(IDS) in (0, 40, len(IDS))
        engine.park(IDS).wait()
        engine.check()
    with Engine(directory, HYBRID) as engine:
        assert engine.reach(IDS) == len(IDS)


def contents(directory):
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in directory.iterdir()}


def test_a_newer_format_is_refused_and_left_untouched(start, directory):
    start().close()
    with contextlib.closing(Catalog(directory / CATALOG)) as catalog:
        catalog._put_meta("version", b"99")
    (directory / "a-file-of-version-2").write_text("")
    before = contents(directory)
    with pytest.raises(ConfigError, match="format version 99"):
        start()
    assert contents(directory) == before


def test_a_damaged_version_number_does_not_pass_for_a_newer_format(start, directory):
    start().close()
    with contextlib.closing(sqlite3.connect(directory / CATALOG)) as catalog, catalog:
        catalog.execute("UPDATE meta SET value = ? WHERE name = 'version'", (b"3",))
    assert start().park(IDS).tokens == len(IDS)


def test_someone_elses_directory_is_refused_and_left_untouched(start, directory):
    directory.mkdir()
    (directory / "thesis.tex").write_text("years of work")
    contents_before = contents(directory)
    mode_before = directory.stat().st_mode
    with pytest.raises(ConfigError, match=r"thesis\.tex"):
        start()
    assert contents(directory) == contents_before
    assert directory.stat().st_mode == mode_before


@pytest.mark.short_deadline
def test_a_read_that_never_returns_is_given_up_and_its_buffer_is_not_reused(start, copier):
    with start() as engine:
        engine.park(IDS).wait()
        _, stuck_offset = place(engine, 5 * CHUNK)
    disk = GatedDisk()
    disk.hold("read", lambda file, offset, buffer: offset == stuck_offset)
    engine = start(machine=Machine(disk, copier), io_timeout_s=1, ram=16 * BLOCK)
    restored = engine.restore(IDS)
    assert (restored.tokens, restored.reason) == (4 * CHUNK, "timeout")
    other = tokens(15 * CHUNK, 1)
    engine.park(other)
    disk.release()
    time.sleep(0.1)
    assert engine.reach(other) == len(other)
    assert engine.reach(IDS) == len(IDS)
    assert engine.shared.pool.retired_blocks == 1


@pytest.mark.parametrize("call", ["write", "sync"])
@pytest.mark.short_deadline
def test_a_write_that_never_returns_raises_only_from_wait(start, call, copier):
    disk = GatedDisk()
    disk.hold(call)
    engine = start(machine=Machine(disk, copier), io_timeout_s=0.1, ram=16 * BLOCK)
    engine.check_at_end = False
    long = tokens(40 * CHUNK)
    parked = engine.park(long)
    assert 0 < parked.tokens == engine.reach(long) < len(long)
    with pytest.raises(StorageError, match=r"timed out|not answered"):
        parked.wait()
    assert engine.close().unsaved_bytes > 0
    disk.release()


def test_a_running_engine_outlives_an_upgrade_of_its_directory(start, directory):
    engine = start()
    with contextlib.closing(Catalog(directory / CATALOG)) as catalog:
        catalog.prepare_for_writing()
        catalog._put_meta("version", b"99")
    parked = engine.park(IDS)
    assert engine.reach(IDS) == len(IDS)
    with pytest.raises(StorageError, match="format version 99"):
        parked.wait()


@posix_only
def test_a_block_that_another_process_moved_is_not_taken_for_damage(start, directory):
    engine = start(ram=0)
    for ids in (tokens(len(IDS), 1), IDS):
        engine.park(ids).wait()
    engine.cache.drop(tokens(1, 1))
    stale = [Move(entry) for entry in engine.shared.tree.entries.values() if entry.size]
    DirectoryPlace(directory).apply(DropKeys())
    assert {outcome for _, outcome in engine.manager.load(stale, Load()).failed} == {Outcome.MISS}
    assert engine.reach(IDS) == len(IDS)
    assert engine.stats().disk.refusals == {}
