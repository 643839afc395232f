import json
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch._dynamo.utils import counters
from typer.testing import CliRunner

from tests.helpers import H100
from tests.lowering.conftest import stand_in  # noqa: F401
from torch_cutlass_tune import config
from torch_cutlass_tune.bench import model_report, model_runner
from torch_cutlass_tune.bench.model_runner import ModelArm, ModelResult
from torch_cutlass_tune.bench.models import MODELS, NEW_TOKENS
from torch_cutlass_tune.cli import app
from torch_cutlass_tune.system import devices

transformers = pytest.importorskip("transformers")

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)


def tiny(name):
    model = MODELS[name]
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 128, "num_key_value_heads": 2, "vocab_size": 256}
    sizes |= {"moe_intermediate_size": 32, "num_local_experts": 8} if "moe" in name else {}
    shape = (2, *model.shape[1:]) if name == "vit" else (1, 16)
    mask_length = 16 if name == "bert" else model.mask_length
    lengths = {"mask_length": mask_length, "first_length": model.first_length and 9}
    return replace(model, shape=shape, config=model.config | sizes, **lengths)


# Only the runner quantises, so here the others would be `llama_decode` again.
UNQUANTISED = [name for name, model in MODELS.items() if not model.quantised]


@pytest.mark.parametrize("name", UNQUANTISED)
def test_a_models_step_gives_the_same_finite_result_each_time(name):
    model = tiny(name)
    first, second = (model.step(*model.build(CPU), None)() for _ in range(2))
    assert first.isfinite().all()
    assert first.any()
    assert torch.equal(first, second)


@pytest.mark.parametrize("name", UNQUANTISED)
def test_a_model_is_one_graph_that_is_compiled_once(name, monkeypatch):
    counter = CompileCounter()
    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **_: compile_(f, backend=counter))
    monkeypatch.setattr(transformers.CompileConfig, "_compile_all_devices", True)
    torch.compiler.reset()
    model = tiny(name)
    step = model.step(*model.build(CPU), {})
    assert torch.equal(step(), step())
    assert counter.frame_count == 1


@pytest.mark.parametrize("name", ["vit", "bert"])
def test_an_encoders_traced_mask_is_dense_as_fused_attention_needs(name, monkeypatch):
    strides = []

    def backend(module, _):
        calls = (x for x in module.graph.nodes if "scaled_dot_product" in str(x.target))
        strides.extend(x.kwargs["attn_mask"].meta["example_value"].stride(-1) for x in calls)
        return module

    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **_: compile_(f, backend=backend))
    torch.compiler.reset()
    model = tiny(name)
    model.step(*model.build(CPU), {})()
    assert strides == [1]


def test_generate_keeps_its_cache_in_place(monkeypatch):
    # Wherever it moves, Inductor records its CUDA graphs again, within the timed call.
    seen, update = [], transformers.StaticCache.update

    def noting(*args, **kwargs):
        keys, values = update(*args, **kwargs)
        seen.append(keys)
        return keys, values

    monkeypatch.setattr(transformers.StaticCache, "update", noting)
    model = tiny("llama_generate")
    step = model.step(*model.build(CPU), None)
    assert torch.equal(step(), step())
    assert len(seen) == 2 * NEW_TOKENS
    assert len({keys.data_ptr() for keys in seen}) == 1


def test_only_our_arm_tunes_and_each_arm_is_checked(stand_in, monkeypatch):  # noqa: F811
    monkeypatch.setattr(model_runner, "_SAMPLE_S", 0)
    result = model_runner.run_model(tiny("gpt2"), ["default", "ours"], CPU, "ATEN", profiles=True)
    assert result.arms["default"].decisions == []
    assert "cutlass" in {decision.winner for decision in result.arms["ours"].decisions}
    assert all(0 < arm.error < 0.05 for arm in result.arms.values())
    saved = json.loads(json.dumps(model_report.as_json(result)))
    assert saved["name"] == "gpt2"
    assert saved["arms"]["default"]["kernels"]["aten::addmm"]["calls"] == 4


def test_a_quantised_model_is_set_against_its_values_in_bf16(stand_in, monkeypatch):  # noqa: F811
    pytest.importorskip("torchao")
    monkeypatch.setattr(model_runner, "_SAMPLE_S", 0)
    result = model_runner.run_model(tiny("llama_int8"), ["bf16", "ours"], CPU, "ATEN")
    assert {d.problem.b_dtype for d in result.arms["ours"].decisions if d.winner} == {"int8"}
    assert all(0 < arm.error < 0.02 for arm in result.arms.values())
    assert result.speedup("ours") == result.arms["bf16"].time_ms / result.arms["ours"].time_ms


