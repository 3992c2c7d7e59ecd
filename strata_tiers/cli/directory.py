"""The commands that check and clean a cache directory or a bucket."""

from __future__ import annotations

import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import click
import humanfriendly

from ..config.sizes import format_size, parse_size
from ..config.urls import checked_url
from ..errors import ConfigError, StorageError, StrataError
from ..remote.directory_note import Provenance, bucket_of, provenance_of
from ..tiers.directory import REMOTE
from ..upkeep.bucket import BucketPlace, connected
from ..upkeep.bucket.copies import ErasingCopies
from ..upkeep.directory import DirectoryPlace, UnreadableCatalog
from ..upkeep.erasing import Erasing
from ..upkeep.inventory import NS_PER_S, Sharing
from ..upkeep.place import Place, Removal, Removed
from ..upkeep.pruning import DropKeys, Pruning
from .common import Report, byte_bar, directory_option, reporting, some_of

_MONTH_S = 30 * 86_400
_identity_option = click.option("--identity", help="Only this identity of a model, as in `stats`.")
_dry_run_option = click.option("--dry-run", is_flag=True, help="Only say what would go.")


@click.command()
@click.option("--repair", is_flag=True, help="Drop what is damaged, with all that was built on it.")
@reporting
@directory_option
def verify(place: Place, repair: bool) -> Report:
    """Read every block and check it. Exits with 1 if damage is left."""
    try:
        snapshot = place.snapshot()
    except UnreadableCatalog:
        if not repair:
            raise
        place.apply(DropKeys())
        print("The catalog was damaged or missing. The cache is now empty.")
        return {"checked_bytes": 0, "damaged_entries": 0, "damaged_rows": 0, "damaged_catalog": True, "repaired": True}
    total = sum(entry.size for entry in snapshot.tree.entries.values())
    with byte_bar("verifying", total) as bar:
        damaged = snapshot.damaged(bar.update)
    rows = "index objects" if place.url else "catalog rows"
    print(f"Checked {format_size(total)}: {len(damaged)} damaged entries, {snapshot.broken_rows} damaged {rows}.")
    has_damage = bool(damaged or snapshot.broken_rows)
    repaired = False
    if has_damage and repair:
        repaired = not _remove(place, DropKeys(damaged)).in_use
    return {
        "checked_bytes": total,
        "damaged_entries": len(damaged),
        "damaged_rows": snapshot.broken_rows,
        "damaged_catalog": False,
        "repaired": repaired,
        "exit_code": int(has_damage and not repaired),
    }


def _remove(place: Place, removal: Removal, *, wipe: bool = False, dry_run: bool = False) -> Removed:
    with byte_bar("compacting") as bar:
        removed = place.apply(removal, wipe=wipe, dry_run=dry_run, progress=bar.update)
    _print_removed(removed, place.url, dry_run)
    return removed


def _print_removed(removed: Removed, url: str | None, dry_run: bool) -> None:
    size = format_size(removed.bytes)
    left = format_size(removed.directory_bytes)
    if url:
        print(f"Would remove {size} from {url}." if dry_run else f"Removed {size} from {url}, which now holds {left}.")
    else:
        print(f"Would remove {size}." if dry_run else f"Removed {size}. The directory now takes {left}.")
    if removed.in_use:
        print(f"{removed.in_use} entries stay, because a running engine is using them.")


def _seconds(age: str) -> float:
    """humanfriendly knows no months, and would take a bare number for seconds and "1M" for a minute."""
    if months := re.fullmatch(r"\s*(\d+\.?\d*)\s*(mo|months?)\s*", age, re.IGNORECASE):
        return float(months[1]) * _MONTH_S
    if re.search(r"[\d\s]M\s*$", age):
        raise click.BadParameter(f"{age!r} could be minutes or months: write min or month", param_hint="--older-than")
    has_unit = age.strip() and age.strip()[-1].isalpha()
    if has_unit:
        with suppress(humanfriendly.InvalidTimespan):
            return humanfriendly.parse_timespan(age)
    raise click.BadParameter(f"{age!r} is not an age such as 12h, 30d, 2w or 1month", param_hint="--older-than")


