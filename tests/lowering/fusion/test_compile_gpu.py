"""Through torch.compile, on the GPU."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, seed, settings
from torch._inductor import config as inductor
from torch._inductor.utils import run_and_get_code

import torch_cutlass_tune as tune
from tests.helpers import our_kernels_in, our_kernels_profiled
from torch_cutlass_tune.search.verdict import verdict

from . import models
from .cases import FORCED, MODE, Compiles, bias_gelu, fused
from .chains import assert_agrees, chains

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("enabled")]


def new(*shape):
    return torch.randn(shape, device="cuda").bfloat16()


class TestForced(Compiles):
    device = "cuda"
    launched = staticmethod(our_kernels_profiled)

    @pytest.fixture
    def backend(self):
        pass


@pytest.mark.parametrize("part", range(8))
def test_random_chains_agree_with_eager(part):
    @seed(part)
    @settings(max_examples=6)
    @given(chains())
    def check(chain):
        torch.compiler.reset()
        tune.decisions(reset=True)
        inputs = chain.inputs("cuda")
        with inductor.patch(**FORCED, fx_graph_cache=False):
            compiled = torch.compile(chain, mode=MODE, dynamic=False)
            assert_agrees(compiled(*inputs), chain, inputs)
        (decision,) = tune.decisions()
        assert not decision.failures
        assert our_kernels_in(lambda: compiled(*inputs)) == {decision.candidate.kernel}
        assert decision.fused

    check()


def with_a_norm(x, w, b, residual):
    return F.layer_norm(F.linear(x, w, b).relu() + residual, (512,))


def swiglu(x, gate, up):
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (bias_gelu, [(4, 512, 256), (1024, 256), (1024,)]),
        (with_a_norm, [(4, 512, 256), (512, 256), (512,), (4, 512, 512)]),
        (swiglu, [(4, 512, 256), (1024, 256), (1024, 256)]),
    ],
)
def test_every_alternative_is_timed_and_the_winner_is_what_runs(function, shapes):
    inputs = [new(*shape) / 4 for shape in shapes]
    state = torch.cuda.get_rng_state()
    with inductor.patch(cutlass_max_profiling_configs=2, max_autotune_gemm_backends="ATEN,TRITON"):
        compiled = torch.compile(function, mode=MODE)
        assert_agrees(compiled(*inputs), function, inputs)
    (decision,) = tune.decisions()
    names = {finalist.name for finalist in decision.alternatives}
    assert names >= {f"{backend} + pointwise" for backend in ("aten", "cutlass", "triton")}
    assert (len(names), tune.stats().timings) == (5, 4)
    ours = {decision.candidate.kernel} if decision.winner == "cutlass" else set()
    assert our_kernels_in(lambda: compiled(*inputs)) == ours
    assert torch.equal(torch.cuda.get_rng_state(), state)


def stacked_swiglu(x, both):
    gate, up = F.linear(x, both).chunk(2, -1)
    return F.silu(gate) * up


@pytest.mark.parametrize("beats_bound", [False, True])
@pytest.mark.parametrize(
    ("function", "shapes", "bound"),
    [
        (bias_gelu, [(4, 512, 512), (1024, 512), (1024,)], "aten + one pass"),
        (with_a_norm, [(4, 512, 512), (512, 512), (512,), (4, 512, 512)], "aten alone"),
        (swiglu, [(4, 512, 512), (1024, 512), (1024, 512)], "aten + one pass"),
        (stacked_swiglu, [(4, 512, 512), (2048, 512)], "aten + one pass"),
    ],
)
def test_the_alternatives_are_compiled_only_if_the_bound_holds(
    function, shapes, bound, beats_bound, monkeypatch
):
    def rigged(finalists):
        if bound not in {finalist.name for finalist in finalists}:
            return verdict(finalists)
        return next(f for f in finalists if (f.name != bound) == beats_bound), "rigged"

    monkeypatch.setattr("torch_cutlass_tune.search.runoff.verdict", rigged)
    inputs = [new(*shape) / 8 for shape in shapes]
    with inductor.patch(cutlass_max_profiling_configs=1):
        compiled = torch.compile(function, mode=MODE)
        assert_agrees(compiled(*inputs), function, inputs)
    (decision,) = tune.decisions()
    rivals = {form.name for form in decision.alternatives if "cutlass_tune" not in form.name}
    assert rivals == ({bound} if beats_bound else {"aten + pointwise", "cutlass + pointwise"})
    assert (tune.stats().timings, decision.failures) == (1 if beats_bound else 2, ())
    assert decision.fused or not beats_bound
    ours = {decision.candidate.kernel} if decision.winner == "cutlass" else set()
    assert our_kernels_in(lambda: compiled(*inputs)) == ours


@pytest.mark.parametrize("backend", ["cutlass", "aten", "triton"])
def test_an_unfused_form_that_wins_is_what_runs(backend, monkeypatch):
    def rigged(finalists):
        forms = [finalist for finalist in finalists if finalist.name == f"{backend} + pointwise"]
        return (forms[0], "rigged") if forms else verdict(finalists)

    monkeypatch.setattr("torch_cutlass_tune.search.runoff.verdict", rigged)
    inputs = new(64, 64), new(64, 64) / 8, new(64)
    with inductor.patch(cutlass_max_profiling_configs=1):
        compiled = torch.compile(bias_gelu, mode=MODE)
        actual, (code,) = run_and_get_code(compiled, *inputs)
    assert_agrees(actual, bias_gelu, inputs)
    (decision,) = tune.decisions()
    assert (decision.winner, decision.fused) == (backend, ())
    assert ("def triton_tem_" in code) == ("def triton_poi_" not in code) == (backend == "triton")
    ours = {decision.candidate.kernel} if backend == "cutlass" else set()
    assert our_kernels_in(lambda: compiled(*inputs)) == ours


def test_a_training_step_is_replayed_from_cuda_graphs():
    model, x = models.mlp("llama", 128).cuda().bfloat16(), new(2, 72, 128)
    with inductor.patch(FORCED):
        compiled = torch.compile(model, mode="max-autotune")
        for _ in range(4):
            torch.compiler.cudagraph_mark_step_begin()
            models.assert_trains_as_eager(model, compiled, x.normal_())
    launched = our_kernels_profiled(lambda: models.step(model, compiled, x))
    assert len(fused()) >= 2
    assert {decision.candidate.kernel for decision in fused()} <= launched
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize("checkpoint", [False, True])
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_peak_memory_does_not_rise_under_autocast(name, checkpoint):
    layers = torch.nn.ModuleList(models.mlp(name, 256) for _ in range(3)).cuda()
    x = torch.randn(8, 512, 256, device="cuda")

    def stack(x):
        for layer in layers:
            x = x + (models.checkpointed(layer) if checkpoint else layer)(F.rms_norm(x, (256,)))
        return x

    def peak(function):
        models.step(layers, function, x, autocast=True)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        models.step(layers, function, x, autocast=True)
        return torch.cuda.max_memory_allocated() - before

    unfused = peak(torch.compile(stack))
    with inductor.patch(FORCED):
        compiled = torch.compile(stack, options={"max_autotune_gemm": True})
        ours = peak(compiled)
    launched = our_kernels_profiled(lambda: models.step(layers, compiled, x, autocast=True))
    assert len(fused()) >= 3
    assert {decision.candidate.kernel for decision in fused()} <= launched
    assert ours <= unfused
