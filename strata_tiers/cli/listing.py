"""The commands that show what a cache directory holds, and what it has saved."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from datetime import datetime

import click

from ..blocks.entry import KEPT
from ..blocks.keys import model_of
from ..blocks.tree import PrefixTree
from ..config.sizes import format_size
from ..config.text import ago
from ..tiers import history
from ..upkeep.inventory import (
    Conversation,
    Sharers,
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

_TITLE_COLUMNS, _SHOWN_FACTS, _SHOWN_DAYS = 48, 3, 7


def _variant(identity: str, facts: Mapping[str, str]) -> str:
    """A digest says less than a value, so those come last."""
    names = sorted(facts, key=lambda name: (facts[name].startswith("#"), name in ("layout", "rows")))[:_SHOWN_FACTS]
    plain = [name for name in names if not facts[name].startswith("#")] or names
    return ", ".join([identity, *(f"{name.rpartition('.')[2]}={facts[name]}" for name in plain)])


def _when(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M}"


def _with_age(seconds: float) -> str:
    return f"{_when(seconds)}, {ago(seconds)}"


def _shortened(title: str) -> str:
    return title if len(title) <= _TITLE_COLUMNS else title[: _TITLE_COLUMNS - 3] + "..."


def _lines_of(conversation: Conversation) -> list[Conversation | ThreadSummary]:
    return [conversation, *conversation.threads]


def _in_brief(thread: ThreadSummary) -> str:
    return f"{thread.tokens:,} tokens, {format_size(thread.bytes)}: {_shortened(thread.title) or 'no title'}"


@click.command()
@reporting
@directory_option
def ls(place: Place) -> Report:
    """List the conversations, the most recently used first. A session's other threads are under its row."""
    listed = conversations(tree := place.snapshot().tree)
    facts = differences(tree, listed)
    identities = {(line.model, line.identity) for each in listed for line in _lines_of(each)}
    variants = Counter(model for model, _ in identities)
    rows: list[Sequence[object]] = [("ID", "TOKENS", "STATES", "SIZE", "LAST USED", "MODEL", "TITLE")]
    for each in listed:
        for line in _lines_of(each):
            name = f"- {line.kind}" if isinstance(line, ThreadSummary) else line.id
            model = line.model
            if variants[model] > 1:
                model += f" ({_variant(line.identity, facts[line.identity])})"
            size, title = format_size(line.bytes), _shortened(line.title)
            rows.append((name, line.tokens, line.states, size, _when(line.used_at), model, title))
    print_table(rows)
    return {"conversations": [each.report() for each in listed]}


@click.command()
@reporting
@directory_option
def show(place: Place, ids: Sequence[str]) -> Report:
    """Show a conversation's checkpoints, what it shares, and its age."""
    if len(ids) != 1:
        raise click.UsageError("Give one id from `ls`.")
    listed = conversations(tree := place.snapshot().tree)
    one = find(listed, ids[0])
    entries, shared, facts = (
        entries_of(one.ends),
        Sharers(listed, without=one.ends).of(one.id, [one.ends[0]]),
        differences(tree, listed)[one.identity],
    )
    own = entries - entries_of(end for other in listed if other is not one for end in other.ends)
    states = sorted({(each.position, bool(each.flags & KEPT)) for each in states_of(one.ends[0])})
    own_bytes, parked_at = sum(each.size for each in own), max(each.parked_at for each in one.ends[0].subtree()) / 1e9
    rows = {
        "id": one.id,
        "title": one.title or "none",
        "model": f"{one.model} ({_variant(one.identity, facts)})",
        "tokens": f"{one.tokens:,}",
        "size": f"{format_size(one.bytes)}, of which {format_size(own_bytes)} is its own",
        "checkpoints": "; ".join(f"{at:,}" + " (kept)" * kept for at, kept in states) or "none",
        "dead branches": one.branches,
        "shares": f"its first {shared.tokens:,} tokens, with {some_of(shared.others)}" if shared.tokens else "nothing",
        "last parked": _with_age(parked_at),
        "last used": _with_age(one.used_at),
    }
    print_table([*rows.items(), *((f"- {thread.kind}", _in_brief(thread)) for thread in one.threads)])
    checkpoints = [{"tokens": at, "kept": kept} for at, kept in states]
    more = {"own_bytes": own_bytes, "checkpoints": checkpoints, "shared": asdict(shared), "parked_at": parked_at}
    return one.report() | more | {"differences": facts}


def _history(counters: Counter[str], block_bytes: int) -> Report:
    report: Report = {
        "requests": counters[history.REQUESTS],
        "reused_tokens": counters[history.REUSED],
        "read_tokens": counters[history.READ],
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
        *[("parks past daily_writes", f"{report['parks_over_budget']:,}")] * bool(report["parks_over_budget"]),
    ]
    days = list(report["written_bytes_by_day"].items())[-_SHOWN_DAYS:]
    print_table([*rows, *((f"written {day}", format_size(size)) for day, size in days)])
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
    models, sizes, facts = Counter[str](), Counter[tuple[str, str]](), differences(tree, listed)
    for root in tree.roots:
        models[model_of(root)] += (size := sum(entry.size for entry in root.subtree()))
        sizes[model_of(root), identity_of(root)] += size
    report: Report = {
        "format_version": version,
        "conversations": len(listed),
        "entries": sum(bool(entry.size) for entry in tree.entries.values()),
        **totals,
        "payload_bytes": models.total(),
    }
    rows = [
        (name.removesuffix("_bytes").replace("_", " "), format_size(value) if name.endswith("_bytes") else value)
        for name, value in report.items()
    ]
    identities = [
        {"id": key, "model": model, "bytes": size, "differences": facts[key]}
        for (model, key), size in sizes.most_common()
        if key in facts
    ]
    rows += [
        (f"- {model} ({_variant(key, facts[key])})", format_size(size))
        for (model, key), size in sizes.most_common()
        if key in facts
    ]
    print_table(rows)
    return report | {"models": dict(models), "identities": identities}
