"""What can be known without a GPU of kernels that read across heads."""

from dataclasses import replace

import pytest
import torch

from tests.helpers import H100
from torch_cutlass_tune.core.epilogue import Epilogue, Output
from torch_cutlass_tune.kernels.cute import kernel_named
from torch_cutlass_tune.kernels.cute.epilogue import heads
from torch_cutlass_tune.kernels.cute.swapped import space
from torch_cutlass_tune.profiler import check
from torch_cutlass_tune.runtime import evaluate

from .harness import build_all
from .heads import FORMS, LENGTH, Form, assert_near, problem_of, tensors_of
from .test_combined import CUTE, best_for


@pytest.mark.parametrize("name", FORMS)
def test_the_reference_and_the_check_of_each_form(name, monkeypatch):
    monkeypatch.setattr(check, "_BLOCK_SIDE", 50)  # which is no whole number of heads
    problem = problem_of(FORMS[name], 2 * LENGTH, (3, 1, 2), 64)
    inputs, exact = tensors_of(FORMS[name], problem, "cpu")
    outputs = [torch.empty(shape, dtype=getattr(torch, x)) for shape, x in problem.outputs()]
    evaluate.run(problem, inputs, outputs)
    assert_near(outputs, exact)
    assert check.mismatch(problem, inputs, outputs) is None
    outputs[-1][3, -5] += 1000
    assert check.mismatch(problem, inputs, outputs).startswith("1 of")


@pytest.mark.parametrize("m", [8, 24, 64, 2048])
@pytest.mark.parametrize("name", FORMS)
def test_a_tile_holds_whole_heads_and_few_rows_have_a_swapped_one(name, m):
    problem = problem_of(FORMS[name], m, (16, 4, 4), 2048)
    best = best_for(problem)
    assert CUTE.tiling(best.kernel).tile_n % max(form.size for form in FORMS[name]) == 0
    assert m > 64 or any(space.splits(kernel, problem, H100) for kernel in space.kernels(problem))
    assert CUTE.can_run(best, problem, H100)
    assert [*dict(CUTE.plan(best, problem, 132, 132).kernels)] == [best.kernel]


@pytest.mark.nvrtc
@pytest.mark.parametrize("name", ["Q, K and V", "with norms"])
def test_they_build_with_few_spills_and_no_waits_between_their_mmas(name, shared_cache):
    problems = [problem_of(FORMS[name], m, (32, 8, 8), 2048) for m in (8, 2048)]
    for binary in build_all([kernel_named(best_for(x).kernel, x) for x in problems], shared_cache):
        assert not binary.serialised
        assert binary.spill_bytes <= 64


def test_a_partners_partner_is_the_column_itself():
    steps = ("product 0", "side 0", "add 0 1", "partner 2", "halves 2 3", "partner 4")
    flat, (place,) = heads.flattened(steps, 1, [5])
    is_second, in_second, in_first = (flat[arg] for arg in flat[place].args)
    assert str(is_second) == "side 3"
    assert [str(flat[arg]) for arg in in_first.args] == ["product 0", "side 0"]
    assert [str(flat[arg]) for arg in in_second.args] == ["product 1", "side 1"]


def test_a_zero_keeps_its_sign():
    steps = ("product 0", "constant 0.0", "constant -0.0", "div 0 1", "div 0 2", "halves 3 4")
    flat, (place,) = heads.flattened(steps, 0, [5])
    _, in_second, in_first = (flat[arg] for arg in flat[place].args)
    assert str(flat[in_first.args[1]]) == "constant 0.0"
    assert str(flat[in_second.args[1]]) == "constant -0.0"


def test_what_is_not_covered_has_a_reason():
    assert "heads are covered with" in CUTE.refusal(Form(80).problem(16, 4, 64), H100)
    problem = Form(64, rotates=False).problem(16, 4, 64)
    steps, outputs = ("product 0", "partner 0", "head_sum 1"), (Output("float32", (2,)),)
    epilogue = replace(problem.epilogue, steps=steps, outputs=outputs)
    assert "one sum over each head" in CUTE.refusal(replace(problem, epilogue=epilogue), H100)
    with pytest.raises(ValueError, match="there are no heads"):
        Epilogue(steps, (), outputs)
