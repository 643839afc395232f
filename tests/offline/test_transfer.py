"""Export, import, cache artifacts and pruning. Kernels are really built, but not run."""

import contextlib
import json
import os
import re
from dataclasses import replace

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor import config as inductor
from torch._inductor.utils import fresh_cache, run_and_get_code
from torch.compiler._cache import CacheArtifactManager

import torch_cutlass_tune as tune
from tests.helpers import H100, ROOT
from torch_cutlass_tune import store
from torch_cutlass_tune.build import cache, pool
from torch_cutlass_tune.build.pool import build
from torch_cutlass_tune.build.toolchain import find_toolchain
from torch_cutlass_tune.kernels import source_of
from torch_cutlass_tune.runtime import artifacts, binaries
from torch_cutlass_tune.store.bundle import Bundle
from torch_cutlass_tune.system import devices, journal
from torch_cutlass_tune.tuning import job_store

from .commands import data, invoke, refusal

pytestmark = pytest.mark.nvrtc

SAMPLE = ROOT / "tests" / "data" / "export_format_1.json"


@pytest.fixture(autouse=True)
def building(stand_in, monkeypatch):
    for owner in (pool, binaries):
        monkeypatch.setattr(owner, "build", build)
    monkeypatch.setattr(pool, "find_toolchain", find_toolchain)
    monkeypatch.setattr(devices, "count", lambda: 1)
    monkeypatch.setattr(artifacts, "_entries", {})
    monkeypatch.setattr(artifacts, "_kernels", {})
    with inductor.patch(cutlass_max_profiling_configs=2):
        yield


@pytest.fixture
def model(stand_in):
    def run(**settings):
        """Compiles one GEMM, and returns our kernels that it launches."""
        torch.compiler.reset()
        counters.clear()
        tune.stats(reset=True)
        a, b = torch.ones(2, 64, 64, dtype=torch.bfloat16)
        with inductor.patch(settings):
            compiled = torch.compile(lambda a, b: a @ b, mode="max-autotune-no-cudagraphs")
            result, run.code = run_and_get_code(compiled, a, b)
        assert torch.equal(result, a @ b)
        return stand_in.launches_of(lambda: compiled(a, b))

    return run


@pytest.fixture
def exported(model, tmp_path):
    model.launched = model()
    path = tmp_path / "tuned.json"
    assert data("export", path)["decisions"] == 1
    return path


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    @contextlib.contextmanager
    def machine(toolchain=None):
        with inductor.patch(cutlass_tune_cache_dir=tmp_path / "elsewhere"):
            if toolchain is not None:
                monkeypatch.setattr(pool, "find_toolchain", lambda: toolchain)
            yield tmp_path / "elsewhere"

    return machine


LEVEL_0 = {"cutlass_tune_level": 0, "cutlass_tune_on_miss": "error"}


@pytest.mark.parametrize("toolchain", ["the same", "another", "none"])
def test_level_0_runs_an_import_with_no_build_and_no_timing(toolchain, model, exported, elsewhere):
    theirs = {"another": replace(find_toolchain(), version="nvrtc 99"), "none": "no NVRTC"}
    with elsewhere(theirs.get(toolchain)):
        assert data("import", exported)["notes"] == []
        other_search = {"cutlass_max_profiling_configs": 7, "cutlass_swizzle_values": [8]}
        assert model(**LEVEL_0, **other_search) == model.launched
    assert (tune.stats().builds, tune.stats().timings) == (0, 0)


def test_without_binaries_a_compiler_is_needed(model, exported, elsewhere):
    with elsewhere() as directory:
        invoke("import", exported, "--no-binaries")
        assert not list(directory.glob("binaries/*"))
        assert model(**LEVEL_0) == model.launched
        assert tune.stats().timings == 0
        assert data("export", exported)["binaries"] == 2  # the other finalist is built for it
        for path in directory.glob("binaries/*"):
            path.unlink()
    with elsewhere(replace(find_toolchain(), version="nvrtc 99")):
        assert "level 0 builds and checks" in invoke("import", exported, "--no-binaries").stdout
    with elsewhere("no NVRTC"):
        assert "not served without a comp" in invoke("import", exported, "--no-binaries").stdout
        assert model(cutlass_tune_level=0) == []


def test_another_compiler_builds_a_winner_that_came_without_its_binary(model, exported, elsewhere):
    with elsewhere(replace(find_toolchain(), version="nvrtc 99")):
        invoke("import", exported, "--no-binaries")
        assert model(**LEVEL_0) == model.launched
    assert (tune.stats().builds, tune.stats().timings) == (2, 0)


