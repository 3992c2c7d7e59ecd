"""What every subcommand shares: `--json`, errors, and progress."""

from __future__ import annotations

import functools
import json
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import Any

import click
from tqdm import tqdm

Report = dict[str, Any]
PATH = click.Path(path_type=Path)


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
    """The directory comes first among the arguments, or as `--cache-dir` as in `chat`."""

    @click.argument("words", nargs=-1, metavar="DIRECTORY")
    @click.option("--cache-dir", type=PATH, help="The cache directory, if not given as the first argument.")
    @functools.wraps(function)
    def command(words: Sequence[str], cache_dir: Path | None, **arguments: Any) -> Any:
        if cache_dir is None and not words:
            raise click.UsageError("Give the cache directory.")
        directory, rest = (cache_dir, words) if cache_dir else (Path(words[0]), words[1:])
        if "ids" in function.__annotations__:
            arguments["ids"] = rest
        elif rest:
            raise click.UsageError(f"Got an unexpected argument: {rest[0]}")
        return function(directory=directory.expanduser().absolute(), **arguments)

    return command


def byte_bar(description: str, total: int | None = None) -> Any:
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
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(str(cell).ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
