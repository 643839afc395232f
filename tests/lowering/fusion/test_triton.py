"""Contests that Triton enters, on fake CUDA tensors."""

from unittest.mock import Mock

import pytest

import torch_cutlass_tune as tune
from torch_cutlass_tune.lowering.fusion import alternatives

from ..fake_cuda import CALLS


@pytest.mark.parametrize(
    ("fastest", "winner", "has_pointwise_kernel"),
    [
        ("fused", "cutlass", False),
        ("cutlass", "cutlass", True),
        ("aten", "aten", True),
        ("triton", "triton", False),
    ],
)
def test_what_was_timed_is_what_is_lowered(
    lower, monkeypatch, fastest, winner, has_pointwise_kernel
):
    cache = Mock(write=Mock(return_value=("key", "path")))
    monkeypatch.setattr(alternatives, "PyCodeCache", cache)
    wholes = {"fused": 20, "cutlass": 20, "aten": 20, "triton": 20, fastest: 12}
    # By Inductor's own timer a fusion into Triton would always win.
    code = lower(lambda a, b: (a @ b).relu(), cutlass=8, aten=10, triton=9, fused=1, wholes=wholes)

    def form(code):
        calls = {**CALLS, "fused": '"epilogue":{'}
        return [name for name, call in calls.items() if call in code], "def triton_poi_" in code

    timed = [form(call.args[0]) for call in cache.write.call_args_list]
    assert timed == [(["cutlass"], True), (["aten"], True), (["triton"], False)]
    assert form(code) == ([fastest], has_pointwise_kernel)
    (decision,) = tune.decisions()
    assert (decision.winner, bool(decision.fused)) == (winner, fastest == "fused")
    assert tune.stats().timings == 6  # the GEMM alone is tuned once
