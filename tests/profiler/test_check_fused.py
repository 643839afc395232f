import math

import pytest
import torch
import torch.nn.functional as F

from tests.lowering.fusion.traced import Traced
from torch_cutlass_tune.profiler import check
from torch_cutlass_tune.runtime import evaluate


def case(function):
    torch.manual_seed(0)
    x, w = (torch.randn(2, 304, 64) * 64**-0.25).bfloat16()
    problem = Traced(lambda x, w: function(F.linear(x, w)), x, w).region.traced_problem()
    check.prepare(problem, [x, w])
    outputs = [torch.empty(s, dtype=getattr(torch, dtype)) for s, dtype in problem.outputs()]
    evaluate.run(problem, [x, w.T], outputs)
    return problem, [x, w.T], outputs


def test_exact_operands_give_one_product_in_any_order():
    _, (a, b), _ = case(torch.relu)
    assert torch.equal((a.float() @ b.float()).double(), a.double().flip(1) @ b.double().flip(0))
    assert 0.8 < (a.float() @ b.float()).std() < 1.2


@pytest.mark.parametrize("function", [F.gelu, torch.log, lambda y: (y, 1 / y.float())])
@pytest.mark.parametrize("fault", [lambda v: v * 1.05, lambda v: math.nan, lambda v: math.inf])
def test_one_wrong_element_of_any_output_is_found(function, fault, monkeypatch):
    monkeypatch.setattr(check, "_BLOCK_SIDE", 128)
    problem, inputs, outputs = case(function)
    assert check.mismatch(problem, inputs, outputs) is None
    row = outputs[-1][-1]
    column = ((row > 0.3) & row.isfinite()).nonzero()[-1]
    row[column] = fault(row[column])
    assert check.mismatch(problem, inputs, outputs).startswith("1 of ")


def test_a_jump_that_the_least_error_decides_may_go_either_way():
    problem, inputs, (out,) = case(lambda y: torch.floor(y.float() * 3 / 3 * 64))
    product = (inputs[0].float() @ inputs[1].float()).bfloat16().float()
    other_way = torch.floor(product * 64 * (1 - 2**-22))
    assert (other_way != out).any()
    assert check.mismatch(problem, inputs, [other_way]) is None
    assert check.mismatch(problem, inputs, [out + 3]) is not None
