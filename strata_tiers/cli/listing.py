"""The commands that show what a cache directory or a bucket holds, and what the cache has saved."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from datetime import datetime

import click

from ..blocks.entry import KEPT
from ..blocks.keys import model_of
from ..blocks.tree import PrefixTree
from ..config.sizes import format_size
from ..config.text import ago
from ..tiers import history
from ..upkeep.inventory import (
    NS_PER_S,
    Facts,
    Sharers,
    Summary,
    ThreadSummary,
    conversations,
    differences,
    entries_of,
    find,
    identity_of,
    states_of,
)
from ..upkeep.place import Place
from .common import Report, directory_option, print_table, reporting, some_of

_TITLE_COLUMNS = 48
_SHOWN_FACTS = 3
_SHOWN_DAYS = 7


@dataclass(frozen=True, order=True)
class _Checkpoint:
    tokens: int
    kept: bool

    def __str__(self) -> str:
        return f"{self.tokens:,} (kept)" if self.kept else f"{self.tokens:,}"


def _variant(identity: str, facts: Facts) -> str:
    """An identity, with a few of the facts that tell it from the model's others."""

    def is_digest(name: str) -> bool:
        """A long value is stored as a digest, which tells a reader nothing. It is shown only if there is no other."""
        return facts[name].startswith("#")

    # The layout and its rows differ as a result of some setting, which is the better thing to show.
    names = sorted(facts, key=lambda name: (is_digest(name), name in ("layout", "rows")))[:_SHOWN_FACTS]
    if not all(map(is_digest, names)):
        names = [name for name in names if not is_digest(name)]
    return ", ".join([identity, *(f"{name.rpartition('.')[2]}={facts[name]}" for name in names)])


def _when(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M}"


def _with_age(seconds: float) -> str:
    return f"{_when(seconds)}, {ago(seconds)}"


def _shortened(title: str) -> str:
    return title if len(title) <= _TITLE_COLUMNS else title[: _TITLE_COLUMNS - 3] + "..."


def _in_brief(thread: ThreadSummary) -> str:
    return f"{thread.tokens:,} tokens, {format_size(thread.bytes)}: {_shortened(thread.title) or 'no title'}"


@click.command()
@reporting
@directory_option
def ls(place: Place) -> Report:
    """List the conversations, the most recently used first. A session's other threads are under its row."""
    tree = place.snapshot().tree
    listed = conversations(tree)
    facts = differences(tree, listed)
    identities_by_model = defaultdict[str, set[str]](set)
    for each in listed:
        for summary in (each, *each.threads):
            identities_by_model[summary.model].add(summary.identity)

    def row(name: str, summary: Summary) -> Sequence[object]:
        model = summary.model
        if len(identities_by_model[model]) > 1:
            model += f" ({_variant(summary.identity, facts[summary.identity])})"
        size = format_size(summary.bytes)
        return name, summary.tokens, summary.states, size, _when(summary.used_at), model, _shortened(summary.title)

    rows: list[Sequence[object]] = [("ID", "TOKENS", "STATES", "SIZE", "LAST USED", "MODEL", "TITLE")]
    for each in listed:
        rows.append(row(f"{each.id} pinned" if each.pinned else each.id, each))
        rows += [row(f"- {thread.kind}", thread) for thread in each.threads]
    print_table(rows)
    return {"conversations": [each.report() for each in listed]}


