"""Frozen records of what is tuned: a GEMM, and the GPU it runs on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from .epilogue import Epilogue

FLOAT8 = ("float8_e4m3fn", "float8_e5m2")

ELEMENT_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4, "int8": 1, **dict.fromkeys(FLOAT8, 1)}
"""The dtypes of A and B that are tuned, by their names in torch."""

ALIGNMENT_BYTES = 16


@dataclass(frozen=True)
class Operand:
    """Where the elements of a batch of matrices lie."""

    strides: tuple[int, int, int]
    """In elements, for batch, row and column. A broadcast dimension has stride 0."""
    aligned: bool = True
    """Whether the first element is on a 16-byte boundary."""

    @classmethod
    def broadcast(cls, shape: Sequence[int], strides: Sequence[int], aligned: bool) -> Operand:
        """Right-aligned and with 0 for a size of 1, which is also how a bias broadcasts."""
        own = [0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True)]
        batch, row, col = [0, 0, 0, *own][-3:]
        return cls((batch, row, col), aligned)


@dataclass(frozen=True)
class Problem:
    """``out = alpha * (a @ b) + beta * bias``, into a contiguous ``out``.

    ``a`` is batch x m x k, ``b`` is batch x k x n, and ``bias`` is expanded to batch x m x n.

    With an ``epilogue``, that takes the product and gives the outputs. The op's bias, alpha and
    beta are then part of the epilogue. So is all that follows the product in a GEMM that is not
    16-bit throughout: its scales, and its output's dtype.
    """

    op: str
    dtype: str
    batch: int
    m: int
    n: int
    k: int
    a: Operand
    b: Operand
    bias: Operand | None = None
    alpha: float = 1.0
    beta: float = 1.0
    epilogue: Epilogue | None = None
    b_dtype: str | None = None
    """If it is not ``dtype``: fp8 operands may differ."""
    fast_accum: bool = False
    """Whether fp8 products may be summed with the tensor cores' own, lesser precision."""
    tf32: bool = False
    """Whether float32 operands may be rounded to TF32."""

    @classmethod
    def linear(
        cls, m: int, n: int, k: int, dtype: str = "bfloat16", *, bias: bool = False
    ) -> Problem:
        """The GEMM of ``torch.nn.Linear(k, n)`` on ``m`` rows."""
        return cls(
            "addmm" if bias else "mm",
            dtype,
            1,
            m,
            n,
            k,
            Operand((0, k, 1)),
            Operand((0, 1, k)),
            Operand((0, 0, 1)) if bias else None,
        )

    def gradients(self) -> tuple[Problem, Problem]:
        """For a ``linear`` problem, the GEMMs that give the gradients of its input and weight."""
        m, n, k = self.m, self.n, self.k
        by_rows = Operand((0, k, 1))
        return (
            Problem("mm", self.dtype, 1, m, k, n, Operand((0, n, 1)), by_rows),
            Problem("mm", self.dtype, 1, n, k, m, Operand((0, 1, n)), by_rows),
        )

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Problem:
        operands: dict[str, Any] = {
            role: Operand(tuple(fields[role]["strides"]), fields[role]["aligned"])
            for role in ("a", "b", "bias")
            if fields[role] is not None
        }
        epilogue = fields.get("epilogue") and Epilogue.from_dict(fields["epilogue"])
        return cls(**{**fields, **operands, "epilogue": epilogue})

    @property
    def batched(self) -> bool:
        """Whether torch's tensors for this op have three dimensions."""
        return self.op in ("bmm", "baddbmm")

    @property
    def products(self) -> int:
        """Two in a gated pair."""
        return self.epilogue.products if self.epilogue else 1

    @property
    def widened(self) -> Problem:
        """With a gated pair's weights side by side, as they are in a kernel's tile."""
        return replace(self, n=self.n * self.products)

    @property
    def reads_bias(self) -> bool:
        """With ``beta=0`` torch ignores the bias, NaN included."""
        return self.bias is not None and self.beta != 0

    def views(self) -> dict[str, tuple[tuple[int, ...], tuple[int, ...]]]:
        """The shape and strides of each tensor as torch holds it, by role."""
        batch, m, n, k = self.batch, self.m, self.n, self.k
        views = {
            "a": ((batch, m, k), self.a.strides),
            "b": ((batch, k, n), self.b.strides),
            "out": ((batch, m, n), (m * n, n, 1)),
        }
        if self.bias is not None:
            views["bias"] = ((batch, m, n), self.bias.strides)
        first = 0 if self.batched else 1
        return {role: (shape[first:], strides[first:]) for role, (shape, strides) in views.items()}

    def outputs(self) -> list[tuple[tuple[int, ...], str]]:
        """The shape and dtype of each contiguous tensor that is written."""
        shape, _ = self.views()["out"]
        if self.epilogue is None:
            return [(shape, self.dtype)]
        return [
            ((*shape[:-1], self.n * len(out.steps)), out.dtype) for out in self.epilogue.outputs
        ]

    def __str__(self) -> str:
        batch = f"{self.batch}x" if self.batched else ""
        gemm = f"{self.op} {batch}{self.m}x{self.n}x{self.k} {self.dtype}"
        gemm += f" by {self.b_dtype}" * bool(self.b_dtype) + " fast" * self.fast_accum
        if self.epilogue is None:
            return gemm
        return f"{'gated ' * (self.epilogue.products - 1)}{gemm} + {', '.join(self.epilogue.ops)}"


@dataclass(frozen=True)
class Gpu:
    """The facts about a GPU that decide which kernels run and how they rank."""

    name: str
    arch: str
    sms: int
    """Those that GEMMs may use: all, less PyTorch's carve-out."""
    l2_bytes: int


REFERENCE_GPUS = {
    gpu.arch: gpu
    for gpu in (
        Gpu("NVIDIA H100 80GB HBM3", "sm_90a", 132, 50 * 2**20),
        Gpu("NVIDIA A100-SXM4-80GB", "sm_80", 108, 40 * 2**20),
        Gpu("NVIDIA A10G", "sm_86", 80, 6 * 2**20),
        Gpu("NVIDIA L40S", "sm_89", 142, 96 * 2**20),
        Gpu("NVIDIA B200", "sm_100a", 148, 126 * 2**20),
    )
}
"""The card assumed for an architecture when candidates are ranked without a GPU."""