@click.command()
@click.option(
    "--max-size", metavar="SIZE", help="Remove the least recently used until the directory fits, as in 10GiB."
)
@click.option("--older-than", metavar="AGE", help="Remove what was not used for this long, as in 30d or 1month.")
@click.option("--model", help="Touch only this model, named as in `ls`. On its own, removes all of it.")
@_identity_option
@_dry_run_option
@reporting
@directory_option
def prune(
    place: Place,
    max_size: str | None,
    older_than: str | None,
    model: str | None,
    identity: str | None,
    dry_run: bool,
) -> Report:
    """Remove entries by size, age, model or identity, and give the space back. The quota stays as it is."""
    if max_size is None and older_than is None and model is None and identity is None:
        raise click.UsageError("Give --max-size, --older-than, --model or --identity.")
    most_bytes = None if max_size is None else parse_size(max_size, "--max-size")
    used_before_ns = None if older_than is None else time.time_ns() - int(_seconds(older_than) * NS_PER_S)
    removal = Pruning(most_bytes, used_before_ns, model, identity)
    removed = _remove(place, removal, dry_run=dry_run)
    if removal.spared_pins:
        print("Pinned conversations stay. `unpin` or `rm` lets them go.")
    return asdict(removed) | {"dry_run": dry_run}


@click.command(short_help="Remove conversations, and wipe what they leave behind.")
@click.option("--model", help="Every conversation of this model, named as in `ls`.")
@_identity_option
@click.option("--all", "everything", is_flag=True, help="Every conversation.")
@click.option("--remote", metavar="URL", help="Remove their copies from this bucket, whichever the directory names.")
@_dry_run_option
@reporting
@directory_option
def rm(
    place: Place,
    ids: Sequence[str],
    model: str | None,
    identity: str | None,
    everything: bool,
    remote: str | None,
    dry_run: bool,
) -> Report:
    """Remove conversations, so that neither their tokens, their titles nor their KV stay readable.

    Their ids, from `ls`, follow the directory. A session goes with its subagents and side requests.
    A prefix that another conversation shares stays.
    If the directory is used with a bucket, their copies there go too. A copy of the directory leaves the bucket alone.
    """
    if not (ids or model is not None or identity is not None or everything):
        raise click.UsageError("Give ids from `ls`, --model, --identity or --all.")
    if remote is not None:
        if place.url:
            raise click.UsageError("--remote goes with a directory, and not with a bucket's URL.")
        remote = checked_url(remote)
    erasing = Erasing(ids, model=model, identity=identity, everything=everything)
    removed = _remove(place, erasing, wipe=True, dry_run=dry_run)
    _print_shared(erasing.shared)
    report = asdict(removed)
    shared = [asdict(each) for each in erasing.shared]

    erased = erasing.erased
    if isinstance(place, DirectoryPlace) and (erased.ends or erased.loose_chunks):
        url = remote or _noted_url(place.path)
        if url and (remote or _speaks_for_bucket(place.path, url)):
            copies = ErasingCopies(erased)
            report["remote_bytes"] = _erase_copies(place.path, url, copies, dry_run).bytes
            shared += [asdict(each) | {"remote": url} for each in copies.shared]
        elif url:
            remedy = "give --remote" if dry_run else "run `ls` and `rm` on its URL"
            print(f"This is a copy of a directory, so {url} is left alone. To remove from it too, {remedy}.")
            report["remote_left_alone"] = url
    return report | {"shared": shared, "dry_run": dry_run, "exit_code": int(bool(removed.in_use))}


def _noted_url(directory: Path) -> str | None:
    """It is checked before any message quotes it, because someone may have put a password in the note."""
    url = bucket_of(directory)
    try:
        return checked_url(url) if url else None
    except ConfigError as error:
        raise _still_in_bucket(directory, error) from None


def _still_in_bucket(directory: Path, error: StrataError) -> StorageError:
    return StorageError(
        f"the bucket still has its copy: {error}. Run `ls` and `rm` on its URL later. "
        f"If it is no longer in use, delete {directory / REMOTE}"
    )


def _speaks_for_bucket(directory: Path, url: str) -> bool:
    """False for a copy of the directory that is used with the bucket. Raises if there is no telling."""
    provenance = provenance_of(directory)
    if provenance is Provenance.UNKNOWN:
        raise StorageError(
            f"the bucket still has its copy: there is no telling whether {directory} is the directory that is used "
            f"with {url}, or a backup of it. Run `ls` and `rm` on that URL. To remove from both at once, "
            f"give `--remote {url}`, or first start an engine here with that bucket"
        )
    return provenance is Provenance.ORIGINAL


def _erase_copies(directory: Path, url: str, copies: ErasingCopies, dry_run: bool) -> Removed:
    try:
        with connected(url) as requests:
            removed = BucketPlace(requests).erase_copies(copies, dry_run=dry_run)
    except StrataError as error:
        raise _still_in_bucket(directory, error) from None
    _print_removed(removed, url, dry_run)
    _print_shared(copies.shared, where=f" in {url}")
    return removed


def _print_shared(shared: Sequence[Sharing], where: str = "") -> None:
    for each in shared:
        if each.tokens:
            print(f"The first {each.tokens:,} tokens of {each.id} stay{where}, shared with {some_of(each.others)}.")
