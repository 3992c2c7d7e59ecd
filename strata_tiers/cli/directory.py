"""The commands that inspect and clean a cache directory."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from datetime import datetime
from pathlib import Path

import click
import humanfriendly

from .. import upkeep
from ..blocks.keys import model_of
from ..config.sizes import format_size, parse_size
from ..errors import StorageError
from ..inventory import Snapshot, conversations
from ..tiers.catalog import FORMAT_VERSION
from ..tiers.directory import bytes_used
from .common import Report, byte_bar, directory_option, print_table, reporting


@click.command()
@reporting
@directory_option
def ls(directory: Path) -> Report:
    """List the conversations, the most recently used first."""
    listed = list(conversations(Snapshot(directory).tree).values())
    rows = [
        (
            each.id,
            each.tokens,
            each.states,
            format_size(each.bytes),
            f"{datetime.fromtimestamp(each.used_at):%Y-%m-%d %H:%M}",
            each.model,
        )
        for each in listed
    ]
    print_table([("ID", "TOKENS", "STATES", "SIZE", "LAST USED", "MODEL"), *rows])
    return {"conversations": [asdict(each) for each in listed]}


@click.command()
@reporting
@directory_option
def stats(directory: Path) -> Report:
    """Show how much of its quota a directory uses, and for which models."""
    snapshot = Snapshot(directory)
    tree, header = snapshot.tree, snapshot.header
    models: Counter[str] = Counter()
    for root in tree.roots:
        models[model_of(root)] += sum(entry.size for entry in root.subtree())
    report: Report = {
        "format_version": FORMAT_VERSION,
        "conversations": len(conversations(tree)),
        "entries": sum(bool(entry.size) for entry in tree.entries.values()),
        "block_bytes": header.block_bytes,
        "quota_bytes": header.quota_bytes,
        "directory_bytes": bytes_used(directory),
        "used_bytes": tree.blocks * header.block_bytes,
        "payload_bytes": models.total(),
    }
    rows = [
        (name.removesuffix("_bytes").replace("_", " "), format_size(value) if name.endswith("_bytes") else value)
        for name, value in report.items()
    ]
    print_table([*rows, *((f"  {model}", format_size(size)) for model, size in models.most_common())])
    return report | {"models": dict(models)}


@click.command()
@click.option("--repair", is_flag=True, help="Drop what is damaged, with all that was built on it.")
@reporting
@directory_option
def verify(directory: Path, repair: bool) -> Report:
    """Read every block and check it. Exits with 1 if damage is left."""
    try:
        snapshot = Snapshot(directory)
    except StorageError:
        if not repair:
            raise
        upkeep.apply(directory, upkeep.drop_keys([]))
        print("The catalog was damaged or missing. The cache is now empty.")
        return {"checked_bytes": 0, "damaged_entries": 0, "damaged_rows": 0, "damaged_catalog": True, "repaired": True}
    total = sum(entry.size for entry in snapshot.tree.entries.values())
    with byte_bar("verifying", total) as bar:
        damaged = snapshot.damaged(bar.update)
    found = bool(damaged or snapshot.broken_rows)
    print(f"Checked {format_size(total)}: {len(damaged)} damaged entries, {snapshot.broken_rows} damaged catalog rows.")
    repaired = found and repair and not _remove(directory, upkeep.drop_keys(damaged)).in_use
    return {
        "checked_bytes": total,
        "damaged_entries": len(damaged),
        "damaged_rows": snapshot.broken_rows,
        "damaged_catalog": False,
        "repaired": repaired,
        "exit_code": int(found and not repaired),
    }


def _remove(directory: Path, removal: upkeep.Removal, wipe: bool = False) -> upkeep.Removed:
    with byte_bar("compacting") as bar:
        removed = upkeep.apply(directory, removal, wipe=wipe, progress=bar.update)
    print(f"Removed {format_size(removed.bytes)}. The directory now takes {format_size(removed.directory_bytes)}.")
    if removed.in_use:
        print(f"{removed.in_use} entries stay, because a running engine is using them.")
    return removed


def _seconds(text: str) -> float:
    try:
        if text.strip()[-1:].isalpha():
            return humanfriendly.parse_timespan(text)
    except humanfriendly.InvalidTimespan:
        pass
    raise click.BadParameter(f"{text!r} is not an age such as 12h, 30d or 2w", param_hint="--older-than")


@click.command()
@click.option(
    "--max-size", metavar="SIZE", help="Remove the least recently used until the directory fits, as in 10GiB."
)
@click.option("--older-than", metavar="AGE", help="Remove what was not used for this long, as in 30d.")
@click.option("--model", help="Touch only this model, named as in `ls`. On its own, removes all of it.")
@click.option("--dry-run", is_flag=True, help="Only say what would go.")
@reporting
@directory_option
def prune(directory: Path, max_size: str | None, older_than: str | None, model: str | None, dry_run: bool) -> Report:
    """Remove entries by size, age or model, and give the space back. The quota stays as it is."""
    if max_size is None and older_than is None and model is None:
        raise click.UsageError("Give --max-size, --older-than or --model.")
    most_bytes = None if max_size is None else parse_size(max_size, "--max-size")
    used_before_ns = None if older_than is None else time.time_ns() - int(_seconds(older_than) * 1e9)
    removal = upkeep.pruning(most_bytes, used_before_ns, model)
    removed = upkeep.preview(directory, removal) if dry_run else _remove(directory, removal)
    if dry_run:
        print(f"Would remove {format_size(removed.bytes)}.")
    return asdict(removed) | {"dry_run": dry_run}


@click.command(short_help="Remove conversations, and wipe what they leave behind.")
@click.option("--model", help="Every conversation of this model, named as in `ls`.")
@click.option("--all", "everything", is_flag=True, help="Every conversation.")
@reporting
@directory_option
def rm(directory: Path, ids: Sequence[str], model: str | None, everything: bool) -> Report:
    """Remove conversations, so that neither their tokens nor their KV stay readable.

    Their ids, from `ls`, follow the directory. A prefix that another conversation shares stays.
    """
    if not (ids or model is not None or everything):
        raise click.UsageError("Give ids from `ls`, --model or --all.")
    removed = _remove(directory, upkeep.removing(ids, model, everything), wipe=True)
    return asdict(removed) | {"exit_code": int(bool(removed.in_use))}
