"""The stream-K kernels against float64, launched as generated code launches them."""

import functools
import math
from dataclasses import replace

import pytest
import torch

from tests.helpers import assert_matches, carve_out, our_kernels_in, problem_of
from tests.kernels import harness
from tests.kernels.harness import LAYOUTS, bias_of, check, gemm_for, inputs_for
from tests.kernels.test_cute_gpu import BIAS_KINDS, kernels_for
from tests.kernels.test_fused_gpu import PROGRAMS, Fused
from torch_cutlass_tune.core.calls import Call
from torch_cutlass_tune.core.decision import Candidate
from torch_cutlass_tune.kernels.cute.persistent import stream_k
from torch_cutlass_tune.kernels.cute.persistent.kernel import PersistentKernel
from torch_cutlass_tune.profiler.check import mismatch
from torch_cutlass_tune.runtime.gemm import Gemm
from torch_cutlass_tune.runtime.table import Bucket, Table

pytestmark = pytest.mark.gpu

KERNEL = PersistentKernel("bf16", "tn", 128, 128, 64, 2, 1, "streamk", 6, "none")
SPACE = [
    kernel.as_stream_k()
    for i, layout in enumerate(LAYOUTS)
    for kernel in kernels_for(layout, ("bf16", "f16")[i % 2], bias=False)[:: 2 if i else 1]
    if stream_k.suits(kernel)
]


@pytest.mark.parametrize("kernel", SPACE, ids=lambda kernel: kernel.name)
def test_every_tile_with_shares_longer_and_shorter_than_a_tile(kernel):
    a, b = inputs_for(kernel, 5 * kernel.tile_m - 29, 7 * kernel.tile_n - 8, 13 * 64 + 21)
    for split in (2, 3, 7, 10, 21, 45):
        check(kernel, a, b, split=split)


@pytest.mark.parametrize("shape", [(1, 8, 1), (1, 4096, 512), (300, 16, 1), (130, 8, 20000)])
def test_sizes_of_one_and_fewer_blocks_than_shares(shape):
    check(KERNEL, *inputs_for(KERNEL, *shape), split=255)
    check(KERNEL, *inputs_for(KERNEL, *shape, batch=(3,)), split=5)


@pytest.mark.parametrize("name", ["(N,)", "(B,M,N)", "(M,1)"])
def test_a_bias_is_added_once(name):
    bias = bias_of(name, 301, 520)
    a, b = inputs_for(KERNEL, 301, 520, 900, batch=(3,) if bias.dim() == 3 else ())
    check(replace(KERNEL, bias=BIAS_KINDS[name]), a, b, bias, 0.5, -3.0, split=13)


@pytest.mark.parametrize("name", PROGRAMS)
def test_each_kind_of_epilogue(name):
    fused = Fused(*PROGRAMS[name]())
    kernels = [kernel for kernel in fused.kernels if stream_k.suits(kernel.plain)]
    kernel = kernels[len(name) % len(kernels)].as_stream_k()
    for split in (3, 11):
        assert mismatch(fused.problem, fused.inputs, fused.run(kernel, split=split)) is None


def test_equal_rows_give_equal_bits_at_any_height_and_on_any_number_of_sms():
    a, b = inputs_for(KERNEL, 1000, 776, 8192)
    a.copy_(torch.randn_like(a[0]))

    def product(rows):
        out = torch.full((rows, 776), math.nan, dtype=a.dtype, device="cuda")
        gemm = gemm_for(KERNEL, problem_of(a[:rows], b), split=31)
        assert our_kernels_in(lambda: gemm(a[:rows], b, out=out)) == {KERNEL.name}
        gemm(a[:rows], b, out=out)
        return out

    (first,) = product(1)
    assert (product(1000) == first).all()
    with carve_out(torch.cuda.get_device_properties(0).multi_processor_count - 2):
        assert (product(1000) == first).all()


@pytest.mark.parametrize("byte", [0, 1, 0xFF, None])
def test_the_workspace_may_hold_anything(byte, monkeypatch):
    empty, sizes = torch.empty, []

    def dirty(*args, **kwargs):
        tensor = empty(*args, **kwargs)
        if tensor.dtype != torch.uint8:
            return tensor
        sizes.append(len(tensor))
        if byte is None:
            return tensor.copy_(torch.arange(len(tensor), device="cuda") * 167 % 251)
        return tensor.fill_(byte)

    monkeypatch.setattr(torch, "empty", dirty)
    check(KERNEL, *inputs_for(KERNEL, 300, 520, 2000), split=17)
    assert sizes


def test_one_kernel_serves_a_k_that_changes():
    a, b = inputs_for(KERNEL, 300, 520, 4000)
    bucket = Bucket(problem_of(a, b), Candidate("cute", KERNEL.name, 2, "along_m", split=33))
    gemm = Gemm(Table((bucket,), "k", Call("mm", "bfloat16")).text)
    out = torch.empty(300, 520, dtype=a.dtype, device="cuda")
    for k in (4000, 7, 130, 1001):
        operands = a[:, :k], b[:k]
        call = functools.partial(gemm, *operands, out=out, sizes=problem_of(*operands).sizes)
        out.fill_(math.nan)
        call()
        assert_matches(out, a[:, :k].double() @ b[:k].double())
        assert our_kernels_in(call) == {KERNEL.name}


def test_batch_strides_of_zero_and_interleaved_batches():
    harness.check_odd_batches(KERNEL, split=4)


def test_a_chain_in_which_the_previous_kernel_writes_each_operand():
    harness.check_a_chain(KERNEL, split=15)


def test_graph_replays_on_two_streams():
    harness.check_graph_replays(KERNEL, split=66)  # each grid alone would fill the card


def test_the_carve_out():
    harness.check_the_carve_out(KERNEL, split=16)
