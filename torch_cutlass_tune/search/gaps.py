"""The sizes between two buckets at which the larger one's winner should not run.

A kernel's time rises in steps, one for each wave of tiles. So just after a step it takes as long as
at the bucket's own size, while a smaller bucket's winner, or the library, has tiles that fit.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from ..core.decision import Decision
from ..core.problem import Gpu
from ..kernels import cost, tiling_of

_SAMPLES = 32
_STAGES = 4  # a typical depth: it matters little, as only a ratio of two estimates is used
_SUBSTITUTES = 3  # of the nearest smaller buckets
_DOUBT = 1.1  # multiplies a substitute's estimate, as it was timed further from these sizes

Stretch = tuple[int, Decision | None]
"""The last of some sizes, and the decision whose kernel runs them. ``None`` stands for ATen."""


def stretches(
    smaller: Sequence[Decision], own: Decision, axis: str, gpu: Gpu, *, allows_aten: bool
) -> list[Stretch]:
    """Who should be fastest from the last of the ``smaller`` buckets on, until ``own`` takes over.

    The list is empty if ``own`` should be fastest throughout.
    """
    if not smaller or axis == "k" or not _is_predictable(own):
        return []
    low, high = getattr(smaller[-1].problem, axis), getattr(own.problem, axis)
    others = [x for x in smaller[-_SUBSTITUTES:] if _is_predictable(x)]
    options: list[tuple[Decision | None, Callable[[int], float]]]
    options = [(own, _predictor(own, axis, gpu, 1))]
    options += [
        (x, _predictor(x, axis, gpu, _DOUBT)) for x in others if x.candidate != own.candidate
    ]
    at_low, at_high = _aten_us(smaller[-1]), _aten_us(own)
    if allows_aten and at_low and at_high:
        options.append((None, lambda x: at_low + (at_high - at_low) * (x - low) / (high - low)))

    found: list[Stretch] = []
    for size in sorted({low + (high - low) * step // _SAMPLES for step in range(_SAMPLES)})[1:]:
        fastest, _ = min(options, key=lambda option: option[1](size))
        if found and found[-1][1] is fastest:
            found.pop()
        found.append((size, fastest))
    return found[:-1] if found and found[-1][1] is own else found


def _is_predictable(decision: Decision) -> bool:
    if decision.candidate is None or decision.problem.experts:
        return False
    return tiling_of(decision.candidate).schedule in ("pingpong", "cooperative")


def _predictor(decision: Decision, axis: str, gpu: Gpu, factor: float) -> Callable[[int], float]:
    """The cost model's time of its winner at a size, scaled to the time that was measured."""
    candidate, problem = decision.candidate, decision.problem
    assert candidate is not None
    tiling = tiling_of(candidate)

    def estimate_us(size: int) -> float:
        sized = replace(problem, **{axis: size}).widened  # type: ignore[arg-type]
        return cost.estimate_us(tiling, _STAGES, candidate.swizzle, candidate.raster, sized, gpu)

    tuned_us = next(f.time_us for f in decision.finalists if f.name == decision.choice)
    factor *= tuned_us / estimate_us(getattr(problem, axis))
    return lambda size: factor * estimate_us(size)


def _aten_us(decision: Decision) -> float:
    return min((f.time_us for f in decision.finalists if f.backend == "aten"), default=0.0)
