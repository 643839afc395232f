"""How the kernels read a problem's operands, and which operands they cannot read."""

from __future__ import annotations

from dataclasses import dataclass

from ...problem import ELEMENT_BYTES, Operand, Problem

_STRIDE_MULTIPLE = 8  # TMA wants strides in multiples of 16 bytes
_MAX_STRIDE = 2**39  # and below 2^40 bytes
_MAX_SIZE = 2**31 - 1024  # coordinates are 32-bit, and may overshoot by a cluster of tiles
_MAX_FLOAT = 3.4e38


@dataclass(frozen=True)
class TmaView:
    """An operand as TMA sees it, innermost dimension first."""

    k_major: bool
    sizes: tuple[int, int, int]
    strides: tuple[int, int]


def view_a(problem: Problem) -> TmaView | str:
    batch, row, col = problem.a.strides
    return _view(problem, problem.m, (batch, row, col))


def view_b(problem: Problem) -> TmaView | str:
    batch, row, col = problem.b.strides
    return _view(problem, problem.n, (batch, col, row))


def views(problem: Problem) -> tuple[TmaView, TmaView]:
    """The views of A and B, for a problem that has no ``refusal``."""
    a, b = view_a(problem), view_b(problem)
    if isinstance(a, str) or isinstance(b, str):
        raise ValueError(f"the cute kernels cannot run {problem}: {refusal(problem)}")
    return a, b


def _view(problem: Problem, extent: int, strides: tuple[int, int, int]) -> TmaView | str:
    """The view of an extent x K operand, or what is wrong with it."""
    batch_stride, mn_stride, k_stride = strides
    batches = problem.batch if batch_stride else 1
    if batches > 1 and not _is_tma_stride(batch_stride):
        return f"is not aligned: its batch stride {batch_stride} is not a multiple of 8 elements"

    fault = "is contiguous in neither dimension"
    for k_major, inner, inner_stride, lines, line_stride in (
        (True, problem.k, k_stride, extent, mn_stride),
        (False, extent, mn_stride, problem.k, k_stride),
    ):
        if inner_stride != 1 and inner != 1:
            continue
        # The stride of a dimension of size 1 is never used, but TMA still validates it.
        if lines == 1:
            line_stride = -(-inner // _STRIDE_MULTIPLE) * _STRIDE_MULTIPLE
        if line_stride < inner:
            fault = "has overlapping rows or columns"
        elif not _is_tma_stride(line_stride):
            fault = f"is not aligned: its stride {line_stride} is not a multiple of 8 elements"
        else:
            outer_stride = batch_stride if batches > 1 else line_stride * lines
            return TmaView(k_major, (inner, lines, batches), (line_stride, outer_stride))
    return fault


def _is_tma_stride(stride: int) -> bool:
    return 0 < stride < _MAX_STRIDE and stride % _STRIDE_MULTIPLE == 0


def refusal(problem: Problem) -> str | None:
    if problem.dtype not in ELEMENT_BYTES:
        return f"dtype {problem.dtype} is not covered (only {' and '.join(ELEMENT_BYTES)} are)"
    sizes = (problem.batch, problem.m, problem.n, problem.k)
    if min(sizes) < 1:
        return "the GEMM is empty"
    if max(sizes) > _MAX_SIZE:
        return f"a size is above {_MAX_SIZE}"
    if problem.alpha == 0:
        return "alpha is 0, so there is no product to compute"
    if not (abs(problem.alpha) < _MAX_FLOAT and abs(problem.beta) < _MAX_FLOAT):
        return "alpha or beta is not a finite float32"
    for role, operand, view in (("A", problem.a, view_a), ("B", problem.b, view_b)):
        if not operand.aligned:
            return f"{role} is not aligned: it does not start on a 16-byte boundary"
        if isinstance(fault := view(problem), str):
            return f"{role} {fault}"
    if problem.n % _STRIDE_MULTIPLE:
        return f"the output is not aligned: N={problem.n} is not a multiple of 8"
    return None


def bias_strides(problem: Problem, bias: Operand) -> tuple[int, int, int]:
    batch, row, col = bias.strides
    return batch if problem.batch > 1 else 0, row if problem.m > 1 else 0, col


def bias_kind(problem: Problem) -> str:
    """The cheapest reader in bias.cuh that can address the problem's bias."""
    if problem.bias is None or not problem.reads_bias:
        return "none"
    batch, row, col = bias_strides(problem, problem.bias)
    if not problem.bias.aligned or col != 1 or batch % 2 or row % 2:
        return "strided"
    return "matrix" if row else "row"
