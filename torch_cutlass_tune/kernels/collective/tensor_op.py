"""One tensor-op kernel, for Ampere and Ada or for operands that TMA refuses: name and source."""

from __future__ import annotations

import re
from dataclasses import dataclass

from ...build.source import Source
from ...core.problem import Problem
from ..tiling import LABEL, Tiling
from .source import element_type, layout_type, library_source

_ARCHS = {"80": "sm_80", "86": "sm_86", "89": "sm_89", "90": "sm_90a", "100": "sm_100a"}

_NAME = re.compile(
    rf"cutlass_tune_collective_sm({'|'.join(_ARCHS)})_{LABEL}_tensorop_w(\d\d)x(\d\d)_s(\d)"
    r"_align([1248])x([1248])x([1248])_bias_(none|matrix|any)",
    re.ASCII,
)


@dataclass(frozen=True)
class TensorOpKernel(Tiling):
    warp_m: int
    warp_n: int
    stages: int
    align_a: int
    align_b: int
    align_out: int
    bias: str
    arch: str

    swapped = False
    dependent_launch = False
    stride_multiple = 1

    @property
    def name(self) -> str:
        sm = self.arch.removeprefix("sm_").removesuffix("a")
        return (
            f"cutlass_tune_collective_sm{sm}_{self.label}_w{self.warp_m}x{self.warp_n}"
            f"_s{self.stages}_align{self.align_a}x{self.align_b}x{self.align_out}_bias_{self.bias}"
        )

    @classmethod
    def parse(cls, name: str) -> TensorOpKernel | None:
        if (match := _NAME.fullmatch(name)) is None:
            return None
        sm, element, layout, *numbers, bias = match.groups()
        m, n, k, cluster_m, cluster_n, warp_m, warp_n, stages, a, b, out = map(int, numbers)
        tiling = (element, layout, m, n, k, cluster_m, cluster_n, "tensorop")
        return cls(*tiling, warp_m, warp_n, stages, a, b, out, bias, _ARCHS[sm])

    @property
    def alignments(self) -> tuple[int, int, int, int]:
        """In elements, of A, B, the bias and the output."""
        bias = self.align_out if self.bias == "matrix" else 1
        return self.align_a, self.align_b, bias, self.align_out

    def as_computed(self, problem: Problem) -> Problem:
        return problem

    def swizzle(self, most: int, computed: Problem, sms: int) -> int:
        """The swizzle that runs when ``most`` is asked for: CUTLASS clamps it by the grid."""
        _, along_n = self.grid(computed)
        return min(most, 8 if along_n >= 6 else 4 if along_n >= 3 else along_n)

    def source(self) -> Source:
        arguments = (
            element_type(self.element),
            *map(layout_type, (self.a_k_major, not self.b_k_major)),
            *(self.tile_m, self.tile_n, self.tile_k, self.warp_m, self.warp_n, self.stages),
            *(self.align_a, self.align_b, self.align_out),
            f"Bias::{self.bias.capitalize()}",
        )
        return library_source(self.name, self.arch, "tensor_op.cuh", "TensorOpGemm", arguments)
