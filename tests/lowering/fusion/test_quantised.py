"""Quantised weights, through torch.compile."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config as inductor
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint

import torch_cutlass_tune as tune
from tests.kernels.quantised import USUAL, WEIGHTS
from tests.lowering.conftest import Machine
from tests.ops import E4M3
from torch_cutlass_tune.runtime.widen import unpacked

from . import models
from .cases import MODE
from .checks import assert_as_exact, assert_ours_run, error

M, N, K = 24, 256, 512
BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def _ops_that_the_cpu_lacks():
    def int4_product(x, words, size, both):
        scales, offsets = both.float().repeat_interleave(size, 0).unbind(-1)
        codes = unpacked(words.flatten(1), words.shape[-1])
        return x @ ((codes - 8) * scales + offsets).to(x.dtype)

    with torch.library._scoped_library("aten", "IMPL") as library, torch.no_grad():
        library.impl("_weight_int4pack_mm", int4_product, "CPU")
        yield


def grouped(x, size):
    return x.view(N, -1, size)


# Each gives the weight, N x K, from int8 codes and from tensors that `new` makes.
FORMS = {
    "cast": lambda q, new, dtype: q.to(dtype),
    "one scale": lambda q, new, dtype: q.to(dtype) * new(),
    "each column": lambda q, new, dtype: (new(N, 1).float() * q.float()).to(dtype),
    "zero points": lambda q, new, dtype: (q.to(dtype) - (new(N, 1) * 9).round()) * new(N, 1),
    "groups": lambda q, new, dtype: (grouped(q.to(dtype), 64) * new(N, K // 64, 1)).view(N, K),
    "repeated groups": lambda q, new, dtype: q.to(dtype) * new(N, K // 32).repeat_interleave(32, 1),
    "offsets": lambda q, new, dtype: (
        grouped(q.to(dtype), 128) * new(N, K // 128, 1) + new(N, K // 128, 1)
    ).view(N, K),
}


class Layer:
    """Makes a form's tensors when it is first called, and then hands the same ones out again."""

    def __init__(self, machine, form, codes=torch.int8):
        self.form, self.tensors = form, []
        self.codes = (machine.new(N, K) * 40).clamp(-127, 127).to(codes)
        form(self.codes, lambda *x: self.tensors.append(machine.new(*x)) or self.tensors[-1], BF16)

    def __call__(self, x):
        given = [tensor.to(x.dtype) for tensor in self.tensors]
        return F.linear(x, self.form(self.codes, lambda *_: given.pop(0), x.dtype).to(x.dtype))


@pytest.mark.parametrize("name", FORMS)
def test_a_weight_that_the_graph_widens_is_read_where_it_lies(machine, name):
    codes = E4M3 if name in ("one scale", "repeated groups") else torch.int8
    layer, x = Layer(machine, FORMS[name], codes), machine.new(2, M, K)
    compiled = torch.compile(lambda x: layer(x), mode=MODE, dynamic=False)
    actual, (code,) = run_and_get_code(compiled, x)
    assert_as_exact(actual, layer(x), layer(x.double()))
    assert_ours_run(machine, compiled, x, kinds=["bf16e4m3" if codes == E4M3 else "bf16s8"])
    assert f"({N}, {K}), ({K}, 1), torch.bfloat16" not in code
    assert [decision.fused[0] for decision in tune.decisions()] == ["dequantise"]


def int4_linear(x, words, both, size=128):
    product = torch._weight_int4pack_mm(x.flatten(0, -2), words, size, both)
    return product.view(*x.shape[:-1], -1)


def int4_layer(machine, weight=USUAL["int4"]):
    (_, words, both, _), values = weight.inputs(M, N, K, machine.device)
    return lambda x: (
        F.linear(x, values)
        if x.dtype == torch.float64
        else int4_linear(x, words, both, weight.group)
    )


def int8pack_layer(machine):
    codes, scales = (machine.new(N, K) * 40).to(torch.int8), machine.new(N)
    return lambda x: (
        F.linear(x, codes.double() * scales[:, None].double())
        if x.dtype == torch.float64
        else torch._weight_int8pack_mm(x.flatten(0, -2), codes, scales).view(*x.shape[:-1], N)
    )