@pytest.mark.parametrize("in_job", [False, True])
def test_a_finalist_runs_with_a_warning_until_the_winners_binary_is_back(
    in_job, model, exported, elsewhere, caplog
):
    (entry,) = Bundle.read(exported).entries
    winner = source_of(entry.decision.candidate, entry.key.problem)
    warning = f"in place of {entry.decision.choice}, whose binary is missing"
    job = job_store.joined(torch.distributed.HashStore()) if in_job else contextlib.nullcontext()
    with elsewhere("no NVRTC") as directory, job:
        invoke("import", exported)
        marks = cache.marks(entry.conditions.toolchain)
        cache.built_elsewhere(directory, winner, marks)[0].unlink()
        for _ in range(2):  # in a job, the second takes what the first has offered
            journal.warn_once.cache_clear()
            assert model(**LEVEL_0) not in ([], model.launched)
        assert caplog.text.count(warning) == 2
        journal.warn_once.cache_clear()
        invoke("import", exported)
        assert model(**LEVEL_0) == model.launched
    assert caplog.text.count(warning) == 2


@pytest.mark.parametrize("level", [0, 2])
def test_a_graph_that_predates_an_import_is_lowered_again(
    level, model, exported, stand_in, cache_dir
):
    for path in store.files(cache_dir):
        path.unlink()
    stand_in.ours_us = 100.0
    assert model(fx_graph_cache=False) == []
    assert model(cutlass_tune_level=level) == []
    invoke("import", exported)
    assert model(cutlass_tune_level=level) == model.launched
    assert tune.stats().timings == 0


def test_an_import_names_the_decisions_that_compete_with_it_or_removes_them(
    model, exported, stand_in
):
    stand_in.ours_us = 100.0
    assert model(cutlass_max_profiling_configs=3) == []
    assert "1 other decision for these problems: kept" in invoke("import", exported).stdout
    assert model(**LEVEL_0) == []
    assert (
        "1 other decision for these problems: removed"
        in invoke("import", exported, "--replace").stdout
    )
    assert model(**LEVEL_0) == model.launched


def test_a_file_for_another_gpu_is_explained_and_never_served(
    model, exported, elsewhere, monkeypatch
):
    monkeypatch.setattr(devices, "gpu_of", lambda _: replace(H100, name="NVIDIA H200"))
    with elsewhere() as directory:
        assert re.search(
            "is for NVIDIA H100.*has NVIDIA H200", refusal("import", exported, status=1)
        )
        assert not directory.exists()
        assert "not used on NVIDIA H200" in invoke("import", exported, "--any-gpu").stdout
        assert model(cutlass_tune_level=0) == []


def test_an_image_can_be_filled_without_a_gpu(exported, elsewhere, monkeypatch):
    monkeypatch.setattr(devices, "count", lambda: 0)
    with elsewhere() as directory:
        assert data("import", exported)["gpus"] == [H100.name]
        assert not any(path.stat().st_mode & 0o022 for path in directory.rglob("*"))


def edited(path, change):
    fields = json.loads(path.read_text())
    change(fields)
    path.write_text(json.dumps(fields))
    return path


def renamed(fields):
    fields["decisions"] = json.loads(json.dumps(fields["decisions"]).replace("_cute_", "_');_"))


DAMAGE = {
    "upgrade torch-cutlass-tune": lambda f: f.update(format=2),
    "decision 1: it has format 99": lambda f: f["decisions"][0].update(format=99),
    "`cutlass-tune tune`": lambda f: f.update(kind="cutlass-tune record"),
    "missing required field `binaries`": lambda f: f.pop("binaries"),
    "does not name a binary": lambda f: f["binaries"][1].update(name="../../escaped.so"),
    "checksum": lambda f: f["binaries"][1]["binary"].update(code="AAAA"),
    "Expected `int`": lambda f: f["decisions"][0].update(sms="../.."),
    "is not a GEMM": lambda f: f["decisions"][0]["decision"]["problem"].update(op="system"),
    "not the name of": renamed,
}


def test_a_bad_file_is_refused_whole_and_by_cause(exported, elsewhere):
    whole = exported.read_text()
    with elsewhere() as directory:
        for cause, change in DAMAGE.items():
            exported.write_text(whole)
            assert cause in refusal("import", edited(exported, change))
        exported.write_text(whole[:-100])
        assert "not JSON" in refusal("import", exported)
        assert not directory.exists()


