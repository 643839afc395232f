"""Inputs that are tensor subclasses, as torchao's weights are."""

import sys

import pytest
import torch
from torch._functorch._aot_autograd import runtime_wrappers
from torch.testing._internal.two_tensor import TwoTensor

import torch_cutlass_tune as tune
from torch_cutlass_tune import lowering
from torch_cutlass_tune.lowering.patches import subclasses


def function(x, first, y, second):
    return (first * x).a + (second * y).b


@pytest.mark.skipif(not subclasses.IS_SLOW, reason="this torch unwraps them quickly")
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


def int8_layer(*, is_on=True):
    """A layer of torchao's, compiled and called once, and its input."""
    ao = pytest.importorskip("torchao.quantization")
    lowering.install()
    tune.disable()
    torch.compiler.reset()
    layer, x = torch.nn.Linear(64, 32, bias=False).requires_grad_(False), torch.randn(4, 64)
    ao.quantize_(layer, ao.Int8WeightOnlyConfig(version=2, set_inductor_config=False))
    compiled = torch.compile(layer, options={"cutlass_tune_enabled": is_on})
    torch.testing.assert_close(compiled(x), layer(x))
    return layer, compiled, x


@pytest.mark.parametrize("is_on", [True, False])
def test_a_call_flattens_none_of_torchaos_weights_where_we_are_on(is_on):
    (_, compiled, x), called = int8_layer(is_on=is_on), set()
    sys.setprofile(lambda frame, *_: called.add(frame.f_code.co_name))
    try:
        compiled(x)
    finally:
        sys.setprofile(None)
    assert ("__tensor_flatten__" in called) != is_on


CHANGES = {
    "an attribute, in place": lambda weight: weight.block_size.append(1),
    "an optional attribute": lambda weight: setattr(weight, "act_quant_kwargs", {}),
    "a new part": lambda weight: setattr(weight, "act_pre_scale", torch.rand(64)),
    "a lost part": lambda weight: setattr(weight, "zero_point", None),
    "a part's dtype": lambda weight: setattr(weight, "scale", weight.scale.double()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_weight_of_torchaos_is_compiled_again(change):
    layer, compiled, x = int8_layer()
    with torch.compiler.set_stance("fail_on_recompile"):
        layer.weight.scale = 2 * layer.weight.scale
        torch.testing.assert_close(compiled(x), layer(x))
        CHANGES[change](layer.weight)
        with pytest.raises(RuntimeError, match="Detected recompile"):
            compiled(x)
