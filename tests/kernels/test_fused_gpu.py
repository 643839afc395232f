"""Fused kernels, launched as generated code launches them."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import our_kernels_in
from tests.lowering.fusion.chains import BINARY, UNARY, assert_as_exact_as_eager
from tests.lowering.fusion.traced import Traced
from torch_cutlass_tune.core.decision import Candidate
from torch_cutlass_tune.kernels.cute.persistent import fused_space
from torch_cutlass_tune.kernels.cute.swapped import space as swapped_space
from torch_cutlass_tune.profiler import check
from torch_cutlass_tune.profiler.guards import GuardedOutputs
from torch_cutlass_tune.runtime.gemm import Gemm
from torch_cutlass_tune.runtime.table import Table

from .harness import build_all

pytestmark = pytest.mark.gpu

CUDA = torch.device("cuda", 0)
B, S, N, K = 3, 701, 1160, 200  # ragged, and with several tiles for each block


def new(*shape, dtype=torch.bfloat16):
    """Multiples of 1/16, whose products are summed without error."""
    return (torch.randn(shape, device=CUDA) * 4).round().div(16).to(dtype)


def gelu_gradient(dy, w, saved):
    return torch.ops.aten.gelu_backward(dy @ w, saved)


def gated_gradient(dy, w, gate, up):
    dh = dy @ w
    return torch.cat([torch.ops.aten.silu_backward(dh * up, gate), dh * F.silu(gate)], dim=-1)


def stacked_with_its_product(x, w, b):
    y = F.linear(x, w, b)
    return y, F.gelu(y[..., :N], approximate="tanh") * y[..., N:]


def every_reader(x, w, row, column, per_sample, mask, wide):
    y = F.linear(x, w) * row + column
    return y.to(x.dtype), torch.where(mask, y * per_sample, wide)


def batched_pair(a, gate, up, row, matrix):
    return (torch.bmm(a, gate) + row).relu() * torch.bmm(a, up.expand_as(gate)) + matrix


def fp8_swiglu(x, gate, up, x_scale, gate_scale, up_scale):
    gate = torch._scaled_mm(x, gate.T, x_scale, gate_scale, out_dtype=torch.bfloat16)
    return F.silu(gate) * torch._scaled_mm(x, up.T, x_scale, up_scale, out_dtype=torch.bfloat16)


def dequantised(x, w, x_scale, w_scale):
    product = torch._int_mm(x, w.T)
    return product, (product * x_scale * w_scale).bfloat16()


PROGRAMS = {
    "bias_gelu": lambda: (
        lambda x, w, b: F.gelu(F.linear(x, w, b)),
        new(B, S, K),
        new(N, K),
        new(N),
    ),
    "residual": lambda: (
        lambda x, w, b, r: F.linear(x, w, b) + r,
        *(new(*shape, dtype=torch.float16) for shape in ((B, S, K), (N, K), (N,), (B, S, N))),
    ),
    "swiglu": lambda: (
        lambda x, gate, up: F.silu(F.linear(x, gate)) * F.linear(x, up),
        *(new(B, S, K), new(N, K), new(N, K + 8)[:, :K]),
    ),
    "decode_swiglu": lambda: (
        lambda x, w: F.silu((y := F.linear(x, w))[:, :N]) * y[:, N:],
        *(new(5, K), new(2 * N, K)),
    ),
    "stacked": lambda: (stacked_with_its_product, new(B, S, K), new(K, 2 * N).T, new(2 * N)),
    "gelu_gradient": lambda: (gelu_gradient, new(B * S, K), new(K, N), new(B * S, N)),
    "gated_gradient": lambda: (
        gated_gradient,
        *(new(B * S, K), new(K, N), *new(B * S, 2 * N).chunk(2, dim=1)),
    ),
    "weight_gradient": lambda: (lambda dy, x: (dy.T @ x).float(), new(K, 2104), new(K, N)),
    "every_reader": lambda: (
        every_reader,
        *(new(B, S, K), new(N, K), new(2 * N, dtype=torch.float32)[1::2], new(S, 1), new(B, 1, N)),
        *(new(B, S, N) > 0, new(B, S, N, dtype=torch.float32)),
    ),
    "fp8_swiglu": lambda: (
        fp8_swiglu,
        *(new(rows, 400).sign().to(torch.float8_e4m3fn) for rows in (S, N + 8, N + 8)),
        *(new(*shape, dtype=torch.float32) for shape in ((S, 1), (1, N + 8), (1, N + 8))),
    ),
    "int8_with_its_product": lambda: (
        dequantised,
        *(new(rows, 400).mul(64).to(torch.int8) for rows in (S, N)),
        *(new(S, 1, dtype=torch.float32), new(N)),
    ),
    "batched": lambda: (
        batched_pair,
        *(new(B, S, K), new(B, N, K).mT, new(N, K).T, new(B, 1, N), new(S, N)),
    ),
}


class Fused:
    def __init__(self, function, *inputs):
        traced = Traced(function, *inputs)
        self.problem = traced.region.traced_problem()
        stock = torch.fx.Interpreter(traced.module, garbage_collect_values=False)
        stock.run(*inputs)
        self.inputs = [stock.env[node] for node in traced.region.inputs]
        self.kernels = list(fused_space.kernels(self.problem))

    def gemm(self, kernel=None, raster="along_m", split=1):
        candidate = Candidate("cute", (kernel or self.kernels[0]).name, 2, raster, split=split)
        return Gemm(Table.static(self.problem, candidate).text)

    def run(self, kernel=None, raster="along_m", split=1):
        gemm, guarded = self.gemm(kernel, raster, split), GuardedOutputs(self.problem, CUDA, 1)
        ((*others, last),) = guarded.tensors
        guarded.poison()
        gemm(*self.inputs, *others, out=last)
        assert guarded.trespass() is None
        launched = our_kernels_in(lambda: gemm(*self.inputs, *others, out=last))
        assert launched == {(kernel or self.kernels[0]).name}
        return [*others, last]


@pytest.mark.parametrize("index", range(len(PROGRAMS)), ids=list(PROGRAMS))
def test_tiles_and_clusters_of_each_kind_of_epilogue(index, shared_cache):
    fused = Fused(*list(PROGRAMS.values())[index]())
    kernels = fused.kernels[index % 5 :: 5]  # a different fifth for each program
    promotes = fused.problem.dtype == "float8_e4m3fn"  # which only cooperative kernels do
    assert {kernel.plain.pingpong for kernel in kernels} == ({False} if promotes else {True, False})
    build_all(kernels, shared_cache)
    for turn, kernel in enumerate(kernels):
        outputs = fused.run(kernel, ("along_m", "along_n")[turn % 2])
        assert check.mismatch(fused.problem, fused.inputs, outputs) is None, kernel.name


@pytest.mark.parametrize("index", range(len(PROGRAMS)), ids=list(PROGRAMS))
def test_swapped_tiles_and_splits_of_each_kind_of_epilogue(index, shared_cache):
    fused = Fused(*list(PROGRAMS.values())[index]())
    kernels = list(swapped_space.kernels(fused.problem))[index % 3 :: 3]
    build_all(kernels, shared_cache)
    for kernel in kernels:
        for split in (1, 3):
            outputs = fused.run(kernel, split=split)
            assert check.mismatch(fused.problem, fused.inputs, outputs) is None, kernel.name


def passed_through(function, dtype):
    """Every value of the dtype, through a product with 1 and ``function``."""
    values = torch.arange(2**16, dtype=torch.int32, device=CUDA).short().view(dtype)
    x = F.pad(values[:, None], (0, 7))
    w = F.pad(torch.ones(8, 1, dtype=dtype, device=CUDA), (0, 7))
    (actual,) = Fused(lambda x, w: function(F.linear(x, w)), x, w).run()
    return values, actual[:, 0]


@pytest.mark.parametrize("name", [*UNARY, *BINARY])
def test_each_function_on_every_value_with_nan_and_infinity_as_in_eager(name):
    function = UNARY.get(name) or (lambda y: BINARY[name](y, y.clamp(min=0.5) - 1))
    dtype = torch.float16 if len(name) % 2 else torch.bfloat16
    values, actual = passed_through(function, dtype)
    eager, exact = function(values), function(values.double())

    special = ~values.isfinite()
    torch.testing.assert_close(actual[special], eager[special], equal_nan=True, atol=0, rtol=2**-7)
    for low, high in ((2**-14, 2**-8), (2**-8, 0.25), (0.25, 2), (2, 4), (4, 100)):
        for sign in (1, -1):
            span = (values * sign >= low) & (values * sign < high)
            assert_as_exact_as_eager(actual[span], eager[span], exact[span])


def test_the_exact_gelu_is_exact_to_float32():
    values, actual = passed_through(lambda y: F.gelu(y.float()), torch.float16)
    span = values.abs() < 8
    exact = F.gelu(values[span].double())
    assert ((actual[span] - exact).abs() <= 3e-7 * values[span].abs().double()).all()


@pytest.mark.parametrize("function", [torch.exp, torch.tanh, torch.sigmoid])
def test_the_fast_functions_are_far_more_exact_than_a_16_bit_rounding(function):
    values, actual = passed_through(lambda y: function(y.float()), torch.float16)
    span = values.abs() < 8
    torch.testing.assert_close(
        actual[span].double(), function(values[span].double()), rtol=4e-6, atol=0
    )


def test_a_float16_product_overflows_as_in_eager():
    x = torch.full((8, 8), 200.0, dtype=torch.float16, device=CUDA)
    (actual,) = Fused(lambda x, w: F.linear(x, w) / 1000, x, x).run()
    assert (actual == math.inf).all()


def test_a_chain_in_which_each_side_input_is_written_by_the_kernel_before():
    size = 1024
    shuffle = torch.eye(size, device=CUDA)[torch.randperm(size)].bfloat16()
    start = torch.randint(-8, 8, (size, size), device=CUDA).bfloat16()

    def function(x, w, matrix, row):
        return (F.linear(x, w) + matrix - row).clamp(-8, 8)

    fused = Fused(function, start, shuffle, start.clone(), start[0].clone())
    gemm = fused.gemm(kernel := fused.kernels[len(fused.kernels) // 2])
    old, fresh, expected = start.clone(), torch.empty_like(start), start
    for _ in range(60):
        gemm(start, shuffle.T, old, old[-1], out=fresh)
        old, fresh = fresh, old
    for _ in range(60):
        expected = function(start, shuffle, expected, expected[-1])
    assert torch.equal(old, expected)
    assert our_kernels_in(lambda: gemm(start, shuffle.T, old, old[-1], out=fresh)) == {kernel.name}


@pytest.mark.whole_card
def test_side_inputs_and_outputs_beyond_32_bits():
    if torch.cuda.mem_get_info()[0] < 50 * 2**30:
        pytest.skip("needs 50 GiB of free GPU memory")
    x, w = new(16400, 64), new(131072, 64)
    side = torch.zeros(16400, 131072, dtype=x.dtype, device=CUDA)
    side[-64:] = new(64, 131072)
    mask = side > 0

    def function(x, w, side, mask):
        return torch.where(mask, F.linear(x, w), side)

    (actual,) = Fused(function, x, w, side, mask).run()
    assert torch.equal(actual[-64:], function(x[-64:], w, side[-64:], mask[-64:]))


def test_a_side_matrix_that_arrives_misaligned_runs_on_aten(caplog):
    fused = Fused(*PROGRAMS["residual"]())
    (expected,) = fused.run()
    *rest, side = fused.inputs
    shifted = side.new_empty(side.numel() + 1)[1:].view_as(side).copy_(side)
    fused.gemm()(*rest, shifted, out=(out := torch.empty_like(expected)))
    assert torch.equal(out, expected)
    assert "runs on ATen" in caplog.text
