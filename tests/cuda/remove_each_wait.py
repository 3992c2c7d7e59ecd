"""Finds every call in the product that waits for an event, skips each in turn, and expects wrong bytes or a crash."""

import ast
import faulthandler
import logging
import os
import sys
from pathlib import Path

import strata_tiers
from tests.support import cuda

PACKAGE = Path(strata_tiers.__file__).parent
FILES = [
    *PACKAGE.glob("transfer/**/*.py"),
    *(PACKAGE / "blocks" / name for name in ("allocator.py", "demotion.py", "pinned_blocks.py", "streamer.py")),
    PACKAGE / "conversations/live.py",
]
WAITS = {"wait", "synchronize", "wait_for", "settle"}
OF_THREADS = ("lock", "_changed")  # A call with such a name in it waits for a thread, and not for a device.


def waiting_lines():
    """Yields the site of each wait: its file's path, and its line."""
    for path in FILES:
        for node in ast.walk(ast.parse(path.read_text())):
            if not isinstance(node, ast.Call):
                continue
            called = ast.unparse(node.func)
            method = called.rpartition(".")[2]
            if method in WAITS and not any(name in called for name in OF_THREADS):
                yield str(path), node.lineno


def skip_waits_under(site):
    """From now on, a wait for a device does nothing if the site is on the call stack."""
    from strata_tiers.transfer.cuda import CudaDevice
    from strata_tiers.transfer.cuda.context import CudaEvent

    def unless_under_site(original):
        def wait(*arguments):
            frame = sys._getframe(1)
            while frame and (frame.f_code.co_filename, frame.f_lineno) != site:
                frame = frame.f_back
            if not frame:
                original(*arguments)

        return wait

    CudaDevice.wait = unless_under_site(CudaDevice.wait)
    CudaEvent.synchronize = unless_under_site(CudaEvent.synchronize)


def run_scenarios(standin):
    from strata_tiers.stress import ordering
    from tests.cuda.wait_scenarios import SCENARIOS

    for schedule, seed in [(cuda.LAZY, 0), (cuda.RANDOM, 1)]:
        standin.standin_schedule(schedule, seed)
        for scenario in SCENARIOS:
            scenario(standin)
        for scenario in ordering.SCENARIOS:
            scenario(lambda: None)


def passes_without(site, standin):
    """Runs the scenarios without the site's wait. It forks, because they may crash."""
    child = os.fork()
    if child == 0:
        code = 1
        try:
            faulthandler.disable()
            skip_waits_under(site)
            run_scenarios(standin)
            code = 0
        finally:
            os._exit(code)
    _, status = os.waitpid(child, 0)
    return status == 0


def main():
    standin = cuda.install()
    logging.disable()
    run_scenarios(standin)  # They pass as they are. This also compiles the kernels once for all the children.
    assert passes_without(None, standin)
    sites = sorted(set(waiting_lines()))
    unneeded = [site for site in sites if passes_without(site, standin)]
    assert len(sites) > 15, f"only {len(sites)} waits were found"
    assert not unneeded, f"no scenario needs the waits at {unneeded}"
    print(f"every wait is needed: {len(sites)} sites")


if __name__ == "__main__":
    main()
