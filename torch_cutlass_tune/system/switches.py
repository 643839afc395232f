"""The switches of torch and NVIDIA that ATen's GEMMs obey, and so must ours."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Iterator

import torch

_REDUCTION_SWITCHES = {
    "bfloat16": "allow_bf16_reduced_precision_reduction",
    "float16": "allow_fp16_reduced_precision_reduction",
}
"""In ``torch.backends.cuda.matmul``. The second of a pair of values allows a split of K."""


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
