"""Through torch.compile, with the CPU stand-in."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config as inductor
from torch._inductor.utils import fresh_cache

import torch_cutlass_tune as tune
from torch_cutlass_tune import store
from torch_cutlass_tune.lowering.fusion.alternatives import Alternative
from torch_cutlass_tune.profiler.screen import WorkerScreen
from torch_cutlass_tune.system import deadline
from torch_cutlass_tune.tuning import tuner

from ..stand_in import Launcher
from .cases import MODE, Compiles, fused
from .chains import assert_agrees


class TestForced(Compiles):
    device = "cpu"

    @pytest.fixture
    def backend(self, stand_in):
        self.launched = lambda call: {c.kernel for c in stand_in.launches_of(call)}


def bias_relu(x, w, b):
    return F.linear(x, w, b).relu()


def is_fused(candidate):
    return "_fused_" in candidate.kernel or "_gated_" in candidate.kernel


@pytest.fixture
def run(stand_in):
    def run(function=bias_relu, *, fused_us=4.0, plain_us=5.0, **settings):
        """Whether each of our kernels that one call launches is fused. The library takes 10 us."""
        torch.compiler.reset()
        tune.decisions(reset=True)
        tune.stats(reset=True)
        stand_in.time_of = lambda candidate: fused_us if is_fused(candidate) else plain_us
        inputs = [torch.randn(shape).bfloat16() for shape in ((40, 64), (72, 64), (72,))]
        with inductor.patch(fx_graph_cache=False, **settings):
            compiled = torch.compile(function, mode=MODE)
            assert_agrees(compiled(*inputs), function, inputs)
        return list(map(is_fused, stand_in.launches_of(lambda: compiled(*inputs))))

    return run


def alternatives():
    (decision,) = tune.decisions()
    return {(f.name if "+" in f.name else "fused"): f.time_us for f in decision.alternatives}


@pytest.mark.parametrize(
    ("fused_us", "plain_us", "winner", "launched"),
    [
        (4, 5, "cutlass", [True]),
        (6, 5, "cutlass", [False]),
        (9.95, 11, "aten", []),
        (9, 11, "cutlass", [True]),
    ],
)
def test_the_fastest_whole_alternative_is_lowered(run, fused_us, plain_us, winner, launched):
    assert run(fused_us=fused_us, plain_us=plain_us) == launched
    (decision,) = tune.decisions()
    assert (decision.winner, bool(decision.fused)) == (winner, launched == [True])
    assert alternatives() == {
        "fused": fused_us,
        "cutlass + pointwise": plain_us,
        "aten + pointwise": 10,
    }
    assert ("not fused with add, relu" in decision.reason) == (launched != [True])
    assert (tune.stats().timings, tune.stats().fusions) == (6, launched == [True])


@pytest.mark.parametrize(("level", "is_enough"), [(1, True), (2, True), (3, False)])
def test_a_fused_kernel_that_beats_the_bound_needs_no_other_rival(
    level, is_enough, run, stand_in, monkeypatch
):
    compiled, compile_ = [], Alternative.compile
    monkeypatch.setattr(Alternative, "compile", lambda x: compiled.append(x) or compile_(x))
    stand_in.bound_us = 8.0
    settings = {"cutlass_tune_level": level, "cutlass_tune_families": ["cute"]}
    assert run(**settings) == [True]
    assert (alternatives() == {"fused": 4, "aten + one pass": 8}) == is_enough
    assert (tune.stats().timings, len(compiled)) == ((3, 0) if is_enough else (6, 2))
    for later in (settings, {"cutlass_tune_level": 0}):
        assert run(**later, cutlass_tune_on_miss="error") == [True]
        assert (tune.decisions()[0].source, tune.stats().timings) == ("stored", 0)


def test_the_bound_is_not_beaten_by_a_kernel_whose_launch_takes_longer(run, stand_in):
    stand_in.bound_us, stand_in.host_us = 8.0, 9.0
    assert run() == [True]
    assert alternatives()["aten + pointwise"] == 10


def test_a_total_limit_that_lasts_for_one_search_stores_one_in_each_run(run, monkeypatch):
    decide = tuner.decide

    def slowly(*arguments):
        monkeypatch.setattr(deadline, "_spent_s", deadline._spent_s + 60)
        return decide(*arguments)

    monkeypatch.setattr(tuner, "decide", slowly)
    for launched in ([False], [True]):
        monkeypatch.setattr(deadline, "_spent_s", 0.0)
        assert run(cutlass_tune_total_time_limit_s=50) == launched


def test_the_pause_before_each_ordinary_launch_is_taken_off_the_times(run, stand_in):
    stand_in.launch_gap_us = 1.0
    assert run(fused_us=4.5, plain_us=5) == [False]
    assert alternatives() == {"fused": 4.5, "cutlass + pointwise": 4, "aten + pointwise": 8}
    (decision,) = tune.decisions()
    assert {finalist.spaced_time_us for finalist in decision.alternatives} == {4.5, 4, 7}


def test_the_whole_decides_which_backend_runs_the_gemm(run, stand_in, monkeypatch):
    compile_alternative = Alternative.compile

    def slow_down_afterwards(self):
        compile_alternative(self)
        stand_in.time_of = lambda _: 20.0

    monkeypatch.setattr(Alternative, "compile", slow_down_afterwards)
    assert run(fused_us=20) == []
    (decision,) = tune.decisions()
    assert (decision.winner, decision.candidate) == ("aten", None)
    assert "the GEMM alone went to cutlass" in decision.reason


def test_a_norm_that_follows_runs_in_every_alternative(run, monkeypatch):
    bind, ran = Alternative._bind, {}

    def watched(self, *arguments):
        call = bind(self, *arguments)
        return lambda: ran.setdefault(self._backend, call())

    def with_norm(x, w, b):
        return F.layer_norm(bias_relu(x, w, b), (72,))

    monkeypatch.setattr(Alternative, "_bind", watched)
    assert run(with_norm) == [True]
    assert ran.keys() == {"cutlass", "aten", None}
    for (result,) in ran.values():
        torch.testing.assert_close(result, ran["aten"][0], atol=0.05, rtol=0.05)
    assert fused()[0].problem.epilogue.followed_by.startswith("var_mean ")

    run()
    assert fused()[0].source == "tuned"  # without the norm it is another contest


@pytest.mark.parametrize(
    "settings", [{"cutlass_tune_stock_fallback": False}, {"max_autotune_gemm_backends": "CUTLASS"}]
)
def test_without_the_stock_fallback_only_our_two_forms_compete(run, settings):
    assert run(fused_us=30, plain_us=20, **settings) == [False]
    assert alternatives() == {"fused": 30, "cutlass + pointwise": 20}


def test_always_skips_the_contest_and_false_never_fuses(run):
    assert run(fused_us=99, cutlass_tune_fuse_epilogues="always") == [True]
    assert (alternatives(), tune.stats().timings) == ({"fused": 99}, 3)
    assert run(cutlass_tune_fuse_epilogues=False) == [False]
    assert (alternatives(), tune.stats().timings) == ({}, 3)


@pytest.mark.parametrize("fused_us", [4, 6])
@pytest.mark.parametrize("level", [0, 2])
def test_a_stored_contest_is_served_without_timing_or_compiling_it(
    run, monkeypatch, fused_us, level
):
    launched, times = run(fused_us=fused_us), alternatives()
    monkeypatch.setattr(Alternative, "compile", lambda _: pytest.fail("compiled"))
    assert run(fused_us=99, cutlass_tune_level=level) == launched
    assert (alternatives(), tune.stats().timings) == (times, 0)
    assert tune.decisions()[0].source == "stored"


def test_a_miss_leaves_the_gemm_to_its_own_stored_decision(run):
    run(cutlass_tune_fuse_epilogues=False)
    assert run(cutlass_tune_level=0) == [False]
    assert "not fused with add, relu: it needs a decision" in tune.decisions()[0].reason
    with pytest.raises(Exception, match=r"bfloat16 \+ add, relu .* needs a decision"):
        run(cutlass_tune_on_miss="error")


def test_a_cached_graph_runs_its_fused_kernel_and_lists_it(stand_in):
    inputs = [torch.randn(shape).bfloat16() for shape in ((40, 64), (72, 64), (72,))]
    with inductor.patch(cutlass_tune_fuse_epilogues="always"):
        first = torch.compile(bias_relu, mode=MODE)(*inputs)
        (tuned,) = tune.decisions(reset=True)
        torch.compiler.reset()
        torch._inductor.codecache.PyCodeCache.cache_clear()
        compiled = torch.compile(bias_relu, mode=MODE)
        assert torch.equal(compiled(*inputs), first)
    assert stand_in.launches_of(lambda: compiled(*inputs)) == [tuned.candidate]
    assert [(d.source, d.fused, d.problem) for d in tune.decisions()] == [
        ("stored", tuned.fused, tuned.problem)
    ]


def test_equal_layers_and_the_gemm_alone_are_each_tuned_once_without_the_store(run):
    def layers(x, w, b):
        return bias_relu(x, w, b), bias_relu(x * 2, w, b)

    with fresh_cache():
        assert run(layers, fused_us=6) == [False, False]
    assert tune.stats().timings == 6


def test_a_gated_pair_that_loses_runs_as_two_gemms(run):
    def swiglu(x, w, b):
        return F.silu(F.linear(x, w)) * F.linear(x, -w)

    assert run(swiglu) == [True]
    assert run(swiglu, fused_us=6, autotune_local_cache=False) == [False, False]


def test_a_wrong_fused_kernel_is_rejected_and_the_gemm_is_tuned_alone(run, stand_in):
    stand_in.corrupt = lambda candidate, out: out[-1:].add_(1) if is_fused(candidate) else None
    assert run() == [False]
    (decision,) = tune.decisions()
    assert {failure.kind for failure in decision.failures} == {"wrong_result"}
    assert "not fused with add, relu: no CUTLASS candidate worked" in decision.reason


def test_a_fusion_is_not_kept_if_the_library_could_not_be_set_against_it(run, monkeypatch):
    monkeypatch.setattr("torch_cutlass_tune.lowering.fusion.alternatives.PyCodeCache", None)
    assert run() == [False]
    assert "ATen could not be timed: launch: Inductor could not" in tune.decisions()[0].reason


def test_the_collective_family_alone_says_why_it_does_not_fuse(run):
    assert run(cutlass_tune_families=["collective"]) == [False]
    assert "add 'cute' to cutlass_tune_families" in tune.decisions()[0].reason


def test_operands_that_arrive_misaligned_run_on_aten(run, monkeypatch, caplog):
    run()
    monkeypatch.setattr(Launcher, "bind", lambda *_: None)
    torch._inductor.codecache.PyCodeCache.cache_clear()
    assert run() == []
    assert "+ add, relu runs on ATen" in caplog.text


@pytest.mark.parametrize("step", ["mul 0 9", "side 7", "system 0", "constant x)", ""])
def test_an_entry_with_a_damaged_epilogue_is_a_miss(run, cache_dir, step):
    run(cutlass_tune_fuse_epilogues="always")
    (path,) = (cache_dir / "decisions").glob("*/*.json")
    fields = json.loads(path.read_text())
    assert store.read(path).decision.problem == fused()[0].problem
    fields["decision"]["problem"]["epilogue"]["steps"][2] = step
    path.write_text(json.dumps(fields))
    assert store.read(path) is None


def test_a_graph_that_cannot_be_read_is_tuned_unfused_with_a_warning(run, monkeypatch, caplog):
    monkeypatch.setattr("torch_cutlass_tune.lowering.fusion.find_regions", lambda *_, **__: 1 / 0)
    assert run() == [False]
    assert "nothing in it is fused into a GEMM: ZeroDivisionError" in caplog.text


@pytest.fixture
def haste(monkeypatch):
    close = WorkerScreen.close

    def hindered_unless_fused(screen):
        screen.was_hindered = screen._workload.problem.epilogue is None
        close(screen)

    monkeypatch.setattr(WorkerScreen, "close", hindered_unless_fused)


def test_a_fusion_is_not_stored_if_its_rival_was_tuned_in_haste(run, haste, cache_dir):
    assert run() == [True]
    assert store.files(cache_dir) == []


def test_nor_is_a_second_fusion_with_the_same_rival(stand_in, haste, cache_dir):
    def both(x, w, b, y, v, c):
        return bias_relu(x, w, b), F.linear(y, v, c).sigmoid()

    inputs = [torch.randn(shape).bfloat16() for shape in ((40, 64), (72, 64), (72,)) * 2]
    torch.compile(both, mode=MODE)(*inputs)
    assert store.files(cache_dir) == []
