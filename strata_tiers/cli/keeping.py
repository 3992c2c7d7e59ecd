"""The commands that keep a conversation safe: `pin` and `unpin` in its directory, `export` and `import` in a file."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import IO

import click

from ..config.sizes import format_size
from ..errors import UsageError
from ..upkeep import pinning
from ..upkeep.directory import DirectoryPlace
from ..upkeep.exporting import open_export
from ..upkeep.importing import import_file
from ..upkeep.place import OnBytes, Place
from .common import Report, byte_bar, directory_option, reporting, some_of

_PIPE = "-"


def _directory_of(place: Place) -> DirectoryPlace:
    if not isinstance(place, DirectoryPlace):
        raise click.UsageError("This command works on a cache directory, and not on a bucket.")
    return place


def _require_ids(ids: Sequence[str]) -> None:
    if not ids:
        raise click.UsageError("Give ids from `ls`.")


def _report_pins(verb: str, report: pinning.PinsReport) -> Report:
    taken = f"{format_size(report.pinned_bytes)} of the {format_size(report.most_pinned_bytes)} that they may"
    print(f"{verb} {some_of(report.ids)}. Pinned conversations take {taken}.")
    return asdict(report)


@click.command(short_help="Keep conversations from eviction and from prune.")
@reporting
@directory_option
def pin(place: Place, ids: Sequence[str]) -> Report:
    """Keep conversations from eviction and from `prune`, also as they grow. Their ids, from `ls`, follow the directory.

    Pinned conversations may take half of the quota.
    """
    _require_ids(ids)
    return _report_pins("Pinned", pinning.pin(_directory_of(place), ids))


@click.command()
@reporting
@directory_option
def unpin(place: Place, ids: Sequence[str]) -> Report:
    """Let pinned conversations be evicted again."""
    _require_ids(ids)
    return _report_pins("Unpinned", pinning.unpin(_directory_of(place), ids))


@contextmanager
def _progress(step: str, total_bytes: int) -> Iterator[OnBytes]:
    with byte_bar(step, total_bytes) as bar:
        yield bar.update


@contextmanager
def _written_whole(path: Path) -> Iterator[IO[bytes]]:
    """The file gets its name only once all of it is on the disk. Like the cache, it is for its owner alone."""
    if path.exists() and not path.is_file():  # A named pipe or a device must not be replaced by a file.
        with path.open("wb") as stream:
            yield stream
        return
    try:
        descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error
    try:
        with open(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)


@click.command(short_help="Write conversations to one file.")
@click.option("--output", "-o", required=True, metavar="FILE", help="The file to write, or - for standard output.")
@reporting
@directory_option
def export(place: Place, ids: Sequence[str], output: str) -> Report:
    """Write conversations, with their states and titles, to one file for `import`. The file holds their prompts.

    Their ids, from `ls`, follow the directory.
    """
    _require_ids(ids)
    directory = _directory_of(place)
    if output == _PIPE:
        if click.get_current_context().params["as_json"]:
            raise click.UsageError("--json and --output - both need standard output: give one of them.")
        if sys.stdout.isatty():
            raise click.UsageError("An export is not text: send standard output to a file or a pipe.")
    elif Path(os.path.expanduser(output)).resolve().is_relative_to(directory.path.resolve()):
        raise UsageError("a cache directory must have no other files in it: write the export somewhere else")
    with open_export(directory, ids) as exported:
        target = nullcontext(sys.stdout.buffer) if output == _PIPE else _written_whole(Path(os.path.expanduser(output)))
        with target as file, _progress("exporting", exported.payload_bytes) as progress:
            exported.write_to(file, progress)
            file.flush()
    exported_ids = [each.id for each in exported.conversations]
    with redirect_stdout(sys.stderr) if output == _PIPE else nullcontext():
        print(f"Exported {some_of(exported_ids)}: {format_size(exported.payload_bytes)}.")
    return {"ids": exported_ids, "bytes": exported.payload_bytes}


@click.command("import", short_help="Add the conversations of a file from export.")
@reporting
@directory_option
def import_(place: Place, files: Sequence[str]) -> Report:
    """Add the conversations of a file from `export`, or of - for standard input, to a new or running directory.

    Import only from someone you trust: the model will take the file's KV for what it has read itself.
    """
    if len(files) != 1:
        raise click.UsageError("Give the cache directory, and then one file from `export`, or - for standard input.")
    path = _directory_of(place).path
    (name,) = files
    with nullcontext(sys.stdin.buffer) if name == _PIPE else open(os.path.expanduser(name), "rb") as file:
        imported = import_file(path, file, "the input" if name == _PIPE else name, _progress)
    print(f"Imported {format_size(imported.written_bytes)}. {format_size(imported.present_bytes)} were there already.")
    if imported.evicted_bytes:
        print(f"To make room, {format_size(imported.evicted_bytes)} of what was used longest ago were evicted.")
    for warning in imported.warnings:
        print(warning)
    return asdict(imported)
