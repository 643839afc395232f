import math

import pytest
import torch

from torch_cutlass_tune.core.problem import Operand, Problem
from torch_cutlass_tune.profiler import check
from torch_cutlass_tune.profiler.operands import View, make_sets


@pytest.fixture(params=["bfloat16", "float16"])
def case(request, monkeypatch):
    monkeypatch.setattr(check, "_BLOCK_ELEMENTS", 512 * 16)  # several blocks in every dimension
    a, b, bias = Operand((40 * 512, 512, 1)), Operand((0, 1, 512)), Operand((0, 0, 1))
    problem = Problem("baddbmm", request.param, 2, 40, 24, 512, a, b, bias, 0.5, 2.0)
    views = [View(str(x), x.shape, x.strides) for x in problem.inputs()]
    (operands,) = make_sets(problem, views, torch.device("cpu"), 1)
    a, b, bias = map(operands.tensor, views)
    operands.out.copy_(0.5 * a.double() @ b.double() + 2 * bias.double())
    return problem, (a, b, bias), operands.outputs


def test_a_rounded_result_passes(case):
    assert check.mismatch(*case) is None


@pytest.mark.parametrize("value", [math.nan, math.inf, 9.0])
def test_one_bad_element_fails(case, value):
    case[-1][0][-1, -1, -1] = value
    assert check.mismatch(*case) == "1 of 1920 elements differ from the reference"


def test_one_missing_term_of_the_sum_fails(case):
    _, (a, b, bias), (out,) = case
    out.copy_(0.5 * a[..., 1:].double() @ b[:, 1:].double() + 2 * bias.double())
    assert check.mismatch(*case) is not None
