"""A fused kernel writes over a side input only if the graph owns it."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch._higher_order_ops import while_loop
from torch._inductor import config as inductor
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint

import torch_cutlass_tune as tune
from tests.helpers import our_kernels_profiled

from .fusion.cases import MODE, fused
from .fusion.chains import assert_as_exact_as_eager

KEPT = {}


@torch.library.custom_op("cutlass_tune_tests::kept_table", mutates_args=[])
def kept_table(like: torch.Tensor) -> torch.Tensor:
    return KEPT["table"]


@torch.library.custom_op("cutlass_tune_tests::keep", mutates_args=[])
def keep(x: torch.Tensor) -> torch.Tensor:
    KEPT["argument"] = x
    return x.cos()


@torch.library.custom_op(
    "cutlass_tune_tests::uncaptured", mutates_args=[], tags=(torch.Tag.cudagraph_unsafe,)
)
def uncaptured(x: torch.Tensor) -> torch.Tensor:
    return x.cos()


for op in (kept_table, keep, uncaptured):
    op.register_fake(torch.empty_like)


@pytest.fixture(autouse=True)
def _always_fused():
    with inductor.patch(cutlass_tune_fuse_epilogues="always"):
        yield


def assert_fused_kernels_run(machine, call):
    launched = our_kernels_profiled(call) if machine.device == "cuda" else machine.launched(call)
    assert launched & {decision.candidate.kernel for decision in fused()}


def block(x, w, gain, mask):
    return F.linear(x * gain * mask, w)


def in_a_branch(*inputs):
    return torch.cond(inputs[-1].sum() < 1e9, block, lambda x, *_: x * 2, inputs)


NESTINGS = {
    "region": torch.compiler.nested_compile_region(lambda *inputs: block(*inputs)),
    "cond": in_a_branch,
    "checkpoint": lambda *inputs: checkpoint(block, *inputs, use_reentrant=False),
}


@pytest.mark.parametrize("nesting", NESTINGS)
def test_a_nested_backward_graph_leaves_its_inputs_alone(machine, nesting):
    def model(nested, x, w, gain, mask):
        x = torch.tanh(F.linear(x, w))
        return nested(nested(x, w, gain, mask), w, gain, mask)

    def gradients(function, nested, inputs):
        x, w = (tensor.detach().requires_grad_() for tensor in inputs[:2])
        return torch.autograd.grad(function(nested, x, w, *inputs[2:]).sum(), [x, w])

    new = machine.new
    inputs = [new(256, 256), new(256, 256) / 16, new(256), new(256, 256)]
    copies = [tensor.clone() for tensor in inputs]
    compiled = torch.compile(model, mode=MODE, fullgraph=True)
    actual = gradients(compiled, NESTINGS[nesting], inputs)
    assert all(map(torch.equal, inputs, copies))
    eager, exact = (gradients(model, block, x) for x in (copies, [x.double() for x in copies]))
    for triple in zip(actual, eager, exact, strict=True):
        assert_as_exact_as_eager(*triple)
    assert_fused_kernels_run(machine, lambda: gradients(compiled, NESTINGS[nesting], inputs))


def after_a_loop(x, w, side, steps):
    _, carried = while_loop(
        lambda i, _: i < steps,
        lambda i, y: (i + 1, (x @ w).relu() * y),
        (torch.zeros_like(steps), side),
    )
    return (carried.cos() @ w).relu() * carried


@pytest.mark.parametrize("steps", [0, 2])
def test_what_a_loop_carries_and_returns_is_left_alone(machine, steps):
    inputs = [*machine.new(3, 64, 64).div(4).unbind(), torch.tensor(steps, device=machine.device)]
    inputs = [tensor.clone() for tensor in inputs]
    copies = [tensor.clone() for tensor in inputs]
    compiled = torch.compile(after_a_loop, mode=MODE, fullgraph=True)
    actual = compiled(*inputs)
    assert all(map(torch.equal, inputs, copies))
    x, w, carried = (tensor.double() for tensor in copies[:3])
    for _ in range(steps):
        carried = (x @ w).relu() * carried
    exact = (carried.cos() @ w).relu() * carried
    torch.testing.assert_close(actual.double(), exact, atol=0.03, rtol=0.05)
    assert_fused_kernels_run(machine, lambda: compiled(*inputs))


def test_a_tensor_that_a_custom_op_returns_is_left_alone(machine):
    def function(x, w):
        table = kept_table(x)
        return (x @ w).relu() * table

    x, w, table = (machine.new(64, 64) for _ in range(3))
    KEPT["table"] = table.clone()
    compiled = torch.compile(function, mode=MODE)
    compiled(x, w)
    assert torch.equal(KEPT["table"], table)
    assert_fused_kernels_run(machine, lambda: compiled(x, w))


def test_a_tensor_that_a_custom_op_has_taken_is_left_alone(machine):
    def function(x, w):
        side = x @ w
        return (keep(side) @ w).relu() * side

    x, w = machine.new(64, 64), machine.new(64, 64) / 8
    compiled = torch.compile(function, mode=MODE)
    compiled(x, w)
    torch.testing.assert_close(KEPT["argument"], x @ w, atol=0.05, rtol=0.02)
    assert_fused_kernels_run(machine, lambda: compiled(x, w))


def test_a_saved_tensor_that_the_backward_graph_is_given_is_still_written_over(machine):
    def function(x, w):
        return F.linear(F.gelu(F.linear(x, w)), w)

    x, w = (machine.new(64, 64).requires_grad_() for _ in range(2))
    compiled = torch.compile(function, mode=MODE)
    _, (_, backward) = run_and_get_code(lambda: compiled(x, w).sum().backward())
    assert re.search(r"cutlass_tune_\w+\(.*\b(mm\w*), out=\1\)", backward)
    assert_fused_kernels_run(machine, lambda: compiled(x, w).sum().backward())


@pytest.mark.gpu
def test_a_side_input_may_come_from_another_partition(enabled):
    def function(x, w, mask):
        side = x @ w
        y = (uncaptured(side.sin()) @ w).relu() * side
        return (uncaptured(y) @ w).tanh() * mask

    inputs = [torch.empty(64, 64, device="cuda", dtype=torch.bfloat16) for _ in range(3)]
    with inductor.patch(max_autotune_gemm_backends="CUTLASS", cutlass_max_profiling_configs=1):
        compiled = torch.compile(function, mode="max-autotune")
        for _ in range(4):
            copies = [tensor.normal_(std=0.2).clone() for tensor in inputs]
            actual = compiled(*inputs)
            assert all(map(torch.equal, inputs, copies))
            exact = function(*(tensor.double() for tensor in copies))
            assert_as_exact_as_eager(actual, function(*copies), exact)
    launched = our_kernels_profiled(lambda: compiled(*inputs))
    assert launched == {decision.candidate.kernel for decision in tune.decisions()}
    assert len(fused()) == 2
