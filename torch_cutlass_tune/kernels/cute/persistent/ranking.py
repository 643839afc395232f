"""The persistent kernels' candidates for a problem, each with a predicted time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ....core.decision import RASTERS, Candidate
from ....core.problem import Gpu, Problem
from ... import cost
from ..surcharges import persistent_rates
from . import fused_space, grouped, space, stream_k
from .fused_kernel import FusedKernel
from .kernel import PersistentKernel


def estimates(
    family: str, problem: Problem, gpu: Gpu, swizzles: Sequence[int]
) -> Iterator[tuple[Candidate, float]]:
    kernels: list[PersistentKernel | FusedKernel]
    kernels = [*fused_space.kernels(problem)] if problem.epilogue else [*space.kernels(problem)]
    wide, best = (grouped.mean_of(problem) if problem.experts else problem).widened, float("inf")
    for kernel in kernels:
        loop, rates = kernel.plain, persistent_rates(kernel, problem)
        across = dict(zip(RASTERS, reversed(loop.grid(wide)), strict=True))  # no band is wider
        widths = {(s, raster): min(s, across[raster]) for s in swizzles for raster in RASTERS}
        if problem.experts:
            items = grouped.typical_items(loop, problem)
        else:
            items = sum(loop.items_of_parts(problem))
        for swizzle, raster in loop.distinct_orders(widths, wide, gpu.sms):
            time = cost.estimate_us(loop, loop.stages, swizzle, raster, wide, gpu, rates, items)
            best = min(best, time)
            yield Candidate(family, kernel.name, swizzle, raster), time

    # Where whole tiles should be faster, a stream-K candidate would only cost a build.
    may_stream = not (problem.experts or problem.is_combined)
    for kernel in (x.as_stream_k() for x in kernels if may_stream and stream_k.suits(x.plain)):
        rates = persistent_rates(kernel, problem)
        for cut in stream_k.cuts(kernel.plain, problem, gpu):
            candidate = Candidate(family, kernel.name, min(swizzles), "along_m", split=cut.split)
            if (time := stream_k.estimate_us(cut, problem, gpu, rates)) < best:
                yield candidate, time
