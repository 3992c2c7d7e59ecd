"""A small process that outlives the proxy, even after `kill -9`, to end its engine and remove its scratch files.

It is run as a plain script, so it imports nothing of ours. Its arguments are the beginnings of the paths to remove.
Each line on its input is the engine's process id, or empty while there is none.
"""

from __future__ import annotations

import glob
import os
import shutil
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

_GRACE_S = 3.0  # Between SIGTERM and SIGKILL.
_CHECKS = 30  # How often in that time the engine is looked for.


def remove_all(stem: Path) -> bool:
    """Removes every file and folder whose path begins with `stem`. Returns whether all are gone."""
    pattern = glob.escape(stem.name) + "*"
    are_all_gone = True
    # Strata writes a file under its name with a dot in front, and leaves that behind if it crashes.
    for path in [*stem.parent.glob(pattern), *stem.parent.glob(f".{pattern}")]:
        try:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        except OSError:
            are_all_gone = False
    return are_all_gone


def _remove_patiently(stem: Path) -> None:
    """Windows keeps a file until the last process that has it open has ended."""
    for _ in range(_CHECKS):
        if remove_all(stem):
            return
        time.sleep(_GRACE_S / _CHECKS)


def _end(pid: int) -> None:
    """Ends the engine's whole process group, because a router has children."""
    with suppress(OSError):
        if sys.platform == "win32":  # There the system has done it: see `end_children_with_us` in serve/windows.py.
            return
        os.killpg(pid, signal.SIGTERM)
        for _ in range(_CHECKS):
            time.sleep(_GRACE_S / _CHECKS)
            os.killpg(pid, 0)  # This raises once the group is gone.
        os.killpg(pid, signal.SIGKILL)


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    engine_pid = ""
    for line in sys.stdin:  # The input ends when the proxy does.
        engine_pid = line.strip()
    if engine_pid:
        _end(int(engine_pid))
    for argument in sys.argv[1:]:
        _remove_patiently(Path(argument))
