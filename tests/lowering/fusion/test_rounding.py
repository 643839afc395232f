"""Fusion costs no accuracy against plain torch.compile."""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config as inductor

import torch_cutlass_tune as tune
from tests.helpers import our_kernels_in

from .cases import FORCED, MODE, fused
from .hard_data import HardCase, assert_as_exact_as_plain
from .traced import Traced


def exact(function, inputs):
    return function(*(x.double() for x in inputs))


@pytest.mark.parametrize("part", range(4))
def test_no_region_rounds_what_inductor_would_carry_on(part):
    regions = 0
    for case in map(HardCase.random, range(26 * part, 26 * part + 26)):
        inputs = case.inputs("cpu")
        traced = Traced(case, *inputs)
        regions += len(traced.regions)
        plain = traced.run_as_inductor(fused=False)
        assert_as_exact_as_plain(traced.run_as_inductor(fused=True), plain, exact(case, inputs))
    assert regions >= 4


def check_against_plain(machine, function, inputs):
    torch.compiler.reset()
    tune.decisions(reset=True)
    plain = torch.compile(function, options={"cutlass_tune_enabled": False})(*inputs)
    with inductor.patch(FORCED):
        compiled = torch.compile(function, mode=MODE)
        assert_as_exact_as_plain(compiled(*inputs), plain, exact(function, inputs))
    ours = {d.candidate.kernel for d in tune.decisions() if d.candidate}
    assert ours
    assert machine.launched(compiled, *inputs) == ours


@pytest.mark.parametrize("machine", [pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("seed", range(39))
def test_random_work_on_hard_data_is_as_exact_as_plain_compile(machine, seed):
    case = HardCase.random(seed)
    check_against_plain(machine, case, case.inputs(machine.device))


def test_attention_with_a_rising_bias(machine):
    def attention(q, k, bias):
        return (q @ k.mT * 0.125 + bias).softmax(-1)

    q, k = machine.new(2, 128 if machine.device == "cuda" else 2, 512, 64)
    bias = (torch.arange(512, device=machine.device) / 2).bfloat16()
    check_against_plain(machine, attention, (q, k, bias))


def scores_handed_on(x, w, v, u, bias):
    scores = x @ w * 0.125 + bias
    return ((scores.softmax(-1) @ u) @ v * 0.125 + scores).softmax(-1)


def sum_with_an_unrelated_product(x, w, v, u, bias):
    total = x @ w + bias
    return F.layer_norm(total, (64,)) @ v, F.layer_norm(total + u @ v, (64,))


def maximum_as_a_side_input(x, w, v, u, bias):
    return x @ w + (u + bias).amax(-1, keepdim=True) - bias[-1]


def sum_as_a_side_input(x, w, v, u, bias):
    return x @ w + (u * u).sum(-1, keepdim=True) - 64


@pytest.mark.parametrize(
    "function",
    [scores_handed_on, sum_with_an_unrelated_product, maximum_as_a_side_input, sum_as_a_side_input],
)
def test_what_only_looks_like_a_stored_value_is_not_rounded(machine, function):
    x, w, v, u = machine.new(4, 64, 64)
    bias = (torch.arange(64, device=machine.device) / 2 + 200).bfloat16()
    check_against_plain(machine, function, (x, w / 8, v / 8, u, bias))


@pytest.mark.parametrize("goes_on", [False, True], ids=["alone", "as a residual stream"])
def test_a_float16_sum_that_only_float32_can_hold_before_a_norm(machine, goes_on):
    def function(x, h, w, b):
        total = x + F.linear(h, w, b)
        normed = F.layer_norm(total, (64,))
        return F.layer_norm(total + F.linear(normed, w), (64,)) if goes_on else normed

    x, h, w = machine.new(3, 64, 64, dtype=torch.float16)
    b = machine.new(64, dtype=torch.float16)
    x[:, 7], b[7] = 60000, 8000
    check_against_plain(machine, function, (x, h, w / 8, b))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tail", "y"),
    [
        (lambda y: (y * 0.02) * (y * 0.02), 2e19),
        (lambda y: (y / 50) ** 2, 2e19),
        (lambda y: y * 0.001 * y * 0.001 * y, 1e14),
        (lambda y: (y * 4000) * (y * 4000), 1e-22),
    ],
)
def test_constants_stay_on_their_side_of_a_product(enabled, tail, y):
    x, w = torch.eye(64, device="cuda").bfloat16(), torch.full((64, 64), y).cuda().bfloat16()
    with inductor.patch(FORCED):
        compiled = torch.compile(lambda x, w: tail(x @ w), mode=MODE)
        torch.testing.assert_close(compiled(x, w).double(), tail(w.double()), rtol=0.01, atol=0)
    assert our_kernels_in(lambda: compiled(x, w)) == {fused()[0].candidate.kernel}


X, W = torch.randn(24, 32).bfloat16(), torch.randn(32, 32).bfloat16()


def ops_of(function, dtype=torch.bfloat16):
    regions = Traced(function, X.to(dtype), W.to(dtype)).regions
    return [region.traced_problem().epilogue.ops for region in regions]


def test_the_fusion_ends_at_the_last_value_that_16_bits_can_hold():
    assert ops_of(lambda x, w: ((x @ w).relu() * 0.25 + x).softmax(-1)) == [("relu", "mul")]
    assert ops_of(lambda x, w: ((x @ w).relu() * 4).softmax(-1), torch.float16) == [("relu",)]
    assert ops_of(lambda x, w: (x @ w + x).softmax(-1)) == []


@pytest.mark.parametrize(
    "rest",
    [
        lambda h, w: (h.T @ h, h.sum(0)),  # the gradients of a weight and of its bias
        lambda h, w: torch.cat([h, w]).T.contiguous(),
        lambda h, w: h.to(torch.float8_e4m3fn),
        lambda h, w: (h @ w).sin() * h,
    ],
)
def test_a_value_that_inductor_would_round_too_is_fused(rest):
    assert ops_of(lambda x, w: rest((x @ w).tanh(), w), torch.float16)[0][0] == "tanh"


def test_a_bound_that_the_dtype_cannot_hold_ends_the_chain():
    def function(bound):
        return lambda x, w: torch.where((y := (x @ w).relu()) > bound, y, 0)

    assert ops_of(function(0.5)) == [("relu", "gt", "where")]
    assert ops_of(function(0.1)) == [("relu",)]
