"""Mixtures of experts, through torch.compile."""

import copy
import itertools
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config as inductor
from torch._inductor.utils import run_and_get_code

import torch_cutlass_tune as tune
from tests.ops import E4M3
from torch_cutlass_tune.lowering.fusion import alternatives

from .checks import assert_as_exact, assert_ours_run, error

EXPERTS, TOKENS, CHOSEN, WIDTH, INNER = 6, 37, 2, 128, 64
OPTIONS = {"max_autotune_gemm": True}


def ends_of(sizes, device):
    return torch.tensor([*itertools.accumulate(sizes)], dtype=torch.int32, device=device)


def by_groups(x, weights, sizes):
    parts = x.double().split([*sizes, len(x) - sum(sizes)])
    return torch.cat([part @ own for part, own in zip(parts, weights.double(), strict=False)])


def experts_of(family, implementation, device):
    """The module of transformers, and a copy in float64 that loops over the experts."""
    from transformers import AutoConfig, models

    kind = {"qwen3_moe": "Qwen3Moe", "gpt_oss": "GptOss", "mixtral": "Mixtral"}[family]
    sizes = {"hidden_size": WIDTH, "intermediate_size": INNER, "moe_intermediate_size": INNER}
    config = AutoConfig.for_model(family, num_local_experts=EXPERTS, **sizes)
    config._experts_implementation = implementation
    source = getattr(getattr(models, family), f"modeling_{family}")
    module = getattr(source, f"{kind}Experts")(config).to(device, torch.bfloat16)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    exact = copy.deepcopy(module).double()
    exact.config._experts_implementation = "eager"
    return module, exact


def routed(machine, tokens=TOKENS):
    """Tokens, their experts and the weights of those. One expert gets nothing."""
    weights, chosen = machine.new(tokens, EXPERTS - 1).float().softmax(-1).topk(CHOSEN)
    return machine.new(tokens, WIDTH), chosen, weights.bfloat16()


def widened(inputs):
    return [x.double() if x.is_floating_point() else x for x in inputs]


def fused():
    return [decision.fused for decision in tune.decisions() if decision.candidate]


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("is_transposed", [False, True])
def test_the_op_alone_follows_the_offsets_of_each_call(machine, no_grad, is_transposed):
    x, weights = machine.new(200, WIDTH), machine.new(3, WIDTH, WIDTH)
    weights = weights.mT if is_transposed else weights
    compiled = torch.compile(lambda *inputs: torch._grouped_mm(*inputs), options=OPTIONS)
    for sizes in ((1, 130, 69), (0, 200, 0), (5, 0, 60)):
        inputs, rows = (x, weights, ends_of(sizes, machine.device)), sum(sizes)
        eager = torch._grouped_mm(*inputs)[:rows]
        assert_as_exact(compiled(*inputs)[:rows], eager, by_groups(x, weights, sizes))
    assert_ours_run(machine, compiled, *inputs, kinds=["_grouped_"])
    assert [str(x.problem) for x in tune.decisions()] == [
        "grouped_mm 200x128x128 bfloat16 over 3 experts"
    ]


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_the_experts_of_transformers_are_two_kernels_and_a_sum(machine, no_grad, family):
    module, exact = experts_of(family, "grouped_mm", machine.device)

    def block(x, chosen, weights):
        return module(x, chosen, (weights.float() / weights.sum(-1, keepdim=True)).to(x.dtype))

    x, chosen, weights = inputs = routed(machine)
    expected = exact(x.double(), chosen, F.normalize(weights.double(), 1, -1))
    with inductor.patch(cutlass_tune_fuse_epilogues="always"):
        compiled = torch.compile(block, options=OPTIONS)
        actual, (code,) = run_and_get_code(compiled, *inputs)
    assert_as_exact(actual, block(*inputs), expected)
    assert torch.equal(actual, compiled(*inputs))
    assert_ours_run(machine, compiled, *inputs, kinds=["_grouped_gated_", "_grouped_fused_"])
    up, down = fused()
    assert (up[0], down[-1]) == ("gather", "scatter")
    assert "mul" in down or "where" not in down  # later releases weigh the rows after their return
    assert code.count(f"(({TOKENS * CHOSEN}, {WIDTH}), ({WIDTH}, 1), torch.bfloat16)") == 1


