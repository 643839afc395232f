"""The kernels for Ampere, Ada and low alignments against float64, built for this GPU."""

import math
from dataclasses import replace

import pytest
import torch

from tests.helpers import H100, problem_of
from tests.kernels import harness
from tests.kernels.harness import BIASES, DTYPES, LAYOUTS, bias_of, build_all, check
from torch_cutlass_tune.core.decision import SWIZZLES
from torch_cutlass_tune.core.problem import Operand, Problem
from torch_cutlass_tune.kernels.collective import tensor_op_space

pytestmark = [pytest.mark.gpu, pytest.mark.nvcc]


def kernels_for(layout, alignment, dtype="bfloat16"):
    size = 4096 + alignment
    a, b = (Operand((0, size, 1) if letter == "t" else (0, 1, size)) for letter in layout)
    return list(tensor_op_space.kernels(Problem("mm", dtype, 1, size, size, size, a, b), H100))


def each(*kernels):
    return pytest.mark.parametrize("kernel", kernels, ids=lambda kernel: kernel.name)


# Every tile in a linear layer's layout, and each other layout at each alignment.
SPACE = [kernel for alignment in (8, 2, 1) for kernel in kernels_for("tn", alignment)]
SPACE += [
    kernels_for(layout, alignment, ("float16", "bfloat16")[(i + j) % 2])[(i + j) % 3]
    for i, layout in enumerate(LAYOUTS[1:])
    for j, alignment in enumerate((8, 4, 2, 1))
]
ALIGNED, NARROW = kernels_for("tn", 8)[0], kernels_for("tn", 4)[0]
NARROW = replace(NARROW, align_a=8, align_b=8, align_out=1)
BIASED = [
    replace(ALIGNED, bias="matrix"),
    replace(NARROW, bias="matrix"),
    replace(NARROW, bias="any"),
]
KERNELS = SPACE + BIASED


@pytest.fixture(scope="module", autouse=True)
def _built_in_parallel(shared_cache):
    build_all(KERNELS, shared_cache)


def inputs_for(kernel, m, n, k, batch=()):
    """Views within NaN-filled buffers, no better aligned than the kernel needs."""

    def matrix(rows, columns, row_major, alignment):
        lines, inner = (rows, columns) if row_major else (columns, rows)
        shape = (*batch, lines + 1, inner + 2 * alignment)
        buffer = torch.full(shape, math.nan, dtype=DTYPES[kernel.element], device="cuda")
        view = buffer[..., :lines, alignment:-alignment].normal_()
        return view if row_major else view.mT

    return (
        matrix(m, k, kernel.layout[0] == "t", kernel.align_a),
        matrix(k, n, kernel.layout[1] == "t", kernel.align_b),
    )


@each(*SPACE)
@pytest.mark.parametrize("shape", [(1200, 1400, 1024), (128, 256, 64), (8, 8, 8)])
def test_every_tile_layout_and_alignment_on_ragged_shapes(kernel, shape):
    ragged = [size + kernel.align_out for size in shape]
    check(kernel, *inputs_for(kernel, *ragged))
    check(kernel, *inputs_for(kernel, *ragged, batch=(3,)))


@pytest.mark.parametrize("grid", [(1, 1), (2, 2), (3, 3), (33, 5), (5, 33)])
def test_every_swizzle_writes_every_tile(grid):
    a, b = inputs_for(ALIGNED, grid[0] * ALIGNED.tile_m, grid[1] * ALIGNED.tile_n, 64)
    for swizzle in SWIZZLES:
        check(ALIGNED, a, b, swizzle=swizzle)


@pytest.mark.parametrize("name", BIASES)
@pytest.mark.parametrize("n", [520, 521])
@pytest.mark.parametrize(("alpha", "beta"), [(1.0, 1.0), (0.5, -3.0)])
def test_every_broadcast_of_the_bias(name, n, alpha, beta):
    bias = bias_of(name, 301, n)
    a, b = inputs_for(ALIGNED, 301, n, 200, batch=(3,) if bias.dim() == 3 else ())
    kernel = next(tensor_op_space.kernels(problem_of(a, b, bias), H100))
    assert kernel in BIASED
    check(kernel, a, b, bias, alpha, beta)


def test_beta_zero_ignores_a_bias_of_nan():
    a, b = inputs_for(ALIGNED, 300, 520, 200)
    check(ALIGNED, a, b, torch.full((520,), math.nan, dtype=a.dtype, device="cuda"), 0.5, 0.0)


def test_batch_strides_of_zero_and_interleaved_batches():
    harness.check_odd_batches(ALIGNED)


def test_a_chain_in_which_the_previous_kernel_writes_each_operand():
    harness.check_a_chain(ALIGNED)


@each(BIASED[0], BIASED[2])
@pytest.mark.parametrize("batch", [(), (4,)], ids=["matrix", "batch"])
@pytest.mark.whole_card
def test_offsets_beyond_32_bits(kernel, batch):
    harness.check_offsets_beyond_32_bits(kernel, batch)


def test_an_operand_that_arrives_misaligned_runs_on_aten(caplog):
    harness.check_a_misaligned_arrival(ALIGNED, caplog)
