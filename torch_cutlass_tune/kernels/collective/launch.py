"""Launches through a kernel's library, since only CUTLASS's host code can make its argument."""

from __future__ import annotations

from ...build.source import Binary
from ...core.decision import Candidate
from ...core.problem import ELEMENT_BYTES, Problem
from .. import driver, operands
from ..binder import with_workspace
from ..family import Launch, LaunchError
from ..plan import Geometry
from . import library
from .builder import BuilderKernel
from .library import LibraryCall
from .tensor_op import TensorOpKernel

Strides = tuple[int, int, int]


class CollectiveLauncher:
    def __init__(
        self,
        kernel: BuilderKernel | TensorOpKernel,
        candidate: Candidate,
        problem: Problem,
        binary: Binary,
        device: int,
        sms: int | None,
    ) -> None:
        self._kernel = kernel
        self._device = device
        self._library = library.load(binary.code)
        self._alignments = [ELEMENT_BYTES[problem.dtype] * a for a in kernel.alignments]
        self._call = call_for(kernel, candidate, problem, driver.sm_count(device, sms))
        self._planned: tuple[library.LibraryPlan, driver.LoadedKernel] | None = None

    def bind(self, *addresses: int) -> Launch | None:
        a, b, *sides, out = addresses
        bias = sides[0] if sides else 0
        if any(x % size for x, size in zip((a, b, bias, out), self._alignments, strict=True)):
            return None
        call = LibraryCall.from_buffer_copy(self._call)
        call.a, call.b = (b, a) if self._kernel.swapped else (a, b)
        call.bias, call.out = bias, out
        with driver.on_device(self._device):
            # Planning makes tensor maps, for which it needs real addresses.
            plan, kernel = self._planned = self._planned or self._plan(call)
            if plan.workspace_bytes == 0:
                return kernel.bind(self._library.params(call, plan))

        def launch_at(workspace: int) -> Launch:
            own = LibraryCall.from_buffer_copy(call)
            own.workspace = workspace
            with driver.on_device(self._device):
                start = kernel.bind(self._library.params(own, plan))

            def launch(stream: int) -> None:
                with driver.on_device(self._device):
                    self._library.clear_workspace(own, stream)
                    start(stream)

            return launch

        return with_workspace(plan.workspace_bytes, self._device, launch_at)

    def _plan(self, call: LibraryCall) -> tuple[library.LibraryPlan, driver.LoadedKernel]:
        plan = self._library.plan(call)
        geometry = Geometry(tuple(plan.grid), tuple(plan.cluster), plan.threads, plan.shared_bytes)
        function, dependent = self._library.function(), self._kernel.dependent_launch
        return plan, driver.LoadedKernel(function, self._device, geometry, dependent=dependent)


def call_for(
    kernel: BuilderKernel | TensorOpKernel, candidate: Candidate, problem: Problem, sms: int
) -> LibraryCall:
    """All of a call but its addresses."""
    view_a, view_b = operands.views(problem, kernel.stride_multiple)
    if operands.layout(view_a, view_b) != kernel.layout:
        # CUTLASS would only print that it has no tensor map, and the kernel would then crash.
        raise LaunchError(f"{kernel.name} does not read the layout of {problem}")
    a, b = _strides(view_a), _transposed(_strides(view_b))
    bias, out = problem.bias_strides, (problem.m * problem.n, problem.n, 1)
    if kernel.swapped:
        a, b, bias, out = map(_transposed, (b, a, bias, out))
    computed = kernel.as_computed(problem)
    return LibraryCall(
        a_strides=a,
        b_strides=b,
        bias_strides=bias,
        out_strides=out,
        alpha=problem.alpha,
        beta=problem.beta if problem.reads_bias else 0,
        batch=computed.batch,
        m=computed.m,
        n=computed.n,
        k=computed.k,
        swizzle=kernel.swizzle(candidate.swizzle, computed, sms),
        along_n=candidate.raster == "along_n",
        split=candidate.split,
        sms=sms,
    )


def _strides(view: operands.OperandView) -> Strides:
    """For batch, M or N, and K."""
    line, batch = view.strides
    batch = batch if view.sizes[2] > 1 else 0
    return (batch, line, 1) if view.k_major else (batch, 1, line)


def _transposed(strides: Strides) -> Strides:
    batch, row, col = strides
    return batch, col, row
