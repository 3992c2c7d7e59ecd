"""Draws the speed targets from the benchmarks' output: `python -m bench.chart OUTPUT... docs/speed.png`."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure


def _share_targets(outputs: list[str]) -> list[dict[str, Any]]:
    """The figures whose target is a share of a baseline's speed, as in ">= 0.8"."""
    chosen = []
    for path in outputs:
        last_line = Path(path).read_text().splitlines()[-1]
        for result in json.loads(last_line)["figures"]:
            if result["target"].startswith(">=") and _target(result) < 1:
                chosen.append(result)
    return chosen


def _target(result: dict[str, Any]) -> float:
    return float(result["target"].removeprefix(">="))


def main(outputs: list[str], picture: str) -> None:
    results = _share_targets(outputs)
    results.reverse()  # Bars are drawn from the bottom up.
    names = [each["name"] for each in results]
    medians = [each["median"] for each in results]
    below = [each["median"] - each["low"] for each in results]
    above = [each["high"] - each["median"] for each in results]
    targets = [_target(each) for each in results]

    figure = Figure(figsize=(9, 1 + 0.36 * len(results)), layout="constrained")
    axes = figure.subplots()
    axes.barh(names, medians, 0.6, xerr=[below, above], color="#9ecae1", label="median and range")
    axes.scatter(targets, names, s=200, c="#d62728", marker="|", label="target", zorder=3)
    axes.set_xlabel("speed / the baseline in the same run")
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    figure.savefig(picture)


if __name__ == "__main__":
    main(sys.argv[1:-1], sys.argv[-1])
