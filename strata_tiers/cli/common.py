"""What the subcommands share: `--json`, the directory or bucket to work on, tables and progress bars."""

from __future__ import annotations

import functools
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import click
from tabulate import tabulate
from tqdm import tqdm

from ..config import Config
from ..config.flags import beside
from ..config.text import printable
from ..config.urls import checked_url, is_url
from ..upkeep.bucket import BucketPlace, connected
from ..upkeep.directory import DirectoryPlace
from ..upkeep.place import Place

Report = dict[str, Any]
PATH = click.Path(path_type=Path)
_USAGES = {"ids": "DIRECTORY|URL ID...", "files": "DIRECTORY FILE"}


def reporting(function: Callable[..., Report]) -> Callable[..., int]:
    """With `--json`, what the command prints goes to stderr, and its report alone to stdout.

    A report's "exit_code" becomes the process's.
    """

    @click.option("--json", "as_json", is_flag=True, help="Print exactly one JSON object; all else goes to stderr.")
    @functools.wraps(function)
    def command(as_json: bool, **arguments: Any) -> int:
        with redirect_stdout(sys.stderr) if as_json else nullcontext():
            report = function(**arguments)
        code = report.pop("exit_code", 0)
        if as_json:
            print(json.dumps(report))
        return code

    return command


def directory_option(function: Callable[..., Any]) -> Callable[..., Any]:
    """Gives a command its `place`: a directory or a bucket's URL, from the first argument, `--cache-dir` or a config.

    A command that has a parameter `ids` or `files` gets the other arguments there.
    """
    rest = next((name for name in _USAGES if name in function.__annotations__), None)

    @click.argument("words", nargs=-1, metavar=_USAGES[rest] if rest else "DIRECTORY|URL")
    @click.option("--cache-dir", metavar="PATH", help="The cache directory, if not given as the first argument.")
    @click.option("--config", "config_path", type=PATH, help="A config file that names it, ours or an engine's.")
    @functools.wraps(function)
    def command(words: Sequence[str], cache_dir: str | None, config_path: Path | None, **arguments: Any) -> Any:
        configured = configured_directory(config_path) if config_path else None
        if words and not cache_dir:
            begins_with_the_rest = configured and rest and not _is_a_place(words[0])
            if not begins_with_the_rest:
                cache_dir, *words = words
        where = cache_dir or configured
        if not where:
            ending = f": {config_path} names none." if config_path else "."
            raise click.UsageError(f"Give the cache directory{ending}")
        if rest:
            arguments[rest] = words
        elif words:
            raise click.UsageError(f"Got an unexpected argument: {words[0]}")
        with _opened(where) as place:
            return function(place=place, **arguments)

    return command


@contextmanager
def _opened(where: Path | str) -> Iterator[Place]:
    if is_url(str(where)):
        with connected(checked_url(where)) as requests:
            yield BucketPlace(requests)
    else:
        yield DirectoryPlace(Path(os.path.expanduser(where)).absolute())


def _is_a_place(word: str) -> bool:
    return is_url(word) or os.path.isdir(os.path.expanduser(word))


def server_url(text: str, option: str) -> str:
    """Clients are given a server's address with /v1 at its end, so people paste that."""
    url = text.strip()
    if "://" not in url:
        url = f"http://{url}"
    url = url.rstrip("/").removesuffix("/v1")
    with suppress(ValueError):
        parts = urlsplit(url)
        has_address = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        if has_address and url.isprintable() and "@" not in parts.netloc and not set(url) & set(" ?#"):
            return url
    # The text is not quoted, because it may have a password in it.
    raise click.BadParameter("it is not an address such as http://127.0.0.1:8080", param_hint=option)


def configured_directory(path: Path) -> Path | str | None:
    """For an engine's file, `serve` keeps its directory beside the one that the file names."""
    config = Config.load(path)
    if config.directory is None:
        return config.remote
    of_serve = Path(beside(config.directory))
    return of_serve if of_serve.is_dir() else Path(config.directory)


def byte_bar(description: str, total: int | None = None) -> Any:
    """It shows only on a terminal, and only once the work has taken a moment."""
    return tqdm(
        desc=description,
        total=total,
        unit="B",
        unit_scale=True,
        unit_divisor=1024,
        delay=0.5,
        leave=False,
        disable=None,
    )


def print_table(rows: Sequence[Sequence[object]]) -> None:
    print(tabulate([[printable(str(cell)) for cell in row] for row in rows], tablefmt="plain", disable_numparse=True))


def some_of(ids: Sequence[str], most: int = 3) -> str:
    shown = ", ".join(ids[:most])
    if len(ids) > most:
        return f"{shown} and {len(ids) - most} more"
    return shown
