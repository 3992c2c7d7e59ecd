"""`strata-tiers serve`."""

from __future__ import annotations

import asyncio
import logging
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from ..config import Config, files
from ..config.flags import beside
from ..errors import ConfigError
from ..serve.settings import Settings
from ..tiers.capacity import free_ram_bytes
from .common import PATH, Report, reporting, server_url

# The engine loads its weights after we start, and a restore from RAM is little quicker than one from an SSD.
_MOST_AUTO_RAM_BYTES, _AUTO_RAM_SHARE = 4 << 30, 8
_CLOSE_S = 60.0  # An engine that hangs must not keep us from ending.


def _for_serving(config: Config, folders: Mapping[str, Path], **options: Any) -> Config:
    """`folders` are the engine's. Where its file names one as the place for conversations, ours goes beside that."""
    if config.directory and config.directory in folders.values():
        config = replace(config, directory=beside(config.directory))
    config = replace(config, **{name: value for name, value in options.items() if value is not None})
    if config.directory is None:
        raise click.UsageError("Give --cache-dir, or a --config that names a directory.")
    files.refuse_inside(config.directory, folders)
    ram = min(_MOST_AUTO_RAM_BYTES, free_ram_bytes() // _AUTO_RAM_SHARE)
    close_s = _CLOSE_S if config.engine_close_s is None else config.engine_close_s
    return replace(config, vram=0, ram=ram if config.ram == "auto" else config.ram, engine_close_s=close_s)


def _log_to_stdout() -> None:
    """The engine's own output goes to stderr."""
    handler, log = logging.StreamHandler(sys.stdout), logging.getLogger("strata_tiers")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    log.addHandler(handler)
    log.setLevel(logging.DEBUG if os.environ.get("STRATA_TIERS_DEBUG") else logging.INFO)
    log.propagate = False


@click.command(
    short_help="Cache the conversations of llama-server or Strata.", context_settings={"allow_interspersed_args": False}
)
@click.option("--cache-dir", type=PATH, help="Where conversations are kept.")
@click.option("--config", "config_path", type=PATH, help="Our config file, or Strata's. Options here override it.")
@click.option("--disk", metavar="SIZE", help="The quota, as in 100GiB. A new directory gets 30GiB, or what fits.")
@click.option("--ram", metavar="SIZE", help="The RAM tier. By default an eighth of the free RAM, up to 4GiB.")
@click.option("--remote", metavar="URL", help="Share conversations through this bucket, as in s3://bucket/prefix.")
@click.option("--host", help="The address to listen on. By default the engine's --host, or 127.0.0.1.")
@click.option("--port", type=click.IntRange(0, 65535), help="By default the engine's --port, or 8080.")
@click.option("--upstream", metavar="URL", help="Attach to this running engine, and start none.")
@click.option("--slot-dir", type=PATH, help="With --upstream: the folder in which that engine saves its slots.")
@click.option(
    "--idle", type=click.FloatRange(0, 1e6), metavar="SECONDS",
    help="Save the slots once the engine has been idle for this long. By default they are saved when it pays.",
)  # fmt: skip
@click.option(
    "--steady-prompts", is_flag=True,
    help="Hold an agent's stamps and dates still, and have the template accept its late system messages.",
)  # fmt: skip
@click.option("--no-read-ahead", is_flag=True, help="Leave the engine idle while the person types.")
@click.argument("command", nargs=-1, type=click.UNPROCESSED, metavar="[-- llama-server FLAGS...]")
@reporting
def serve(
    cache_dir: Path | None, config_path: Path | None, disk: str | None, ram: str | None, remote: str | None,
    host: str | None, port: int | None, upstream: str | None, slot_dir: Path | None, idle: float | None,
    steady_prompts: bool, no_read_ahead: bool, command: Sequence[str],
) -> Report:  # fmt: skip
    """Stand in front of llama-server or Strata, and keep its conversations across switches and restarts."""
    config = Config.load(config_path) if config_path else Config()
    folders = files.engine_folders(config_path.expanduser()) if config_path else {}
    slot_dir = slot_dir or (folders.get(files.SLOTS) if upstream else None)
    if bool(command) == bool(upstream) or bool(upstream) != bool(slot_dir):
        raise click.UsageError("Give the engine's command after --, or else both --upstream and --slot-dir.")
    if slot_dir and not (slot_dir := slot_dir.expanduser().absolute()).is_dir():
        raise ConfigError(f"--slot-dir {slot_dir} is not a folder: give the one in which the engine saves its slots")
    folders |= {"--slot-dir": slot_dir} if slot_dir else {}
    config = _for_serving(config, folders, directory=cache_dir, disk=disk, ram=ram, remote=remote)
    try:
        from ..serve import main
    except ModuleNotFoundError as error:
        raise ConfigError(f'serve needs {error.name}: install the extra, with pip install ".[serve]"') from error
    _log_to_stdout()
    settings = Settings(idle, reads_ahead=not no_read_ahead, steadies_prompts=steady_prompts)
    options = main.Options(
        config, host, port, settings, command, upstream and server_url(upstream, "--upstream"), slot_dir, free_ram_bytes
    )
    return dict(asyncio.run(main.run(options)))
