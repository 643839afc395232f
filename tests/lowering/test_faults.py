"""Candidates and workers that fail, through torch.compile with the CPU stand-in."""

import contextlib
import ctypes
import os
import threading
from concurrent.futures import Future
from unittest.mock import Mock

import pytest
import torch
from torch._inductor import config as inductor

import torch_cutlass_tune as tune
from torch_cutlass_tune import store
from torch_cutlass_tune.build import pool
from torch_cutlass_tune.profiler import stage
from torch_cutlass_tune.profiler.worker import WorkerError
from torch_cutlass_tune.system import deadline, devices

from .test_caches import compile_again
from .test_compile import assert_skipped, new, run, run_mm


def write_at(out, offset):
    ctypes.c_uint16.from_address(out.data_ptr() + 2 * offset).value = 0x7FFF  # another NaN


def fail(error):
    raise error


FAULTS = {
    "wrong": ("wrong_result", lambda out: out[-1, -1].add_(0.1)),
    "unwritten": ("wrong_result", lambda out: out[0, 0].fill_(float("nan"))),
    "before": ("out_of_bounds", lambda out: write_at(out, -1)),
    "after": ("out_of_bounds", lambda out: write_at(out, out.numel())),
    "next row": ("out_of_bounds", lambda out: write_at(out, out.numel() + out.shape[1] - 1)),
    "trap": ("crash", lambda out: fail(RuntimeError("CUDA error: an illegal instruction"))),
    "memory": ("out_of_memory", lambda out: fail(torch.OutOfMemoryError())),
}


@pytest.mark.parametrize("cap", [1, 3])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_candidate_is_replaced_and_recorded_by_kind(stand_in, fault, cap, caplog):
    kind, corrupt = FAULTS[fault]
    order = {}
    stand_in.corrupt = lambda c, out: order.setdefault(c, len(order)) == cap - 1 and corrupt(out)
    with inductor.patch(cutlass_max_profiling_configs=cap):
        (launched,) = run_mm(stand_in)
    (decision,) = tune.decisions()
    faulty = list(order)[cap - 1]
    assert launched != faulty
    assert [(f.name, f.kind) for f in decision.failures] == [(str(faulty), kind)]
    assert len(decision.measured) == tune.stats().timings == cap
    assert (stand_in.worker.starts, stand_in.worker.is_running) == (2, False)
    assert f"{faulty} is not used" in caplog.text


def test_a_kernel_that_is_right_only_once_is_found_out(stand_in):
    seen = []

    def corrupt(candidate, out):
        if candidate in seen[:1]:
            out.zero_()
        seen.append(candidate)

    stand_in.corrupt = corrupt
    assert run_mm(stand_in) != seen[:1]
    assert [failure.kind for failure in tune.decisions()[0].failures] == ["wrong_result"]


@pytest.mark.parametrize("kind", ["crash", "timeout"])
@pytest.mark.parametrize("step", [stage.vet, stage.time], ids=["first run", "while timed"])
def test_a_worker_that_dies_costs_only_the_candidate_that_killed_it(stand_in, step, kind):
    vetted = {}

    def before(function, *arguments):
        if function is stage.vet:
            vetted[arguments[0]] = None
        if function is step and len(vetted) > 1:
            running = arguments[:1] if step is stage.vet else arguments[0]
            if list(vetted)[1] in running:
                raise WorkerError(kind, "it ended")

    stand_in.worker.before = before
    assert compile_again(stand_in) == (False, 3, True)
    failures = tune.decisions()[0].failures
    assert [(f.name, f.kind) for f in failures] == [(str(list(vetted)[1]), kind)]


