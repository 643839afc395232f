"""The ``cute`` family: our Hopper GEMM over CUTLASS's CuTe atoms, built by NVRTC in seconds."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ...build.source import Binary, Compiler, Source
from ...decision import Candidate
from ...problem import Gpu, Problem
from .. import cost, operands
from ..family import Launcher
from ..tiling import Tiling
from . import fused_space, space
from .fused_kernel import FusedKernel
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
        return fused_space.refusal(problem) if problem.epilogue else None

    def kernels(self, problem: Problem, gpu: Gpu) -> Iterator[str]:
        return (kernel.name for kernel in space.kernels(problem))

    def estimates(
        self, problem: Problem, gpu: Gpu, swizzles: Sequence[int]
    ) -> Iterator[tuple[Candidate, float]]:
        if problem.epilogue:
            for fused in fused_space.kernels(problem):
                for swizzle, raster, time in fused_space.estimates(fused, problem, gpu, swizzles):
                    yield Candidate(self.name, fused.name, swizzle, raster), time
            return
        for kernel in space.kernels(problem):
            for swizzle, raster in space.tile_orders(kernel, problem, gpu, swizzles):
                estimate = cost.estimate_us(kernel, kernel.stages, swizzle, raster, problem, gpu)
                yield Candidate(self.name, kernel.name, swizzle, raster), estimate

    def source(self, kernel: str, problem: Problem | None = None) -> Source:
        if problem and problem.epilogue:
            return FusedKernel.parse(kernel, problem).source()
        return Kernel.parse(kernel).source()

    def tiling(self, kernel: str) -> Tiling:
        return FusedKernel.main_loop(kernel)

    def load(
        self, candidate: Candidate, problem: Problem, binary: Binary, device: int, sms: int | None
    ) -> Launcher:
        from .fused_launch import FusedLauncher  # these need cuda-bindings, which ranking does not
        from .launch import CuteLauncher

        launcher = FusedLauncher if problem.epilogue else CuteLauncher
        return launcher(candidate, problem, binary, device, sms)
