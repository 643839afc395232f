"""The kernels that widen a quantised weight, against float64."""

import math

import pytest
import torch

from tests.helpers import assert_matches, our_kernels_in
from torch_cutlass_tune.kernels.cute.swapped import space
from torch_cutlass_tune.runtime import evaluate

from .harness import GUARD, build_all, gemm_for
from .quantised import USUAL, WEIGHTS, packed

pytestmark = pytest.mark.gpu

# With a last block of K that is not full, and more blocks than the ring has stages.
SIZES = [(1, 16, 128, 1), (37, 208, 384, 2), (300, 528, 2688, 1), (16, 1040, 4096, 3)]


def kernels_of(weight):
    return list(space.kernels(weight.problem(16, 256, 256)))


def check(weight, kernel, m, n, k, split):
    problem, (inputs, matrix) = weight.problem(m, n, k), weight.inputs(m, n, k, "cuda")
    a = inputs[0].div_(64)  # or float16 would overflow
    guarded = torch.full((m * n + 2 * GUARD,), math.nan, dtype=a.dtype, device="cuda")
    out, gemm = guarded[GUARD:-GUARD].view(m, n), gemm_for(kernel, problem, split=split)
    gemm(*inputs, out=out)
    evaluate.run(problem, inputs, [rounded_alike := torch.empty_like(out)])
    assert_matches(out, rounded_alike.double(), roundings=2)
    expected = a.double() @ matrix.T
    assert (out - expected).norm() <= 1.1 * torch.finfo(a.dtype).eps * expected.norm()
    assert guarded[:GUARD].isnan().all()
    assert guarded[-GUARD:].isnan().all()
    assert our_kernels_in(lambda: gemm(*inputs, out=out)) == {kernel.name}


@pytest.mark.parametrize("name", WEIGHTS)
def test_each_kind_of_weight_in_each_width_of_tile(name, cache_dir):
    kernels = kernels_of(WEIGHTS[name])
    if name not in USUAL:
        kernels = {kernel.tile_n: kernel for kernel in kernels}.values()
    build_all(kernels, cache_dir)
    for kernel in kernels:
        for size in SIZES:
            check(WEIGHTS[name], kernel, *size)


@pytest.mark.parametrize("name", [name for name in WEIGHTS if "int4" not in name])
def test_an_8_bit_weight_may_end_within_a_group(name):
    check(WEIGHTS[name], kernels_of(WEIGHTS[name])[0], 9, 80, 272, 1)


@pytest.mark.parametrize("packing", [1, 2, 4])
def test_the_tests_pack_int4_as_torch_does(packing):
    codes = torch.randint(16, (24, 256), dtype=torch.uint8, device="cuda")
    theirs = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 2 * packing)
    assert torch.equal(packed(codes, packing), theirs)


def test_an_fp8_nan_reaches_its_column_alone():
    weight = USUAL["fp8"]
    (a, b), _ = weight.inputs(4, 64, 128, "cuda")
    b.view(torch.uint8)[77, 5] = 0xFF
    out, kernel = torch.empty(4, 64, dtype=a.dtype, device="cuda"), kernels_of(weight)[0]
    gemm = gemm_for(kernel, weight.problem(4, 64, 128))
    gemm(a, b, out=out)
    assert out.isnan().sum(0).tolist() == [4 * (column == 5) for column in range(64)]
    assert our_kernels_in(lambda: gemm(a, b, out=out)) == {kernel.name}
