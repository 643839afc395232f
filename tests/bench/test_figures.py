"""The plot and the shares of the card's limits, from a file of results."""

import json
from xml.etree import ElementTree

import pytest
import torch

from tests.helpers import H100, ROOT
from torch_cutlass_tune.bench import limits, model_report, plot, report, results
from torch_cutlass_tune.bench.model_runner import ModelArm, ModelResult
from torch_cutlass_tune.bench.models import MODELS
from torch_cutlass_tune.offline.workloads import Case

from .test_bench import CASES, result

LIMITS = limits.Limits(flops_per_us=8e8, bytes_per_us=2e6)


@pytest.fixture
def saved(tmp_path):
    """As `cutlass-tune bench` writes it, with made-up times."""
    cases = [
        result(Case("large", "linear", 1, 2000, 2000, 2000), default=80, ours=25),
        result(Case("large", "linear", 1, 4000, 2000, 2000), default=64, ours=80),
        result(Case("decode", "linear", 1, 1, 4000, 4000), default=32, **{"max-autotune": 40}),
        result(Case("int8", "int8", 1, 64, 4096, 4096), ours=10),
    ]
    times = {"default": 12, "max-autotune": 10, "ours": 8}
    arms = {arm: ModelArm(time, 0.01, 1, 0, 0, [], {}) for arm, time in times.items()}
    models = [model_report.as_json(ModelResult(MODELS["vit"], arms))]
    path = tmp_path / "results.json"
    path.write_text(json.dumps(report.as_json(cases, H100, None) | {"models": models}))
    return path


@pytest.fixture
def main(monkeypatch, capsys):
    def main(module, *words, refusing=None):
        monkeypatch.setattr("sys.argv", [module.__name__, *map(str, words)])
        if refusing is None:
            module.main()
            return capsys.readouterr().out
        with pytest.raises(SystemExit, match="2"):
            module.main()
        assert refusing in capsys.readouterr().err

    return main


def edit(path, change):
    fields = json.loads(path.read_text())
    change(fields)
    path.write_text(json.dumps(fields))


def test_the_plot_has_every_ratio_over_the_default_arm_losses_included(saved):
    assert [lane[:3] for lane in plot.lanes_of(results.read(saved))] == [
        ("large", "1.60x", [("ours", 3.2), ("ours", 0.8)]),
        ("decode", "", [("max-autotune", 0.8)]),
        ("vit", "1.50x", [("max-autotune", 1.2), ("ours", 1.5)]),
    ]


def test_runs_on_one_kind_of_gpu_share_a_plot(saved, main):
    (other := saved.with_stem("other")).write_text(saved.read_text().replace('"vit"', '"bert"'))
    main(plot, saved, other, picture := saved.with_suffix(".svg"))
    assert {"large", "vit", "bert"} <= set(ElementTree.parse(picture).getroot().itertext())
    edit(other, lambda fields: fields.update(gpu="NVIDIA H200"))
    main(plot, saved, other, picture, refusing=f"{H100.name} and NVIDIA H200")


def test_the_sample_of_format_1_reads_as_what_is_written_today(saved):
    sample, fresh = map(results.read, (ROOT / "tests/data/results_format_1.json", saved))
    assert (sample.cases, sample.models) == (fresh.cases, fresh.models)


def test_results_from_before_there_were_models_are_drawn(saved, main):
    edit(saved, lambda fields: fields.pop("models"))
    main(plot, saved, picture := saved.with_suffix(".svg"))
    assert {"large", "1.60x", "max-autotune"} <= set(
        ElementTree.parse(picture).getroot().itertext()
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda fields: fields.update(format=2, cases=None), "has format 2"),
        (lambda fields: fields.pop("cases"), "missing required field `cases`"),
        (lambda fields: fields["cases"][1]["arms"]["ours"].update(time_us=0), "$.cases[1].arms"),
        (lambda fields: fields.update(cases=fields["cases"][3:], models=[]), "the default arm and"),
    ],
)
def test_results_that_cannot_be_drawn_leave_the_old_plot(saved, main, change, message):
    edit(saved, change)
    (picture := saved.with_suffix(".svg")).write_text("old")
    main(plot, saved, picture, refusing=message)
    assert picture.read_text() == "old"


def test_wrong_names_are_refused(saved, main, tmp_path):
    main(plot, saved, saved, refusing="must end in .svg")
    main(plot, saved, tmp_path / "no" / "plot.svg", refusing="cannot be written")
    main(limits, tmp_path / "absent.json", refusing="cannot be read")
    main(limits, __file__, refusing="does not hold results")
    assert results.read(saved).gpu == H100.name


def test_a_case_is_bound_by_the_slower_of_math_and_memory(saved, main, monkeypatch):
    monkeypatch.setattr(limits, "the_gpu", lambda: H100)
    monkeypatch.setattr(limits, "measure", lambda device: LIMITS)
    assert [" ".join(line.split()) for line in main(limits, saved).splitlines()] == [
        f"{H100.name}: 800 TFLOP/s, 2.00 TB/s",
        "large linear 2000x2000x2000 math default 25%, ours 80%",
        "large linear 4000x2000x2000 math default 62%, ours 50%",
        "decode linear 1x4000x4000 memory default 50%, max-autotune 40%",
        "large geometric mean default 40%, ours 63%",
        "decode geometric mean default 50%, max-autotune 40%",
    ]
    edit(saved, lambda fields: fields.update(gpu="NVIDIA A100"))
    main(limits, saved, refusing="from NVIDIA A100")


def test_a_gated_pair_reads_both_weights_and_writes_one_result():
    least = limits.Limits(1, 1).least_us(Case("fused", "swiglu", 1, 16, 32, 64))
    assert least == {"math": 4 * 16 * 32 * 64, "memory": 2 * (16 * 64 + 2 * 32 * 64 + 16 * 32)}


def test_every_case_has_a_limit_unless_it_has_narrow_operands_or_experts():
    others = {"grouped", "fp8", "int8", "fp8_block", "weight8", "weight4", "weight_prefill"}
    assert {case.group for case in CASES if not LIMITS.least_us(case)} == others


@pytest.mark.gpu
def test_the_limits_can_be_measured():
    measured = limits.measure(torch.device("cuda", 0))
    assert measured.flops_per_us > measured.bytes_per_us > 0
