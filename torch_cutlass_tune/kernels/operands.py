"""How kernels read a problem's operands, and which operands they cannot read."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..core.epilogue import FLOAT8
from ..core.problem import ALIGNMENT_BYTES, ELEMENT_BYTES, Operand, Problem
from ..core.weights import GROUP_SIZES, INT4, NARROW_BITS, PACKINGS, SCALE_BYTES, SHIFT_BYTES

TMA_MULTIPLE = 8
"""TMA wants strides in multiples of 16 bytes, which is so many 16-bit elements."""

_MAX_STRIDE = 2**38  # and below 2^40 bytes
_MAX_SIZE = 2**31 - 1024  # coordinates are 32-bit, and may overshoot by a cluster of tiles
_MAX_FLOAT = 3.4e38


@dataclass(frozen=True)
class OperandView:
    """An operand as lines of contiguous elements, innermost dimension first."""

    k_major: bool
    sizes: tuple[int, int, int]
    strides: tuple[int, int]


def views(problem: Problem, multiple: int | None = None) -> tuple[OperandView, OperandView]:
    """The views of A and B, for a problem that has no ``stride_refusal``."""
    a, b = _views(problem, multiple)
    if isinstance(a, str) or isinstance(b, str):
        raise ValueError(f"cannot run {problem}: {stride_refusal(problem, multiple)}")
    return a, b


def second_product(problem: Problem) -> Problem:
    """The plain GEMM of a gated pair's second weight."""
    second = problem.full_epilogue.second_b
    assert second is not None
    start = second.offset * weight_bits(problem) // 8
    is_aligned = second.aligned and start % ALIGNMENT_BYTES == 0
    return replace(problem, b=Operand(second.strides, is_aligned), epilogue=None)


def layout(a: OperandView, b: OperandView) -> str:
    """``t`` (row-major) or ``n`` (column-major) for A, then for B. A linear layer is ``tn``."""
    return ("t" if a.k_major else "n") + ("n" if b.k_major else "t")


def _views(problem: Problem, multiple: int | None) -> tuple[OperandView | str, OperandView | str]:
    batch, row, col = problem.b.strides
    of_a = (problem.batch, problem.rows_of_a, problem.k)
    of_b = (problem.weight_count, 2 * problem.n if problem.alternates else problem.n, problem.k)
    return (
        _view(of_a, problem.a.strides, multiple, 8 * ELEMENT_BYTES[problem.dtype]),
        _view(of_b, (batch, col, row), multiple, weight_bits(problem)),
    )


