"""The benchmark of exported models."""

import pytest
import torch

import torch_cutlass_tune as tune
from torch_cutlass_tune.bench import export

from .models import WIDTH, mlp


@pytest.mark.gpu
def test_it_times_a_package_that_agrees_with_eager():
    x = torch.randn(8, 16, WIDTH, dtype=torch.bfloat16, device="cuda")
    settings = {"max_autotune_gemm_backends": "CUTLASS", "cutlass_max_profiling_configs": 1}
    with torch._inductor.config.patch(**settings, cutlass_tune_dynamic_buckets=[128]):
        row = export.compare(mlp("cuda"), x, is_dynamic=True)
    assert min(row.compiled_us, row.exported_us) > 0
    assert row.error < 0.01
    assert all(decision.winner == "cutlass" for decision in tune.decisions() or [None])
