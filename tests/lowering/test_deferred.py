"""Contests against Triton's templates, on fake CUDA tensors: lowered and scheduled, never run."""

import itertools
import threading
from unittest.mock import Mock

import pytest
import torch
from torch._inductor import config as inductor
from torch._inductor.scheduler import Scheduler
from torch._inductor.select_algorithm import (
    AlgorithmSelectorCache,
    TritonTemplate,
    TritonTemplateCaller,
)

import torch_cutlass_tune as tune
from torch_cutlass_tune.lowering.gemm import deferred, seam
from torch_cutlass_tune.lowering.graph_state import NOT_FOR_RANKS
from torch_cutlass_tune.profiler.workload import Workload
from torch_cutlass_tune.tuning import job_store, tuner

from .fake_cuda import CALLS


def assert_lowered_to(backend, code):
    assert [name for name, call in CALLS.items() if call in code] == [backend]
    assert [decision.winner for decision in tune.decisions()] == [backend]


@pytest.mark.parametrize(
    ("times", "winner"),
    [
        ({"cutlass": 8, "aten": 10, "triton": 9}, "cutlass"),
        ({"cutlass": 9, "aten": 10, "triton": 8}, "triton"),
        ({"cutlass": 9.95, "aten": 10, "triton": 9.95}, "aten"),
    ],
)
def test_our_verdict_decides_what_is_lowered(lower, times, winner):
    assert_lowered_to(winner, lower(torch.mm, **times))


@pytest.mark.parametrize(("fused", "winner"), [(11, "triton"), (13, "cutlass")])
def test_triton_fuses_only_if_that_beats_our_gemm_plus_the_pointwise_kernel(lower, fused, winner):
    code = lower(lambda a, b: torch.mm(a, b).relu(), cutlass=8, aten=10, triton=9, fused=fused)
    assert_lowered_to(winner, code)
    assert ("fused into it" in tune.decisions()[0].reason) == (winner == "triton")


def test_a_template_that_is_far_behind_is_not_offered_for_fusion(lower):
    code = lower(lambda a, b: torch.mm(a, b).relu(), cutlass=8, aten=12, triton=10.5, fused=11)
    assert_lowered_to("cutlass", code)


def test_aten_runs_where_inductor_finds_a_layout_conflict_in_tritons_winner(lower, monkeypatch):
    monkeypatch.setattr(Scheduler, "_has_layout_conflict_for_template", lambda *_: True)
    code = lower(torch.mm, cutlass=80, aten=100, triton=5)
    assert [name for name, call in CALLS.items() if call in code] == ["aten"]


def test_without_the_stock_fallback_no_template_is_compiled_or_wins(lower, monkeypatch):
    monkeypatch.setattr(TritonTemplateCaller, "precompile", precompile := Mock())
    with inductor.patch(cutlass_tune_stock_fallback=False):
        code = lower(lambda a, b: torch.mm(a, b).relu(), cutlass=80, aten=10, triton=9, fused=1)
    assert_lowered_to("cutlass", code)
    precompile.assert_not_called()


def test_level_0_times_nothing_even_where_a_fusion_is_weighed(lower, monkeypatch):
    lower(lambda a, b: torch.mm(a, b).relu(), cutlass=8, aten=10, triton=9)
    tune.decisions(reset=True)
    monkeypatch.setattr(deferred.benchmarker, "benchmark_gpu", lambda _: pytest.fail("timed"))
    with inductor.patch(cutlass_tune_level=0):
        code = lower(lambda a, b: torch.mm(a, b).relu(), cutlass=80, aten=10, triton=9)
    assert_lowered_to("cutlass", code)


def two_problems(a, b):
    return torch.mm(torch.mm(a, b), b.T)


