import json
import sys
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from torch._inductor import config as inductor
from typer.testing import CliRunner

from tests.helpers import H100
from tests.lowering.conftest import stand_in  # noqa: F401
from tests.lowering.stand_in import Timer
from torch_cutlass_tune.bench import demo, layers, ranking, report, runner
from torch_cutlass_tune.bench.runner import ArmResult, CaseResult
from torch_cutlass_tune.cli import app
from torch_cutlass_tune.core.settings import Search
from torch_cutlass_tune.offline.workloads import OPS, Case, load_cases
from torch_cutlass_tune.search import generator
from torch_cutlass_tune.system import devices

CASES = load_cases()


@pytest.mark.parametrize("case", {c.op: c for c in [*CASES, demo.MLP]}.values(), ids=lambda c: c.op)
def test_every_op_has_its_cases_shape_and_a_float64_reference(case):
    small = replace(case, m=32, n=128, k=256)
    op = OPS[case.op]
    expected = op.reference(op.inputs(small, torch.randn))
    assert expected.dtype == torch.float64
    rows = 32 if case.op == "grouped" else case.b * 32
    assert expected.numel() == rows * (256 if case.op == "mlp" else 128)


def result(case, **times):
    return CaseResult(
        case, {arm: ArmResult(t, t + 2, 1e-3, 1.0, 0.5, []) for arm, t in times.items()}
    )


def test_the_summary_is_a_geometric_mean_with_the_worst_case():
    results = [result(CASES[0], default=8, ours=2), result(CASES[1], default=8, ours=8)]
    (row,) = json.loads(json.dumps(report.as_json(results, H100, None)))["summary"]
    assert (row["arm"], row["geomean"], row["worst"]) == ("ours", pytest.approx(2), 1)
    assert "4.000x" in report.rows(results[0])[1]


def test_without_the_default_arm_there_is_no_ratio():
    alone = result(CASES[0], ours=2)
    assert report.summary([alone]) == []
    assert alone.speedup("ours") is None
    assert "2.0" in report.rows(alone)[0]


def test_the_loss_under_a_cap_is_against_the_best_of_all():
    assert [ranking.loss_under_cap([15, 20, 10], cap) for cap in (1, 2, 3, 24)] == [0.5, 0.5, 0, 0]


def test_the_random_layers_are_seeded_and_can_all_be_tuned():
    problems = [*layers.random_layers(), *layers.varied_layers()]
    assert problems == [*layers.random_layers(), *layers.varied_layers()]
    assert {generator.refusal(layer, H100, Search()) for layer in problems} == {None}


@pytest.mark.nvrtc
def test_the_demo_without_a_gpu_builds_kernels_and_times_nothing(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    demo.main()
    output = capsys.readouterr().out
    assert output.count("_bias_row\n") == 6
    assert output.count(" 0 bytes spilled\n") == output.count("built in") >= 3
    assert "Nothing was timed: no CUDA GPU is available." in output


def test_the_stock_arm_does_not_take_the_backend_list_that_is_meant_for_ours():
    def listed(arm):
        with inductor.patch(runner.options_of(arm, None)):
            return inductor.max_autotune_gemm_backends.split(",")

    with inductor.patch(max_autotune_gemm_backends="ATEN,CUTLASS"):
        assert listed("ours") == ["ATEN", "CUTLASS"]
        assert {"TRITON", "CUTLASS"} & {*listed("max-autotune")} == {"TRITON"}


@pytest.mark.parametrize("environment", [False, True])
@pytest.mark.parametrize(
    ("arm", "tunes_gemms", "tunes_the_rest"),
    [("default", False, False), ("max-autotune", True, True), ("ours", True, False)],
)
def test_what_each_arm_tunes_with_gemm_only(arm, tunes_gemms, tunes_the_rest, environment):
    names = ("max_autotune", "max_autotune_gemm", "coordinate_descent_tuning")
    options = runner.options_of(arm, None, gemm_only=True)
    with inductor.patch(dict.fromkeys(names, environment)), inductor.patch(options):
        assert (inductor.max_autotune or inductor.max_autotune_gemm) == tunes_gemms
        assert inductor.max_autotune == inductor.coordinate_descent_tuning == tunes_the_rest


def test_the_command_compiles_a_case_with_gemm_only(tmp_path, monkeypatch):
    def stop(function, options, **_):
        raise RuntimeError(options)

    run_case, small = runner.run_case, replace(CASES[0], m=8, n=8, k=8)
    monkeypatch.setattr(devices, "gpu_of", lambda _: replace(H100, l2_bytes=1))
    monkeypatch.setattr(torch, "compile", stop)
    monkeypatch.setattr(
        runner,
        "run_case",
        lambda _, arms, gpu, __, *rest, **how: run_case(small, arms, gpu, "cpu", *rest, **how),
    )
    line = ["bench", "--gemm-only", "--backends", "ATEN", "--json", str(tmp_path / "results.json")]
    (options,) = CliRunner().invoke(app, line).exception.args
    assert options == runner.options_of("ours", "ATEN", gemm_only=True)


@pytest.fixture
def run_case(stand_in, monkeypatch):  # noqa: F811
    class CpuTimer(Timer):
        launches = 1

    monkeypatch.setattr(runner, "GraphTimer", lambda sets, *_: CpuTimer(stand_in, sets))
    gpu, cpu = replace(H100, l2_bytes=1), torch.device("cpu")
    return lambda case, *arms: runner.run_case(case, arms, gpu, cpu, "ATEN,CUTLASS")


@pytest.mark.parametrize(("op", "experts"), [("linear", 1), ("grouped", 4)])
def test_quack_gets_the_operands_as_it_documents_them(op, experts, run_case, monkeypatch):
    def gemm(a, b, out, cu_seqlens_m, config):
        tried.add(config)
        bounds = [0, len(a)] if cu_seqlens_m is None else cu_seqlens_m.tolist()
        for weight, rows in zip(b.view(-1, *b.shape[-2:]), pairwise(bounds), strict=True):
            out[slice(*rows)] = a[slice(*rows)] @ weight

    tried, interface = set(), SimpleNamespace(gemm_tuned=SimpleNamespace(fn=gemm))
    interface.GemmConfig = lambda *fields: fields
    monkeypatch.setitem(sys.modules, "quack.gemm_interface", interface)
    assert run_case(Case(op, op, experts, 16, 64, 128), "quack").arms["quack"].error < 5e-3
    assert len(tried) == 6


@pytest.mark.parametrize("op", ["w_int8", "w_fp8", "linear"])
def test_only_a_quantised_weight_has_a_bf16_arm(op, run_case):
    found = run_case(Case("weight8", op, 1, 16, 64, 128), "bf16", "ours")
    assert [d.problem.is_quantised for d in found.arms["ours"].decisions] == [op != "linear"]
    assert all(arm.error < 5e-3 for arm in found.arms.values())
    summary = "".join(report.summary_rows([found]))
    assert ("2.000x bf16" in summary) == (op != "linear")
