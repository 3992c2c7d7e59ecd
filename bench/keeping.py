"""`export` and `import` against a plain copy, and the status page over a large directory."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil

from strata_tiers import Config, Identity, TieredCache
from tests.support import servers

from . import catalog
from .common import TOKENS, Bench, drop_page_cache, open_cache, random_rows, random_state, random_tokens, timed

PROGRAM = [sys.executable, "-m", "strata_tiers"]
CONVERSATIONS = 10_000
_POLL_S = 0.02


def _run(*arguments: object) -> int:
    """Returns the command's peak memory, in bytes. A child of this process would be charged with its parent's."""
    process = psutil.Popen([*PROGRAM, *map(str, arguments)], stdout=subprocess.DEVNULL)
    peak_bytes = 0
    while process.poll() is None:
        for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
            if line.startswith("VmHWM"):
                peak_bytes = int(line.split()[1]) << 10
        time.sleep(_POLL_S)
    assert process.returncode == 0
    return peak_bytes


def files(bench: Bench, scratch: Path) -> None:
    """Each starts with a cold page cache, and ends with its output on the disk. Starting Python counts too."""
    source, exported, output = scratch / "kv", scratch / "exported", scratch / "output"
    with open_cache(source, ram="256MiB", disk="8GiB") as cache:
        cache.park(random_tokens(TOKENS), random_rows(TOKENS), random_state())
    (row,) = json.loads(subprocess.check_output([*PROGRAM, "ls", source, "--json"], stderr=subprocess.DEVNULL))[
        "conversations"
    ]
    _run("export", source, row["id"], "--output", exported)
    peaks: dict[str, list[int]] = {"export": [], "import": [], "import, to another block size": []}

    def clear() -> None:
        shutil.rmtree(output, ignore_errors=True)
        output.mkdir()
        os.sync()
        drop_page_cache(scratch)

    def copy() -> float:
        clear()
        return timed(
            lambda: subprocess.run(
                ["sh", "-c", 'cp --reflink=never "$0" "$1" && sync "$1"', exported, output / "copy"], check=True
            )
        )

    def export() -> float:
        clear()
        return timed(lambda: peaks["export"].append(_run("export", source, row["id"], "--output", output / "file")))

    def importing(name: str, block: str) -> float:
        clear()
        open_cache(output, ram=0, disk="8GiB", block=block).close()
        return timed(lambda: peaks[name].append(_run("import", output, exported)))

    trials = {"copy": copy, "export": export}
    trials["import"] = lambda: importing("import", "2MiB")
    trials["import, to another block size"] = lambda: importing("import, to another block size", "1MiB")
    seconds = bench.side_by_side(trials)
    for name, peak_bytes in peaks.items():
        bench.speed(f"{name} / cp and sync", exported.stat().st_size, seconds[name], seconds["copy"], ">= 0.7")
        bench.report(f"{name}: peak memory, MB", np.array(peak_bytes) / 1e6, "< 200")


def page(bench: Bench, scratch: Path) -> None:
    """The engine is the stand-in for Strata, which answers at once."""
    directory = scratch / "kv"
    kv = {name: np.zeros((2000, *part.shape), part.dtype) for name, part in catalog.LAYOUT.per_token.items()}
    with TieredCache(
        Config(directory, block=4096, ram="64MiB", disk="4GiB"), Identity("bench"), catalog.LAYOUT
    ) as cache:
        for number in range(CONVERSATIONS):
            tokens = np.concatenate([random_tokens(1000), random_tokens(200, number + 1)])
            cache.park(tokens, kv, {"state": np.zeros(4096, "uint8")}, title=f"Chat {number}")
    engine = servers.StrataStandIn(scratch).start()
    options = ["--cache-dir", directory, "--ram", "64MiB", "--disk", "4GiB", "--idle", 0]
    proxy = servers.Proxy([*options, "--upstream", engine.url, "--slot-dir", engine.slots], scratch).start()
    seeds = iter(range(1 << 30))

    def view() -> None:
        proxy.request("/strata").read()
        assert proxy.call("/strata/api/conversations?q=chat&sort=title")["total"] >= CONVERSATIONS

    def request() -> float:
        time.sleep(0.2)  # So that the last one's save has ended.
        return timed(lambda: proxy.chat([{"role": "user", "content": servers.text(200, next(seeds))}]))

    try:
        alone = [request() for _ in range(100)]
        bench.report("the first view, which waits for the list: s", timed(view))
        views, beside_views = [], []
        for _ in range(100):  # Each request changes the directory, so the list is read again and again.
            views.append(timed(view))
            beside_views.append(request())
        bench.report(f"a view of {CONVERSATIONS:,} conversations: ms", np.array(views) * 1000, "<= 100")
        bench.report("a request between views / with no view", np.median(beside_views) / np.median(alone))
        bench.report(
            "the slowest request between views: ms",
            max(beside_views) * 1000,
            detail=f"{max(alone) * 1000:.0f} with no view",
        )
    finally:
        proxy.stop()
        engine.kill()


if __name__ == "__main__":
    Bench(__doc__).run(files, page)