def test_all_templates_of_a_graph_are_compiled_together_before_the_first_contest(
    lower, monkeypatch
):
    compiled, contests = [], []
    two_at_once = threading.Barrier(2, timeout=60)
    tickets = itertools.count()
    decide = tuner.decide

    def precompile(template):
        if next(tickets) < 2:
            two_at_once.wait()
        compiled.append(template.kernel_hash_key())

    def counted_contest(plan, found, entered, *rest):
        contests.append((len(compiled), sum(rival.backend == "triton" for rival in entered)))
        return decide(plan, found, entered, *rest)

    monkeypatch.setattr(TritonTemplateCaller, "precompile", precompile)
    monkeypatch.setattr(tuner, "decide", counted_contest)
    with inductor.patch(compile_threads=2):
        lower(two_problems, cutlass=8, aten=10, triton=9)

    templates = sum(count for _, count in contests)
    assert [done for done, _ in contests] == [templates, templates]
    assert len(compiled) == len(set(compiled)) == templates > 2


def test_a_template_that_does_not_compile_leaves_the_contest_to_go_on(lower, monkeypatch):
    precompile = Mock(side_effect=RuntimeError("out of shared memory"))
    monkeypatch.setattr(TritonTemplateCaller, "precompile", precompile)
    assert_lowered_to("cutlass", lower(torch.mm, cutlass=8, aten=10, triton=9))
    assert precompile.call_count > 1


def test_a_stored_decision_compiles_no_template(lower, monkeypatch):
    precompile = Mock()
    monkeypatch.setattr(TritonTemplateCaller, "precompile", precompile)
    lower(torch.mm, cutlass=8, aten=10, triton=9)
    for_one_problem = precompile.call_count
    tune.decisions(reset=True)
    precompile.reset_mock()
    lower(two_problems, cutlass=8, aten=10, triton=9)
    assert tune.stats().store_hits == 1
    assert precompile.call_count == for_one_problem > 0


def test_a_stored_decision_is_lowered_without_free_memory(lower, monkeypatch):
    lower(lambda a, b: torch.mm(a, b).relu(), cutlass=8, aten=10, triton=9)
    tune.decisions(reset=True)
    monkeypatch.setattr(Workload, "make_sets", Mock(side_effect=torch.OutOfMemoryError))
    code = lower(lambda a, b: torch.mm(a, b).relu(), cutlass=8, aten=10, triton=9)
    assert_lowered_to("cutlass", code)
    assert tune.stats().store_hits == 1


def test_a_regex_that_leaves_no_kernel_leaves_stock_autotuning_on(lower, monkeypatch):
    def triton_is_fastest(self, choices, *_, **__):
        return {c: 1.0 if isinstance(c, TritonTemplateCaller) else 2.0 for c in choices}

    monkeypatch.setattr(AlgorithmSelectorCache, "lookup", triton_is_fastest)
    monkeypatch.setattr(AlgorithmSelectorCache, "make_precompile_fn", lambda *_, **__: lambda: {})
    with inductor.patch({"cutlass.cutlass_op_denylist_regex": "cutlass_tune"}):
        code = lower(torch.mm, cutlass=8, aten=10, triton=9)
    assert CALLS["triton"] in code
    assert "leave no kernel" in tune.decisions()[0].reason


def test_inductor_overrules_a_winner_neither_in_a_job_nor_at_level_0(lower):
    def code():
        tune.decisions(reset=True)
        return lower(lambda a, b: torch.mm(a, b).relu(), cutlass=8, aten=10, triton=9, fused=11)

    assert NOT_FOR_RANKS in code()
    with job_store.joined(torch.distributed.HashStore()):
        assert CALLS["cutlass"] in code()
    with tune.config.patch(cutlass_tune_level=0):
        assert CALLS["cutlass"] in code()


@pytest.mark.parametrize(("size", "is_generated"), [(64, False), (63, True)])
def test_a_dynamic_gemm_gets_tritons_templates_only_if_we_cannot_run_it(
    lower, monkeypatch, size, is_generated
):
    offered, pick = [], seam.templates_to_generate
    monkeypatch.setattr(
        seam, "templates_to_generate", lambda *x: offered.extend(pick(*x)) or offered[:1]
    )
    code = lower(torch.mm, cutlass=1, aten=2, triton=3, size=size, dynamic=True)
    assert any(isinstance(x, TritonTemplate) for x in offered) == is_generated
    assert (CALLS["cutlass"] in code) != is_generated
