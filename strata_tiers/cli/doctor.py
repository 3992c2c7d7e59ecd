"""`doctor`: what this machine gets, and why. Each finding has "bytes" or a "mode", and "why"."""

from __future__ import annotations

import asyncio
import dataclasses
import importlib.metadata
import importlib.util
import os
import sys
from pathlib import Path

import click

from ..blocks.opening import check_config
from ..config import Config, files
from ..config.sizes import format_size
from ..config.urls import checked_url, is_url
from ..remote.directory_note import bucket_of
from ..stress.devices import cuda_devices
from ..tiers import capacity
from ..tiers.catalog import read_header
from ..tiers.directory import CATALOG
from ..transfer.native import load_core
from .bucket_check import check_bucket
from .common import PATH, Report, print_table, reporting, server_url
from .serve import existing_slot_folder, serve_extra_needed

_SET_IN_CONFIG = "set in the config"


def _vram(config: Config) -> Report:
    if not importlib.util.find_spec("cupy"):
        return {"bytes": 0, "why": "cupy is not installed; with a GPU, install the cu12 or cu13 extra"}
    devices = cuda_devices()
    if not devices:
        return {"bytes": 0, "why": "cupy finds no CUDA device or driver"}
    from ..transfer.cuda import free_bytes

    where = f"on each device in use, of: {', '.join(devices)}"
    if isinstance(config.vram, int):
        return {"bytes": config.vram, "why": f"{_SET_IN_CONFIG}; {where}"}
    why = "a sixteenth of the free VRAM, up to 1 GiB"
    if config.resident_tokens is not None:
        why += f", but an engine gets what its {config.resident_tokens} resident tokens need"
    return {"bytes": capacity.auto_vram_bytes(free_bytes(0)), "why": f"{why}; {where}"}


def _ram(config: Config) -> Report:
    if isinstance(config.ram, int):
        return {"bytes": config.ram, "why": _SET_IN_CONFIG}
    free = capacity.free_ram_bytes()
    margin = int(config.ram_min_free)
    why = f"half of ({format_size(free)} free, within any container limit, less {format_size(margin)} to leave)"
    return {"bytes": capacity.auto_ram_bytes(margin), "why": why}


def _disk(config: Config, directory: Path) -> Report:
    if isinstance(config.disk, int):
        return {"bytes": config.disk, "why": _SET_IN_CONFIG}
    if header := read_header(directory / CATALOG):
        return {"bytes": header.quota_bytes, "why": f"the quota that {directory} already has"}
    where = directory if config.directory else f"{directory}; but with no cache directory given, nothing is saved"
    return {"bytes": capacity.auto_quota_bytes(directory), "why": f"30 GiB, or what safely fits in {where}"}


def _direct_io_refusal(directory: Path) -> str | None:
    if sys.platform != "linux":
        return "direct I/O is used on Linux only"
    folder = directory
    while not folder.exists() and folder != folder.parent:  # The directory need not exist yet.
        folder = folder.parent
    try:
        os.close(os.open(folder, os.O_TMPFILE | os.O_RDWR | os.O_DIRECT, 0o600))  # A file with no name.
    except OSError as error:
        return f"a direct-I/O file in {folder} was refused ({error.strerror})"
    return None


def _disk_io(config: Config, directory: Path, *, is_native: bool) -> Report:
    if config.disk_io == "mapped":
        return {"mode": "mapped", "why": _SET_IN_CONFIG}
    if refusal := _direct_io_refusal(directory):
        return {"mode": "mapped" if config.disk_io == "auto" else "buffered", "why": refusal}
    if config.disk_io == "auto" and is_native:
        return {"mode": "auto", "why": "direct I/O works here; blocks in the page cache are read through the mapping"}
    return {"mode": "direct", "why": "direct I/O works here"}


def _native() -> Report:
    core = load_core()
    if isinstance(core, str):  # It says why the core did not load.
        return {"mode": "portable", "why": f"no native core: {core}"}
    return {"mode": "native", "why": "the C++ core is built and loads"}


def _bucket_url(config: Config, directory: Path) -> str | None:
    if config.remote:
        return config.remote
    if config.directory and directory.is_dir():
        return bucket_of(directory)
    return None


def _mode_or_size(finding: Report) -> str:
    return finding["mode"] if "mode" in finding else format_size(finding["bytes"])


def _settings(config: Config) -> Report:
    """The config, in types that JSON has."""
    settings = {name: str(value) if isinstance(value, Path) else value for name, value in vars(config).items()}
    settings["prompt_rules"] = [vars(rule) for rule in config.prompt_rules]
    return settings


def _engine_trial(upstream: str | None, slot_dir: Path | None, config_path: Path | None) -> Report:
    """Its report is for sending to us, so it leaves out the config, which has the user's paths."""
    if config_path and not slot_dir:
        slot_dir = files.engine_folders(config_path.expanduser()).get(files.SLOTS)
    if not upstream or not slot_dir:
        raise click.UsageError("Give both --upstream and --slot-dir.")
    url, folder = server_url(upstream, "--upstream"), existing_slot_folder(slot_dir)
    with serve_extra_needed("doctor --upstream"):
        from ..serve.trial import try_engine
    findings = asyncio.run(try_engine(url, folder))
    versions = f"strata-tiers {importlib.metadata.version('strata-tiers')} on {sys.platform}"
    print(versions)
    print_table([(each.step, "works" if each.works else "fails", each.detail) for each in findings])
    return {
        "versions": versions,
        "engine": [dataclasses.asdict(each) for each in findings],
        "exit_code": int(not all(each.works for each in findings)),
    }


@click.command(short_help="Show the tiers and I/O path that this machine gets.")
@click.argument("directory", metavar="[DIRECTORY|URL]", required=False)
@click.option("--cache-dir", type=PATH, help="The cache directory, if not given as the argument. It need not exist.")
@click.option("--config", "config_path", type=PATH, help="A config file, ours or an engine's.")
@click.option("--upstream", metavar="URL", help="Try a save and a restore on this running engine. It loses its slots.")
@click.option("--slot-dir", type=PATH, help="With --upstream: the folder in which that engine saves its slots.")
@reporting
def doctor(
    directory: str | None, cache_dir: Path | None, config_path: Path | None, upstream: str | None, slot_dir: Path | None
) -> Report:
    """Show the tiers, the I/O mode and the native path that this machine gets, and why. Test a bucket or an engine."""
    if upstream or slot_dir:
        return _engine_trial(upstream, slot_dir, config_path)
    config = Config.load(config_path) if config_path else Config()
    if directory and is_url(directory):
        config = dataclasses.replace(config, remote=directory, directory=cache_dir or config.directory)
    else:
        config = dataclasses.replace(config, directory=directory or cache_dir or config.directory)
    path = Path(config.directory or ".").absolute()
    check_config(config)
    native = _native()
    report: Report = {
        "vram": _vram(config),
        "ram": _ram(config),
        "disk": _disk(config, path),
        "disk_io": _disk_io(config, path, is_native=native["mode"] == "native"),
        "native": native,
    }
    is_failing = False
    if url := _bucket_url(config, path):
        report["remote"] = check_bucket(checked_url(url))
        is_failing = report["remote"]["mode"] == "failing"
    print_table([(name, _mode_or_size(finding), finding["why"]) for name, finding in report.items()])
    return report | {"config": _settings(config), "exit_code": int(is_failing)}
