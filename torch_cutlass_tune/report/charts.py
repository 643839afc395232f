"""Draws labelled lanes of bars or marks as SVG, with matplotlib.

A label lies above its lane and not beside it, so that one narrow figure suits a phone too.
"""

from __future__ import annotations

import io
import math
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from matplotlib import style, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

from .text import clipped

# In points.
_WIDTH, _MARGIN, _LANE, _SCALE, _LEGEND, _BAR = 380, 14, 28, 20, 18, 7

_CHARACTERS = 68  # of a label and its value
_PLACES = 150  # along a lane; like marks that share one are drawn once
_EXTREME = 1e15  # beyond which only a damaged file goes, and matplotlib overflows

_STYLE = {
    "font.size": 9.5,
    "svg.fonttype": "none",  # text stays text, which is small and can be searched
    "svg.hashsalt": "cutlass-tune",  # the same decisions give the same page
    "text.parse_math": False,
    "path.simplify": False,
}


class Series(NamedTuple):
    colour: str
    marker: str | None = None
    """Without one, it is a bar from the chart's origin."""


class Lane(NamedTuple):
    label: str
    value: str
    points: Sequence[tuple[str, float]]
    """The name of a series, and a place on the axis."""
    link: str | None = None


@dataclass(frozen=True)
class Chart:
    lanes: Sequence[Lane]
    series: Mapping[str, Series]
    origin: float
    reach: tuple[float, float]
    """What the axis covers at least."""
    tick: Callable[[float], str]
    logarithmic: bool = False
    whole: bool = False
    """Whether ticks must be integers."""


def to_svg(chart: Chart) -> str:
    """An element to put inside a page."""
    # "default" keeps out a user's matplotlibrc, which might hand the labels to LaTeX.
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        text = io.StringIO()
        no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        _figure(chart).savefig(text, format="svg", transparent=True, metadata=no_metadata)
    svg = text.getvalue()
    svg = re.sub(r">\s*\n\s*<", "><", svg[svg.index("<svg") :])
    svg = re.sub(r'<g id="\w+"', "<g", svg)  # each figure numbers its groups from 1 again
    return re.sub(r'(<a [^>]*) target="_blank"', r"\1", svg)  # links stay within the page


def _figure(chart: Chart) -> Figure:
    lanes_height = _LANE * len(chart.lanes)
    has_legend = len(chart.series) > 1
    height = lanes_height + 2 * _SCALE + _LEGEND * has_legend
    figure = Figure(figsize=(_WIDTH / 72, height / 72), dpi=72)
    axes = figure.add_axes(
        (_MARGIN / _WIDTH, _SCALE / height, 1 - 2 * _MARGIN / _WIDTH, lanes_height / height)
    )
    places: defaultdict[str, list[tuple[float, int]]] = defaultdict(list)
    for index, lane in enumerate(chart.lanes):
        _label(axes, index, lane)
        for name, x in lane.points:
            places[name].append((min(max(x, -_EXTREME), _EXTREME), index))
    _scale(axes, chart, [x for points in places.values() for x, _ in points])
    for name, series in chart.series.items():
        if name in places:
            _draw(axes, name, series, places[name], chart.origin)
    if has_legend and places:
        figure.legend(
            loc="upper left", ncols=5, frameon=False, borderpad=0, handlelength=1, columnspacing=1
        )
    return figure


def _scale(axes: Axes, chart: Chart, values: list[float]) -> None:
    low, high = min([chart.reach[0], *values]), max([chart.reach[1], *values])
    if chart.logarithmic:
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(ticker.LogLocator(numticks=7))
        axes.xaxis.set_minor_locator(ticker.NullLocator())
        axes.set_xlim(low, high * 1.5)
    else:
        steps = [1, 2, 5, 10]
        axes.xaxis.set_major_locator(ticker.MaxNLocator(6, steps=steps, integer=chart.whole))
        axes.set_xlim(low, high + (high - low) / 30)
    axes.set_ylim(len(chart.lanes) - 0.25, -0.75)
    axes.set_yticks([])
    axes.xaxis.set_major_formatter(ticker.FuncFormatter(lambda x, _: chart.tick(x)))
    axes.tick_params(length=0, labeltop=True, labelcolor="#57606a", labelsize=8.5)
    axes.grid(axis="x", color="#e8ebee")
    axes.axvline(chart.origin, color="#c4cbd2", linewidth=1, zorder=1.8, clip_on=False)
    axes.set_axisbelow(True)
    axes.set_frame_on(False)


def _label(axes: Axes, index: int, lane: Lane) -> None:
    value = clipped(lane.value, _CHARACTERS // 2)
    label = clipped(lane.label, _CHARACTERS - len(value) - 3)
    across = axes.get_yaxis_transform()
    text = axes.text(0.006, index - 0.27, label, transform=across, url=lane.link, clip_on=True)
    # Letters may be wider than was reckoned, and must still not hide the value.
    room = Bbox.from_extents(0, 0, 1 - (len(value) + 2) / _CHARACTERS, 1)
    text.set_clip_path(None)
    text.set_clip_box(room.transformed(axes.transAxes))
    axes.text(1, index - 0.27, value, transform=across, ha="right", weight="bold")


def _draw(
    axes: Axes, name: str, series: Series, places: list[tuple[float, int]], origin: float
) -> None:
    """As one line with gaps: an artist for each bar would take ten times as long."""
    if series.marker is None:
        xs = [value for x, _ in places for value in (origin, x, math.nan)]
        ys = [index for _, index in places for _ in range(3)]
        axes.plot(xs, ys, color=series.colour, linewidth=_BAR, solid_capstyle="butt", label=name)
        return
    low, high = axes.get_xlim()
    distinct = {(round((x - low) / (high - low) * _PLACES), index): x for x, index in places}
    axes.plot(
        list(distinct.values()),
        [index for _, index in distinct],
        series.marker,
        color=series.colour,
        markersize=6,
        markeredgewidth=0,
        alpha=0.8,
        clip_on=False,
        label=name,
    )
