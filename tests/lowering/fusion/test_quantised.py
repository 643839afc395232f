"""Quantised weights and block-scaled fp8, through torch.compile."""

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
from tests.ops import BLOCK_OPS, E4M3, OPS, block_scaled
from torch_cutlass_tune.runtime.widen import unpacked

from . import models
from .cases import MODE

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


def error(actual, exact):
    return float((actual.double() - exact).norm() / exact.norm())


def assert_as_exact(actual, eager, exact):
    assert actual.dtype == eager.dtype
    assert error(actual, exact) <= 1.5 * error(eager, exact)


def assert_ours_run(machine, compiled, *inputs, kinds):
    """Each kind is a part of a kernel's name."""
    kernels = machine.launched(compiled, *inputs)
    assert all(any(kind in x for x in kernels) for kind in kinds), tune.decisions()
    assert not any(decision.failures for decision in tune.decisions())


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


def one_row_layer(machine, has_bias):
    codes, scales, bias = (machine.new(N, K) * 40).to(torch.int8), machine.new(N, 1), machine.new(N)

    def layer(x):
        weight = codes.to(x.dtype) * scales.to(x.dtype)
        return F.linear(x, weight, bias.to(x.dtype) if has_bias else None).relu()

    return layer, machine.new(1, 1, K)


def assert_reduced(code):
    assert "extern_kernels." not in code
    assert f"({N}, {K}), ({K}, 1), torch.bfloat16" not in code


@pytest.mark.parametrize("has_bias", [False, True])
def test_one_row_runs_on_our_kernel(machine, has_bias):
    layer, x = one_row_layer(machine, has_bias)
    compiled = torch.compile(layer, mode=MODE)
    assert_as_exact(compiled(x), layer(x), layer(x.double()))
    assert_ours_run(machine, compiled, x, kinds=["bf16s8"])


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_one_row_meets_inductors_reduction(machine, is_dynamic):
    (layer, _), x = one_row_layer(machine, has_bias=False), machine.new(1, 9, K)
    if is_dynamic:
        torch._dynamo.mark_dynamic(x, 1)
    compiled = torch.compile(lambda x: layer(x[:, -1]), mode=MODE)
    with inductor.patch(max_autotune_gemm_backends="ATEN,CUTLASS"):
        assert_as_exact(compiled(x), layer(x[:, -1]), layer(x[:, -1].double()))
    (decision,) = tune.decisions()
    assert [finalist.name for finalist in decision.finalists][1:] == ["reduction"]
    assert bool(machine.launched(compiled, x)) == (decision.winner == "cutlass")
    assert not decision.failures


def test_one_row_by_a_weight_that_something_else_reads_too_is_a_reduction(stand_in):
    machine = Machine(stand_in)
    codes, x = (machine.new(N, K) * 40).to(torch.int8), machine.new(1, K)

    def tied(x):
        weight = codes.to(x.dtype) * x.new_full((), 0.5)
        return (y := F.linear(x, weight).relu()), F.embedding(y.argmax(-1), weight)

    actual, (code,) = run_and_get_code(torch.compile(tied, mode=MODE), x)
    assert_as_exact(actual[0], tied(x)[0], tied(x.double())[0])
    assert_reduced(code)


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


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize(("level", "winner"), [(2, "triton"), (0, None)], ids=["lost", "untuned"])
def test_one_row_that_we_do_not_run_is_a_reduction(stand_in, level, winner, has_bias):
    stand_in.ours_us, (layer, x) = 20.0, one_row_layer(Machine(stand_in), has_bias)
    with inductor.patch(cutlass_tune_level=level):
        actual, (code,) = run_and_get_code(torch.compile(layer, mode=MODE), x)
    assert_as_exact(actual, layer(x), layer(x.double()))
    assert_reduced(code)
    assert [x.winner for x in (*tune.decisions(), *tune.summary().products)] == [winner] * 2


def test_one_row_by_several_weights_is_tried_joined_and_then_apart(stand_in):
    machine, stand_in.ours_us = Machine(stand_in), 20.0
    (first, x), (second, _) = (one_row_layer(machine, has_bias=False) for _ in range(2))
    compiled = torch.compile(lambda x: (first(x), second(x)), mode=MODE)
    for actual, layer in zip(compiled(x), (first, second), strict=True):
        assert_as_exact(actual, layer(x), layer(x.double()))
    found = [(len(decision.problem.parts), decision.choice) for decision in tune.decisions()]
    assert found == [(2, "reduction"), (1, "reduction")]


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


@pytest.mark.parametrize("name", BLOCK_OPS)
def test_block_scales_reach_our_kernels(machine, name):
    op = BLOCK_OPS[name]
    tensors, compiled = op.tensors(2 * N, N, K, machine.device), torch.compile(op, mode=MODE)
    op.assert_right(compiled(*tensors.values()), tensors)
    assert_ours_run(machine, compiled, *tensors.values(), kinds=["blocks{}by{}".format(*op.blocks)])


