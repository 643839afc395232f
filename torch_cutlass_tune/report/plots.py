"""What each plot shows. One with nothing to show is ``None``, and the page says why."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from ..core.decision import SWIZZLES
from . import words
from .charts import Chart, Lane, Series
from .summary import Row

# Okabe and Ito's colours, which stay apart under colour blindness.
_BLUE, _ORANGE, _GREEN, _PURPLE, _RED = "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00"
_GREY = "#9aa4ae"

_WINNERS = {
    "cutlass": Series(_BLUE),
    "triton": Series(_ORANGE),
    words.OUTDATED: Series(_GREY),
}
_PHASES = {
    "ranked": Series(_BLUE, "o"),
    "probe": Series(_ORANGE, "s"),
    "refinement": Series(_GREEN, "^"),
    "warm_start": Series(_PURPLE, "D"),
}
_SWIZZLES = {
    f"swizzle {swizzle}": Series(colour, marker)
    for swizzle, colour, marker in zip(
        SWIZZLES, (_ORANGE, _BLUE, _GREEN, _PURPLE), "so^D", strict=True
    )
}

SLOWEST = 200  # percent; one poor probe would otherwise crowd all the others into a corner


def speedups(rows: Sequence[Row]) -> Chart | None:
    lanes = []
    for row in rows:
        if row.speedup is None or row.winner is row.library:
            lanes.append(_lane(row, "ATen won" if row.library else "no ATen", []))
        else:
            point = (words.OUTDATED if row.outdated else row.winner.backend, row.speedup)
            lanes.append(_lane(row, words.figure(row.speedup, 2, "x"), [point]))
    chart = Chart(lanes, _WINNERS, 1, (1, 1.1), "{:g}x".format)
    return chart if any(row.library for row in rows) else None


def candidates(rows: Sequence[Row]) -> Chart | None:
    lanes = []
    for row in rows:
        if measured := row.entry.decision.measured:
            best = min(m.time_us for m in measured)
            points = [(m.phase, min(SLOWEST, _more(m.time_us / best))) for m in measured]
            lanes.append(_lane(row, f"{len(measured)} timed", points))
    return Chart(lanes, _PHASES, 0, (0, 10), _percent) if lanes else None


def swizzles(rows: Sequence[Row]) -> Chart | None:
    lanes = []
    for row in rows:
        if effects := row.swizzle_effects:
            points = [(f"swizzle {effects[0].baseline}", 0.0)]
            points += [(f"swizzle {e.swizzle}", _more(e.time_ratio)) for e in effects]
            lanes.append(_lane(row, words.counted(sum(e.pairs for e in effects), "pair"), points))
    return Chart(lanes, _SWIZZLES, 0, (-5, 5), _percent) if lanes else None


def failures(rows: Sequence[Row]) -> Chart | None:
    kinds = Counter(f.kind for row in rows for f in row.entry.decision.failures)
    lanes = [Lane(kind, str(count), [("failed", count)]) for kind, count in kinds.most_common()]
    series = {"failed": Series(_RED)}
    return Chart(lanes, series, 0, (0, 4), "{:g}".format, whole=True) if lanes else None


def seconds(rows: Sequence[Row]) -> Chart | None:
    lanes = [
        _bar(row, words.figure(row.tuning_seconds, 1, " s"), row.tuning_seconds) for row in rows
    ]
    chart = Chart(lanes, {"": Series(_GREEN)}, 0, (0, 1), "{:g} s".format)
    return chart if any(lane.points for lane in lanes) else None


def repayments(rows: Sequence[Row]) -> Chart | None:
    lanes = [_bar(row, words.calls(row), row.calls_to_repay) for row in rows]
    chart = Chart(lanes, {"": Series(_PURPLE)}, 1, (1, 1e3), _short, logarithmic=True)
    return chart if any(lane.points for lane in lanes) else None


def _lane(row: Row, value: str, points: Sequence[tuple[str, float]]) -> Lane:
    mark = f" ({words.OUTDATED})" * row.outdated  # first, since a long label loses its end
    notes = f" ({'; '.join(row.distinctions)})" if row.distinctions else ""
    label = f"#{row.number}{mark} {words.problem(row)}{notes}"
    return Lane(label, value, points, f"#decision-{row.number}")


def _bar(row: Row, text: str, value: float | None) -> Lane:
    return _lane(row, text, [] if value is None else [("", value)])


def _more(ratio: float) -> float:
    return 100 * (ratio - 1)


def _percent(change: float) -> str:
    return f"{change:+g}%" if change else "0"


def _short(count: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if count >= size:
            return f"{count / size:g}{suffix}"
    return f"{count:g}"
