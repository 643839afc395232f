"""The ``cute`` family: our Hopper GEMM over CUTLASS's CuTe atoms, built by NVRTC in seconds."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

from ...build.source import Binary, Compiler, Source
from ...core.decision import Candidate
from ...core.epilogue import FLOAT8
from ...core.problem import Gpu, Problem
from .. import elements, operands
from ..family import Launcher
from ..plan import LaunchPlan
from ..tiling import Tiling
from . import combined, experts
from .epilogue import heads, statistics
from .epilogue.program import Program
from .persistent import fused_space, launch, ranking, space, stream_k
from .persistent.fused_kernel import FusedKernel
from .persistent.kernel import PersistentKernel
from .source import ARCH
from .surcharges import swapped_rates
from .swapped import cost as swapped_cost
from .swapped import launch as swapped_launch
from .swapped import space as swapped_space
from .swapped.kernel import SwappedKernel


class CuteFamily:
    name = "cute"
    compiler: Compiler = "nvrtc"
    max_builds: int | None = None
    has_plans = True

    def is_default(self, gpu: Gpu) -> bool:
        return gpu.arch == ARCH

    def refusal(self, problem: Problem, gpu: Gpu) -> str | None:
        if gpu.arch != ARCH:
            return f"{gpu.name} is {gpu.arch}, and the cute kernels need Hopper ({ARCH})"
        for part in problem.parts:
            if reason := self._refusal_of_part(part):
                return reason
        return _join_refusal(problem) if problem.joined else None

    def _refusal_of_part(self, problem: Problem) -> str | None:
        if reason := operands.refusal(problem) or operands.stride_refusal(problem):
            return reason
        has_bytes = any(dtype in FLOAT8 for dtype, _ in problem.full_epilogue.stores)
        if problem.n % (multiple := operands.TMA_MULTIPLE * (1 + has_bytes)):
            return f"the output is not aligned: N={problem.n} is not a multiple of {multiple}"
        if problem.experts and (reason := experts.refusal(problem)):
            return reason
        if problem.sum and (reason := combined.refusal(problem)):
            return reason
        if problem.heads and (reason := heads.refusal(problem)):
            return reason
        if problem.has_statistics and (reason := statistics.refusal(problem)):
            return reason
        return fused_space.refusal(problem) if problem.epilogue else None

    def kernels(self, problem: Problem, gpu: Gpu) -> Iterator[str]:
        for kernel in space.kernels(problem) if _is_persistent(problem) else ():
            yield kernel.name
            if stream_k.suits(kernel):
                yield kernel.as_stream_k().name
        yield from (kernel.name for kernel in swapped_space.kernels(problem))

    def estimates(
        self, problem: Problem, gpu: Gpu, swizzles: Sequence[int]
    ) -> Iterator[tuple[Candidate, float]]:
        if _is_persistent(problem):
            yield from ranking.estimates(self.name, problem, gpu, swizzles)
        for swapped in swapped_space.kernels(problem):
            for split in swapped_space.splits(swapped, problem, gpu):
                candidate = Candidate(
                    self.name, swapped.name, min(swizzles), "along_m", split=split
                )
                rates = swapped_rates(swapped, split)
                yield candidate, swapped_cost.estimate_us(swapped, split, problem, gpu, rates)

    def can_run(self, candidate: Candidate, problem: Problem, gpu: Gpu) -> bool:
        if self.refusal(problem, gpu) or problem.batch * problem.m >= fused_space.MAX_ROWS:
            return False
        try:
            kernel = kernel_named(candidate.kernel, problem)
        except ValueError:  # it has another epilogue
            return False
        if isinstance(kernel, PersistentKernel) and kernel.bias != space.bias_kind(problem):
            return False
        tiling, layout = self.tiling(candidate.kernel), operands.layout(*operands.views(problem))
        if (tiling.element, tiling.layout) != (elements.label(problem), layout):
            return False
        if isinstance(tiling, PersistentKernel) and tiling.is_stream_k:
            return stream_k.Cut.of(tiling, problem, candidate.split).fits
        return not isinstance(kernel, SwappedKernel) or kernel.can_reduce(problem)

    def splits_k(self, candidate: Candidate) -> bool:
        return candidate.split > 1

    def source(self, kernel: str, problem: Problem | None = None) -> Source:
        return _source_of(kernel_named(kernel, problem))

    def tiling(self, kernel: str) -> Tiling:
        return SwappedKernel.parse(kernel) or FusedKernel.main_loop(kernel)

    def load(
        self,
        candidate: Candidate,
        problem: Problem,
        binary: Binary,
        device: int,
        sms: int | None,
        is_steady: bool = False,
    ) -> Launcher:
        from ..binder import Binder  # these need cuda-bindings, which ranking does not
        from ..driver import sm_count

        plan = self.plan(candidate, problem, sm_count(device, sms), sm_count(device), is_steady)
        return Binder(plan, binary, device)

    def plan(
        self,
        candidate: Candidate,
        problem: Problem,
        sms: int,
        all_sms: int,
        is_steady: bool = False,
    ) -> LaunchPlan:
        kernel = kernel_named(candidate.kernel, problem)
        if isinstance(kernel, SwappedKernel):
            return swapped_launch.plan(kernel, candidate, problem, sms, all_sms, is_steady)
        return launch.plan(kernel, candidate, problem, sms)


def _join_refusal(problem: Problem) -> str | None:
    """Why products that could each run alone cannot share a launch."""
    if reason := combined.refusal(problem):
        return reason
    if any(part.has_statistics for part in problem.parts):
        return "statistics of rows are not covered for joined products"
    first, *others = map(_launch_key, problem.parts)
    if any(other != first for other in others):
        return "the joined products differ in their layouts, their scales or their terms"
    return None


def _launch_key(problem: Problem) -> object:
    """What the parts of one launch must have in common."""
    layout, sizes = operands.layout(*operands.views(problem)), (problem.batch, problem.m, problem.k)
    program = Program.of(problem)
    main_loop = program.products, program.scaling, program.combination
    return elements.label(problem), layout, main_loop, sizes


def _is_persistent(problem: Problem) -> bool:
    """Whether the persistent template can run it."""
    return not problem.is_quantised and problem.routing != "picked"


@functools.lru_cache(maxsize=1024)
def _source_of(kernel: PersistentKernel | FusedKernel | SwappedKernel) -> Source:
    return kernel.source()


def kernel_named(
    name: str, problem: Problem | None
) -> PersistentKernel | FusedKernel | SwappedKernel:
    if swapped := SwappedKernel.parse(name):
        kernel = swapped.with_epilogue_of(problem) if problem else swapped
        if kernel != swapped or (kernel.program and kernel.tile_n % kernel.program.column_multiple):
            raise ValueError(f"{name!r} is not the name of a cute kernel for {problem}")
        return kernel
    return (
        FusedKernel.parse(name, problem)
        if problem and problem.epilogue
        else PersistentKernel.parse(name)
    )
