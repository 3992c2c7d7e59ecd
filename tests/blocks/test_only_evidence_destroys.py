"""Data goes because a checksum or a seal failed, never because a call did."""

import errno
import sqlite3
import subprocess
import sys
from pathlib import PurePosixPath, PureWindowsPath

import pytest

from strata_tiers import UsageError
from strata_tiers.tiers.catalog import uri_of
from strata_tiers.tiers.disk import Disk
from strata_tiers.transfer.machine import Machine

from ..support.engine import BLOCK, CHUNK, tokens

IDS = tokens(10 * CHUNK)


class Unreadable(Disk):
    """While `error` is set to an errno, every read fails with it."""

    error = 0

    def read(self, *arguments):
        if self.error:
            raise OSError(self.error, "a passing fault")
        return super().read(*arguments)


def test_a_shortage_of_memory_while_opening(start, directory):
    long = tokens(3000 * CHUNK)
    with start(disk="64MiB") as engine:
        engine.park(long)
    program = (
        "import sqlite3, sys; from tests.support.engine import Engine;"
        "sqlite3.connect(':memory:').execute('PRAGMA hard_heap_limit=1500000');"
        "Engine(sys.argv[1], disk='64MiB').close()"
    )
    result = subprocess.run([sys.executable, "-c", program, directory], capture_output=True, text=True, check=True)
    assert "out of memory" in result.stderr
    assert start(disk="64MiB").reach(long) == len(long)


@pytest.mark.parametrize("error", [MemoryError(), sqlite3.ProgrammingError("closed"), "invalid authority"], ids=repr)
def test_a_catalog_that_cannot_be_opened(start, monkeypatch, error):
    with start() as engine:
        engine.park(IDS)
    connect = sqlite3.connect

    def failing(*arguments, **keywords):
        if isinstance(error, str):
            connect("file://server/share/catalog", uri=True)
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(sqlite3, "connect", failing)
        with start() as engine:
            assert engine.reach(IDS) == 0
    assert start().reach(IDS) == len(IDS)


def test_a_windows_share_has_a_uri_with_no_host():
    assert uri_of(PureWindowsPath(r"\\nas\kv\a b")) == "file:////nas/kv/a%20b"
    assert uri_of(PureWindowsPath(r"C:\kv")) == "file:///C:/kv"
    assert uri_of(PurePosixPath("/kv/a?b")) == "file:///kv/a%3Fb"


@pytest.mark.parametrize("error", [errno.ENOMEM, errno.EAGAIN, errno.EACCES], ids=errno.errorcode.get)
def test_a_read_that_fails_for_a_passing_reason(start, error, copier):
    with start() as engine:
        engine.park(IDS)
    disk = Unreadable()
    engine = start(machine=Machine(disk, copier))
    disk.error = error
    assert engine.reach(IDS) == 0
    engine.park(IDS[: 3 * CHUNK])
    disk.error = 0
    assert engine.reach(IDS) == len(IDS)
    assert engine.stats().disk.refusals.keys() == {"unreadable"}


def test_a_slab_that_cannot_be_opened(start, monkeypatch):
    def too_many(*arguments):
        raise OSError(errno.EMFILE, "Too many open files")

    with start() as engine:
        engine.park(IDS)
    engine = start()
    with monkeypatch.context() as patch:
        patch.setattr("strata_tiers.tiers.slabs.SlabFile", too_many)
        assert engine.reach(IDS) == engine.cache.open(IDS).tokens == 0
    assert engine.reach(IDS) == len(IDS)


@pytest.mark.parametrize("settings", [{"directory": None}, {}], ids=["ram only", "with a disk"])
def test_a_refused_append_costs_nothing(start, settings):
    engine = start(ram=64 * BLOCK, **settings)
    engine.park(IDS)
    with engine.cache.open([]) as sequence:
        used = engine.stats().ram.used_bytes
        with pytest.raises(UsageError, match="must fit in the RAM tier"):
            sequence.append(engine.rows(tokens(100 * CHUNK, 1)))
        assert sequence.tokens == 0
        assert engine.stats().ram.used_bytes == used
        assert engine.restore([*IDS, 0]).usage.ram_bytes == 10 * BLOCK
