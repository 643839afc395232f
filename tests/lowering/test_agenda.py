"""A graph is tuned as a whole: the heaviest problem first, and each as widely as it deserves."""

import pytest
import torch
from torch._inductor import config as inductor
from torch._inductor.select_algorithm import TritonTemplate

import torch_cutlass_tune as tune
from tests.helpers import H100
from torch_cutlass_tune.core.problem import Problem
from torch_cutlass_tune.lowering.backends import DEFAULT_LIST
from torch_cutlass_tune.profiler import bench, stage
from torch_cutlass_tune.search.shares import Shares
from torch_cutlass_tune.system import deadline
from torch_cutlass_tune.tuning import processes, tuner

from .test_compile import MODE

K = 256


def layers(x, weights):
    """Each has its own input, so that they are not joined."""
    return [x[place] @ w.T for place, w in enumerate(weights)]


@pytest.fixture
def run(stand_in):
    def run(*widths, function=layers, **settings):
        """The decision for each width, and the widths in the order in which they were searched."""
        torch.compiler.reset()
        tune.decisions(reset=True)
        tune.stats(reset=True)
        order, before = [], stand_in.worker.before

        def note(called, *arguments):
            order.extend([arguments[0].problem.n] if called is stage.set_up else [])
            before(called, *arguments)

        stand_in.worker.before = note
        x = [torch.randn(16, K).bfloat16() / 4 for _ in widths]
        weights = [torch.randn(n, K).bfloat16() / 4 for n in widths]
        usual = {"cutlass_max_profiling_configs": None, "fx_graph_cache": False}
        with inductor.patch(usual | settings):
            actual = torch.compile(function, mode=MODE)(x, weights)
        stand_in.worker.before = before
        torch.testing.assert_close(actual, function(x, weights), rtol=0.02, atol=0.02)
        return {d.problem.n: d for d in tune.decisions()}, order

    return run


def timed(decisions):
    return {width: len(decision.measured) for width, decision in decisions.items()}


def test_the_heaviest_comes_first_and_a_negligible_one_gets_one_candidate(run):
    decisions, order = run(8, 512, 8192, 128)
    assert order == [8192, 512, 128, 8]
    assert timed(decisions) == {8192: 24, 512: 8, 128: 4, 8: 1}
    assert [decision.budget for decision in decisions.values()] == [1, 8, None, 4]
    assert {decision.winner for decision in decisions.values()} == {"cutlass"}


def test_only_a_narrowed_search_has_a_brief_runoff(run, monkeypatch):
    timed, made = [], bench.GpuBench
    monkeypatch.setattr(bench, "GpuBench", lambda x, *rest: timed.append(x) or made(x, *rest))
    run(512, 8192)
    assert [workload.sampling.final_us for workload in timed] == [3000, 1500]


def test_a_problem_weighs_as_often_as_it_occurs(run):
    assert run(1024, *[512] * 3)[1] == [512, 1024]


def test_fused_and_plain_problems_are_in_one_order(run, stand_in):
    def function(x, weights):
        return [y.relu() if y.shape[1] == 1024 else y for y in layers(x, weights)]

    stand_in.bound_us = 8.0
    decisions, order = run(256, 1024, 4096, function=function)
    assert (order, decisions[1024].fused) == ([4096, 1024, 256], ("relu",))


@pytest.mark.parametrize(
    ("settings", "count"),
    [
        ({"cutlass_max_profiling_configs": 10}, 10),
        ({"cutlass_tune_level": 3, "cutlass_tune_families": ["cute"]}, None),
    ],
    ids=["a cap", "level 3"],
)
def test_a_search_that_the_user_has_sized_is_not_narrowed(run, settings, count):
    decisions, order = run(128, 4096, **settings)
    assert order == [4096, 128]
    assert [decision.budget for decision in decisions.values()] == [None, None]
    assert min(timed(decisions).values()) >= (count or 16)


def test_a_total_limit_leaves_the_lightest_untuned(run, stand_in, monkeypatch):
    monkeypatch.setattr(deadline, "_spent_s", 0.0)
    decide = tuner.decide

    def slowly(*arguments):
        monkeypatch.setattr(deadline, "_spent_s", deadline._spent_s + 600)
        return decide(*arguments)

    monkeypatch.setattr(tuner, "decide", slowly)
    decisions, _ = run(16, 1024, 64, 2048, cutlass_tune_total_time_limit_s=1000)
    assert {width for width, d in decisions.items() if d.source == "tuned"} == {1024, 2048}


def test_a_narrow_search_goes_on_where_its_problem_matters_more_and_serves_where_less(run):
    assert timed(run(512, 8192)[0])[512] == 8
    wide = run(512, cutlass_tune_on_miss="error")[0][512]
    assert (wide.source, len(wide.measured)) == ("stored", 8)

    wide = run(512)[0][512]
    assert (wide.source, wide.budget) == ("tuned", None)
    assert tune.stats().timings == len(wide.measured) - 8 > 0

    decisions, order = run(512, 8192)
    assert (order, decisions[512].measured) == ([], wide.measured)