LAYERS = {
    "int4": (int4_layer, "bf16s4"),
    "int4 in 32s": (lambda x: int4_layer(x, WEIGHTS["int4 in groups of 32"]), "bf16s4"),
    "int8pack": (int8pack_layer, "bf16s8"),
    "groups": (lambda machine: Layer(machine, FORMS["offsets"]), "bf16s8"),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_gated_pair_of_them_is_one_kernel_at_every_length(machine, name):
    make, kind = LAYERS[name]
    gate, up = make(machine), make(machine)

    def function(x):
        return F.silu(gate(x) / 64) * up(x)

    compiled = torch.compile(function, mode=MODE)
    with inductor.patch(cutlass_tune_dynamic_buckets=[16, 256]):
        for turn, length in enumerate((12, 3, 200)):
            torch._dynamo.mark_dynamic(x := machine.new(2, length, K), 1)
            with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
                assert_as_exact(compiled(x), function(x), function(x.double()))
                assert_ours_run(machine, compiled, x, kinds=[kind, "_gated_"])


@pytest.mark.parametrize("name", ["int4", "groups"])
def test_the_halves_of_a_stacked_weight_are_a_pair(machine, name):
    layer, x = LAYERS[name][0](machine), machine.new(M, K)

    def function(x):
        gate, up = layer(x).chunk(2, -1)
        return F.silu(gate / 64) * up

    compiled = torch.compile(function, mode=MODE)
    assert_as_exact(compiled(x), function(x), function(x.double()))
    assert_ours_run(machine, compiled, x, kinds=["_gated_"])


@pytest.mark.parametrize("name", ["int4", "int8pack"])
def test_it_is_widened_in_the_kernel_with_fusion_off(machine, name):
    (make, kind), x = LAYERS[name], machine.new(M, K)
    layer, options = make(machine), {"max_autotune": True, "cutlass_tune_fuse_epilogues": False}
    compiled = torch.compile(lambda x: layer(x).relu(), options=options)
    assert_as_exact(compiled(x), layer(x).relu(), layer(x.double()).relu())
    assert_ours_run(machine, compiled, x, kinds=[kind])
    assert "relu" not in tune.decisions()[0].fused


def test_an_unsupported_group_size_is_widened_first_with_a_reason_and_still_fused(machine):
    def form(q, new, dtype):
        return (grouped(q.to(dtype), 16) * new(N, K // 16, 1)).view(N, K)

    layer, x = Layer(machine, form), machine.new(M, K)
    compiled = torch.compile(lambda x: layer(x).relu(), mode=MODE)
    assert_as_exact(compiled(x), layer(x).relu(), layer(x.double()).relu())
    declined, wide = tune.decisions()
    assert "groups of 16 are not covered" in declined.reason
    assert wide.fused == ("relu",)
    assert_ours_run(machine, compiled, x, kinds=["_bf16_"])


@pytest.mark.parametrize("written", [0, 1], ids=["codes", "scales"])
def test_a_weight_is_not_read_after_a_write_to_its_base(machine, written):
    def function(x, codes, scales, rows):
        weight = codes.T.to(x.dtype) * scales[0]
        first = x @ weight
        (codes, scales)[written][rows] = 3
        return first.tanh()[:, :1] * x @ weight

    inputs = machine.new(M, K), (machine.new(N, K) * 9).char(), machine.new(2, N)
    rows = torch.arange(2, device=machine.device)
    actual, eager = (
        f(*(x.clone() for x in inputs), rows)
        for f in (torch.compile(function, mode=MODE), function)
    )
    assert error(actual, eager.double()) < 0.02
    assert {decision.winner for decision in tune.decisions()} == {"cutlass"}


@pytest.mark.parametrize("name", ["int4", "int8pack"])
def test_where_stock_is_faster_it_runs_and_the_contest_is_listed(stand_in, name):
    machine, stand_in.ours_us = Machine(stand_in), 20.0
    layer, x = LAYERS[name][0](machine), machine.new(M, K)
    compiled = torch.compile(lambda x: layer(x), mode=MODE)
    assert_as_exact(compiled(x), layer(x), layer(x.double()))
    assert not stand_in.launches_of(lambda: compiled(x))
    (decision,) = tune.decisions()
    assert decision.winner == "aten"
    assert 20.0 in {finalist.time_us for finalist in decision.alternatives}


def test_a_sum_of_products_reads_the_codes_with_fusion_off(machine):
    first, second = (Layer(machine, FORMS["cast"]) for _ in range(2))

    def function(x, y):
        return first(x) + second(y)

    inputs = machine.new(M, K), machine.new(M, K)
    compiled = torch.compile(
        function, options={"max_autotune": True, "cutlass_tune_fuse_epilogues": False}
    )
    assert_as_exact(compiled(*inputs), function(*inputs), function(*(x.double() for x in inputs)))
    assert_ours_run(machine, compiled, *inputs, kinds=["bf16s8"])


def quantised_by_torchao(machine, name):
    """A Llama MLP, and a float64 one with the values that its weights stand for."""
    ao = pytest.importorskip("torchao.quantization")
    if name in ("int4", "blocks") and machine.device == "cpu":
        pytest.skip("torchao makes these only on a GPU")
    config = {
        "int8": ao.Int8WeightOnlyConfig,
        "int8 in groups": lambda: ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(64), version=2),
        "fp8": ao.Float8WeightOnlyConfig,
        "int4": lambda: ao.Int4WeightOnlyConfig(int4_packing_format="tile_packed_to_4d"),
        "blocks": lambda: ao.Float8DynamicActivationFloat8WeightConfig(
            granularity=[ao.PerBlock([1, 128]), ao.PerBlock([128, 128])]
        ),
    }[name]()
    config.set_inductor_config = False  # which it would do for all later tests
    model = models.mlp("llama", 1024 if name == "int4" else 256).to(machine.device, BF16)
    exact = copy.deepcopy(model).double().requires_grad_(False)
    ao.quantize_(model, config)
    for own, other in zip(model.children(), exact.children(), strict=True):
        if isinstance(own, torch.nn.Linear) and name != "blocks":
            identity = torch.eye(own.in_features, dtype=BF16, device=machine.device)
            other.weight.copy_(own(identity).T)
    return model, exact


KINDS = {"int8": "bf16s8", "int8 in groups": "bf16s8", "fp8": "bf16e4m3", "int4": "bf16s4"}


@pytest.mark.parametrize("name", KINDS)
def test_an_mlp_that_torchao_has_quantised(machine, name):
    model, exact = quantised_by_torchao(machine, name)
    x, compiled = machine.new(2, 8, model.hidden_size), torch.compile(model, mode=MODE)
    assert_as_exact(compiled(x), model(x), exact(x.double()))
    assert_ours_run(machine, compiled, x, kinds=["_gated_", "_fused_"])
    assert all(KINDS[name] in kernel for kernel in machine.launched(compiled, x))


def test_torchaos_block_scaled_mlp(machine):
    model, exact = quantised_by_torchao(machine, "blocks")
    x, compiled = machine.new(2, 8, model.hidden_size), torch.compile(model, mode=MODE)
    assert error(compiled(x), exact(x.double())) < 0.1  # eager's op takes a minute to tune
    assert_ours_run(machine, compiled, x, kinds=["blocks1by128"])
    assert {decision.winner for decision in tune.decisions()} == {"cutlass"}


@pytest.mark.parametrize("recomputes", [False, True])
def test_the_gradient_of_the_input_passes_through_a_frozen_weight(machine, recomputes):
    layer, scales = Layer(machine, FORMS["cast"]), machine.new(N)
    x, dy = machine.new(M, K), machine.new(M, N)

    def function(x):
        return (checkpoint(layer, x, use_reentrant=False) if recomputes else layer(x)) * scales

    def step(function, x):
        with torch.enable_grad():
            y = function(x := x.detach().requires_grad_())
            return y.detach(), *torch.autograd.grad(y, x, dy.to(x.dtype))

    compiled = torch.compile(function, mode=MODE)
    results = step(compiled, x), step(function, x), step(function, x.double())
    for triple in zip(*results, strict=True):
        assert_as_exact(*triple)
    kernels = machine.launched(step, compiled, x)
    assert ["bf16s8" in kernel for kernel in kernels] == [recomputes] * 2
