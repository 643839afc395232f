"""Draws the benchmark's results: a lane for each class or model, and a mark for each case.

Run as ``python -m torch_cutlass_tune.bench.plot RESULTS.json... PLOT.svg``.
"""

from __future__ import annotations

import argparse
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..report.charts import Chart, Lane, Series, to_svg
from ..system.documents import FileError
from . import results

_ARMS = {"max-autotune": Series("#e69f00", "D"), "ours": Series("#0072b2", "o")}

Times = Mapping[str, float]
"""Of one case or model, by arm."""


def lanes_of(run: results.Results, *others: results.Results) -> list[Lane]:
    groups: defaultdict[str, list[Times]] = defaultdict(list)
    for each in (run, *others):
        for case in each.cases:
            groups[case.group].append({name: arm.time_us for name, arm in case.arms.items()})
        for model in each.models:
            groups[model.name].append({name: arm.time_ms for name, arm in model.arms.items()})
    return [lane for label, group in groups.items() if (lane := _lane(label, group)).points]


def _lane(label: str, group: Sequence[Times]) -> Lane:
    points = [
        (arm, times["default"] / times[arm])
        for times in group
        for arm in _ARMS
        if {"default", arm} <= times.keys()
    ]
    ours = [ratio for arm, ratio in points if arm == "ours"]
    return Lane(label, f"{statistics.geometric_mean(ours):.2f}x" if ours else "", points)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument("plot", type=Path)
    arguments = parser.parse_args()
    if arguments.plot.suffix.lower() != ".svg":
        parser.error(f"the plot's name must end in .svg; got {arguments.plot}")
    try:
        runs = list(map(results.read, arguments.results))
    except FileError as error:
        parser.error(str(error))
    if len(gpus := {run.gpu for run in runs}) > 1:
        parser.error(f"a plot shows one kind of GPU; got {' and '.join(sorted(gpus))}")
    if not (lanes := lanes_of(*runs)):
        names = ", ".join(map(str, arguments.results))
        parser.error(f"nothing in {names} was timed in the default arm and another")
    svg = to_svg(Chart(lanes, _ARMS, origin=1, reach=(0.9, 1.1), tick="{:g}x".format))
    try:
        # Its text is black, and the page that shows it may be too.
        arguments.plot.write_text(svg.replace("<svg", '<svg style="background:#fff"', 1), "utf-8")
    except OSError as error:
        parser.error(f"{arguments.plot} cannot be written: {error.strerror}")


if __name__ == "__main__":
    main()
