"""Processes that share one cache. Forked, so that they really start together."""

import errno
import json
import os
import stat
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from tests.helpers import H100, run_python
from tests.lowering.stand_in import StandIn
from torch_cutlass_tune import store
from torch_cutlass_tune.core.problem import Problem
from torch_cutlass_tune.core.settings import Search, Settings
from torch_cutlass_tune.profiler.operands import View
from torch_cutlass_tune.profiler.workload import Workload
from torch_cutlass_tune.search.plan import SearchPlan
from torch_cutlass_tune.store import recall
from torch_cutlass_tune.system import files
from torch_cutlass_tune.tuning.tuner import Tuning

PROBLEM = Problem.linear(40, 72, 64)


def tuned(cache_dir, **changes):
    settings = Settings(replace(Search(4), **changes), cache_dir, 1)
    operands = [View(x.role, x.shape, x.strides) for x in PROBLEM.inputs()]
    workload = Workload(PROBLEM, H100, torch.device("cpu"), operands)
    plan = SearchPlan.make(PROBLEM, H100, settings.search)
    return Tuning(workload, plan, settings, {}).finish()


def in_processes(body, cache_dir):
    """Runs ``body`` with ``fork(function)``, whose child prints what the function returns."""
    prelude = f"""
        import json, os, pathlib, random, signal, time, pytest, torch
        from tests.store.test_races import StandIn, tuned
        torch.set_num_threads(1)
        stand_in, cache = StandIn(pytest.MonkeyPatch()), pathlib.Path({str(cache_dir)!r})
        def fork(function):
            if (pid := os.fork()) == 0:
                decision = function()
                os.write(1, f"{{json.dumps([decision.source, decision.choice])}}\\n".encode())
                os._exit(0)
            return pid
    """
    return [json.loads(line) for line in run_python(prelude + body).splitlines()]


def test_eight_processes_that_start_cold_tune_once_and_agree(tmp_path):
    body = """
        stand_in.time_of = lambda _: time.sleep(0.05) or random.uniform(5, 6)
        for pid in [fork(lambda: tuned(cache)) for _ in range(8)]:
            os.waitpid(pid, 0)
    """
    results = in_processes(body, tmp_path / "new")
    assert sorted(source for source, _ in results) == ["stored"] * 7 + ["tuned"]
    assert len({choice for _, choice in results}) == 1


def test_a_near_tie_that_is_tuned_in_ten_processes_has_one_winner(tmp_path):
    body = """
        stand_in.time_of = lambda _: random.uniform(5, 5.01)
        for pid in [fork(lambda: tuned(cache / str(i))) for i in range(10)]:
            os.waitpid(pid, 0)
    """
    results = in_processes(body, tmp_path / "new")
    assert [source for source, _ in results] == ["tuned"] * 10
    assert len({choice for _, choice in results}) == 1


def test_a_writer_that_is_killed_leaves_neither_an_entry_nor_a_lock(tmp_path):
    body = """
        def killed_while_writing():
            os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
            tuned(cache)
        for function in (killed_while_writing, lambda: tuned(cache), lambda: tuned(cache)):
            os.waitpid(fork(function), 0)
    """
    assert [source for source, _ in in_processes(body, tmp_path / "new")] == ["tuned", "stored"]
    assert len(list(tmp_path.glob("new/decisions/*/*.partial"))) == 1


@pytest.fixture
def cache(tmp_path, monkeypatch):
    StandIn(monkeypatch)
    return tmp_path / "new" / "cache"


def test_a_holder_that_is_stuck_is_not_waited_for_for_ever(cache, monkeypatch):
    monkeypatch.setattr("torch_cutlass_tune.tuning.tuner._OVERRUN_S", 0)
    with store.lock(cache, recall.key_of(PROBLEM, H100), 0):
        assert "another process" in tuned(cache, time_limit_s=0.2).reason
    assert tuned(cache).source == "tuned"


def test_a_file_cut_short_is_tuned_again_and_mended(cache):
    tuned(cache)
    (path,) = cache.glob("decisions/*/*")
    os.truncate(path, 300)
    assert [tuned(cache).source for _ in range(2)] == ["tuned", "stored"]


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC], ids=["read-only", "full"])
def test_a_directory_that_takes_nothing_still_serves_and_warns(cache, code, monkeypatch, caplog):
    tuned(cache)
    refusal = Mock(side_effect=OSError(code, os.strerror(code)))
    monkeypatch.setattr(files, "open", refusal, raising=False)
    monkeypatch.setattr("fcntl.flock", refusal)
    assert [tuned(cache, cap=cap).source for cap in (4, 2, 2)] == ["stored", "tuned", "tuned"]
    assert caplog.text.count(os.strerror(code)) == 1


def test_others_can_write_to_nothing_whatever_the_umask(cache):
    before = os.umask(0)
    try:
        tuned(cache)
    finally:
        os.umask(before)
    for path in (cache.parent, *cache.parent.rglob("*")):
        assert not path.stat().st_mode & (stat.S_IWGRP | stat.S_IWOTH)
