"""What can be known of joined and summed kernels without a GPU."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import H100
from torch_cutlass_tune.config.snapshot import current_settings
from torch_cutlass_tune.core.problem import Operand
from torch_cutlass_tune.kernels import FAMILIES
from torch_cutlass_tune.kernels.cute import combined, kernel_named
from torch_cutlass_tune.kernels.plan import TensorMap
from torch_cutlass_tune.profiler import check
from torch_cutlass_tune.runtime import evaluate
from torch_cutlass_tune.search import generator

from .combined import FORMS
from .harness import build_all

CUTE = FAMILIES["cute"]


def best_for(problem):
    return generator.rank(problem, H100, current_settings().search)[0]


@pytest.mark.parametrize("name", FORMS)
def test_the_reference_and_the_check_of_each_form(name):
    problem = FORMS[name].problem(9, (48, 16, 32), 64)
    inputs, exact = FORMS[name].tensors(problem, "cpu")
    evaluate.run(problem, inputs, outputs := list(map(torch.empty_like, exact)))
    assert all(map(torch.equal, outputs, exact))
    assert check.mismatch(problem, inputs, outputs) is None
    outputs[-1][3, 5] += 1
    assert check.mismatch(problem, inputs, outputs).startswith("1 of")


@pytest.mark.parametrize("m", [8, 2048])
@pytest.mark.parametrize("name", FORMS)
def test_a_plan_names_every_tensor(name, m):
    problem = FORMS[name].problem(m, (2048, 512, 512), 2048)
    best = best_for(problem)
    assert CUTE.can_run(best, problem, H100)
    fields = (x for _, x in CUTE.plan(best, problem, 132, 132).arguments.fields)
    named = {(x.start if isinstance(x, TensorMap) else x).tensor for x in fields}
    assert named == set(range(len(problem.inputs()) + len(problem.outputs())))


@pytest.mark.nvrtc
@pytest.mark.parametrize("name", ["joined adapters", "gated adapters", "gradient"])
def test_they_build_without_waits_between_their_mmas(name, shared_cache):
    problems = [FORMS[name].problem(m, (2048, 512, 512), 2048) for m in (8, 2048)]
    for binary in build_all([kernel_named(best_for(x).kernel, x) for x in problems], shared_cache):
        assert not binary.serialised


@given(st.lists(st.integers(1, 400), min_size=3, max_size=3), st.integers(3, 132))
def test_parts_share_the_clusters_so_that_all_end_soonest(eighths, most):
    problem = FORMS["joined"].problem(1000, [8 * size for size in eighths], 64)
    kernel = CUTE.tiling("cutlass_tune_cute_sm90_bf16_tn_128x128x64_1x1_pingpong_s6_bias_none")
    items, shares = (
        kernel.items_of_parts(problem),
        combined.clusters_of_parts(kernel, problem, most),
    )
    waves = max(-(-own // share) for own, share in zip(items, shares, strict=True))
    assert sum(shares) <= most
    assert waves <= -(-sum(items) // (most - 2))
    if 1 < waves <= (most - 2) / 2:
        assert sum(-(-own // (waves - 1)) for own in items) > most


def test_what_is_not_covered_has_a_reason():
    problem = FORMS["joined"].problem(16, (64, 64, 60), 64)
    assert "N=60" in CUTE.refusal(problem, H100)
    first, second, _ = problem.parts
    turned = replace(first, joined=(replace(second, b=Operand((0, 64, 1))),))
    assert "differ in their layouts" in CUTE.refusal(turned, H100)
    rank_4 = replace(FORMS["adapter"], depths=(4,)).problem(16, (64,), 64)
    assert "a term cannot be read" in CUTE.refusal(rank_4, H100)
    quantised = replace(FORMS["adapter"], weight="int8").problem(16, (64,), 64)
    assert "only in 16 bits" in CUTE.refusal(quantised, H100)
