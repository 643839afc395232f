"""The kernels themselves against float64, launched as generated code launches them."""

import itertools
import math
from dataclasses import replace

import pytest
import torch

from tests.helpers import assert_matches, our_kernels_in, problem_of
from torch_cutlass_tune import config, runtime
from torch_cutlass_tune.build.pool import build
from torch_cutlass_tune.config.snapshot import current_settings
from torch_cutlass_tune.decision import RASTERS, SWIZZLES, Candidate
from torch_cutlass_tune.kernels.cute import operands, space
from torch_cutlass_tune.kernels.cute.kernel import Kernel
from torch_cutlass_tune.problem import Operand, Problem

pytestmark = pytest.mark.gpu

DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16}
LAYOUTS = ("tn", "tt", "nn", "nt")
GUARD = 4096

PINGPONG = Kernel("bf16", "tn", 128, 128, 64, 2, 1, "pingpong", 6, "none")
COOPERATIVE = Kernel("bf16", "tn", 128, 256, 64, 1, 2, "cooperative", 4, "none")
BOTH = pytest.mark.parametrize("kernel", [PINGPONG, COOPERATIVE], ids=lambda k: k.schedule)


def kernels_for(layout, element, bias):
    a = Operand((0, 4096, 1) if layout[0] == "t" else (0, 1, 4096))
    b = Operand((0, 4096, 1) if layout[1] == "t" else (0, 1, 4096))
    dtype = str(DTYPES[element]).removeprefix("torch.")
    bias = Operand((0, 0, 1)) if bias else None
    return list(space.kernels(Problem("addmm", dtype, 1, 4096, 4096, 4096, a, b, bias)))


# Every tile and cluster in a linear layer's layout, each tile with its bias, and each tile in
# every other layout.
SPACE = kernels_for("tn", "bf16", bias=False) + kernels_for("tn", "bf16", bias=True)[::3]
SPACE += [
    kernel
    for i, layout in enumerate(LAYOUTS[1:])
    for kernel in kernels_for(layout, ("f16", "bf16")[i % 2], bias=i != 1)[i::3]
]
VARIANTS = [
    replace(kernel, layout=layout, element=element)
    for kernel, layout, element in itertools.product((PINGPONG, COOPERATIVE), LAYOUTS, DTYPES)
]
BIASED = [
    replace(kernel, bias=bias)
    for kernel in (PINGPONG, COOPERATIVE)
    for bias in ("row", "matrix", "strided")
]


@pytest.fixture(scope="module", autouse=True)
def _built_in_parallel(shared_cache):
    with config.patch(cutlass_tune_cache_dir=shared_cache):
        pending = [build(k.source(), current_settings()) for k in SPACE + VARIANTS + BIASED]
    for binary in pending:
        binary.result()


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


def gemm_for(kernel, problem, swizzle=2, raster="along_m"):
    assert operands.refusal(problem) is None
    assert operands.bias_kind(problem) == kernel.bias
    return runtime.Gemm(runtime.spec_of(problem, Candidate("cute", kernel.name, swizzle, raster)))


def check(kernel, a, b, bias=None, alpha=1.0, beta=1.0, **order):
    gemm = gemm_for(kernel, problem_of(a, b, bias, alpha, beta), **order)
    shape = (*a.shape[:-1], b.shape[-1])
    guarded = torch.full((math.prod(shape) + 2 * GUARD,), math.nan, dtype=a.dtype, device="cuda")
    out = guarded[GUARD:-GUARD].view(shape)
    inputs = (a, b) if bias is None else (bias, a, b)
    gemm(*inputs, out=out)

    expected = alpha * (a.double() @ b.double())
    if bias is not None and beta != 0:
        expected += beta * bias.double()
    assert_matches(out, expected)
    assert guarded[:GUARD].isnan().all()
    assert guarded[-GUARD:].isnan().all()
    assert our_kernels_in(lambda: gemm(*inputs, out=out)) == {kernel.name}


