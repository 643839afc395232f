"""What can be known of the experts' kernels without a GPU."""

from dataclasses import replace

import pytest
import torch

from tests.helpers import H100
from torch_cutlass_tune.config.snapshot import current_settings
from torch_cutlass_tune.core.experts import typical_sizes
from torch_cutlass_tune.core.problem import Operand
from torch_cutlass_tune.kernels import FAMILIES
from torch_cutlass_tune.runtime import evaluate
from torch_cutlass_tune.search import generator
from torch_cutlass_tune.system import devices

from .routed import FORMS

CUTE = FAMILIES["cute"]


@pytest.mark.parametrize("is_capturing", [False, True])
@pytest.mark.parametrize("name", FORMS)
def test_the_reference_of_each_form(name, is_capturing, monkeypatch):
    monkeypatch.setattr(devices, "is_capturing", lambda: is_capturing)
    form, sizes = FORMS[name], (0, 30, 1, 0, 9)
    problem = form.problem(len(sizes), 44, 16, 32)
    inputs, exact = form.tensors(problem, sizes, "cpu")
    evaluate.run(problem, inputs, [out := torch.empty_like(exact, dtype=getattr(torch, form.out))])
    assert torch.equal(out.double(), exact)


@pytest.mark.parametrize("name", FORMS)
def test_each_form_has_candidates_that_can_be_launched(name):
    problem = FORMS[name].problem(16, 100, 512, 512)
    best = generator.rank(problem, H100, current_settings().search)[0]
    assert CUTE.can_run(best, problem, H100)
    assert ("_picked_" if "picked" in name else "_grouped_") in best.kernel
    assert CUTE.plan(best, problem, 132, 132).workspace_bytes == 0


@pytest.mark.parametrize("total", [1, 128, 100_000])
def test_typical_groups_hold_all_rows_unevenly(total):
    sizes = typical_sizes(128, total)
    assert sum(sizes) == total
    assert max(sizes) >= 2 * total / 128


def test_what_is_not_covered_has_a_reason():
    assert "more than 512 experts" in CUTE.refusal(FORMS["rows"].problem(513, 64, 64, 64), H100)
    one_row = replace(FORMS["gathered halves"].problem(4, 1, 64, 64), a=Operand((0, 68, 1)))
    assert "its stride 68" in CUTE.refusal(one_row, H100)
    along_k = replace(FORMS["depth"].problem(4, 64, 64, 64), a=Operand((0, 64, 1)))
    assert "K is not contiguous" in CUTE.refusal(along_k, H100)
