"""Makes a ``Call`` on ATen, which runs it in cuBLAS."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable

import torch

from ..core.calls import OPS, Call
from ..core.problem import Problem
from ..system import devices
from . import evaluate

_LEAST_INT_ROWS = 17  # on a GPU, torch._int_mm refuses fewer

_this_thread = threading.local()


def initialise(device: torch.device) -> None:
    """Starts cuBLAS and cuBLASLt for this thread, which cannot be done inside a graph's capture.

    After a warm-up that ran only our kernels, a captured call may still need the library.
    """
    started = vars(_this_thread).setdefault("devices", set())
    if device.type == "cuda" and device not in started and not devices.is_capturing():
        square, out = torch.zeros(2, 16, 16, dtype=torch.float32, device=device)
        torch.mm(square, square, out=out)
        torch.addmm(square[0], square, square, out=out)
        started.add(device)


def can_run(problem: Problem) -> bool:
    return problem.op != "int_mm" or problem.m >= _LEAST_INT_ROWS


def op_for(call: Call, dtype: str) -> Callable[..., object]:
    """It takes the tensors in launch order, and ``out``. ``dtype`` is A's."""
    if call.op == "int_mm":
        return _int_mm
    op: Callable[..., object] = getattr(torch, OPS[call.op].name)
    out_dtype = getattr(torch, call.out_dtype)
    if call.op == "scaled_mm":
        return functools.partial(op, out_dtype=out_dtype, use_fast_accum=call.fast_accum)
    if "bias" not in OPS[call.op].arguments:
        return op if call.out_dtype == dtype else functools.partial(op, out_dtype=out_dtype)

    def with_bias(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor, out: torch.Tensor) -> None:
        if bias.dim() == 2 == out.dim() and len(bias) and bias.stride(0) == 0:
            bias = bias[0]  # only so does cuBLASLt add it in its own epilogue
        op(bias, a, b, alpha=call.alpha, beta=call.beta, out=out)

    return with_bias


def fallback_for(problem: Problem) -> Callable[..., object]:
    """As ``op_for``. Work that is no single op of torch is done step by step, slowly."""
    if problem.epilogue is None:
        return op_for(Call(problem.op, problem.dtype, problem.alpha, problem.beta), problem.dtype)
    inputs = len(problem.inputs())
    return lambda *tensors, out: evaluate.run(problem, tensors[:inputs], [*tensors[inputs:], out])


def _int_mm(a: torch.Tensor, b: torch.Tensor, *, out: torch.Tensor) -> None:
    if (missing := _LEAST_INT_ROWS - len(a)) > 0:
        out.copy_(torch._int_mm(torch.nn.functional.pad(a, (0, 0, 0, missing)), b)[: len(a)])
    else:
        torch._int_mm(a, b, out=out)
