import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config as inductor

import torch_cutlass_tune as tune
from torch_cutlass_tune import store
from torch_cutlass_tune.cli import app

from .commands import data, invoke, refusal

SHAPES = [word for m in (16, 48, 80) for word in ("--shape", f"{m}x72x64")]


def statuses(*words, status=0):
    return [result["status"] for result in data("tune", *words, status=status)]


def test_a_layer_that_was_tuned_by_its_shape_is_served_to_the_model(machine):
    assert statuses("--shape", "48x72x64", "--bias", "--dtype", "fp16") == ["tuned"]
    inputs = [machine.new(*shape, dtype=torch.float16) for shape in ((2, 24, 64), (72, 64), (72,))]
    torch.compiler.reset()
    with inductor.patch(cutlass_tune_on_miss="error"):
        compiled = torch.compile(lambda *x: F.linear(*x), mode="max-autotune-no-cudagraphs")
        compiled(*inputs)
    assert machine.launched(compiled, *inputs) == {tune.decisions()[-1].candidate.kernel}


def test_a_table_is_tuned_with_progress_and_each_row_once(stand_in, tmp_path, cache_dir):
    path = tmp_path / "shapes.csv"
    path.write_text("M;N;K;op;note\n48;72;64;;a\n48;72;64;linear;b\n48;72;64;bias_gelu;c")
    result = invoke("tune", path)
    first, second, total = result.stdout.splitlines()
    assert first.startswith("[1/2] linear 48x72x64 bfloat16: tuned in ")
    assert second.startswith("[2/2] bias_gelu 48x72x64 bfloat16: tuned in ")
    assert total == "2 tuned, 0 already stored, 0 failed"
    assert "ignored: note" in result.stderr
    assert any(entry.key.problem.epilogue for entry in store.all_entries(cache_dir))


def test_it_resumes_after_an_interruption(stand_in):
    def interrupt(function, *arguments):
        if tune.stats().timings >= 3:
            raise KeyboardInterrupt

    stand_in.worker.before = lambda f, *a: f.__name__ == "set_up" and interrupt(f)
    assert "after 1 of 3: run it again" in refusal("tune", *SHAPES, status=130)
    stand_in.worker.before = lambda *_: None
    assert statuses(*SHAPES) == ["stored", "tuned", "tuned"]


def test_it_fills_a_new_cache_though_inductor_has_the_graphs(stand_in, tmp_path):
    statuses(*SHAPES[:2])
    with inductor.patch(cutlass_tune_cache_dir=tmp_path / "other"):
        assert statuses(*SHAPES[:2]) == ["tuned"]


def test_what_is_not_stored_fails_with_its_reason_and_the_rest_goes_on(stand_in):
    odd, usual = data("tune", "--shape", "48x72x63", "--shape", "48x72x64", status=1)
    assert (odd["status"], usual["status"]) == ("failed", "tuned")
    assert "align" in odd["reason"]


def test_the_settings_hold_on_the_command_line(stand_in, cache_dir):
    with inductor.patch(cutlass_tune_on_miss="error"):
        assert "cutlass_tune_on_miss is 'error'" in refusal("tune", *SHAPES, status=1)
    with inductor.patch(cutlass_tune_on_miss="fallback"):
        assert statuses(*SHAPES[:2], status=1) == ["failed"]
    with inductor.patch(autotune_local_cache=False):
        assert "nothing would be kept" in refusal("tune", *SHAPES)
    assert tune.stats().timings == 0

    stand_in.ours_us = 100.0
    assert data("tune", *SHAPES[:2])[0]["winner"] == "aten"
    assert data("tune", *SHAPES[:2], "--preset", "ci")[0]["winner"] == "cutlass"


@pytest.mark.parametrize("preset", ["quick", "ci"])
def test_a_settings_own_variable_beats_the_preset_as_it_does_for_run(stand_in, monkeypatch, preset):
    def set_in_environment(name, value):
        monkeypatch.setenv(f"TORCHINDUCTOR_{name.upper()}", str(value))
        return inductor.patch({name: value})  # the variables were read at import

    with set_in_environment("cutlass_tune_on_miss", "error"):
        assert "on_miss is 'error'" in refusal("tune", *SHAPES[:2], "--preset", preset, status=1)
    with set_in_environment("cutlass_max_profiling_configs", 2):
        assert statuses(*SHAPES[:2], "--preset", preset) == ["tuned"]
    assert tune.stats().timings == 2


def test_a_title_in_braces_is_not_taken_for_a_record(tmp_path):
    (path := tmp_path / "shapes.csv").write_text("{draft} shapes\nm,n,k\n16,32,64")
    assert data("tune", path, "--dry-run") == ["linear 16x32x64 bfloat16"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "name a record"),
        (["missing.csv"], "missing.csv cannot be read"),
        (["."], "cannot be read"),
        (["--shape", "8x8"], "MxNxK"),
        (["--shape", "8x8x99999999999"], "K must be from 1 to"),
        (["--shape", "8x8x8", "--dtype", "int4"], "--dtype"),
        (["--shape", "8x8x8", "--preset", "fast"], "a preset is one of"),
        (["--shape", "8x8x8", "--backends", "ATN,CUTLASS"], "--backends"),
    ],
)
def test_bad_input_is_refused_before_a_gpu_is_looked_for(words, cause):
    assert cause in refusal("tune", *words)


def test_without_a_gpu_it_says_so(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "no CUDA GPU" in refusal("tune", *SHAPES, status=1)


COMMANDS = [(c.name or c.callback.__name__,) for c in app.registered_commands]


@pytest.mark.parametrize("command", [*COMMANDS, ("cache",), ("cache", "list"), ("cache", "prune")])
def test_every_command_has_help_and_json_where_it_prints_data(command):
    text = invoke(*command, "--help").stdout
    assert ("--json" in text) == (command != ("run",))
    assert "No such option" in refusal(*command, "--no-such-option")


def test_doctor_prints_json(cache_dir):
    check = data("doctor")["checks"]["cache"]
    assert check["ok"]
    assert str(cache_dir) in check["text"]


@pytest.mark.nvrtc
def test_build_prints_json():
    counts = data("build", "--shape", "64x64x64", "--cap", 1)
    assert (counts["kernels"], counts["failed"]) == (1, 0)
