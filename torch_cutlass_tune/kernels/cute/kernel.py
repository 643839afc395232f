"""One kernel: its template arguments, the name that spells them out, and its source."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from ...build.source import Source
from ...problem import Problem
from ..tiling import LABEL, Tiling

ARCH = "sm_90a"
THREADS = 384

_SHARED_LIMIT = 227 * 1024
_BARRIER_BYTES = 1024
_STORE_BUFFER_BYTES = 8 * 2048  # one buffer for each consumer warp
_MAX_STORE_BUFFERS = 4

_ELEMENTS = {"bf16": ("__nv_bfloat16", "BF16"), "f16": ("__half", "F16")}
_SCHEDULES = {"cooperative": "Cooperative", "pingpong": "PingPong"}

_NAME = re.compile(
    rf"cutlass_tune_cute_sm90_{LABEL}"
    r"_(cooperative|pingpong)_s(\d{1,2})_bias_(none|row|matrix|strided)",
    re.ASCII,
)

_SOURCE = """\
{prelude}#include "{epilogue}"
#include "gemm.cuh"

using namespace cutlass_tune;
{declarations}
static_assert(sizeof(SharedStorage<C>) <= {shared_bytes} && kThreads == {threads});

extern "C" __global__ __launch_bounds__(kThreads, 1) void {name}(
    const __grid_constant__ C::Arguments params) {{
  gemm<C, Finish>(params);
}}
"""


@dataclass(frozen=True)
class Kernel(Tiling):
    stages: int
    bias: str

    @property
    def name(self) -> str:
        return f"cutlass_tune_cute_sm90_{self.label}_s{self.stages}_bias_{self.bias}"

    @classmethod
    def parse(cls, name: str) -> Kernel:
        match = _NAME.fullmatch(name)
        if match is None:
            raise ValueError(f"{name!r} is not the name of a cute kernel")
        element, layout, *sizes, schedule, stages, bias = match.groups()
        m, n, k, cluster_m, cluster_n = map(int, sizes)
        return cls(element, layout, m, n, k, cluster_m, cluster_n, schedule, int(stages), bias)

    @property
    def store_buffers(self) -> int:
        """The shared memory that the stages leave over goes to the epilogue."""
        spare = _SHARED_LIMIT - _BARRIER_BYTES - self.stages * self.stage_bytes
        return min(spare // _STORE_BUFFER_BYTES, _MAX_STORE_BUFFERS)

    @property
    def shared_bytes(self) -> int:
        stores = self.store_buffers * _STORE_BUFFER_BYTES
        return self.stages * self.stage_bytes + stores + _BARRIER_BYTES

    def rows_loaded(self, problem: Problem) -> int:
        """The rows of A's tile that TMA fills.

        It is slow to fill rows beyond the matrix with zeros, so a short A gets a short box. The
        rest of the tile then holds anything, and reaches only output rows that are never stored.
        """
        is_one_box = self.a_k_major and self.cluster_n == 1
        return min(self.tile_m, problem.m) if is_one_box else self.tile_m

    @property
    def config(self) -> str:
        """Its type in config.cuh."""
        element, atom_type = _ELEMENTS[self.element]
        arguments = [
            element,
            f"gmma::MMA_64x{self.tile_n}x16_F32{atom_type}{atom_type}_SS",
            *(f"gmma::Major::{'K' if k else 'MN'}" for k in (self.a_k_major, self.b_k_major)),
            *(self.tile_m, self.tile_n, self.tile_k, self.cluster_m, self.cluster_n),
            f"Schedule::{_SCHEDULES[self.schedule]}",
            *(self.stages, self.store_buffers),
            f"BiasKind::{self.bias.capitalize()}",
        ]
        return f"Config<{', '.join(map(str, arguments))}>"

    def source(self) -> Source:
        declarations = f"using C = {self.config};\nusing Finish = Epilogue<C>;"
        return self.source_with(self.name, "epilogue.cuh", declarations)

    def source_with(self, name: str, epilogue: str, declarations: str) -> Source:
        """``declarations`` give the types ``C`` and ``Finish``, from the header ``epilogue``."""
        extended = "#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED\n"
        text = _SOURCE.format(
            prelude=extended if self.needs_extended_atoms else "",
            epilogue=epilogue,
            declarations=declarations,
            shared_bytes=self.shared_bytes,
            threads=THREADS,
            name=name,
        )
        return Source(name, text, ARCH, Path(__file__).with_name("csrc"))
