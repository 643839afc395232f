"""Who wins a runoff: a function of its results alone."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from ..core.decision import Decision, Finalist

MARGIN = 0.01
"""The least that displaces the library: two captures of one kernel can differ by this much."""

TIE = 0.003
"""Finalists this close count as equal, and the earliest wins, so that winners flip less."""

_STANDARD_ERRORS = 2
_OUTLASTS_ANY_LAUNCH_US = 100


def verdict(finalists: Sequence[Finalist]) -> tuple[Finalist, str]:
    """The winner and the reason. ``finalists`` come in the order that breaks ties."""
    library, others = _sides(finalists)
    if not library:
        winner = fastest(others)
        return winner, f"fastest at {winner.time_us:.1f} us, with ATen not in the contest"

    incumbent = fastest(library)
    if challengers := [finalist for finalist in others if _displaces(finalist, incumbent)]:
        winner = fastest(challengers)
        speedup = incumbent.time_us / winner.time_us
        return winner, f"{winner.time_us:.1f} us, {speedup:.2f}x ATen's {incumbent.time_us:.1f} us"

    closest = min(others, key=lambda finalist: finalist.time_us)
    if _is_faster(closest, incumbent):
        shortfall = "loses when another kernel runs between launches"
    elif closest.time_us <= incumbent.time_us * (1 - MARGIN):
        shortfall = f"is ahead by less than the noise of {_noise_us(closest, incumbent):.1f} us"
    else:
        shortfall = f"is not {MARGIN:.0%} faster"
    return incumbent, (
        f"ATen stays at {incumbent.time_us:.1f} us: the best {closest.backend} kernel, "
        f"at {closest.time_us:.1f} us, {shortfall}"
    )


def judged_again(decision: Decision, finalists: Sequence[Finalist]) -> Decision:
    """For a stored decision whose winner cannot be used: the other finalists' times still hold."""
    winner, reason = verdict(finalists)
    reason = f"{reason}; the stored winner, {decision.choice}, cannot be used here"
    return replace(decision, winner=winner.backend, choice=winner.name, reason=reason)


def gain(decision: Decision) -> float | None:
    """How many times as fast the winner was as the library, or without that as the best rival."""
    winner = next((f for f in decision.finalists if f.name == decision.choice), None)
    library, others = _sides(decision.finalists)
    stock = library or [finalist for finalist in others if finalist.backend != "cutlass"]
    return fastest(stock).time_us / winner.time_us if winner and stock else None


def is_close(finalists: Sequence[Finalist]) -> bool:
    """Whether errors within the noise could decide if the library stays."""
    library, others = _sides(finalists)
    if not library:
        return False
    incumbent = fastest(library)

    def is_displaced(sign: int) -> bool:
        errors = {other: sign * _noise_us(other, incumbent) for other in others}
        return any(
            _displaces(
                replace(f, time_us=f.time_us + error, spaced_time_us=f.spaced_time_us + error),
                incumbent,
            )
            for f, error in errors.items()
        )

    return is_displaced(-1) != is_displaced(+1)


def is_decided(finalists: Sequence[Finalist]) -> bool:
    """Whether more samples are unlikely to find a winner that is faster by over twice ``TIE``."""
    library, others = _sides(finalists)
    if not others:
        return True
    winner, _ = verdict(finalists)
    return not is_close(finalists) and all(
        other.time_us - _noise_us(other, winner) >= winner.time_us * (1 - 2 * TIE)
        for other in (library if winner in library else others)
        if other is not winner
    )


def launches_at_stake(winner: Finalist, finalists: Sequence[Finalist]) -> list[Finalist]:
    """Our winner and the library, if the GEMM is so short that the host could set the pace."""
    library, _ = _sides(finalists)
    if winner.backend != "cutlass" or not library or winner.time_us > _OUTLASTS_ANY_LAUNCH_US:
        return []
    return [winner, fastest(library)]


def without_graphs(decision: Decision) -> Decision:
    """Where each launch is made from Python, a call takes the longer of host and GPU time."""
    winner = next((f for f in decision.finalists if f.name == decision.choice), None)
    if winner is None or not (at_stake := launches_at_stake(winner, decision.finalists)):
        return decision
    library = at_stake[1]
    library_us = max(library.time_us, library.host_us)
    if winner.host_us <= library_us:
        return decision
    reason = (
        f"ATen stays at {library_us:.1f} us: our kernel runs in {winner.time_us:.1f} us, but "
        f"without CUDA graphs its launch costs the host {winner.host_us:.1f} us"
    )
    return replace(decision, winner="aten", candidate=None, choice=library.name, reason=reason)


def _sides(finalists: Sequence[Finalist]) -> tuple[list[Finalist], list[Finalist]]:
    library = [finalist for finalist in finalists if finalist.backend == "aten"]
    return library, [finalist for finalist in finalists if finalist.backend != "aten"]


def _displaces(challenger: Finalist, incumbent: Finalist) -> bool:
    # Back to back, a dependent launch overlaps with itself, which a model may not let it do.
    holds_when_spaced = challenger.spaced_time_us <= incumbent.spaced_time_us
    return _is_faster(challenger, incumbent) and holds_when_spaced


def _is_faster(challenger: Finalist, incumbent: Finalist) -> bool:
    lead = max(incumbent.time_us * MARGIN, _noise_us(challenger, incumbent))
    return challenger.time_us <= incumbent.time_us - lead


def _noise_us(one: Finalist, other: Finalist) -> float:
    return _STANDARD_ERRORS * math.hypot(one.noise_us, other.noise_us)


def fastest(finalists: Sequence[Finalist]) -> Finalist:
    totals = [finalist.time_us + finalist.spaced_time_us for finalist in finalists]
    good_enough = min(totals) * (1 + TIE)
    return next(f for f, total in zip(finalists, totals, strict=True) if total <= good_enough)
