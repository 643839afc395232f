"""Block-scaled fp8, `F.scaled_mm` and fp8 outputs, through torch.compile."""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config as inductor

import torch_cutlass_tune as tune
from tests.ops import BLOCK_OPS, E4M3, OPS, block_scaled

from .cases import MODE
from .checks import assert_as_exact, assert_ours_run, error

M, N, K = 24, 256, 512
BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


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