def _view(
    shape: tuple[int, int, int], strides: tuple[int, int, int], multiple: int | None, bits: int
) -> OperandView | str:
    """The view of a batch x extent x K operand, or what is wrong with it."""
    (batches, extent, k), (batch_stride, mn_stride, k_stride) = shape, strides
    batches = batches if batch_stride else 1
    whole = 8 * ALIGNMENT_BYTES // bits
    multiple = multiple or whole
    unaligned = f"is not a multiple of {whole} elements"
    if batches > 1 and not is_stride(batch_stride, multiple):
        return f"is not aligned: its batch stride {batch_stride} {unaligned}"

    fault = "is contiguous in neither dimension"
    for k_major, inner, inner_stride, lines, line_stride in (
        (True, k, k_stride, extent, mn_stride),
        (False, extent, mn_stride, k, k_stride),
    ):
        if inner_stride != 1 and inner != 1:
            continue
        # The stride of a dimension of size 1 is never used, but TMA still validates it.
        if lines == 1:
            line_stride = -(-inner // whole) * whole
        if line_stride < inner:
            fault = "has overlapping rows or columns"
        elif not is_stride(line_stride, multiple):
            fault = f"is not aligned: its stride {line_stride} {unaligned}"
        else:
            outer_stride = batch_stride if batches > 1 else line_stride * lines
            return OperandView(k_major, (inner, lines, batches), (line_stride, outer_stride))
    return fault


def weight_bits(problem: Problem) -> int:
    return NARROW_BITS.get(str(problem.b_dtype)) or 8 * ELEMENT_BYTES[problem.dtype]


def is_stride(stride: int, multiple: int = TMA_MULTIPLE) -> bool:
    return 0 < stride < _MAX_STRIDE and stride % multiple == 0


def refusal(problem: Problem) -> str | None:
    """Why no kernel can run the problem, wherever its operands lie."""
    if problem.dtype not in ELEMENT_BYTES:
        return f"dtype {problem.dtype} is not covered (only {', '.join(ELEMENT_BYTES)} are)"
    if problem.is_quantised and (reason := _weight_refusal(problem)):
        return reason
    if (
        not problem.is_quantised
        and problem.b_dtype
        and {problem.dtype, problem.b_dtype} - {*FLOAT8}
    ):
        return f"{problem.dtype} by {problem.b_dtype} is not covered"
    if problem.dtype == "float32" and not problem.tf32:
        switches = "torch.set_float32_matmul_precision and NVIDIA_TF32_OVERRIDE"
        return f"float32 is tuned only as TF32: see {switches}"
    if ELEMENT_BYTES[problem.dtype] != 2 and problem.epilogue is None:
        return f"{problem.op} in {problem.dtype} is not covered"
    sizes = (problem.batch, problem.m, problem.n, problem.k)
    if min(sizes) < 1:
        return "the GEMM is empty"
    if max(sizes) > _MAX_SIZE:
        return f"a size is above {_MAX_SIZE}"
    if problem.alpha == 0:
        return "alpha is 0, so there is no product to compute"
    if not (abs(problem.alpha) < _MAX_FLOAT and abs(problem.beta) < _MAX_FLOAT):
        return "alpha or beta is not a finite float32"
    return None


def _weight_refusal(problem: Problem) -> str | None:
    groups, is_int4 = problem.groups, problem.b_dtype == INT4
    if problem.b_dtype not in NARROW_BITS:
        return f"a weight in {problem.b_dtype} is not covered (only {', '.join(NARROW_BITS)} are)"
    if problem.epilogue is None:
        return f"{problem.op} with a quantised weight is not covered"
    if groups is None:
        return "an int4 weight has no scales" if is_int4 else None
    if groups.size not in GROUP_SIZES:
        return f"groups of {groups.size} are not covered (only 32, 64, 128 and 256 are)"
    if problem.batch > 1:
        return "a batch of weights with scales for groups is not covered"
    for tensors, known in ((groups.scales, SCALE_BYTES), (groups.shifts, SHIFT_BYTES)):
        dtypes = {x.dtype for x in tensors}
        if len(dtypes) > 1 or dtypes - known.keys():
            return f"scales or zero points in {' and '.join(sorted(dtypes))} are not covered"
    if is_int4 and (problem.dtype != "bfloat16" or groups.packing not in PACKINGS):
        return "int4 is covered only in bfloat16, packed with 2, 4 or 8 inner K tiles"
    if not all(x.aligned for x in groups.scales):
        return "the scales are not aligned: they do not start on a 16-byte boundary"
    return "an int4 weight's K is not a multiple of 128" if is_int4 and problem.k % 128 else None


def stride_refusal(problem: Problem, multiple: int | None = None) -> str | None:
    """Why A or B cannot be read by TMA or, with a ``multiple`` of 1, element by element."""
    faults = _views(problem, multiple)
    for role, operand, fault in zip("AB", (problem.a, problem.b), faults, strict=True):
        if multiple != 1 and not operand.aligned:
            return f"{role} is not aligned: it does not start on a 16-byte boundary"
        if isinstance(fault, str):
            return f"{role} {fault}"
        if not fault.k_major and ELEMENT_BYTES[problem.dtype] != 2:
            return f"{role} is not contiguous along K, which {problem.dtype} tensor cores need"
    return None
