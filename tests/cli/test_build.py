import contextlib
import json
import resource
from dataclasses import replace

import pytest

from tests.build.fake_nvcc import source_that
from tests.cli.test_cli import invoke
from tests.helpers import H100
from torch_cutlass_tune.build import nvrtc
from torch_cutlass_tune.build.source import Binary
from torch_cutlass_tune.cli import build as command
from torch_cutlass_tune.config.snapshot import current_settings
from torch_cutlass_tune.core.problem import Problem
from torch_cutlass_tune.core.settings import Search
from torch_cutlass_tune.search.plan import SearchPlan

pytestmark = pytest.mark.nvrtc


def built(result):
    return {line.split()[1].rstrip(":") for line in result.stdout.splitlines() if line[0] == "["}


def test_it_builds_what_tuning_would_and_only_once(fake_nvcc):
    line = "build --shape 16x4096x4096 --shape 4096x4096x512 --families collective --bias"
    search = Search(families=("collective",))
    expected = {
        candidate.kernel
        for shape in ((16, 4096, 4096), (4096, 4096, 512))
        for candidate in SearchPlan.make(Problem.linear(*shape, bias=True), H100, search).opening
    }
    first, second = invoke(line), invoke(line)
    assert (first.exit_code, second.exit_code) == (0, 0)
    assert built(first) == built(second) == expected
    assert fake_nvcc.events().count("end") == len(expected)
    assert "0 were built now" in second.stdout


def test_without_a_shape_it_builds_for_every_layer(fake_nvcc):
    result = invoke("build --arch sm_86 --backward")
    assert {name.split("_")[3] for name in built(result)} == {"sm86"}
    assert {name.split("_")[5] for name in built(result)} == {"tn", "tt", "nt"}


def test_on_hopper_it_needs_no_nvcc_by_default(fake_nvcc):
    result = invoke("build --shape 64x64x64 --cap 1")
    assert [name.split("_")[2] for name in built(result)] == ["cute"]
    assert (result.exit_code, fake_nvcc.events()) == (0, [])


def test_it_fails_with_the_cause(fake_nvcc):
    def failure(line):
        result = invoke(line)
        assert result.exit_code == 1
        return result.stderr

    assert "add 'collective' to cutlass_tune_families" in failure("build --shape 64x64x1023")
    fake_nvcc.use(None)
    assert "install a CUDA toolkit" in failure("build --arch sm_80")
    current_settings().cache_dir.write_text("a file, where a directory is needed")
    assert "set cutlass_tune_cache_dir" in failure("build --shape 64x64x64")


@contextlib.contextmanager
def file_size_limit(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("fitting", [0, 1])
def test_kernels_that_were_not_stored_are_not_counted(fitting, fake_nvcc, monkeypatch):
    limit = 2**26  # it also holds for pytest's own files
    sizes = iter([1] * fitting + [limit + 1] * (2 - fitting))
    monkeypatch.setattr(nvrtc, "compile_source", lambda *_: Binary(bytes(next(sizes)), 0, 0, 0, 0))
    monkeypatch.setattr(command, "_sources", lambda *_, **__: [tiny("a"), tiny("b")])
    with file_size_limit(limit):
        result, again = invoke("build"), invoke("build --json")
    assert (result.exit_code, again.exit_code) == (1, 1)
    directory = current_settings().cache_dir
    assert f"{fitting} kernels are in {directory}, of which {fitting} were" in result.stdout
    assert f"{2 - fitting} kernels could not be stored" in result.stderr
    counts = json.loads(again.stdout)
    assert (counts["kernels"], counts["failed"]) == (fitting, 2 - fitting)
    assert len(list(directory.glob("binaries/*.json"))) == fitting


def tiny(name):
    return replace(source_that(name=name), compiler="nvrtc")
