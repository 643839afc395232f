"""A rival that does less than any unfused form, and needs no compile.

A fused kernel that beats it has won, so Inductor need not compile the real alternatives, nor need
we search for the plain GEMM.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ...core.problem import Problem
from ...profiler.operands import OperandSet, View
from ...profiler.workload import RivalRunner
from ...search.runoff import Rival


def bound_of(
    problem: Problem, operands: Sequence[View], *, needs_kernel: bool
) -> tuple[Rival, RivalRunner]:
    """ATen's bare products, and one cheap pass over them if the unfused work ``needs_kernel``."""
    a, *weights = operands[: 1 + problem.products]
    is_stacked = not problem.is_quantised and weights[0].shape[-1] != problem.n
    weights = weights[:1] if is_stacked else weights
    if problem.is_quantised:  # an alternative first writes such weights
        batch, k, n = problem.batch, problem.k, problem.n
        shape, strides = (batch, k, n)[-len(a.shape) :], (k * n, 1, k)[-len(a.shape) :]
        weights = [View(f"wide {place}", shape, strides) for place in range(problem.products)]

    def bind(given: OperandSet) -> Callable[[], object]:
        left, rights = given.tensor(a), list(map(given.tensor, weights))

        def run() -> object:
            products = [left @ right for right in rights]
            if needs_kernel:
                halves = products[0].view(2, -1).unbind() if is_stacked else products
                halves[0].add_(halves[-1])
            return products

        return run

    rival = Rival("aten", "aten + one pass" if needs_kernel else "aten alone")
    return rival, RivalRunner((a, *weights), bind, lambda: len(weights) + needs_kernel)
