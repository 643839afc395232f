"""Level 0, on_miss, the stock fallback and the warm start, with the CPU stand-in."""

from dataclasses import replace

import pytest
import torch
from torch._inductor import config as inductor

import torch_cutlass_tune as tune
from tests.helpers import H100
from torch_cutlass_tune.build import pool
from torch_cutlass_tune.build.toolchain import Toolchain
from torch_cutlass_tune.kernels.cute import CuteFamily
from torch_cutlass_tune.lowering.arms import nothing_tuned_yet, plain_misses
from torch_cutlass_tune.store import fingerprint
from torch_cutlass_tune.system import devices
from torch_cutlass_tune.tuning.misses import MissError

from .test_caches import compile_again
from .test_compile import assert_skipped, new, run, run_mm


def at_level_0(stand_in, *, checks=False, **changes):
    tune.decisions(reset=True)
    starts = stand_in.worker.starts + checks
    _, timings, _ = compile_again(stand_in, cutlass_tune_level=0, **changes)
    assert (timings, stand_in.worker.starts) == (0, starts)
    (decision,) = tune.decisions()
    return decision


def test_level_0_takes_the_most_thorough_entry_whatever_the_search_settings(stand_in):
    for cap in (1, 6, 2):
        assert compile_again(stand_in, cutlass_max_profiling_configs=cap) == (False, cap, True)
        assert len(at_level_0(stand_in).measured) == (1 if cap == 1 else 6)
    for cap in (0, 1, None):
        decision = at_level_0(
            stand_in, cutlass_max_profiling_configs=cap, cutlass_swizzle_values=[8]
        )
        assert (decision.source, decision.winner, len(decision.measured)) == (
            "stored",
            "cutlass",
            6,
        )


@pytest.mark.parametrize(
    "setting", [{"cutlass_tune_level": 0}, {"cutlass_tune_on_miss": "fallback"}]
)
def test_a_miss_takes_the_stock_path_until_there_is_a_decision(stand_in, setting):
    assert compile_again(stand_in, **setting) == (False, 0, False)
    assert_skipped(next(iter(setting)))
    assert stand_in.worker.starts == 0
    assert compile_again(stand_in) == (False, 3, True)
    assert compile_again(stand_in, **setting) == (False, 0, True)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"cutlass_tune_level": 0},
        {"cutlass_max_profiling_configs": 0},
        {"force_disable_caches": True},
    ],
    ids=str,
)
def test_a_miss_can_be_an_error(stand_in, changes):
    with pytest.raises(MissError, match=r"^mm 40x72x64 .* is 'error'"), plain_misses():
        compile_again(stand_in, cutlass_tune_on_miss="error", **changes)
    assert stand_in.worker.starts == 0


def test_a_miss_is_an_error_also_without_a_compiler(stand_in, monkeypatch):
    monkeypatch.setattr(pool, "find_toolchain", lambda: "NVRTC cannot be loaded")
    with pytest.raises(MissError), plain_misses():
        compile_again(stand_in, cutlass_tune_on_miss="error", cutlass_tune_level=0)


def test_a_hit_or_a_gemm_that_is_not_covered_is_no_error(stand_in):
    compile_again(stand_in)
    for level in (0, 2):
        with inductor.patch(cutlass_tune_on_miss="error", cutlass_tune_level=level):
            assert compile_again(stand_in) == (False, 0, True)
            assert run(stand_in, torch.mm, new(40, 63), new(63, 72)) == []


def test_the_benchmark_measures_stored_decisions_if_it_may_not_tune(stand_in):
    compile_again(stand_in)
    with inductor.patch(cutlass_tune_level=0), nothing_tuned_yet():
        assert compile_again(stand_in) == (False, 0, True)
    with nothing_tuned_yet():
        assert compile_again(stand_in) == (False, 3, True)


def test_level_0_serves_what_only_a_wider_level_covers(stand_in):
    inputs = new(40, 63), new(63, 71)
    for level, families in ((0, []), (3, ["collective"]), (0, ["collective"])):
        torch.compiler.reset()
        with inductor.patch(cutlass_tune_level=level):
            assert [c.family for c in run(stand_in, torch.mm, *inputs)] == families
    assert [decision.source for decision in tune.decisions()] == ["skipped", "tuned", "stored"]


