"""The commands on a cache that is damaged, shared with other releases, or being pruned."""

import errno
import os
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tests.helpers import H100, ROOT
from tests.report.entries import entry_of, finalist
from torch_cutlass_tune import config, store
from torch_cutlass_tune.build import cache, pool
from torch_cutlass_tune.cli import app
from torch_cutlass_tune.core.decision import Measurement
from torch_cutlass_tune.core.problem import Problem
from torch_cutlass_tune.core.settings import Search
from torch_cutlass_tune.search.plan import SearchPlan
from torch_cutlass_tune.store import bundle
from torch_cutlass_tune.store.bundle import Bundle
from torch_cutlass_tune.system import devices

from .commands import data, invoke, refusal

BINARY = Bundle.read(ROOT / "tests/data/export_format_1.json").binaries[0].binary


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    """With binaries of its own, which may be pruned."""
    monkeypatch.setattr(devices, "count", lambda: 0)
    with config.patch(cutlass_tune_cache_dir=tmp_path / "own"):
        yield tmp_path / "own"


def won_by_ours(m=512, kernels=None, **changes):
    problem = Problem.linear(m, 4096, 1024)
    best = replace(SearchPlan.make(problem, H100, Search()).shortlist[0], **changes)
    timed = Measurement(**asdict(best), time_us=40.0, phase="ranked")
    finalists = finalist("aten", 50), finalist("cutlass", 40, str(timed))
    entry = entry_of(*finalists, problem=problem, kernels=kernels, measured=(timed,))
    return replace(entry, conditions=replace(entry.conditions, toolchain="nvrtc 1"))


def saved(directory, entry):
    store.save(directory, entry)
    return store.path_of(directory, entry.key.name, entry.conditions.name)


def binary(directory, key):
    path = cache.directory(directory) / f"{key}-cuda12-{cache.marks('nvrtc 1')}.cubin"
    cache.save(path, "symbol", BINARY)
    return path


def binary_of(directory, entry):
    (source,) = bundle.sources(entry)
    return binary(directory, cache.source_key(source))


def everything(directory):
    return {path for path in directory.rglob("*") if path.is_file()}


def deny(monkeypatch, denied):
    """Permissions do not stop root, who may run the tests."""

    def guarded(function):
        def call(path, *args, **kwargs):
            if path == denied:
                raise PermissionError(errno.EACCES, "Permission denied", str(path))
            return function(path, *args, **kwargs)

        return call

    monkeypatch.setattr(Path, "open", guarded(Path.open))
    monkeypatch.setattr(os, "listdir", guarded(os.listdir))


@pytest.fixture
def bad(directory, monkeypatch):
    """What is wrong with each of these files. There is one good decision too."""
    saved(directory, won_by_ours())
    cut, later, private, closed = (saved(directory, won_by_ours(m)) for m in (8, 16, 32, 64))
    cut.write_bytes(cut.read_bytes()[:100])
    later.write_text('{"format": 99}')
    deny(monkeypatch, private)
    deny(monkeypatch, closed.parent)
    return {
        str(cut): "damaged",
        str(saved(directory, won_by_ours(128, kernel="garbled"))): "damaged",
        str(later): "later format",
        str(private): "unreadable",
        str(closed.parent): "unreadable",
    }


@pytest.mark.parametrize("command", ["export", "report", "cache"])
def test_a_decision_that_is_left_out_is_counted_and_named(command, bad, tmp_path):
    words = [command, *[tmp_path / "tuned.json"] * (command == "export")]
    text, facts = invoke(*words).stdout, data(*words)
    assert "5 decisions left out" in text
    assert all(f"{file}: {kind}: " in text for file, kind in bad.items())
    assert {one["file"]: one["kind"] for one in facts["left_out"]} == bad
    assert (facts["decisions"] if command == "export" else len(facts["decisions"])) == 1


def test_what_is_left_out_is_named_when_nothing_else_is_there(directory, tmp_path):
    (path := saved(directory, won_by_ours())).write_text("")
    assert str(path) in refusal("export", tmp_path / "tuned.json", status=1)
    printed = invoke("report", "--html", tmp_path / "page.html").stdout
    for text in (printed, (tmp_path / "page.html").read_text()):
        assert str(path) in text
        assert "No decisions are stored" not in text


def test_a_decision_that_import_would_refuse_is_not_exported(directory, tmp_path):
    saved(directory, entry_of())
    path = saved(directory, entry_of(problem=replace(Problem.linear(8, 8, 8), op="mn")))
    assert str(path) in invoke("export", tmp_path / "tuned.json").stdout
    assert Bundle.read(tmp_path / "tuned.json").entries == [entry_of()]