@click.command()
@reporting
@directory_option
def show(place: Place, ids: Sequence[str]) -> Report:
    """Show a conversation's checkpoints, what it shares, and its age."""
    if len(ids) != 1:
        raise click.UsageError("Give one id from `ls`.")
    tree = place.snapshot().tree
    listed = conversations(tree)
    one = find(listed, ids[0])
    latest = one.ends[0]
    facts = differences(tree, listed)[one.identity]
    shared = Sharers(listed, without=set(one.ends)).of(one.id, [latest])
    others_entries = entries_of(end for other in listed if other is not one for end in other.ends)
    own_bytes = sum(entry.size for entry in entries_of(one.ends) - others_entries)
    checkpoints = sorted({_Checkpoint(state.position, bool(state.flags & KEPT)) for state in states_of(latest)})
    parked_at = max(entry.parked_at for entry in latest.subtree()) / NS_PER_S
    rows = {
        "id": one.id,
        "title": one.title or "none",
        "pinned": "yes" if one.pinned else "no",
        "model": f"{one.model} ({_variant(one.identity, facts)})",
        "tokens": f"{one.tokens:,}",
        "size": f"{format_size(one.bytes)}, of which {format_size(own_bytes)} is its own",
        "checkpoints": "; ".join(map(str, checkpoints)) or "none",
        "dead branches": one.branches,
        "shares": f"its first {shared.tokens:,} tokens, with {some_of(shared.others)}" if shared.tokens else "nothing",
        "last parked": _with_age(parked_at),
        "last used": _with_age(one.used_at),
    }
    print_table([*rows.items(), *((f"- {thread.kind}", _in_brief(thread)) for thread in one.threads)])
    return one.report() | {
        "own_bytes": own_bytes,
        "checkpoints": [asdict(each) for each in checkpoints],
        "shared": asdict(shared),
        "parked_at": parked_at,
        "differences": facts,
    }


def _history(counters: Counter[str], block_bytes: int) -> Report:
    report: Report = {
        "requests": counters[history.REQUESTS],
        "reused_tokens": counters[history.REUSED],
        "read_tokens": counters[history.READ],
        "saved_s": history.totals_of(counters).saved_s,
        "misses": history.family(counters, history.MISS),
        "evicted_bytes": counters[history.EVICTED] * block_bytes,
        "parks_over_budget": counters[history.OVER_BUDGET],
        "written_bytes_by_day": history.family(counters, history.WRITTEN),
    }
    share = report["reused_tokens"] / max(1, report["reused_tokens"] + report["read_tokens"])
    rows = [
        ("requests", f"{report['requests']:,}"),
        ("tokens reused", f"{report['reused_tokens']:,} ({share:.1%})"),
        ("tokens read", f"{report['read_tokens']:,}"),
        ("misses", ", ".join(f"{count:,} {reason}" for reason, count in report["misses"].items()) or "none"),
        ("evicted", format_size(report["evicted_bytes"])),
    ]
    if report["parks_over_budget"]:
        rows.append(("parks past daily_writes", f"{report['parks_over_budget']:,}"))
    days = list(report["written_bytes_by_day"].items())[-_SHOWN_DAYS:]
    rows += [(f"written {day}", format_size(size)) for day, size in days]
    print_table(rows)
    return report


@click.command()
@reporting
@directory_option
def stats(place: Place) -> Report:
    """Show what a directory or a bucket holds, each model's share, and what the cache has saved so far."""
    snapshot = place.snapshot()
    totals = snapshot.totals()
    report = _contents(snapshot.tree, snapshot.format_version, totals)
    if snapshot.counters is not None:
        print()
        report |= _history(snapshot.counters, totals["block_bytes"])
    return report


def _contents(tree: PrefixTree, version: int, totals: Report) -> Report:
    listed = conversations(tree)
    facts = differences(tree, listed)
    bytes_by_model = Counter[str]()
    bytes_by_identity = Counter[tuple[str, str]]()  # By a model's name and an identity. Each salt has a root.
    for root in tree.roots:
        size = sum(entry.size for entry in root.subtree())
        bytes_by_model[model_of(root)] += size
        bytes_by_identity[model_of(root), identity_of(root)] += size
    report: Report = {
        "format_version": version,
        "conversations": len(listed),
        "entries": sum(1 for entry in tree.entries.values() if entry.size),
        **totals,
        "payload_bytes": bytes_by_model.total(),
    }
    rows = [_number_row(name, number) for name, number in report.items()]
    identities = []
    for (model, identity), size in bytes_by_identity.most_common():
        if identity in facts:  # Otherwise it has only adapters' notes, and no conversation.
            identities.append({"id": identity, "model": model, "bytes": size, "differences": facts[identity]})
            rows.append((f"- {model} ({_variant(identity, facts[identity])})", format_size(size)))
    print_table(rows)
    return report | {"models": dict(bytes_by_model), "identities": identities}


def _number_row(name: str, number: int) -> tuple[str, str]:
    """From a name in the JSON, such as "used_bytes"."""
    label = name.removesuffix("_bytes").replace("_", " ")
    return label, format_size(number) if name.endswith("_bytes") else str(number)