def test_rows_of_experts_on_other_ranks_add_nothing(machine, no_grad):
    module, _ = experts_of("qwen3_moe", "grouped_mm", machine.device)
    module._is_expert_parallel = True  # which later releases ask for
    x, chosen, weights = routed(machine)
    is_elsewhere = torch.rand_like(weights) < 0.6
    inputs = x, chosen.masked_fill(is_elsewhere, EXPERTS), weights
    compiled = torch.compile(module, options=OPTIONS)
    expected = module(x, chosen, weights.masked_fill(is_elsewhere, 0))
    torch.testing.assert_close(compiled(*inputs), expected, atol=0.02, rtol=0.02)
    assert_ours_run(machine, compiled, *inputs, kinds=["_grouped_gated_"])


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_decoding_reads_the_picked_weights_in_place(machine, no_grad, family):
    module, exact = experts_of(family, "batched_mm", machine.device)
    compiled, inputs = torch.compile(module, options=OPTIONS), routed(machine, 4)
    actual, (code,) = run_and_get_code(compiled, *inputs)
    assert_as_exact(actual, module(*inputs), exact(*widened(inputs)))
    assert_ours_run(machine, compiled, *inputs, kinds=["_picked_gated_", "_picked_fused_"])
    assert f"(({4 * CHOSEN}, {WIDTH}, " not in code
    assert f"(({4 * CHOSEN}, {INNER}, {WIDTH}" not in code


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_all_gradients(machine, family):
    module, exact = experts_of(family, "grouped_mm", machine.device)
    inputs, direction = routed(machine), machine.new(TOKENS, WIDTH)

    def gradients(forward, owner, x, chosen, weights):
        x, weights = x.clone().requires_grad_(), weights.clone().requires_grad_()
        out = forward(x, chosen, weights)
        found = torch.autograd.grad(out, [x, weights, *owner.parameters()], direction.to(out))
        return out.detach(), *found

    compiled, looping = torch.compile(module, options=OPTIONS), copy.deepcopy(exact).bfloat16()
    runs = gradients(compiled, module, *inputs), gradients(looping, looping, *inputs)
    for actual, eager, wide in zip(*runs, gradients(exact, exact, *widened(inputs)), strict=True):
        if actual.dim() == 2 and len(actual) == EXPERTS:  # Inductor adds up a bias's in 16 bits
            assert error(actual, wide) < 0.03
        else:
            assert_as_exact(actual, eager, wide)
    assert_ours_run(machine, gradients, compiled, module, *inputs, kinds=["_nt_", "_tt_", "_tn_"])
    assert [x.problem.routing for x in tune.decisions() if x.candidate].count("depth") == 2
    assert all(decision.candidate for decision in tune.decisions())


@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm"])
def test_any_number_of_tokens(machine, no_grad, implementation):
    module, exact = experts_of("gpt_oss", implementation, machine.device)
    compiled = torch.compile(module, options=OPTIONS)
    with inductor.patch(cutlass_tune_dynamic_buckets=[16, 256]):
        for turn, tokens in enumerate((12, 3, 111)):
            for tensor in (inputs := routed(machine, tokens)):
                torch._dynamo.mark_dynamic(tensor, 0)
            with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
                assert_as_exact(compiled(*inputs), module(*inputs), exact(*widened(inputs)))
                assert_ours_run(machine, compiled, *inputs, kinds=["_gated_", "_fused_"])


def test_the_weights_gradient_at_any_number_of_rows(machine, no_grad):
    compiled = torch.compile(lambda dy, x, ends: torch._grouped_mm(dy.T, x, ends), options=OPTIONS)
    with inductor.patch(cutlass_tune_dynamic_buckets=[256]):
        for sizes in ((8, 0, 32), (104, 8, 72)):
            dy, x = machine.new(sum(sizes), INNER), machine.new(sum(sizes), WIDTH)
            for tensor in (dy, x):
                torch._dynamo.mark_dynamic(tensor, 0)
            inputs, parts = (dy, x, ends_of(sizes, x.device)), (dy.split(sizes), x.split(sizes))
            exact = torch.stack([a.double().T @ b.double() for a, b in zip(*parts, strict=True)])
            assert_as_exact(compiled(*inputs), exact.bfloat16(), exact)
            assert_ours_run(machine, compiled, *inputs, kinds=["_nt_"])


def test_two_weights_of_one_gathered_input_are_a_pair(machine, no_grad):
    x, (gate, up) = machine.new(20, WIDTH), machine.new(2, 3, INNER, WIDTH).mT / 8
    rows, sizes = torch.randint(-20, 20, (70,), device=x.device), (30, 0, 40)

    def function(x, rows, ends):
        x = x[rows]
        return F.silu(torch._grouped_mm(x, gate, ends)) * torch._grouped_mm(x, up, ends)

    compiled, inputs = torch.compile(function, options=OPTIONS), (x, rows, ends_of(sizes, x.device))
    exact = F.silu(by_groups(x[rows], gate, sizes)) * by_groups(x[rows], up, sizes)
    assert_as_exact(compiled(*inputs), function(*inputs), exact)
    assert_ours_run(machine, compiled, *inputs, kinds=["_grouped_gated_"])


