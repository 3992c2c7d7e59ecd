"""Runs tests/cuda on the stand-in runtime, and shows that those tests miss no wait."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

STANDIN_PYTHON = Path(__file__).parents[2] / ".venv-standin/bin/python"
needs_standin = pytest.mark.skipif(
    sys.platform != "linux" or not STANDIN_PYTHON.exists(),
    reason="the stand-in needs Linux, and the environment that `make test` sets up for it",
)
pytestmark = needs_standin


def on_standin(*arguments):
    """Runs the stand-in's Python with these arguments, and returns what it printed."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    result = subprocess.run(
        [STANDIN_PYTHON, *arguments], env=environment | {"STRATA_TEST_CUDA": "standin"}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-3000:]
    return result.stdout


@pytest.mark.starts_first
def test_the_cuda_path():
    assert " passed" in on_standin("-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/cuda")


@pytest.mark.slow
def test_removing_any_one_wait_fails_a_scenario():
    assert "every wait is needed" in on_standin("-m", "tests.cuda.remove_each_wait")


@pytest.mark.slow
def test_the_gpu_benchmark_runs_and_reports_no_figure_of_the_standins(tmp_path):
    program = (
        "from tests.support import cuda; cuda.install(); import runpy; runpy.run_module('bench.gpu', None, '__main__')"
    )
    *lines, last = on_standin("-c", program, "--dry-run", "--repeats=1", "--directory", tmp_path).splitlines()
    assert len(lines) == 19
    assert all(line.startswith("ran: ") for line in lines)
    assert json.loads(last)["figures"] == []
    with pytest.raises(AssertionError, match="needs a CUDA card"):
        on_standin("-c", program)
