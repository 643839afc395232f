"""Makes a ``Call`` on ATen, and reads the switches that ATen's GEMMs obey."""

from __future__ import annotations

import contextlib
import functools
import operator
import os
import threading
from collections.abc import Callable, Collection, Iterator, Sequence

import torch

from . import devices
from .calls import Call
from .problem import Problem

_LEAST_INT_ROWS = 17  # on a GPU, torch._int_mm refuses fewer

_REDUCTION_SWITCHES = {
    "bfloat16": "allow_bf16_reduced_precision_reduction",
    "float16": "allow_fp16_reduced_precision_reduction",
}
"""In ``torch.backends.cuda.matmul``. The second of a pair of values allows a split of K."""

_this_thread = threading.local()


def allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32" and not is_tf32_overridden()


def is_tf32_overridden() -> bool:
    """By NVIDIA's own variable, which cuBLAS obeys whatever torch asks for."""
    return os.environ.get("NVIDIA_TF32_OVERRIDE", "").strip() == "0"


def unsplit_dtypes() -> tuple[str, ...]:
    """Those in which a GEMM must not split K."""
    matmul, switches = torch.backends.cuda.matmul, _REDUCTION_SWITCHES.items()
    return tuple(dtype for dtype, name in switches if not getattr(matmul, f"{name}_split_k"))


@contextlib.contextmanager
def without_splits(dtypes: Collection[str]) -> Iterator[None]:
    """Sets torch's switches as a program does that forbids a split of K in these dtypes."""
    cuda = torch.backends.cuda
    with contextlib.ExitStack() as undo:
        for name in (name for dtype, name in _REDUCTION_SWITCHES.items() if dtype in dtypes):
            before = getattr(cuda.matmul, name), getattr(cuda.matmul, f"{name}_split_k")
            undo.callback(setattr, cuda.matmul, name, before)
            undo.callback(cuda.preferred_blas_library, cuda.preferred_blas_library())
            setattr(cuda.matmul, name, (False, False))
            cuda.preferred_blas_library("cublaslt")  # cuBLAS itself cannot do without a split
        yield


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


def op_for(call: Call, roles: Sequence[str], dtype: str) -> Callable[..., object]:
    """It takes the tensors in the order of ``roles``, and ``out``. ``dtype`` is A's."""
    out_dtype = getattr(torch, call.out_dtype)
    if call.op == "scaled_mm":
        options = {"out_dtype": out_dtype, "use_fast_accum": call.fast_accum}
        return functools.partial(torch._scaled_mm, **options)
    if call.op == "int_mm":
        return _int_mm
    op: Callable[..., object] = getattr(torch, call.op)
    if "bias" not in roles:
        return op if call.out_dtype == dtype else functools.partial(op, out_dtype=out_dtype)
    in_order = operator.itemgetter(*map(roles.index, ("bias", "a", "b")))

    def with_bias(*tensors: torch.Tensor, out: torch.Tensor) -> None:
        bias, a, b = in_order(tensors)
        if bias.dim() == 2 == out.dim() and len(bias) and bias.stride(0) == 0:
            bias = bias[0]  # only so does cuBLASLt add it in its own epilogue
        op(bias, a, b, alpha=call.alpha, beta=call.beta, out=out)

    return with_bias


def _int_mm(a: torch.Tensor, b: torch.Tensor, *, out: torch.Tensor) -> None:
    if (missing := _LEAST_INT_ROWS - len(a)) > 0:
        out.copy_(torch._int_mm(torch.nn.functional.pad(a, (0, 0, 0, missing)), b)[: len(a)])
    else:
        torch._int_mm(a, b, out=out)
