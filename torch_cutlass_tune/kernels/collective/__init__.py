"""The ``collective`` family: CUTLASS's own GEMM templates, built by nvcc in about a minute each."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from types import ModuleType

from ...build.source import Binary, Compiler, Source
from ...core.decision import Candidate
from ...core.problem import Gpu, Problem
from .. import operands
from ..family import Launcher
from ..tiling import Tiling
from . import builder_space, tensor_op_space
from .builder import HOPPER, MAX_GRID_SIDE, BuilderKernel
from .tensor_op import TensorOpKernel

_MAX_N = 64 * MAX_GRID_SIDE  # 64 is the narrowest tile of the tensor-op kernels


class CollectiveFamily:
    name = "collective"
    compiler: Compiler = "nvcc"
    max_builds: int | None = 8
    has_plans = False

    def is_default(self, gpu: Gpu) -> bool:
        return gpu.arch != HOPPER

    def refusal(self, problem: Problem, gpu: Gpu) -> str | None:
        if gpu.arch not in tensor_op_space.SHARED_KIB:
            archs = ", ".join(tensor_op_space.SHARED_KIB)
            return f"{gpu.name} is {gpu.arch}, and the collective kernels need one of {archs}"
        if reason := operands.refusal(problem):
            return reason
        if problem.epilogue:
            return "the collective kernels are 16-bit throughout, and have no generated epilogues"
        if reason := operands.stride_refusal(problem, 1):
            return reason
        if gpu.arch == HOPPER and builder_space.covers(problem, gpu):
            return None  # persistent, so its grid is small
        if problem.batch > MAX_GRID_SIDE:
            return f"the batch is above {MAX_GRID_SIDE}"
        return f"N is above {_MAX_N}" if problem.n > _MAX_N else None

    def kernels(self, problem: Problem, gpu: Gpu) -> Iterator[str]:
        return (kernel.name for kernel in _space(problem, gpu).kernels(problem, gpu))

    def estimates(
        self, problem: Problem, gpu: Gpu, swizzles: Sequence[int]
    ) -> Iterator[tuple[Candidate, float]]:
        space = _space(problem, gpu)
        for kernel in space.kernels(problem, gpu):
            for swizzle, raster, split, time_us in space.estimates(kernel, problem, gpu, swizzles):
                yield Candidate(self.name, kernel.name, swizzle, raster, split=split), time_us

    def can_run(self, candidate: Candidate, problem: Problem, gpu: Gpu) -> bool:
        if self.refusal(problem, gpu) is not None:
            return False
        kernel = parse(candidate.kernel)
        return _space(problem, gpu).can_run(kernel, candidate, problem, gpu)

    def splits_k(self, candidate: Candidate) -> bool:
        kernel = parse(candidate.kernel)
        return isinstance(kernel, BuilderKernel) and kernel.stream_k

    def source(self, kernel: str, problem: Problem | None = None) -> Source:
        return parse(kernel).source()

    def tiling(self, kernel: str) -> Tiling:
        return parse(kernel)

    def load(
        self,
        candidate: Candidate,
        problem: Problem,
        binary: Binary,
        device: int,
        sms: int | None,
        is_steady: bool = False,
    ) -> Launcher:
        from .launch import CollectiveLauncher  # needs cuda-bindings, which ranking does not

        return CollectiveLauncher(parse(candidate.kernel), candidate, problem, binary, device, sms)


def parse(name: str) -> BuilderKernel | TensorOpKernel:
    kernel = BuilderKernel.parse(name) or TensorOpKernel.parse(name)
    if kernel is None:
        raise ValueError(f"{name!r} is not the name of a collective kernel")
    return kernel


def _space(problem: Problem, gpu: Gpu) -> ModuleType:
    return builder_space if builder_space.covers(problem, gpu) else tensor_op_space
