"""Which unaligned GEMMs Inductor is told to pad."""

import pytest
import torch
from torch._inductor import config as inductor
from torch._inductor.fx_passes import pad_mm
from torch._subclasses import FakeTensorMode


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