@pytest.mark.parametrize(
    ("owner", "name", "value", "source"),
    [
        (fingerprint, "tuner", "a later search", "stored"),
        (fingerprint, "kernels", "other kernels", "stored"),
        (pool, "find_toolchain", Toolchain((14, 0), (), "another NVRTC"), "stored"),
        (devices, "gpu_of", replace(H100, name="another model"), "skipped"),
        (devices, "gpu_of", replace(H100, sms=120), "skipped"),
    ],
    ids=["tuner", "kernels", "toolchain", "GPU model", "usable SMs"],
)
def test_level_0_needs_only_the_same_gpu_and_tuning_needs_all(
    stand_in, monkeypatch, owner, name, value, source
):
    compile_again(stand_in)
    monkeypatch.setattr(owner, name, lambda *_: value)
    assert at_level_0(stand_in, checks=name in ("kernels", "find_toolchain")).source == source
    assert compile_again(stand_in, fx_graph_cache=False) == (False, 3, True)


def test_level_0_serves_only_what_is_allowed(stand_in):
    compile_again(stand_in)
    winner = tune.decisions()[0].candidate
    other = at_level_0(stand_in, **{"cutlass.cutlass_op_denylist_regex": winner.kernel})
    assert (other.winner, other.candidate == winner) == ("cutlass", False)
    assert at_level_0(stand_in, cutlass_tune_families=["collective"]).source == "skipped"


def test_without_the_stock_fallback_ours_runs_however_slow(stand_in):
    stand_in.ours_us = 100.0
    assert compile_again(stand_in) == (False, 3, False)
    assert at_level_0(stand_in).winner == "aten"
    assert at_level_0(stand_in, cutlass_tune_stock_fallback=False).winner == "cutlass"
    assert compile_again(stand_in, cutlass_tune_stock_fallback=False) == (False, 3, True)
    assert {finalist.backend for finalist in tune.decisions()[-1].finalists} == {"cutlass"}
    compile_again(stand_in, cutlass_tune_stock_fallback=False, cutlass_max_profiling_configs=6)
    assert at_level_0(stand_in).winner == "aten"  # the longer search never met it


def test_a_search_starts_from_the_nearest_stored_winner(stand_in):
    def tuned(m, **changes):
        torch.compiler.reset()
        with inductor.patch(changes):
            run(stand_in, torch.mm, new(m, 64), new(64, 72))
        return tune.decisions()[-1]

    for m, tile in ((32, "64x224"), (48, "192x128")):
        tuned(m, **{"cutlass.cutlass_op_allowlist_regex": tile})
    (start,) = (m for m in tuned(56).measured if m.phase == "warm_start")
    assert "192x128" in start.kernel
    for elsewhere in (tuned(2048), tuned(64, autotune_local_cache=False)):
        assert "warm_start" not in {m.phase for m in elsewhere.measured}


def test_reserved_sms_make_another_graph_whose_kernel_leaves_them_free(stand_in, monkeypatch):
    compile_again(stand_in)
    monkeypatch.setattr(devices, "gpu_of", lambda _: replace(H100, sms=100))
    usable, load = set(), CuteFamily.load
    monkeypatch.setattr(CuteFamily, "load", lambda *args: usable.add(args[5]) or load(*args))
    assert compile_again(stand_in) == (False, 3, True)
    assert usable == {100}


def test_calls_that_differ_only_in_layout_or_dtype_have_their_own_decisions(stand_in):
    for b in (new(64, 64), new(64, 64).T, new(64, 64).half()):
        torch.compiler.reset()
        assert len(run(stand_in, torch.mm, new(64, 64).to(b.dtype), b)) == 1
    assert [decision.source for decision in tune.decisions()] == ["tuned"] * 3
    assert len({decision.candidate.kernel for decision in tune.decisions()}) == 3


def test_fp32_is_never_served_the_decision_of_its_shape_with_or_without_tf32(stand_in):
    run_mm(stand_in)
    a, b = new(40, 64).float(), new(64, 72).float()
    for precision in ("high", "highest"):
        torch.compiler.reset()
        torch.set_float32_matmul_precision(precision)
        compiled = torch.compile(torch.mm, mode="max-autotune-no-cudagraphs")
        assert stand_in.launches_of(lambda compiled=compiled: compiled(a, b)) == []
    assert {decision.source for decision in tune.decisions()[1:]} == {"skipped"}