@pytest.mark.parametrize("fast", [False, True])
def test_fp8_experts_with_a_gate(machine, no_grad, fast):
    sizes, new = (16, 48, 32), machine.new
    x, weights = new(96, WIDTH).to(E4M3), new(3, 2 * INNER, WIDTH).to(E4M3).mT
    of_x, of_weights = new(96).float().abs(), new(3, 2 * INNER).float() / 8

    def in_float64(x, weights, of_x, of_weights, ends, *_):
        scaled = x.double() * of_x[:, None], weights.double() * of_weights[:, None]
        return by_groups(*scaled, sizes)

    def function(*inputs):
        product = torch._scaled_grouped_mm(*inputs, out_dtype=torch.bfloat16, use_fast_accum=fast)
        gate, up = product.chunk(2, -1)
        return F.silu(gate) * up

    inputs = x, weights, of_x, of_weights, ends_of(sizes, x.device)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_scaled_grouped_mm", lambda *x: in_float64(*x).bfloat16(), "CPU")
        compiled, (gate, up) = (
            torch.compile(function, options=OPTIONS),
            in_float64(*inputs).chunk(2, -1),
        )
        assert_as_exact(compiled(*inputs), function(*inputs), F.silu(gate) * up)
        assert_ours_run(
            machine, compiled, *inputs, kinds=["e4m3fast_" if fast else "e4m3_", "_gated_"]
        )


def assigned(order, values):
    out = torch.zeros_like(values)
    out[order] = values
    return out


