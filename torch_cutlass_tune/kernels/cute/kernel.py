"""One kernel: its template arguments, the name that spells them out, and its source."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from ...build.source import Source
from ...problem import Problem

ARCH = "sm_90a"
THREADS = 384

_SHARED_LIMIT = 227 * 1024
_BARRIER_BYTES = 1024
_STORE_BUFFER_BYTES = 8 * 2048  # one buffer for each consumer warp
_MAX_STORE_BUFFERS = 4

_ELEMENTS = {"bf16": ("__nv_bfloat16", "BF16"), "f16": ("__half", "F16")}
_SCHEDULES = {"cooperative": "Cooperative", "pingpong": "PingPong"}
# The atoms of other widths are in a second header, which is slow to parse.
_BASIC_WIDTHS = (8, 16, 32, 64, 96, 128, 192, 256)

_NAME = re.compile(
    r"cutlass_tune_cute_sm90_(bf16|f16)_([tn][tn])_(\d{2,3})x(\d{2,3})x(\d{2,3})_([12])x([12])"
    r"_(cooperative|pingpong)_s(\d{1,2})_bias_(none|row|matrix|strided)",
    re.ASCII,
)

_SOURCE = """\
{prelude}#include "gemm.cuh"

using namespace cutlass_tune;
using C = Config<{arguments}>;
static_assert(sizeof(SharedStorage<C>) <= {shared_bytes} && kThreads == {threads});

extern "C" __global__ __launch_bounds__(kThreads, 1) void {name}(
    const __grid_constant__ Params params) {{
  gemm<C>(params);
}}
"""


@dataclass(frozen=True)
class Kernel:
    element: str
    layout: str
    """``t`` (row-major) or ``n`` (column-major) for A, then for B. A linear layer is ``tn``."""
    tile_m: int
    tile_n: int
    tile_k: int
    cluster_m: int
    cluster_n: int
    schedule: str
    stages: int
    bias: str

    @property
    def name(self) -> str:
        return (
            f"cutlass_tune_cute_sm90_{self.element}_{self.layout}"
            f"_{self.tile_m}x{self.tile_n}x{self.tile_k}_{self.cluster_m}x{self.cluster_n}"
            f"_{self.schedule}_s{self.stages}_bias_{self.bias}"
        )

    @classmethod
    def parse(cls, name: str) -> Kernel:
        match = _NAME.fullmatch(name)
        if match is None:
            raise ValueError(f"{name!r} is not the name of a cute kernel")
        element, layout, *sizes, schedule, stages, bias = match.groups()
        m, n, k, cluster_m, cluster_n = map(int, sizes)
        return cls(element, layout, m, n, k, cluster_m, cluster_n, schedule, int(stages), bias)

    @property
    def a_k_major(self) -> bool:
        return self.layout[0] == "t"

    @property
    def b_k_major(self) -> bool:
        return self.layout[1] == "n"

    @property
    def pingpong(self) -> bool:
        return self.schedule == "pingpong"

    @property
    def cluster_size(self) -> int:
        return self.cluster_m * self.cluster_n

    @property
    def accumulators(self) -> int:
        """Registers per consumer thread that hold the output tile."""
        return self.tile_m * self.tile_n // (128 if self.pingpong else 256)

    @property
    def stage_bytes(self) -> int:
        return 2 * (self.tile_m + self.tile_n) * self.tile_k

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

    def grid(self, problem: Problem) -> tuple[int, int]:
        """How many clusters' tiles cover one output matrix, along M and along N."""
        return (
            -(-problem.m // (self.tile_m * self.cluster_m)),
            -(-problem.n // (self.tile_n * self.cluster_n)),
        )

    def items(self, problem: Problem) -> int:
        """The number of clusters' tiles in the whole problem."""
        along_m, along_n = self.grid(problem)
        return problem.batch * along_m * along_n

    def clusters(self, problem: Problem, sms: int) -> int:
        """How many clusters are launched."""
        return max(1, min(self.items(problem), sms // self.cluster_size))

    def source(self) -> Source:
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
        extended = "#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED\n"
        text = _SOURCE.format(
            prelude="" if self.tile_n in _BASIC_WIDTHS else extended,
            arguments=", ".join(map(str, arguments)),
            shared_bytes=self.shared_bytes,
            threads=THREADS,
            name=self.name,
        )
        return Source(self.name, text, ARCH, Path(__file__).with_name("csrc"))
