"""Sums, maxima and log-sum-exps of a product's rows, in its epilogue."""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import inductor_prims
from torch._inductor.utils import run_and_get_code

import torch_cutlass_tune as tune
from torch_cutlass_tune.core.epilogue import ROW_OPS

from .checks import assert_ours_run
from .hard_data import assert_as_exact_as_plain, wide
from .test_combined import FORCED
from .traced import Traced

M, N, K = 24, 96, 64
FP8 = torch.float8_e4m3fn


def tensors(device="cpu", n=N, offset=0):
    generator = torch.Generator().manual_seed(0)
    x, w, bias = (torch.randn(s, generator=generator) for s in ((2, M // 2, K), (n, K), (n,)))
    x[..., 3] *= 10
    return [own.to(device, torch.bfloat16) for own in (x, w / 8, bias + offset)]


def loss(y):
    labels = torch.arange(y[..., 0].numel(), device=y.device) * 3 % y.shape[-1]
    return F.cross_entropy(wide(y).flatten(0, 1), labels, reduction="none")


def quantised(y, *dims):
    scale = wide(y).abs().amax(dims, keepdim=True).clamp_min(1e-6) / 448
    return (y / scale).clamp(-448, 448).to(FP8), scale


def gated(y):
    value, gate = y.chunk(2, -1)
    return F.silu(gate) * value


SOFTMAX = {"row_max", "row_sum_exp"}
# Each with the statistics that are fused, and how many matrices its kernel writes.
CASES = {
    "a maximum alone": (lambda y: y.amax(-1), {"row_max"}, 0),
    "a mean alone": (lambda y: y.tanh().mean(-1, keepdim=True), {"row_sum"}, 0),
    "a length": (lambda y: (y, wide(y).square().sum(-1).sqrt()), {"row_sum"}, 1),
    "a log-sum-exp": (lambda y: wide(y).logsumexp(-1), SOFTMAX, 0),
    "a loss": (loss, SOFTMAX, 1),
    "a loss of capped logits": (lambda y: loss(30 * (y / 30).tanh()), SOFTMAX, 1),
    "fp8 by rows": (lambda y: quantised(F.gelu(y), -1), {"row_max"}, 1),
    "fp8 as a whole": (lambda y: quantised(gated(y), 0, 1, 2), {"row_max"}, 1),
    "a short softmax": (lambda y: y.softmax(-1), set(), 0),
    "a layer norm": (lambda y: F.layer_norm(y, y.shape[-1:]), set(), 0),
    "columns": (lambda y: y.amax(1), set(), 0),
    "half rows": (lambda y: y.view(2 * M, -1).amax(-1), set(), 0),
    "a count": (lambda y: (y > 0).sum(-1), set(), 0),
    "a sought difference": (
        lambda y: ((t := wide(y).tanh()) - t.amax(-1, True) == 0).sum(),
        set(),
        0,
    ),
    "a sought maximum of all": (lambda y: ((t := wide(y).tanh()) == t.max()).sum(), set(), 0),
    "a maximum that a gradient may seek": (
        lambda y: (m := (t := wide(y).tanh()).amax(-1, True), (t - m).exp().sum(-1)),
        set(),
        0,
    ),
    "a sought maximum": (lambda y: ((t := wide(y).tanh()) == t.amax(-1, True)).sum(), set(), 0),
}


def function_of(name):
    return lambda x, w, bias: CASES[name][0](F.linear(x, w, bias))


def exact(function, inputs):
    return function(*(x.double() for x in inputs))


def statistics_in(problems):
    return {op for problem in problems for op in problem.fused_ops if op in ROW_OPS}


@pytest.mark.parametrize("name", CASES)
def test_what_is_fused(name):
    found = Traced(function_of(name), *tensors())
    problems = [region.traced_problem() for region in found.regions]
    matrices = sum(len(x.epilogue.stores) for x in problems if x.has_statistics)
    assert (statistics_in(problems), matrices) == CASES[name][1:]


@pytest.mark.parametrize("offset", [0, 40])
@pytest.mark.parametrize("name", [name for name in CASES if CASES[name][1] and "fp8" not in name])
def test_they_are_as_exact_as_in_plain_compile(name, offset):
    found = Traced(function_of(name), *tensors(offset=offset))
    forms = (found.run_as_inductor(fused=x) for x in (True, False))
    assert_as_exact_as_plain(*forms, exact(function_of(name), found.inputs))


@pytest.mark.parametrize("name", ["fp8 by rows", "fp8 as a whole"])
def test_a_quantisation_gets_its_maximum(machine, name):
    inputs, compiled = tensors(machine.device), torch.compile(function_of(name), options=FORCED)
    plain = torch.compile(function_of(name), options={"cutlass_tune_enabled": False})
    values = (x.double() * scale for x, scale in (compiled(*inputs), plain(*inputs)))
    activation = F.gelu if "rows" in name else gated
    assert_as_exact_as_plain(*values, activation(exact(F.linear, inputs)))
    assert_ours_run(machine, compiled, *inputs, kinds=["_cute_"])
    assert statistics_in(x.problem for x in tune.decisions()) == {"row_max"}


def test_a_long_softmax_reads_its_logits_once():
    found = Traced(lambda *given: F.linear(*given).softmax(-1), *tensors(n=8200))
    assert statistics_in([found.region.traced_problem()]) == SOFTMAX
    assert found.followed_by == "pointwise"


def test_inductors_own_op_for_a_softmax_is_read():
    def function(x, w, bias):
        y = F.linear(x, w, bias).float()
        greatest, total = inductor_prims.prepare_softmax_online(y, -1)
        return (y - greatest - total.log()).gather(2, torch.zeros(2, M // 2, 1, dtype=torch.long))

    found = Traced(function, *tensors())
    assert statistics_in([found.region.traced_problem()]) == SOFTMAX
    assert [x.dtype for x in found.epilogue.outputs] == ["float32", "float32", "bfloat16"]
    torch.testing.assert_close(found.run(), function(*found.inputs), rtol=0, atol=0.1)


def test_masked_rows_give_what_they_give_in_eager(machine):
    def function(x, w, mask):
        y = wide(F.linear(x, w)) + mask
        return y.logsumexp(-1), loss(y), (y - y.amax(-1, True).clamp_min(-1e30)).exp().sum(-1)

    x, w, _ = tensors(machine.device)
    mask = torch.zeros(2, M // 2, N, device=machine.device)
    mask[0, 0], mask[0, 1, :70], mask[0, 2, 5], mask[0, 3, 9] = (
        *(-torch.inf, -torch.inf, torch.inf, torch.nan),
    )
    compiled = torch.compile(function, options=FORCED)
    torch.testing.assert_close(
        compiled(x, w, mask), function(x, w, mask), rtol=0.01, atol=0.01, equal_nan=True
    )
    assert_ours_run(machine, compiled, x, w, mask, kinds=["_fused_"])
    assert statistics_in(x.problem for x in tune.decisions()) == SOFTMAX


@pytest.mark.parametrize("name", ["a loss", "a length"])
def test_gradients(machine, name):
    def step(function, inputs):
        leaves = [x.detach().requires_grad_() for x in inputs]
        y = torch.utils._pytree.tree_leaves(function(*leaves))[-1]
        return y.detach(), *torch.autograd.grad(y.sum(), leaves)

    function, inputs = function_of(name), tensors(machine.device)
    compiled = torch.compile(function, options=FORCED)
    plain = torch.compile(function, options={"cutlass_tune_enabled": False})
    right = step(function, [x.double() for x in inputs])
    assert_as_exact_as_plain(step(compiled, inputs), step(plain, inputs), right)
    assert statistics_in(x.problem for x in tune.decisions() if x.fused) == CASES[name][1]
    assert_ours_run(machine, step, compiled, inputs, kinds=["_fused_"])


def test_a_dynamic_number_of_rows(machine):
    function, (x, w, bias) = function_of("a log-sum-exp"), tensors(machine.device)
    compiled = torch.compile(function, options=FORCED | {"cutlass_tune_dynamic_buckets": [16, 64]})
    torch._dynamo.mark_dynamic(x, 1)
    _, (code,) = run_and_get_code(compiled, x, w, bias)
    assert "row_sum_exp" in code
    for rows in (2, 7, 31):
        inputs = machine.new(2, rows, K), w, bias
        with torch.compiler.set_stance("fail_on_recompile"):
            torch.testing.assert_close(compiled(*inputs), function(*inputs), rtol=0.01, atol=0.01)
            assert_ours_run(machine, compiled, *inputs, kinds=["_fused_"])
