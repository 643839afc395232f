"""Makes a ``Call`` on ATen."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence

import torch

from .calls import Call
from .problem import Problem


def allows_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def can_run(problem: Problem) -> bool:
    """On a GPU, ``torch._int_mm`` refuses 16 rows or fewer."""
    return problem.op != "int_mm" or problem.m > 16


def op_for(call: Call, roles: Sequence[str], dtype: str) -> Callable[..., object]:
    """It takes the tensors in the order of ``roles``, and ``out``. ``dtype`` is A's."""
    out_dtype = getattr(torch, call.out_dtype)
    if call.op == "scaled_mm":
        options = {"out_dtype": out_dtype, "use_fast_accum": call.fast_accum}
        return functools.partial(torch._scaled_mm, **options)
    op: Callable[..., object] = getattr(torch, "_int_mm" if call.op == "int_mm" else call.op)
    if "bias" not in roles:
        is_widening = call.out_dtype != dtype and call.op != "int_mm"
        return functools.partial(op, out_dtype=out_dtype) if is_widening else op
    in_order = operator.itemgetter(*map(roles.index, ("bias", "a", "b")))

    def with_bias(*tensors: torch.Tensor, out: torch.Tensor) -> None:
        bias, a, b = in_order(tensors)
        if bias.dim() == 2 == out.dim() and len(bias) and bias.stride(0) == 0:
            bias = bias[0]  # only so does cuBLASLt add it in its own epilogue
        op(bias, a, b, alpha=call.alpha, beta=call.beta, out=out)

    return with_bias
