"""Who wins a final: a function of its results alone."""

from __future__ import annotations

from collections.abc import Sequence

from ..decision import Finalist

MARGIN = 0.01
"""The library stays unless it is beaten by this much: less is within the timer's noise."""

TIE = 0.003
"""Finalists this close count as equal, and the earliest wins, so that winners flip less."""


def verdict(finalists: Sequence[Finalist]) -> tuple[Finalist, str]:
    """The winner and the reason. ``finalists`` come in the order that breaks ties."""
    library = [finalist for finalist in finalists if finalist.backend == "aten"]
    others = [finalist for finalist in finalists if finalist.backend != "aten"]
    if not library:
        winner = _fastest(others)
        return winner, f"fastest at {winner.time_us:.1f} us, with ATen not in the contest"

    incumbent = _fastest(library)
    # Back to back, a dependent launch overlaps with itself, which a model may not let it do.
    challengers = [
        finalist
        for finalist in others
        if finalist.time_us <= incumbent.time_us * (1 - MARGIN)
        and finalist.spaced_time_us <= incumbent.spaced_time_us
    ]
    if challengers:
        winner = _fastest(challengers)
        speedup = incumbent.time_us / winner.time_us
        return winner, f"{winner.time_us:.1f} us, {speedup:.2f}x ATen's {incumbent.time_us:.1f} us"

    closest = min(others, key=lambda finalist: finalist.time_us)
    if closest.time_us <= incumbent.time_us * (1 - MARGIN):
        shortfall = "loses when another kernel runs between launches"
    else:
        shortfall = f"is not {MARGIN:.0%} faster"
    return incumbent, (
        f"ATen stays at {incumbent.time_us:.1f} us: the best {closest.backend} kernel, "
        f"at {closest.time_us:.1f} us, {shortfall}"
    )


def _fastest(finalists: Sequence[Finalist]) -> Finalist:
    totals = [finalist.time_us + finalist.spaced_time_us for finalist in finalists]
    good_enough = min(totals) * (1 + TIE)
    return next(f for f, total in zip(finalists, totals, strict=True) if total <= good_enough)