def test_free_text_stays_data_in_generated_code(model, exported, elsewhere):
    text = "'''\"\"\"\\\n\r\x00\u2028raise SystemExit(7)\n\x1b[2J"
    fields = {"reason": text, "built_by": text, "fused": [text]}
    edited(exported, lambda f: f["decisions"][0]["decision"].update(fields))
    with elsewhere():
        invoke("import", exported)
        assert model(**LEVEL_0) == model.launched
        assert "\x1b" not in invoke("report", exported).stdout
    of_decision, of_summary = (x for x in model.code[0].split("\n") if "SystemExit" in x)
    for line in (of_decision, of_summary):
        assert line.isascii()
        assert line.isprintable()
        assert line.count("SystemExit") == 1
    assert tune.decisions()[-1].reason == text


def test_an_export_replaces_only_an_export(exported, tmp_path):
    invoke("export", exported, "--no-binaries")
    assert Bundle.read(exported).binaries == []
    (mine := tmp_path / "notes.txt").write_text("mine")
    assert "left as it is" in refusal("export", mine)
    assert mine.read_text() == "mine"
    assert "cannot be written" in refusal("export", tmp_path / "no" / "such.json")
    assert "not a regular file" in refusal("export", tmp_path)


def test_an_empty_cache_has_nothing_to_export(tmp_path):
    assert "no decision to export" in refusal("export", tmp_path / "tuned.json", status=1)


def test_the_sample_of_format_1_opens_whole(elsewhere):
    sample, fields = Bundle.read(SAMPLE), json.loads(SAMPLE.read_text())
    assert len(sample.entries) == len(fields["decisions"]) > 0
    assert json.loads(sample.dumps())["binaries"] == fields["binaries"] != []
    with elsewhere() as directory:
        invoke("import", SAMPLE)
    assert set(store.all_entries(directory)) == set(sample.entries)
    assert cache.load(directory / "binaries" / sample.binaries[0].name).code.startswith(b"\x7fELF")


@pytest.mark.parametrize("store_is_on", [True, False])
def test_cache_artifacts_carry_our_binaries(store_is_on, model, elsewhere):
    with CacheArtifactManager.with_fresh_cache():
        with contextlib.nullcontext() if store_is_on else fresh_cache():
            launched = model()
        content, info = torch.compiler.save_cache_artifacts()
    assert info.artifacts["cutlass_tune"]
    with elsewhere(), fresh_cache():
        torch.compiler.load_cache_artifacts(content)
        assert model() == launched
        assert counters["inductor"]["fxgraph_cache_hit"] == 1
        assert (tune.stats().builds, tune.stats().timings) == (0, 0)
    with elsewhere():
        assert model(**LEVEL_0) == launched
        assert (tune.stats().builds, tune.stats().timings) == (0, 0)


def test_the_cache_is_listed(exported, elsewhere):
    with elsewhere():
        assert data("cache")["decisions"] == []
        invoke("import", exported)
        listing = data("cache", "list")
        assert "mm 64x64x64 bfloat16: cutlass" in invoke("cache").stdout
    assert [(row["gpu"], row["current"]) for row in listing["decisions"]] == [(H100.name, True)]
    assert listing["binaries"] == 2


def test_pruning_keeps_what_can_be_served_and_what_is_not_ours(model, exported, elsewhere):
    with elsewhere() as directory:
        invoke("import", exported)
        (kept,) = store.files(directory)
        store.save(directory, store.read(SAMPLE.with_name("decision_format_3.json")))
        kept.with_name(f"{'0' * 32}.json").write_text("damaged")
        (unused := directory / "binaries" / f"{'0' * 32}.cubin").write_text("an earlier release's")
        (foreign := directory / "binaries" / "notes.json").write_text("mine")
        (later := kept.with_name(f"{'1' * 32}.json")).write_text('{"format": 99}')

        assert data("cache", "prune", "--other-releases", "--dry-run")["decisions"] == 2
        assert len(store.files(directory)) == 4
        assert data("cache", "prune", "--other-releases", "--binaries")["binaries"] == 0
        assert set(store.files(directory)) == {kept, later}
        later.unlink()
        assert data("cache", "prune", "--binaries")["binaries"] == 1
        assert not unused.exists()
        assert model(**LEVEL_0) == model.launched
        assert tune.stats().builds == 0

        os.utime(kept, (0, 0))
        assert "1 decision and 2 kernels" in invoke("cache", "prune", "--older-than", 1).stdout
        assert list(directory.glob("[bd]*/**/*")) == [foreign]
        assert "--older-than" in refusal("cache", "prune", "--older-than", "nan")
