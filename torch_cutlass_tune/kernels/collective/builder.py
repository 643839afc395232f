"""One CollectiveBuilder kernel, for Hopper or Blackwell: its name, its source and its swizzle."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from ...build.source import Source
from ...core.decision import Raster
from ...core.problem import Operand, Problem
from .. import operands
from ..tiling import LABEL, Tiling
from .source import element_type, layout_type, library_source

HOPPER, BLACKWELL = "sm_90a", "sm_100a"

MAX_GRID_SIDE = 65535
"""The most blocks along a grid's y or z. Its x has room for any problem."""

# The kernel's schedule and its epilogue's, in CUTLASS's words.
_COOPERATIVE = ("KernelTmaWarpSpecializedCooperative", "TmaWarpSpecializedCooperative")
SCHEDULES = {
    "pingpong": ("KernelTmaWarpSpecializedPingpong", "TmaWarpSpecialized"),
    "cooperative": _COOPERATIVE,
    "stream_k": _COOPERATIVE,
    "1sm": ("KernelTmaWarpSpecialized1SmSm100", "TmaWarpSpecialized1Sm"),
    "2sm": ("KernelTmaWarpSpecialized2SmSm100", "TmaWarpSpecialized2Sm"),
}

_NAME = re.compile(
    rf"cutlass_tune_collective_sm(90|100)_{LABEL}_({'|'.join(SCHEDULES)})"
    r"(_swapped)?_bias_(none|row|column|matrix|any)",
    re.ASCII,
)

_DEPENDENT_LAUNCH = "#define CUTLASS_ENABLE_GDC_FOR_SM90\n"
# Without these the builder silently takes a narrow wgmma. The host's passes, which they would slow
# down, may do so: nothing that they lay out depends on the atom.
_EXTENDED_ATOMS = "#ifdef __CUDA_ARCH__\n#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED\n#endif\n"

# The swizzles, and the blocks that CUTLASS wants along both sides of the grid for each.
_BLOCKS_NEEDED = {8: 6, 4: 3, 2: 2}


@dataclass(frozen=True)
class BuilderKernel(Tiling):
    """The tile is one block's. It and the cluster are those of ``as_computed``."""

    swapped: bool
    """Whether it computes the transpose, so that a small M falls on the tile's narrow side."""
    bias: str
    arch: str

    @property
    def name(self) -> str:
        sm = self.arch.removeprefix("sm_").removesuffix("a")
        swapped = "_swapped" if self.swapped else ""
        return f"cutlass_tune_collective_sm{sm}_{self.label}{swapped}_bias_{self.bias}"

    @classmethod
    def parse(cls, name: str) -> BuilderKernel | None:
        if (match := _NAME.fullmatch(name)) is None:
            return None
        sm, element, layout, *sizes, schedule, swapped, bias = match.groups()
        m, n, k, cluster_m, cluster_n = map(int, sizes)
        tiling = (element, layout, m, n, k, cluster_m, cluster_n, schedule)
        return cls(*tiling, swapped is not None, bias, f"sm_{sm}a")

    @property
    def kind(self) -> tuple[object, ...]:
        return self.schedule, self.swapped

    @property
    def stream_k(self) -> bool:
        return self.schedule == "stream_k"

    @property
    def dependent_launch(self) -> bool:
        """CUTLASS's stream-K does not compile with the wait that makes such a launch safe."""
        return self.arch == HOPPER and not self.stream_k

    @property
    def stride_multiple(self) -> int:
        return operands.TMA_MULTIPLE

    @property
    def alignments(self) -> tuple[int, int, int, int]:
        """In elements, of A, B, the bias and the output."""
        return 8, 8, 8 if self.bias == "matrix" else 1, 1 if self.bias == "any" else 8

    @property
    def k_majors(self) -> tuple[bool, bool]:
        """Whether K is contiguous in the operands on the tile's M side and on its N side."""
        a, b = self.a_k_major, self.b_k_major
        return (b, a) if self.swapped else (a, b)

    def as_computed(self, problem: Problem) -> Problem:
        """The sizes and operands as the kernel sees them."""
        if not self.swapped:
            return problem
        a, b = _transposed(problem.b), _transposed(problem.a)
        bias = problem.bias and _transposed(problem.bias)
        return replace(problem, m=problem.n, n=problem.m, a=a, b=b, bias=bias)

    def swizzle(self, most: int, computed: Problem, sms: int) -> int:
        """The swizzle that runs when ``most`` is asked for.

        CUTLASS pads the grid to a multiple of it and computes the padding, which must not cost a
        wave. Under stream-K all padding costs time.
        """
        along_m, along_n = self.grid(computed)
        blocks = min(along_m * self.cluster_m, along_n * self.cluster_n)
        wave = 1 if self.stream_k else max(1, sms // self.cluster_size)
        room = -(-self.items(computed) // wave) * wave * (1 if self.stream_k else 1.02)
        for swizzle, needed in _BLOCKS_NEEDED.items():
            padded = (along_m + -along_m % swizzle) * (along_n + -along_n % swizzle)
            if swizzle <= most and blocks >= needed and computed.batch * padded <= room:
                return swizzle
        return 1

    def grid_fits(self, raster: Raster, computed: Problem) -> bool:
        """Hopper's grid has a block for each SM, but Blackwell's has one for each tile.

        The side that the raster runs along is the grid's x, and the other is its y.
        """
        along_m, along_n = self.grid(computed)
        y = (along_m if raster == "along_n" else along_n) * self.cluster_n
        return self.arch == HOPPER or y <= MAX_GRID_SIDE

    def source(self) -> Source:
        kernel_schedule, epilogue_schedule = SCHEDULES[self.schedule]
        m_side, n_side = self.k_majors
        bias = {"row": "column", "column": "row"}.get(self.bias) if self.swapped else None
        arguments = (
            f"cutlass::arch::{'Sm90' if self.arch == HOPPER else 'Sm100'}",
            element_type(self.element),
            *map(layout_type, (m_side, not n_side, not self.swapped)),
            *(self.tile_m, self.tile_n, self.tile_k, self.cluster_m, self.cluster_n),
            2 if self.schedule == "2sm" else 1,
            f"cutlass::gemm::{kernel_schedule}",
            f"cutlass::epilogue::{epilogue_schedule}",
            f"cutlass::gemm::{'StreamK' if self.stream_k else 'Persistent'}Scheduler",
            f"Bias::{(bias or self.bias).capitalize()}",
        )
        prelude = _DEPENDENT_LAUNCH if self.dependent_launch else ""
        prelude += _EXTENDED_ATOMS if self.needs_extended_atoms else ""
        return library_source(
            self.name, self.arch, "builder.cuh", "BuilderGemm", arguments, prelude
        )


def _transposed(operand: Operand) -> Operand:
    batch, row, col = operand.strides
    return replace(operand, strides=(batch, col, row))
