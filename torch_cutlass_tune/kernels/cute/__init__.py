"""The ``cute`` family: our Hopper GEMM over CUTLASS's CuTe atoms, built by NVRTC in seconds."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ...build.source import Binary, Compiler, Source
from ...decision import Candidate
from ...problem import Gpu, Problem
from .. import cost, operands
from ..family import Launcher
from ..tiling import Tiling
from . import space
from .kernel import ARCH, Kernel


class CuteFamily:
    name = "cute"
    compiler: Compiler = "nvrtc"
    max_builds: int | None = None

    def is_default(self, gpu: Gpu) -> bool:
        return gpu.arch == ARCH

    def refusal(self, problem: Problem, gpu: Gpu) -> str | None:
        if gpu.arch != ARCH:
            return f"{gpu.name} is {gpu.arch}, and the cute kernels need Hopper ({ARCH})"
        if reason := operands.refusal(problem) or operands.stride_refusal(problem):
            return reason
        if problem.n % operands.TMA_MULTIPLE:
            return f"the output is not aligned: N={problem.n} is not a multiple of 8"
        return None

    def kernels(self, problem: Problem, gpu: Gpu) -> Iterator[str]:
        return (kernel.name for kernel in space.kernels(problem))

    def estimates(
        self, problem: Problem, gpu: Gpu, swizzles: Sequence[int]
    ) -> Iterator[tuple[Candidate, float]]:
        for kernel in space.kernels(problem):
            for swizzle, raster in space.tile_orders(kernel, problem, gpu, swizzles):
                estimate = cost.estimate_us(kernel, kernel.stages, swizzle, raster, problem, gpu)
                yield Candidate(self.name, kernel.name, swizzle, raster), estimate

    def source(self, kernel: str) -> Source:
        return Kernel.parse(kernel).source()

    def tiling(self, kernel: str) -> Tiling:
        return Kernel.parse(kernel)

    def load(
        self, candidate: Candidate, problem: Problem, binary: Binary, device: int, sms: int | None
    ) -> Launcher:
        from .launch import CuteLauncher  # needs cuda-bindings, which ranking does not

        return CuteLauncher(candidate, problem, binary, device, sms)
