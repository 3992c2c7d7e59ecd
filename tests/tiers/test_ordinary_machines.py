"""Limits and habits of real machines that must not stop the cache, or its engine."""

import errno
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest

from strata_tiers import ConfigError
from strata_tiers.transfer.machine import Machine
from strata_tiers.transfer.native import load_core
from strata_tiers.transfer.portable import PortableCopier

from ..support.engine import BLOCK, CHUNK, Engine, tokens

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
on_posix = pytest.mark.skipif(os.name != "posix", reason="Windows cannot delete or rename open files")
DAY_NS = 86_400 * 10**9


@on_posix
def test_leases_hold_in_a_directory_that_was_deleted_under_the_cache(start, run, directory):
    engine = start(ram=16 * BLOCK)
    ids = tokens(100 * CHUNK)
    engine.park(tokens(20, 1)).wait()
    shutil.rmtree(directory)
    engine.park(ids).wait()
    with engine.cache.open([*ids, 0]) as sequence:
        assert run("prune", directory, "--max-size", "200KiB")["in_use"]
        rows = engine.rows(tokens(len(ids), 2))  # Other bytes, for the read to overwrite.
        sequence.read(rows)
    assert rows["k"].tobytes() == engine.rows(ids)["k"].tobytes()


@on_posix
@pytest.mark.parametrize("parks_elsewhere", [0, 1, 3])
def test_a_directory_may_be_swapped_for_a_copy_with_a_history_of_its_own(start, directory, parks_elsewhere):
    with start() as engine:
        engine.park(tokens(200))
    copy = shutil.copytree(directory, directory.with_name("copy"))
    elsewhere = range(10, 10 + parks_elsewhere)
    with start(directory=copy) as engine:
        for seed in elsewhere:
            engine.park(tokens(200, seed)).wait()
    with start() as engine:
        engine.park(tokens(200, 1)).wait()
        directory.rename(directory.with_name("old"))
        copy.rename(directory)
        for seed in (1, 2):
            engine.park(tokens(200, seed)).wait()
    engine = start()
    assert {engine.reach(tokens(200, seed)) for seed in (0, 1, 2, *elsewhere)} == {200}


@pytest.mark.parametrize("days", [365, -365])
def test_after_a_clock_jump_dates_and_the_order_of_use_are_right(start, run, directory, days):
    for seed, shift in enumerate([0, 0, days, 0, 0]):
        with start(machine=Machine(clock_ns=lambda shift=shift: time.time_ns() + shift * DAY_NS)) as engine:
            engine.park(tokens(10 + seed, seed))
    listed = run("ls", directory)["conversations"]
    assert [each["tokens"] for each in listed[:2]] == [14, 13]
    for each in listed:
        was_parked_in_the_past = each["tokens"] == 12 and days < 0
        if not was_parked_in_the_past:
            assert abs(each["used_at"] - time.time()) < 600


@pytest.mark.parametrize("command", [("prune", "--max-size", "300KiB"), ("rm", "--all")], ids=["prune", "rm"])
def test_upkeep_frees_space_on_a_full_disk(small_file_system, run, command):
    directory = small_file_system / "kv"
    with Engine(directory) as engine:
        for seed in range(5):
            engine.park(tokens(400, seed)).wait()
    with pytest.raises(OSError, match="No space"), open(small_file_system / "filler", "wb", buffering=0) as filler:
        while True:
            filler.write(bytes(4096))
    subcommand, *options = command
    assert run(subcommand, directory, *options)["directory_bytes"] <= 300 << 10
    with Engine(directory) as engine:
        assert engine.reach(tokens(400, 4)) == (400 if subcommand == "prune" else 0)


def test_a_read_only_mount_can_be_listed_and_verified(small_file_system, run):
    directory = small_file_system / "kv"
    with Engine(directory) as engine:
        engine.park(tokens(400))
    subprocess.run(["mount", "-o", "remount,ro", small_file_system], check=True)
    assert len(run("ls", directory)["conversations"]) == 1
    report = run("verify", directory)
    assert report["checked_bytes"] == 400 * 256
    assert report["damaged_entries"] == 0


@pytest.mark.skipif(os.name != "posix" or os.geteuid() != 0, reason="needs root")
def test_root_leaves_a_users_directory_to_that_user(start, run):
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        os.chown(directory, 12345, 12345)
        with start(directory=directory) as engine:
            engine.park(tokens(400)).wait()
            assert {path.stat().st_uid for path in directory.iterdir()} == {12345}
        run("prune", directory, "--max-size", "100KiB")
        assert {path.stat().st_uid for path in directory.iterdir()} == {12345}


@pytest.mark.parametrize("spare", [0, 1, 3])
def test_with_few_python_threads_it_opens_or_says_why(start, monkeypatch, copier, spare):
    start_thread = threading.Thread.start
    started = []

    def limited(thread):
        if len(started) >= spare:
            raise RuntimeError("can't start new thread")
        start_thread(thread)
        started.append(thread)

    start().park(tokens(400)).wait()
    monkeypatch.setattr(threading.Thread, "start", limited)
    try:
        engine = start(machine=Machine(copier=copier), warm=True)
    except ConfigError as error:
        is_portable = copier is PortableCopier or isinstance(load_core(), str)
        assert "cannot start a thread" in str(error)
        assert spare == 0 or is_portable
    else:
        engine.park(tokens(400, 1)).wait()
        assert engine.reach(tokens(400)) == 400


def test_other_programs_files_in_a_cache_are_left_alone(start, directory):
    with start() as engine:
        engine.park(tokens(50))
    strays = [directory / name for name in ("._strata-catalog.sqlite", ".gitignore", "strata-000001 copy.slab")]
    for path in strays:
        path.write_text("theirs")
    with start() as engine:
        assert engine.reach(tokens(50)) == 50
        engine.park(tokens(50, 1)).wait()
    assert [path.read_text() for path in strays] == ["theirs"] * 3


@on_linux
def test_the_portable_path_writes_where_direct_io_is_refused(start, monkeypatch):
    import fcntl

    def pwrite(fd, data, offset, real=os.pwrite):
        if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(fd, data, offset)

    monkeypatch.setattr(os, "pwrite", pwrite)
    start(machine=Machine(copier=PortableCopier), disk_io="direct").park(tokens(50)).wait()
    assert start().reach(tokens(50)) == 50


@on_linux
@pytest.mark.skipif(isinstance(load_core(), str), reason="no native core")
@pytest.mark.parametrize(("spare_mib", "outcome"), [(4, "cannot start a thread"), (100, "reached 20000")])
def test_a_lack_of_threads_never_aborts_the_process(spare_mib, outcome):
    program = f"""
import resource, psutil
from strata_tiers import ConfigError
from strata_tiers.transfer.native import load_core
from tests.support.engine import Engine, tokens
load_core()
ids = tokens(20_000)
before = resource.getrlimit(resource.RLIMIT_AS)
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + ({spare_mib} << 20), before[1]))
try:
    engine = Engine(None, ram="2MiB" if {spare_mib} < 10 else "8MiB")
except ConfigError as error:
    print(error)
else:
    resource.setrlimit(resource.RLIMIT_AS, before)
    assert psutil.Process().num_threads() < 32
    engine.park(ids)
    print("reached", engine.reach(ids))
"""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    command = ["sh", "-c", 'ulimit -s 8192; exec "$@"', "sh", sys.executable, "-c", program]  # Each thread's stack.
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert outcome in result.stdout