def test_a_bare_prune_removes_only_what_no_one_can_use(directory, monkeypatch):
    current = saved(directory, won_by_ours())
    saved(directory, won_by_ours(kernels="another"))
    built, being_written, private, later = (binary(directory, digit * 32) for digit in "0123")
    later.with_suffix(".json").write_text('{"format": 2}')
    built.with_name(f"{'4' * 32}.json").write_text('{"format": 1, "rejected": "it spills"}')
    for path in everything(directory):
        os.utime(path, (0, 0))
    being_written.with_suffix(".json").unlink()
    being_written.touch()
    current.with_name("busy.partial").touch()
    deny(monkeypatch, private)
    kept = everything(directory)

    current.with_name(f"{'0' * 32}.json").write_text("{")
    cut, garbled, alone, gone = (binary(directory, digit * 32) for digit in "abcd")
    cut.write_bytes(BINARY.code[:100])
    garbled.with_suffix(".json").write_text("{")
    alone.with_suffix(".json").unlink()
    gone.unlink()
    partials = current.with_name("old.partial"), cut.with_name("old.partial")
    for path in (alone, gone.with_suffix(".json"), *partials):
        path.touch()
        os.utime(path, (0, 0))
    before = everything(directory)

    assert "Would remove 1 decision and 3 kernels" in invoke("cache", "prune", "--dry-run").stdout
    assert data("cache", "prune", "--no-binaries", "--dry-run")["binaries"] == 0
    assert everything(directory) == before
    invoke("cache", "prune")
    assert everything(directory) == kept


@pytest.mark.parametrize(
    ("options", "going"),
    [
        ("--other-releases", {"other"}),
        ("--binaries", {"built"}),
        ("--older-than 1", {"old", "old's"}),
        ("--older-than 1 --no-binaries", {"old"}),
        ("--other-releases --binaries", {"other", "other's", "built"}),
    ],
)
def test_each_option_of_prune_removes_what_it_names(options, going, directory):
    old, other = won_by_ours(8), won_by_ours(8192, kernels="another")
    paths = {
        "old": saved(directory, old),
        "old's": binary_of(directory, old),
        "other": saved(directory, other),
        "other's": binary_of(directory, other),
        "built": binary(directory, "0" * 32),
    }
    os.utime(paths["old"], (0, 0))
    invoke("cache", "prune", *options.split())
    assert {name for name, path in paths.items() if not path.exists()} == going


def test_prune_keeps_and_names_the_decisions_that_it_cannot_read(bad, directory):
    built = binary(directory, "0" * 32)
    printed = invoke("cache", "prune", "--older-than", 0, "--binaries").stdout
    assert built.exists()
    for file, kind in bad.items():
        assert os.path.exists(file) == (file in printed) == (kind != "damaged")


@pytest.mark.parametrize("line", ["cache", "report", "export tuned.json", "cache prune --binaries"])
def test_files_may_be_pruned_at_any_step_of_a_command(line, directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    entries, left = [won_by_ours(8), won_by_ours()], 0

    def then_prune(function):
        def call(path, *args, **kwargs):
            nonlocal left
            result = function(path, *args, **kwargs)
            if str(path).startswith(str(directory)) and (left := left - 1) == 0:
                for name in ("decisions", "binaries"):
                    shutil.rmtree(directory / name)
            return result

        return call

    for owner, name in ((os, "listdir"), (Path, "stat"), (Path, "read_bytes")):
        monkeypatch.setattr(owner, name, then_prune(getattr(owner, name)))
    for step in range(1, 200):
        for entry in entries:
            saved(directory, entry)
            binary_of(directory, entry)
        left = step
        result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
        assert result.exit_code == 0 or "no decision to export" in result.stderr
        assert "left out" not in result.output
        if left > 0:
            break
    assert 5 < step < 199


def test_an_export_has_another_releases_decisions_without_their_binaries(directory, tmp_path):
    entries = {won_by_ours(8), won_by_ours(8192, kernels="another")}
    for entry in entries:
        saved(directory, entry)
        binary_of(directory, entry)
    facts = data("export", tmp_path / "tuned.json")
    assert (set(Bundle.read(tmp_path / "tuned.json").entries), facts["binaries"]) == (entries, 1)
    assert facts["notes"][0].startswith("1 decision: about another release's kernels")
    assert "if this release still offers" in invoke("cache").stdout


@pytest.mark.nvrtc
@pytest.mark.parametrize(
    ("changes", "has_compiler", "note", "is_served"),
    [
        ({"kernels": "another"}, True, "kernels; level 0 builds and checks", True),
        ({"kernels": "another"}, False, "not served without a compiler", False),
        ({"kernels": "another", "kernel": "retired"}, True, "does not offer", False),
        ({"kernels": "another", "family": "retired"}, True, "does not offer", False),
        ({}, True, "(nvrtc 1); level 0 builds and checks", True),
        ({}, False, "not served without a compiler", False),
    ],
)
def test_an_import_says_what_level_0_will_do_and_replaces_only_with_what_it_serves(
    changes, has_compiler, note, is_served, directory, tmp_path, monkeypatch
):
    if not has_compiler:
        monkeypatch.setattr(pool, "find_toolchain", lambda: "no NVRTC")
    rivals = [saved(directory, entry_of(kernels=kernels)) for kernels in (None, "a third")]
    unrelated = saved(directory, won_by_ours(8))
    (tmp_path / "tuned.json").write_bytes(Bundle([won_by_ours(**changes)]).dumps())
    notes = data("import", tmp_path / "tuned.json", "--replace")["notes"]
    assert note in notes[0]
    assert notes[1:] == ["2 other decisions for these problems: removed"] * is_served
    assert [path.exists() for path in (*rivals, unrelated)] == [not is_served] * 2 + [True]
