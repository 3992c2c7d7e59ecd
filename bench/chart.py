"""Draws the speed targets from the benchmarks' output: `python -m bench.chart OUTPUT... docs/speed.png`."""

from __future__ import annotations

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure


def main(outputs: list[str], picture: str) -> None:
    figures = [each for path in outputs for each in json.loads(Path(path).read_text().splitlines()[-1])["figures"]]
    figures = [each for each in figures if each["target"].startswith(">=") and float(each["target"][2:]) < 1][::-1]
    names, medians = [each["name"] for each in figures], [each["median"] for each in figures]
    spread = [[each["median"] - each["low"] for each in figures], [each["high"] - each["median"] for each in figures]]
    axes = (figure := Figure(figsize=(9, 1 + 0.36 * len(figures)), layout="constrained")).subplots()
    axes.barh(names, medians, 0.6, xerr=spread, color="#9ecae1", label="median and range")
    axes.scatter(
        [float(each["target"][2:]) for each in figures], names, s=200, c="#d62728", marker="|", label="target", zorder=3
    )
    axes.set_xlabel("speed / the baseline in the same run")
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    figure.savefig(picture)


if __name__ == "__main__":
    main(sys.argv[1:-1], sys.argv[-1])
