"""The kernels for fp8, int8, TF32 and a float32 output."""

from dataclasses import replace

import pytest
import torch

from tests.helpers import our_kernels_in
from tests.kernels.harness import build_all
from tests.ops import BLOCK_OPS, OPS, tf32
from torch_cutlass_tune.core.decision import Candidate
from torch_cutlass_tune.kernels.cute.persistent import fused_space, stream_k
from torch_cutlass_tune.kernels.cute.swapped import space as swapped_space
from torch_cutlass_tune.profiler.guards import GuardedOutputs
from torch_cutlass_tune.runtime.gemm import Gemm
from torch_cutlass_tune.runtime.table import Table

pytestmark = pytest.mark.gpu

SPACES = pytest.mark.parametrize(
    "space", [fused_space, swapped_space], ids=["persistent", "swapped"]
)


def run(op, tensors, kernel, split=1):
    problem = op.problem(tensors)
    candidate = Candidate("cute", kernel.name, 2, "along_m", split=split)
    gemm = Gemm(Table.static(problem, candidate).text)
    guarded = GuardedOutputs(problem, torch.device("cuda", 0), 1)
    ((out,),) = guarded.tensors
    guarded.poison()
    gemm(*tensors.values(), out=out)
    assert guarded.trespass() is None
    assert our_kernels_in(lambda: gemm(*tensors.values(), out=out)) == {kernel.name}
    return out


@SPACES
@pytest.mark.parametrize("index", range(len(OPS)), ids=list(OPS))
def test_tiles_of_each_op_on_a_ragged_shape(index, space, shared_cache):
    op = list(OPS.values())[index]
    tensors = op.tensors(2101, 1160, 1424)
    kernels = list(space.kernels(op.problem(tensors)))
    step = len(kernels) // 6
    build_all(kernels := kernels[index % step :: step], shared_cache)
    for turn, kernel in enumerate(kernels):
        split = 1 + turn % 4 if space is swapped_space else 1
        op.assert_right(run(op, tensors, kernel, split), tensors)


@SPACES
@pytest.mark.parametrize("name", BLOCK_OPS)
def test_block_scales_in_every_tile(name, space, shared_cache):
    op = BLOCK_OPS[name]
    cases = [op.tensors(*size) for size in ((2101, 1160, 1424), (3, 8, 144), (130, 136, 4096))]
    kernels = list(space.kernels(op.problem(cases[0])))
    build_all(kernels := kernels[:: 1 if op.blocks == (1, 128) else 4], shared_cache)
    for turn, kernel in enumerate(kernels):
        for tensors in cases:
            if turn % 2:  # as torchao has them
                tensors = tensors | {"scale_a": tensors["scale_a"].contiguous()}
            split = 1 + turn % 4 if space is swapped_space else 1
            op.assert_right(run(op, tensors, kernel, split), tensors)


def test_block_scales_with_stream_k():
    op = BLOCK_OPS["square weights"]
    tensors = op.tensors(300, 520, 8192)
    kernel = next(x for x in fused_space.kernels(op.problem(tensors)) if stream_k.suits(x.plain))
    op.assert_right(run(op, tensors, kernel.as_stream_k(), 7), tensors)


@SPACES
def test_block_scaled_sums_are_as_exact_as_the_library_s(space):
    op = replace(BLOCK_OPS["square weights"], out=torch.float32)
    tensors = op.tensors(256, 512, 16384, exact=False)
    actual, exact = run(op, tensors, next(space.kernels(op.problem(tensors)))), op.exact(tensors)
    assert error(actual, exact) <= 1.5 * error(op.on_library(tensors), exact)


@SPACES
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_an_fp8_output_is_rounded_to_nearest_and_saturates(dtype, space, shared_cache):
    op, largest = replace(OPS["fp8"], out=dtype, per_row=False), torch.finfo(dtype).max
    tensors = op.tensors(333, 1168, 256)
    tensors["scale_a"].fill_(1), tensors["scale_b"].fill_(16 if largest == 448 else 2048)
    expected = op.exact(tensors).clamp(-largest, largest).float().to(dtype).float()
    assert expected.max() == largest
    kernels = list(space.kernels(op.problem(tensors)))[::4]
    build_all(kernels, shared_cache)
    for kernel in kernels:
        assert torch.equal(run(op, tensors, kernel).float(), expected)


def error(actual, exact):
    return float((actual.double() - exact).norm() / exact.norm())


@SPACES
@pytest.mark.parametrize("name", ["fp8", "fp8_fast", "tf32"])
def test_a_long_sum_is_as_exact_as_the_library_s(name, space):
    op = replace(OPS[name.removesuffix("_fast")], out=torch.float32, fast="fast" in name)
    tensors = op.tensors(256, 512, 16384, exact=False)
    actual = run(op, tensors, next(space.kernels(op.problem(tensors))))
    with tf32():
        expected = op.on_library(tensors)
    exact = op.exact(tensors)
    assert error(actual, exact) <= 1.5 * error(expected, exact)
    assert op.fast or error(actual, exact) < 4e-4


@SPACES
def test_int8_sums_beyond_the_integers_of_float32_are_exact(space):
    op = OPS["int8"]
    tensors = {role: x.clamp_(min=101) for role, x in op.tensors(40, 136, 65536).items()}
    kernel = next(space.kernels(op.problem(tensors)))
    op.assert_right(run(op, tensors, kernel, 3 if space is swapped_space else 1), tensors)
