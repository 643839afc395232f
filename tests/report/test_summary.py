import math
from dataclasses import replace

import pytest

from tests.helpers import ROOT
from tests.report.entries import FUSED, LAYER, entry_of, finalist, strict_json, timed
from torch_cutlass_tune import store
from torch_cutlass_tune.core.problem import Operand, Problem
from torch_cutlass_tune.core.settings import Search
from torch_cutlass_tune.report import words
from torch_cutlass_tune.report.summary import by_gpu, summarise, to_json
from torch_cutlass_tune.report.swizzles import SwizzleEffect, swizzle_effects


def row_of(*finalists, **changes):
    (row,) = summarise([entry_of(*finalists, **changes)])
    return row


def test_a_win_is_repaid_by_what_each_call_saves_in_the_runoff():
    row = row_of(measured=(timed(1),))
    assert (row.speedup, row.calls_to_repay, row.never_repaid) == (1.25, 200_000, False)


def test_without_the_library_neither_the_gain_nor_the_repayment_is_known():
    row = row_of(finalist("cutlass", 40), finalist("triton", 60))
    assert (row.speedup, row.calls_to_repay, row.never_repaid) == (None, None, False)
    assert words.calls(row) == "unknown"


@pytest.mark.parametrize("seconds", [0, 2])
def test_a_win_of_the_library_is_never_repaid_even_if_ours_was_a_little_faster(seconds):
    row = row_of(finalist("aten", 50), finalist("cutlass", 49.9), tuning_seconds=seconds)
    assert (row.speedup, row.calls_to_repay, words.calls(row)) == (1, None, "never")


def test_an_unknown_tuning_time_is_not_taken_for_a_short_one():
    row = row_of(tuning_seconds=0)
    assert (row.tuning_seconds, row.calls_to_repay, words.calls(row)) == (None, None, "unknown")


@pytest.mark.parametrize("second_us", [45, 49.9, 55])
def test_of_two_library_choices_the_one_that_the_verdict_names_counts(second_us):
    row = row_of(finalist("aten", 50), finalist("aten", second_us, "lt"), finalist("cutlass", 40))
    assert f"{row.speedup:.2f}x ATen's {row.library.time_us:.1f} us" in row.entry.decision.reason


@pytest.mark.parametrize(
    ("fused_us", "winner", "speedup"), [(50, "cutlass", 2), (90, "cutlass + pointwise", 1.25)]
)
def test_a_fused_kernel_is_told_from_ours_with_a_pointwise_kernel(fused_us, winner, speedup):
    row = row_of(
        finalist("aten", 100, "aten + pointwise"),
        finalist("cutlass", fused_us, "fused kernel"),
        finalist("cutlass", 80, "cutlass + pointwise"),
        problem=FUSED,
    )
    assert (words.winner(row), row.speedup) == (winner, speedup)


def test_a_win_that_the_launch_would_undo_says_so():
    row = row_of(finalist("aten", 5, host_us=6), finalist("cutlass", 4, host_us=9))
    assert words.notes(row) == ["aten without CUDA graphs"]
    assert words.notes(row_of()) == []


def test_entries_of_other_kernels_are_marked_and_come_last():
    small = entry_of(problem=Problem.linear(8, 8, 8), kernels="older")
    rows = summarise([small, entry_of(kernels="older"), entry_of()])
    assert [words.notes(row) for row in rows] == [[], ["outdated"], ["outdated"]]


def test_gpu_models_and_carve_outs_are_kept_apart():
    carved = replace(entry_of(gpu="A"), key=store.Key(LAYER, "A", 100))
    rows = summarise([entry_of(gpu="B"), entry_of(gpu="A"), carved])
    names = [words.gpu(row) for (row,) in by_gpu(rows)]
    assert names == ["A, 100 SMs", "A, 132 SMs", "B, 132 SMs"]
    assert not any(row.distinctions for row in rows)


def test_namesakes_are_told_apart_by_what_differs_and_no_more():
    entries = [
        entry_of(),
        entry_of(search=Search(swizzles=(1, 2))),
        entry_of(problem=replace(LAYER, b=Operand((0, 4096, 1)))),
        entry_of(problem=Problem.linear(8, 8, 8)),
    ]
    assert {row.distinctions for row in summarise(entries)} == {
        ("B strides 1,1024", "swizzles 2"),
        ("B strides 1,1024", "swizzles 1,2"),
        ("B strides 4096,1",),
        (),
    }


def test_any_two_entries_can_be_told_apart():
    problems = [
        FUSED,
        replace(FUSED, alpha=2.0),
        replace(FUSED, a=replace(FUSED.a, aligned=False)),
        replace(FUSED, epilogue=replace(FUSED.epilogue, followed_by="")),
    ]
    entries = [entry_of(problem=problem) for problem in problems]
    entries += [
        replace(entries[0], conditions=replace(entries[0].conditions, **{name: "other"}))
        for name in ("kernels", "tuner", "toolchain", "torch", "rivals")
    ]
    assert len({tuple(words.notes(row)) for row in summarise(entries)}) == len(entries)


def test_a_swizzle_is_compared_only_within_one_kernel_and_order():
    unpaired = [timed(1, "fast", 8), timed(1, "a", 8, raster="along_n")]
    paired = [timed(10, "a"), timed(11, "a", 4), timed(100, "b"), timed(130, "b", 4)]
    assert swizzle_effects([*unpaired, paired[0]]) == ()
    assert swizzle_effects(unpaired + paired) == (SwizzleEffect(4, 2, pytest.approx(1.2), 2),)
    assert swizzle_effects([timed(10, swizzle=4), timed(5, swizzle=8)]) == (
        SwizzleEffect(8, 4, 0.5, 1),
    )


def test_an_infinite_setting_still_gives_json():
    rows = summarise([entry_of(search=Search(time_limit_s=math.inf))])
    (decision,) = strict_json(to_json(rows))["decisions"]
    assert decision["conditions"]["search"]["time_limit_s"] == "Infinity"


@pytest.mark.parametrize("version", range(1, store.FORMAT + 1))
def test_the_figures_of_a_real_decision_are_those_of_its_reason(version):
    (row,) = summarise([store.read(ROOT / f"tests/data/decision_format_{version}.json")])
    reason, cells = row.entry.decision.reason, words.cells(row)
    assert f"{cells['winner us']} us" in reason
    assert cells["speedup"] in reason or "ATen not in the contest" in reason
    assert (row.tuning_seconds is None) == (version < 6)
