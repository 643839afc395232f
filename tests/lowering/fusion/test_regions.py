"""What is found in a graph, checked by evaluating it. Nothing is lowered here."""

import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from torch._inductor import config as inductor

from tests.helpers import H100
from torch_cutlass_tune.build.pool import build
from torch_cutlass_tune.config.snapshot import current_settings
from torch_cutlass_tune.core.epilogue import ARITY, MAX_SIDES
from torch_cutlass_tune.core.settings import Search
from torch_cutlass_tune.kernels import source_of
from torch_cutlass_tune.lowering.fusion.extract import Surroundings
from torch_cutlass_tune.lowering.fusion.flow import base_of
from torch_cutlass_tune.search import generator

from .chains import BINARY, UNARY, Chain, assert_agrees, chains
from .traced import Traced


def new(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype)


def checked(function, *inputs):
    traced = Traced(function, *inputs)
    assert_agrees(traced.run(), function, inputs)
    return traced


def whole_chain(chain):
    traced = checked(chain, *chain.inputs("cpu"))
    (result,) = traced.module.graph.output_node().all_input_nodes
    assert traced.region.written == [base_of(result)]
    return traced.region.traced_problem()


@given(chains())
def test_random_chains_translate_whole_and_agree_with_eager(chain):
    whole_chain(chain)


def test_each_link_translates_and_between_them_they_use_every_op():
    links = [(op, None) for op in UNARY] + [(op, "row") for op in BINARY]
    problems = [whole_chain(Chain(torch.bfloat16, True, (link,))) for link in links]
    used = {step.op for problem in problems for step in problem.epilogue.parsed}
    assert ARITY.keys() - used == {"float16"}


@pytest.mark.nvrtc
@settings(max_examples=6)
@given(chains())
def test_random_chains_build(chain):
    problem = whole_chain(chain)
    candidate = generator.rank(problem, H100, Search())[0]
    binary = build(source_of(candidate, problem), current_settings()).result()
    assert candidate.kernel.encode() in binary.code
    assert not binary.serialised


X, W = new(2, 24, 32), new(48, 32) / 6


@pytest.mark.parametrize(
    ("side", "reader"),
    [
        (new(48), "Row"),
        (new(48, dtype=torch.float32), "Row"),
        (new(97)[1::2], "Row"),
        (new(), "Column"),
        (new(2, 24, 1), "Column"),
        (new(24, 1), "Column"),
        (new(2, 24, 48), "Staged"),
        (new(2, 24, 96, dtype=torch.float32)[..., :48], "Staged"),
        (new(2, 24, 56)[..., 1:49], "Strided"),
        (new(2, 24, 48) > 0, "Strided"),
        (new(24, 48), "Strided"),
        (new(2, 1, 48), "Strided"),
        (new(24, 2, 48).transpose(0, 1), "Strided"),
    ],
)
def test_side_inputs_are_read_in_place_through_the_views_of_a_linear(side, reader):
    assert checked(lambda x, w, s: F.linear(x, w) * s, X, W, side).readers == [reader]


def test_a_cube_is_added_to_a_matrix_through_a_view():
    def function(x, w, cube):
        return (x @ w).view(16, 16, 16) + cube

    assert checked(function, new(256, 8), new(8, 16), new(16, 16, 16)).readers == ["Staged"]


@pytest.mark.parametrize(
    "rest",
    [
        lambda y, s: torch.sin(y) + 1,
        lambda y, s: y**1.5,
        lambda y, s: y.int() + 1,
        lambda y, s: y.double(),
        lambda y, s: y.mT + 1,
        lambda y, s: y[None] + s[:2, None, None, None],  # the product itself is broadcast
        lambda y, s: y.view(2, 24, 6, 8) * s[:8],  # its columns are not evenly spaced
        lambda y, s: y - y.mean(),
        lambda y, s: y * torch.rand_like(y),
        lambda y, s: torch.atan2(y, s),
    ],
)
def test_what_it_cannot_do_ends_the_chain_there(rest):
    traced = Traced(lambda x, w, s: rest(F.linear(x, w).relu(), s), X, W, new(48))
    assert traced.epilogue.ops == ("relu",)


