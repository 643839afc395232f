"""fp8, int8, TF32 and float32 outputs through torch.compile."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config as inductor

import torch_cutlass_tune as tune
from tests.helpers import assert_matches
from tests.ops import E4M3, OPS, tf32

from .test_compile import MODE


def by_name(op):
    def function(tensors):
        roles = ("a", "b", "scale_a", "scale_b", "bias")
        return op(*(tensors[role] for role in roles if role in tensors))

    return function


def op_named(name, machine):
    if name == "float32_out" and machine.device == "cpu":
        pytest.skip("torch has out_dtype on GPUs only")
    return OPS[name]


@pytest.fixture(autouse=True)
def _tf32_allowed():
    with tf32():
        yield


@pytest.mark.parametrize("name", OPS)
def test_each_op(machine, name):
    op = op_named(name, machine)
    tensors = op.tensors(200, 272, 208, machine.device)
    compiled = torch.compile(by_name(op), mode=MODE)
    op.assert_right(compiled(tensors), tensors)
    (decision,) = tune.decisions()
    assert machine.launched(compiled, tensors) == {decision.candidate.kernel}
    assert (decision.problem.fast_accum, decision.fused) == (op.fast, ())


@pytest.mark.parametrize("name", ["fp8_fast_bias", "e5m2_by_e4m3", "int8", "tf32_addmm"])
def test_each_op_with_dynamic_rows(machine, name):
    op = OPS[name]
    compiled = torch.compile(by_name(op), mode=MODE, dynamic=True)
    with inductor.patch(cutlass_tune_dynamic_buckets=[]):
        for m in (200, 3, 700):
            tensors = op.tensors(m, 272, 208, machine.device)
            op.assert_right(compiled(tensors), tensors)
            assert machine.launched(compiled, tensors) == {tune.decisions()[0].candidate.kernel}


@pytest.mark.gpu
@pytest.mark.usefixtures("enabled")
@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_each_op_meets_the_library(name, dynamic):
    op, tensors = OPS[name], OPS[name].tensors(64, 272, 208)
    options = {"cutlass_max_profiling_configs": 1, "cutlass_tune_dynamic_buckets": []}
    with inductor.patch(max_autotune_gemm_backends="ATEN,CUTLASS", **options):
        op.assert_right(torch.compile(by_name(op), mode=MODE, dynamic=dynamic)(tensors), tensors)
    (decision,) = tune.decisions()
    assert {finalist.backend for finalist in decision.finalists} == {"aten", "cutlass"}
    assert decision.failures == ()


def test_int8_rows_that_are_too_few_for_the_library(machine):
    op, tensors = OPS["int8"], OPS["int8"].tensors(8, 272, 208, machine.device)
    with inductor.patch(max_autotune_gemm_backends="ATEN,CUTLASS"):
        compiled = torch.compile(by_name(op), mode=MODE)
        op.assert_right(compiled(tensors), tensors)
    assert len(machine.launched(compiled, tensors)) == 1


def test_dynamic_int8_rows_that_are_too_few_fall_back_too(machine):
    op = OPS["int8"]
    compiled = torch.compile(by_name(op), mode=MODE, dynamic=True)
    with inductor.patch(cutlass_tune_dynamic_buckets=[]):
        for m, k, kernels in ((40, 208, 1), (8, 200, 0)):
            tensors = op.tensors(m, 272, k, machine.device)
            op.assert_right(compiled(tensors), tensors)
            assert len(machine.launched(compiled, tensors)) == kernels


@pytest.mark.parametrize("fuse", [True, "always"])
def test_dequantising_is_fused(machine, fuse):
    def layer(x, w, x_scale, w_scale, bias):
        product = torch._int_mm(x.flatten(0, 1), w).view(2, 100, -1)
        return (product.float() * x_scale * w_scale + bias).bfloat16()

    x, w = OPS["int8"].tensors(200, 272, 208, machine.device).values()
    sides = (machine.new(2, 100, 1, dtype=torch.float32), machine.new(272), machine.new(272))
    inputs = (x.view(2, 100, -1), w, *sides)
    with inductor.patch(cutlass_tune_fuse_epilogues=fuse):
        compiled = torch.compile(layer, mode=MODE)
        expected = (x.double() @ w.double()).view(2, 100, -1) * sides[0] * sides[1] + sides[2]
        assert_matches(compiled(*inputs), expected)
    (decision,) = tune.decisions()
    assert decision.fused == ("mul", "add")
    assert machine.launched(compiled, *inputs) == {decision.candidate.kernel}


@pytest.mark.parametrize(
    "after",
    [
        lambda y: y + 1,
        lambda y: y > 2**24,
        lambda y: (y - y[:1]).float(),
        lambda y: y.abs() * 0.5,
        lambda y: torch.cat([y, torch.zeros_like(y)], -1),
    ],
    ids=["add", "compare", "subtract", "abs", "pad"],
)
def test_integer_work_after_an_int8_product_stays_exact(machine, after):
    a = torch.full((32, 2048), 127, dtype=torch.int8, device=machine.device)
    b = torch.zeros(64, 2048, dtype=torch.int8, device=machine.device)
    b[:, :1040], b[:, 1040], b[:, 1041], a[:, 1041] = 127, 24, 9, 1
    a[::2, 1041] = 2
    assert (a.double() @ b.double().T)[1, 0] == 2**24 + 1
    with inductor.patch(cutlass_tune_fuse_epilogues="always"):
        compiled = torch.compile(lambda a, b: after(torch._int_mm(a, b.T)), mode=MODE)
        assert torch.equal(compiled(a, b), after((a.double() @ b.double().T).int()))
    assert len(machine.launched(compiled, a, b)) == 1
    assert [decision.fused for decision in tune.decisions()] == [()]


def test_a_gated_pair_in_fp8_is_one_kernel(machine):
    op = replace(OPS["fp8"], bias=True)
    gate, up = (op.tensors(40, 272, 208, machine.device) for _ in range(2))
    up |= {role: gate[role] for role in ("a", "scale_a")}
    with inductor.patch(cutlass_tune_fuse_epilogues="always"):
        compiled = torch.compile(lambda x, y: F.silu(by_name(op)(x)) * by_name(op)(y), mode=MODE)
        expected = F.silu(op.exact(gate).bfloat16().double()) * op.exact(up).bfloat16().double()
        assert_matches(compiled(gate, up), expected, roundings=2)
    (name,) = machine.launched(compiled, gate, up)
    assert "_e4m3_" in name
    assert "_gated_" in name


def test_calls_that_differ_only_in_precision_share_no_decision(machine):
    tensors = OPS["fp8"].tensors(40, 272, 208, machine.device)
    variants = [replace(OPS["fp8"], **x) for x in ({}, {"fast": True}, {"out": torch.float16})]
    launched = []
    for op in variants:
        torch.compiler.reset()
        compiled = torch.compile(by_name(op), mode=MODE)
        op.assert_right(compiled(tensors), tensors)
        launched += machine.launched(compiled, tensors)
    assert [decision.source for decision in tune.decisions()] == ["tuned"] * 3
    assert len(set(launched)) == 3


@pytest.mark.parametrize("after", [lambda y: y, torch.relu], ids=["plain", "relu"])
def test_float32_is_ours_only_while_tf32_is_allowed(machine, after):
    a, b = OPS["tf32"].tensors(40, 272, 208, machine.device, exact=False).values()
    compiled = torch.compile(lambda a, b: after(a @ b), mode=MODE)
    compiled(a, b)
    assert len(machine.launched(compiled, a, b)) == 1
    with tf32(allowed=False):
        assert_matches(compiled(a, b), after(a.double() @ b.double()))
        assert machine.launched(compiled, a, b) == set()
    assert "only as TF32" in tune.decisions()[-1].reason


@pytest.mark.parametrize(
    ("name", "change", "reason"),
    [
        ("int8", lambda x: {"b": x["b"].contiguous()}, "B is not contiguous along K"),
        ("tf32", lambda x: {"a": x["a"].T.contiguous().T}, "A is not contiguous along K"),
        ("int8", lambda x: {"a": x["a"][:, :200].clone(), "b": x["b"][:200]}, "multiple of 16"),
    ],
)
def test_layouts_that_are_left_to_the_library(machine, name, change, reason):
    op, tensors = OPS[name], OPS[name].tensors(64, 272, 208, machine.device)
    tensors |= change(tensors)
    op.assert_right(torch.compile(by_name(op), mode=MODE)(tensors), tensors)
    (decision,) = tune.decisions()
    assert decision.source == "skipped"
    assert reason in decision.reason


def test_an_fp8_output_agrees_with_the_library(machine):
    op = replace(OPS["fp8"], out=E4M3, per_row=False)
    tensors = op.tensors(64, 272, 208, machine.device)
    tensors["scale_a"].fill_(0.5), tensors["scale_b"].fill_(2)  # so that sums are exact
    compiled = torch.compile(by_name(op), mode=MODE)
    assert torch.equal(compiled(tensors).float(), by_name(op)(tensors).float())
    assert machine.launched(compiled, tensors)
