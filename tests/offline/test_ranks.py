"""Ranks on the CPU, with no disk in common."""

import json
import re
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
from torch._inductor import config as inductor

import torch_cutlass_tune as tune
from tests.helpers import H100, ROOT
from tests.lowering.test_caches import compile_again
from torch_cutlass_tune import store
from torch_cutlass_tune.build import machine as host
from torch_cutlass_tune.build import pool
from torch_cutlass_tune.config.job import Rank, rank
from torch_cutlass_tune.config.snapshot import current_settings
from torch_cutlass_tune.lowering import buckets
from torch_cutlass_tune.offline.batch import work_through
from torch_cutlass_tune.offline.shapes import Shape
from torch_cutlass_tune.offline.tasks import Task
from torch_cutlass_tune.system import devices
from torch_cutlass_tune.tuning import job_store, ranks

from .commands import environment, in_new_process

RANK = [sys.executable, "-m", "tests.offline.rank"]
SHAPES = [word for m in range(8) for word in ("--shape", f"{256 + 64 * m}x256x256")]


def job(homes, *words_of_ranks, **variables):
    """As torchrun starts one, except that a rank's death does not end the others."""
    agent = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": agent.port, "HOMES": homes}
    variables |= {"WORLD_SIZE": len(words_of_ranks), "TORCHELASTIC_USE_AGENT_STORE": True}
    variables |= {"GLOO_SOCKET_IFNAME": "lo"}

    def start(number, words):
        command, env = [*RANK, *map(str, words)], environment(RANK=number, **variables)
        return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, timeout=600)

    with ThreadPoolExecutor(len(words_of_ranks)) as threads:
        results = list(threads.map(start, range(len(words_of_ranks)), words_of_ranks))
    for number, result in enumerate(results):
        expected = -signal.SIGKILL if variables.get("DIES") == number else 0
        assert result.returncode == expected, result.stderr.decode()[-4000:]
    # gloo greets on standard output.
    texts = [re.sub(rb"(?m)^\[Gloo\].*$", b"", result.stdout).strip() for result in results]
    return [json.loads(text) if text else None for text in texts]


def assert_all_hold_the_same(homes, ranks):
    stores = [set(store.all_entries(homes / str(rank) / "cache")) for rank in ranks]
    assert len(stores[0]) == len(SHAPES) // 2
    assert all(entries == stores[0] for entries in stores)


def test_under_torchrun_four_ranks_divide_the_work_and_each_has_all_results(tmp_path):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [sys.executable, *launcher, "--nproc-per-node", 4, *RANK[1:]]
    results = json.loads(in_new_process(*command, "tune", *SHAPES, "--json", HOMES=tmp_path).stdout)
    assert [result["status"] for result in results] == ["tuned"] * 8
    assert len(Counter(result["rank"] for result in results)) > 1
    assert_all_hold_the_same(tmp_path, range(4))


def test_the_task_of_a_rank_that_is_killed_is_done_by_the_others(tmp_path):
    results, *_ = job(tmp_path, *[["tune", *SHAPES, "--json"]] * 4, DIES=2)
    assert len(results) == 8
    assert_all_hold_the_same(tmp_path, (0, 1, 3))


def test_the_ranks_of_a_job_agree_though_their_graphs_differ_and_one_dies(tmp_path):
    sizes = ([256, 512, 768], [768, 512, 256], [1024], [512, 1024])
    ranks = job(tmp_path, *(["compile", *own] for own in sizes), DIES=2)
    launched = {item for rank in filter(None, ranks) for item in rank["launched"].items()}
    assert sorted(int(m) for m, _ in launched) == [256, 512, 768, 1024]


def test_ranks_whose_cached_graphs_differ_agree_too(tmp_path):
    words = [["compile", 256, 512, 768]] * 2
    first, second = job(tmp_path, *words, ALONE=1)
    assert first["launched"] != second["launched"]
    first, second = job(tmp_path, *words)
    assert first["launched"] == second["launched"]
    assert (first["timings"], second["timings"]) == (0, 0)
    assert first["hits"] + second["hits"] >= 3


RESTARTED = """
import os, sys, torch.distributed as dist
from torch_cutlass_tune import store
from torch_cutlass_tune.tuning import ranks
from pathlib import Path
from torch.testing._internal.distributed import fake_pg
agent = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
dist.init_process_group("fake", store=agent, rank=0, world_size=2)
fallback = ranks.Outcome(*store.all_entries(Path(sys.argv[1])), provisional=True)
print("adopted" if ranks.first_outcome("topic") else "tuned", flush=True)
ranks.agree("topic", fallback)
os._exit(os.environ["TORCHELASTIC_RESTART_COUNT"] == "0")
"""


def test_after_torchrun_restarts_the_job_a_fallback_is_not_adopted(stand_in, cache_dir):
    compile_again(stand_in)
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    rank = ["--max-restarts", 1, "--no-python", sys.executable, "-c", RESTARTED, cache_dir]
    assert in_new_process(sys.executable, *launcher, *rank).stdout.split() == ["tuned", "tuned"]


