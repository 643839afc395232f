"""Which fused kernels are worth trying on a problem."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace

from ....core.problem import Problem
from ... import operands
from ..epilogue.program import Program
from . import grouped, space
from .fused_kernel import FusedKernel
from .kernel import PersistentKernel

MAX_ROWS = 2**32
"""Of all batches, for a kernel that reads side inputs."""

_MAX_ACCUMULATORS, _MAX_WITH_STRIDED_READS = 192, 128  # beyond these, an epilogue spills badly
_MAX_WITH_HEAD_SUMS = 128  # accumulators or columns, likewise
_MIN_STAGES = 3


def refusal(problem: Problem) -> str | None:
    """For a problem whose first product alone could be run."""
    if problem.batch * problem.m >= MAX_ROWS:
        return "it has too many rows for an epilogue"
    if problem.products == 1:
        return None
    second = operands.second_product(problem)
    if reason := operands.stride_refusal(second):
        return f"the second weight cannot be read: {reason}"
    if operands.views(second)[1].k_major != operands.views(problem)[1].k_major:
        return "one weight is row-major and the other column-major"
    return None


def kernels(problem: Problem) -> Iterator[FusedKernel]:
    program = Program.of(problem)
    kinds = {kind for part in program.parts for kind, _ in part.readers}
    is_strided = not kinds.isdisjoint({"Strided", "Lookup"})
    sums_heads, seen = any(part.summand for part in program.parts), set()
    for plain in space.kernels(problem):
        if sums_heads and max(plain.accumulators, plain.tile_n) > _MAX_WITH_HEAD_SUMS:
            continue
        kernel = _with_slots(plain, program)
        if plain.accumulators > (_MAX_WITH_STRIDED_READS if is_strided else _MAX_ACCUMULATORS):
            continue
        # Narrow stores are slow, and pay only where the tile's width must fit the SM count.
        if kernel.out_n % 32 and (plain.tile_m > 64 or problem.m > 128):
            continue
        if problem.experts and not grouped.suits(kernel.plain, problem):
            continue
        if kernel.can_store and kernel.name not in seen:
            seen.add(kernel.name)
            yield kernel


@functools.lru_cache(maxsize=4096)
def _with_slots(plain: PersistentKernel, program: Program) -> FusedKernel:
    kernel = FusedKernel(plain, program)
    while not all(map(_has_slots_enough, kernel.parts)) and kernel.plain.stages > _MIN_STAGES:
        kernel = FusedKernel(replace(kernel.plain, stages=kernel.plain.stages - 1), program)
    return kernel


def _has_slots_enough(kernel: FusedKernel) -> bool:
    """Side matrices should mostly arrive during the main loop, which is worth a stage of many."""
    if kernel.piece_cols < min(32, kernel.out_n % 32 or 32):
        return False
    is_deep = kernel.plain.stages > 4 and kernel.plain.store_buffers < 4
    return not (kernel.program.staged and is_deep and kernel.slots < kernel.pieces)
