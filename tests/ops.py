"""Calls of the ops that are not 16-bit throughout, with their exact results."""

import contextlib
from dataclasses import dataclass

import torch

from tests.helpers import assert_matches
from torch_cutlass_tune.core.calls import Call, in_launch_order
from torch_cutlass_tune.core.layouts import Layout, name_of
from torch_cutlass_tune.runtime import library

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


@contextlib.contextmanager
def tf32(allowed=True):
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if allowed else "highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def block_scaled(codes, scales, lines):
    spread = scales.repeat_interleave(lines, 0).repeat_interleave(128, 1)
    return codes.double() * spread[: codes.shape[0], : codes.shape[1]]


@dataclass(frozen=True)
class Op:
    op: str
    a: torch.dtype
    b: torch.dtype
    out: torch.dtype
    per_row: bool = True
    bias: bool = False
    fast: bool = False
    blocks: tuple[int, int] | None = None

    @property
    def call(self):
        scalars = (0.5, -2.0) if self.op == "addmm" else ()
        return Call(self.op, name_of(self.out), *scalars, fast_accum=self.fast, allows_tf32=True)

    def tensors(self, m, n, k, device="cuda", exact=True):
        """``exact`` operands are integers so small that all tensor cores sum them right."""

        def matrix(rows, dtype):
            if dtype == torch.int8:
                return torch.randint(-128, 128, (rows, k), dtype=dtype, device=device)
            values = torch.randn(rows, k, device=device)
            return (values.round() if exact else values).to(dtype)

        found = {"a": matrix(m, self.a), "b": matrix(n, self.b).T}
        if self.op == "scaled_mm":
            shapes = ((m, 1), (1, n)) if self.per_row else ((), ())
            found["scale_a"], found["scale_b"] = (
                torch.rand(s, device=device) + 0.5 for s in shapes
            )
        if self.blocks:  # laid out as torch wants them
            (height, width), groups = self.blocks, -(-k // 128)
            of_a = torch.rand(-(-m // height), groups, device=device) + 0.5
            of_b = torch.rand(groups, -(-n // width), device=device) + 0.5
            found["scale_a"] = of_a.T.contiguous().T if height == 1 else of_a
            found["scale_b"] = of_b if width == 1 else of_b.T.contiguous().T
        if self.bias:
            found["bias"] = (8 * torch.randn(n, device=device)).to(self.out)
        return {role: found[role] for role in in_launch_order(found)}

    def __call__(self, a, b, *rest):
        """As a model writes it."""
        if self.op == "scaled_mm":
            return torch._scaled_mm(a, b, *rest, out_dtype=self.out, use_fast_accum=self.fast)
        if self.op == "int_mm":
            return torch._int_mm(a, b)
        if self.op == "addmm":
            return torch.addmm(*rest, a, b, alpha=0.5, beta=-2)
        return torch.mm(a, b) if self.out == self.a else torch.mm(a, b, out_dtype=self.out)

    def problem(self, tensors):
        return self.call.problem({role: Layout.of(x) for role, x in tensors.items()})

    def exact(self, tensors):
        wide = {role: tensor.double() for role, tensor in tensors.items()}
        if self.blocks:
            wide["a"] = block_scaled(wide["a"], wide.pop("scale_a"), self.blocks[0])
            wide["b"] = block_scaled(wide["b"].T, wide.pop("scale_b").T, self.blocks[1]).T
        result = wide["a"] @ wide["b"] * wide.get("scale_a", 1) * wide.get("scale_b", 1)
        return result * self.call.alpha + wide.get("bias", 0) * self.call.beta

    def on_library(self, tensors):
        out = tensors["a"].new_empty(len(tensors["a"]), tensors["b"].shape[1], dtype=self.out)
        library.op_for(self.call, name_of(self.a))(*tensors.values(), out=out)
        return out

    def assert_right(self, actual, tensors):
        assert actual.dtype == self.out
        if self.out == torch.int32:
            assert torch.equal(actual.double(), self.exact(tensors))
        else:
            assert_matches(actual, self.exact(tensors))


OPS = {
    "fp8": Op("scaled_mm", E4M3, E4M3, torch.bfloat16),
    "fp8_fast_bias": Op("scaled_mm", E4M3, E4M3, torch.bfloat16, bias=True, fast=True),
    "e5m2_by_e4m3": Op("scaled_mm", E5M2, E4M3, torch.float16, per_row=False, bias=True),
    "e4m3_by_e5m2": Op("scaled_mm", E4M3, E5M2, torch.float32, per_row=False, fast=True),
    "int8": Op("int_mm", torch.int8, torch.int8, torch.int32),
    "float32_out": Op("mm", torch.bfloat16, torch.bfloat16, torch.float32),
    "tf32": Op("mm", torch.float32, torch.float32, torch.float32),
    "tf32_addmm": Op("addmm", torch.float32, torch.float32, torch.float32, bias=True),
}
BLOCK_OPS = {
    "square weights": Op("scaled_mm", E4M3, E4M3, torch.bfloat16, blocks=(1, 128)),
    "runs": Op("scaled_mm", E5M2, E4M3, torch.float32, blocks=(1, 1)),
    "square inputs": Op("scaled_mm", E4M3, E4M3, torch.float16, bias=True, blocks=(128, 1)),
}
