import ast
import contextlib
import os
import re
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest
import torch
from torch._inductor.exc import InductorError

import torch_cutlass_tune as tune
from torch_cutlass_tune.core.problem import REFERENCE_GPUS, Operand, Problem

ROOT = Path(__file__).parent.parent
H100 = REFERENCE_GPUS["sm_90a"]
_caching = [True]

STOCK_FAILS_ON_A_SCALAR_BIAS = pytest.mark.xfail(
    "2.12" <= torch.__version__ < "2.16",
    reason="stock max-autotune fails on a 0-dimensional bias before we see it (2.13, 2.14)",
    raises=InductorError,
)


def run_python(code, *, cwd=ROOT, **environment):
    """Runs code in a new interpreter that imports this checkout, and returns what it printed."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": path, **environment},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout


def problem_of(a, b, bias=None, alpha=1.0, beta=1.0):
    def operand(tensor):
        return Operand(tuple([0, *tensor.stride()][-3:]), tensor.data_ptr() % 16 == 0)

    *batch, m, k = a.shape
    n = b.shape[-1]
    op = [["mm", "addmm"], ["bmm", "baddbmm"]][len(batch)][bias is not None]
    return Problem(
        op,
        str(a.dtype).removeprefix("torch."),
        *(batch or [1]),
        m,
        n,
        k,
        operand(a),
        operand(b),
        None if bias is None else operand(bias.expand(*batch, m, n)),
        alpha,
        beta,
    )


def assert_matches(actual, expected, roundings=1):
    """Every element is within a few roundings of the float64 result."""
    eps = torch.finfo(actual.dtype).eps
    scale = float(expected.square().mean().sqrt()) if expected.numel() else 0.0
    atol = scale * (1e-4 + (roundings - 1) * eps)
    torch.testing.assert_close(actual.double(), expected, rtol=roundings * eps, atol=atol)


@contextlib.contextmanager
def memory_caching(enabled):
    """Under ``make memcheck`` it is off, except in a capture, which cannot call cudaMalloc."""
    _caching.append(enabled)
    torch.cuda.init()
    torch.cuda.memory.caching_allocator_enable(enabled)
    try:
        yield
    finally:
        _caching.pop()
        torch.cuda.memory.caching_allocator_enable(_caching[-1])


@contextlib.contextmanager
def carve_out(sms):
    torch._C._set_sm_carveout_experimental(sms)
    try:
        yield
    finally:
        torch._C._set_sm_carveout_experimental(None)


def _captured(call):
    graph = torch.cuda.CUDAGraph(keep_graph=True)
    torch.cuda.synchronize()
    with memory_caching(True), torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        try:
            call()
        finally:
            graph.capture_end()
    return graph


def blocks_of(call):
    """The size of the largest grid that ``call`` launches."""
    from cuda.bindings import driver

    graph = _captured(call)
    _, nodes, count = driver.cuGraphGetNodes(driver.CUgraph(graph.raw_cuda_graph()), 16)
    found = map(driver.cuGraphKernelNodeGetParams, nodes[:count])
    return max(p.gridDimX * p.gridDimY * p.gridDimZ for status, p in found if status == 0)


def our_kernels_in(call):
    """The names of our kernels that ``call`` launches, read from a capture of it.

    Unlike torch's profiler, this also works under compute-sanitizer.
    """
    from cuda.bindings import driver

    graph = _captured(call)
    with tempfile.NamedTemporaryFile("r") as dot:
        handle = driver.CUgraph(graph.raw_cuda_graph())
        assert driver.cuGraphDebugDotPrint(handle, dot.name.encode(), 1) == (0,)
        return set(re.findall(r"cutlass_tune_\w+", dot.read()))


def our_kernels_profiled(call):
    """As ``our_kernels_in``, for calls that cannot be captured."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    return {event.name for event in profile.events() if event.name.startswith("cutlass_tune_")}


def tune_and_check_an_mm():
    """For a new process: compiles one GEMM, checks that our kernel computes it, and says how."""
    tune.enable()
    a, b = torch.randn(2, 512, 512, dtype=torch.bfloat16, device="cuda")
    compiled = torch.compile(lambda a, b: a @ b, mode="max-autotune-no-cudagraphs")
    assert_matches(compiled(a, b), a.double() @ b.double())
    (decision,) = tune.decisions()
    assert our_kernels_in(lambda: compiled(a, b)) == {decision.candidate.kernel}
    return decision


def strings_in_package(besides=None):
    """Every string constant of its source, and each fixed part of an f-string."""
    return [
        node.value
        for path in ROOT.glob("torch_cutlass_tune/**/*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and path.name != besides
    ]
