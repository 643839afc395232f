"""Which tensor-op kernels and swizzles are worth trying on a problem."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from ...core.decision import RASTERS, Candidate, Raster
from ...core.problem import Gpu, Operand, Problem
from .. import cost, elements, operands
from ..tiling import Tiling
from .tensor_op import TensorOpKernel

SHARED_KIB = {"sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_90a": 227, "sm_100a": 227}
"""The most shared memory of a block, on each architecture that has these kernels."""

# Tile M, N and K, a warp's M and N, and stages.
_ALIGNED_TILES = (
    (256, 128, 64, 64, 64, 3),
    (128, 256, 64, 64, 64, 3),
    (256, 128, 32, 64, 64, 3),
    (128, 256, 32, 64, 64, 3),
    (128, 128, 64, 64, 64, 3),
    (128, 128, 32, 64, 64, 4),
    (128, 64, 64, 64, 32, 3),
    (64, 128, 64, 32, 64, 3),
    (64, 64, 64, 32, 32, 5),
    (32, 64, 64, 16, 32, 6),
)
# Narrow accesses need more registers for their addresses, so warps get smaller tiles.
_NARROW_TILES = ((128, 128, 32, 64, 32, 4), (128, 64, 32, 32, 32, 4), (64, 64, 32, 32, 32, 6))
_CP_ASYNC_ALIGNMENT = 2


def kernels(problem: Problem, gpu: Gpu) -> Iterator[TensorOpKernel]:
    """For this dtype, layout, alignment and bias, whatever the sizes."""
    a, b = operands.views(problem, 1)
    element, layout = elements.label(problem), operands.layout(a, b)
    loads = (_alignment(problem.a, a), _alignment(problem.b, b))
    bias, store = _epilogue(problem)
    for m, n, k, warp_m, warp_n, stages in (
        _ALIGNED_TILES if min(*loads, store) == 8 else _NARROW_TILES
    ):
        stages = stages if min(loads) >= _CP_ASYNC_ALIGNMENT else 2
        tiling = (element, layout, m, n, k, 1, 1, "tensorop")
        kernel = TensorOpKernel(*tiling, warp_m, warp_n, stages, *loads, store, bias, gpu.arch)
        fits = stages * kernel.stage_bytes <= SHARED_KIB[gpu.arch] * 1024
        if fits and (a.k_major or m >= 64):  # an M-major A is loaded in lines of 64
            yield kernel


def can_run(kernel: Tiling, candidate: Candidate, problem: Problem, gpu: Gpu) -> bool:
    return isinstance(kernel, TensorOpKernel) and kernel in kernels(problem, gpu)


def _alignment(operand: Operand, view: operands.OperandView) -> int:
    """The widest access, in elements, that never straddles the end of a line."""
    return math.gcd(8, view.sizes[0], *view.strides) if operand.aligned else 1


def _epilogue(problem: Problem) -> tuple[str, int]:
    """The kind of bias, and the width of the accesses to it and to the output."""
    if problem.bias is None or not problem.reads_bias:
        return "none", math.gcd(8, problem.n)
    batch, row, col = problem.bias_strides
    if col != 1:
        return "any", 1
    return "matrix", math.gcd(8, problem.n, batch, row) if problem.bias.aligned else 1


def estimates(
    kernel: TensorOpKernel, problem: Problem, gpu: Gpu, swizzles: Sequence[int]
) -> Iterator[tuple[int, Raster, int, float]]:
    """Swizzle, raster order, split and microseconds. The threadblock swizzle runs along M."""
    widths = {(s, RASTERS[0]): kernel.swizzle(s, problem, gpu.sms) for s in swizzles}
    for asked, raster in kernel.distinct_orders(widths, problem, gpu.sms):
        time_us = cost.rough_estimate_us(kernel, 1024, widths[asked, raster], raster, problem, gpu)
        yield asked, raster, 1, time_us
