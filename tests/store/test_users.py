"""A cache that one user fills and another reads."""

import logging.handlers
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

from tests.build.fake_nvcc import source_that
from tests.helpers import ROOT, run_python
from tests.system.test_files import AS_ROOT, OTHER, mode_of, umask
from torch_cutlass_tune import store
from torch_cutlass_tune.build import cache
from torch_cutlass_tune.build.source import Binary
from torch_cutlass_tune.cli import doctor
from torch_cutlass_tune.core.settings import Search, Settings
from torch_cutlass_tune.system import journal, locks

ENTRY = store.read(ROOT / "tests" / "data" / f"decision_format_{store.FORMAT}.json")
SOURCE = source_that()
BINARY = f"binaries/{cache.source_key(SOURCE)}-cuda12-{cache.marks('nvcc')}.so"


def lock(directory):
    with store.lock(directory, ENTRY.key, 0) as is_held:
        assert is_held


STEPS = {
    "lock": lock,
    "decision": lambda directory: store.save(directory, ENTRY),
    "binary": lambda directory: cache.save(directory / BINARY, "k", Binary(b"k", 0, 0, False, 0)),
}


def fill(directory, first="lock"):
    for step in (STEPS[first], *STEPS.values()):
        step(directory)


def modes_in(directory):
    return {mode_of(path) for path in (directory, *directory.rglob("*"))}


@pytest.fixture
def filled():
    with tempfile.TemporaryDirectory() as parent, umask(0o022):  # tmp_path is private
        os.chmod(parent, 0o755)
        fill(directory := Path(parent, "opt", "kernels"))
        yield directory


def _drop_root():
    if os.geteuid() == 0:
        os.setgroups([])
        os.setgid(OTHER)
        os.setuid(OTHER)


def unprivileged(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), _drop_root) as child:
        return child.submit(function, *arguments).result(60)


def use(directory):
    """Whether all was found, and the warnings."""
    journal.log.addHandler(handler := logging.handlers.BufferingHandler(100))
    lock(directory)
    found = [
        store.load(directory, ENTRY.key, ENTRY.conditions),
        store.entries(directory, ENTRY.key),
        store.recent_entries(directory),
        store.all_entries(directory),
        cache.load(directory / BINARY),
        cache.built_elsewhere(directory, SOURCE),
    ]
    is_whole = all(found) and store.save(directory, ENTRY)
    return is_whole, [record.getMessage() for record in handler.buffer]


def diagnose(directory):
    return doctor._cache(Settings(Search(), directory, 1))


@pytest.mark.parametrize("first", STEPS)
@pytest.mark.parametrize(
    ("mask", "modes"), [(0, {0o755, 0o644}), (0o027, {0o750, 0o640}), (0o077, {0o700, 0o600})]
)
def test_a_named_cache_is_as_readable_as_the_umask_allows(first, mask, modes, tmp_path):
    with umask(mask):
        fill(tmp_path / "opt" / "kernels", first)
    assert modes_in(tmp_path / "opt") == modes


@pytest.mark.parametrize("variable", ["HOME", "XDG_CACHE_HOME"])
def test_the_default_cache_is_private(variable, tmp_path):
    printed = run_python(
        """
        import os
        from tests.store.test_users import fill
        from torch_cutlass_tune.config.snapshot import current_settings
        os.umask(0)
        fill(current_settings().cache_dir)
        print(current_settings().cache_dir)
        """,
        TORCHINDUCTOR_CUTLASS_TUNE_CACHE_DIR="",
        **{"XDG_CACHE_HOME": "", variable: str(tmp_path)},
    )
    directory = tmp_path / (".cache" if variable == "HOME" else "") / "torch_cutlass_tune"
    assert printed == f"{directory}\n"
    assert modes_in(directory) == {0o700, 0o600}


def test_the_hosts_locks_are_private(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with umask(0), locks.one_of([locks.of_host() / "core.lock"], 0):
        assert modes_in(locks.of_host()) == {0o700, 0o600}


@AS_ROOT
def test_another_user_reads_what_root_has_stored_without_a_warning(filled):
    assert unprivileged(use, filled) == (True, [])
    is_fine, text = unprivileged(diagnose, filled)
    assert is_fine
    assert "1 kernels, 0 rejected, and 1 decisions; it is read-only" in text
    assert unprivileged(store.why_unreadable, filled) is None


@pytest.mark.parametrize(
    ("pattern", "mode"),
    [
        *((p, m) for p in ("", "/decisions", "/decisions/*", "/binaries") for m in (0, 0o444)),
        *((p, 0) for p in ("/decisions/*/*", "/binaries/*.so", "/binaries/*.json")),
    ],
)
def test_a_cache_that_cannot_be_read_warns_once_and_doctor_says_why(pattern, mode, filled):
    (path,) = filled.parent.glob(filled.name + pattern)
    path.chmod(mode)
    is_whole, (warning,) = unprivileged(use, filled)
    assert not is_whole
    assert f"{filled} cannot be read (Permission denied)" in warning
    is_fine, text = unprivileged(diagnose, filled)
    assert not is_fine
    assert text.startswith(str(path))
    assert "cannot be read (Permission denied)" in text


def test_a_miss_is_blamed_only_on_its_own_key(filled):
    (filled / "decisions" / "another").mkdir(0)
    assert unprivileged(store.why_unreadable, filled, ENTRY.key) is None
    (path := store.path_of(filled, ENTRY.key.name, ENTRY.conditions.name)).chmod(0)
    assert unprivileged(store.why_unreadable, filled, ENTRY.key).startswith(f"{path} cannot be")


def test_a_cache_that_is_absent_or_has_a_stray_file_is_not_unreadable(filled, caplog):
    (filled / "decisions" / ".DS_Store").touch()
    assert (store.all_entries(filled), store.all_entries(filled / "new")) == ([ENTRY], [])
    assert store.why_unreadable(filled) is store.why_unreadable(filled / "new") is None
    assert not caplog.text
