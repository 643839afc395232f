"""Makes a ``Call`` on ATen."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from .calls import SCALES, Call
from .problem import Problem


def allows_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def can_run(problem: Problem) -> bool:
    """On a GPU, ``torch._int_mm`` refuses 16 rows or fewer."""
    return problem.op != "int_mm" or problem.m > 16


def run(call: Call, tensors: Mapping[str, torch.Tensor], out: torch.Tensor) -> None:
    a, b, bias = tensors["a"], tensors["b"], tensors.get("bias")
    if call.op == "scaled_mm":
        scale_a, scale_b = (tensors[role] for role in SCALES)
        options: dict[str, Any] = {"out_dtype": out.dtype, "use_fast_accum": call.fast_accum}
        torch._scaled_mm(a, b, scale_a, scale_b, bias, **options, out=out)
    elif call.op == "int_mm":
        torch._int_mm(a, b, out=out)
    elif bias is None:
        options = {} if out.dtype == a.dtype else {"out_dtype": out.dtype}
        getattr(torch, call.op)(a, b, **options, out=out)
    else:
        if bias.dim() == 2 == out.dim() and len(bias) and bias.stride(0) == 0:
            bias = bias[0]  # only so does cuBLASLt add it in its own epilogue
        getattr(torch, call.op)(bias, a, b, alpha=call.alpha, beta=call.beta, out=out)