def test_alpha_beta_and_the_bias_of_a_batch_become_steps():
    def function(bias, a, b):
        return torch.baddbmm(bias, a, b, alpha=0.5, beta=2).tanh()

    traced = checked(function, new(3, 1, 16), new(3, 10, 8), new(3, 8, 16))
    assert (traced.readers, traced.region.traced_problem().batch) == (["Row"], 3)


def test_the_cast_of_a_bias_is_part_of_the_epilogue():
    traced = checked(lambda x, w, b: F.linear(x, w, b.to(x.dtype)).relu(), X, W, new(48).float())
    assert [side.dtype for side in traced.epilogue.sides] == ["float32"]


def test_a_bias_is_not_read_with_beta_0():
    bias = torch.full((48,), torch.nan, dtype=torch.bfloat16)
    traced = checked(lambda c, x, w: torch.addmm(c, x, w.T, beta=0).relu(), bias, X[0], W)
    assert traced.readers == []


def test_rows_that_pad_a_gemm_are_not_computed():
    traced = checked(
        lambda x, w, s: (F.pad(x, (0, 0, 0, 3)) @ w)[:-3] * s, new(21, 8), new(8, 16), new(21, 16)
    )
    assert traced.region.traced_problem().m == 21


def test_a_gemm_alone_or_before_a_cast_that_a_norm_takes_is_no_region():
    assert not Traced(lambda x, w, b: F.linear(x, w, b), X, W, new(48)).regions
    assert not Traced(lambda x, w: F.layer_norm(F.linear(x, w), (48,)), X, W).regions


def swiglu(x, gate, up):
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


def stacked_geglu(x, weight, bias):
    up, gate = F.linear(x, weight, bias).chunk(2, dim=-1)
    return up * F.gelu(gate)


def sliced_swiglu(x, weight):
    y = x @ weight * 2
    return F.silu(y[..., :24]) * y[..., 24:]


@pytest.mark.parametrize(
    ("function", "rest"),
    [
        (swiglu, (W, W.flip(0))),
        (stacked_geglu, (W, new(48))),
        (sliced_swiglu, (W.T.contiguous(),)),
        (lambda x, w: F.glu(F.linear(x, w)), (W,)),
        (lambda x, w: torch.mul(*F.linear(x, w).unflatten(-1, (2, -1)).unbind(-2)), (W,)),
    ],
)
def test_a_gated_pair_writes_neither_gate_nor_up_and_reads_its_weights_in_place(function, rest):
    traced = checked(function, X, *rest)
    assert (traced.epilogue.products, len(traced.epilogue.stores)) == (2, 1)
    assert {base_of(weight).op for weight in traced.region.chains[0].products.weights} == {
        "placeholder"
    }


@pytest.mark.parametrize(
    "gate",
    [
        lambda y: y[..., ::2] * y[..., 1::2],
        lambda y: y[0] * y[1],
        lambda y: y[..., 8:32] * y[..., 24:],
        lambda y: F.glu(y, dim=1),
    ],
)
def test_other_parts_of_a_product_are_not_taken_for_its_halves(gate):
    assert not Traced(lambda x, w: gate(F.linear(x, w)), X, W).regions


def test_gemms_that_each_pad_their_input_are_paired():
    def function(x, gate, up):
        first, second = ((F.pad(x, (0, 0, 0, 3)) @ w)[:-3] for w in (gate, up))
        return F.silu(first) * second

    assert checked(function, new(21, 8), *new(2, 8, 16)).epilogue.products == 2


def test_gemms_whose_inputs_were_cast_on_either_side_of_a_mutation_are_not_paired():
    def function(x, gate, up):
        before = x.bfloat16()
        x.copy_(-x)
        after = x.bfloat16()
        return F.silu(F.linear(before, gate)) * F.linear(after, up)

    assert Traced(function, X.float(), W, -W).epilogue.products == 1


