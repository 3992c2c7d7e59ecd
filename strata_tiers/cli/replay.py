"""`replay`: hit rates of a trace, to choose a tier's size and policy."""

from __future__ import annotations

import importlib.util
import re
from collections.abc import Sequence
from pathlib import Path

import click
from tqdm import tqdm

from ..blocks.manager import POLICIES
from ..errors import ConfigError
from ..replay import hit_rate, optimal_hit_rate
from ..replay.traces import Trace, read_trace
from .common import Report, print_table, reporting

_OPTIMUM = "optimum"
_DEFAULT_PLOT = Path("replay.png")
_CAPACITY = re.compile(r"(?P<number>[1-9]\d*(\.\d+)?)(?P<unit>[km]?)")
_UNITS = {"": 1, "k": 10**3, "m": 10**6}

_Curves = dict[str, list[float]]  # For each policy and the optimum, the hit rate at each capacity.


def _capacities(context: object, parameter: object, texts: Sequence[str]) -> list[int]:
    """The distinct numbers of tokens in all uses of --capacity-tokens, from the smallest."""
    found = set()
    for text in texts:
        for word in text.replace("_", "").split(","):
            match = _CAPACITY.fullmatch(word.strip().lower())
            if not match:
                raise click.BadParameter(
                    f"{word!r} is not a number of tokens such as 2048000 or 2M; a comma separates capacities"
                )
            found.add(int(float(match["number"]) * _UNITS[match["unit"]]))
    return sorted(found)


def _measure(trace: Trace, names: Sequence[str], capacities: Sequence[int]) -> _Curves:
    curves: _Curves = {name: [] for name in names}
    runs = [(name, tokens) for name in curves for tokens in capacities]
    for name, tokens in tqdm(runs, "replaying", leave=False, disable=None):
        blocks = tokens // trace.block_tokens
        if name == _OPTIMUM:
            curves[name].append(optimal_hit_rate(trace.requests, blocks))
        else:
            curves[name].append(hit_rate(trace.requests, blocks, POLICIES[name]()))
    return curves


def _print_curves(capacities: Sequence[int], curves: _Curves) -> None:
    rows = [["TOKENS", *(name.upper() for name in curves)]]
    for index, tokens in enumerate(capacities):
        rows.append([str(tokens), *(f"{rates[index]:.1%}" for rates in curves.values())])
    print_table(rows)


def _plot(capacities: Sequence[int], curves: _Curves, title: str, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, PercentFormatter

    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for name, rates in curves.items():
        if name == _OPTIMUM:
            axes.plot(capacities, rates, "--", label="offline optimum")
        else:
            axes.plot(capacities, rates, "o-", label=name)
    axes.set(xscale="log", xlabel="capacity (tokens)", ylabel="prompt blocks found", title=title, ylim=(0, None))
    axes.xaxis.set_major_formatter(EngFormatter())
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)
    axes.legend()
    try:
        figure.savefig(path)
    except ValueError as error:
        raise ConfigError(f"cannot write {path}: {error}") from error


@click.command(short_help="Report a request trace's hit rate at given sizes.")
@click.argument("trace", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--capacity-tokens",
    "capacities",
    metavar="N",
    multiple=True,
    required=True,
    callback=_capacities,
    help="The cache's size. Repeat it, or separate with commas, to compare sizes.",
)
@click.option("--policy", type=click.Choice(list(POLICIES)), default="lru", show_default=True)
@click.option(
    "--plot", type=click.Path(dir_okay=False, path_type=Path), help=f"With several sizes, default {_DEFAULT_PLOT}."
)
@click.option("--block-tokens", type=click.IntRange(1), help="Tokens for each id, if the trace does not show it.")
@reporting
def replay(trace: Path, capacities: list[int], policy: str, plot: Path | None, block_tokens: int | None) -> Report:
    """Run an eviction policy over a request trace, and report the share of prompt blocks found as a prefix."""
    can_plot = importlib.util.find_spec("matplotlib") is not None
    if plot and not can_plot:
        raise ConfigError("--plot needs the `plot` extra of strata-tiers")
    recorded = read_trace(trace, block_tokens)
    comparing = len(capacities) > 1 or plot is not None
    names = (policy, "lru", _OPTIMUM) if comparing else (policy,)
    curves = _measure(recorded, names, capacities)
    _print_curves(capacities, curves)
    if comparing and can_plot:
        plot = plot or _DEFAULT_PLOT
        _plot(capacities, curves, trace.name, plot)
        print(f"Plotted in {plot}.")
    elif comparing:
        print("For a plot, install the `plot` extra of strata-tiers.")

    results = []
    for index, tokens in enumerate(capacities):
        rates_by_name = {name: rates[index] for name, rates in curves.items()}
        results.append({"capacity_tokens": tokens, **rates_by_name})
    return {
        "policy": policy,
        "requests": len(recorded.requests),
        "block_tokens": recorded.block_tokens,
        "capacity_tokens": capacities[-1],
        "hit_rate": curves[policy][-1],
        "results": results,
        "plot": str(plot) if plot else None,
    }
