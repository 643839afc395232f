"""Compares a kernel's outputs with torch's own ops, element by element.

A generated epilogue can magnify any difference: think of a comparison, or of a division by almost
zero. So its operands are made such that every order of summation gives the same product, and an
element that still differs is judged by how far slight errors in the steps move the reference.
"""

from __future__ import annotations

import functools
import itertools
import math
import random
from collections.abc import Iterator, Sequence

import torch

from ..core.epilogue import FLOAT8, ROUNDINGS, SOURCES, Step
from ..core.problem import Problem
from ..runtime import evaluate
from ..runtime.routed import Block
from .operands import spread

_BLOCK_SIDE, _BLOCK_ELEMENTS = 2048, 2**25  # these bound the memory that the reference takes
_STEP_ERROR = 2.0**-17  # far above that of the kernel's functions, and far below a 16-bit rounding
_SUM_ERROR = 2.0**-12  # of a sum near 1 whose terms are scaled, and so no longer exact
_TRIALS = 3

_EXACT = {*SOURCES, *ROUNDINGS, "floor", "ceil", "trunc", "round", "sign", "where", "relu", "abs"}
_EXACT |= {"eq", "ne", "lt", "le", "gt", "ge", "minimum", "maximum", "neg", "partner", "halves"}


def prepare(problem: Problem, inputs: Sequence[torch.Tensor]) -> None:
    """Makes products exact where they must be: float32 sums small multiples of 2^n without error.

    A GEMM alone keeps its random bits, which draw the power that real data does.
    """
    if problem.epilogue is None:
        return
    unit = 2.0 ** math.floor(math.log2(spread(problem) / 4))
    pairs = zip(inputs, problem.inputs(), strict=True)
    for operand, x in {pair[0].data_ptr(): pair for pair in pairs}.values():  # parts share A
        if x.role == "side" or not operand.is_floating_point():
            continue
        if problem.dtype in FLOAT8 and x.role == "scale":
            operand.div_(unit).round_().div_(4)
        elif problem.dtype in FLOAT8:  # whose tensor cores keep only some 14 bits of a sum
            operand.copy_(operand.bfloat16().div_(4 * unit).round_().clamp_(-1, 1).mul_(4 * unit))
        elif x.dtype in FLOAT8:
            operand.copy_(operand.bfloat16().div_(unit).round_().mul_(unit))
        elif x.role == "shift" and problem.groups and problem.groups.has_zero_points:
            operand.copy_(operand.sign() * 3)
        else:
            operand.div_(unit).round_().mul_(unit)


def mismatch(
    problem: Problem, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]
) -> str | None:
    """What is wrong with ``outputs``, for prepared inputs whose product has a variance of 1."""
    # Unless the product is exact, another order of summation moves it, the more the longer K is.
    slack = 0 if problem.epilogue else abs(problem.alpha) * (1e-3 + problem.k * 2**-26)
    count = 0
    for part, reads, writes in problem.by_parts(inputs, outputs):
        for block in _blocks(part):
            sources = evaluate.inputs_of_block(part, reads, block)
            found = [store[at] for store, at in evaluate.destinations(part, reads, writes, block)]
            count += _count_wrong(part, sources, found, slack)
    total = sum(output.numel() for output in outputs)
    return f"{count} of {total} elements differ from the reference" if count else None


def rehearse(problem: Problem, inputs: Sequence[torch.Tensor]) -> None:
    """Loads cuBLAS for the reference, and finds memory for it, which is no candidate's fault."""
    for part, reads, _ in problem.by_parts(inputs):
        sources = evaluate.inputs_of_block(part, reads, next(_blocks(part)))
        for value in evaluate.results(part.full_epilogue, *sources):
            _is_near(value, value, 0).any().item()


def _blocks(problem: Problem) -> Iterator[Block]:
    k = max(problem.typical_sizes) if problem.routing == "depth" else problem.k
    side = max(1, min(_BLOCK_SIDE, _BLOCK_ELEMENTS // k))
    side += -side % (problem.heads.size if problem.heads else 1)
    rows, cols = min(side, problem.m), min(side, problem.n)
    if problem.has_statistics:
        rows, cols = max(1, min(rows, _BLOCK_ELEMENTS // 2 // problem.n)), problem.n
    batches = min(2 * _BLOCK_SIDE**2 // (rows * cols), _BLOCK_ELEMENTS // (k * max(rows, cols)))

    def parts(size: int, step: int) -> list[slice]:
        return [slice(start, start + step) for start in range(0, size, step)]

    return itertools.product(
        parts(problem.batch, max(1, batches)), parts(problem.m, rows), parts(problem.n, cols)
    )


def _count_wrong(
    problem: Problem,
    sources: tuple[list[torch.Tensor], list[torch.Tensor]],
    actual: list[torch.Tensor],
    slack: float,
) -> int:
    epilogue, is_scaled = problem.full_epilogue, bool(problem.sum and problem.sum.scaled)
    expected = evaluate.results(epilogue, *sources)
    wrong = [~_is_near(*pair, slack) for pair in zip(actual, expected, strict=True)]
    draw = random.Random(0).uniform
    for _ in range(_TRIALS):
        errors = [draw(-1, 1) * _STEP_ERROR for _ in epilogue.steps]
        for sign in (1, -1):
            if not any(mask.any() for mask in wrong):
                return 0
            disturb = functools.partial(_disturb, errors, sign, is_scaled)
            moved = evaluate.results(epilogue, *sources, disturb)
            for mask, found, wanted, other in zip(wrong, actual, expected, moved, strict=True):
                leeway = 2 * (other - wanted).float().abs().nan_to_num(0, 0)
                mask &= ~(_is_near(found, wanted, leeway) | _is_near(found, other, 0))
    return sum(int(mask.sum()) for mask in wrong)


def _disturb(
    errors: list[float], sign: int, is_scaled: bool, place: int, step: Step, value: torch.Tensor
) -> torch.Tensor:
    if step.op == "summand":  # a sum may cancel, and its order is the kernel's own
        return value + (sign * _STEP_ERROR * value.abs()).nan_to_num(0, 0)
    if is_scaled and step.op == "product":
        return value + math.copysign(_SUM_ERROR, sign * errors[place]) * (1 + value.abs())
    return value if step.op in _EXACT else value * (1 + sign * errors[place])


def _is_near(
    actual: torch.Tensor, expected: torch.Tensor, leeway: torch.Tensor | float
) -> torch.Tensor:
    if not actual.is_floating_point():
        return actual == expected
    rtol, found = max(2 * torch.finfo(actual.dtype).eps, 1e-4), actual.float()
    is_close = (found - expected).abs() <= rtol * expected.abs() + (leeway + 1e-5)
    is_same = (found == expected.to(actual.dtype).float()) | (found.isnan() & expected.isnan())
    return (is_close & expected.isfinite()) | is_same
