"""`strata-tiers stress`, as a process: it passes on a sound cache, fails on a broken one, and cleans up."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from ..transfer.test_on_standin import STANDIN_PYTHON, needs_standin

ROOT = Path(__file__).parents[2]


def stress(tmp_path, *arguments, site=None, python=sys.executable):
    """Runs a short stress test, and returns its report. `site` is a folder to put first on the Python path."""
    environment = dict(os.environ)
    if site:
        environment["PYTHONPATH"] = f"{site}{os.pathsep}{ROOT}"
    command = [python, "-m", "strata_tiers", "stress", "--json", "--seed", "1", "--cache-dir", tmp_path / "disk"]
    result = subprocess.run([*command, "--seconds", "2", *arguments], env=environment, capture_output=True, text=True)
    report = json.loads(result.stdout)
    assert result.returncode == (1 if report["result"] == "fail" else 0)
    assert not list((tmp_path / "disk").iterdir())
    return report


def assert_passed(report):
    assert (report["result"], report["failures"], report["seed"]) == ("pass", [], 1)
    assert all(report[event] for event in ("restored", "streamed", "branched", "killed", "recovered", "evicted_blocks"))


def test_it_passes_scaled_down(tmp_path):
    report = stress(tmp_path, "--tokens", "4096")
    assert_passed(report)
    assert "scaled down" in report["note"]


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.parametrize(("name", "workers"), [("SIGINT", 1), ("SIGTERM", 1), ("SIGTERM", 2), ("SIGHUP", 2)])
def test_a_signal_ends_the_workers_and_removes_the_directory(tmp_path, name, workers):
    # Whatever started the tests may have left the signal ignored.
    reset = f"import os, signal, sys; signal.signal(signal.{name}, signal.SIG_DFL); os.execv(sys.argv[1], sys.argv[1:])"
    command = [sys.executable, "-m", "strata_tiers", "stress", "--json", "--tokens", "1024", "--cache-dir", tmp_path]
    run = psutil.Popen([sys.executable, "-c", reset, *command], stdout=subprocess.PIPE)
    children = []
    try:
        while True:
            children = run.children()
            if len(children) >= workers and list(tmp_path.glob("*/*.alive")):
                break
            assert run.poll() is None
            time.sleep(0.002)
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.suspend()  # So that it cannot end by itself.
        run.send_signal(getattr(signal, name))
        assert json.loads(run.communicate(timeout=60)[0]) == {"error": "interrupted"}
        assert run.returncode == 130
        assert not any(child.is_running() for child in children)
        assert not list(tmp_path.iterdir())
    finally:
        for process in (run, *children):
            with suppress(psutil.NoSuchProcess):
                process.kill()


@pytest.mark.slow
@needs_standin
@pytest.mark.parametrize(("profile", "stages"), [("rtx3090", 1), ("rtx3080x2", 2)])
def test_each_profile_passes_on_the_standin(tmp_path, profile, stages):
    site = ROOT / "tests/support/cuda/site"
    report = stress(tmp_path, "--profile", profile, "--tokens", "1024", site=site, python=STANDIN_PYTHON)
    assert_passed(report)
    assert (report["stages"], report["ordering_scenarios"]) == (stages, 11)
    assert "no figure here is a GPU's" in report["note"]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (
            "from strata_tiers.transfer.jobs import Piece; Piece.start_at = lambda self, origin: self.start",
            "wrong bytes",
        ),
        (
            "from strata_tiers.blocks.catalog_sync import CatalogSync as S; S.pull = S._plant_all = lambda self: None",
            "acknowledged park",
        ),
    ],
)
def test_it_fails_on_a_broken_cache(tmp_path, fault, message):
    (tmp_path / "sitecustomize.py").write_text(fault)
    report = stress(tmp_path, "--tokens", "4096", site=tmp_path)
    assert report["result"] == "fail"
    assert message in report["failures"][0]
