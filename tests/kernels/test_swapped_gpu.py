"""The swapped kernels against float64, launched as generated code launches them."""

import math
from dataclasses import replace

import pytest
import torch

from tests.helpers import our_kernels_in, problem_of
from tests.kernels import harness
from tests.kernels.harness import BIASES, LAYOUTS, bias_of, check, gemm_for, inputs_for
from torch_cutlass_tune.core.problem import Operand, Problem
from torch_cutlass_tune.kernels.cute.swapped import space as swapped_space
from torch_cutlass_tune.kernels.cute.swapped.kernel import SwappedKernel

pytestmark = pytest.mark.gpu

SMALL = SwappedKernel("bf16", "tn", 16, 64, 128, 1, 1, "swapped", 5, "_bias_none")
LARGE = SwappedKernel("bf16", "tn", 192, 192, 64, 1, 1, "swapped", 4, "_bias_none")
BOTH = pytest.mark.parametrize("kernel", [SMALL, LARGE], ids=["small", "large"])


def kernels_for(layout, dtype):
    a, b = (Operand((0, 4096, 1) if side == "t" else (0, 1, 4096)) for side in layout)
    return list(swapped_space.kernels(Problem("mm", dtype, 1, 4096, 4096, 4096, a, b)))


SPACE = kernels_for("tn", "bfloat16") + [
    kernel
    for i, layout in enumerate(LAYOUTS[1:])
    for kernel in kernels_for(layout, ("float16", "bfloat16")[i % 2])[i % 2 :: 2]
]


@pytest.mark.parametrize("kernel", SPACE, ids=lambda kernel: kernel.name)
def test_every_tile_and_split_on_ragged_shapes(kernel):
    deep = (2 * kernel.stages + 9) * kernel.tile_k + 21
    for split in range(1, swapped_space.MAX_SPLIT + 1):
        m = (kernel.tile_m - 3, 3 * kernel.tile_m + 5)[split % 2]
        check(kernel, *inputs_for(kernel, m, 5 * kernel.tile_n - 8, deep), split=split)


@BOTH
@pytest.mark.parametrize("shape", [(1, 8, 1), (1, 4096, 512), (300, 16, 1), (7, 40008, 200)])
def test_sizes_of_one_and_less_k_than_blocks_to_share_it(kernel, shape):
    check(kernel, *inputs_for(kernel, *shape), split=8)
    check(kernel, *inputs_for(kernel, *shape, batch=(3,)), split=2)


@BOTH
def test_fewer_rows_than_a_tile_after_nan_was_left_in_shared_memory(kernel):
    a, b = inputs_for(kernel, 140 * kernel.tile_m, 520, 1100)
    out = torch.empty(a.shape[0], 520, dtype=a.dtype, device="cuda")
    for rows in (1, 13):
        gemm_for(kernel, problem_of(a, b))(a.fill_(math.nan), b, out=out)
        check(kernel, *inputs_for(kernel, rows, 520, 300, batch=(2,)), split=2)


@BOTH
@pytest.mark.parametrize("name", BIASES)
def test_every_broadcast_of_the_bias(kernel, name):
    bias = bias_of(name, 301, 520)
    a, b = inputs_for(kernel, 301, 520, 400, batch=(3,) if bias.dim() == 3 else ())
    check(kernel.with_epilogue_of(problem_of(a, b, bias)), a, b, bias, 0.5, -3.0, split=3)


@BOTH
@pytest.mark.parametrize("split", [3, 6, 8])
def test_equal_rows_give_equal_rows_however_k_is_split(kernel, split):
    a, b = inputs_for(kernel, 64, 1024, 8192)
    out = torch.empty(64, 1024, dtype=a.dtype, device="cuda")
    gemm = gemm_for(kernel, problem_of(a, b), split=split)
    for _ in range(200):
        gemm(a.copy_(torch.randn_like(a[0])), b, out=out)
        assert (out == out[0]).all()
    assert our_kernels_in(lambda: gemm(a, b, out=out)) == {kernel.name}


def test_beta_zero_ignores_a_bias_of_nan():
    a, b = inputs_for(SMALL, 30, 520, 200)
    check(SMALL, a, b, torch.full((520,), math.nan, dtype=a.dtype, device="cuda"), 0.5, 0.0)


@BOTH
def test_batch_strides_of_zero_and_interleaved_batches(kernel):
    harness.check_odd_batches(kernel, split=2)


@BOTH
@pytest.mark.parametrize("split", [1, 4])
def test_a_chain_in_which_the_previous_kernel_writes_each_operand(kernel, split):
    harness.check_a_chain(kernel, split=split)


@BOTH
def test_graph_replays_on_two_streams(kernel):
    harness.check_graph_replays(kernel, split=5)


@BOTH
@pytest.mark.parametrize("split", [1, 3])
def test_the_carve_out(kernel, split):
    harness.check_the_carve_out(kernel, split=split)


def test_the_current_stream():
    harness.check_the_current_stream(SMALL)


@pytest.mark.whole_card
def test_offsets_beyond_32_bits():
    harness.check_offsets_beyond_32_bits(replace(LARGE, suffix="_bias_strided"), (4,))


def test_a_thread_that_has_never_used_cuda():
    harness.check_on_new_threads(SMALL)


def test_an_operand_that_arrives_misaligned_runs_on_aten(caplog):
    harness.check_a_misaligned_arrival(SMALL, caplog)
