"""`stress`: the tier-stress suite, and its report."""

from __future__ import annotations

import platform
import secrets
import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import click
import psutil
from tqdm import tqdm

from ..config.sizes import format_size
from ..stress.devices import cuda_devices
from ..stress.plan import PROFILES, make_plan
from ..stress.supervisor import Run
from ..transfer.native import load_core
from .common import Report, print_table, reporting

_EVENTS = (
    "parked",
    "restored",
    "streamed",
    "branched",
    "cancelled",
    "acknowledged",
    "recovered",
    "killed",
    "evicted_blocks",
)
_FULL_SIZE_SECONDS = 300
_SHRUNK_SECONDS = 20
_SEEDS = 10**6  # A new seed is short enough to type.


@contextmanager
def _scratch_in(folder: Path) -> Iterator[Path]:
    """A temporary directory in `folder`.

    It can hold tens of gigabytes. So a signal that would end the process and leave it behind acts as Ctrl-C does.
    """
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    fatal = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, signal.default_int_handler)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="stress-", dir=folder.absolute()) as scratch:
            yield Path(scratch)
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


def _host() -> str:
    memory = format_size(psutil.virtual_memory().total)
    return f"{platform.platform()}, {psutil.cpu_count()} CPUs, {memory}, Python {platform.python_version()}"


def _version() -> str:
    lacks_core = isinstance(load_core(), str)  # It gives the reason in place of the native core.
    return f"{version('strata-tiers')}, {'portable' if lacks_core else 'native'} path"


def _gb_per_s(bytes_per_s: float) -> float:
    return round(bytes_per_s / 1e9, 2)


def _print_report(report: Report) -> None:
    shown = report | {"gpus": ", ".join(report["gpus"]) or "none"}
    print_table([(name.replace("_", " "), value) for name, value in shown.items() if value != ""])


@click.command(short_help="Stress the tiers, and check every restored byte.")
@click.option("--profile", type=click.Choice([*PROFILES, "auto"]), default="auto", show_default=True)
@click.option("--seconds", type=click.FloatRange(1), help="How long to churn. Default: 300 at full size, else 20.")
@click.option("--processes", type=click.IntRange(1, 64), default=2, show_default=True)
@click.option(
    "--tokens", type=click.IntRange(1024, 1 << 20), help="The longest conversation. Default: 262144, if it fits."
)
@click.option("--full-size", is_flag=True, help="Use the real layout even without a GPU.")
@click.option("--seed", type=click.IntRange(0), help="Default: a new one.")
@click.option(
    "--cache-dir",
    type=click.Path(file_okay=False, path_type=Path),
    default=".",
    help="A folder on the disk to test. The run makes a directory of its own in it, and removes that.",
)
@reporting
def stress(
    profile: str,
    seconds: float | None,
    processes: int,
    tokens: int | None,
    full_size: bool,
    seed: int | None,
    cache_dir: Path,
) -> Report:
    """Park, branch, stream, cancel, evict, kill and restart at once, and check every restored byte."""
    if seed is None:
        seed = secrets.randbelow(_SEEDS)
    with _scratch_in(cache_dir) as scratch:
        plan = make_plan(scratch, profile, processes, tokens, full_size)
        if seconds is None:
            seconds = _FULL_SIZE_SECONDS if plan.shrink == 1 else _SHRUNK_SECONDS
        with tqdm(desc="stress", total=seconds, bar_format="{l_bar}{bar}| {elapsed}", leave=False, disable=None) as bar:
            run = Run(plan, seed, bar.update)
            run.all(seconds)
    report: Report = {
        "result": "fail" if run.failures else "pass",
        "profile": profile,
        "seed": seed,
        "seconds": seconds,
        "processes": processes,
        "stages": plan.stages,
        "tokens": plan.tokens,
        "note": plan.note,
        "gpus": cuda_devices(),
        "host": _host(),
        "version": _version(),
        "ordering_scenarios": run.counts["ordering"],
        **{event: run.counts[event] for event in _EVENTS},
        "checked_bytes": run.counts["checked_bytes"],
        "park_to_durable_gb_s": _gb_per_s(run.speeds.get("timed", 0)),
        "restore_after_restart_gb_s": _gb_per_s(run.speeds.get("recovered", 0)),
    }
    _print_report(report)
    for failure in run.failures:
        print(f"\nFAILED: {failure}")
    return report | {"failures": run.failures, "exit_code": 1 if run.failures else 0}