@pytest.fixture
def in_job(stand_in):
    with job_store.joined(shared := dist.HashStore()):
        yield shared


def test_a_rank_takes_a_decision_that_came_while_it_was_tuning(stand_in, tmp_path, monkeypatch):
    with job_store.joined(dist.HashStore()):
        assert compile_again(stand_in, fx_graph_cache=False) == (False, 3, True)
        stand_in.ours_us = 100.0
        monkeypatch.setattr(ranks, "first_outcome", lambda topic: None)
        assert compile_again(stand_in, cutlass_tune_cache_dir=tmp_path / "b") == (False, 3, True)
    assert store.all_entries(tmp_path / "b")[0].decision.winner == "cutlass"


@pytest.mark.parametrize(
    "hindrance", [{"cutlass_tune_total_time_limit_s": 0}, {"cutlass_tune_on_miss": "fallback"}]
)
def test_a_rank_that_cannot_tune_follows_the_others_and_never_stops_them(
    hindrance, in_job, stand_in, tmp_path
):
    hindered = {"cutlass_tune_cache_dir": tmp_path / "b", **hindrance}
    assert compile_again(stand_in, **hindered) == (False, 0, False)
    assert compile_again(stand_in) == (False, 3, True)
    assert compile_again(stand_in, **hindered) == (False, 0, True)


def test_the_tasks_that_one_rank_fails_are_done_by_another(in_job, stand_in, tmp_path):
    def statuses(number):
        tasks = [Task.of(Shape(m, 72, 64)) for m in (16, 48)]
        results = work_through(
            tasks, torch.device("cpu"), H100, current_settings(), Rank(number, 2)
        )
        return [result.status for result in results]

    with inductor.patch(cutlass_tune_total_time_limit_s=0):
        assert statuses(1) == ["failed"] * 2
    assert statuses(0) == ["tuned"] * 2
    with inductor.patch(cutlass_tune_total_time_limit_s=0, cutlass_tune_cache_dir=tmp_path / "b"):
        assert "failed" not in statuses(1)
    assert len(store.files(tmp_path / "b")) == 2


def test_ranks_whose_first_sizes_differ_have_the_same_buckets(stand_in, monkeypatch):
    def sizes_tuned(m, limits=(16, 256)):
        torch.compiler.reset()
        tune.decisions(reset=True)
        a, b = torch.ones(m, 64).bfloat16(), torch.ones(64, 72).bfloat16()
        torch._dynamo.mark_dynamic(a, 0)
        with inductor.patch(cutlass_tune_dynamic_buckets=list(limits)):
            torch.compile(lambda a, b: a @ b, mode="max-autotune-no-cudagraphs")(a, b)
        return [decision.problem.m for decision in tune.decisions()]

    assert sizes_tuned(48) == [16, 48, 256]
    with job_store.joined(dist.HashStore()):
        assert sizes_tuned(48) == sizes_tuned(50) == [16, 256]
        monkeypatch.setattr(buckets, "_AFFORDABLE_ELEMENTS", 40_000)
        with inductor.patch(fx_graph_cache=False):
            assert sizes_tuned(20, (16, 256, 400)) == sizes_tuned(250, (16, 256, 400)) == [16, 256]


def test_without_the_launchers_store_no_job_is_joined(monkeypatch):
    for name, value in {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    assert rank() == Rank(on_host=1)
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    assert rank() == Rank(3, 4, 1)


def test_a_rank_whose_store_has_died_goes_on_alone(stand_in, caplog):
    dead = Mock(**{"check.side_effect": dist.DistNetworkError("Connection was closed")})
    with job_store.joined(dead):
        assert compile_again(stand_in) == (False, 3, True)
    assert len(dead.mock_calls) == caplog.text.count("chooses kernels alone") == 1


def test_ranks_on_a_host_run_no_more_compilers_than_it_has_cores(monkeypatch, tmp_path):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(host, "_usable_cores", lambda: [3, 5])
    running, most, lock = [], [], threading.Lock()

    def compile_something():
        with lock:
            running.append(None)
            most.append(len(running))
        time.sleep(0.2)
        running.pop()

    with inductor.patch(compile_threads=8):
        for future in [pool.run_beside(compile_something, current_settings()) for _ in range(6)]:
            future.result()
    assert max(most) == 2


@pytest.mark.parametrize(("cards", "expected"), [(8, 5), (1, 0)])
def test_a_rank_tunes_on_its_own_gpu(cards, expected, monkeypatch):
    monkeypatch.setattr(devices, "count", lambda: cards)
    monkeypatch.setattr(torch.cuda, "set_device", chosen := Mock())
    assert devices.own(5) == torch.device("cuda", expected)
    chosen.assert_called_once_with(torch.device("cuda", expected))
