"""Inputs that are tensor subclasses, as torchao's weights are."""

import pytest
import torch
from torch._functorch._aot_autograd import runtime_wrappers
from torch.testing._internal.two_tensor import TwoTensor

import torch_cutlass_tune as tune
from torch_cutlass_tune import lowering
from torch_cutlass_tune.lowering.patches import subclasses

pytestmark = pytest.mark.skipif(not subclasses.IS_SLOW, reason="this torch unwraps them quickly")


def function(x, first, y, second):
    return (first * x).a + (second * y).b


@pytest.mark.parametrize("kind", ["simple", "nested", "dynamic", "off"])
def test_only_simple_ones_are_unwrapped_by_name_and_only_where_we_are_on(kind, monkeypatch):
    lowering.install()
    tune.disable()
    torch.compiler.reset()
    stock, calls = runtime_wrappers.runtime_unwrap_tensor_subclasses, []

    def counted(*args, **kwargs):
        calls.append(args)
        return stock(*args, **kwargs)

    def inputs():
        x, y, *parts = (torch.randn(6) for _ in range(6))
        first, second = TwoTensor(*parts[:2]), TwoTensor(*parts[2:])
        return x, TwoTensor(first, second) if kind == "nested" else first, y, second

    monkeypatch.setattr(runtime_wrappers, "runtime_unwrap_tensor_subclasses", counted)
    options = {"cutlass_tune_enabled": kind != "off"}
    compiled = torch.compile(function, dynamic=kind == "dynamic", options=options)
    for given in (inputs(), inputs()):
        actual, expected = (getattr(x := f(*given), "a", x) for f in (compiled, function))
        torch.testing.assert_close(actual, expected)
    assert len(calls) == (0 if kind == "simple" else 2)
