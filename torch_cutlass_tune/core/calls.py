"""A call of one of torch's GEMM ops, and the ``Problem`` that it is on given tensors."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from .epilogue import DTYPE_BYTES, FLOAT8, ROUNDINGS, STORE_BYTES, Epilogue
from .layouts import Layout
from .problem import Problem
from .weights import BLOCK, BLOCK_SHAPES, Groups

SCALES = ("scale_a", "scale_b")


@dataclass(frozen=True)
class TorchOp:
    name: str
    """In ``torch`` and in ``torch.ops.aten``."""
    dtypes: tuple[str, ...]
    """Of A and B."""
    arguments: tuple[str, ...] = ("a", "b")
    """The roles of its tensors, in the order in which it takes them."""


_FLOATS = (*ROUNDINGS, "float32")
OPS = {
    "mm": TorchOp("mm", _FLOATS),
    "bmm": TorchOp("bmm", _FLOATS),
    "addmm": TorchOp("addmm", _FLOATS, ("bias", "a", "b")),
    "baddbmm": TorchOp("baddbmm", _FLOATS, ("bias", "a", "b")),
    "int_mm": TorchOp("_int_mm", ("int8",)),
    "scaled_mm": TorchOp("_scaled_mm", FLOAT8, ("a", "b", *SCALES, "bias")),
}
"""The ops that are tuned, by Inductor's names for them."""

GROUPED_OPS = {
    "grouped_mm": TorchOp("_grouped_mm", ROUNDINGS, ("a", "b", "offs")),
    "scaled_grouped_mm": TorchOp("_scaled_grouped_mm", FLOAT8, ("a", "b", *SCALES, "offs")),
}
"""Those of experts. Inductor does not offer them to us, so they are only ever tuned as fusions."""


def is_tuned(problem: Problem) -> bool:
    """Whether this release knows its op and dtype. A file may name any."""
    op = (OPS | GROUPED_OPS).get(problem.op)
    return op is not None and problem.dtype in op.dtypes


def in_launch_order(roles: Collection[str]) -> list[str]:
    return [role for role in ("a", "b", *SCALES, "bias") if role in roles]


@dataclass(frozen=True)
class Call:
    """An op and its scalar arguments. Its tensors are given by role, as in ``TorchOp``."""

    op: str
    out_dtype: str
    alpha: float = 1.0
    beta: float = 1.0
    fast_accum: bool = False
    allows_tf32: bool = False

    def refusal(self, layouts: Mapping[str, Layout]) -> str | None:
        """Why no ``Problem`` says all that it does, if none does."""
        a, b = layouts["a"], layouts["b"]
        if self.op not in OPS:
            return f"{self.op} is not covered (only {', '.join(OPS)} are)"
        covered = OPS[self.op].dtypes
        for dtype in (a.dtype, b.dtype):
            if dtype not in covered:
                return f"{self.op} is covered in {', '.join(covered)}, but not in {dtype}"
        if self.out_dtype not in STORE_BYTES or (self.out_dtype == "int32") != (a.dtype == "int8"):
            return f"an output in {self.out_dtype} is not covered"
        if "scale_result" in layouts:
            return "scale_result is not covered"
        if self.op == "scaled_mm":
            return _scale_refusal(layouts)
        is_uniform = all(layout.dtype == a.dtype for layout in layouts.values())
        return None if is_uniform else "the inputs differ in dtype"

    def product(self, a: Layout, b: Layout) -> Problem:
        """Of A and B alone."""
        batch, m, k = (1, *a.shape)[-3:]
        return Problem(
            *(self.op, a.dtype, batch, m, b.shape[-1], k, a.as_operand(), b.as_operand()),
            b_dtype=None if b.dtype == a.dtype else b.dtype,
            fast_accum=self.fast_accum,
            tf32=self.allows_tf32 and a.dtype == "float32",
        )

    def problem(self, layouts: Mapping[str, Layout]) -> Problem:
        """If there is a ``refusal``, it is good for a report only."""
        problem = self.product(layouts["a"], layouts["b"])
        is_odd = self.alpha == 0 or not math.isfinite(self.alpha + self.beta)
        is_empty = 0 in (problem.batch, problem.m, problem.n, problem.k)
        is_16_bit = problem.dtype in ROUNDINGS and problem.dtype == self.out_dtype
        bias = layouts.get("bias")
        if is_16_bit or is_odd or is_empty or self.refusal(layouts):
            operand = bias.as_operand() if bias else None
            return replace(problem, bias=operand, alpha=float(self.alpha), beta=float(self.beta))
        groups = block_scales(layouts) if self.op == "scaled_mm" else None
        scales = [layouts[x].as_addend(problem.m) for x in SCALES if x in layouts and not groups]
        addend = bias.as_addend(problem.m) if bias else None
        epilogue = Epilogue.of_op(scales, addend, self.alpha, self.beta, self.out_dtype)
        return replace(problem, epilogue=epilogue, groups=groups)


def block_scales(layouts: Mapping[str, Layout]) -> Groups | None:
    """The scales of a ``scaled_mm``, if they are for blocks of K."""
    (m, k), n = layouts["a"].shape, layouts["b"].shape[1]
    of_a, of_b = (layouts[role] for role in SCALES)
    for height, width in () if _has_line_scales(layouts) else BLOCK_SHAPES:
        rows, count, columns = (-(-size // x) for size, x in ((m, height), (k, BLOCK), (n, width)))
        # F.scaled_mm has B's scales for single columns transposed, and they may be square.
        is_transposed = width == 1 and n == count and of_b.strides[-1:] != (1,)
        if (of_a.shape, of_b.shape) == ((rows, count), (count, columns)) and not is_transposed:
            a, b = (replace(x.as_addend(1), aligned=True) for x in (of_a, of_b))
            return Groups(BLOCK, (b,), of_a=a, height=height, width=width)
    return None


def _has_line_scales(layouts: Mapping[str, Layout]) -> bool:
    """Whether each operand has one scale, or one for each of its lines along K."""
    m, n = layouts["a"].shape[0], layouts["b"].shape[1]
    shapes = zip((layouts[role].shape for role in SCALES), ((m, 1), (1, n)), strict=True)
    return all(math.prod(shape) == 1 or shape == per_line for shape, per_line in shapes)


def _scale_refusal(layouts: Mapping[str, Layout]) -> str | None:
    n, is_float32 = layouts["b"].shape[1], all(layouts[x].dtype == "float32" for x in SCALES)
    if not (is_float32 and (_has_line_scales(layouts) or block_scales(layouts))):
        return "only float32 scales for a whole tensor, each row or blocks of 128 are covered"
    if (bias := layouts.get("bias")) and (
        bias.shape not in ((n,), (1, n)) or bias.dtype not in DTYPE_BYTES
    ):
        return f"a {bias.dtype} bias of shape {bias.shape} is not covered"
    return None
