import os
import stat
from dataclasses import replace

import pytest

import torch_cutlass_tune as tune
from tests.helpers import run_python
from torch_cutlass_tune.build import cache, pool
from torch_cutlass_tune.build.source import BuildError, Source
from torch_cutlass_tune.build.toolchain import find_toolchain
from torch_cutlass_tune.core.settings import Search, Settings

pytestmark = pytest.mark.nvrtc


@pytest.fixture
def settings(tmp_path):
    return Settings(Search(), tmp_path / "new" / "cache", build_jobs=2)


@pytest.fixture
def source(tmp_path):
    (tmp_path / "value.cuh").write_text("constexpr int kValue = 1;")
    text = '#include "value.cuh"\nextern "C" __global__ void tiny(int* p) { *p = kValue; }'
    return Source("tiny", text, "sm_90a", tmp_path)


def build_as_a_new_process(source, settings):
    pool._builds.clear()
    return pool.build(source, settings).result()


def test_a_source_is_built_once(source, settings):
    first, second = pool.build(source, settings), pool.build(source, settings)
    assert first.result() == second.result() == build_as_a_new_process(source, settings)
    assert tune.stats().builds == 1


def test_the_key_is_the_content(source, settings, tmp_path):
    def path(source, toolchain=None):
        return cache.binary_path(settings.cache_dir, source, toolchain or find_toolchain())

    for name, value in (("same", 1), ("edited", 2)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "value.cuh").write_text(f"constexpr int kValue = {value};")
    assert path(replace(source, include_dir=tmp_path / "same")) == path(source)
    others = {
        path(source),
        path(replace(source, include_dir=tmp_path / "edited")),
        path(replace(source, text=source.text + " ")),
        path(replace(source, arch="sm_80")),
        path(source, replace(find_toolchain(), version="a later one")),
    }
    assert len(others) == 5


@pytest.mark.parametrize("suffix", ["cubin", "json"])
def test_a_file_cut_short_is_built_again(source, settings, suffix):
    whole = pool.build(source, settings).result()
    (path,) = settings.cache_dir.glob(f"binaries/*.{suffix}")
    os.truncate(path, 50)
    assert build_as_a_new_process(source, settings).code == whole.code
    assert tune.stats().builds == 2


def test_only_its_owner_can_write_to_the_cache(source, settings):
    pool.build(source, settings).result()
    for path in (settings.cache_dir, *settings.cache_dir.rglob("*")):
        assert not path.stat().st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def test_a_cache_that_cannot_be_written_is_one_warning(source, settings, caplog):
    settings.cache_dir.parent.write_text("a file, where a directory is needed")
    assert pool.build(source, settings).result().code
    assert caplog.text.count("set cutlass_tune_cache_dir") == 1


def test_a_compile_error_carries_the_compilers_message(source, settings):
    with pytest.raises(BuildError, match="no_such_name"):
        pool.build(replace(source, text="int x = no_such_name;"), settings).result()


def test_compile_processes_need_no_main_guard_and_no_torch(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('a compile process imported torch')")
    output = run_python(f"""
        import pathlib, sys
        from torch_cutlass_tune.build import pool, source
        from torch_cutlass_tune.config.snapshot import current_settings
        from dataclasses import replace
        print("main ran")
        here = pathlib.Path({str(tmp_path)!r})
        sys.path.insert(0, str(here))
        tiny = source.Source("tiny", 'extern "C" __global__ void tiny() {{}}', "sm_90a", here)
        print(pool.build(tiny, replace(current_settings(), cache_dir=here)).result().code[1:4])
    """)
    assert output.splitlines() == ["main ran", "b'ELF'"]


@pytest.mark.parametrize(
    "hook",
    [
        "import atexit; atexit.register(print, 'goodbye')",
        r"import os; os.write(1, b'caf\xe9'); os.write(2, b'caf\xe9')",
    ],
    ids=["at exit", "in another encoding"],
)
def test_a_site_hook_that_prints_does_not_break_a_build(
    source, settings, tmp_path, monkeypatch, hook
):
    (tmp_path / "sitecustomize.py").write_text(hook)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert pool.build(source, settings).result().code[1:4] == b"ELF"