@pytest.mark.parametrize("is_stacked", [False, True])
def test_a_block_scaled_pair(machine, is_stacked):
    op = BLOCK_OPS["square weights"]
    first = op.tensors(M, N, K, machine.device)
    first["scale_b"] /= 32
    second = op.tensors(M, N, K, machine.device) | {x: first[x] for x in ("a", "scale_a")}

    def gated(product):
        gate, up = product(first).chunk(2, -1) if is_stacked else map(product, (first, second))
        return F.silu(gate) * up

    compiled = torch.compile(lambda: gated(lambda x: op(*x.values())), mode=MODE)
    assert error(compiled(), gated(op.exact)) < 2 * torch.finfo(BF16).eps
    assert_ours_run(machine, compiled, kinds=["_gated_"])


def test_block_scales_with_a_changing_number_of_rows(machine):
    op = BLOCK_OPS["square weights"]

    def function(a, b, of_a, of_b):
        torch._check(len(of_a) == len(a))
        return op(a, b, of_a, of_b)

    compiled = torch.compile(function, mode=MODE)
    with inductor.patch(cutlass_tune_dynamic_buckets=[16, 256]):
        for turn, m in enumerate((40, 8, 300)):
            tensors = op.tensors(m, N, K, machine.device)
            for role in ("a", "scale_a"):
                torch._dynamo.mark_dynamic(tensors[role], 0)
            with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
                op.assert_right(compiled(*tensors.values()), tensors)
                assert_ours_run(machine, compiled, *tensors.values(), kinds=["blocks1by128"])


def test_torchaos_op_as_its_signature_has_it(machine):
    if machine.device == "cpu" and not hasattr(torch.ops.ao, "blockwise_fp8_gemm"):
        schema = "(Tensor a, Tensor a_s, Tensor b, Tensor b_s, SymInt block_size=128) -> Tensor"
        torch.library.define("ao::blockwise_fp8_gemm", schema)
        torch.library.register_fake("ao::blockwise_fp8_gemm")(
            lambda a, a_s, b, b_s, block_size=128: a.new_empty(len(a), len(b), dtype=BF16)
        )
    elif machine.device == "cuda":
        pytest.importorskip("torchao.kernel.blockwise_quantization")._lazy_init_triton()
    a, b, of_a, of_b = BLOCK_OPS["square weights"].tensors(M, N, K, machine.device).values()
    inputs = a, of_a.reshape(-1, 1), b.T, of_b.T  # as its linear layers call it
    compiled = torch.compile(lambda *x: torch.ops.ao.blockwise_fp8_gemm(*x, 128), mode=MODE)
    with inductor.patch(max_autotune_gemm_backends="ATEN"):
        actual = compiled(*inputs)
    exact = block_scaled(a, of_a, 1) @ block_scaled(b.T, of_b.T, 128).T
    assert error(actual, exact) < torch.finfo(BF16).eps
    assert_ours_run(machine, compiled, *inputs, kinds=["blocks1by128"])


@pytest.mark.skipif(torch.__version__ < "2.13", reason="there, Dynamo does not trace it")
@pytest.mark.parametrize("name", ["fp8", "square weights", "runs"])
def test_f_scaled_mm_is_tuned_and_fused(machine, name):
    op, kinds = (OPS | BLOCK_OPS)[name], F.ScalingType
    tensors = op.tensors(128, N, K, machine.device)
    a, b, of_a, of_b = tensors.values()
    recipe_a = kinds.BlockWise1x128 if op.blocks else kinds.RowWise
    recipe_b = kinds.BlockWise128x128 if op.blocks == (1, 128) else recipe_a
    of_b = of_b.T if op.blocks == (1, 1) else of_b

    def function(a, b, of_a, of_b):
        return F.scaled_mm(a, b, of_a, recipe_a, of_b, recipe_b, output_dtype=op.out).relu()

    compiled = torch.compile(function, mode=MODE)
    assert error(compiled(a, b, of_a, of_b), op.exact(tensors).relu()) < torch.finfo(BF16).eps
    assert_ours_run(machine, compiled, a, b, of_a, of_b, kinds=["e4m3"])
    assert "relu" in tune.decisions()[0].fused


def test_an_fp8_output_with_a_given_scale(machine):
    def function(x, w, scale):
        codes = (F.gelu(F.linear(x, w)).float() / scale).clamp(-448, 448).to(E4M3)
        return codes, codes.float().sum(-1)

    inputs = machine.new(M, K), machine.new(N, K), torch.tensor(0.1, device=machine.device)
    compiled = torch.compile(function, mode=MODE)
    codes, sums = compiled(*inputs)
    exact = (F.gelu(F.linear(inputs[0].double(), inputs[1].double())) * 10).clamp(-448, 448)
    assert_as_exact(codes, function(*inputs)[0], exact)
    torch.testing.assert_close(sums, codes.float().sum(-1))
    assert_ours_run(machine, compiled, *inputs, kinds=["_fused_"])
    assert "float8_e4m3fn" in tune.decisions()[0].fused