@pytest.mark.parametrize("kernel", SPACE, ids=lambda kernel: kernel.name)
def test_every_tile_on_a_ragged_shape_of_several_waves(kernel):
    m, n = 19 * kernel.tile_m - 29, 23 * kernel.tile_n - 8
    a, b = inputs_for(kernel, m, n, 2 * kernel.tile_k + 21)
    bias = torch.randn(n, dtype=a.dtype, device="cuda") if kernel.bias == "row" else None
    check(kernel, a, b, bias)


@pytest.mark.parametrize("kernel", VARIANTS, ids=lambda kernel: kernel.name)
@pytest.mark.parametrize("shape", [(333, 520, 1023), (129, 264, 65), (7, 8, 3), (2, 1000, 64)])
def test_every_layout_and_dtype(kernel, shape):
    check(kernel, *inputs_for(kernel, *shape))
    check(kernel, *inputs_for(kernel, *shape, batch=(3,)))


@BOTH
@pytest.mark.parametrize("shape", [(1, 8, 1), (1, 4096, 512), (300, 16, 1)])
def test_sizes_of_one(kernel, shape):
    check(kernel, *inputs_for(kernel, *shape))


@pytest.mark.parametrize("kernel", [k for k in SPACE if k.cluster_size == 1], ids=lambda k: k.name)
def test_fewer_rows_than_a_tile_after_nan_was_left_in_shared_memory(kernel):
    bias = torch.zeros(520, dtype=DTYPES[kernel.element], device="cuda")
    bias = bias if kernel.bias == "row" else None
    a, b = inputs_for(kernel, 140 * kernel.tile_m, 520, 1100)
    out = torch.empty(a.shape[0], 520, dtype=a.dtype, device="cuda")
    inputs = (a.fill_(math.nan), b) if bias is None else (bias, a.fill_(math.nan), b)
    for rows in (1, 13, kernel.tile_m - 1):
        gemm_for(kernel, problem_of(a, b, bias))(*inputs, out=out)
        check(kernel, *inputs_for(kernel, rows, 520, 300, batch=(2,)), bias)


@BOTH
@pytest.mark.parametrize("grid", [(1, 1), (2, 2), (3, 3), (33, 5)])
def test_every_tile_order_writes_every_tile(kernel, grid):
    a, b = inputs_for(kernel, grid[0] * kernel.tile_m, grid[1] * kernel.tile_n, 64)
    for swizzle, raster in itertools.product(SWIZZLES, RASTERS):
        check(kernel, a, b, swizzle=swizzle, raster=raster)


BIASES = {
    "(N,)": ("row", lambda new, m, n: new(n)),
    "(1,N)": ("row", lambda new, m, n: new(1, n)),
    "(B,1,N)": ("row", lambda new, m, n: new(3, 1, n)),
    "(M,N)": ("matrix", lambda new, m, n: new(m, n)),
    "(B,M,N)": ("matrix", lambda new, m, n: new(3, m, n)),
    "view": ("matrix", lambda new, m, n: new(2 * m, 2 * n)[:m, :n]),
    "(M,1)": ("strided", lambda new, m, n: new(m, 1)),
    "()": ("strided", lambda new, m, n: new(())),
    "transposed": ("strided", lambda new, m, n: new(n, m).T),
    "misaligned": ("strided", lambda new, m, n: new(n + 1)[1:]),
}


@BOTH
@pytest.mark.parametrize("name", BIASES)
@pytest.mark.parametrize(("alpha", "beta"), [(1.0, 1.0), (0.5, -3.0)])
def test_every_broadcast_of_the_bias(kernel, name, alpha, beta):
    def new(*shape):
        return 8 * torch.randn(*shape, dtype=torch.bfloat16, device="cuda")

    kind, make = BIASES[name]
    bias = make(new, 301, 520)
    a, b = inputs_for(kernel, 301, 520, 200, batch=(3,) if bias.dim() == 3 else ())
    check(replace(kernel, bias=kind), a, b, bias, alpha, beta)


