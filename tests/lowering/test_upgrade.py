"""Level 0 after an upgrade: stored winners are built again, checked and used."""

import gzip
import json
import re

import pytest
import torch
from torch._inductor import config as inductor

import torch_cutlass_tune as tune
from tests.helpers import ROOT
from tests.offline.commands import invoke
from torch_cutlass_tune.build import pool
from torch_cutlass_tune.kernels.cute.persistent import space
from torch_cutlass_tune.kernels.cute.swapped import space as swapped_space
from torch_cutlass_tune.store import fingerprint
from torch_cutlass_tune.system import devices

from . import upgraded_model
from .fusion.chains import assert_agrees
from .test_caches import compile_again
from .test_policies import at_level_0


def tile_of(candidate):
    """Less the hash of a fused kernel's steps."""
    return re.sub(r"_[0-9a-f]{8} ", " ", str(candidate))


def test_an_export_from_the_first_release_is_served(machine, tmp_path, monkeypatch):
    text = gzip.decompress((ROOT / "tests/data/export_from_0cabcf8.json.gz").read_bytes()).decode()
    card = devices.gpu_of(torch.device(machine.device)).name
    (export := tmp_path / "export.json").write_text(text.replace("NVIDIA H200", card))
    invoke("import", export)
    stored = [entry["decision"] for entry in json.loads(text)["decisions"]]
    winners = [d["choice"] for d in stored if d["problem"]["epilogue"] or d["problem"]["m"] == 16]

    inputs = upgraded_model.inputs(machine.device)
    options = upgraded_model.SETTINGS | {"cutlass_tune_level": 0, "cutlass_tune_on_miss": "error"}
    for _ in range(2):
        torch.compiler.reset()
        tune.decisions(reset=True)
        compiled = torch.compile(upgraded_model.layers, options=options)
        assert_agrees(compiled(*inputs), upgraded_model.layers, inputs)
        chosen = [decision.candidate for decision in tune.decisions()]
        assert sorted(map(tile_of, chosen)) == sorted(map(tile_of, winners))
        assert machine.launched(compiled, *inputs) == {candidate.kernel for candidate in chosen}
        monkeypatch.setattr(
            "torch_cutlass_tune.tuning.tuner.WorkerScreen", None
        )  # checked only once
    assert tune.stats().timings == 0


@pytest.fixture
def earlier(stand_in, monkeypatch):
    """The decision that a release with other kernels has stored."""
    with monkeypatch.context() as patch:
        patch.setattr(fingerprint, "kernels", lambda: "an earlier release's")
        compile_again(stand_in)
    return tune.decisions()[0]


def test_it_is_checked_once_whatever_the_time_limits(stand_in, earlier, caplog):
    limits = {"cutlass_tune_total_time_limit_s": 0, "cutlass_tune_time_limit_s": 0}
    assert at_level_0(stand_in, checks=True, **limits).candidate == earlier.candidate
    assert at_level_0(stand_in).candidate == earlier.candidate
    assert "untuned" not in caplog.text
    assert compile_again(stand_in, fx_graph_cache=False) == (False, 3, True)


def test_a_more_thorough_search_of_an_earlier_release_comes_first(stand_in, earlier):
    compile_again(stand_in, cutlass_max_profiling_configs=1)
    assert at_level_0(stand_in, checks=True).measured == earlier.measured


def test_a_winner_that_is_wrong_now_gives_way_to_the_next(stand_in, earlier):
    stand_in.corrupt = lambda candidate, out: candidate == earlier.candidate and out.zero_()
    assert compile_again(stand_in, cutlass_tune_level=0) == (False, 0, True)
    decision = at_level_0(stand_in)
    assert decision.candidate not in (None, earlier.candidate)
    assert [(f.name, f.kind) for f in decision.failures] == [(earlier.choice, "wrong_result")]


def all_are_wrong(stand_in, monkeypatch):
    stand_in.corrupt = lambda candidate, out: out.zero_()


def none_is_offered(stand_in, monkeypatch):
    for module in (space, swapped_space):
        monkeypatch.setattr(module, "kernels", lambda problem: iter(()))


def no_compiler(stand_in, monkeypatch):
    monkeypatch.setattr(pool, "find_toolchain", lambda: "NVRTC cannot be loaded")


def no_second_context(stand_in, monkeypatch):
    def refuse(card):
        raise RuntimeError("the device is busy")

    monkeypatch.setattr(devices, "claim", refuse)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (all_are_wrong, "did not pass its check (wrong_result"),
        (none_is_offered, "no longer has the stored winner's kernel"),
        (no_compiler, "cannot be built here (NVRTC cannot be loaded"),
        (no_second_context, "did not pass its check (a second CUDA context was refused"),
    ],
)
def test_any_other_miss_warns_once_with_its_cause(
    stand_in, earlier, monkeypatch, caplog, spoil, cause
):
    with monkeypatch.context() as patch, inductor.patch(cutlass_tune_level=0):
        spoil(stand_in, patch)
        for _ in range(2):
            assert compile_again(stand_in) == (False, 0, False)
    assert cause in tune.decisions()[-1].reason
    assert caplog.text.count(cause) == 1

    stand_in.corrupt = lambda candidate, out: None
    assert compile_again(stand_in, cutlass_tune_level=0) == (False, 0, True)


@pytest.mark.parametrize(
    ("text", "cause"), [(None, "none is stored"), ("{", "damaged or of a later format")]
)
def test_a_miss_without_a_readable_decision_warns_too(
    stand_in, earlier, cache_dir, caplog, text, cause
):
    (path,) = cache_dir.glob("decisions/*/*.json")
    path.unlink() if text is None else path.write_text(text)
    assert cause in at_level_0(stand_in).reason
    assert caplog.text.count(cause) == 1
