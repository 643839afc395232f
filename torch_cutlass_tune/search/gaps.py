"""The sizes between two buckets at which the larger one's winner should lose to ATen.

A kernel's time rises in steps, one for each wave of tiles. So just after a step it takes as long as
at the bucket's own size, while the library would have chosen another tile.
"""

from __future__ import annotations

from dataclasses import replace

from ..core.decision import Decision
from ..core.problem import Gpu
from ..kernels import cost, tiling_of

_SAMPLES = 32
_STAGES = 4  # a typical depth: it matters little, as only a ratio of two estimates is used


def gap(smaller: Decision, larger: Decision, axis: str, gpu: Gpu) -> tuple[int, int] | None:
    """The last size before the gap and the last size in it, or None if there is no gap.

    ATen's time is taken as linear between the two buckets.
    """
    candidate, problem = larger.candidate, larger.problem
    times = [_aten_us(smaller), _aten_us(larger)]
    if candidate is None or not all(times) or problem.experts or axis == "k":
        return None
    if (tiling := tiling_of(candidate)).schedule not in ("pingpong", "cooperative"):
        return None

    def estimate_us(size: int) -> float:
        sized = replace(problem, **{axis: size}).widened  # type: ignore[arg-type]
        return cost.estimate_us(tiling, _STAGES, candidate.swizzle, candidate.raster, sized, gpu)

    low, high = getattr(smaller.problem, axis), getattr(problem, axis)
    tuned_us = next(f.time_us for f in larger.finalists if f.name == larger.choice)
    factor = tuned_us / estimate_us(high)
    sizes = sorted({low + (high - low) * step // _SAMPLES for step in range(_SAMPLES)})
    slope = (times[1] - times[0]) / max(1, high - low)
    lost = [
        place
        for place, size in enumerate(sizes)
        if place and factor * estimate_us(size) > times[0] + slope * (size - low)
    ]
    return (sizes[lost[0] - 1], sizes[lost[-1]]) if lost else None


def _aten_us(decision: Decision) -> float:
    return min((f.time_us for f in decision.finalists if f.backend == "aten"), default=0.0)