@BOTH
def test_beta_zero_ignores_a_bias_of_nan(kernel):
    a, b = inputs_for(kernel, 300, 520, 200)
    check(kernel, a, b, torch.full((520,), math.nan, dtype=a.dtype, device="cuda"), 0.5, 0.0)


@BOTH
def test_batch_strides_of_zero_and_interleaved_batches(kernel):
    a, b = inputs_for(kernel, 200, 264, 72, batch=(5,))
    check(kernel, a[:1].expand_as(a), b)
    check(kernel, a, b[:1].expand_as(b))
    qkv = torch.randn(200, 3, 5, 64, dtype=a.dtype, device="cuda")
    check(kernel, qkv[:, 0].transpose(0, 1), qkv[:, 1].permute(1, 2, 0))


@BOTH
def test_a_chain_in_which_the_previous_kernel_writes_each_operand(kernel):
    # Signed permutations multiply exactly, so one early read anywhere shows in the result.
    size = 1024
    start = torch.eye(size, device="cuda")[torch.randperm(size)] * torch.randn(size).sign().cuda()
    x, y, z = start.bfloat16(), start.bfloat16(), torch.empty_like(start, dtype=torch.bfloat16)
    gemm = gemm_for(kernel, problem_of(x, y.T))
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


@pytest.mark.parametrize("batch", [(), (4,)], ids=["matrix", "batch"])
def test_offsets_beyond_32_bits(batch):
    m, n, k = (8192, 131072, 64) if batch else (32768, 131072, 64)
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB of free GPU memory")
    kernel = replace(PINGPONG, bias="matrix")
    a, b = inputs_for(kernel, m, n, k, batch)
    bias = torch.zeros(*batch, m, n, dtype=a.dtype, device="cuda")
    bias[..., -200:, :].normal_()
    out = torch.full_like(bias, math.nan)
    gemm = gemm_for(kernel, problem_of(a, b, bias))
    gemm(bias, a, b, out=out)
    for rows in (slice(0, 64), slice(-64, None)):
        expected = a[..., rows, :].double() @ b.double() + bias[..., rows, :].double()
        assert_matches(out[..., rows, :], expected)
    assert our_kernels_in(lambda: gemm(bias, a, b, out=out)) == {kernel.name}


def test_a_thread_that_has_never_used_cuda():
    from concurrent.futures import ThreadPoolExecutor

    a, b = inputs_for(PINGPONG, 300, 520, 200)
    out = torch.empty(300, 520, dtype=a.dtype, device="cuda")
    gemm = gemm_for(PINGPONG, problem_of(a, b))
    for _ in ("binds and launches", "only launches"):
        out.fill_(math.nan)
        with ThreadPoolExecutor(1) as thread:
            thread.submit(gemm, a, b, out=out).result()
        assert_matches(out, a.double() @ b.double())
    assert our_kernels_in(lambda: gemm(a, b, out=out)) == {PINGPONG.name}


def test_an_operand_that_arrives_misaligned_runs_on_aten(caplog):
    buffer = torch.randn(256 * 64 + 8, dtype=torch.bfloat16, device="cuda")
    aligned, shifted = buffer[:-8].view(256, 64), buffer[1:-7].view(256, 64)
    out = torch.empty(256, 256, dtype=buffer.dtype, device="cuda")
    gemm = gemm_for(PINGPONG, problem_of(aligned, aligned.T))
    for a in (aligned, shifted):
        gemm(a, aligned.T, out=out)
        assert_matches(out, a.double() @ aligned.T.double())
    assert our_kernels_in(lambda: gemm(aligned, aligned.T, out=out)) == {PINGPONG.name}
    assert "runs on ATen" in caplog.text