def test_work_between_two_gemms_that_are_no_pair_goes_to_the_second():
    traced = checked(lambda x, y, w: F.silu(F.linear(x, w)) * F.linear(y, w), X, -X, W)
    assert {"exp", "mul"} <= set(traced.epilogue.ops)


def test_a_stacked_product_that_is_needed_is_written_whole():
    def function(x, weight):
        y = F.linear(x, weight)
        return y, y[..., :24] * y[..., 24:]

    assert [len(output.steps) for output in checked(function, X, W).epilogue.outputs] == [2, 1]


def test_two_results_that_are_set_side_by_side_are_written_so():
    def function(x, w, saved):
        y = F.linear(x, w)
        return torch.cat([y * saved[..., 48:], y * saved[..., :48]], dim=-1)

    traced = checked(function, X, W, new(2, 24, 96))
    assert [len(output.steps) for output in traced.epilogue.outputs] == [2]


def test_gemms_that_only_share_their_input_are_not_paired():
    traced = checked(lambda x, q, k: (F.linear(x, q) / 8, F.linear(x, k).relu()), X, W, -W)
    assert [part.products for part in traced.region.traced_problem().parts] == [1, 1]


def test_a_value_with_other_users_is_written_too_or_computed_again_from_what_is():
    def function(x, w, later):
        y = F.linear(x, w)
        wide = y.float().exp()
        return (wide / (1 + wide)).to(y.dtype) @ later, wide.sum()

    assert [out.dtype for out in checked(function, X, W, W).epilogue.outputs] == ["bfloat16"] * 2


def test_a_residual_is_read_and_not_summed_anew_and_all_layers_have_one_problem():
    def layers(x, w):
        for _ in range(18):
            x = x + F.linear(x.sin(), w)
        return x

    traced = Traced(layers, torch.cat([X] * 20), W[:32])
    problems = {
        r.traced_problem(Surroundings(r, traced.flow).sequel.outline())
        for r in traced.regions[1:-1]
    }
    assert (len(traced.regions), len(problems)) == (5, 1)
    assert len(problems.pop().epilogue.sides) == 4


def test_a_chain_with_too_many_side_inputs_is_fused_in_part():
    def function(x, w, *sides):
        return functools.reduce(torch.maximum, sides, F.linear(x, w))

    traced = checked(function, X, W, *new(9, 48))
    assert len(traced.epilogue.sides) == MAX_SIDES


def test_a_very_long_chain_is_fused_in_part():
    def function(x, w):
        y = F.linear(x, w)
        for _ in range(400):
            y = -y
        return y

    assert 30 < len(checked(function, X, W).epilogue.steps) < 400


def test_nothing_moves_across_a_mutation():
    def function(x, w, side):
        y = F.linear(x, w).relu()
        side.copy_(side * 2)
        return y + side

    assert Traced(function, X, W, new(48)).epilogue.ops == ("relu",)


@pytest.mark.parametrize(
    ("rest", "followed_by"),
    [
        (lambda y: y, ""),
        (lambda y: y.mT @ y, ""),
        (lambda y: F.layer_norm(y, (48,)), "var_mean"),
        (lambda y: torch.sin(y), "pointwise"),
        (lambda y: y[torch.arange(1)], "pointwise"),  # a copy stands in for the gather
    ],
)
def test_work_that_would_share_the_pointwise_kernel_is_part_of_the_contest(rest, followed_by):
    assert Traced(lambda x, w: rest(F.linear(x, w).relu()), X, W).followed_by == followed_by


def test_emulate_precision_casts_rounds_every_step():
    def function(x, w):
        return (F.linear(x, w) * 0.3 + 0.7) * 1.1

    assert not torch.equal(Traced(function, X, W).run(), function(X, W))
    with inductor.patch(emulate_precision_casts=True):
        assert sum(step.op == "bfloat16" for step in Traced(function, X, W).epilogue.parsed) == 4
