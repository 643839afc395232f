"""Checks a kernel of any family against float64, launched as generated code launches it."""

import functools
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.helpers import (
    H100,
    assert_matches,
    blocks_of,
    carve_out,
    memory_caching,
    our_kernels_in,
    problem_of,
)
from torch_cutlass_tune import config
from torch_cutlass_tune.build.pool import build
from torch_cutlass_tune.config.snapshot import current_settings
from torch_cutlass_tune.core.decision import Candidate
from torch_cutlass_tune.kernels import FAMILIES
from torch_cutlass_tune.runtime.gemm import Gemm
from torch_cutlass_tune.runtime.table import Table

DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16}
LAYOUTS = ("tn", "tt", "nn", "nt")
GUARD = 4096

BIASES = {
    "(N,)": lambda new, m, n: new(n),
    "(1,N)": lambda new, m, n: new(1, n),
    "(B,1,N)": lambda new, m, n: new(3, 1, n),
    "(M,N)": lambda new, m, n: new(m, n),
    "(B,M,N)": lambda new, m, n: new(3, m, n),
    "view": lambda new, m, n: new(2 * m, 2 * n)[:m, :n],
    "(M,1)": lambda new, m, n: new(m, 1),
    "()": lambda new, m, n: new(()),
    "transposed": lambda new, m, n: new(n, m).T,
    "misaligned": lambda new, m, n: new(n + 1)[1:],
}


def build_all(kernels, cache_dir):
    with config.patch(cutlass_tune_cache_dir=cache_dir):
        pending = [build(kernel.source(), current_settings()) for kernel in kernels]
    return [binary.result() for binary in pending]


def bias_of(name, m, n, dtype=torch.bfloat16):
    return BIASES[name](lambda *shape: 8 * torch.randn(*shape, dtype=dtype, device="cuda"), m, n)


