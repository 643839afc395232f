"""The persistent kernels' candidates for a problem, each with a predicted time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ....core.decision import RASTERS, Candidate
from ....core.problem import Gpu, Problem
from ... import cost
from ..epilogue.program import Program
from . import fused_space, space, stream_k
from .fused_kernel import FusedKernel
from .kernel import PersistentKernel


def estimates(
    family: str, problem: Problem, gpu: Gpu, swizzles: Sequence[int]
) -> Iterator[tuple[Candidate, float]]:
    kernels: Sequence[PersistentKernel | FusedKernel]
    if problem.epilogue:
        kernels, rates = list(fused_space.kernels(problem)), fused_space.rates(Program.of(problem))
    else:
        kernels, rates = list(space.kernels(problem)), cost.RATES

    wide, best = problem.widened, float("inf")
    for kernel in kernels:
        loop = kernel.plain
        across = dict(zip(RASTERS, reversed(loop.grid(wide)), strict=True))  # no band is wider
        widths = {(s, raster): min(s, across[raster]) for s in swizzles for raster in RASTERS}
        for swizzle, raster in loop.distinct_orders(widths, wide, gpu.sms):
            time = cost.estimate_us(loop, loop.stages, swizzle, raster, wide, gpu, rates)
            best = min(best, time)
            yield Candidate(family, kernel.name, swizzle, raster), time

    # Where whole tiles should be faster, a stream-K candidate would only cost a build.
    for kernel in (x.as_stream_k() for x in kernels if stream_k.suits(x.plain)):
        for cut in stream_k.cuts(kernel.plain, problem, gpu):
            candidate = Candidate(family, kernel.name, min(swizzles), "along_m", split=cut.split)
            if (time := stream_k.estimate_us(cut, problem, gpu, rates)) < best:
                yield candidate, time
