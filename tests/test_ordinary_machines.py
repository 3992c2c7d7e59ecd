"""Limits and habits of real machines that must not stop the cache, or its engine."""

import errno
import os
import subprocess
import sys

import pytest

from strata_tiers.transfer.machine import Machine
from strata_tiers.transfer.native import load_core
from strata_tiers.transfer.portable import PortableCopier

from .support.engine import tokens

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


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
    assert outcome in subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout
