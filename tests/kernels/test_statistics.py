"""What can be known without a GPU of kernels that reduce whole rows."""

from dataclasses import replace

import pytest
import torch

from tests.helpers import H100
from torch_cutlass_tune.core.epilogue import Epilogue, Output
from torch_cutlass_tune.kernels.cute import counters, kernel_named
from torch_cutlass_tune.kernels.cute.swapped import space
from torch_cutlass_tune.profiler import check
from torch_cutlass_tune.runtime import evaluate

from .harness import build_all
from .statistics import FORMS, NORM, SOFTMAX, assert_near
from .test_combined import CUTE, best_for


@pytest.mark.parametrize("name", FORMS)
def test_the_reference_and_the_check_of_each_form(name, monkeypatch):
    monkeypatch.setattr(check, "_BLOCK_SIDE", 16)  # which is less than a row
    problem = FORMS[name].problem(21, 72, 64, batch=2)
    inputs, exact = FORMS[name].tensors(problem, "cpu")
    outputs = [torch.empty(shape, dtype=getattr(torch, x)) for shape, x in problem.outputs()]
    evaluate.run(problem, inputs, outputs)
    assert_near(outputs, exact)
    assert check.mismatch(problem, inputs, outputs) is None
    outputs[0][1, 20] += 0.1 * outputs[0].abs().max()
    assert check.mismatch(problem, inputs, outputs).startswith("1 of")


@pytest.mark.parametrize("name", FORMS)
def test_only_a_swapped_kernel_finishes_its_rows_itself(name):
    for problem in (FORMS[name].problem(m, 2048, 8192) for m in (8, 2048)):
        best = best_for(problem)
        plan, tiles = (
            CUTE.plan(best, problem, 132, 132),
            problem.n // CUTE.tiling(best.kernel).tile_n,
        )
        assert CUTE.can_run(best, problem, H100)
        assert len(plan.kernels) == (1 if "_swapped_" in best.kernel else 2)
        assert plan.workspace_bytes >= 4 * problem.m * tiles


def test_a_row_has_no_more_tiles_than_a_counter_counts():
    kernel = next(space.kernels(SOFTMAX.problem(8, 4096, 64)))
    widest = kernel.tile_n * counters.MAX_COUNT
    assert kernel.can_reduce(SOFTMAX.problem(8, widest, 64))
    assert not kernel.can_reduce(SOFTMAX.problem(8, widest + 8, 64))


@pytest.mark.nvrtc
def test_they_build_with_few_spills_and_no_waits_between_their_mmas(shared_cache):
    problems = [form.problem(m, 2048, 2048) for form in (NORM, SOFTMAX) for m in (8, 2048)]
    for binary in build_all([kernel_named(best_for(x).kernel, x) for x in problems], shared_cache):
        assert not binary.serialised
        assert binary.spill_bytes <= 64


@pytest.mark.parametrize(
    ("steps", "outputs", "fault"),
    [
        ("product 0; row_max 0; sub 0 1", [("float32", 2)], "before it is known"),
        ("product 0; row_max 0; row_sum 1", [("float32", 2)], "before it is known"),
        ("product 0; row_max 0", [("float32", 0), ("float32", 1)], "in that order"),
        ("product 0; row_max 0", [("float8_e5m2", 1)], "in that order or dtype"),
    ],
)
def test_what_no_kernel_could_do_is_no_epilogue(steps, outputs, fault):
    with pytest.raises(ValueError, match=fault):
        Epilogue((*steps.split("; "),), (), tuple(Output(dtype, (x,)) for dtype, x in outputs))


def test_joined_products_have_none():
    problem = SOFTMAX.problem(16, 64, 64)
    assert "not covered for joined" in CUTE.refusal(replace(problem, joined=(problem,)), H100)
