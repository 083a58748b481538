"""Draw the README's chart from the output of the suite `layers`.

python -m benchmarks layers --quick | python -m benchmarks.chart
"""

import argparse
import random
import re
import statistics
import sys
from collections.abc import Iterable

import matplotlib
from matplotlib.figure import Figure

INK, TRAINING, INFERENCE = "#7d8590", "#3987e5", "#d9732b"  # each is legible on white and on black


def ratios_in(lines: Iterable[str]) -> dict[str, list[float]]:
    """Torch's time over ours for each case, by its family and mode."""
    ratios: dict[str, list[float]] = {}
    for line in lines:
        if case := re.match(r"\| (\w+) \d[^|]*, (\w+) \|[^|]*\| ([\d.]+)×", line):
            ratios.setdefault(f"{case[1]}, {case[2]}", []).append(float(case[3]))
    return ratios


def draw(ratios: dict[str, list[float]]) -> Figure:
    figure = Figure(figsize=(7.2, 0.27 * len(ratios) + 0.9), layout="constrained")
    axes, jitter = figure.add_subplot(), random.Random(0)
    for line, (name, values) in enumerate(ratios.items()):
        colour, mean = (
            TRAINING if "training" in name else INFERENCE,
            statistics.geometric_mean(values),
        )
        heights = [line + jitter.uniform(-0.17, 0.17) for _ in values]
        axes.plot(values, heights, "o", color=colour, alpha=0.5, markersize=3.5, markeredgewidth=0)
        axes.plot([mean, mean], [line - 0.36, line + 0.36], color=colour, linewidth=2.5)
        axes.text(
            1.01,
            line,
            f"{mean:.1f}×",
            color=colour,
            weight="bold",
            va="center",
            transform=axes.get_yaxis_transform(),
        )
    axes.axvline(1, color=INK, linewidth=1)
    axes.set_xscale("log")
    ticks = [2**power for power in range(-1, 7) if 2**power <= axes.get_xlim()[1]]
    axes.set_xticks(ticks, [f"{tick}×" for tick in ticks])
    axes.set_yticks(range(len(ratios)), list(ratios))
    axes.set_ylim(len(ratios) - 0.4, -0.6)
    axes.minorticks_off()
    axes.tick_params(colors=INK, length=0)
    axes.grid(axis="x", color=INK, alpha=0.2)
    axes.spines[:].set_visible(False)
    axes.set_title(
        "Speed over torch's layer, in float32, on 2 CPU threads",
        color=INK,
        size=10.5,
    )
    axes.set_xlabel(
        "A dot is one shape of a real model. The bar is their geometric mean.", color=INK, size=9
    )
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("path", nargs="?", default="docs/speed.svg")
    path = parser.parse_args().path
    ratios = ratios_in(sys.stdin)
    if not ratios:
        parser.error("no results on the standard input: pipe those of `layers` into it.")
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "isonorm"})
    draw(ratios).savefig(path, transparent=True, metadata={"Date": None})


if __name__ == "__main__":
    main()