def test_a_fault_that_does_not_recur_disqualifies_all_who_were_running(stand_in):
    suspects = []

    def before(function, *arguments):
        if function is stage.time and not suspects:
            suspects.extend(arguments[0])
            raise WorkerError("crash", "it ended")

    stand_in.worker.before = before
    (launched,) = run_mm(stand_in)
    assert launched not in suspects
    assert [f.name for f in tune.decisions()[0].failures] == list(map(str, suspects))
    assert compile_again(stand_in) == (False, 3, True)  # such a search is not kept


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (RuntimeError("CUDA-capable device(s) is/are busy"), "second CUDA context was refused"),
        (RuntimeError("CUDA error: out of memory"), "not enough free GPU memory"),
    ],
    ids=["exclusive mode", "memory"],
)
def test_without_a_worker_the_stock_path_runs_and_a_later_run_tunes(
    stand_in, monkeypatch, caplog, error, reason
):
    with monkeypatch.context() as patch:
        patch.setattr(devices, "claim", Mock(side_effect=error))
        assert compile_again(stand_in) == (False, 0, False)
    assert_skipped(reason)
    assert reason in caplog.text
    assert compile_again(stand_in) == (False, 3, True)


def test_the_problems_of_a_graph_share_one_worker_which_ends_with_it(stand_in):
    run(
        stand_in, lambda a, b, c: torch.cat([a @ b, -a @ c], 1), new(8, 64), new(64, 8), new(64, 16)
    )
    assert (len(tune.decisions()), stand_in.worker.starts) == (2, 1)
    assert not stand_in.worker.is_running


