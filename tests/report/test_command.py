import os
import stat
from unittest.mock import Mock

import pytest

from tests.helpers import run_python
from tests.report.entries import HOSTILE, entry_of, hostile_entries, report, strict_json
from torch_cutlass_tune import store
from torch_cutlass_tune.store.bundle import Bundle


@pytest.fixture
def stored(cache_dir):
    store.save(cache_dir, entry_of())


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


def test_help_names_every_argument():
    result = report("--help")
    assert result.exit_code == 0
    assert all(word in result.stdout for word in ("EXPORT", "--html FILE", "--json"))


def test_the_table_and_the_json_give_the_same_figures(stored):
    line = "1 mm 512x4096x1024 bfloat16 cutlass 40.0 50.0 1.25x 2.0 200,000"
    assert line.split() in [line.split() for line in report().stdout.splitlines()]
    data = strict_json(report("--json").stdout)
    (decision,) = data["decisions"]
    names = ("winner", "time_us", "library_us", "speedup", "tuning_seconds", "calls_to_repay")
    assert [decision[name] for name in names] == ["cutlass", 40, 50, 1.25, 2, 200_000]
    assert (data["format"], decision["outdated"], len(decision["measured"])) == (1, False, 2)


def test_json_gives_text_back_whole_but_escaped(cache_dir):
    for entry in hostile_entries():
        store.save(cache_dir, entry)
    printed = report("--json").stdout
    assert printed.replace("\n", "").isprintable()
    assert strict_json(printed)["decisions"][0]["gpu"] == HOSTILE


def test_an_empty_cache_is_said_to_be_so_in_every_form(out):
    plain, data = report(), report("--json", "--html", out / "page.html")
    assert (plain.exit_code, data.exit_code) == (0, 0)
    assert strict_json(data.stdout) == {"format": 1, "decisions": []}
    for text in (plain.stdout, data.stderr, (out / "page.html").read_text()):
        assert "No decisions are stored" in text


def test_a_page_replaces_an_earlier_one_through_a_link_and_leaves_nothing_else(stored, out):
    page, link = out / "page", out / "link"
    assert report("--html", page).stdout == f"Written to {page}\n"
    (out / "usual").touch()
    assert page.stat().st_mode == (out / "usual").stat().st_mode
    first = page.read_text()

    page.write_text(first[:100])
    page.chmod(0o640)
    link.symlink_to(page)
    assert report("--html", link).exit_code == 0
    assert (page.read_text(), stat.S_IMODE(page.stat().st_mode)) == (first, 0o640)
    assert sorted(os.listdir(out)) == ["link", "page", "usual"]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("no/page.html", "No such file or directory"),
        ("data.json/page.html", "Not a directory"),
        ("x" * 300, "File name too long"),
        (".", "not a regular file"),
        ("pipe", "not a regular file"),
        ("data.json", "something other than a page"),
        ("link.html", "something other than a page"),
    ],
)
def test_a_bad_place_for_the_page_is_refused_by_cause(name, cause, out):
    (out / "data.json").write_text("{}")
    (out / "link.html").symlink_to(out / "data.json")
    os.mkfifo(out / "pipe")
    result = report("--html", out / name)
    assert result.exit_code == 2
    assert "--html cannot" in result.stderr
    assert cause in result.stderr
    assert sorted(os.listdir(out)) == ["data.json", "link.html", "pipe"]
    assert (out / "data.json").read_text() == "{}"


def test_an_export_is_read_in_place_of_the_cache_and_never_overwritten(stored, out):
    export, content = out / "export.html", Bundle([entry_of(gpu="Elsewhere")]).dumps()
    export.write_bytes(content)
    assert [d["gpu"] for d in strict_json(report(export, "--json").stdout)["decisions"]] == [
        "Elsewhere"
    ]
    result = report(export, "--html", out / ".." / "out" / "export.html")
    assert (result.exit_code, export.read_bytes()) == (2, content)
    assert "the export itself" in result.stderr


@pytest.mark.parametrize(("name", "cause"), [("none", "cannot be read"), ("cut", "damaged")])
def test_a_bad_export_is_refused_and_no_page_is_written(name, cause, out):
    (out / "cut").write_bytes(Bundle([entry_of()]).dumps()[:-9])
    result = report(out / name, "--json", "--html", out / "page.html")
    assert (result.exit_code, result.stdout, os.listdir(out)) == (2, "", ["cut"])
    assert cause in result.stderr


def test_a_write_that_fails_leaves_the_earlier_page_whole(out, monkeypatch):
    page = out / "page.html"
    page.write_text("earlier")
    monkeypatch.setattr(os, "replace", Mock(side_effect=OSError(28, "No space left on device")))
    result = report("--html", page)
    assert (result.exit_code, page.read_text(), os.listdir(out)) == (2, "earlier", ["page.html"])
    assert "No space left" in result.stderr


def test_a_pipe_in_a_narrow_encoding_gets_the_table_and_matplotlib_is_not_imported(cache_dir):
    store.save(cache_dir, entry_of(gpu="显卡"))
    printed = run_python(
        """
        import sys
        from torch_cutlass_tune.cli import app

        app(["report"], standalone_mode=False)
        assert "matplotlib" not in sys.modules
        """,
        PYTHONIOENCODING="latin-1",
    )
    assert printed.startswith(r"\u663e\u5361, 132 SMs")