def test_nothing_is_profiled_unless_that_is_asked_for(stand_in, monkeypatch):  # noqa: F811
    monkeypatch.setattr(model_runner, "_SAMPLE_S", 0)
    monkeypatch.setattr(model_runner, "profile", lambda *_: pytest.fail("it was profiled"))
    assert (
        not model_runner.run_model(tiny("gpt2"), ["default"], CPU, "ATEN").arms["default"].kernels
    )


@pytest.mark.parametrize("flags", [[], ["--profile"], ["--gemm-only"]])
def test_the_command_writes_a_models_results_and_no_cases(flags, tmp_path, monkeypatch):
    run_model, compiled = model_runner.run_model, []

    def on_the_cpu(model, arms, _, *rest, **options):
        return run_model(tiny(model.name), arms, CPU, *rest, **options)

    def uncompiled(function, options, **_):
        compiled.append(options)
        return function

    monkeypatch.setattr(devices, "gpu_of", lambda _: H100)
    monkeypatch.setattr(torch, "compile", uncompiled)
    monkeypatch.setattr(model_runner, "run_model", on_the_cpu)
    monkeypatch.setattr(model_runner, "_SAMPLE_S", 0)
    path = tmp_path / "results.json"
    line = ["bench", "--model", "gpt2", "--arm", "ours", "--json", str(path), *flags]
    result = CliRunner().invoke(app, line)
    assert result.exit_code == 0, result.exception
    assert "gpt2" in result.stdout
    saved = json.loads(path.read_text())
    (model,) = saved["models"]
    assert (model["name"], list(model["arms"]), saved["cases"]) == ("gpt2", ["ours"], [])
    assert bool(model["arms"]["ours"]["kernels"]) == ("--profile" in flags)
    (options,) = compiled
    assert saved["gemm_only"] == (not options["max_autotune"]) == ("--gemm-only" in flags)


def test_a_profile_counts_calls_and_has_the_most_time_first():
    x = torch.ones(64, 64)
    kernels = model_runner.profile(lambda: (x @ x @ x).sin(), CPU)
    assert (kernels["aten::mm"].calls, kernels["aten::sin"].calls) == (2, 1)
    totals = [kernel.total_us for kernel in kernels.values()]
    assert totals == sorted(totals, reverse=True)


@pytest.mark.gpu
@pytest.mark.parametrize("gemm_only", [False, True])
@pytest.mark.parametrize("name", ["gpt2_train", "llama_generate"])
def test_cuda_graphs_are_replayed_with_our_kernels_in_our_arm_alone(name, gemm_only, monkeypatch):
    compare, skips = model_runner._compare, counters["inductor"]["cudagraph_skips"]

    def only_replaying(steps, device):
        with patch(
            "torch._inductor.cudagraph_trees.CUDAGraphTreeManager.record_function"
        ) as record:
            record.side_effect = AssertionError("a graph was recorded in a timed call")
            return compare(steps, device)

    monkeypatch.setattr(model_runner, "_compare", only_replaying)
    with config.patch(cutlass_max_profiling_configs=1):
        result = model_runner.run_model(
            tiny(name), ["default", "ours"], CUDA, "CUTLASS", profiles=True, gemm_only=gemm_only
        )
    assert counters["inductor"]["cudagraph_skips"] == skips
    for arm, facts in result.arms.items():
        assert any(kernel.startswith("cutlass_tune_") for kernel in facts.kernels) == (
            arm == "ours"
        )
        assert 0 < facts.error < 0.05


def test_ours_is_set_against_the_faster_stock_arm():
    times = {"default": 12, "max-autotune": 10, "ours": 8}
    arms = {arm: ModelArm(time, 0.01, 1, 0, 0, [], {}) for arm, time in times.items()}
    result = ModelResult(MODELS["vit"], arms)
    assert list(map(result.speedup, times)) == [None, 1.2, 1.25]
    assert "1.250x the faster" in model_report.summary_rows([result])[0]
    generating = ModelResult(MODELS["llama_generate"], arms)
    assert f" {NEW_TOKENS * 125} " in model_report.rows(generating)[2]
