"""A call of one of torch's GEMM ops, and the ``Problem`` that it is on given tensors."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from .epilogue import DTYPE_BYTES, ROUNDINGS, STORE_BYTES, Epilogue, Output, Step
from .layouts import Layout
from .problem import FLOAT8, Problem

SCALES = ("scale_a", "scale_b")

_FLOATS = (*ROUNDINGS, "float32")
OPS = {
    **dict.fromkeys(("mm", "addmm", "bmm", "baddbmm"), _FLOATS),
    "int_mm": ("int8",),
    "scaled_mm": FLOAT8,
}
"""The ops that are tuned, as Inductor names them, and the dtypes of their A and B."""


@dataclass(frozen=True)
class Call:
    """All of it but the tensors. Those have roles: ``a``, ``b``, the ``SCALES`` and ``bias``."""

    op: str
    out_dtype: str
    alpha: float = 1.0
    beta: float = 1.0
    fast_accum: bool = False
    allows_tf32: bool = False

    def order(self, roles: Collection[str], dtype: str) -> list[str]:
        """The roles, in the order in which the runtime takes the tensors."""
        order = ("bias", "a", "b") if self._is_plain(dtype) else ("a", "b", *SCALES, "bias")
        return [role for role in order if role in roles]

    def refusal(self, layouts: Mapping[str, Layout]) -> str | None:
        """Why no ``Problem`` says all that it does, if none does."""
        a, b = layouts["a"], layouts["b"]
        if self.op not in OPS:
            return f"{self.op} is not covered (only {', '.join(OPS)} are)"
        for dtype in (a.dtype, b.dtype):
            if dtype not in OPS[self.op]:
                return f"{self.op} is covered in {', '.join(OPS[self.op])}, but not in {dtype}"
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
        if self._is_plain(problem.dtype) or is_odd or is_empty or self.refusal(layouts):
            bias = layouts["bias"].as_operand() if "bias" in layouts else None
            return replace(problem, bias=bias, alpha=float(self.alpha), beta=float(self.beta))
        return replace(problem, epilogue=self._epilogue(problem, layouts))

    def _is_plain(self, dtype: str) -> bool:
        return dtype in ROUNDINGS and dtype == self.out_dtype

    def _epilogue(self, problem: Problem, layouts: Mapping[str, Layout]) -> Epilogue:
        steps = [Step("product")]

        def add(op: str, *args: int, number: float = 0) -> int:
            steps.append(Step(op, args, number))
            return len(steps) - 1

        def scaled(place: int, factor: float) -> int:
            return (
                place if factor == 1 else add("mul", place, add("constant", number=float(factor)))
            )

        roles = self.order(layouts, problem.dtype)[2:]
        result = scaled(0, self.alpha)
        for index, role in enumerate(roles):
            if role in SCALES:
                result = add("mul", result, add("side", number=index))
            elif self.beta != 0:
                result = add("add", result, scaled(add("side", number=index), self.beta))
        sides = tuple(layouts[role].as_addend(problem.m) for role in roles)
        return Epilogue(tuple(map(str, steps)), sides, (Output(self.out_dtype, (result,)),))


def _scale_refusal(layouts: Mapping[str, Layout]) -> str | None:
    m, n = layouts["a"].shape[0], layouts["b"].shape[1]
    for role, per_line in zip(SCALES, ((m, 1), (1, n)), strict=True):
        scale = layouts[role]
        if scale.dtype != "float32" or (math.prod(scale.shape) != 1 and scale.shape != per_line):
            return "only float32 scales for a whole tensor or for each row are covered"
    if (bias := layouts.get("bias")) and (
        bias.shape not in ((n,), (1, n)) or bias.dtype not in DTYPE_BYTES
    ):
        return f"a {bias.dtype} bias of shape {bias.shape} is not covered"
    return None
