from dataclasses import replace

import pytest

from tests.helpers import run_python
from torch_cutlass_tune.build import packages, toolchain
from torch_cutlass_tune.build.nvrtc import compile_source
from torch_cutlass_tune.build.source import BuildError, Source


def test_without_nvidias_packages_importing_enabling_and_ranking_work():
    output = run_python("""
        import sys, torch
        sys.modules.update(dict.fromkeys(["cuda", "cuda.bindings", "cuda.pathfinder"]))
        import torch_cutlass_tune
        from torch_cutlass_tune.build.toolchain import find_toolchain
        from torch_cutlass_tune.cli import app
        torch_cutlass_tune.enable()
        print(find_toolchain())
        app(["candidates", "--shape", "512x512x512", "--cap", "2"])
    """)
    missing, *ranked = output.splitlines()
    assert "NVRTC cannot be loaded" in missing
    assert "[cu13]" in missing
    assert len(ranked) == 2


@pytest.mark.nvrtc
def test_a_compile_process_uses_the_nvrtc_that_was_found(tmp_path):
    found = toolchain.find_toolchain()
    text = "static_assert(__CUDACC_VER_MAJOR__ == {} && __CUDACC_VER_MINOR__ == {});"
    source = Source("tiny", text.format(*found.nvrtc), "sm_90a", tmp_path)
    assert compile_source(source, found).code
    with pytest.raises(BuildError, match="gone"):
        compile_source(source, replace(found, libraries=(tmp_path / "gone.so",)))


@pytest.mark.nvrtc
def test_missing_headers_name_their_package(monkeypatch):
    monkeypatch.setattr(packages.metadata, "distributions", lambda name: [])
    assert "nvidia-cutlass package is missing" in toolchain.find_toolchain.__wrapped__()


@pytest.mark.nvrtc
def test_headers_installed_apart_from_the_runtimes_are_found(tmp_path, monkeypatch):
    """As after ``pip install --target``: no include directory may rely on its neighbours."""
    found = toolchain.find_toolchain()
    for entry in found.include_dirs[-1].iterdir():
        if entry.name != "cccl":
            (tmp_path / entry.name).symlink_to(entry)
    monkeypatch.setattr(toolchain, "_runtime_headers", lambda _: (tmp_path, "elsewhere"))
    text = '#include <cute/util/type_traits.hpp>\nextern "C" __global__ void tiny() {}'
    source = Source("tiny", text, "sm_90a", tmp_path)
    assert compile_source(source, toolchain.find_toolchain.__wrapped__()).code
