import json

import pytest
import torch
from typer.testing import CliRunner

import torch_cutlass_tune as tune
from tests.helpers import H100
from torch_cutlass_tune.cli import app
from torch_cutlass_tune.core.decision import Candidate
from torch_cutlass_tune.core.problem import Problem
from torch_cutlass_tune.core.settings import Search
from torch_cutlass_tune.search.plan import SearchPlan


def invoke(line):
    return CliRunner().invoke(app, line.split())


def listed(line):
    result = invoke(f"candidates {line} --json")
    assert result.exit_code == 0, result.output
    return [Candidate(**entry) for entry in json.loads(result.stdout)]


def test_version():
    result = invoke("--version")
    assert (result.exit_code, result.stdout) == (0, f"cutlass-tune {tune.__version__}\n")


def test_candidates_are_those_that_tuning_would_time():
    expected = SearchPlan.make(
        Problem.linear(4096, 8192, 512), H100, Search(10, (1, 2, 4))
    ).shortlist
    assert listed("--shape 4096x8192x512 --arch sm_90a --cap 10 --swizzles 1,2,4") == expected
    assert tune.stats().builds == 0


def test_candidates_follow_the_settings_unless_told_otherwise():
    assert {c.swizzle for c in listed("--shape 4096X4096X4096")} == {2}
    with tune.config.patch(cutlass_max_profiling_configs=3, cutlass_swizzle_values=[8]):
        assert [c.swizzle for c in listed("--shape 4096x4096x4096")] == [8] * 3
        assert listed("--shape 4096x4096x4096 --cap 0") == []
    assert all("_f16_" in c.kernel for c in listed("--shape 64x64x64 --dtype fp16"))


def test_a_shape_without_candidates_is_explained():
    result = invoke("candidates --shape 64x64x1023 --json")
    assert (result.exit_code, json.loads(result.stdout)) == (0, [])
    assert "not aligned" in result.stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("candidates --shape 64x64", "--shape must be MxNxK"),
        ("candidates --shape 0x64x64", "positive"),
        ("candidates --shape 64x64x64 --arch sm_75", "--arch must be sm_90a"),
        ("candidates --shape 64x64x64 --dtype fp32", "--dtype must be bf16 or fp16"),
        ("candidates --shape 64x64x64 --cap -1", "cutlass_max_profiling_configs"),
        ("candidates --shape 64x64x64 --swizzles 1,3", "1, 2, 4 and 8"),
        ("candidates --shape 64x64x64 --swizzles two", "cutlass_swizzle_values"),
        ("candidates --shape 64x64x64 --families cutlass", "'cute' and 'collective'"),
        ("build --shape 64", "--shape must be MxNxK"),
        ("build --families cute,", "cutlass_tune_families"),
        ("build --cap 1", "need --shape"),
        ("build --arch sm_120", "sm_80"),
        ("bench --class huge", "--class must be among decode, large"),
        ("bench --model resnet", "--model must be among all, vit"),
        ("bench --model all --profile", "exactly one --model"),
        ("bench --arm mine", "--arm must be among default, max-autotune, ours"),
        ("bench --backends ATEM,CUTLASS", "did you mean ATEN?"),
        ("bench --json no/such/dir.json", "a directory that exists"),
    ],
)
def test_bad_arguments_are_refused_by_name(line, message):
    result = invoke(line)
    assert result.exit_code == 2
    assert message in result.stderr


def test_bench_without_a_gpu_says_that_nothing_was_timed(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = invoke("bench --class large")
    assert result.exit_code == 1
    assert "nothing was timed" in result.stderr


@pytest.mark.gpu
def test_bench_prints_and_writes_its_results(tmp_path, monkeypatch):
    from torch_cutlass_tune.offline.workloads import Case

    cases = [Case("small", "linear", 1, 256, 256, 256), Case("other", "bmm", 2, 64, 64, 64)]
    monkeypatch.setattr("torch_cutlass_tune.cli.bench.load_cases", lambda: cases)
    path = tmp_path / "results.json"
    with tune.config.patch(cutlass_max_profiling_configs=2):
        result = invoke(f"bench --class small --arm default,ours --backends CUTLASS --json {path}")
    assert result.exit_code == 0, result.exception
    assert "256x256x256" in result.stdout
    (case,) = json.loads(path.read_text())["cases"]
    assert list(case["arms"]) == ["default", "ours"]
    assert [d["winner"] for d in case["arms"]["ours"]["decisions"]] == ["cutlass"]
    assert all(0 < arm["error"] < 5e-3 and arm["time_us"] > 0 for arm in case["arms"].values())
