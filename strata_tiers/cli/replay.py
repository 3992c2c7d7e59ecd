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
from ..replay.traces import read_trace
from .common import Report, print_table, reporting

_OPTIMUM = "optimum"
_DEFAULT_PLOT = Path("replay.png")


def _capacities(context: object, parameter: object, texts: Sequence[str]) -> list[int]:
    found = set()
    for word in (word for text in texts for word in text.replace("_", "").split(",")):
        if not (match := re.fullmatch(r"([1-9]\d*(?:\.\d+)?)([km]?)", word.strip().lower())):
            raise click.BadParameter(
                f"{word!r} is not a number of tokens such as 2048000 or 2M; a comma separates capacities"
            )
        found.add(int(float(match[1]) * {"": 1, "k": 10**3, "m": 10**6}[match[2]]))
    return sorted(found)


def _plot(capacities: Sequence[int], curves: dict[str, list[float]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, PercentFormatter

    axes = (figure := Figure(figsize=(6.4, 4), layout="constrained")).subplots()
    for name, rates in curves.items():
        axes.plot(
            capacities, rates, "--" if name == _OPTIMUM else "o-", label="offline optimum" if name == _OPTIMUM else name
        )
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
@click.option("--capacity-tokens", "capacities", metavar="N", multiple=True, required=True, callback=_capacities,
              help="The cache's size. Repeat it, or separate with commas, to compare sizes.")  # fmt: skip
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
    block_tokens, requests = read_trace(trace, block_tokens)
    comparing = len(capacities) > 1 or plot is not None
    curves: dict[str, list[float]] = {name: [] for name in ((policy, "lru", _OPTIMUM) if comparing else (policy,))}
    for name, tokens in tqdm(
        [(name, size) for name in curves for size in capacities], "replaying", leave=False, disable=None
    ):
        blocks = tokens // block_tokens
        curves[name].append(
            optimal_hit_rate(requests, blocks) if name == _OPTIMUM else hit_rate(requests, blocks, POLICIES[name]())
        )
    results = [
        {"capacity_tokens": tokens} | {name: rates[index] for name, rates in curves.items()}
        for index, tokens in enumerate(capacities)
    ]
    print_table(
        [
            ("TOKENS", *map(str.upper, curves)),
            *((each["capacity_tokens"], *(f"{each[name]:.1%}" for name in curves)) for each in results),
        ]
    )
    if comparing and can_plot:
        _plot(capacities, curves, trace.name, plot := plot or _DEFAULT_PLOT)
        print(f"Plotted in {plot}.")
    elif comparing:
        print("For a plot, install the `plot` extra of strata-tiers.")
    return {
        "policy": policy,
        "requests": len(requests),
        "block_tokens": block_tokens,
        "capacity_tokens": capacities[-1],
        "hit_rate": curves[policy][-1],
        "results": results,
        "plot": plot and str(plot),
    }