def test_all_builds_start_before_anything_is_timed_and_a_fusions_gemm_comes_last(
    run, stand_in, monkeypatch
):
    def function(x, weights):
        return [y.relu() if y.shape[1] == 2048 else y for y in layers(x, weights)]

    def start_and_note(self, candidates):
        events.append(str(self._workload.problem).split(" ", 1)[1])
        start(self, candidates)

    events, start = [], tuner.Tuning._start
    monkeypatch.setattr(tuner.Tuning, "_start", start_and_note)
    stand_in.worker.before = lambda *_: events.append("time")
    run(128, 2048, function=function)
    heavy, light = (f"16x{width}x{K} bfloat16" for width in (2048, 128))
    assert events[:4] == [f"{heavy} + relu", light, heavy, "time"]


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64], ids=str)
def test_a_dtype_that_is_never_tuned_takes_the_stock_path(dtype, stand_in):
    x = torch.ones(64, 64, dtype=dtype)
    with inductor.patch(max_autotune_gemm_backends=DEFAULT_LIST):
        assert torch.equal(torch.compile(torch.mm, mode=MODE)(x, x), x @ x)
    assert [decision.source for decision in tune.decisions()] == ["skipped"]


def test_a_stride_that_changes_does_not_change_the_share():
    shares, heavy, light = Shares(), Problem.linear(512, 4096, 512), Problem.linear(512, 64, 512)
    for problem in (heavy, light):
        shares.add(problem)
    assert shares.of(heavy) + shares.of(light) == pytest.approx(1)
    assert shares.of(Problem.linear(512, 64, 512, bias=True)) == shares.of(light)
    assert Shares().of(light) == 1


@pytest.mark.parametrize(
    ("settings", "starts"),
    [({}, True), ({"cutlass_tune_level": 0}, False), ({"cutlass_tune_enabled": False}, False)],
)
def test_the_helpers_start_at_a_miss_of_the_graph_cache(settings, starts, stand_in, monkeypatch):
    events = []
    monkeypatch.setattr(processes.pool, "warm_up", lambda source: events.append("compiler"))
    monkeypatch.setattr(stand_in.worker, "warm_up", lambda: events.append("worker"))
    monkeypatch.setattr("torch_cutlass_tune.system.devices.gpu_in_use", lambda: H100)
    for expected in ({"compiler", "worker"} if starts else set(), set()):  # a miss, then a hit
        torch.compiler.reset()
        events.clear()
        with inductor.patch(settings):
            torch.compile(lambda x: x + 1, mode=MODE)(torch.ones(8))
        assert set(events) == expected


@pytest.mark.parametrize(
    ("size", "settings", "competes", "is_written"),
    [
        (1024, {}, False, False),
        (1024, {"cutlass_tune_level": 1}, False, False),
        (64, {}, True, True),
        (1024, {"cutlass_tune_level": 3, "cutlass_tune_families": ["cute"]}, True, True),
        (1024, {"max_autotune_gemm_backends": "ATEN,TRITON"}, True, True),
        (1024, {"max_autotune_gemm_backends": "ATEN,TRITON,CPP,CUTLASS"}, True, True),
    ],
)
def test_triton_competes_only_where_it_may_win_or_was_asked_for(
    size, settings, competes, is_written, lower, monkeypatch
):
    written, generate = [], TritonTemplate.generate
    monkeypatch.setattr(
        TritonTemplate, "generate", lambda *a, **k: written.append(a) or generate(*a, **k)
    )
    settings = {"max_autotune_gemm_backends": DEFAULT_LIST} | settings
    lower(torch.mm, cutlass=8, aten=10, triton=7, size=size, **settings)
    (decision,) = tune.decisions()
    assert (decision.winner, bool(written)) == ("triton" if competes else "cutlass", is_written)


@pytest.mark.parametrize(
    "settings",
    [
        {"cutlass_tune_on_miss": "fallback"},
        {"cutlass_tune_total_time_limit_s": 0},
        {"cutlass_max_profiling_configs": 0},
    ],
    ids=str,
)
def test_a_gemm_that_we_skip_keeps_tritons_templates(settings, lower, monkeypatch):
    def triton_is_fastest(self, choices, *_, **__):
        return {choice: 1.0 if "triton" in choice.name else 2.0 for choice in choices}

    monkeypatch.setattr(
        "torch._inductor.select_algorithm.AlgorithmSelectorCache.lookup", triton_is_fastest
    )
    settings = settings | {"max_autotune_gemm_backends": DEFAULT_LIST}
    assert "def triton_tem_" in lower(torch.mm, cutlass=8, aten=10, triton=9, size=1024, **settings)
