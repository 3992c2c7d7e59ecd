"""`serve`: turns the command's options into a config, and starts the proxy in front of an engine."""

from __future__ import annotations

import asyncio
import logging
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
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

# An "auto" RAM tier is small here. The engine has yet to load its weights when the free RAM is measured, and a restore
# from RAM is little quicker than one from an SSD.
_MOST_AUTO_RAM_BYTES = 4 << 30
_AUTO_RAM_DIVISOR = 8
_DEFAULT_ENGINE_CLOSE_S = 60.0  # An engine that hangs must not keep `serve` from ending.


def _for_serving(config: Config, folders: Mapping[str, Path], **options: Any) -> Config:
    """The config with the given `options` over it, and with the defaults that suit a proxy.

    `folders` are the engine's. Where its file names one as the place for conversations, ours goes beside that one.
    """
    if config.directory and config.directory in folders.values():
        config = replace(config, directory=beside(config.directory))
    config = replace(config, **{name: value for name, value in options.items() if value is not None})
    if config.directory is None:
        raise click.UsageError("Give --cache-dir, or a --config that names a directory.")
    files.refuse_inside(config.directory, folders)
    if config.ram == "auto":
        config = replace(config, ram=min(_MOST_AUTO_RAM_BYTES, free_ram_bytes() // _AUTO_RAM_DIVISOR))
    if config.engine_close_s is None:
        config = replace(config, engine_close_s=_DEFAULT_ENGINE_CLOSE_S)
    return replace(config, vram=0)


def _slot_folder(
    command: Sequence[str], upstream: str | None, slot_dir: Path | None, folders: Mapping[str, Path]
) -> Path | None:
    """The folder in which a running engine saves its slots, or None if `serve` is to start the engine itself."""
    if command and not upstream and not slot_dir:
        return None
    slot_dir = slot_dir or folders.get(files.SLOTS)
    if command or not upstream or not slot_dir:
        raise click.UsageError("Give the engine's command after --, or else both --upstream and --slot-dir.")
    return existing_slot_folder(slot_dir)


def existing_slot_folder(slot_dir: Path) -> Path:
    slot_dir = slot_dir.expanduser().absolute()
    if not slot_dir.is_dir():
        raise ConfigError(f"--slot-dir {slot_dir} is not a folder: give the one in which the engine saves its slots")
    return slot_dir


@contextmanager
def serve_extra_needed(command: str) -> Iterator[None]:
    """Put it around an import from the package `serve`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ConfigError(f'{command} needs {error.name}: install the extra, with pip install ".[serve]"') from error


def _log_to_stdout() -> None:
    """Our log goes to stdout, to keep it apart from the engine's own output, which goes to stderr."""
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    log = logging.getLogger("strata_tiers")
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
    "--idle",
    type=click.FloatRange(0, 1e6),
    metavar="SECONDS",
    help="Save the slots once the engine has been idle for this long. By default they are saved when it pays.",
)
@click.option(
    "--steady-prompts",
    is_flag=True,
    help="Hold an agent's stamps and dates still, and have the template accept its late system messages.",
)
@click.option("--no-read-ahead", is_flag=True, help="Leave the engine idle while the person types.")
@click.argument("command", nargs=-1, type=click.UNPROCESSED, metavar="[-- ENGINE FLAGS...]")
@reporting
def serve(
    cache_dir: Path | None,
    config_path: Path | None,
    disk: str | None,
    ram: str | None,
    remote: str | None,
    host: str | None,
    port: int | None,
    upstream: str | None,
    slot_dir: Path | None,
    idle: float | None,
    steady_prompts: bool,
    no_read_ahead: bool,
    command: Sequence[str],
) -> Report:
    """Stand in front of llama-server, ik_llama.cpp or Strata, and keep its conversations across restarts."""
    config = Config.load(config_path) if config_path else Config()
    folders = files.engine_folders(config_path.expanduser()) if config_path else {}
    slot_dir = _slot_folder(command, upstream, slot_dir, folders)
    if slot_dir:
        folders["--slot-dir"] = slot_dir
    config = _for_serving(config, folders, directory=cache_dir, disk=disk, ram=ram, remote=remote)
    with serve_extra_needed("serve"):
        from ..serve import main
    _log_to_stdout()
    settings = Settings(idle, reads_ahead=not no_read_ahead, steadies_prompts=steady_prompts)
    upstream_url = server_url(upstream, "--upstream") if upstream else None
    options = main.Options(config, host, port, settings, command, upstream_url, slot_dir, free_ram_bytes)
    return dict(asyncio.run(main.run(options)))