# Each is given the product and an argsort, and says whether the kernel may scatter.
RETURNS = {
    "argsort": (lambda y, order: y[order.argsort()], True),
    "assigned": (lambda y, order: assigned(order, y), True),
    "descending": (lambda y, order: y[order.argsort(descending=True)], False),
    "no permutation": (lambda y, order: y[assigned(order // 2, order * 0 + 3)], False),
    "of fewer rows": (
        lambda y, order: y[(back := order[8:].argsort().argsort())] + y[8:][back],
        False,
    ),
}


@pytest.mark.parametrize("name", RETURNS)
def test_only_the_inverse_of_a_sort_is_a_scatter(stand_in, no_grad, name):
    (back, scatters), keys = RETURNS[name], torch.randperm(40)
    x, weights = torch.randn(40, WIDTH).bfloat16(), torch.randn(2, WIDTH, INNER).bfloat16()

    def function(keys):
        return back(torch._grouped_mm(x, weights, ends_of((8, 32), "cpu")), keys.argsort())

    with inductor.patch(cutlass_tune_fuse_epilogues="always"):
        actual = torch.compile(function, options=OPTIONS)(keys)
    torch.testing.assert_close(actual, function(keys), atol=0.2, rtol=0.02)
    assert fused() == [("scatter",) * scatters]


def test_the_sum_over_eight_chosen_experts_is_pointwise_work(stand_in, no_grad):
    x, weights = torch.randn(40, WIDTH).bfloat16(), torch.randn(2, WIDTH, INNER).bfloat16()

    def function(ends):
        return torch._grouped_mm(x, weights, ends).view(5, 8, INNER).sum(1)

    ends = ends_of((8, 32), "cpu")
    actual, (code,) = run_and_get_code(torch.compile(function, options=OPTIONS), ends)
    torch.testing.assert_close(actual, function(ends), atol=0.5, rtol=0.02)
    assert "tmp_acc" not in code


def test_a_gemm_whose_work_goes_to_a_later_kernel_is_still_tuned(stand_in, no_grad):
    (x, y), weights = torch.randn(2, 40, WIDTH).bfloat16(), torch.randn(2, WIDTH, INNER).bfloat16()

    def function(ends):
        return torch._grouped_mm(x, weights, ends).relu() + F.silu(y @ weights[0])

    compiled, ends = torch.compile(function, options=OPTIONS), ends_of((8, 32), "cpu")
    torch.testing.assert_close(compiled(ends), function(ends), atol=0.2, rtol=0.02)
    assert len(stand_in.launches_of(lambda: compiled(ends))) == 2


def test_where_a_pick_loses_the_copy_s_gemm_is_fused_as_any_other(stand_in, no_grad):
    stand_in.time_of = lambda candidate: 20.0 if "_picked_" in candidate.kernel else 5.0
    x, weights = torch.randn(2, 4, 64, 64).bfloat16()
    compiled = torch.compile(lambda picks: (x @ weights[picks]).relu(), options=OPTIONS)
    picks = torch.tensor([0, 2, 1, 1])
    torch.testing.assert_close(compiled(picks), (x @ weights[picks]).relu())
    assert fused() == [("relu",)]


def test_a_mask_that_reads_the_indices_of_a_gather_that_is_not_fused(stand_in):
    x, weights = torch.randn(9, WIDTH).bfloat16(), torch.randn(2, WIDTH, INNER).bfloat16()
    scale, ends = torch.randn(INNER, requires_grad=True), ends_of((8, 8), "cpu")

    def function(rows):
        return torch._grouped_mm(x[rows].masked_fill(rows[:, None] < 0, 0), weights, ends) * scale

    rows = torch.randint(-1, 9, (16,))
    with inductor.patch(cutlass_tune_level=0):
        torch.testing.assert_close(torch.compile(function, options=OPTIONS)(rows), function(rows))


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_kernels_that_beat_atens_bare_products_need_no_rival_compiled(
    stand_in, family, trains, monkeypatch
):
    module, exact = experts_of(family, "grouped_mm", "cpu")
    stand_in.bound_us = 8.0
    monkeypatch.setattr(alternatives.Alternative, "generate", Mock(side_effect=AssertionError))
    weights, chosen = torch.rand(TOKENS, EXPERTS).bfloat16().topk(CHOSEN)
    inputs = torch.randn(TOKENS, WIDTH).bfloat16(), chosen, weights
    with torch.set_grad_enabled(trains):
        actual = torch.compile(module.requires_grad_(), options=OPTIONS)(*inputs)
        assert_as_exact(actual.detach(), module(*inputs).detach(), exact(*widened(inputs)).detach())
    if trains:
        actual.sum().backward()
    routings = {x.problem.routing for x in tune.decisions()}
    assert routings == ({"rows", "depth"} if trains else {"rows"})
    for decision in tune.decisions():
        assert decision.candidate
        assert [x.name for x in decision.alternatives if x.backend == "aten"] == ["aten alone"]


@pytest.mark.parametrize("moving_us", [3.0, 7.0, 20.0])
def test_rows_are_moved_by_the_kernel_only_if_that_wins(stand_in, no_grad, moving_us):
    module, exact = experts_of("qwen3_moe", "grouped_mm", "cpu")
    searched, load = {}, stand_in.load

    def noting(candidate, problem):
        searched[problem] = searched.get(problem, set()) | {candidate.kernel}
        return load(candidate, problem)

    def time_of(candidate):
        moving = (x for x in searched if {"gather", "scatter"} & {*x.indices})
        return moving_us if any(candidate.kernel in searched[x] for x in moving) else 5.0

    stand_in.load, stand_in.time_of = noting, time_of
    weights, chosen = torch.rand(TOKENS, EXPERTS).bfloat16().topk(CHOSEN)
    inputs = torch.randn(TOKENS, WIDTH).bfloat16(), chosen, weights
    compiled = torch.compile(module, options=OPTIONS)
    assert_as_exact(compiled(*inputs), module(*inputs), exact(*widened(inputs)))
    launched = stand_in.launches_of(lambda: compiled(*inputs))
    assert list(map(time_of, launched)) == [min(moving_us, 5.0)] * 2
    assert len(searched) == 4


def test_a_form_that_is_not_covered_has_a_reason(stand_in, no_grad):
    a, b = torch.randn(2, 2, 32, 32).bfloat16()
    compiled = torch.compile(lambda a, b: torch._grouped_mm(a, b), options=OPTIONS)
    torch.testing.assert_close(compiled(a, b), a @ b)
    assert "not for an A of three dimensions" in tune.decisions()[0].reason


def test_an_index_out_of_range_is_still_an_error(stand_in, no_grad):
    x, weights = torch.randn(4, 1, WIDTH).bfloat16(), torch.randn(3, WIDTH, INNER).bfloat16()
    compiled = torch.compile(lambda picks: x @ weights[picks], options=OPTIONS)
    picks = torch.tensor([2, -1, 0, -3])
    torch.testing.assert_close(compiled(picks), x @ weights[picks])
    assert fused() == [("pick",)]
    with pytest.raises(RuntimeError, match="out of bounds"):
        compiled(torch.tensor([0, 1, 2, 3]))