def matrix(*shape, dtype=torch.bfloat16, row_major=True):
    """A random view of any size within a NaN-filled buffer whose strides TMA can take."""
    *batch, lines, inner = shape if row_major else (*shape[:-2], shape[-1], shape[-2])
    buffer = torch.full((*batch, lines + 1, inner // 8 * 8 + 16), math.nan, device="cuda")
    view = buffer.to(dtype)[..., :lines, 8 : 8 + inner].normal_()
    return view if row_major else view.mT


def inputs_for(kernel, m, n, k, batch=()):
    dtype = DTYPES[kernel.element]
    return (
        matrix(*batch, m, k, dtype=dtype, row_major=kernel.layout[0] == "t"),
        matrix(*batch, k, n, dtype=dtype, row_major=kernel.layout[1] == "t"),
    )


def gemm_for(kernel, problem, swizzle=2, raster="along_m", split=1):
    family = kernel.name.split("_")[2]
    assert FAMILIES[family].refusal(problem, H100) is None
    candidate = Candidate(family, kernel.name, swizzle, raster, split=split)
    return Gemm(Table.static(problem, candidate).text)


def check(kernel, a, b, bias=None, alpha=1.0, beta=1.0, **order):
    gemm = gemm_for(kernel, problem_of(a, b, bias, alpha, beta), **order)
    shape = (*a.shape[:-1], b.shape[-1])
    guarded = torch.full((math.prod(shape) + 2 * GUARD,), math.nan, dtype=a.dtype, device="cuda")
    out = guarded[GUARD:-GUARD].view(shape)
    inputs = (a, b) if bias is None else (a, b, bias)
    gemm(*inputs, out=out)

    expected = alpha * (a.double() @ b.double())
    if bias is not None and beta != 0:
        expected += beta * bias.double()
    assert_matches(out, expected)
    assert guarded[:GUARD].isnan().all()
    assert guarded[-GUARD:].isnan().all()
    assert our_kernels_in(lambda: gemm(*inputs, out=out)) == {kernel.name}


def check_odd_batches(kernel, **order):
    a, b = inputs_for(kernel, 200, 264, 72, batch=(5,))
    check(kernel, a[:1].expand_as(a), b, **order)
    check(kernel, a, b[:1].expand_as(b), **order)
    qkv = torch.randn(200, 3, 5, 64, dtype=a.dtype, device="cuda")
    check(kernel, qkv[:, 0].transpose(0, 1), qkv[:, 1].permute(1, 2, 0), **order)


def check_a_chain(kernel, **order):
    # Signed permutations multiply exactly, so one early read anywhere shows in the result.
    size = 1024
    start = torch.eye(size, device="cuda")[torch.randperm(size)] * torch.randn(size).sign().cuda()
    x, y, z = start.bfloat16(), start.bfloat16(), torch.empty_like(start, dtype=torch.bfloat16)
    gemm = gemm_for(kernel, problem_of(x, y.T), **order)
    steps = [(1, 0), (0, 1)] * 30

    rotating = [x, y, z]
    for first, second in steps:
        gemm(rotating[first], rotating[second].T, out=rotating[2])
        rotating = [rotating[1], rotating[2], rotating[0]]
    expected = [start.double(), start.double()]
    for first, second in steps:
        expected = [expected[1], expected[first] @ expected[second].T]
    assert torch.equal(rotating[1].double(), expected[1])
    assert our_kernels_in(lambda: gemm(x, y.T, out=z)) == {kernel.name}


def check_graph_replays(kernel, **order):
    """Two graphs of one kernel, on two streams, give the same bits a thousand times."""
    runs = []
    for _ in range(2):
        a, b = inputs_for(kernel, 100, 520, 4000)
        out = torch.empty(100, 520, dtype=a.dtype, device="cuda")
        gemm, stream = gemm_for(kernel, problem_of(a, b), **order), torch.cuda.Stream()
        gemm(a, b, out=out)
        assert_matches(first := out.clone(), a.double() @ b.double())
        differs = torch.zeros((), dtype=torch.bool, device="cuda")
        with memory_caching(True), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            gemm(a, b, out=out.fill_(math.nan))
            differs |= (out != first).any()
        runs.append((graph, stream, differs, (a, b, out, first)))
        assert our_kernels_in(functools.partial(gemm, a, b, out=out)) == {kernel.name}
    for _ in range(1000):
        for graph, stream, *_ in runs:
            with torch.cuda.stream(stream):
                graph.replay()
    torch.cuda.synchronize()
    assert not any(differs for _, _, differs, _ in runs)


def check_the_carve_out(kernel, **order):
    """It is honoured even if it is set after the first call."""
    a, b = inputs_for(kernel, 1000, 4104, 520)
    out = torch.empty(1000, 4104, dtype=a.dtype, device="cuda")
    gemm = gemm_for(kernel, problem_of(a, b), **order)
    usable = torch.cuda.get_device_properties(0).multi_processor_count - 100
    assert blocks_of(lambda: gemm(a, b, out=out)) > usable
    with carve_out(100):
        gemm(a, b, out=out.fill_(math.nan))
        assert 0 < blocks_of(lambda: gemm(a, b, out=out)) <= usable
    assert_matches(out, a.double() @ b.double())


def check_the_current_stream(kernel):
    a, b = inputs_for(kernel, 300, 520, 200)
    out, late = torch.empty(300, 520, dtype=a.dtype, device="cuda"), torch.randn_like(a)
    gemm = gemm_for(kernel, problem_of(a, b))
    gemm(a, b, out=out)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)  # a launch on another stream would not wait for the copy
        gemm(a.copy_(late), b, out=out)
    torch.cuda.synchronize()
    assert_matches(out, late.double() @ b.double())
    assert our_kernels_in(lambda: gemm(a, b, out=out)) == {kernel.name}


def check_offsets_beyond_32_bits(kernel, batch):
    m, n, k = (8192, 131072, 64) if batch else (32768, 131072, 64)
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB of free GPU memory")
    a, b = inputs_for(kernel, m, n, k, batch)
    bias = torch.zeros(*batch, m, n, dtype=a.dtype, device="cuda")
    bias[..., -200:, :].normal_()
    out = torch.full_like(bias, math.nan)
    gemm = gemm_for(kernel, problem_of(a, b, bias))
    gemm(a, b, bias, out=out)
    for rows in (slice(0, 64), slice(-64, None)):
        expected = a[..., rows, :].double() @ b.double() + bias[..., rows, :].double()
        assert_matches(out[..., rows, :], expected)
    assert our_kernels_in(lambda: gemm(a, b, bias, out=out)) == {kernel.name}


def check_on_new_threads(kernel):
    a, b = inputs_for(kernel, 300, 520, 2000)
    out = torch.empty(300, 520, dtype=a.dtype, device="cuda")
    gemm = gemm_for(kernel, problem_of(a, b))
    for _ in ("binds and launches", "only launches"):
        out.fill_(math.nan)
        with ThreadPoolExecutor(1) as thread:
            thread.submit(gemm, a, b, out=out).result()
        assert_matches(out, a.double() @ b.double())
    assert our_kernels_in(lambda: gemm(a, b, out=out)) == {kernel.name}


def check_a_misaligned_arrival(kernel, caplog):
    buffer = torch.randn(256 * 64 + 8, dtype=torch.bfloat16, device="cuda")
    aligned, shifted = buffer[:-8].view(256, 64), buffer[1:-7].view(256, 64)
    out = torch.empty(256, 256, dtype=buffer.dtype, device="cuda")
    gemm = gemm_for(kernel, problem_of(aligned, aligned.T))
    for a in (aligned, shifted):
        gemm(a, aligned.T, out=out)
        assert_matches(out, a.double() @ aligned.T.double())
    assert our_kernels_in(lambda: gemm(aligned, aligned.T, out=out)) == {kernel.name}
    assert "runs on ATen" in caplog.text
