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

_GRACE_S = 3.0


def remove_all(stem: Path) -> None:
    for path in stem.parent.glob(glob.escape(stem.name) + "*"):
        with suppress(OSError):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()


def _end(pid: int) -> None:
    """The whole group, because a router has children."""
    with suppress(OSError):
        if sys.platform == "win32":
            os.kill(pid, signal.SIGTERM)
            return
        os.killpg(pid, signal.SIGTERM)
        for _ in range(30):
            time.sleep(_GRACE_S / 30)
            os.killpg(pid, 0)
        os.killpg(pid, signal.SIGKILL)


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    if engine := ["", *sys.stdin][-1].strip():
        _end(int(engine))
    for argument in sys.argv[1:]:
        remove_all(Path(argument))
