"""A rival that does less than any unfused form, and needs no compile.

A fused kernel that beats it has won, so Inductor need not compile the real alternatives, nor need
we search for the plain GEMM.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...core.problem import Problem
from ...profiler.operands import OperandSet, View
from ...profiler.workload import RivalRunner
from ...search.runoff import Rival


def bound_of(
    problem: Problem, operands: Sequence[View], *, needs_kernel: bool
) -> tuple[Rival, RivalRunner]:
    """ATen's bare products, and one cheap pass over them if the unfused work ``needs_kernel``."""
    pairs = [pair for part, own, _ in problem.by_parts(operands) for pair in _factors(part, own)]
    # For statistics alone, a pass writes nothing, and so moves only half as much.
    is_halved = pairs[0][1].shape[-1] != problem.n or problem.has_statistics
    ends = [operands[problem.indices["routes"]]] if problem.experts else []
    multiply: Any = torch._grouped_mm if problem.experts else torch.matmul
    # ATen needs no further kernel to sum, join or group products, unless they have work on heads.
    needs_kernel &= not (problem.is_combined or problem.experts) or problem.heads is not None

    def bind(given: OperandSet) -> Callable[[], object]:
        factors = [[*map(given.tensor, (*pair, *ends))] for pair in pairs]

        def run() -> object:
            products = [multiply(*own) for own in factors]
            if needs_kernel:
                halves = products[0].view(2, -1).unbind() if is_halved else products
                halves[0].add_(halves[problem.products - 1])
            return products

        return run

    rival = Rival("aten", "aten + one pass" if needs_kernel else "aten alone")
    views = tuple(view for pair in pairs for view in pair)
    return rival, RivalRunner(views, bind, lambda: len(pairs) + needs_kernel)


def _factors(problem: Problem, operands: Sequence[View]) -> list[tuple[View, View]]:
    a, *weights = operands[: 1 + problem.products]
    if "gather" in problem.indices:  # an alternative first writes these rows
        a = View(f"rows of {a.buffer}", (problem.m, problem.k), (problem.k, 1))
    if problem.is_quantised:  # an alternative first writes such weights
        batch, k, n = problem.batch, problem.k, problem.n
        shape, strides = (batch, k, n)[-len(a.shape) :], (k * n, 1, k)[-len(a.shape) :]
        weights = [View(f"wide {i} of {x.buffer}", shape, strides) for i, x in enumerate(weights)]
    elif weights[0].shape[-1] != problem.n:  # they are the halves of one
        weights = weights[:1]
    terms = operands[problem.first_term : problem.first_side]
    return [*((a, b) for b in weights), *zip(terms[::2], terms[1::2], strict=True)]
