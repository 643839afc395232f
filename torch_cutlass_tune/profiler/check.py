"""Compares a kernel's output with a float32 reference, element by element."""

from __future__ import annotations

import itertools

import torch

from ..core.problem import Problem

_BLOCK_ELEMENTS = 2**25  # bounds the memory that the reference takes


def mismatch(
    problem: Problem,
    a: torch.Tensor,
    b: torch.Tensor,
    bias: torch.Tensor | None,
    out: torch.Tensor,
) -> str | None:
    """What is wrong with ``out``, for inputs whose product has a variance of about 1."""
    shape = (problem.batch, problem.m, problem.n)
    a, b, out = (t if problem.batched else t[None] for t in (a, b, out))
    # One rounding of the result, plus accumulation in another order, which grows with K.
    rtol = 2 * torch.finfo(out.dtype).eps
    atol = abs(problem.alpha) * (1e-3 + problem.k * 2**-26) + 1e-6

    wrong = torch.zeros((), dtype=torch.int64, device=out.device)
    for batch, rows, cols in blocks(problem):
        expected = torch.bmm(a[batch, rows].float(), b[batch, :, cols].float()) * problem.alpha
        if bias is not None and problem.reads_bias:
            expected += bias.expand(shape)[batch, rows, cols].float() * problem.beta
        actual = out[batch, rows, cols]
        close = torch.isclose(actual.float(), expected, rtol=rtol, atol=atol)
        wrong += (~close & (actual != expected.to(out.dtype))).sum()  # both may overflow
    count = int(wrong)
    return f"{count} of {out.numel()} elements differ from the reference" if count else None


def blocks(problem: Problem, longest_side: int = 4096) -> itertools.product[tuple[slice, ...]]:
    """Batches, rows and columns, in parts that are small enough to be computed in float32."""
    side = max(1, min(longest_side, _BLOCK_ELEMENTS // problem.k))
    rows, cols = min(side, problem.m), min(side, problem.n)
    batches = min(
        2 * longest_side**2 // (rows * cols), _BLOCK_ELEMENTS // (problem.k * max(rows, cols))
    )
    batches = max(1, batches)
    return itertools.product(
        *(
            [slice(start, start + step) for start in range(0, size, step)]
            for size, step in ((problem.batch, batches), (problem.m, rows), (problem.n, cols))
        )
    )
