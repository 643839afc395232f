"""AOTInductor's packages and ``cpp_wrapper`` hold our kernels, and launch them without Python."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_cutlass_tune as tune

from .models import FORCED, OPTIONS, WIDTH, Decoder, assert_agrees, export, load, mlp

ON_GPU = pytest.mark.parametrize(
    "machine", [pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)


def check(machine, package, model, shapes, kinds):
    for shape in shapes:
        x = machine.new(*shape, WIDTH)
        assert_agrees(machine.run(package, x), model, x)
        kernels = machine.launched(package, x)
        assert all(any(kind in name for name in kernels) for kind in kinds), tune.summary()


def test_a_static_decoder_layer(machine, tmp_path):
    model = Decoder(machine.device)
    package = load(export(model, [machine.new(2, 8, WIDTH)], tmp_path, FORCED))
    check(machine, package, model, [(2, 8)], ["_joined_", "_gated_", "_bias_none"])
    assert any(decision.problem.has_statistics for decision in tune.decisions())
    assert tune.summary().covered > 0.5


def test_a_decoder_layer_of_any_batch_and_length(machine, tmp_path):
    model = Decoder(machine.device)
    package = load(export(model, [machine.new(3, 24, WIDTH)], tmp_path, FORCED, dynamic=(0, 1)))
    shapes = [(3, 24), (2, 3), (5, 77), (40, 50)]
    check(machine, package, model, shapes, ["_joined_", "_gated_", "_bias_none"])
    check(machine, package, model, [(1, 1), (1, 9)], ["_gated_"])


@ON_GPU
@pytest.mark.parametrize("dynamic", [(), (0,)], ids=["static", "dynamic"])
def test_an_mlp(machine, tmp_path, dynamic):
    model = mlp(machine.device)
    package = load(export(model, [machine.new(40, WIDTH)], tmp_path, FORCED, dynamic))
    rows = (1, 16, 17, 40, 129, 5000) if dynamic else (40,)
    check(machine, package, model, [(size,) for size in rows], ["_fused_", "_bias_row"])


def test_sizes_that_no_kernel_of_ours_takes_fall_back_and_another_gpu_is_refused(
    driver, stand_in, tmp_path, capfd
):
    model, x = mlp("cpu"), torch.randn(100, WIDTH, dtype=torch.bfloat16)
    stand_in.time_of = lambda _: 5.0 if stand_in.rows <= 16 else 50.0
    load_kernel = stand_in.load
    stand_in.load = lambda c, p: setattr(stand_in, "rows", p.m) or load_kernel(c, p)
    package = load(export(model, [x], tmp_path, OPTIONS, dynamic=(0,)))
    for rows, launches in ((9, 2), (100, 0), (0, 0)):
        assert_agrees(driver.run(package, x[:rows]), model, x[:rows])
        assert (
            len(stand_in.launches_of(lambda rows=rows: driver.run(package, x[:rows]))) == launches
        )

    driver.major.value = 8
    with pytest.raises(RuntimeError) as error:
        load(str(tmp_path / "model.pt2"))
    assert "a GPU of sm_90, and this GPU is sm_80" in str(error.value) + capfd.readouterr().err


def test_with_planned_memory_a_dynamic_model_is_tuned_unfused(driver, stand_in):
    model, x = mlp("cpu"), torch.randn(40, WIDTH, dtype=torch.bfloat16)
    torch._dynamo.mark_dynamic(x, 0)
    with torch._inductor.config.patch(cpp_wrapper=True, memory_planning=True), torch.no_grad():
        assert_agrees(driver.run(torch.compile(model, options=FORCED), x), model, x)
    assert {(x.winner, x.fused) for x in tune.decisions()} == {("cutlass", ())}


@ON_GPU
def test_a_dynamic_model_falls_back_on_the_gpu(machine, tmp_path):
    class Padded(nn.Module):
        def __init__(self):
            super().__init__()
            self.rows = nn.Parameter(machine.new(WIDTH, 64))

        def forward(self, x):
            y = x.T.contiguous()  # whose stride TMA can take only at some sizes
            return torch.cat([y.T @ self.rows, F.gelu(y.T @ x[:1].T.expand(-1, 64).tanh())], 1)

    model = Padded()
    package = load(export(model, [machine.new(64, WIDTH)], tmp_path, FORCED, dynamic=(0,)))
    check(machine, package, model, [(64,), (200,)], ["_fused_", "_bias_none"])
    assert_agrees(package(x := machine.new(61, WIDTH)), model, x)
    assert not machine.launched(package, x)


class Experts(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.weights = nn.Parameter(torch.randn(4, WIDTH, WIDTH).to(device, torch.bfloat16) / 11)
        self.register_buffer("codes", torch.randint(-99, 99, (64, WIDTH), device=device).char())
        self.scales = nn.Parameter(torch.rand(64).to(device, torch.bfloat16) / 99)

    def forward(self, x):
        ends = torch.arange(1, 5, device=x.device, dtype=torch.int32) * x.shape[0] // 4
        if x.dtype == torch.float64:
            y = torch.cat(
                [
                    a @ w.T
                    for a, w in zip(
                        x.tensor_split(ends[:3].cpu().long()), self.weights, strict=True
                    )
                ]
            )
        else:
            y = torch._grouped_mm(x, self.weights.mT, ends)
        return F.linear(y.relu(), self.codes.to(x.dtype)) * self.scales


def test_experts_and_a_quantised_weight(machine, tmp_path):
    model = Experts(machine.device)
    package = load(export(model, [machine.new(48, WIDTH)], tmp_path, FORCED, dynamic=(0,)))
    check(machine, package, model, [(48,), (300,)], ["_grouped_", "bf16s8_"])


@torch._inductor.config.patch(cpp_wrapper=True)  # as an option, torch 2.11 fails in the backward
def test_cpp_wrapper_trains_and_lists_a_cached_graphs_decisions(machine):
    def step(function, x):
        return torch.autograd.grad(function(x).sum(), model[0].weight)[0]

    def loss(x):
        return model(x).float().logsumexp(-1)

    model, x = mlp(machine.device), machine.new(400, WIDTH)
    for _ in ("compiles", "finds it in the cache"):
        torch.compiler.reset()
        tune.decisions(reset=True)
        compiled = torch.compile(loss, options=FORCED)
        actual = machine.run(lambda x, f=compiled: step(f, x), x)
        torch.testing.assert_close(actual, step(loss, x), rtol=0.05, atol=0.005)
        kernels = machine.launched(lambda x, f=compiled: step(f, x), x)
        assert kernels == {decision.candidate.kernel for decision in tune.decisions()}
        assert any(decision.problem.has_statistics for decision in tune.decisions())
