"""The kernels themselves against float64, launched as generated code launches them."""

import itertools
import math
import os
from dataclasses import replace

import pytest
import torch

from tests.helpers import problem_of
from tests.kernels import harness
from tests.kernels.harness import (
    BIASES,
    DTYPES,
    LAYOUTS,
    bias_of,
    build_all,
    check,
    gemm_for,
    inputs_for,
)
from torch_cutlass_tune.core.decision import RASTERS, SWIZZLES
from torch_cutlass_tune.core.problem import Operand, Problem
from torch_cutlass_tune.kernels.cute.persistent import space
from torch_cutlass_tune.kernels.cute.persistent.kernel import PersistentKernel

pytestmark = pytest.mark.gpu


PINGPONG = PersistentKernel("bf16", "tn", 128, 128, 64, 2, 1, "pingpong", 6, "none")
COOPERATIVE = PersistentKernel("bf16", "tn", 128, 256, 64, 1, 2, "cooperative", 4, "none")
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
KERNELS = SPACE + VARIANTS + BIASED


@pytest.fixture(scope="module", autouse=True)
def _built_in_parallel(shared_cache):
    if "PYTEST_XDIST_WORKER" not in os.environ:  # there, each worker builds what it needs
        build_all(KERNELS, shared_cache)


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
    inputs = (a.fill_(math.nan), b) if bias is None else (a.fill_(math.nan), b, bias)
    for rows in (1, 13, kernel.tile_m - 1):
        gemm_for(kernel, problem_of(a, b, bias))(*inputs, out=out)
        check(kernel, *inputs_for(kernel, rows, 520, 300, batch=(2,)), bias)


@BOTH
@pytest.mark.parametrize("grid", [(1, 1), (2, 2), (3, 3), (33, 5)])
def test_every_tile_order_writes_every_tile(kernel, grid):
    a, b = inputs_for(kernel, grid[0] * kernel.tile_m, grid[1] * kernel.tile_n, 64)
    for swizzle, raster in itertools.product(SWIZZLES, RASTERS):
        check(kernel, a, b, swizzle=swizzle, raster=raster)


BIAS_KINDS = {
    **dict.fromkeys(BIASES, "strided"),
    **dict.fromkeys(["(N,)", "(1,N)", "(B,1,N)"], "row"),
    **dict.fromkeys(["(M,N)", "(B,M,N)", "view"], "matrix"),
}


@BOTH
@pytest.mark.parametrize("name", BIASES)
@pytest.mark.parametrize(("alpha", "beta"), [(1.0, 1.0), (0.5, -3.0)])
def test_every_broadcast_of_the_bias(kernel, name, alpha, beta):
    bias = bias_of(name, 301, 520)
    a, b = inputs_for(kernel, 301, 520, 200, batch=(3,) if bias.dim() == 3 else ())
    kernel = replace(kernel, bias=BIAS_KINDS[name])
    assert space.bias_kind(problem_of(a, b, bias)) == kernel.bias
    check(kernel, a, b, bias, alpha, beta)


@BOTH
def test_beta_zero_ignores_a_bias_of_nan(kernel):
    a, b = inputs_for(kernel, 300, 520, 200)
    check(kernel, a, b, torch.full((520,), math.nan, dtype=a.dtype, device="cuda"), 0.5, 0.0)


@BOTH
def test_batch_strides_of_zero_and_interleaved_batches(kernel):
    harness.check_odd_batches(kernel)


@BOTH
def test_a_chain_in_which_the_previous_kernel_writes_each_operand(kernel):
    harness.check_a_chain(kernel)


@pytest.mark.parametrize("batch", [(), (4,)], ids=["matrix", "batch"])
@pytest.mark.whole_card
def test_offsets_beyond_32_bits(batch):
    harness.check_offsets_beyond_32_bits(replace(PINGPONG, bias="matrix"), batch)


def test_graph_replays_on_two_streams():
    harness.check_graph_replays(PINGPONG)


def test_the_carve_out():
    harness.check_the_carve_out(PINGPONG)


def test_the_current_stream():
    harness.check_the_current_stream(PINGPONG)


def test_a_thread_that_has_never_used_cuda():
    harness.check_on_new_threads(PINGPONG)


def test_an_operand_that_arrives_misaligned_runs_on_aten(caplog):
    harness.check_a_misaligned_arrival(PINGPONG, caplog)
