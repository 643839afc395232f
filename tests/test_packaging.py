"""An installed copy works away from the checkout. Nothing here needs the network."""

import os
import shutil
import subprocess
import sys
from importlib import metadata

import pytest
from packaging.version import Version

from tests.helpers import ROOT, run_python


def can_build_offline():
    try:  # by metadata, since importing pip breaks a later import of setuptools
        return bool(metadata.version("pip")) and Version(metadata.version("setuptools")) >= Version(
            "70.1"
        )
    except metadata.PackageNotFoundError:
        return False


pytestmark = [
    pytest.mark.nvrtc,
    pytest.mark.skipif(not can_build_offline(), reason="needs pip and setuptools 70.1"),
]

OFFLINE = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]

PLUGIN_TEST = """
import pytest_cutlass_tune
from torch_cutlass_tune import config

def test_presets():
    assert pytest_cutlass_tune.__file__.startswith({site!r})
    assert config.presets.CONFIGS.is_relative_to({site!r})
    assert all(map(config.presets.load, config.presets.NAMES))
    assert config.cutlass_tune_enabled and config.cutlass_max_profiling_configs == 1
"""


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def wheel_of(tree):
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", tree.parent, tree)
    (wheel,) = tree.parent.glob("*.whl")
    return str(wheel)


def git_url_of(tree):
    if shutil.which("git") is None:
        pytest.skip("needs git")
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "copy"]):
        run("git", *command, cwd=tree)
    return f"git+{tree.as_uri()}"


@pytest.mark.parametrize("requirement_of", [wheel_of, git_url_of])
def test_an_installed_copy_ranks_builds_and_has_its_configs_and_plugin(requirement_of, tmp_path):
    tree, site = tmp_path / "tree", tmp_path / "site"
    for name in ("torch_cutlass_tune", "configs"):
        shutil.copytree(ROOT / name, tree / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "pyproject.toml", "pytest_cutlass_tune.py", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, tree)
    run(sys.executable, "-m", "pip", "install", *OFFLINE, "--target", site, requirement_of(tree))
    shutil.rmtree(tree)
    for pattern in ("*.cuh", "*.h", "*.html"):
        for file in (ROOT / "torch_cutlass_tune").rglob(pattern):
            assert (site / file.relative_to(ROOT)).is_file()

    environment = {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")])),
        "TORCHINDUCTOR_CUTLASS_TUNE_CACHE_DIR": str(tmp_path / "empty"),
    }
    command = [site / "bin" / "cutlass-tune", "candidates", "--shape", "64x64x64", "--cap", "1"]
    kernel = run(*command, cwd=tmp_path, env={**os.environ, **environment}).split()[1]
    script = f"""
        import torch_cutlass_tune as tune
        from torch_cutlass_tune.offline.workloads import load_cases
        from torch_cutlass_tune.build.pool import build
        from torch_cutlass_tune.config.snapshot import current_settings
        from torch_cutlass_tune.kernels import FAMILIES
        tune.enable()
        build(FAMILIES["cute"].source({kernel!r}), current_settings()).result()
        print(tune.__path__[0], tune.stats().builds, load_cases()[0].group)
    """
    output = run_python(script, cwd=tmp_path, **environment)
    assert output.split() == [str(site / "torch_cutlass_tune"), "1", "decode"]

    (tmp_path / "test_installed.py").write_text(PLUGIN_TEST.format(site=str(site)))
    # The entry point alone must load the plugin, and naming it as well must do no harm.
    named = ["-p", "pytest_cutlass_tune"] if requirement_of is git_url_of else []
    command = [sys.executable, "-m", "pytest", *named, "--cutlass-tune-preset=ci"]
    assert "1 passed" in run(*command, cwd=tmp_path, env={**os.environ, **environment})