def test_ctrl_c_ends_the_worker_and_frees_the_lock(stand_in):
    stand_in.corrupt = Mock(side_effect=KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        run_mm(stand_in)
    assert not stand_in.worker.is_running
    stand_in.corrupt = Mock()
    assert compile_again(stand_in) == (False, 3, True)


def test_a_build_that_outlasts_the_time_limit_is_left_to_a_later_run(stand_in, monkeypatch):
    with inductor.patch(cutlass_tune_time_limit_s=0.5), monkeypatch.context() as patch:
        patch.setattr(pool, "build", lambda *_: Future())
        assert compile_again(stand_in) == (False, 0, False)
    assert_skipped("cutlass_tune_time_limit_s ran out")
    assert compile_again(stand_in) == (False, 3, True)


def test_slow_builds_hold_up_no_others_and_a_later_run_adds_them(stand_in, monkeypatch):
    built, search = pool.build(), {"cutlass_tune_level": 3, "cutlass_max_profiling_configs": 12}
    with inductor.patch(search), inductor.patch(cutlass_tune_time_limit_s=3):
        with monkeypatch.context() as patch:
            patch.setattr(pool, "build", lambda s, *_: Future() if s.compiler == "nvcc" else built)
            _, timed, _ = compile_again(stand_in)
        assert 1 < timed < 12
        assert {m.family for m in tune.decisions()[0].measured} == {"cute"}
        assert compile_again(stand_in, cutlass_tune_time_limit_s=3) == (False, 12 - timed, True)


def test_a_time_limit_of_centuries_is_no_error(stand_in, monkeypatch):
    build = Future()  # it ends only once the search has begun to wait for it
    monkeypatch.setattr(pool, "build", lambda *_: build)
    ending = threading.Timer(0.5, build.set_result, [None])
    stand_in.worker.before = lambda function, *_: function is stage.set_up and ending.start()
    assert compile_again(stand_in, cutlass_tune_time_limit_s=1e18) == (False, 3, True)


@pytest.fixture
def clock(monkeypatch):
    """It stands still unless a test moves ``now``."""
    clock = Mock(now=0.0)
    clock.monotonic = lambda: clock.now
    monkeypatch.setattr(deadline, "time", clock)
    monkeypatch.setattr(deadline, "_spent_s", 0.0)
    return clock


def test_a_hang_under_a_short_time_limit_leaves_time_for_the_others(stand_in, clock, monkeypatch):
    call, vetted = stand_in.worker.call, {}

    def hang_once(function, *arguments, timeout_s):
        if function is stage.vet and vetted.setdefault(arguments[0], len(vetted)) == 2:
            clock.now += timeout_s
            raise WorkerError("timeout", "it hung")
        return call(function, *arguments, timeout_s=timeout_s)

    monkeypatch.setattr(stand_in.worker, "call", hang_once)
    assert compile_again(stand_in, cutlass_tune_time_limit_s=10) == (False, 3, True)
    assert [failure.kind for failure in tune.decisions()[0].failures] == ["timeout"]


def test_waiting_for_another_process_counts_against_the_total_limit(stand_in, clock, monkeypatch):
    def lock_after_all_patience(cache_dir, key, patience_s):
        clock.now += patience_s
        return contextlib.nullcontext(True)

    monkeypatch.setattr(store, "lock", lock_after_all_patience)
    assert compile_again(stand_in, cutlass_tune_total_time_limit_s=32) == (False, 0, False)


@pytest.fixture
def slow_clock(stand_in, clock):
    """Each candidate takes 100 seconds."""

    def before(function, *arguments):
        clock.now += 100 * (function is stage.vet)

    stand_in.worker.before = before


@pytest.mark.usefixtures("slow_clock")
def test_the_time_limit_ends_the_search_and_the_runoff_still_decides(stand_in):
    assert compile_again(stand_in, cutlass_tune_time_limit_s=150) == (False, 2, True)
    (decision,) = tune.decisions()
    assert "cutlass_tune_time_limit_s ended the search after 2" in decision.reason
    assert "aten" in {finalist.backend for finalist in decision.finalists}
    assert compile_again(stand_in, cutlass_tune_time_limit_s=1000) == (False, 3, True)


@pytest.mark.parametrize(
    "no_time",
    [
        {"cutlass_tune_total_time_limit_s": 0},
        {"cutlass_tune_on_miss": "error"},
        {"cutlass_tune_level": 0},
        {},
    ],
    ids=str,
)
def test_a_search_that_was_cut_short_is_served_and_finished_when_there_is_time(
    stand_in, slow_clock, no_time, caplog
):
    with inductor.patch(cutlass_tune_time_limit_s=150, cutlass_max_profiling_configs=8):
        assert compile_again(stand_in) == (False, 2, True)
        assert compile_again(stand_in, **no_time) == (False, 0, True)  # {} is as busy as before
        assert tune.decisions()[-1].source == "stored"
        assert "is not tuned" not in caplog.text

        stand_in.worker.before = lambda *_: None
        assert compile_again(stand_in) == (False, 6, True)
        finished = tune.decisions()[-1]
        assert len({m.candidate for m in finished.measured}) == len(finished.measured) == 8
        assert compile_again(stand_in) == (True, 0, True)


@pytest.mark.usefixtures("slow_clock")
@pytest.mark.parametrize("is_read_only", [False, True], ids=["no time", "a read-only cache"])
def test_a_search_that_cannot_be_finished_leaves_its_graph_cached(
    stand_in, monkeypatch, is_read_only
):
    with inductor.patch(cutlass_tune_time_limit_s=150):
        assert compile_again(stand_in, fx_graph_cache=False) == (False, 2, True)
        monkeypatch.setattr("os.access", lambda _, mode: not (is_read_only and mode == os.W_OK))
        limit = {} if is_read_only else {"cutlass_tune_total_time_limit_s": 0}
        assert compile_again(stand_in, **limit) == (False, 0, True)
        assert compile_again(stand_in, **limit) == (True, 0, True)


@pytest.mark.usefixtures("slow_clock")
def test_what_the_total_limit_leaves_is_tuned_by_later_runs(stand_in):
    def one_process():
        deadline._spent_s = 0.0
        torch.compiler.reset()
        tune.decisions(reset=True)
        inputs = new(8, 64), new(64, 24), new(64, 16), new(64, 8)
        run(
            stand_in,
            lambda a, *others: torch.cat([a.roll(len(b.T), 1) @ b for b in others], 1),
            *inputs,
        )
        return [(d.source, len(d.measured)) for d in tune.decisions()]

    with inductor.patch(cutlass_tune_time_limit_s=1000, cutlass_tune_total_time_limit_s=350):
        assert one_process() == [("tuned", 3), ("tuned", 1), ("skipped", 0)]
        assert "cutlass_tune_total_time_limit_s" in tune.decisions()[-1].reason
        assert one_process() == [("stored", 3), ("tuned", 3), ("tuned", 1)]
        assert one_process() == [("stored", 3), ("stored", 3), ("tuned", 3)]
