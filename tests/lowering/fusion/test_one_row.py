"""One row by an 8-bit weight: our kernel, or Inductor's reduction."""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config as inductor
from torch._inductor.utils import run_and_get_code

import torch_cutlass_tune as tune
from tests.lowering.conftest import Machine

from .cases import MODE
from .checks import assert_as_exact, assert_ours_run

N, K = 256, 512


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def one_row_layer(machine, has_bias):
    codes, scales, bias = (machine.new(N, K) * 40).to(torch.int8), machine.new(N, 1), machine.new(N)

    def layer(x):
        weight = codes.to(x.dtype) * scales.to(x.dtype)
        return F.linear(x, weight, bias.to(x.dtype) if has_bias else None).relu()

    return layer, machine.new(1, 1, K)


def assert_reduced(code):
    assert "extern_kernels." not in code
    assert f"({N}, {K}), ({K}, 1), torch.bfloat16" not in code


@pytest.mark.parametrize("has_bias", [False, True])
def test_one_row_runs_on_our_kernel(machine, has_bias):
    layer, x = one_row_layer(machine, has_bias)
    compiled = torch.compile(layer, mode=MODE)
    assert_as_exact(compiled(x), layer(x), layer(x.double()))
    assert_ours_run(machine, compiled, x, kinds=["bf16s8"])


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_one_row_meets_inductors_reduction(machine, is_dynamic):
    (layer, _), x = one_row_layer(machine, has_bias=False), machine.new(1, 9, K)
    if is_dynamic:
        torch._dynamo.mark_dynamic(x, 1)
    compiled = torch.compile(lambda x: layer(x[:, -1]), mode=MODE)
    with inductor.patch(max_autotune_gemm_backends="ATEN,CUTLASS"):
        assert_as_exact(compiled(x), layer(x[:, -1]), layer(x[:, -1].double()))
    (decision,) = tune.decisions()
    assert [finalist.name for finalist in decision.finalists][1:] == ["reduction"]
    assert bool(machine.launched(compiled, x)) == (decision.winner == "cutlass")
    assert not decision.failures


def test_one_row_by_a_weight_that_something_else_reads_too_is_a_reduction(stand_in):
    machine = Machine(stand_in)
    codes, x = (machine.new(N, K) * 40).to(torch.int8), machine.new(1, K)

    def tied(x):
        weight = codes.to(x.dtype) * x.new_full((), 0.5)
        return (y := F.linear(x, weight).relu()), F.embedding(y.argmax(-1), weight)

    actual, (code,) = run_and_get_code(torch.compile(tied, mode=MODE), x)
    assert_as_exact(actual[0], tied(x)[0], tied(x.double())[0])
    assert_reduced(code)


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize(("level", "winner"), [(2, "triton"), (0, None)], ids=["lost", "untuned"])
def test_one_row_that_we_do_not_run_is_a_reduction(stand_in, level, winner, has_bias):
    stand_in.ours_us, (layer, x) = 20.0, one_row_layer(Machine(stand_in), has_bias)
    with inductor.patch(cutlass_tune_level=level):
        actual, (code,) = run_and_get_code(torch.compile(layer, mode=MODE), x)
    assert_as_exact(actual, layer(x), layer(x.double()))
    assert_reduced(code)
    assert [x.winner for x in (*tune.decisions(), *tune.summary().products)] == [winner] * 2


def test_one_row_by_several_weights_is_tried_joined_and_then_apart(stand_in):
    machine, stand_in.ours_us = Machine(stand_in), 20.0
    (first, x), (second, _) = (one_row_layer(machine, has_bias=False) for _ in range(2))
    compiled = torch.compile(lambda x: (first(x), second(x)), mode=MODE)
    for actual, layer in zip(compiled(x), (first, second), strict=True):
        assert_as_exact(actual, layer(x), layer(x.double()))
    found = [(len(decision.problem.parts), decision.choice) for decision in tune.decisions()]
    assert found == [(2, "reduction"), (1, "reduction")]
