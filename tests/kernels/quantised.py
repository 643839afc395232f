"""Quantised weights of each kind: their problems, their tensors, and what they stand for."""

from dataclasses import dataclass, replace

import torch

from torch_cutlass_tune.core.epilogue import Epilogue, Input, Output
from torch_cutlass_tune.core.problem import Operand, Problem
from torch_cutlass_tune.core.weights import INT4, Groups


def packed(codes, packing):
    """N x K codes as torch packs them on a GPU, one element at a time."""
    n, k = codes.shape
    words = torch.zeros(n // 8, k // (32 * packing), 32, packing, dtype=torch.int64)
    for lane in range(32):
        for at, nibble in zip((0, 8, 16, 24, 1, 9, 17, 25), range(8), strict=True):
            own = codes[lane // 4 :: 8, lane % 4 * 2 + at :: 32].long().cpu()
            words[:, :, lane] |= own.view(n // 8, -1, packing) << 4 * nibble
    return words.int().to(codes.device)


@dataclass(frozen=True)
class Weight:
    code: str
    dtype: str = "bfloat16"
    group: int = 0
    scale: str = "bfloat16"
    shift: str | None = None
    has_zero_points: bool = False
    packing: int = 0
    is_k_major: bool = True
    products: int = 1

    def problem(self, m, n, k):
        """With two products, their difference."""
        count, rows = self.products, -(-k // (self.group or k))
        strides = (0, 1, k) if self.is_k_major else (0, n, 1)
        steps = ("product 0", "product 1", "sub 0 1")[: 2 * count - 1]
        second = Input(self.code, strides, k) if count == 2 else None
        epilogue = Epilogue(steps, (), (Output(self.dtype, (len(steps) - 1,)),), second)
        groups = None
        if self.code == INT4:
            scales = Input(self.scale, (0, 2 * n, 2), rows)
            shifts = replace(scales, offset=1)
            groups = Groups(self.group, (scales,) * count, (shifts,) * count, False, self.packing)
        elif self.group:
            scales, shifts = (Input(x, (0, 1, rows), rows) for x in (self.scale, self.shift))
            shifts = (shifts,) * count if self.shift else ()
            groups = Groups(self.group, (scales,) * count, shifts, self.has_zero_points)
        dense = Problem.linear(m, n, k, self.dtype)
        return replace(
            dense, b=Operand(strides), b_dtype=self.code, epilogue=epilogue, groups=groups
        )

    def inputs(self, m, n, k, device):
        """In a launch's order, and the N x K matrix in float64 that they multiply by."""
        each = [self._one(n, k, device) for _ in range(self.products)]
        *tensors, matrices = zip(*each, strict=True)
        a = torch.randn(m, k, device=device).to(getattr(torch, self.dtype))
        return [a, *(x for kind in tensors for x in kind)], matrices[0] - sum(matrices[1:])

    def _one(self, n, k, device):
        def new(dtype, factor):
            values = torch.randn(n, -(-k // self.group), device=device) * factor
            return values.to(getattr(torch, dtype))

        def spread(x):
            return x.double().repeat_interleave(self.group, 1)[:, :k]

        if self.code == INT4:
            codes = torch.randint(16, (n, k), device=device)
            scales, shifts = new(self.scale, 0.1), new(self.scale, 0.1)
            both = torch.stack([scales.T, shifts.T], -1).contiguous()
            matrix = (codes - 8) * spread(scales) + spread(shifts)
            return packed(codes, self.packing), both, both, matrix
        codes = torch.randint(-128, 128, (n, k), dtype=torch.int8, device=device)
        if self.code != "int8":  # every finite value
            codes = codes.masked_fill(codes & 127 == 127, 0).view(torch.float8_e4m3fn)
        weight = codes.T if self.is_k_major else codes.T.contiguous()
        matrix = codes.float().double()
        if not self.group:
            return weight, matrix
        scales = new(self.scale, 0.01)
        if not self.shift:
            return weight, scales, matrix * spread(scales)
        shifts = new(self.shift, 20 if self.has_zero_points else 0.5)
        if self.has_zero_points:
            return weight, scales, shifts, (matrix - spread(shifts)) * spread(scales)
        return weight, scales, shifts, matrix * spread(scales) + spread(shifts)


FP8 = "float8_e4m3fn"
USUAL = {
    "int8": Weight("int8"),
    "fp8": Weight(FP8),
    "int4": Weight(INT4, group=128, packing=4),
}
WEIGHTS = USUAL | {
    "int8 in float16": Weight("int8", "float16"),
    "fp8 in float16": Weight(FP8, "float16"),
    "int8 by rows": Weight("int8", is_k_major=False),
    "two fp8 by rows": Weight(FP8, is_k_major=False, products=2),
    "int8 in groups": Weight("int8", group=32),
    "two int8 with zero points": Weight(
        "int8", "bfloat16", 64, "bfloat16", "int8", True, products=2
    ),
    "int8 by rows with offsets": Weight(
        "int8", "float16", 256, "float16", "float16", is_k_major=False
    ),
    "fp8 with float32 scales": Weight(FP8, group=128, scale="float32"),
    "int8 with int64 zero points": Weight("int8", "float16", 128, "float32", "int64", True),
    "int4 in groups of 32": Weight(INT4, group=32, packing=1),
    "two int4 in groups of 64": Weight(INT4, group=64, packing=4, products=2),
    "int4 in groups of 256": Weight(INT4, group=256, packing=2),
}
