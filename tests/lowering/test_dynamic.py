"""GEMMs with symbolic shapes through torch.compile."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo import decorators
from torch._inductor import config as inductor
from torch._inductor.compile_fx import compile_fx
from torch._inductor.utils import run_and_get_code
from torch.fx.experimental import _config as shapes

import torch_cutlass_tune as tune
from tests.helpers import (
    STOCK_FAILS_ON_A_SCALAR_BIAS,
    assert_matches,
    carve_out,
    our_kernels_profiled,
)
from torch_cutlass_tune.build import pool
from torch_cutlass_tune.build.toolchain import Toolchain
from torch_cutlass_tune.core.settings import Settings
from torch_cutlass_tune.runtime import library
from torch_cutlass_tune.runtime.gemm import Gemm
from torch_cutlass_tune.search import gaps

from .test_compile import MODE, new

BUCKETS = [16, 256]


@pytest.fixture(autouse=True)
def _few_buckets():
    with inductor.patch(cutlass_tune_dynamic_buckets=BUCKETS):
        yield


def linear(x, w, bias=None):
    return F.linear(x, w, bias)


def check(compiled, function, *inputs):
    assert_matches(compiled(*inputs), function(*(x.double() for x in inputs)))


def serving():
    return torch.compiler.set_stance("fail_on_recompile")


def tuned(axis="m"):
    return [getattr(decision.problem, axis) for decision in tune.decisions()]


def kernel_for(size, axis="m"):
    decisions = tune.decisions()
    served = next((d for d in decisions if size <= getattr(d.problem, axis)), decisions[-1])
    return served.candidate.kernel


@pytest.mark.parametrize("how", ["oblivious", "unbacked"])
def test_one_graph_serves_every_m_with_no_build_or_timing(machine, how):
    x, w = machine.new(4096, 64), machine.new(72, 64)
    (decorators.mark_unbacked if how == "unbacked" else torch._dynamo.mark_dynamic)(x, 0)
    compiled = torch.compile(linear, mode=MODE)
    with shapes.patch(backed_size_oblivious=how == "oblivious"):
        check(compiled, linear, x, w)
    before = tune.stats()
    assert tuned() == [16, 256, 4096 if how == "oblivious" else 1024]
    with serving():
        for m in (1, 7, 16, 17, 100, 1000, 20000):
            x = machine.new(m, 64)
            check(compiled, linear, x, w)
            assert machine.launched(compiled, x, w) == {kernel_for(m)}
    assert tune.stats() == before


def test_no_rows_at_all(machine):
    x, w = machine.new(40, 64), machine.new(72, 64)
    decorators.mark_unbacked(x, 0)
    compiled = torch.compile(linear, mode=MODE)
    check(compiled, linear, x, w)
    assert compiled(machine.new(0, 64), w).shape == (0, 72)


def test_a_size_that_torch_finds_to_vary(machine, family):
    compiled, w = torch.compile(linear, mode=MODE), machine.new(72, 64)
    for m in (40, 100):
        tune.decisions(reset=True)
        check(compiled, linear, machine.new(m, 64), w)
    assert tuned() == [16, 100, 256]
    with serving():
        for m in (7, 20000):
            check(compiled, linear, x := machine.new(m, 64), w)
            assert machine.launched(compiled, x, w) == {kernel_for(m)}
    assert all(family in decision.candidate.kernel for decision in tune.decisions())


def test_every_size_is_symbolic(machine):
    def function(bias, a, b):
        return torch.baddbmm(bias, a, b, alpha=0.5)

    compiled = torch.compile(function, mode=MODE, dynamic=True)
    for turn, (batch, m, n, k) in enumerate([(3, 40, 72, 64), (2, 5, 8, 2048), (9, 700, 264, 8)]):
        inputs = machine.new(n), machine.new(batch, m, k), machine.new(batch, k, n)
        with serving() if turn else torch.compiler.set_stance("default"):
            check(compiled, function, *inputs)
            assert machine.launched(compiled, *inputs) == {kernel_for(m)}


def test_alignment_is_checked_at_each_call(machine):
    compiled = torch.compile(linear, mode=MODE, dynamic=True)
    check(compiled, linear, machine.new(40, 64), machine.new(72, 64))
    with serving():
        for n, k, is_ours in ((72, 1023, False), (1001, 64, False), (80, 1024, True)):
            inputs = machine.new(40, k), machine.new(n, k)
            assert_matches(compiled(*inputs), linear(*(x.double() for x in inputs)), roundings=2)
            assert bool(machine.launched(compiled, *inputs)) == is_ours


def test_an_offset_that_varies(machine):
    def function(x, w, start):
        return F.linear(x[:, start : start + 64], w)

    compiled = torch.compile(function, mode=MODE, dynamic=True)
    x, w = machine.new(40, 200), machine.new(72, 64)
    for start in (8, 3, 16):
        assert_matches(compiled(x, w, start), function(x.double(), w.double(), start))
        assert bool(machine.launched(compiled, x, w, start)) == (start % 8 == 0)


@pytest.mark.parametrize(
    "shape", ["n", "1n", "m1", "mn", pytest.param("", marks=STOCK_FAILS_ON_A_SCALAR_BIAS)]
)
def test_each_broadcast_of_the_bias(machine, family, shape):
    def function(bias, a, b):
        return torch.addmm(bias, a, b, beta=2)

    compiled = torch.compile(function, mode=MODE, dynamic=True)
    k = 3520 if machine.device == "cuda" else 64
    for m in (256, 7, 300):
        bias = machine.new(*({"m": m, "n": 2048, "1": 1}[size] for size in shape))
        inputs = bias, machine.new(m, k), machine.new(2048, k).T
        check(compiled, function, *inputs)
        assert machine.launched(compiled, *inputs) == {kernel_for(m)}


def test_training_varies_k_in_the_weight_s_gradient(machine):
    layer = torch.nn.Linear(64, 72, bias=False, device=machine.device, dtype=torch.bfloat16)
    compiled = torch.compile(layer, mode=MODE, dynamic=True)
    for batch, length in ((4, 10), (3, 111), (2, 3)):
        x = machine.new(batch, length, 64).requires_grad_()
        dy = machine.new(batch, length, 72)
        dx, dw = torch.autograd.grad(compiled(x), (x, layer.weight), dy)
        assert_matches(dx, dy.double() @ layer.weight.double())
        assert_matches(dw, dy.double().flatten(0, 1).T @ x.double().flatten(0, 1))
    assert {decision.winner for decision in tune.decisions()} == {"cutlass"}
    assert sum("for K up to" in decision.reason for decision in tune.decisions()) == 3
    with torch.no_grad():
        compiled(x)
        assert machine.launched(compiled, x)


@pytest.mark.gpu
@pytest.mark.usefixtures("enabled")
def test_under_cuda_graphs():
    w = new(72, 64).cuda()
    compiled = torch.compile(linear, mode="max-autotune", dynamic=True)
    with inductor.patch(max_autotune_gemm_backends="CUTLASS", cutlass_max_profiling_configs=1):
        for m in (40, 7, 300) * 3:  # warms up, records, then replays
            check(compiled, linear, x := new(m, 64).cuda(), w)
    assert our_kernels_profiled(lambda: compiled(x, w)) == {kernel_for(300)}


@pytest.mark.nvcc
def test_rows_that_need_a_larger_stream_k_workspace(machine):
    w = machine.new(512, 2048)
    compiled = torch.compile(linear, mode=MODE, dynamic=True)
    settings = {
        "cutlass_tune_families": ["collective"],
        "cutlass.cutlass_op_allowlist_regex": "128x128x64_1x1_stream_k",
        "cutlass_tune_dynamic_buckets": [],
    }
    with inductor.patch(settings):
        for m in (100, 300, 1100, 7):
            check(compiled, linear, x := machine.new(m, 2048), w)
            assert machine.launched(compiled, x, w) == {kernel_for(m)}
    assert tune.decisions()[0].candidate.split > 1


def compiled_for(x, w, **bounds):
    torch._dynamo.mark_dynamic(x, 0, **bounds)
    compiled = torch.compile(linear, mode=MODE)
    check(compiled, linear, x, w)
    return compiled


def test_buckets_stay_within_the_symbol_s_range(stand_in):
    with inductor.patch(cutlass_tune_dynamic_buckets=[8, 64, 256, 1024]):
        compiled_for(new(40, 64), new(72, 64), min=20, max=200)
    assert tuned() == [40, 64, 200]


def test_a_bucket_that_would_take_gigabytes_is_left_out(stand_in):
    with inductor.patch(cutlass_tune_dynamic_buckets=[16, 2**30]):
        compiled_for(new(40, 64), new(72, 64))
    assert tuned() == [16, 40]


def test_each_size_goes_to_the_winner_of_its_bucket(stand_in):
    stand_in.time_of = lambda candidate: 5.0 if "_16x" in candidate.kernel else 20.0
    compiled = compiled_for(new(40, 64), w := new(72, 64))
    assert [d.winner for d in tune.decisions()] == ["cutlass", "aten", "aten"]
    assert tune.decisions()[0].reason.startswith("for M up to 16: ")
    for m in (2, 16, 17, 5000):
        check(compiled, linear, x := new(m, 64), w)
        assert len(stand_in.launches_of(lambda x=x: compiled(x, w))) == (m <= 16)


def test_sizes_far_from_any_that_was_tuned_go_to_the_library(stand_in):
    compiled = torch.compile(linear, mode=MODE, dynamic=True)
    for m, n, is_ours in ((40, 72, 1), (40, 144, 1), (40, 152, 0), (512, 72, 1), (513, 72, 0)):
        check(compiled, linear, *(inputs := (new(m, 64), new(n, 64))))
        assert len(stand_in.launches_of(lambda inputs=inputs: compiled(*inputs))) == is_ours


def test_the_library_is_called_directly_if_it_wins_every_bucket(stand_in):
    stand_in.ours_us = 20.0
    _, (code,) = run_and_get_code(
        torch.compile(linear, mode=MODE, dynamic=True), new(40, 64), new(72, 64)
    )
    assert "extern_kernels.mm(" in code
    assert ".Gemm(" not in code


def test_no_guard_is_added(stand_in):
    def guards(**options):
        found = []

        def backend(module, inputs):
            compiled = compile_fx(module, inputs, config_patches={"max_autotune": True, **options})
            shape_env = next(x for x in inputs if isinstance(x, torch.SymInt)).node.shape_env
            found.extend([[str(g.expr) for g in shape_env.guards], dict(shape_env.var_to_range)])
            return compiled

        torch.compiler.reset()
        torch.compile(linear, backend=backend, dynamic=True)(new(3, 40, 64), new(72, 64), new(72))
        return found

    assert guards() == guards(cutlass_tune_enabled=False)
    assert {decision.winner for decision in tune.decisions()} == {"cutlass"}


def test_a_cached_graph_dispatches_and_lists_its_buckets(stand_in):
    for source in ("tuned", "stored"):
        torch.compiler.reset()
        torch._inductor.codecache.PyCodeCache.cache_clear()
        tune.decisions(reset=True)
        compiled = compiled_for(x := new(40, 64), w := new(72, 64))
        assert [decision.source for decision in tune.decisions()] == [source] * 3
    assert len(stand_in.launches_of(lambda: compiled(x, w))) == 1


def test_what_is_kept_for_each_size_is_bounded(stand_in, monkeypatch):
    monkeypatch.setattr("torch_cutlass_tune.runtime.gemm._MAX_BOUND", 4)
    made, init = [], Gemm.__init__
    monkeypatch.setattr(Gemm, "__init__", lambda self, spec: made.append(self) or init(self, spec))
    compiled = compiled_for(new(41, 64), w := new(72, 64))
    for m in range(2, 20):
        check(compiled, linear, new(m, 64), w)
    with carve_out(8):
        check(compiled, linear, new(19, 64), w)
    assert 0 < len(made[-1]._bound) <= 4


def test_a_size_that_is_undefined_for_small_values_of_its_symbol(stand_in):
    def windows(x, w):
        return torch.bmm(x.view(x.shape[0] // 32, -1, 64), w)

    compiled = torch.compile(windows, mode=MODE, dynamic=True)
    check(compiled, windows, x := new(96, 64), w := new(3, 64, 72))
    assert len(stand_in.launches_of(lambda: compiled(x, w))) == 1


def test_a_size_that_depends_on_data_is_the_one_in_buckets(stand_in):
    def function(x, y, mask):
        return x[mask].T @ y[mask]

    x, y, mask = new(50, 64), new(50, 72), torch.arange(50) % 3 > 0
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = torch.compile(function, mode=MODE, dynamic=True)
        assert_matches(compiled(x, y, mask), function(x.double(), y.double(), mask))
    assert tuned("k") == [16, 256, 1024]
    assert len(stand_in.launches_of(lambda: compiled(x, y, mask))) == 1


def test_two_sizes_without_an_example_make_no_huge_bucket(stand_in):
    x = new(3, 5, 64)
    decorators.mark_unbacked(x, [0, 1])
    check(torch.compile(linear, mode=MODE), linear, x, new(72, 64))
    assert tuned() == [16, 256, 1024]


def buckets_for(rows, **changes):
    torch.compiler.reset()
    tune.decisions(reset=True)
    torch._dynamo.mark_dynamic(x := new(rows, 64), 0)
    with inductor.patch(fx_graph_cache=False, **changes):
        torch.compile(linear, mode=MODE)(x, new(72, 64))
    return tuned()


def test_a_decision_among_other_rivals_gives_the_first_size_no_bucket(stand_in, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(library, "can_run", lambda _: False)
        assert 48 in buckets_for(48)
    buckets_for(256)
    assert buckets_for(48, cutlass_tune_on_miss="error") == BUCKETS


@pytest.mark.parametrize("level", [0, 2])
def test_another_toolchains_decision_gives_the_first_size_a_bucket_only_at_level_0(
    stand_in, monkeypatch, level
):
    with monkeypatch.context() as earlier:
        earlier.setattr(pool, "find_toolchain", lambda: Toolchain((13, 0), (), "another"))
        buckets_for(48)
    buckets_for(256)
    strict = {"cutlass_tune_on_miss": "error", "cutlass_tune_level": level}
    assert buckets_for(48, **strict) == (BUCKETS if level else [16, 48, 256])
    buckets_for(48)
    assert buckets_for(48, **strict) == [16, 48, 256]


def test_others_take_the_gaps_between_default_buckets(stand_in, monkeypatch):
    def stretches(smaller, own, *_, allows_aten):
        kernels[own.problem.m] = [own.candidate]
        return [(40, own), (50, None), (55, smaller[0])] if own.problem.m == 64 else []

    kernels = {}
    monkeypatch.setattr(gaps, "stretches", stretches)
    compiled, (x, w) = torch.compile(linear, mode=MODE), (new(16, 64), new(64, 64))
    torch._dynamo.mark_dynamic(x, 0, min=2, max=100)
    with inductor.patch(cutlass_tune_dynamic_buckets=list(Settings.buckets)):
        compiled(x, w)
        with serving():
            for m, bucket in {40: 64, 41: None, 50: None, 51: 16, 55: 16, 56: 64}.items():
                check(compiled, linear, x := new(m, 64), w)
                assert stand_in.launches_of(lambda x=x: compiled(x, w)) == kernels.get(bucket, [])
    assert kernels[16] != kernels[64]
