"""Which unaligned GEMMs Inductor is told to pad."""

import pytest
import torch
from torch._inductor import config as inductor
from torch._inductor.fx_passes import pad_mm
from torch._subclasses import FakeTensorMode

import torch_cutlass_tune as tune
from torch_cutlass_tune.profiler import stage

from .test_compile import MODE, new


@pytest.fixture
def is_padded(stand_in, monkeypatch):
    """Where Inductor's own timing says no."""
    monkeypatch.setattr(pad_mm, "has_triton", lambda: True)
    monkeypatch.setattr(pad_mm, "_should_pad", lambda *_: False)

    def is_padded(m, n, k, *, is_transposed=False, **settings):
        with FakeTensorMode():
            shapes = (k, m) if is_transposed else (m, k), (k, n)
            a, b = (torch.empty(x, dtype=torch.bfloat16, device="cuda:0") for x in shapes)
            with inductor.patch({"max_autotune_gemm": True, "shape_padding": True} | settings):
                return pad_mm.should_pad(None, a.T if is_transposed else a, b, torch.ops.aten.mm)

    return is_padded


def test_the_gemms_of_an_unaligned_vocabulary_are_padded(is_padded):
    assert is_padded(8000, 50257, 768)
    assert is_padded(8000, 768, 50257)
    assert is_padded(50257, 768, 8000, is_transposed=True)


def test_inductor_decides_where_the_gain_is_not_clear(is_padded):
    assert not is_padded(50257, 768, 8000)  # which is aligned
    assert not is_padded(16, 50257, 768)
    assert not is_padded(100000, 64, 1001)
    assert not is_padded(8000, 50257, 768, shape_padding=False)
    assert not is_padded(8000, 50257, 768, cutlass_tune_enabled=False)
    assert not is_padded(8000, 50257, 768, max_autotune_gemm=False)


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_a_padded_gemm_is_tuned_ahead_as_it_will_be_laid_out(stand_in, monkeypatch, is_dynamic):
    def function(x, y, head, other):
        return x @ head.T, y @ other.T

    monkeypatch.setattr(pad_mm, "check_device", lambda *_: True)
    monkeypatch.setattr(pad_mm, "has_triton", lambda: True)
    searched = set()
    stand_in.worker.before = lambda call, *x: call is stage.set_up and searched.add(x[0].problem)
    inputs = new(40, 64), new(48, 64), new(75, 64), new(32, 64)
    if is_dynamic:
        torch._dynamo.mark_dynamic(inputs[0], 0)
    options = {"shape_padding": True, "force_shape_pad": True, "cutlass_tune_dynamic_buckets": [16]}
    with inductor.patch(options):
        actual = torch.compile(function, mode=MODE)(*inputs)
    torch.testing.assert_close(actual, function(*inputs))
    assert {decision.problem.n for decision in tune.decisions()} == {32, 80}
    assert searched == {decision.problem for decision in tune.decisions()}
